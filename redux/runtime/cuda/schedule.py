"""The tasks of a launch: which rows each block reduces, over which intervals of columns (kernels/tasks.cuh)."""

from ...codegen.cuda.arguments import DenseSchedule, Interval
from ..sparsity import BlockCSR

_COLUMN_UNIT = 128  # every tile's width divides this, and splits end at its multiples
_MOST_SEGMENTS = 32  # between the probes of a split, a power of two
_MOST_WAVES = 16  # beyond this many waves of blocks, a ragged last one costs little
_TAIL = 0.25  # blocks drift apart, so the last of several waves takes this much longer (gauss-d64 on an H200)
_TAPERED_SPLITS, _LEAST_TAPERED = 10, 2**16  # the last has a fortieth of the columns, which must be so many in all
_LONGEST_TASKS = 4  # a block-sparse launch should last at least this many times its longest task
_OVERHEADS = 2  # the mean block-sparse task should last at least this many times a task's overhead


def dense(
    rows: int, block_rows: int, columns: Interval, most_splits: int, is_shared: bool, is_by_rows: bool, is_probed: bool
) -> DenseSchedule:
    """With `is_probed`, a task first visits an even sample of its columns (kernels/schedule.cuh)."""
    corner = columns.first - columns.first % _COLUMN_UNIT
    step = -(-(columns.end - corner) // (most_splits * _COLUMN_UNIT)) * _COLUMN_UNIT
    return DenseSchedule(
        rows=rows,
        block_rows=block_rows,
        row_blocks=-(-rows // block_rows),
        first_column=columns.first,
        end_column=columns.end,
        corner=corner,
        step=step,
        splits=-(-(columns.end - corner) // step),
        unit=_COLUMN_UNIT,
        most_segments=_MOST_SEGMENTS if is_probed else 0,
        is_shared=is_shared,
        is_by_rows=is_by_rows,
    )


def tapered(even: DenseSchedule, concurrent_blocks: int) -> DenseSchedule:
    """The same launch in splits that shrink, one after another, if it is large enough for that.

    One outlier can have all its block's tiles reviewed, at six times the time. Such a task then ends before the
    launch would anyway, wherever its rows lie.
    """
    if even.row_blocks < 2 * concurrent_blocks or even.end_column - even.corner < _LEAST_TAPERED:
        return even
    return even._replace(step=0, splits=_TAPERED_SPLITS, is_by_rows=False)


def sparse_splits(csr: BlockCSR, batches: int, block_rows: int, concurrent_blocks: int, overhead: int) -> int:
    """The number of splits of each band, so that the longest task is a small share of the launch."""
    blocks = batches * -(-csr.heights // block_rows)
    work = int(blocks @ csr.lengths)
    wanted = -(-_LONGEST_TASKS * concurrent_blocks * int(csr.lengths.max()) // work)
    useful = work // (_OVERHEADS * overhead * int(blocks.sum()))
    return max(min(wanted, useful, _MOST_WAVES * concurrent_blocks // int(blocks.sum())), 1)


def best_splits(blocks: int, columns: int, concurrent_blocks: int, overhead: int, least: int) -> int:
    """The number of splits of the columns (as in split-K), so that the blocks fill the GPU in whole waves.

    Each block costs its columns, and `overhead` columns more for starting and for its share of the merge.
    """

    def cost(splits: int) -> float:
        waves = -(-blocks * splits // concurrent_blocks)
        return (waves + _TAIL * (waves > 1)) * (columns / splits + overhead)

    useful = max(columns // overhead, 1)
    least = min(max(least, 1), useful)
    return min(range(least, min(least + _MOST_WAVES * concurrent_blocks // blocks, useful) + 1), key=cost)
