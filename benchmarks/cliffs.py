"""Programs that are far from a plain kernel product: their data, and their formulas."""

from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from . import data
from .data import Data
from .formulas import Formula

_SURFACES, _WIDTH = 16, 8
_S4_BATCHES, _S4_ROWS, _S4_COLUMNS = (4, 256), 8193, 32


def surfaces(device: torch.device) -> Data:
    """Clouds of 4,000 to 10,000 points: the rows, the columns, the signal, and a network's two matrices.

    A row has its coordinates, its 3 × 3 frame and its cloud's number. A column has the first and the last.
    """
    clouds = [data.noise(int(size), 3, device) for size in torch.randint(4000, 10_001, (_SURFACES,))]
    labels = torch.cat([torch.full_like(cloud[:, :1], number) for number, cloud in enumerate(clouds)])
    x = torch.cat(clouds)
    frames, signal = torch.randn(len(x), 9, device=device), torch.randn(len(x), _WIDTH, device=device)
    matrices = (torch.randn(_WIDTH, size, device=device) / size**0.5 for size in (3, _WIDTH))
    return torch.cat([x, frames, labels], 1), torch.cat([x, labels], 1), signal, *matrices


def _surface_convolution(lazy: Any, rows: Tensor, columns: Tensor, *learnt: Tensor) -> Any:
    """As in dMaSIF. It takes the gradients for the signal and both matrices, and gives the result."""
    ends = columns[:, 3].unique_consecutive(return_counts=True)[1].cumsum(0).int()
    blocks = torch.nn.functional.pad(ends, (1, 0)).unfold(0, 2, 1).contiguous()
    side = blocks, torch.arange(1, len(ends) + 1, dtype=torch.int32, device=ends.device), blocks
    x, frame, y = (lazy(each.contiguous()) for each in (rows[:, None, :3], rows[:, None, 3:12], columns[None, :, :3]))
    f, first, second = leaves = [each.detach().requires_grad_() for each in learnt]
    hidden = lazy(first.flatten()).matvecmult(frame.matvecmult(y - x)).relu()
    term = (-x.sqdist(y)).exp() * lazy(second.flatten()).matvecmult(hidden).relu() * lazy(f[None])
    result = term.sum(1, ranges=(*side, *side))
    torch.autograd.grad(result.square().sum(), leaves)
    return result.detach()


def _exact_surface_convolution(rows: Tensor, columns: Tensor, f: Tensor, first: Tensor, second: Tensor) -> Tensor:
    difference = columns[:, :3] - rows[:, None, :3]
    hidden = (difference @ rows[:, 3:12].view(-1, 3, 3).mT @ first.T).relu()
    window = (-difference.square().sum(-1)).exp() * (rows[:, 12:] == columns[:, 3])
    return (window[..., None] * (hidden @ second.T).relu() * f).sum(1)


def state_space(device: torch.device) -> Data:
    """The nodes z, the residues v and the poles w of a layer of S4, as pairs of reals. All the batches share z."""
    z = data.noise(_S4_ROWS, 2, device) * torch.tensor([0, 30], device=device)
    v, w = torch.randn(2, *_S4_BATCHES, _S4_COLUMNS, 2, device=device)
    return z[None, None], v, w[:1] * torch.tensor([0, 30], device=device) - torch.tensor([0.5, 0], device=device)


def _cauchy(lazy: Any, z: Tensor, *learnt: Tensor) -> Any:
    """By the `Genred` of the lazy class's package. It takes the gradients for v and w, and gives the result."""
    reduce = _genred(lazy.__module__.partition(".")[0])
    leaves = [each.detach().requires_grad_() for each in learnt]
    result = reduce(z, *leaves)
    torch.autograd.grad(result.square().sum(), leaves)
    return result.detach()


@cache
def _genred(package: str) -> Any:
    formula = "ComplexDivide(v, z - w) + ComplexDivide(Conj(v), z - Conj(w))"
    module = import_module("pykeops.torch" if package == "pykeops" else "redux")
    return module.Genred(formula, ["z = Vi(2)", "v = Vj(2)", "w = Vj(2)"], axis=1)


def _exact_cauchy(*pairs: Tensor) -> Tensor:
    z, v, w = (torch.view_as_complex(each.contiguous()) for each in pairs)
    z, v, w = z[..., None], v[..., None, :], w[..., None, :]
    return torch.view_as_real((v / (z - w) + v.conj() / (z - w.conj())).sum(-1))


def _repulsion(x: Any, y: Any) -> Any:
    return ((x - y) / (1 + ((x - y) ** 2).sum(-1)) ** 2).sum(1)


def _exact_repulsion(x: Tensor, y: Tensor) -> Tensor:
    difference = x[:, None] - y
    return (difference / (1 + difference.square().sum(-1, keepdim=True)) ** 2).sum(1)


SURFACE_CONVOLUTION = Formula(_surface_convolution, _exact_surface_convolution)
CAUCHY = Formula(_cauchy, _exact_cauchy)
TSNE = Formula(lambda lazy, x, y: _repulsion(lazy(x[:, None]), lazy(y[None])), _exact_repulsion)
