"""Which engines take a reduction, and by which plans. It needs only a GPU's description."""

from dataclasses import replace
from functools import lru_cache

from ...codegen.cuda.arguments import MOST_RIDERS
from ...codegen.cuda.hardware import INSTRUCTIONS, MMA_CAPABILITY, WGMMA_CAPABILITY, Gpu
from ...codegen.cuda.roofline import by_unit
from ...codegen.cuda.two_phase import two_phase
from ...formulas.analysis import precisions
from ...formulas.analysis.folds import on_tiles
from ...formulas.analysis.halves import on_half_data
from ...formulas.analysis.integers import on_integers
from ...formulas.analysis.manhattan import on_bytes
from ...formulas.analysis.plan import (
    FEW_FEATURES,
    Plan,
    analyse,
    as_written,
    exactly,
    with_second_products,
)
from ...formulas.analysis.precisions import HALF_PRECISIONS, PRECISIONS
from ...formulas.analysis.riders import carrying
from ...formulas.graph import COLUMN
from ...formulas.reductions import Reduction, joined_sums, summation
from ...formulas.text.describe import describe
from ..backend import ASKED, Pass, holds_the_vectors, products_pay
from ..problem import Options

TENSOR_ENGINES = ("wgmma", "mma", "wmma")

_NARROW_FOLD = 24  # up to this many features, `direct` beats a sum's folds on the tiles of `fma`
_NARROW_RESULT = 8  # up to this many features in the result, `direct` beats a second product
_DIRECT_FOLD = 68  # up to this many features, `direct` keeps a fold's differences in registers for a wide result
_DIRECT_VECTOR = 32  # up to this many features, `direct` holds a pair's vectors and a result in registers
_SHORT_PRODUCT, _MANY_PRODUCTS = 16, 3  # `direct` beats tensor cores on 3 or more products of up to 16 features each
_CODED_FEATURES = 32  # with fewer, the bound's own arithmetic takes most of what bytes save
# For one pair: a rider gains if its products take so long. On an H200 it does at 64 features, and loses at 16.
_SHARED_PRODUCTS_SECONDS = 3.5e-13
_SPLIT_FILTER = 16  # up to this many features, three products cost a filter little more than one


@lru_cache(maxsize=1024)
def passes(
    reduction: Reduction,
    real_bytes: int,
    gpu: Gpu,
    options: Options,
    halves: tuple[str, ...] = (),
    types: tuple[str, ...] = (),
) -> tuple[Pass, ...]:
    """The passes at any size, of which cascade.py may drop a search's. Raises if the options cannot be met."""
    if options.is_gradient and (joint := _with_riders(reduction, real_bytes, gpu, options)):
        return (joint,)
    plan = analyse(reduction, precisions.resolve(options.precision, real_bytes == 8))
    integers = on_integers(reduction, types, real_bytes) if types and options.precision == "accurate" else None
    folded = on_tiles(reduction, real_bytes)
    if reduction.kind == "smallest":
        return _cascade(options.engine, _product_filters(plan, integers, gpu.capability), folded, gpu)
    written = as_written(reduction, plan.precision)
    has_two_phases = bool(folded.tiled and two_phase(written, real_bytes, gpu, 1))
    engine, reason = (
        _automatic(plan, folded, gpu, has_two_phases) if options.engine == "auto" else (options.engine, ASKED)
    )
    if options.is_gradient and options.engine != "auto" and not (folded.tiled if engine == "fma" else plan.products):
        engine, reason = "direct", f"this gradient holds nothing for {engine}"
    # The user chose the precision for the forward pass, so a product that only its gradient holds is no error.
    _check(engine, written if engine in ("direct", "fma") and options.is_gradient else plan, folded, gpu)
    if engine not in TENSOR_ENGINES:
        return (Pass(engine, folded if engine == "fma" and not has_two_phases else written, reason),)
    if halves and not options.is_gradient:
        single = on_half_data(plan, halves)
        plan = single if gpu.capability >= INSTRUCTIONS[single.precision.format].capability else plan
    return tuple(_tensor_pass(engine, part, reason) for part in with_second_products(plan))


