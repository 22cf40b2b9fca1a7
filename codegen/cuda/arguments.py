"""The kernels' arguments, and the records that they point to, declared once.

`header` prints them as the C++ structs of `arguments.cuh`, and the runtime fills the same records by name. An `int` is
a 64-bit integer, and a pointer is given as a tensor, an address or None. So every field of an argument has 8 bytes.
"""

from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

Int32 = Annotated[Any, "int"]  # only in the records that lie in arrays

# A rider is a narrow sum that uses the products of another sum, its carrier (formulas/analysis/riders.py). Each rider
# lengthens the kernel's loop, and takes some registers.
MOST_RIDERS = 2

# The sizes that the kernels of cells and their launches share (docs/cells.md).
CELLS = 64  # the cells in a division
SHELLS = 32  # the shells in a cell
SAMPLED_COLUMNS = 1024  # k-means finds the centres from so many columns
PILOT_COLUMNS = 256  # the pilot takes so many columns for each of its rows
PILOT_UNIT = 4  # the verdict counts the work of so many pairs as 1


class Operand(NamedTuple):
    """An array with a batch axis."""

    data: Annotated[Any, "const char*"] = None
    batch_bytes: int = 0  # 0 if all the batches share it


class Tables(NamedTuple):
    """The hoisted inputs of a formula, side by side, with a line for each point (tables.py)."""

    rows: Operand
    columns: Operand
    parameters: Operand


class CellOrder(NamedTuple):
    """The points in the order of their cells (kernels/cells.cuh). Each array has a batch axis."""

    verdict: Annotated[Any, "const int*"] = None  # the pilot's: unless it is negative, the cells' kernels do nothing
    keys: Annotated[Any, "i64*"] = None  # the columns' and then the rows', in order after the sort
    places: Annotated[Any, "const u32*"] = None  # for each sorted key, its place before the sort
    starts: Annotated[Any, "const int*"] = None  # where each cell starts and the last one ends: for columns, then rows
    entries: int = 0
    first_row: int = 0  # among the entries; 0 if the rows are the columns


# The kernels that run before the pairs


class Side(NamedTuple):
    """The preparation's work on the parameters, the rows or the columns."""

    first_block: int
    batches: int
    points: int
    padded: int  # the points in whole tiles, or those of a sample
    stride: int = 1  # a sample has one of every so many points


class PrepareArguments(NamedTuple):
    sides: Annotated[Any, "Side {}[5]"]  # by the axes of formulas/graph.py, then the sampling and a visit's rows
    order: CellOrder
    superseded: Annotated[Any, "const int*"]  # if this verdict is negative, cells take over, and nothing is prepared
    arrays: Annotated[Any, "Operand {}[ARRAYS]"]  # the statistics, the other outputs, and the variables


class Interval(NamedTuple):
    """Consecutive columns, without `end`."""

    first: Int32
    end: Int32


class Task(NamedTuple):
    """One block's work: some rows, against a list of intervals that ends at the first empty one."""

    first_row: Int32
    end_row: Int32
    first_interval: Int32
    split: Int32  # tasks that share rows write to different splits of the output


class DenseSchedule(NamedTuple):
    """All the rows against each split of the columns, for kernels/schedule.cuh to write out as tasks."""

    rows: int
    block_rows: int
    row_blocks: int
    first_column: int
    end_column: int
    corner: int  # split n has the columns from corner + n · step on
    step: int  # if it is 0, each split but the last has a third of the columns that those before it have left
    splits: int
    unit: int  # every interval but the first starts at a multiple of this
    most_segments: int  # above 0, a split is probed at the ends of up to so many segments before those are visited
    is_shared: int  # whether the splits have one output
    is_by_rows: int  # whether tasks that share rows run at about the same time, or else those of one split


class ScheduleArguments(NamedTuple):
    base: DenseSchedule
    tasks: Annotated[Any, "Task*"]  # the intervals follow them
    over_budget: Annotated[Any, "const int*"] = None  # a pilot's: if it is negative, the tasks get no columns


