"""The tasks of a launch: which rows each block reduces, over which intervals of columns (kernels/tasks.cuh)."""

from ...codegen.cuda.arguments import DenseSchedule, Interval
from ...codegen.cuda.geometry import Geometry
from ...codegen.cuda.tiling import Tiling
from ...codegen.terms import operations, power_of_two
from ..sparsity import BlockCSR

TILE_UNIT = 128  # columns: the width of every tile of the tiled engines divides this
_USUAL_OPERATIONS = 256  # of one pair. A costlier formula's overhead is worth fewer of its columns
_MOST_SEGMENTS = 32  # into which a split's probes cut it; a power of two
_MOST_WAVES = 16  # beyond this many waves of blocks, a ragged last one costs little
_TAIL = 0.25  # blocks drift apart, so the last of several waves takes this much longer (gauss-d64 on an H200)
_TAPERED_SPLITS = 10  # of a launch whose splits shrink. The last has a fortieth of the columns
_LEAST_TAPERED = 2**16  # the fewest columns of such a launch
_LONGEST_TASKS = 4  # a block-sparse launch should last at least this many times its longest task
_OVERHEADS = 2  # the mean block-sparse task should last at least this many times a task's overhead


def task_overhead(geometry: Geometry, k: int) -> int:
    """A task's fixed cost, in columns: it writes its own state, and finds its own smallest values from nothing."""
    cost = 1 if isinstance(geometry, Tiling) else operations(geometry.terms, geometry.chunk) // _USUAL_OPERATIONS
    return max((256 + 32 * geometry.chunk + 512 * k) // max(cost, 1), 4 * k, 1)


def split_unit(geometry: Geometry, overhead: int) -> int:
    """Splits end at multiples of so many columns."""
    return TILE_UNIT if isinstance(geometry, Tiling) else power_of_two(overhead // 8, TILE_UNIT)


def dense(
    rows: int,
    block_rows: int,
    columns: Interval,
    most_splits: int,
    is_shared: bool,
    is_by_rows: bool,
    is_probed: bool,
    unit: int = TILE_UNIT,
) -> DenseSchedule:
    """Splits end at multiples of `unit`. With `is_probed`, a task first visits an even sample of its columns."""
    corner = columns.first - columns.first % unit
    step = -(-(columns.end - corner) // (most_splits * unit)) * unit
    return DenseSchedule(
        rows=rows,
        block_rows=block_rows,
        row_blocks=-(-rows // block_rows),
        first_column=columns.first,
        end_column=columns.end,
        corner=corner,
        step=step,
        splits=-(-(columns.end - corner) // step),
        unit=unit,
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
    sizes = csr.sizes  # a band's last block counts as half full
    blocks = batches * max(sizes.rows // block_rows + csr.bands // 2, csr.bands)
    work = batches * max(sizes.pairs // block_rows + sizes.columns // 2, sizes.columns)
    wanted = -(-_LONGEST_TASKS * concurrent_blocks * sizes.longest // work)
    useful = work // (_OVERHEADS * overhead * blocks)
    return max(min(wanted, useful, _MOST_WAVES * concurrent_blocks // blocks), 1)


def best_splits(
    blocks: int,
    columns: int,
    concurrent_blocks: int,
    overhead: int,
    least: int,
    unit: int | None,
    drift: bool,
    is_wide: bool,
) -> int:
    """The number of splits of the columns (as in split-K), so that the blocks fill the GPU in whole waves.

    Each block costs its columns, and `overhead` columns more for starting and for its share of the merge. With a
    `unit`, splits as short as that may fill a GPU that would else be idle. Blocks that `drift` apart, as many small
    ones on one multiprocessor do, give even a single wave a tail. Each split of a result that `is_wide`
    is about as large as an input, so those must save a tenth of the time.
    """

    def cost(splits: int) -> float:
        waves = -(-blocks * splits // concurrent_blocks)
        return (waves + (_TAIL if drift or waves > 1 else 0)) * (columns / splits + overhead)

    useful = max(columns // overhead, min(concurrent_blocks // blocks, columns // unit) if unit else 0, 1)
    least = min(max(least, 1), useful)
    best = min(range(least, min(least + _MOST_WAVES * concurrent_blocks // blocks, useful) + 1), key=cost)
    return least if is_wide and cost(best) > 0.9 * cost(least) else best
