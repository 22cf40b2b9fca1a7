"""Each point's distances from a few centres, which order a CPU's points by cells and bound their distances."""

from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from ...codegen.cpu.processor import Processor
from ...formulas.analysis.plan import Plan, exactly
from ...formulas.graph import Node
from ...formulas.skipping.shells import CENTRES, Shells
from .hoisting import summed


def tables(shells: Shells, inputs: Mapping[Node, Tensor], centres: Tensor, processor: Processor) -> list[Tensor]:
    """The distances of the rows and of the columns from the centres, each as (batches, points, CENTRES).

    `centres` has the centres' column numbers, for each batch. A distance that is not finite is NaN, since an overflow
    must rule nothing out.
    """
    rows, columns = inputs[shells.row], inputs[shells.column]
    others = [
        columns.expand(len(centres), -1, -1)[torch.arange(len(centres), device=centres.device)[:, None], centres],
        torch.eye(CENTRES, dtype=columns.dtype, device=columns.device)[None],
        *([inputs[shells.scale]] if shells.scale else []),
    ]

    def table(points: Tensor) -> Tensor:
        distances = summed(_plan(shells), [points, *others], points.shape[1], CENTRES, processor)
        return (distances.sqrt_() if shells.is_squared else distances).nan_to_num_(torch.nan, torch.nan)

    of_columns = table(columns)
    return [of_columns if rows.is_set_to(columns) else table(rows), of_columns]


@lru_cache(maxsize=1024)
def _plan(shells: Shells) -> Plan:
    return exactly(shells.measuring())