class Integers(NamedTuple):
    """An array of the user's, with one or two axes."""

    data: Annotated[Any, "const void*"] = None
    stride: int = 0
    inner_stride: int = 0
    is_wide: int = False  # whether it holds int64, and not int32


class RaggedArguments(NamedTuple):
    """The arrays of one half of ranges, and those of their `BlockCSR`, which are zeros at first."""

    blocks: Integers
    ends: Integers
    intervals: Integers
    bands: int
    rows: int
    columns: int
    sizes: Annotated[Any, "i64*"]  # the fields of `Sizes`, and then whether the arrays are no ragged batch
    edges: Annotated[Any, "i64*"]
    starts: Annotated[Any, "i64*"]
    lengths: Annotated[Any, "i64*"]
    listed: Annotated[Any, "Interval*"]


class TaskArguments(NamedTuple):
    """A `BlockCSR`, and its tasks (kernels/patterns.cuh)."""

    edges: Annotated[Any, "const i64*"]
    starts: Annotated[Any, "const i64*"]
    lengths: Annotated[Any, "const i64*"]
    bands: int
    empty_interval: int  # the index of an empty interval, for the tasks that are left over
    block_rows: int
    alignment: int
    divisor: int  # band b has the tasks from edges[b] / divisor + spare · b on
    spare: int
    task_count: int
    tasks: Annotated[Any, "Task*"]
    lengths_of_tasks: Annotated[Any, "int*"]


# The kernels over the pairs


class Output(NamedTuple):
    """The two tensors of a state (runtime/states.py)."""

    first: Annotated[Any, "void*"]
    second: Annotated[Any, "void*"]
    k: int  # how many smallest values a row keeps


class Schedule(NamedTuple):
    tasks: Annotated[Any, "const Task*"]
    intervals: Annotated[Any, "const Interval*"]
    task_count: int
    batches: int
    rows: int
    output: Output
    batch_tasks: int = 0  # the tasks from one batch's first to the next one's; 0 if all the batches share them


class DirectArguments(NamedTuple):
    schedule: Schedule
    exact: Tables


class BoundedArguments(NamedTuple):
    base: DirectArguments
    bounded: Tables


class TiledArguments(NamedTuple):
    schedule: Schedule
    exact: Tables
    estimate: Tables
    review: Tables
    outer: Tables
    folded: Tables
    left: Operand  # the packed rows
    right: Operand  # the packed columns
    factor: Operand  # the packed right side of a second product


class CarrierArguments(NamedTuple):
    base: TiledArguments
    riders: Annotated[Any, "TiledArguments {}[MOST_RIDERS]"]  # with the tasks and packed operands of `base`


class MergeArguments(NamedTuple):
    """A sum's output has a line for each split, batch and row. A second product leaves `blocks` of `width` to add."""

    totals: Annotated[Any, "const void*"]
    shifts: Annotated[Any, "const real*"]
    merged: Annotated[Any, "real*"]
    merged_shifts: Annotated[Any, "real*"]
    are_doubles: int
    splits: int
    lines: int  # of one split
    stride: int
    blocks: int
    width: int
    shift_stride: int
    shift_count: int  # 0 in a plain sum
    lanes: int


class RetakeArguments(NamedTuple):
    base: TiledArguments  # its second output has the size of each split's expanded terms
    result: Annotated[Any, "real*"]
    stride: int  # between the rows of `result`
    splits: int


class FilterArguments(NamedTuple):
    base: TiledArguments
    survivors: Annotated[Any, "u32*"]  # a list of permuted columns for each line
    counts: Annotated[Any, "u32*"]  # a count beyond the capacity tells that the list has overflowed
    capacity: int
    columns: int
    level: int  # of the permuted order (kernels/order.cuh), or -1 for all of them at once


# The exact side of a search


class Search(NamedTuple):
    """Each line, which is one feature of one row, keeps `kept` values in order, with their columns."""

    lines: int
    rows: int
    points: int
    kept: int
    values: Annotated[Any, "real*"]
    columns: Annotated[Any, "i64*"]
    undecided: Annotated[Any, "u32*"]  # for each batch: a count, and then the rows that this search could not decide


