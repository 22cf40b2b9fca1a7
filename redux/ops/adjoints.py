"""Divides the gradients of a reduction among passes over the pairs. Those that share a pass share its arithmetic."""

from functools import lru_cache
from typing import NamedTuple

import torch

from ..codegen.terms import operations
from ..formulas.analysis.guards import plain_terms
from ..formulas.analysis.plan import per_pair
from ..formulas.graph import COLUMN, PAIR, PARAMETER, ROW, Node
from ..formulas.operations import times
from ..formulas.reductions import Reduction, adjoint, joined
from ..formulas.variables import variables
from ..runtime.backend import Backend
from ..runtime.problem import Options, Spec
from . import matrices

_POINTS = 2**16  # passes are chosen for this many rows and columns, so that they do not change with the sizes
_MOST_NODES = 256  # of a joined formula. A longer one compiles slowly, and loses its fast form
_TILED_OPERATIONS = 32  # a pair's operations as written that take about as long as the shortest pass on tiles
_SHORT_JOINT = 24  # up to this many features, one pass as written beats two second products (H200)


class AdjointPass(NamedTuple):
    """A sum whose result has the gradients of some variables end to end, for each of its rows and batches."""

    step: Reduction
    variables: tuple[Node, ...]
    is_transposed: bool  # whether it sums over the rows


@lru_cache(maxsize=1024)
def separate_passes(reduction: Reduction, needed: tuple[bool, ...]) -> tuple[AdjointPass, ...]:
    """A pass for each needed variable whose gradient is not zero. The cotangent is variable number `len(needed)`."""
    nodes = (node for node in variables(*reduction.terms) if needed[node.data[0]])
    steps = ((adjoint(reduction, node, len(needed)), node) for node in nodes)
    return tuple(AdjointPass(step, (node,), node.axes == COLUMN) for step, node in steps if step)


@lru_cache(maxsize=1024)
def shared_passes(
    reduction: Reduction,
    needed: tuple[bool, ...],
    backend: Backend,
    dtype: torch.dtype,
    options: Options,
    takes_riders: bool = True,
) -> tuple[AdjointPass, ...]:
    """The gradients of `separate_passes`, in as few passes as pay. A parameter's can join a sum over either axis.

    With `takes_riders`, narrow gradients may also share the products of a pass on tensor cores.
    """
    alone = separate_passes(reduction, needed)
    if len(alone) < 2:
        return alone
    joiner = _Joiner(reduction, len(needed), backend, Spec(1, _POINTS, _POINTS, dtype), options, takes_riders)
    of_points = [own for own in alone if own.variables[0].axes != PARAMETER]
    of_parameters = [own for own in alone if own.variables[0].axes == PARAMETER]
    sides = [own.variables[0].axes for own in of_points]
    if sides.count(COLUMN) > sides.count(ROW):  # parameters go to the side that has more passes for them to join
        of_parameters = list(map(joiner.transposed, of_parameters))

    passes: list[AdjointPass] = []
    # The passes that run as written come first, since any other can join them; and then the widest, which can carry.
    for own in sorted(
        of_points + of_parameters, key=lambda own: 0 if joiner.is_whole(own.step) else 1 / own.step.width
    ):
        for number, other in enumerate(passes):
            if joint := joiner.joint(other, own):
                passes[number] = joint
                break
        else:
            passes.append(own)
    return tuple(passes)


class _Joiner(NamedTuple):
    """Joins the passes of a reduction's gradients, and asks the back end whether that pays."""

    reduction: Reduction
    cotangent: int  # the number of that variable
    backend: Backend
    spec: Spec
    options: Options
    takes_riders: bool

    def is_whole(self, step: Reduction) -> bool:
        return self.backend.takes_whole(step, self.spec, self.options)

    def can_skip(self, step: Reduction) -> bool:
        return self.backend.passes(step, self.spec, self.options)[0].skipping is not None

    def transposed(self, own: AdjointPass) -> AdjointPass:
        """The pass of a single parameter, as a sum over the rows."""
        step = adjoint(self.reduction, own.variables[0], self.cotangent, is_transposed=True)
        return AdjointPass(step, own.variables, is_transposed=True) if step else own

    def joint(self, first: AdjointPass, second: AdjointPass) -> AdjointPass | None:
        """One pass for the gradients of both, or None unless that is faster. `second` has a single variable.

        Either the first carries the second as a rider, or the joint pass runs as written. The second may leave its
        tiles for that if it adds little work, and both may if they are short.
        """
        (node,) = second.variables
        parts = first.step, second.step
        if node.axes != PARAMETER and second.is_transposed != first.is_transposed:
            return None
        if any(step.product.axes != PAIR or matrices.has_products(step) for step in parts):
            return None
        nodes = *first.variables, node
        steps = (adjoint(self.reduction, each, self.cotangent, first.is_transposed) for each in nodes)
        step = joined(filter(None, steps))
        if len(per_pair(plain_terms(step))) > _MOST_NODES:
            return None
        if not self.is_whole(first.step):
            is_carried = self.takes_riders and self.backend.carries(step, self.spec, self.options)
            pays = is_carried or (step.width <= _SHORT_JOINT and self.is_whole(step))
        else:
            adds_little = _operations(step) - _operations(first.step) <= _TILED_OPERATIONS
            pays = self.is_whole(step) and (adds_little or self.is_whole(second.step))
        keeps_skipping = self.can_skip(step) or not any(map(self.can_skip, parts))
        return AdjointPass(step, nodes, first.is_transposed) if pays and keeps_skipping else None


def _operations(step: Reduction) -> int:
    """The operations that compute one pair's summand, without those that add it to the total."""
    return operations((times(*plain_terms(step)),), step.width) - 2 * step.width
