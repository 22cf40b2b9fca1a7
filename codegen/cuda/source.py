"""The CUDA source of a plan: its constants, its formulas and its entry point. The rest is in kernels/*.cuh."""

import textwrap
from typing import NamedTuple

from ...formulas.accuracy import floors
from ...formulas.accuracy.screening import is_derivative
from ...formulas.analysis.lowering import needs_guards
from ...formulas.analysis.plan import Plan
from ...formulas.analysis.precisions import SUM_BLOCK, SUM_RUN
from ...formulas.graph import ONE, ZERO, Node
from ...formulas.text.describe import describe
from ..terms import operations
from .bounded import Bounded
from .geometry import Geometry
from .hardware import INSTRUCTIONS, wgmma_wrapper, wmma_wrapper
from .packing import second_format, second_product
from .preparation import preparation
from .preparation_source import arrays, padding, visiting_rows
from .printer import REALS, header_source
from .structs import constants_of, first_phase, formula, repaired_folds, tiled_folds
from .tiling import PRODUCT_RUN, WARPGROUP_REGISTERS, Tiling
from .two_phase import TwoPhase
from .walk import Walk

SCHEDULE = header_source("schedule")  # defines the kernel `schedule`
SORT = header_source("sort")  # defines the kernels `sort_runs` and `merge_runs`
PATTERNS = header_source("patterns")  # defines the kernels `build_ragged` and `list_tasks`
_RETAKE = """
extern "C" __global__ void retake(const __grid_constant__ RetakeArguments arguments) {
  Retake<Config>{arguments}.run();
}
"""
# The kernels beside a walk's `reduce`, with the functions that they call.
_WALK_KERNELS = {
    "keys": "write_keys",
    "leaves": "fill_leaves",
    "enclose": "enclose_children",
    "pilot": "count_needed_leaves",
}
_STATES = {"sum": "Sum", "exp_sum": "ExpSum", "smallest": "Smallest"}
_WALKERS = {  # the header and the struct of each kind of walk
    **dict.fromkeys(("sum", "exp_sum"), ("walking_sums", "SumWalker")),
    "smallest": ("walking_search", "SearchWalker"),
    "lists": ("walking_lists", "ListWalker"),
}
_SEARCHES = {  # the structs of each tiled search, by its header
    "nearest": {"State": "LeastTwo", "Epilogue": "Nearest"},
    "seats": {"State": "Seats", "Epilogue": "Seating"},
    "filter": {"State": "Threshold", "Epilogue": "Filter"},
}
# A wide sum of differences errs by some 20 roundings of its expanded terms. A row that is smaller than this share of
# those terms is evaluated again as written. The key is whether the sum is a derivative.
_LEAST_KEPT = {False: 2.0**-4, True: 2.0**-7}
_FLUSHED_TERMS = 512  # a thread flushes its partial sum to the total after this many terms
_FLUSHED_TILES = 128  # where a second product sums each tile, the flush comes after this many tiles


class _Parts(NamedTuple):
    """What one kind of kernel adds to the source, before the struct `Config` and within it."""

    headers: list[str]
    formulas: list[str]  # the structs that precede `Config`
    types: dict[str, str]  # the type aliases in `Config`
    templates: dict[str, str]  # its aliases for templates that take `Config` itself
    constants: str
    kernels: str = ""  # those beside `reduce`


def source(plan: Plan, geometry: Geometry, real_bytes: int) -> str:
    """Source that defines the kernel `reduce`, and any others that the geometry needs."""
    reduction = plan.reduction
    title = f"{reduction.kind} over j of {describe(reduction.value)}, with weight {describe(reduction.weight)}"
    parts = _parts(plan, geometry, real_bytes)
    includes = "\n".join(f'#include "{name}.cuh"' for name in (geometry.engine, *parts.headers))
    formulas = "\n\n".join(parts.formulas)
    bounds = _launch_bounds(geometry)
    is_opaque = isinstance(geometry, Tiling) and geometry.traits.is_opaque
    return f"""{textwrap.fill(title, 120, initial_indent="// ", subsequent_indent="// ")}
using real = {REALS[real_bytes]};
{padding(is_opaque) if isinstance(geometry, (Tiling, Bounded)) else ""}{includes}

{formulas}

{_config(plan, geometry, parts, real_bytes)}

extern "C" __global__ __launch_bounds__({bounds}) void reduce(const __grid_constant__ Config::Arguments arguments) {{
  reduce_block<Config>(arguments);
}}
{parts.kernels}"""


