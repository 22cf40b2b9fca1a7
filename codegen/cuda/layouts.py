"""Which thread has which pair of a tile, and where a packed operand lies.

Each function is plain integer arithmetic, and serves twice: on symbols it prints itself into the header `layouts.cuh`,
by which the kernels index, and on numbers it draws and checks a tile (redux/explanations/diagrams.py).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from inspect import signature
from typing import Any

LANES = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = LANES * WARPGROUP_WARPS
LAYER_ROWS = 64  # a warpgroup's rows come in layers, of which each warp has 16 rows and each thread 2
STEP_BYTES = 32  # every tensor-core instruction takes this many bytes of each point's features: one step
HALF_BYTES = STEP_BYTES // 2
PADDED_BYTES = 48  # the size of a step on `wmma`. With the padding, eight points meet each bank once
TILE_PITCH = 24  # the accumulators between two rows of a warp's 16 × 16 products in shared memory, on `wmma`
BARRIER_BYTES = 128  # a tiled engine's shared memory starts with so many bytes for its barriers


# The tiled engines. A thread's pair (r, k) is its row number r with its column number k.


def first_row(warp: Any, lane: Any) -> Any:
    """A thread's first row among its warpgroup's. The four lanes of a quad share their rows."""
    return warp % 4 * 16 + lane // 4


def row_offset(r: Any) -> Any:
    """The distance from a thread's first row to its row number r."""
    return r // 2 * LAYER_ROWS + r % 2 * 8


def column(lane: Any, k: Any) -> Any:
    """A thread's column number k in the tile: it has two of every eight."""
    return k // 2 * 8 + lane % 4 * 2 + k % 2


def accumulator(r: Any, k: Any) -> Any:
    """The register that holds a thread's pair (r, k), among the accumulators of layer r / 2."""
    return k // 2 * 4 + r % 2 * 2 + k % 2


def plane_start(points: Any, planes: Any, step: Any, plane: Any, pitch: Any) -> Any:
    """The byte offset of one plane of one step in a packed tile.

    A tile is laid out as [step][plane], so any run of its steps is one copy. A plane has `pitch` bytes for each point.
    """
    return (step * planes + plane) * points * pitch


def in_plane(points: Any, point: Any, half: Any) -> Any:
    """The byte offset of a point's half step in its plane. Eight points make one matrix of ldmatrix or wgmma."""
    return (half * points + point) * HALF_BYTES


def in_padded_plane(point: Any, half: Any) -> Any:
    """The same for `wmma`, which loads a point's step as one piece."""
    return point * PADDED_BYTES + half * HALF_BYTES


# The direct engine


def direct_row(rows: Any, warp: Any, lane: Any, r: Any) -> Any:
    """A thread's row number r among its block's, if each thread has `rows`. It takes every column of its rows."""
    return (warp * rows + r) * LANES + lane


@dataclass(frozen=True)
class _Symbol:
    """An expression in C, over integers that are never negative."""

    text: str
    is_sum: bool = False

    def __str__(self) -> str:
        return f"({self.text})" if self.is_sum else self.text

    def __add__(self, other: _Symbol) -> _Symbol:
        return _Symbol(f"{self.text} + {other}", is_sum=True)

    def __mul__(self, other: _Symbol | int) -> _Symbol:
        return self._times("*", other)

    def __floordiv__(self, other: int) -> _Symbol:
        return self._times("/", other)

    def __mod__(self, other: int) -> _Symbol:
        return self._times("%", other)

    def _times(self, operator: str, other: _Symbol | int) -> _Symbol:
        right = str(other)
        return _Symbol(f"{self} {operator} {right if right.isalnum() else f'({right})'}")


def header() -> str:
    """The text of `layouts.cuh`."""
    functions: list[Any] = [
        first_row,
        row_offset,
        column,
        accumulator,
        plane_start,
        in_plane,
        in_padded_plane,
        direct_row,
    ]
    return f"""// Generated from codegen/cuda/layouts.py.
#pragma once
#include "operations.cuh"

constexpr int WARPGROUP_THREADS = {WARPGROUP_THREADS}, LAYER_ROWS = {LAYER_ROWS};
constexpr int STEP_BYTES = {STEP_BYTES}, HALF_BYTES = {HALF_BYTES}, PADDED_BYTES = {PADDED_BYTES};
constexpr int TILE_PITCH = {TILE_PITCH}, BARRIER_BYTES = {BARRIER_BYTES};

namespace layout {{
{"".join(map(_printed, functions))}
}}  // namespace layout
"""


def _printed(function: Callable[..., Any]) -> str:
    """The function as a C++ template. Arguments keep their types, so that dividing an unsigned one is a shift."""
    names = list(signature(function).parameters)
    types = ", ".join(f"class {name.title()}" for name in names)
    parameters = ", ".join(f"{name.title()} {name}" for name in names)
    return f"""
template <{types}>
INLINE constexpr auto {function.__name__}({parameters}) {{
  return {function(*map(_Symbol, names)).text};
}}
"""
