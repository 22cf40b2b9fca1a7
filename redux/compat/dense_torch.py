"""`pykeops.torch.utils`: dense kernels, which programs compare their results with, and small helpers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import cluster, genred
from ..ops.options import check_choice

__all__ = ["squared_distances", "torch_kernel", "torchtools"]

# The logarithm of each kernel, from the squared distance in units of the bandwidth.
LOG_KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": torch.neg,
    "laplacian": lambda square: -square.sqrt(),
    "cauchy": lambda square: -square.log1p(),
    "inverse_multiquadric": lambda square: -square.log1p() / 2,
}


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x, y, compute_mode="donot_use_mm_for_euclid_dist").square()


def log_kernel(square: Tensor, s: Any, kernel: str) -> Tensor:
    return LOG_KERNELS[check_choice("kernel", kernel, LOG_KERNELS)](square / s**2)


def torch_kernel(x: Tensor, y: Tensor, s: Any, kernel: str) -> Tensor:
    return log_kernel(squared_distances(x, y), s, kernel).exp()


def _maker(function: Callable[..., Tensor], sizes: int) -> Any:
    """Wraps a factory in PyKeOps's signature: `sizes` arguments, then dtype (or its name), device, requires_grad."""

    def make(*given: Any, **options: Any) -> Tensor:
        options |= zip(("dtype", "device", "requires_grad"), given[sizes:], strict=False)
        if isinstance(options.get("dtype"), str):
            options["dtype"] = getattr(torch, options["dtype"])
        return function(*given[:sizes], **options)

    return staticmethod(make)


class torchtools:
    """PyKeOps's table of tensor functions, under its own names."""

    Genred, KernelSolve, arraytype, swap_axes = genred.Genred, genred.KernelSolve, Tensor, cluster.swap_axes
    copy, exp, log, norm, eq, solve = torch.clone, torch.exp, torch.log, torch.norm, torch.eq, torch.linalg.solve
    transpose, permute, view, tile = Tensor.t, Tensor.permute, Tensor.view, Tensor.repeat
    contiguous, long, size = Tensor.contiguous, Tensor.long, Tensor.numel
    arraysum, is_tensor = torch.sum, torch.is_tensor
    array, empty, zeros, eye = (_maker(make, 1) for make in (torch.tensor, torch.empty, torch.zeros, torch.eye))
    rand, randn = _maker(torch.rand, 2), _maker(torch.randn, 2)
    numpy = staticmethod(lambda x: x.numpy(force=True))
    dtype, device = staticmethod(lambda x: x.dtype), staticmethod(lambda x: x.device)
    dtypename = staticmethod(lambda dtype: str(dtype).removeprefix("torch."))
