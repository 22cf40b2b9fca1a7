"""How each peer does a workload. None of them is a dependency: one that is not installed is left out."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from .formulas import Formula
from .workloads import Workload, with_options


def _sinkhorn(module: Any, x: Tensor, y: Tensor, g: Tensor, eps: float = 0.05) -> Any:
    """The peer computes -eps · logsumexp(2 x·y / eps + bias), so ‖y‖² goes into its bias, and ‖x‖² is added after."""
    potential = module.flashsinkhorn_lse(x, y, g[:, 0] - y.square().sum(1) / eps, eps)
    return (-(potential + x.square().sum(1)) / eps)[:, None]


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor) -> Any:
    return module.scaled_dot_product_attention(q[None], k[None], v[None])[0]


def _dense_gauss(module: Any, *data: Tensor, with_gradients: bool = False) -> Any:
    """The Gaussian product by the expanded square, with the matrix stored."""
    x, y, b = leaves = [each.detach().requires_grad_() for each in data] if with_gradients else data
    result = (2 * x @ y.T - x.square().sum(1, keepdim=True) - y.square().sum(1)).exp() @ b
    return module.autograd.grad(result.sum(), leaves)[0] if with_gradients else result


def _flashlib(module: Any, x: Tensor, y: Tensor, k: int) -> Any:
    return module.flash_knn(x.half(), y.half(), k, return_distances=False)


def _kmeans(module: Any, x: Tensor, y: Tensor, k: int) -> Any:
    return module.euclid_assign_triton(x.half()[None], y.half()[None], x.square().sum(1)[None]).T


def _faiss(module: Any, x: Tensor, y: Tensor, k: int) -> Any:
    return torch.from_numpy(module.knn(x.numpy(), y.numpy(), k)[1])


def _kd_tree(module: Any, x: Tensor, y: Tensor, *signal: Tensor, k: int) -> Any:
    return torch.from_numpy(module.cKDTree(y.numpy()).query(x.numpy(), k, workers=-1)[1])


def _kd_tree_pairs(module: Any, x: Tensor, y: Tensor) -> Any:
    """The edges within 1 of a cloud against itself, with no distances and in no order.

    This is the peer's fastest way: a tree that is quick to build, and each pair found once and then mirrored.
    """
    tree = module.cKDTree(x.numpy(), balanced_tree=False, compact_nodes=False)
    pairs, loops = tree.query_pairs(1.0, output_type="ndarray").T, np.arange(len(x))
    return torch.from_numpy(np.concatenate([pairs, pairs[::-1], [loops, loops]], 1))


def _jz_tree(module: Any, x: Tensor, y: Tensor, *signal: Tensor, k: int) -> Any:
    """The time includes building the tree. The peer is faster if it is told that a cloud is its own query."""
    to_jax = import_module("jax.dlpack").from_dlpack
    _, indices = module.knn.jit(to_jax(y), k=k, part_query=None if x is y else to_jax(x))
    return from_dlpack(indices.block_until_ready())


# Each peer's module, and the function that calls it.
_PEERS: dict[str, tuple[str, Callable[..., Any]]] = {
    "flash-sinkhorn-tf32": ("flash_sinkhorn.kernels", _sinkhorn),
    "torch-sdpa": ("torch.nn.functional", _attention),
    "torch-fp32": ("torch", _dense_gauss),
    "flashlib-fp16": ("flashlib", _flashlib),
    "flash-kmeans-fp16": ("flash_kmeans.assign_euclid_triton", _kmeans),
    "faiss": ("faiss", _faiss),
    "scipy-kdtree": ("scipy.spatial", _kd_tree),
    "scipy-kdtree-pairs": ("scipy.spatial", _kd_tree_pairs),
    "jz-tree": ("jztree.knn", _jz_tree),
}
_OWN_OPTIONS: dict[str, dict[str, Any]] = {
    "unskipped": {"skip": False},
    "torch-engine": {"engine": "torch"},
    "fma-engine": {"engine": "fma"},
    "own-knn": {},
}
_PACKAGES = {
    "keops": "pykeops",
    "flash-sinkhorn-tf32": "flash-sinkhorn",
    "flashlib-fp16": "flashlib",
    "flash-kmeans-fp16": "flash-kmeans",
    "faiss": "faiss-cpu",
    "scipy-kdtree": "scipy",
    "scipy-kdtree-pairs": "scipy",
    "jz-tree": "jztree",
}


def packages_of(program: str) -> list[str]:
    """The packages, other than redux and PyTorch, whose versions are saved with this program's times."""
    return [_PACKAGES[program]] if program in _PACKAGES else []


def keops_class() -> Any:
    """PyKeOps's LazyTensor, or None if it is not installed."""
    return import_module("pykeops.torch").LazyTensor if find_spec("pykeops") else None


def keops(formula: Formula) -> Callable[..., Tensor] | None:
    """The formula on PyKeOps, if that is installed. It takes only floats and int32 ranges, so the rest is converted."""
    if not (lazy := keops_class()):
        return None

    def converted(tensor: Tensor) -> Tensor:
        return tensor if tensor.is_floating_point() or tensor.dtype == torch.int32 else tensor.float()

    return lambda *data: formula.run(lazy, *map(converted, data))


def peer_of(workload: Workload) -> Callable[..., Tensor] | None:
    """A function of the workload's data, if the workload has a peer and that is installed."""
    if workload.peer == "keops":
        return keops(workload.formula)
    if workload.peer in _OWN_OPTIONS:
        return partial(workload.formula.run, with_options(**_OWN_OPTIONS[workload.peer]))
    if workload.peer not in _PEERS:
        return None
    module, call = _PEERS[workload.peer]
    return partial(call, import_module(module), **workload.peer_arguments) if find_spec(module.split(".")[0]) else None
