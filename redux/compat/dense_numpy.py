"""`pykeops.numpy.utils`: dense kernels on arrays, which programs compare their results with."""

from typing import Any

import numpy as np
import torch

from .. import numpy as on_arrays
from ..ops.inputs import from_numpy
from ..ops.options import check_choice
from . import dense_torch

__all__ = [
    "WarmUpGpu",
    "chain_rules",
    "differences",
    "grad_np_kernel",
    "log_np_kernel",
    "log_sum_exp",
    "np_kernel",
    "np_kernel_sphere",
    "squared_distances",
]

_ON_SPHERE = {
    "linear": lambda cosine, s: cosine,
    "binet": lambda cosine, s: cosine**2,
    "gaussian_oriented": lambda cosine, s: np.exp(2 * (cosine - 1) / s**2),
    "gaussian_unoriented": lambda cosine, s: np.exp(2 * (cosine**2 - 1) / s**2),
}


def differences(x: Any, y: Any) -> Any:
    """x_i - y_j for points (M, D) and (N, D), as an array (D, M, N)."""
    return x.T[:, :, None] - y.T[:, None, :]


def squared_distances(x: Any, y: Any) -> Any:
    return dense_torch.squared_distances(from_numpy(x), from_numpy(y)).numpy()


def log_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    return dense_torch.log_kernel(from_numpy(squared_distances(x, y)), from_numpy(s), kernel).numpy()


def np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    return np.exp(log_np_kernel(x, y, s, kernel))


def grad_np_kernel(x: Any, y: Any, s: Any, kernel: str) -> Any:
    """The kernel's derivative with respect to the squared distance."""
    derivative = torch.func.grad(lambda square: dense_torch.log_kernel(square, from_numpy(s), kernel).exp().sum())
    return derivative(from_numpy(squared_distances(x, y))).numpy()


def np_kernel_sphere(nalpha: Any, nbeta: Any, s: Any, kernel: str) -> Any:
    return _ON_SPHERE[check_choice("kernel", kernel, _ON_SPHERE)](nalpha @ nbeta.T, s)


def chain_rules(q: Any, ax: Any, by: Any, Aa: Any, p: Any) -> Any:
    """The gradient for `ax` of Σ ⟨q_i, p_j⟩ k(|ax_i - by_j|²), where `Aa` holds the derivatives of k."""
    weights = 2 * Aa * (q @ p.T)
    return ax * weights.sum(1, keepdims=True) - weights @ by


def log_sum_exp(mat: Any, axis: int = 0) -> Any:
    return np.logaddexp.reduce(mat, axis)


def WarmUpGpu() -> None:
    points = np.ones((8, 3), np.float32)
    on_arrays.Vi(points).sqdist(on_arrays.Vj(points)).sum(1)
