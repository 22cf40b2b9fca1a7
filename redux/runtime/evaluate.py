"""Formulas as PyTorch operations, on tensors whose last axis holds the features."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from ..formulas.graph import Node, walk
from ..formulas.variables import variables

_SAMPLE = 255  # points that a centre or a balance is estimated from

ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "div": torch.div,
    "neg": torch.neg,
    "power": torch.pow,
    "pow": torch.pow,
    "exp": torch.exp,
    "log": torch.log,
    "sqrt": torch.sqrt,
    "rsqrt": lambda a: a.rsqrt().masked_fill_(a == 0, 0),
    "sin": torch.sin,
    "cos": torch.cos,
    "abs": torch.abs,
    "minimum": torch.minimum,
    "less": lambda a, b: (a < b).to(a.dtype),
    "equal": lambda a, b: (a == b).to(a.dtype),
    "where": lambda test, a, b: torch.where(test != 0, a, b),
}


def evaluate(roots: tuple[Node, ...], known: Mapping[Node, Tensor], like: Tensor) -> list[Tensor]:
    """The values of `roots`, from the `known` nodes. Constants take their dtype, device and rank from `like`."""
    values = dict(known)
    for node, dead in _steps(roots, frozenset(known)):
        values[node] = _compute(node, [values[arg] for arg in node.args], like)
        for arg in dead:
            del values[arg]
    return [values[root] for root in roots]


def hoist(nodes: tuple[Node, ...], tensors: Sequence[Tensor]) -> dict[Node, Tensor]:
    """The values (batch, points, features) of nodes that depend on one index at most."""
    known = {node: tensors[node.data[0]] for node in variables(*nodes)}
    return dict(zip(nodes, evaluate(nodes, known, tensors[0]), strict=True))


@lru_cache(maxsize=4096)
def _steps(roots: tuple[Node, ...], known: frozenset[Node]) -> list[tuple[Node, list[Node]]]:
    """Each node to compute, with the nodes whose memory can go after it."""
    steps: dict[Node, list[Node]] = {node: [] for node in walk(roots, known.__contains__) if node not in known}
    last_use = {arg: node for node in steps for arg in node.args if arg not in roots}
    for arg, node in last_use.items():
        steps[node].append(arg)
    return list(steps.items())


def _compute(node: Node, args: list[Tensor], like: Tensor) -> Tensor:
    if node.op in ELEMENTWISE:
        return ELEMENTWISE[node.op](*args, *node.data)
    match node.op, args:
        case "constant", []:
            return like.new_full((1,) * like.dim(), node.data[0])
        case "positions", []:
            return torch.arange(node.size, dtype=like.dtype, device=like.device).view(*(1,) * (like.dim() - 1), -1)
        case "sum", [a]:
            return a.sum(-1, keepdim=True)
        case "min" | "max", [a]:
            return (torch.amin if node.op == "min" else torch.amax)(a, -1, keepdim=True)
        case "argmin" | "argmax", [a]:
            return (torch.argmin if node.op == "argmin" else torch.argmax)(a, -1, keepdim=True).to(a.dtype)
        case "window", [a]:
            return a.narrow(-1, node.data[0], node.size)
        case "pad", [a]:
            return torch.nn.functional.pad(a, (node.data[0], node.size - node.data[0] - a.shape[-1]))
        case "spread", [a]:
            stride = node.data[0]
            repeats = node.size // (stride * a.shape[-1])
            return a[..., None, :, None].expand(*a.shape[:-1], repeats, -1, stride).flatten(-3)
        case "collect", [a]:
            return a.unflatten(-1, (-1, node.size, node.data[0])).sum((-3, -1))
        case "median", [a]:
            ordered = _sample(a).nan_to_num(0, 0, 0).sort(1).values
            return ordered.narrow(1, ordered.shape[1] // 2, 1)
        case "balance", [left, right]:
            return ((_typical_exponent(right) - _typical_exponent(left)) / 2).nan_to_num(0).round().exp2()
    raise NotImplementedError(f"{node.op} has no PyTorch form")


def _sample(points: Tensor) -> Tensor:
    return points[:, :: -(-points.shape[1] // _SAMPLE)]


def _typical_exponent(points: Tensor) -> Tensor:
    """Per feature, the mean of log2 |x| over a sample's finite values other than 0; NaN if there is none."""
    return _sample(points).abs().log2().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(1, keepdim=True)
