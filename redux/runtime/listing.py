"""Lists the pairs that pass a scalar mask, by rows. They are first counted, so the result is allocated once.

A back end may have kernels for this. Otherwise a sum counts each row's pairs, and searches for so many find them. That
takes whatever a sum and a search take: tensor cores, cells, and any device.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formulas.analysis.masks import Ranking, listing, ranking, tied
from ..formulas.graph import ONE, Node
from ..formulas.operations import where
from ..formulas.reductions import Reduction
from ..formulas.variables import variables
from . import dispatch, grouping
from .backend import LONGEST_SORTED, Listing
from .problem import Options, Problem
from .slabs import SLAB_BYTES

_FEW = 32  # one search takes all the rows that have up to this many pairs
_SPREAD = 8  # a search for more takes only the rows that have over 1/8 as many as its longest
_BYTES_PER_KEPT = 64  # what a search and the steps after it hold for each entry of its result
_MOST_COUNTED = 2**24  # float32 counts exactly up to here


class Pairs(NamedTuple):
    """Pairs in CSR, over the rows of all the batches in turn. A row's columns ascend."""

    offsets: Tensor
    columns: Tensor
    values: Tensor | None  # of a formula, (pairs, features), if they were asked for and came at no cost


def run(mask: Node, formula: Node, problem: Problem, options: Options, admit: Callable[[int], None]) -> Pairs:
    """The pairs where `mask` is not 0, with the values of `formula` if the kernels give them anyway.

    `admit` gets the number of pairs before any of them takes memory, and may raise.
    """
    like, spec = problem.tensors[0], problem.spec
    backend = dispatch.backend_for(like.device, options.engine)
    blocks = problem.blocks()
    if blocks:
        problem = grouping.sorted_problem(problem, blocks, (mask, formula))._replace(spec=spec.within(blocks.csr))
    weight = formula if formula.size == 1 else ONE
    if not problem.spec.pairs_within(problem.csr()):
        found = None
        counts = like.new_zeros((spec.batches, spec.rows), dtype=torch.int64)
    else:
        found = backend.listing(listing(mask, weight), problem, options)
        counts = found.counts if found else _counts(mask, problem, options)

    order = blocks.row_order if blocks else None
    as_given = counts if order is None else torch.empty_like(counts).index_copy_(1, order, counts)
    lengths = pad(as_given.flatten(), (1, 0))
    offsets = lengths.cumsum(0)
    total, longest = torch.stack([offsets[-1], lengths.max()]).tolist()
    admit(total)
    starts = offsets[:-1].view(counts.shape)
    starts = starts if order is None else starts[:, order]
    columns, values = like.new_empty(total, dtype=torch.int64), like.new_empty(total)
    has_values = formula is (weight if found else ranking(mask).compared)
    if found and total:
        _fill(found, offsets, starts, longest, columns, values)
    elif total:
        _search(ranking(mask), problem, options, counts, starts, columns, values)
        if (sign := ranking(mask).sign) and (values == sign * torch.inf).any():
            _search(tied(mask), problem, options, counts, starts, columns, values)
            has_values = False
    columns = grouping.as_given(columns, blocks) if blocks else columns
    return Pairs(offsets, columns, values[:, None] if has_values else None)


def rows_of(offsets: Tensor, count: int) -> Tensor:
    """The row of each of the `count` pairs."""
    return torch.repeat_interleave(offsets.diff(), output_size=count)


def _fill(found: Listing, offsets: Tensor, starts: Tensor, longest: int, columns: Tensor, values: Tensor) -> None:
    """Fills in the columns and the values by a back end's kernels, and sorts each row's if they do not ascend."""
    entries = values.new_empty((len(values), 2))
    found.fill(entries, starts)
    if found.sort and longest <= LONGEST_SORTED:
        return found.sort(offsets, entries, columns, values)
    columns.copy_(entries.view(torch.int32)[:, 0])
    if found.sort:
        order = rows_of(offsets, len(columns)).bitwise_left_shift_(32).add_(columns).argsort()
        columns.copy_(columns[order])
        values.copy_(entries[order, 1])
    else:
        values.copy_(entries[:, 1])


def _counts(mask: Node, problem: Problem, options: Options) -> Tensor:
    """Each row's number of pairs. Any precision finds the same pairs, but only the default counts them exactly."""
    counting = Reduction("sum", where(mask, 1, 0))
    (counts,) = dispatch.run(counting, problem.with_spec(k=0, types=()), options._replace(precision="accurate"))
    if problem.columns > _MOST_COUNTED and counts.max() >= _MOST_COUNTED:
        raise ValueError(f"this engine lists under {_MOST_COUNTED:,} pairs for each row: split the columns")
    return counts[..., 0].long()


def _search(
    ranked: Ranking, problem: Problem, options: Options, counts: Tensor, starts: Tensor, columns: Tensor, values: Tensor
) -> None:
    """Fills in the columns, and the values that the mask compares if its ranking has them."""
    key, sign, _, limit = ranked
    if limit and limit.op in ("variable", "constant"):  # any other might round differently here than in a kernel
        like = problem.tensors[0]
        limits = problem.tensors[limit.data[0]][..., 0] if limit.op == "variable" else like.new_full((), limit.data[0])
        problem = problem.with_spec(has_ceilings=True)._replace(ceilings=sign * limits.expand(counts.shape))
    spare = max(sum(tensor.nbytes for tensor in (*problem.tensors, columns)), 4 * SLAB_BYTES)
    for rows, k in _similar_rows(counts.amax(0), spare // (_BYTES_PER_KEPT * problem.batches)):
        part = problem if len(rows) == problem.rows else problem.of_rows(variables(key), rows)
        keys, found = (each[:, :, 0] for each in dispatch.run(Reduction("smallest", key), part.with_spec(k=k), options))
        ranks = torch.arange(k, device=rows.device)
        is_listed = ranks < counts[:, rows, None]
        if sign:
            found, order = found.where(is_listed, problem.columns).sort()
            keys = keys.gather(2, order)
        listed = is_listed.flatten().nonzero()[:, 0]
        places = (starts[:, rows, None] + ranks).flatten()[listed]
        columns[places] = found.flatten()[listed]
        if sign:
            values[places] = sign * keys.flatten()[listed]


def _similar_rows(counts: Tensor, most_kept: int) -> Iterator[tuple[Tensor, int]]:
    """Yields rows with similar counts, and the greatest of those. Their product stays within `most_kept`."""
    while k := int(counts.max()):
        is_taken = counts > (0 if k <= _FEW else k // _SPREAD)
        yield from ((rows, k) for rows in is_taken.nonzero()[:, 0].split(max(most_kept // k, 1)))
        counts = counts.masked_fill(is_taken, 0)
