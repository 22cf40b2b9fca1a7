"""The kernels by which points are ordered: their projections on a few axes, and their places on a Hilbert curve."""

from typing import Any, NamedTuple

from .builder import Array, Type, Value, Variable, capped, multiply_add, where
from .worker import Task

AXES = 4  # principal axes, by which long points are ordered. With 8, a walk visits more boxes of photo patches
PROJECTED_POINTS = 64  # the points that one task projects
CURVE_POINTS = 1024  # the points that one task places on the curve

_ABREAST = 8  # points that are projected together, which hides the latency of an addition
_CURVE_LANES = 32  # several vectors, since each step of the curve waits for the one before


class ProjectionArguments(NamedTuple):
    points: Any
    features: Any
    coordinates: Any  # (points, features)
    axes: Any  # (features, AXES)
    products: Any  # (points, AXES)


class CurveArguments(NamedTuple):
    points: Any  # in each batch
    coordinates: Any  # (batches, points, features)
    batch_stride: Any  # of the coordinates
    grid: Any  # (batches, features + 1): the centre, and the scale
    keys: Any  # (batches, points)


def projection_source(real: str) -> str:
    """Multiplies points by axes, and adds the features in their order."""
    task, line = Task(), Type(real, AXES)
    builder, given = task.builder, task.arguments(ProjectionArguments)
    points, axes = builder.array(given.coordinates, Type(real)), builder.array(given.axes, line)
    first = task.number * PROJECTED_POINTS
    with builder.loop((capped(given.points - first, PROJECTED_POINTS) + _ABREAST - 1) // _ABREAST) as n:
        numbers = [capped(first + n * _ABREAST + m, given.points - 1) for m in range(_ABREAST)]
        totals = [Variable(builder.value(0, line)) for _ in numbers]
        with builder.loop(given.features) as k:
            for number, total in zip(numbers, totals, strict=True):
                total.set(multiply_add(axes.get(k), points.get(number * given.features + k), total.get()))
        for number, total in zip(numbers, totals, strict=True):
            builder.array(given.products, line).put(number, total.get())
    return builder.finish("run")


def curve_source(real: str, features: int, bits: int) -> str:
    """Writes each point's place on the curve through a cube, with 2^bits cells along each side."""
    task, scalar = Task(), Type(real)
    builder, given = task.builder, task.arguments(CurveArguments)
    tasks = (given.points + CURVE_POINTS - 1) // CURVE_POINTS
    batch, first = task.number // tasks, task.number % tasks * CURVE_POINTS
    coordinates = builder.array(given.coordinates, scalar).after(batch * given.batch_stride)
    grid = builder.array(given.grid, scalar).after(batch * (features + 1))
    keys = builder.array(given.keys, Type("i64")).after(batch * given.points)
    transposed = builder.array(builder.allocate(Type(real, features * _CURVE_LANES)), Type(real, _CURVE_LANES))
    places = builder.array(builder.allocate(Type("i64", _CURVE_LANES)), Type("i64", _CURVE_LANES))
    with builder.loop((capped(given.points - first, CURVE_POINTS) + _CURVE_LANES - 1) // _CURVE_LANES) as n:
        with builder.loop(_CURVE_LANES) as lane:
            point = capped(first + n * _CURVE_LANES + lane, given.points - 1)
            for d in range(features):
                transposed.lane(lane).put(d, coordinates.get(point * features + d))
        places.put(0, _place(_cells(transposed, grid, features, bits), bits))
        with builder.loop(_CURVE_LANES) as lane:
            keys.put(capped(first + n * _CURVE_LANES + lane, given.points - 1), places.lane(lane).get(0))
    return builder.finish("run")


def _cells(points: Array, grid: Array, features: int, bits: int) -> list[Value]:
    """All of space is mapped into the cube. Far points crowd towards its faces, so outliers do no harm."""
    offsets = (points.get(d) - grid.get(d) for d in range(features))
    shares = (offset / (abs(offset) + grid.get(features)) for offset in offsets)
    scaled = ((where(share < 1, share, 1) + 1) * 2.0 ** (bits - 1) for share in shares)  # NaN counts as 1
    return [capped(each.to("i32"), 2**bits - 1) for each in scaled]


def _place(given: list[Value], bits: int) -> Value:
    """The position of these cells on the Hilbert curve, by Skilling's method, as in cuda/kernels/hilbert.cuh."""
    builder = given[0].builder
    type_ = given[0].type
    cells = list(map(Variable, given))
    key = Variable(builder.value(0, type_.of("i64")))
    with builder.loop(bits) as level:
        bit = (bits - 1 - level).to("i32")
        below = (1 << bit) - 1
        digit = builder.value(0, type_)
        for cell in cells:
            own = cell.get() >> bit & 1
            digit = digit << 1 | own
            exchanged = where(own.equals(0), (cells[0].get() ^ cell.get()) & below, 0)
            cell.set(cell.get() ^ exchanged)
            cells[0].set(cells[0].get() ^ where(own.equals(0), exchanged, below))
        key.set(key.get() << len(cells) | digit.to("i64"))
    for shift in (1, 2, 4, 8, 16, 32):
        key.set(key.get() ^ key.get() >> shift)
    return key.get()
