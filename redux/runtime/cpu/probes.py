"""Quick tests on a few points of the first batch, which spare data that cannot skip the ordering and the pilot."""

import torch
from torch import Tensor

from ...codegen.cpu.processor import Processor
from ...formulas.analysis.guards import unmarked
from ...formulas.graph import COLUMN, ROW, rewrite
from ...formulas.reductions import Reduction
from ...formulas.skipping.coordinates import MOST_FEATURES
from ...formulas.variables import variables
from ..aten.evaluate import evaluate
from ..problem import Problem
from .choice import coordinate_vectors, samples_terms
from .hoisting import hoist
from .projection import sample

_PROBES = 15  # points whose neighbours are sought
_SPARSITY = 16  # they are sought among one column in this many
_CLOSE = 0.5  # a neighbour is close if it lies within this share of the point's median distance
_SAMPLED = {ROW: (8, 1), COLUMN: (1, 128)}  # the shape that each side's sample has among the pairs
SAMPLED_PAIRS = _SAMPLED[ROW][0] * _SAMPLED[COLUMN][1]
_FEATURES = 4  # only this many features of a wide result are tested
_LEAST_NEGLIGIBLE = 0.5  # a walk needs at least this share of the terms to be negligible


def may_gain(reduction: Reduction, problem: Problem, processor: Processor) -> bool:
    """False if a sample shows that a walk would skip few pairs."""
    if samples_terms(reduction, problem.spec):
        return _has_negligible_terms(reduction, problem)
    _, column = coordinate_vectors(reduction)
    return column.size <= MOST_FEATURES or _has_close_points(hoist((column,), problem, processor)[0][0])


def _has_close_points(columns: Tensor) -> bool:
    """Whether most columns have a much closer neighbour than usual. Otherwise no box of them is far from any point."""
    probes, others = sample(columns, _PROBES + len(columns) // _SPARSITY + 1).tensor_split([_PROBES])
    distances = torch.cdist(probes, others, compute_mode="donot_use_mm_for_euclid_dist")
    return bool((distances.amin(1) <= _CLOSE * distances.median(1).values).sum() > _PROBES // 2)


def _has_negligible_terms(reduction: Reduction, problem: Problem) -> bool:
    """Whether most terms are lost in the rounding of their row's mean term."""
    known = {}
    for node in variables(*reduction.terms):
        rows, columns = _SAMPLED.get(node.axes, (1, 1))
        known[node] = sample(problem.tensors[node.data[0]][0], rows * columns).view(1, rows, columns, -1)
    written = rewrite(reduction.terms, unmarked)
    value, weight = (term[..., :_FEATURES] for term in evaluate(written, known, next(iter(known.values()))))
    if reduction.kind == "exp_sum":
        value = (value - value.amax(2, keepdim=True)).exp()
    terms = (value * weight).abs_().nan_to_num_(0)
    is_negligible = (terms <= terms.mean(2, keepdim=True) * torch.finfo(terms.dtype).eps).all(3)
    return int(is_negligible.sum()) >= _LEAST_NEGLIGIBLE * is_negligible.numel()
