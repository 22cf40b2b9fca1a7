"""Bounds on the memory that the `simd` engine holds."""

import torch

from ...codegen.cpu import search
from ...codegen.cpu.layout import Layout
from ...formulas.analysis.plan import per_pair
from ...formulas.graph import COLUMN, ROW, walk
from ...formulas.skipping.coordinates import MOST_FEATURES
from ...formulas.skipping.shells import CENTRES, LEAST_FEATURES
from ..backend import Memory
from ..problem import Spec
from .choice import samples_terms
from .probes import SAMPLED_PAIRS
from .schedule import LEAST_SPLIT, MOST_SPLIT_ROWS

_SORT_BYTES = 48  # for a point: its key, its number, and their copies in the sort


def of_layout(layout: Layout, spec: Spec, walks: bool) -> list[Memory]:
    """The inputs, as if every node of them were held at once; the threads' scratch memory; the splits; and a tree."""
    real_bytes, width = spec.dtype.itemsize, layout.reduction.width
    inputs = Memory.of_points({node: node.size * real_bytes for node in walk(layout.inputs)})
    stored = layout.tile * (1 + sum(form.routine.stored for form in layout.forms))
    if layout.lanes_hold == "columns":
        stored += layout.tile * layout.features(COLUMN)
    scratch = (layout.features(ROW) + stored + 12 * width) * layout.type.lanes * real_bytes
    scratch += search.scratch_bytes(layout.type, width, spec.k)
    state = 48 * width * max(spec.k, 1)  # of a row in one split, with what merging it takes
    splits = Memory(pair=state / LEAST_SPLIT, most=state * MOST_SPLIT_ROWS, fixed=torch.get_num_threads() * scratch)
    if layout.lanes_hold == "columns":  # each lane has a state in each task, and a row has two tasks or more
        splits = splits._replace(column=2 * spec.rows * layout.type.lanes * state / (LEAST_SPLIT * max(spec.k, 1)))
    if not walks:
        return [inputs, splits]
    tables = 3 * CENTRES if layout.features(COLUMN) >= LEAST_FEATURES else 0  # with their ordered copy and its boxes
    point = _SORT_BYTES + (2 * MOST_FEATURES + tables) * real_bytes
    row, column = (point + share * layout.features(axes) * real_bytes for axes, share in [(ROW, 1), (COLUMN, 1.5)])
    is_sampled = samples_terms(layout.reduction, spec)
    sampled = sum(node.size for node in per_pair(layout.reduction.terms)) if is_sampled else 0
    return [inputs, splits, Memory(row=row, column=column, fixed=SAMPLED_PAIRS * sampled * real_bytes)]
