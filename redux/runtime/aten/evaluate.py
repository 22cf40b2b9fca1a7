"""Formulas as PyTorch operations, on tensors whose last axis holds the features."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ...formulas.analysis.plan import hoisted
from ...formulas.graph import Node, walk
from ...formulas.text.describe import INFIX
from ...formulas.variables import variables
from . import scans
from .primitives import ELEMENTWISE, feature_sum

_SAMPLE = 255  # the most points that a centre or a balance is estimated from

_WITH_OUT: dict[str, Callable[..., Tensor]] = {**ELEMENTWISE, "sum": feature_sum}


class Scratch:
    """Memory that lasts from tile to tile. On a CPU, faulting in fresh pages takes longer than the arithmetic."""

    def __init__(self, like: Tensor) -> None:
        self._buffers: dict[Hashable, Tensor] = defaultdict(lambda: like.new_empty(0))

    def __getitem__(self, key: Hashable) -> Tensor:
        """An empty tensor to pass as `out`, which reuses the memory that this key had before."""
        return self._buffers[key].resize_(0)


def evaluate(
    roots: tuple[Node, ...], known: Mapping[Node, Tensor], like: Tensor, scratch: Scratch | None = None
) -> list[Tensor]:
    """The values of `roots`, from the `known` nodes. Constants take their dtype, device and rank from `like`.

    The results may live in `scratch`, until its next use.
    """
    values = dict(known)
    for node, operands, numbers, dead, slot, overwrites in _steps(roots, frozenset(known)):
        args = [values[operand] for operand in operands]
        if node.op not in _WITH_OUT:
            values[node] = _compute(node, args, like)
        elif overwrites is None:
            values[node] = _WITH_OUT[node.op](*args, *numbers, out=scratch[slot] if scratch else None)
        else:
            has_every_batch = all(arg.shape[0] <= values[overwrites].shape[0] for arg in args)
            values[node] = _WITH_OUT[node.op](*args, *numbers, out=values[overwrites] if has_every_batch else None)
        for arg in dead:
            del values[arg]
    return [values[root] for root in roots]


def hoist(nodes: tuple[Node, ...], tensors: Sequence[Tensor]) -> dict[Node, Tensor]:
    """The values (batch, points, features) of nodes that depend on one index at most."""
    known = {node: tensors[node.data[0]] for node in variables(*nodes)}
    return dict(zip(nodes, evaluate(nodes, known, tensors[0]), strict=True))


@lru_cache(maxsize=4096)
def most_values(roots: tuple[Node, ...]) -> int:
    """How many scratch buffers it takes to evaluate the roots over a tile's pairs."""
    return len({step.slot for step in _steps(roots, frozenset(hoisted(roots)))})


def peak_features(nodes: tuple[Node, ...], axes: int) -> int:
    """The most features on these axes that hoisting the nodes holds at once."""
    held = peak = 0
    for step in _steps(nodes, frozenset(variables(*nodes))):
        if step.node.axes == axes:
            held += step.node.size
        peak = max(peak, held)
        held -= sum(node.size for node in step.dead if node.axes == axes and node.op != "variable")
    return peak


class _Step(NamedTuple):
    """One PyTorch operation in the evaluation of a formula."""

    node: Node
    operands: tuple[Node, ...]
    numbers: tuple[float, ...]  # further arguments of an element-wise function
    dead: list[Node]  # the operands that no later step reads
    slot: int = 0  # the result's key in a Scratch
    overwrites: Node | None = None  # the dead operand whose memory the result takes instead, if any


@lru_cache(maxsize=4096)
def _steps(roots: tuple[Node, ...], known: frozenset[Node]) -> list[_Step]:
    """The operations that compute the roots from the known nodes, in order."""
    steps: list[_Step] = []
    needed = set(roots)
    for node in reversed(walk(roots, known.__contains__)):
        if node in needed and node not in known:
            operands, numbers = node.args, node.data
            # A constant passed as a Python number takes no launch. But a divisor must stay a tensor, since on a GPU
            # PyTorch would multiply by the number's reciprocal.
            if node.op in INFIX and node.op != "div" and node.args[1].op == "constant":
                operands, numbers = node.args[:1], node.args[1].data
            steps.append(_Step(node, operands, numbers, [n for n in dict.fromkeys(operands) if n not in needed]))
            needed.update(operands)
    return list(_with_slots(steps[::-1]))


def _with_slots(steps: list[_Step]) -> Iterator[_Step]:
    """Assigns memory: a step works in place, or in the most recently freed slot of its size, which is still cached."""
    viewed = {step.operands[0] for step in steps if step.node.op in ("window", "spread", "permute")}
    slots: dict[Node, int] = {}
    free: dict[int, list[int]] = defaultdict(list)
    for step in steps:
        node = step.node
        overwrites = None
        freed = [dead for dead in step.dead if dead in slots and dead not in viewed]
        alike = [dead for dead in freed if (dead.size, dead.axes) == (node.size, node.axes)]
        if alike and node.op in ELEMENTWISE:
            overwrites = alike[0]
            slots[node] = slots[overwrites]
            freed.remove(overwrites)
        elif node.op in _WITH_OUT:
            slots[node] = free[node.size].pop() if free[node.size] else len(slots)
        yield step._replace(slot=slots.get(node, 0), overwrites=overwrites)
        for dead in freed:
            free[dead.size].append(slots[dead])


def _compute(node: Node, args: list[Tensor], like: Tensor) -> Tensor:
    """The value of a node that is not element-wise, in memory of its own or as a view."""
    match node.op, args:
        case "constant", []:
            return like.new_ones((1,) * like.dim()).mul_(node.data[0])  # a fill would refuse what overflows
        case "positions", []:
            return torch.arange(node.size, dtype=like.dtype, device=like.device).view(*(1,) * (like.dim() - 1), -1)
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
            return torch.unflatten(a, -1, (-1, node.size, node.data[0])).sum((-3, -1))
        case "permute", [a]:
            shape, order = node.data
            moved = torch.unflatten(a, -1, shape).movedim(
                [axis - len(shape) for axis in order], [*range(-len(shape), 0)]
            )
            return moved.flatten(-len(shape))
        case "soft_dtw", [costs, gamma]:
            return scans.soft_dtw(costs, gamma, node.data[0], is_whole=node.size > 1)
        case "sweep", [sources, *weights]:
            return scans.sweep(sources, weights, *node.data)
        case "median", [a]:
            ordered = _sample(a).nan_to_num(0, 0, 0).sort(1).values
            return ordered.narrow(1, ordered.shape[1] // 2, 1)
        case "balance", [left, right]:
            return ((_typical_exponent(right) - _typical_exponent(left)) / 2).nan_to_num(0).round().exp2()
    raise NotImplementedError(f"{node.op} has no PyTorch form")


def _sample(points: Tensor) -> Tensor:
    return points if points.shape[1] <= _SAMPLE else points[:, :: -(-points.shape[1] // _SAMPLE)]


def _typical_exponent(points: Tensor) -> Tensor:
    """Per feature, the mean of log2 |x| over a sample's finite values other than 0; NaN if there is none."""
    return _sample(points).abs().log2().nan_to_num(torch.nan, torch.nan, torch.nan).nanmean(1, keepdim=True)
