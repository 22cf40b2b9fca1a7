"""PyKeOps's checks of an installation."""

from typing import Any

import torch

from .. import lazytensor
from .. import numpy as on_arrays
from ..ops import request
from ..runtime import cache

__all__ = ["check_health", "test_numpy_bindings", "test_torch_bindings"]


def get_gpu_number() -> int:
    return torch.cuda.device_count()


def test_torch_bindings() -> None:
    _test("torch", lazytensor.LazyTensor)


def test_numpy_bindings() -> None:
    _test("numpy", on_arrays.LazyTensor)


def _test(name: str, kind: Any) -> None:
    x, y = torch.arange(12.0).view(4, 1, 3), torch.arange(15.0).view(1, 5, 3)
    found = kind._imported(kind(kind._exported(x)).sqdist(kind._exported(y)).sum(1))
    is_right = torch.allclose(found[:, 0], (x - y).square().sum((1, 2)))
    print(f"redux, as pykeops.{name}, {'is working' if is_right else 'gives WRONG results'}")


def check_health() -> None:
    """Prints what redux runs on, and whether a small sum is right on tensors and on arrays."""
    print(f"PyTorch {torch.__version__}, with {get_gpu_number()} GPUs")
    print(f"GPU kernels: {'available' if request.has_gpu() else 'none; they need an NVIDIA GPU and CuPy'}")
    print(f"Their cache: {cache.folder()}")
    test_torch_bindings()
    test_numpy_bindings()