def _with_riders(reduction: Reduction, real_bytes: int, gpu: Gpu, options: Options) -> Pass | None:
    """The pass for some joined sums, if each would take one on tensor cores, and the first can carry the others."""
    sums = joined_sums(reduction)
    alone = [passes(own, real_bytes, gpu, options) for own in sums if len(sums) <= 1 + MOST_RIDERS]
    if not alone or any(rest or own.engine not in TENSOR_ENGINES or own.row_factor for own, *rest in alone):
        return None
    carrier, *riders = parts = tuple(own for (own,) in alone)
    if any(by_unit(own.plan, pairs=1)[0].seconds < _SHARED_PRODUCTS_SECONDS for own in riders):
        return None
    plan = carrying(carrier.plan, tuple(own.plan for own in riders))
    return carrier._replace(plan=plan, parts=parts) if plan else None


def _cascade(engine: str, filters: list[Plan], folded: Plan, gpu: Gpu) -> tuple[Pass, ...]:
    """A search's filters. The last, on `fma`, is exact."""
    coded = (
        on_bytes(folded.reduction) if engine == "auto" and INSTRUCTIONS["codes"].is_fast_on(gpu.capability) else None
    )
    engine, reason = _automatic(filters[0], folded, gpu) if engine == "auto" else (engine, ASKED)
    _check(engine, filters[0], folded, gpu)
    if engine == "direct":
        return (Pass(engine, exactly(folded.reduction), reason),)
    steps = [] if engine == "fma" else [(engine, each) for each in filters]
    if folded.tiled:
        steps.append(("fma", folded))
    later = "it takes the rows that the filter before it leaves undecided"
    exact = tuple(Pass(*step, later if number else reason) for number, step in enumerate(steps))
    if coded and engine == "fma" and coded.distance.row.size >= _CODED_FEATURES:
        return Pass("bytes", coded.plan, "features that are rounded to bytes bound a Manhattan distance"), *exact
    return exact


def _product_filters(plan: Plan, integers: Plan | None, capability: int) -> list[Plan]:
    """The plans of a search's tensor-core filters, the cheapest first.

    They only rule pairs out, so fp16 serves float64 data too.
    """
    if integers and INSTRUCTIONS[integers.precision.format].is_fast_on(capability):
        return [integers]
    split = analyse(plan.reduction, PRECISIONS["accurate"])
    asked = plan.precision
    if asked.name != "accurate":
        return [plan] if asked.is_split else [plan, split]
    if all(product.left.size <= _SPLIT_FILTER for product in split.products):
        return [split]
    return [analyse(plan.reduction, HALF_PRECISIONS["f16"]), split]


def _tensor_pass(engine: str, plan: Plan, reason: str) -> Pass:
    """The pass for one term of a sum. A vector that the columns do not enter multiplies the result afterwards."""
    reduction = plan.reduction
    row_factor = None
    if reduction.kind == "sum" and reduction.weight.size > 1 and not reduction.weight.axes & COLUMN:
        row_factor = plan.terms[1]
        plan = replace(analyse(summation(reduction.value), plan.precision), is_part=plan.is_part)
    if not plan.products:
        engine, reason = "direct", "this term of the sum holds no product"
    return Pass(engine, plan, reason, row_factor, reduction.has_strong_zero)