def merge_source(real_bytes: int) -> str:
    """Source that defines the kernel `merge`."""
    return header_source("merge", real_bytes)


def sort_lists_source(real_bytes: int) -> str:
    """Source that defines the kernel `sort_lists`."""
    return header_source("sort_lists", real_bytes)


def _config(plan: Plan, geometry: Geometry, parts: _Parts, real_bytes: int) -> str:
    """The struct that the headers take as their one template argument, `C`."""
    reduction = plan.reduction
    terms = reduction.terms if isinstance(geometry, Tiling) else geometry.terms
    constants = constants_of(
        ROWS=geometry.rows,
        COLUMNS=geometry.columns,
        BATCH=geometry.batch,
        CHUNK=geometry.chunk,
        CHUNKS=geometry.chunks,
        VALUES=1 if terms[0].size == 1 else geometry.chunk,
        HAS_WEIGHT=geometry.has_weight,
        STAGES_COLUMNS=geometry.stages_columns,
        NAN_FIRST=reduction.nan_first,
        IS_GUARDED=geometry.is_guarded,
        HAS_STRONG_ZERO=reduction.has_strong_zero,
        BY_CELLS=plan.by_cells,
    )
    aliases = [f"  using {name} = {meaning};" for name, meaning in ({"Arguments": "::Arguments"} | parts.types).items()]
    aliases += [f"  template <class C> using {name} = {meaning}<C>;" for name, meaning in parts.templates.items()]
    members = "\n".join([constants, *aliases, parts.constants])
    return f"""struct Config : Engine {{
  using Terms = {_terms_type(terms, geometry.chunk)};
  using Total = {REALS[geometry.total_bytes or real_bytes]};
{members}
}};"""


def _terms_type(roots: tuple[Node, ...], chunk: int) -> str:
    """The type that holds one chunk of the first two roots (kernels/reductions.cuh)."""
    values, weights = (1 if root.size == 1 else chunk for root in roots[:2])
    return f"::Terms<{values}, {weights}>"


def _launch_bounds(geometry: Geometry) -> str:
    """The most threads in a block, and the blocks that must fit on a multiprocessor at once."""
    threads = geometry.threads(geometry.thread_groups)
    is_alone = isinstance(geometry, Tiling) or (isinstance(geometry, TwoPhase) and threads > 128)
    waits_on_products = isinstance(geometry, Bounded) and geometry.form.sides
    return f"{threads}, {1 if is_alone else 3 if waits_on_products else 2}"


def _parts(plan: Plan, geometry: Geometry, real_bytes: int) -> _Parts:
    match geometry:
        case Tiling():
            return _tiled(plan, geometry, real_bytes)
        case TwoPhase():
            return _in_two_phases(plan, geometry)
        case Bounded():
            return _with_bounded_form(plan, geometry)
        case Walk():
            return _walking(plan, geometry)
    return _direct(plan, geometry)


def _direct(plan: Plan, geometry: Geometry) -> _Parts:
    """The parts of the direct and the ranking kernels, which evaluate the formula as written."""
    exact = formula("ExactFormula", geometry.terms, geometry.exact, geometry.chunk)
    return _as_written(plan, geometry, [exact], {"Exact": "ExactFormula"})


def _as_written(plan: Plan, geometry: Geometry, formulas: list[str], types: dict[str, str]) -> _Parts:
    """The parts of a kernel whose plain form is in `formulas`, with the guarded form added."""
    if geometry.guarded:
        formulas.append(formula("GuardedFormula", geometry.guarded, geometry.exact, geometry.chunk, is_rare=True))
        types["Guarded"] = "GuardedFormula"
    state = "List" if plan.lists_pairs else "Least" if plan.keeps_one else _STATES[plan.reduction.kind]
    templates = {"State": state} if geometry.engine in ("direct", "bounded") else {}
    flush_tiles = _FLUSHED_TERMS // geometry.columns
    constants = constants_of(LANES=1, FLUSH_TILES=flush_tiles, HAS_GUARDED_FORM=bool(geometry.guarded))
    return _Parts(["lists"] if plan.lists_pairs else [], formulas, types, templates, constants)