class RankArguments(NamedTuple):
    """A line's candidates are the numbers below `length`, or as many in its list, or as many as a filter counted."""

    search: Search
    exact: Tables
    room: int  # entries in a block's buffer, a power of two
    buffers: Annotated[Any, "void*"]  # None if they are in shared memory
    splits: int  # of a line's candidates, each with its own results
    length: int
    lists: Annotated[Any, "const void*"] = None
    known: Annotated[Any, "const real*"] = None  # the candidates' values; without lists, upper bounds on values
    ceilings: Annotated[Any, "const real*"] = None  # in the place of candidates: a threshold for each row as given
    counts: Annotated[Any, "u32*"] = None
    resumes: int = False  # whether the results hold the best of earlier candidates
    is_permuted: int = False  # whether the candidates are permuted columns
    order: CellOrder = CellOrder()  # of the lines and the candidates, if it has keys


class Candidate(NamedTuple):
    """Of one lane's columns, the one with the least lower bound."""

    low: Annotated[float, "float"]
    others: Annotated[float, "float"]  # the least of the other columns' bounds
    permuted: Int32  # -1 if there is none


class ConfirmArguments(NamedTuple):
    search: Search
    candidates: Annotated[Any, "const Candidate*"]  # four for each split and line
    splits: int
    exact: Tables


class ListArguments(NamedTuple):
    """Lists of pairs in CSR (kernels/lists.cuh), and where they go once sorted."""

    lines: int
    offsets: Annotated[Any, "const i64*"]
    entries: Annotated[Any, "const void*"]
    columns: Annotated[Any, "i64*"]
    weights: Annotated[Any, "real*"]


# Skipping


class SortArguments(NamedTuple):
    """One launch of kernels/sort.cuh. Each array has a line of `length` entries for each batch."""

    keys: Annotated[Any, "const i64*"]
    order: Annotated[Any, "const u32*"]  # each key's place before the sort
    sorted_keys: Annotated[Any, "i64*"]
    sorted_order: Annotated[Any, "u32*"]
    length: int
    run: int  # so many consecutive keys are in order already
    blocks: int  # for each batch
    verdict: Annotated[Any, "const int*"]  # as in `CellOrder`


class Tree(NamedTuple):
    """The order of the points, and a binary tree of boxes over the ordered columns (kernels/boxes.cuh).

    Each array has a batch axis.
    """

    rows: int
    columns: int
    leaves: int
    depth: int  # leaf n is node 2^depth + n
    keys: Annotated[Any, "i64*"]  # the rows' and then the columns', in order after the sort
    order: Annotated[Any, "const u32*"]  # for each sorted key, its row, or `rows` plus its column
    lines: Annotated[Any, "real*"]  # of the ordered columns
    boxes: Annotated[Any, "real*"]
    lowest_columns: Annotated[Any, "u32*"]


class Ordered(NamedTuple):
    """A problem that may be walked: what the walk, its pilot and the kernels that build its tree all read."""

    tree: Tree
    exact: Tables
    over_budget: Annotated[Any, "int*"]  # the pilot's needed leaves, less `budget`. The walk runs if it is negative
    budget: int
    batches: int
    tasks: Annotated[Any, "const Task*"]  # under a block-sparse pattern, one for each packet of rows
    intervals: Annotated[Any, "const Interval*"]


class WalkArguments(NamedTuple):
    base: Ordered
    output: Output
    blocks: int  # for each batch. For the pilot, those of the walk
    height: int = 0  # of the nodes that `enclose` starts from


# Cells


class Cells(NamedTuple):
    """Points that are divided into cells (kernels/distances.cuh). Each array has a batch axis."""

    order: CellOrder
    coordinates: Tables
    features: int
    centres: Annotated[Any, "real*"]  # feature by feature
    gaps: Annotated[Any, "real*"]  # for each two centres, one over twice their distance
    extents: Annotated[Any, "real*"]


