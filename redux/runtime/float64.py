"""Where float64 can be had. Apple's GPUs have none, so what needs it is done on the host."""

import torch
from torch import Tensor

_WITHOUT = ("mps",)


def has_float64(device: torch.device) -> bool:
    return device.type not in _WITHOUT


def as_float64(tensor: Tensor) -> Tensor:
    return (tensor if has_float64(tensor.device) else tensor.cpu()).double()


def like(wide: Tensor, original: Tensor) -> Tensor:
    """Back in the original's dtype, and then on its device."""
    return wide.to(original.dtype).to(original.device)
