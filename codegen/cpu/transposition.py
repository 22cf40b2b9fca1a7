"""Copies consecutive points, each with its features together, into vectors whose lanes are those points."""

from .builder import Array, Builder, Type, Value, capped, joined, strided

_BLOCK = 8  # features of longer points, that are taken at a time


def transpose(builder: Builder, points: Array, size: int, vectors: Array, native: Type) -> None:
    """Lane n of `vectors[k]` becomes feature k of point n. Nothing beyond those points is read."""
    with builder.loop(vectors.type.lanes // native.lanes) as part:
        own, target = points.after(part * native.lanes * size), vectors.after(part * native.lanes, native)
        if size <= _BLOCK:
            _put_features(own.after(0, native._replace(lanes=native.lanes * size)).get(0), size, target)
            return
        with builder.loop(-(-size // _BLOCK)) as block:
            first = capped(block * _BLOCK, size - _BLOCK)  # the last block may overlap the one before
            pieces = Array(own.after(first).pointer, native._replace(lanes=_BLOCK), size)
            whole = joined([pieces.get(n) for n in range(native.lanes)])
            _put_features(whole, _BLOCK, target.after(first * target.stride))


def _put_features(whole: Value, size: int, target: Array) -> None:
    for k, vector in enumerate(_features(whole, size)):
        target.put(k, vector)


def _features(whole: Value, size: int) -> list[Value]:
    """The even features are parted from the odd ones while that can be done, which takes the fewest shuffles."""
    if size % 2:
        return [strided(whole, k, size) for k in range(size)]
    even, odd = (_features(strided(whole, k, 2), size // 2) for k in range(2))
    return [vector for both in zip(even, odd, strict=True) for vector in both]