class Label(NamedTuple):
    """A sampled column's squared distance from its nearest centre, and that centre; -1 if it has none."""

    square: Annotated[float, "real"]
    cell: Int32


class DivisionArguments(NamedTuple):
    base: Cells
    drafts: Annotated[Any, "real*"]  # the centres, while they move
    labels: Annotated[Any, "Label*"]
    kept: int  # how many smallest values a search keeps; 0 in a sum
    used: int  # the number of cells in use. The others' centres repeat theirs, and lose every tie
    round: int = 0  # of k-means
    lines: Operand = Operand()  # all that a search reads of each column
    line_size: int = 0
    line_width: int = 0
    new_keys: Annotated[Any, "i64*"] = None


class DeliveryArguments(NamedTuple):
    """Moves the ordered rows of a result to their own places. Sizes are in words of 32 bits."""

    order: CellOrder
    source: Annotated[Any, "const u32*"]
    target: Annotated[Any, "u32*"]
    words: int  # of a row
    source_stride: int
    target_stride: int


class PilotArguments(NamedTuple):
    coordinates: Tables
    bounds: Tables
    doubt: Tables
    verdict: Annotated[Any, "int*"]  # starts at the cost of cells, and the pilot subtracts what they would save
    row_stride: int
    column_stride: int
    columns: int  # in the sample
    repair_cost: int  # a flagged pair costs as much as so many others. With 0, only skipping counts


class BoxArguments(NamedTuple):
    base: Cells
    bounds: Tables
    boxes: Annotated[Any, "real*"]


class Visits(NamedTuple):
    """What a kernel over cells needs beside its tasks (kernels/visits.cuh)."""

    cells: Annotated[Any, "int*"]  # of each interval
    needs: Annotated[Any, "u32*"]  # for each ordered row: a bit for each even cell, and a word with one for each odd
    floors: Annotated[Any, "real*"]  # for each ordered row: its floor, and in a softmax its shift so far
    slots: Annotated[Any, "int*"]
    slot_count: int
    slots_per_processor: int
    block_rows: int
    columns: int


class Progress(NamedTuple):
    """How much of the columns a row has taken, before or after a pass over cells."""

    own: int  # at least so many columns of its own cell
    quarters: int  # so many quarters of each cell that it needs


class ItineraryArguments(NamedTuple):
    base: BoxArguments
    visits: Visits
    tasks: Annotated[Any, "Task*"]  # by batch, turn, block of rows and split
    intervals: Annotated[Any, "Interval*"]
    splits: int
    turns: int  # how many passes' tasks are kept
    turn: int
    before: Progress
    after: Progress
    least_units: int = 24  # a task has at least so many times 128 columns, unless its rows need fewer
    is_shared: int = False  # whether the splits have one output
    found: Annotated[Any, "const real*"] = None  # each ordered row's totals so far, or its smallest values
    found_size: int = 0
    found_stride: int = 0
    shifts: Annotated[Any, "const real*"] = None
    shifts_stride: int = 0


def header() -> str:
    records = [each for each in globals().values() if isinstance(each, type) and hasattr(each, "_fields")]
    opening = '// Generated from codegen/cuda/arguments.py.\n#pragma once\n#include "functions.cuh"\n'
    sizes = (f"constexpr int {name} = {size};" for name, size in globals().items() if name.isupper())
    return "\n".join([opening, *sizes, "", *map(_struct, records)])


def _struct(record: type) -> str:
    """A field named `base` is the base class, and the length ARRAYS is a template parameter."""
    fields = get_type_hints(record, include_extras=True)
    base = f" : {fields.pop('base').__name__}" if "base" in fields else ""
    members = "".join(f"  {_declaration(name, kind)};\n" for name, kind in fields.items())
    template = "template <int ARRAYS>\n" if "[ARRAYS]" in members else ""
    return f"{template}struct {record.__name__}{base} {{\n{members}}};\n"


def _declaration(name: str, kind: Any) -> str:
    spelling = get_args(kind)[1] if get_args(kind) else "i64" if kind is int else kind.__name__
    return spelling.format(name) if "{}" in spelling else f"{spelling} {name}"