def _with_bounded_form(plan: Plan, shape: Bounded) -> _Parts:
    """The parts of `direct`, with the bounded form beside the formula as written."""
    direct = _direct(plan, shape)
    terms, row, column, sides = shape.form
    places = shape.bounded.places
    offsets = zip(("ROW", "COLUMN", "LEFT", "RIGHT"), (row, column, *(sides or (row, column))), strict=True)
    constants = constants_of(
        ROWS=shape.form_rows,
        BATCH=shape.form_batch,
        HAS_WEIGHT=terms[1] is not ONE,
        FEATURES=sides[0].size if sides else 0,
        **{name: places[node].offset for name, node in offsets},
    )
    form = f"""struct BoundedForm {{
  using Formula = BoundedFormula;
  using Terms = {_terms_type(terms, shape.chunk)};
{constants}
}};"""
    return direct._replace(
        formulas=[*direct.formulas, formula("BoundedFormula", terms, shape.bounded, shape.chunk), form],
        types=direct.types | {"Arguments": "BoundedArguments", "Form": "BoundedForm"},
    )


def _in_two_phases(plan: Plan, shape: TwoPhase) -> _Parts:
    """The parts of `direct`, with the formula in its two phases."""
    second = formula("SecondPhase", shape.terms, shape.exact, shape.chunk, given=shape.shared)
    direct = _as_written(plan, shape, [first_phase(shape), second], {"Exact": "SecondPhase", "First": "FirstPhase"})
    constants = constants_of(WARPS=shape.warps, TURNS=shape.turns, FIRST_BATCH=shape.first_batch, LINE=shape.line)
    return direct._replace(
        templates={"State": _STATES[plan.reduction.kind]}, constants=f"{direct.constants}\n{constants}"
    )


def _walking(plan: Plan, walk: Walk) -> _Parts:
    """The parts of a walk: those of `direct`, the bounds and the coordinates."""
    kind = plan.reduction.kind
    direct = _direct(plan, walk)
    features = walk.coordinates[0].size
    formulas = {"Bounds": formula("BoundsFormula", walk.bounds, walk.box, walk.chunk)}
    for name, vector in zip(("RowCoordinates", "ColumnCoordinates"), walk.coordinates, strict=True):
        formulas[name] = formula(f"{name}Formula", (vector, ONE), walk.exact, features)
    constants = constants_of(
        FEATURES=features, INLINES_BOUNDS=walk.inlines_bounds, IS_EXP_SUM=kind == "exp_sum", IS_SPARSE=walk.is_sparse
    )
    packet = "SparsePacket" if walk.is_sparse else "DensePacket"
    header, walker = _WALKERS["lists" if plan.lists_pairs else kind]
    return _Parts(
        headers=[header],
        formulas=[*direct.formulas, *formulas.values()],
        types=direct.types | {name: f"{name}Formula" for name in formulas} | {"Packet": packet},
        templates={"Walker": walker} | ({} if kind == "smallest" else {"State": _STATES[kind]}),
        constants=f"{direct.constants}\n{constants}",
        kernels="".join(
            f'\nextern "C" __global__ void {name}(const __grid_constant__ Arguments arguments) {{\n'
            f"  {function}<Config>(arguments);\n}}\n"
            for name, function in _WALK_KERNELS.items()
        ),
    )


def _tiled(plan: Plan, tiling: Tiling, real_bytes: int) -> _Parts:
    """The parts that all tiled kernels have, joined to those of a search or a sum."""
    own = _filter_mainloop(plan) if plan.reduction.kind == "smallest" else _sums(plan, tiling, real_bytes)
    own = _on_visits(own, plan, tiling, real_bytes) if plan.by_cells else own
    shared = constants_of(**{name.upper(): value for name, value in tiling.shared._asdict().items()})
    formulas = [
        formula("EstimateFormula", tiling.estimates, tiling.estimate, tiling.chunk),
        tiled_folds(plan, real_bytes)
        if plan.tiled
        else _mma("FirstMma", plan.precision.format, tiling.columns, tiling),
        f"struct SharedMemory {{\n{shared}\n}};",
    ]
    *starts, steps = tiling.first_steps
    warpgroups = tiling.shape.warpgroups
    registers, producer_registers = WARPGROUP_REGISTERS[warpgroups] if tiling.traits.has_producer else (0, 0)
    constants = constants_of(
        WARPGROUPS=warpgroups,
        REGISTERS=registers,
        PRODUCER_REGISTERS=producer_registers,
        PRODUCTS=len(starts),
        TAKES_PRODUCTS=not plan.tiled,
        PLANES=plan.precision.planes,
        STEPS=steps,
        STAGE_STEPS=tiling.shape.stage_steps or steps,
        IS_RESIDENT=not tiling.shape.stage_steps,
        GROUP=tiling.shape.group,
        TAKES_TURNS=tiling.takes_turns,
        **({"SUM_BLOCK": SUM_BLOCK, "SUM_RUN": SUM_RUN} if plan.tiled else {"RUN_STEPS": PRODUCT_RUN}),
    )
    first_step = "".join(f"product == {index} ? {start} : " for index, start in enumerate(starts)) + "STEPS"
    function = f"  static INLINE constexpr int first_step(int product) {{ return {first_step}; }}"
    return _Parts(
        headers=own.headers,
        formulas=own.formulas + formulas,
        types=own.types | {"Mma": "FirstMma", "Estimate": "EstimateFormula", "Shared": "SharedMemory"},
        templates={"Route": "WholeTask", **own.templates, "Multiplier": "FoldedTiles" if plan.tiled else "Products"},
        constants=f"{own.constants}\n{constants}\n{function}",
        kernels=_RETAKE if tiling.retakes else "",
    )