def _automatic(plan: Plan, folded: Plan, gpu: Gpu, has_two_phases: bool = False) -> tuple[str, str]:
    """The engine that "auto" takes, and the reason."""
    form = plan.precision.format
    width = plan.reduction.width
    tensor_engine = _best_tensor_engine(form, gpu)
    if plan.products and plan.precision.name != "accurate":
        return tensor_engine, f"precision {plan.precision.name!r} describes a tensor-core product"
    is_search = plan.reduction.kind == "smallest"
    has_instruction = INSTRUCTIONS[form].is_fast_on(gpu.capability)
    is_crowded = _has_many_short_products(plan)
    has_factor = width > _NARROW_RESULT and any(part.factor for part in with_second_products(plan))
    if has_instruction and has_factor and not is_crowded:
        return tensor_engine, f"a result of more than {_NARROW_RESULT} features is a second product"
    longest = max((fold.features for fold in folded.tiled), default=0)
    suits_tiles = width <= _NARROW_RESULT or (has_two_phases and max(width, longest) > _DIRECT_FOLD)
    folds_pay = (longest > _NARROW_FOLD and suits_tiles) or (is_search and longest > 0 and width == 1)
    leaves_folds = folds_pay and not folded.folds and any(fold.args[0].size > _NARROW_FOLD for fold in plan.folds)
    if not plan.products:
        reason = "the formula holds no product"
    elif not has_instruction:
        reason = f"sm_{gpu.capability} has no fast {form} tensor cores"
    elif not products_pay(plan, FEW_FEATURES):
        reason = f"up to {FEW_FEATURES} features, a product and its repair cost more than the formula as written"
    elif is_crowded:
        reason = f"several products of up to {_SHORT_PRODUCT} features cost more than the formula as written"
    elif width > _NARROW_RESULT and all(map(holds_the_vectors, with_second_products(plan))):
        reason = "each pair has a vector as long as the product, which no second product takes"
    elif leaves_folds:
        reason = "beside its products, the formula has a long fold, which tensor cores would leave to each pair"
    else:
        return tensor_engine, f"the formula holds a product of more than {FEW_FEATURES} features"
    if folds_pay:
        return "fma", f"{reason}; its folds pay on tiles"
    if longest > 0 and not plan.products:
        reason += f"; on tiles, a fold pays beyond {_NARROW_FOLD} features, or {_DIRECT_FOLD} under a wide result"
    return "direct", reason


def _best_tensor_engine(form: str, gpu: Gpu) -> str:
    if gpu.capability == WGMMA_CAPABILITY and form != "f64":
        return "wgmma"
    return "mma" if gpu.capability >= MMA_CAPABILITY else "wmma"


def _has_many_short_products(plan: Plan) -> bool:
    """Each product has its own tests for every pair, and each part of a wide sum takes them all again."""
    is_short = all(product.features <= _SHORT_PRODUCT for product in plan.products)
    if not is_short or plan.reduction.width > _DIRECT_VECTOR or plan.reduction.kind == "smallest":
        return False
    return len(plan.products) >= _MANY_PRODUCTS or len(with_second_products(plan)) > 1


def _check(engine: str, plan: Plan, folded: Plan, gpu: Gpu) -> None:
    """Raises if the engine cannot take this formula, this precision or this GPU."""
    if engine == "fma" and not folded.tiled:
        raise ValueError(
            "engine='fma' needs a sum, min or max over the features of an element-wise formula of up to four "
            f"operands a side, and {describe(plan.reduction.value)} has none: use engine='direct'"
        )
    if engine in ("direct", "fma"):
        if plan.products and plan.precision.name != "accurate":
            raise ValueError(
                f"precision={plan.precision.name!r} describes a tensor-core product, and engine={engine!r} takes none: "
                "use precision='accurate', or engine='auto'"
            )
        return
    if not plan.products:
        raise ValueError(
            f"engine={engine!r} needs a sum over the features that separates into a matrix product, and "
            f"{describe(plan.reduction.value)} has none: use engine='direct'"
        )
    form, found = plan.precision.format, gpu.capability
    advice = f"use engine={_best_tensor_engine(form, gpu)!r}"
    if found < (needed := INSTRUCTIONS[form].capability):
        raise ValueError(
            f"precision={plan.precision.name!r} on engine={engine!r} takes {form} tensor cores, "
            f"which need sm_{needed} or later, and this GPU is sm_{found}"
        )
    if engine == "wgmma" and found != WGMMA_CAPABILITY:
        raise ValueError(f"engine='wgmma' needs a Hopper GPU (sm_90), and this one is sm_{found}: {advice}")
    if engine == "wgmma" and form == "f64":
        raise ValueError(f"engine='wgmma' has no float64 instruction: {advice}, or a lower precision")
    if engine == "mma" and found < MMA_CAPABILITY:
        raise ValueError(f"engine='mma' needs sm_{MMA_CAPABILITY} or later, and this GPU is sm_{found}: {advice}")
