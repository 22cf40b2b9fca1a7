"""A pass over the pairs, as users see it: its engine, tile and roofline, its source and its diagrams."""

from dataclasses import dataclass, field
from typing import Literal, get_args

from ..codegen.cuda import preparation
from ..codegen.cuda.geometry import Geometry
from ..codegen.cuda.layouts import WARPGROUP_WARPS
from ..codegen.cuda.preparation_source import preparation_source
from ..codegen.cuda.roofline import Roofline, roofline
from ..codegen.cuda.source import source
from ..codegen.cuda.tiling import Tiling
from ..codegen.cuda.two_phase import TwoPhase
from ..formulas.analysis.plan import Plan
from ..formulas.reductions import Reduction
from ..ops.options import check_choice
from ..runtime.backend import Backend
from ..runtime.problem import Options, Problem
from . import diagrams
from .diagrams import Diagram

KernelName = Literal["reduce", "prepare"]
LayoutName = Literal["pairs", "columns", "rows"]


@dataclass(frozen=True)
class ExplainedPass:
    """One pass over the pairs: a term of a wide sum, or one filter of a search's cascade.

    `engine` names the engine that would run it, and `reason` says why that one was chosen.
    """

    engine: str
    reason: str
    _plan: Plan = field(repr=False)
    _geometry: Geometry | None = field(repr=False)
    _real_bytes: int = field(repr=False)
    _pairs: int = field(repr=False)

    @property
    def precision(self) -> str:
        """The name of the precision of the pass's matrix products, such as "accurate"."""
        return self._plan.precision.name

    @property
    def tile(self) -> tuple[int, int] | None:
        """The most rows of a thread block, and the columns that it takes at a time.

        It is None without a CUDA kernel and for a scan, which have no such tile.
        """
        geometry = self._geometry
        return (geometry.most_block_rows, geometry.columns) if geometry and geometry.columns > 1 else None

    @property
    def shared_bytes(self) -> int | None:
        """The bytes of shared memory that a thread block uses, or None without a CUDA kernel."""
        return self._geometry.shared_bytes if self._geometry else None

    @property
    def floor(self) -> float | None:
        """A lower bound on the pass's time in seconds, or None without a CUDA kernel.

        It is the roofline of the busiest unit, at an H100's rates. Packing, repairs and memory are not counted.
        """
        return self._roofline.seconds if self._geometry else None

    @property
    def _roofline(self) -> Roofline:
        return roofline(self._plan, self._pairs)

    def cuda(self, kernel: KernelName = "reduce") -> str:
        """The CUDA source of the kernel over the pairs ("reduce"), or of those that "prepare" its operands.

        Raises ValueError for the engines `simd` and `torch`, which have no CUDA kernel.
        """
        geometry = self._kernel()
        if check_choice("kernel", kernel, get_args(KernelName)) == "reduce":
            return source(self._plan, geometry, self._real_bytes)
        return preparation_source(preparation.preparation(self._plan, geometry, self._real_bytes), self._real_bytes)

    def layout(self, of: LayoutName = "pairs") -> Diagram:
        """A diagram of a tile: which thread owns its "pairs", or where its "columns" or "rows" lie in shared memory.

        Raises ValueError if the pass has no tile, or if that operand does not pass through shared memory.
        """
        geometry = self._kernel()
        side = check_choice("layout", of, get_args(LayoutName))
        if self.tile is None:
            raise ValueError("a scan has no tiles: ask for an engine, or for larger sizes")
        if side == "pairs":
            return diagrams.pairs(geometry)
        return diagrams.operand(side, self._plan, geometry, self._real_bytes)

    def _kernel(self) -> Geometry:
        if self._geometry is None:
            raise ValueError(f"the {self.engine} engine has no kernel in CUDA")
        return self._geometry

    def _facts(self) -> dict[str, str]:
        facts = {"Engine": f"{self.engine}: {self.reason}", "Precision": self._arithmetic()}
        if self._geometry is None:
            return facts
        if self.tile:
            facts |= {"Tile": _tile(self._geometry), "Shared memory": _shared(self._geometry)}
        bound = self._roofline
        time = f"{bound.seconds * 1e3:.3g} ms for {self._pairs:,} pairs"
        return facts | {"Floor": f"{time}, by {bound.unit}, at an H100's rates"}

    def _arithmetic(self) -> str:
        plan = self._plan
        real = f"float{8 * self._real_bytes}"
        if plan.is_bounded:
            return f"{real}; expanded for points within a few bandwidths of the centre, and else as written"
        if not plan.products:
            return f"{real}, as written"
        if self._geometry is None:
            rounded = "" if self.precision == "accurate" else f" on operands of {plan.precision.bits} bits"
            return f"{self.precision}: {real} matrix products{rounded}; flagged pairs are evaluated as written"
        if plan.enclosure:
            return f"a bound from features rounded to bytes; what it cannot rule out is evaluated as written, in {real}"
        form = plan.precision.format
        taken = f"three {form} products of split operands" if plan.precision.is_split else f"one {form} product"
        second = f", and likewise a second product for {plan.reduction.width} features" if plan.factor else ""
        rest = "what it cannot rule out is" if plan.reduction.kind == "smallest" else "flagged pairs are"
        return f"{self.precision}: {taken}{second}; {rest} evaluated as written, in {real}"


def describe_passes(
    backend: Backend, reduction: Reduction, problem: Problem, options: Options
) -> tuple[ExplainedPass, ...]:
    csr = problem.host_csr()
    spec = problem.spec.within(csr)
    pairs = spec.pairs_within(csr)
    return tuple(
        ExplainedPass(
            step.engine, step.reason, step.plan, backend.geometry(step, spec, csr), spec.dtype.itemsize, pairs
        )
        for step in backend.passes(reduction, spec, options)
    )


def _tile(geometry: Geometry) -> str:
    size = f"{geometry.most_block_rows} rows × {geometry.columns} columns"
    threads = f"{geometry.threads(geometry.thread_groups)} threads"
    chunks = f"; {geometry.block_chunks} blocks share a row's features" if geometry.block_chunks > 1 else ""
    if not isinstance(geometry, Tiling):
        return f"{size}, {threads}{chunks}"
    producer = " and a producer" if geometry.threads(0) else ""
    warpgroups = f"{geometry.thread_groups} × {WARPGROUP_WARPS} warps{producer}"
    rows = "stream through shared memory" if geometry.streamed_row_bytes else "stay in registers"
    return f"{size}, {threads} ({warpgroups}); the rows {rows}{chunks}"


def _shared(geometry: Geometry) -> str:
    if isinstance(geometry, TwoPhase):
        return f"{geometry.shared_bytes:,} bytes, for what each pair of a tile shares among the result's features"
    if geometry.engine == "short_search":
        return f"{geometry.shared_bytes:,} bytes at most, for a tile's columns and the rows' heaps"
    if not isinstance(geometry, Tiling):
        return f"{geometry.shared_bytes:,} bytes" + (", for a tile's columns" if geometry.shared_bytes else "")
    shared = geometry.shared
    stages = f"{shared.slots} stages of {shared.slot_bytes:,}"
    others = "products, lists and barriers" if geometry.traits.is_opaque else "lists and barriers"
    return f"{shared.size:,} bytes: {stages}, and {shared.ring:,} for {others}"