def _on_visits(parts: _Parts, plan: Plan, tiling: Tiling, real_bytes: int) -> _Parts:
    """The same parts for a kernel over cells, which prepares its own rows for each visit."""
    prepared = preparation(plan, tiling, real_bytes)
    arguments = f"VisitingArguments<{parts.types.get('Arguments', 'TiledArguments')}, {arrays(prepared)}>"
    return parts._replace(
        headers=[*parts.headers, "visits"],
        formulas=[*parts.formulas, visiting_rows(prepared)],
        types=parts.types | {"Arguments": arguments, "Rows": "VisitingRows"},
        templates=parts.templates | {"Route": "VisitByVisit"},
    )


def _filter_mainloop(plan: Plan) -> _Parts:
    """The parts of a search, whose epilogue keeps each row's least value, or upper bounds, or else filters."""
    header = "nearest" if plan.keeps_one else "seats" if plan.bounds_above else "filter"
    return _Parts(
        headers=[header],
        formulas=[],
        types={"Arguments": "FilterArguments"} if header == "filter" else {},
        templates=_SEARCHES[header],
        constants=constants_of(LANES=1),
    )


def _sums(plan: Plan, tiling: Tiling, real_bytes: int) -> _Parts:
    """The parts of a tiled sum: its repairs, and any review, second product and retake."""
    kind = plan.reduction.kind
    second = second_product(plan)
    formulas, types = _formulas_of_sums(plan, tiling, real_bytes)
    constants = constants_of(
        LANES=1 if second else 4,
        FLUSH_TILES=_FLUSHED_TILES if second else 4 * _FLUSHED_TERMS // tiling.columns,
        IS_EXP_SUM=kind == "exp_sum",
        HAS_ROW_TERM=plan.factor is not None and plan.factor.row is not ZERO,
        SCALE_IS_IN_SCORE=tiling.has_scale_in_score,
        HAS_FLOORS=bool(tiling.strict),
        FLOOR_SHARE=floors.SHARE,
        SPECULATES=tiling.speculates,
        LISTED=tiling.repair.listed,
        CHECKS_ORDER=bool(tiling.repair.tests),
        HAS_RECIPROCAL=needs_guards(tiling.estimates),
        REVIEWS=bool(tiling.reviewed),
        RETAKES=tiling.retakes,
        RESULT_SIZE=plan.reduction.width,
        STASHED_GROUPS=tiling.stashed_groups,
        RIGHT_SIZE=second.right.size if second else 0,
        RIGHT_FEATURES=_right_features(tiling),
        BREAK_EVEN=_break_even(plan, tiling),
        NEGLIGIBLE=tiling.accuracy.negligible,
        LEAST_KEPT=_LEAST_KEPT[is_derivative(plan)],
    )
    templates = {"State": _STATES[kind], "Epilogue": "WideSums" if second else "NarrowSums"}
    riders = [_rider(n, *both, real_bytes) for n, both in enumerate(zip(plan.riders, tiling.riders, strict=True))]
    types["Riders"] = f"::Riders<{', '.join(f'rider{n}::Config' for n in range(len(riders)))}>"
    types |= {"Arguments": "CarrierArguments"} if riders else {}
    headers = ["mainloop", "retake"] if tiling.retakes else ["mainloop"]
    return _Parts(headers, riders + formulas, types, templates, constants)


