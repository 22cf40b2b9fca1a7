"""Divides the gradients of a reduction among passes over the pairs. Those that share a pass share its arithmetic."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen.terms import operations
from ..formulas.analysis.guards import plain_terms
from ..formulas.analysis.plan import per_pair
from ..formulas.graph import COLUMN, PAIR, PARAMETER, Node
from ..formulas.operations import times
from ..formulas.reductions import Reduction, adjoint, joined
from ..formulas.variables import variables
from ..runtime.backend import Backend
from ..runtime.problem import Options, Spec
from . import matrices

_POINTS = 2**16  # a side, for which the passes are chosen. So they do not change with the sizes
_MOST_NODES = 256  # of a joined formula. A longer one compiles slowly, and loses its fast form
_TILED_OPERATIONS = 32  # as written, that take about as long as the shortest pass on tiles


class AdjointPass(NamedTuple):
    """A sum whose result has the gradients of some variables end to end, for each of its rows and batches."""

    step: Reduction
    variables: tuple[Node, ...]
    is_transposed: bool  # whether it sums over the rows


@lru_cache(maxsize=1024)
def separate_passes(reduction: Reduction, needed: tuple[bool, ...]) -> tuple[AdjointPass, ...]:
    """One for each needed variable whose gradient is not zero. The cotangent is the variable after all those."""
    nodes = (node for node in variables(*reduction.terms) if needed[node.data[0]])
    steps = ((adjoint(reduction, node, len(needed)), node) for node in nodes)
    return tuple(AdjointPass(step, (node,), node.axes == COLUMN) for step, node in steps if step)


@lru_cache(maxsize=1024)
def shared_passes(
    reduction: Reduction, needed: tuple[bool, ...], backend: Backend, dtype: torch.dtype, options: Options
) -> tuple[AdjointPass, ...]:
    """The same gradients in as few passes as pay. A parameter's can join a sum over either axis."""
    spec = Spec(1, _POINTS, _POINTS, dtype)

    def is_whole(step: Reduction) -> bool:
        return backend.takes_whole(step, spec, options)

    def can_skip(step: Reduction) -> bool:
        return backend.passes(step, spec, options)[0].skipping is not None

    def together(first: AdjointPass, second: AdjointPass) -> AdjointPass | None:
        """Their joint pass, if it is faster than both. One on tiles may only join one that is as written anyway."""
        (node,), parts = second.variables, (first.step, second.step)
        if node.axes != PARAMETER and second.is_transposed != first.is_transposed:
            return None
        if not all(step.product.axes == PAIR and not matrices.has_products(step) for step in parts):
            return None
        nodes = *first.variables, node
        step = joined(filter(None, (adjoint(reduction, each, len(needed), first.is_transposed) for each in nodes)))
        if len(per_pair(plain_terms(step))) > _MOST_NODES or not is_whole(first.step) or not is_whole(step):
            return None
        pays = is_whole(second.step) or _operations(step) - _operations(first.step) <= _TILED_OPERATIONS
        keeps_skipping = can_skip(step) or not any(map(can_skip, parts))
        return AdjointPass(step, nodes, first.is_transposed) if pays and keeps_skipping else None

    def turned(own: AdjointPass) -> AdjointPass:
        """A lone parameter's pass, over the other axis."""
        step = adjoint(reduction, own.variables[0], len(needed), is_transposed=True)
        return AdjointPass(step, own.variables, True) if step else own

    alone = separate_passes(reduction, needed)
    if len(alone) < 2:
        return alone
    of_points = [own for own in alone if own.variables[0].axes != PARAMETER]
    of_parameters = [own for own in alone if own.variables[0].axes == PARAMETER]
    # Parameters go to the side with more passes for them to take in. Those as written come first, for others to join.
    if sum(1 if own.variables[0].axes == COLUMN else -1 for own in of_points) > 0:
        of_parameters = list(map(turned, of_parameters))
    passes: list[AdjointPass] = []
    for own in sorted(of_points + of_parameters, key=lambda own: not is_whole(own.step)):
        joints = ((n, joint) for n, other in enumerate(passes) if (joint := together(other, own)))
        place, joint = next(joints, (len(passes), own))
        passes[place : place + 1] = [joint]
    return tuple(passes)


def _operations(step: Reduction) -> int:
    """Those of one pair's summand."""
    return operations((times(*plain_terms(step)),), step.width) - 2 * step.width