def _rider(number: int, plan: Plan, tiling: Tiling, real_bytes: int) -> str:
    """A namespace with the formulas and the `Config` that the rider would have in a kernel of its own."""
    parts = _tiled(plan, tiling, real_bytes)
    members = "\n\n".join([*parts.formulas, _config(plan, tiling, parts, real_bytes)])
    return f"namespace rider{number} {{\n\n{members}\n\n}}  // namespace rider{number}"


def _formulas_of_sums(plan: Plan, tiling: Tiling, real_bytes: int) -> tuple[list[str], dict[str, str]]:
    """The structs of a tiled sum beside its estimate, and their aliases in `Config`."""
    formulas = [formula("ExactFormula", tiling.terms, tiling.exact, tiling.chunk), repaired_folds(tiling, real_bytes)]
    types = {"Exact": "ExactFormula", "Folds": "FoldFormula"}
    if tiling.strict:
        formulas.append(formula("StrictFormula", tiling.strict, tiling.estimate, tiling.chunk))
        types["Strict"] = "StrictFormula"
    if tiling.repair.tests:
        formulas.append(formula("OrderFormula", (ONE, ONE, *tiling.repair.tests), tiling.exact, 1))
        types["Order"] = "OrderFormula"
    if tiling.reviewed:
        formulas.append(formula("ReviewFormula", tiling.reviewed, tiling.review, tiling.chunk))
        formulas.append(formula("UnscreenedFormula", tiling.unscreened, tiling.review, tiling.chunk))
        verdict = _terms_type(tiling.reviewed, tiling.chunk)
        types |= {"Reviewed": "ReviewFormula", "Unscreened": "UnscreenedFormula", "Verdict": verdict}
    if tiling.right and tiling.signs:
        formulas.append(formula("SignsFormula", (tiling.signs, ONE), tiling.outer, 1))
        formulas.append(formula("RightFormula", (tiling.right, ONE), tiling.outer, _right_features(tiling)))
        types |= {"Right": "RightFormula", "Signs": "SignsFormula"}
    if tiling.retakes:
        formulas.append(formula("FeatureFormula", tiling.terms, tiling.exact, 1))
        types["Feature"] = "FeatureFormula"
    if second := second_product(plan):
        formulas.append(formula("OuterFormula", (second.left, second.row), tiling.outer, tiling.chunk))
        formulas.append(_mma("FactorMma", second_format(plan), tiling.second_columns, tiling))
        types |= {"SecondMma": "FactorMma", "SecondFormat": second_format(plan), "Outer": "OuterFormula"}
    return formulas, types


def _right_features(tiling: Tiling) -> int:
    """How many features of a second product's right side a thread evaluates at a time (kernels/small_entries.cuh)."""
    return tiling.chunk if tiling.chunk <= 10 else tiling.chunk // 2


def _break_even(plan: Plan, tiling: Tiling) -> int:
    """The number of a warp's pairs in a tile that cost as much to repair as the whole tile does to review."""
    if ZERO in tiling.estimates[2:]:
        return 0
    review = tiling.rows * tiling.columns // 4 * operations(tiling.reviewed, 1) // 2
    repair = (sum(product.features for product in plan.products) + 24 + 4 * tiling.chunk) // 4
    return min(max(review // repair, 1), tiling.rows * tiling.columns)


def _mma(name: str, form: str, columns: int, tiling: Tiling) -> str:
    """Defines `name` as the engine's matrix instruction, for operands of this format and a tile of these columns."""
    if tiling.engine == "mma":
        return f"using {name} = WarpMma<{form}, {INSTRUCTIONS[form].accumulator}, {columns}>;"
    if tiling.engine == "bytes":
        return f"using {name} = {f'StreamedBytes<{columns}>' if tiling.shape.stage_steps else 'HeldBytes'};"
    if tiling.engine == "wmma":
        wrapper = wmma_wrapper(f"{name}Instruction", INSTRUCTIONS[form])
        return f"{wrapper}\nusing {name} = Wmma<{name}Instruction, {columns}>;"
    wrapper = wgmma_wrapper(f"{name}Instruction", INSTRUCTIONS[form], columns)
    return f"{wrapper}\nusing {name} = WarpgroupMma<{name}Instruction, {tiling.rows_per_group}>;"
