"""The generated kernels compile for every architecture. This needs NVRTC, and no GPU."""

import re
import subprocess
import sys

import pytest
import torch

from redux import LazyTensor, Vi, Vj
from redux.codegen.cuda import preparation
from redux.codegen.cuda.hardware import GPUS, INSTRUCTIONS
from redux.codegen.cuda.headers import headers
from redux.codegen.cuda.preparation_source import preparation_source
from redux.codegen.cuda.source import PATTERNS, SORT, sort_lists_source, source
from redux.codegen.cuda.survey import division_source, survey
from redux.codegen.cuda.walk import walk
from redux.formulas.analysis.folds import on_tiles
from redux.formulas.analysis.halves import reading_words
from redux.formulas.analysis.integers import on_integers
from redux.formulas.analysis.manhattan import on_bytes
from redux.formulas.analysis.masks import listing
from redux.formulas.analysis.plan import (
    analyse,
    exactly,
    keeping_one,
    listing_pairs,
    over_cells,
    with_heaps,
    with_second_products,
)
from redux.formulas.analysis.precisions import PRECISIONS, resolve
from redux.formulas.graph import COLUMN, variable
from redux.formulas.operations import less
from redux.formulas.reductions import Reduction, adjoint, joined, summation
from redux.formulas.variables import variables
from redux.runtime.cuda import compiler, kernels
from redux.runtime.cuda.backend import CudaBackend
from redux.runtime.problem import Options, Spec

from ..support import decaying
from ..support.table import FORMULAS, data, lazy

pytest.importorskip("cupy")

TENSOR_GPUS = [sm for sm in (75, 80, 89, 90, 120) if sm in compiler.capabilities()]  # those with tensor cores


def reduction_of(name, features, kind="sum"):
    bound = lazy(FORMULAS[name], data(2, 3, features))._expression
    if kind == "gradient":
        return adjoint(summation(bound.formula), variables(bound.formula)[0], len(bound.bindings))
    return summation(bound.formula) if kind == "sum" else Reduction(kind, bound.formula)


def generate(engine, reduction, sm, precision="accurate", real_bytes=4, per_point=False, keeps_one=False, types=""):
    plan = analyse(reduction, resolve(precision, real_bytes == 8))
    if engine == "fma":
        plan = on_tiles(reduction, real_bytes)
    elif engine in ("mma", "wmma", "wgmma"):
        plan = on_integers(reduction, (types,) * 2, real_bytes) if types else plan
        plan = next(part for part in with_second_products(plan) if part.products)
    plan = keeping_one(plan) if keeps_one else plan
    shape = kernels.geometry_of(engine, plan, real_bytes, GPUS[sm])
    assert shape.shared_bytes <= GPUS[sm].shared_bytes
    if per_point:
        return preparation_source(preparation.preparation(plan, shape, real_bytes), real_bytes)
    return source(plan, shape, real_bytes)


def engines_on(sm):
    """The engines to compile for this architecture, with its own tensor-core engine last."""
    return {75: ["direct", "wmma", "mma"], 90: ["direct", "wmma", "mma", "wgmma"]}.get(sm, ["direct", "mma"])


def compiler_report(text, sm):
    binary, log = compiler.compile_source(text, sm, *compiler.PER_PAIR, "--ptxas-options=-v")
    assert binary.startswith(b"\x7fELF")
    assert "Performance Loss" not in log  # wgmma instructions run one by one, or registers are not handed over
    return log


def spills(text, sm):
    """The most bytes that any function of this source spills."""
    return max(map(int, re.findall(r"(\d+) bytes spill stores", compiler_report(text, sm))))


@pytest.fixture
def disassembly(tmp_path):
    nvdisasm = pytest.importorskip("cuda.pathfinder").find_nvidia_binary_utility("nvdisasm")
    if nvdisasm is None:
        pytest.skip("needs nvdisasm")

    def disassemble(text, sm):
        (tmp_path / "kernel.cubin").write_bytes(compiler.cubin(text, sm))
        return subprocess.check_output([nvdisasm, tmp_path / "kernel.cubin"], text=True)

    return disassemble


@pytest.mark.parametrize(("sm", "engine"), [(sm, engine) for sm in TENSOR_GPUS for engine in engines_on(sm)])
@pytest.mark.parametrize(
    ("name", "features", "kind"),
    [
        *(("gauss", features, "sum") for features in (3, 64, 128, 784)),
        ("gauss", 32, "gradient"),
        ("sqdist", 64, "exp_sum"),
        ("sqdist", 64, "smallest"),
    ],
)
def test_common_kernels_fit_in_registers(sm, engine, name, features, kind):
    assert spills(generate(engine, reduction_of(name, features, kind), sm), sm) == 0


@pytest.mark.parametrize("sm", TENSOR_GPUS)
@pytest.mark.parametrize(
    ("name", "features", "kind"),
    [("gauss", 147, "sum"), ("lengthscales", 32, "gradient"), ("cosine", 64, "exp_sum"), ("sqdist", 48, "smallest")],
)
def test_the_kernels_of_cells_compile_and_spill_little(sm, name, features, kind):
    engine, gpu = engines_on(sm)[-1], GPUS[sm]
    plan = with_second_products(analyse(reduction_of(name, features, kind), PRECISIONS["accurate"]))[0]
    surveyed = survey(plan, kernels.geometry_of(engine, plan, 4, gpu).accuracy, 4)
    texts = [surveyed.source]
    texts += (preparation_source(preparation.of_tables(tables, 4), 4) for tables in (surveyed.tables, surveyed.sampled))
    for each in {over_cells(plan), over_cells(plan, bounds_above=kind == "smallest")}:
        shape = kernels.geometry_of(engine, each, 4, gpu)
        texts += source(each, shape, 4), preparation_source(preparation.preparation(each, shape, 4), 4)
    for text in texts:
        assert spills(text, sm) <= 256


@pytest.mark.parametrize("sm", TENSOR_GPUS)
@pytest.mark.parametrize("real_bytes", [4, 8])
def test_the_division_and_the_survey_compile_in_either_type(sm, real_bytes):
    plan = analyse(reduction_of("gauss", 20), resolve("accurate", real_bytes == 8))
    accuracy = kernels.geometry_of("mma", plan, real_bytes, GPUS[90]).accuracy
    assert "itinerary" in compiler_report(survey(plan, accuracy, real_bytes).source, sm)
    assert "measure_shells" in compiler_report(division_source(real_bytes), sm)


@pytest.mark.parametrize("sm", TENSOR_GPUS)
@pytest.mark.parametrize(
    ("engine", "name", "features", "kind", "options"),
    [
        ("fma", "manhattan", 128, "sum", {}),
        ("fma", "manhattan", 40, "exp_sum", {}),
        ("fma", "chebyshev", 37, "exp_sum", {}),
        ("fma", "sqdist", 3, "smallest", {}),
        ("fma", "sqdist", 64, "smallest", {"real_bytes": 8}),
        ("direct", "sqdist", 3, "smallest", {"keeps_one": True}),
        ("tensor", "sqdist", 128, "smallest", {"precision": "fast"}),
        ("tensor", "sqdist", 128, "smallest", {"precision": "fast", "keeps_one": True}),
        ("rank", "sqdist", 37, "smallest", {}),
        ("confirm", "sqdist", 128, "smallest", {}),
    ],
)
def test_folds_and_searches_fit_in_registers(sm, engine, name, features, kind, options):
    engine = engines_on(sm)[-1] if engine == "tensor" else engine
    assert spills(generate(engine, reduction_of(name, features, kind), sm, **options), sm) == 0


@pytest.mark.parametrize(
    ("sm", "kind", "name", "real_bytes"),
    [
        (75, "sum", "matern", 4),
        (80, "sum", "wide", 8),
        (89, "sum", "periodic", 4),
        (90, "exp_sum", "sinkhorn", 4),
        (120, "exp_sum", "two-scales", 8),
        (120, "smallest", "chebyshev", 4),
        (75, "smallest", "euclidean", 8),
    ],
)
@pytest.mark.parametrize("is_sparse", [False, True])
def test_walks_fit_in_registers_and_shared_memory(sm, kind, name, real_bytes, is_sparse):
    formulas = {"sum": decaying.SUMS, "exp_sum": decaying.SCORES, "smallest": decaying.DISTANCES}[kind]
    formula = decaying.build(formulas[name], LazyTensor, decaying.data(2, 3, features=8))._expression.formula
    plan = exactly(summation(formula) if kind == "sum" else Reduction(kind, formula))
    geometry = walk(plan, real_bytes, is_sparse)
    assert geometry.shared_bytes <= GPUS[sm].shared_bytes
    assert spills(source(plan, geometry, real_bytes), sm) == 0


@pytest.mark.parametrize(("sm", "features", "real_bytes"), [(75, 3, 8), (80, 128, 4), (90, 64, 4), (120, 3, 4)])
def test_short_searches_and_lists_fit_in_registers_and_shared_memory(sm, features, real_bytes):
    search = reduction_of("sqdist", features, "smallest")
    lists = listing_pairs(listing(less(search.value, 1), search.value))
    plans = with_heaps(exactly(search)), lists
    kernels_of = [(plan, kernels.geometry_of("direct", plan, real_bytes, GPUS[sm])) for plan in plans]
    kernels_of += [(lists, walk(lists, real_bytes, sm == 75))] if features == 3 else []
    assert kernels_of[0][1].engine == "short_search"
    assert all(geometry.shared_bytes <= GPUS[sm].shared_bytes for _, geometry in kernels_of)
    for text in (sort_lists_source(real_bytes), *(source(*each, real_bytes) for each in kernels_of)):
        assert spills(text, sm) == 0


@pytest.mark.parametrize("sm", TENSOR_GPUS)
def test_bounded_forms_half_data_and_riders_compile_and_spill_little(sm):
    backend, spec = CudaBackend(GPUS[sm]), Spec(1, 10**5, 10**5, torch.float32)
    options = Options("auto", "accurate", skips=False)
    x, y, b = Vi(0, 64), Vj(1, 64), Vj(2, 1)
    attention = Reduction("exp_sum", (x | y)._expression.formula, variable(2, 64, COLUMN))
    gauss = summation(((-x.sqdist(y)).exp() * b)._expression.formula)
    gradients = joined(adjoint(gauss, node, 3) for node in variables(*gauss.terms)[1:])
    (bounded,) = backend.passes(reduction_of("gauss", 7), spec, options)
    (carrier,) = backend.passes(gradients, spec, options._replace(is_gradient=True))
    words = {form: reading_words(attention, variables(*attention.terms), (form,) * 3) for form in ("f16", "bf16")}
    halves = [backend.passes(own, spec._replace(halves=(form,) * 3), options)[0] for form, own in words.items()]
    assert bounded.plan.is_bounded and carrier.plan.riders
    assert [step.plan.precision.is_half for step in halves] == [True, sm >= 80]
    for step in (bounded, carrier, *halves):
        geometry = backend.geometry(step, spec, None)
        assert geometry.shared_bytes <= GPUS[sm].shared_bytes
        assert spills(source(step.plan, geometry, 4), sm) <= 256


@pytest.mark.parametrize("sm", [75, 120])
def test_the_sort_and_the_patterns_fit_in_registers(sm):
    assert spills(SORT, sm) == spills(PATTERNS, sm) == 0


@pytest.mark.parametrize(("sm", "engine"), [(80, "mma"), (120, "mma"), (90, "wgmma")])
@pytest.mark.parametrize(("types", "operands"), [("uint8", "U8.U8"), ("int8", "S8.S8"), ("bool", "U8.U8")])
def test_the_disassembly_shows_integer_tensor_cores(sm, engine, types, operands, disassembly):
    text = generate(engine, reduction_of("manhattan" if types == "bool" else "sqdist", 64, "smallest"), sm, types=types)
    assert re.search(rf"IG?MMA\.\w+\.{operands}", disassembly(text, sm))


@pytest.mark.parametrize("name", FORMULAS)
def test_the_table_compiles(name):
    """The architectures and the reductions take turns."""
    number = list(FORMULAS).index(name)
    sm, kind = TENSOR_GPUS[number % len(TENSOR_GPUS)], ["sum", "exp_sum", "smallest", "gradient"][number % 4]
    reduction = reduction_of(name, 19, kind)
    engines = engines_on(sm) if analyse(reduction, PRECISIONS["accurate"]).products else ["direct"]
    if on_tiles(reduction, 4).tiled and (FORMULAS[name].folds or number % 3 == 0):
        engines.append("fma")
    if kind == "smallest":
        engines.append("rank")
    for engine in engines:
        compiler_report(generate(engine, reduction, sm), sm)
        packing = generate(engine, reduction, sm, per_point=True)
        assert compiler.compile_source(packing, sm)[0].startswith(b"\x7fELF")


@pytest.mark.parametrize("sm", TENSOR_GPUS)
@pytest.mark.parametrize(
    ("precision", "real_bytes", "instruction"),
    [
        ("accurate", 4, r"HMMA\.\d+\.F32 "),
        ("fast", 4, r"HMMA\.\d+\.F32 "),
        ("tf32", 4, r"HMMA\.\d+\.F32\.TF32"),
        ("3xtf32", 4, r"HMMA\.\d+\.F32\.TF32"),
        ("bf16", 4, r"HMMA\.\d+\.F32\.BF16"),
        ("accurate", 8, r"DMMA"),
    ],
)
def test_the_disassembly_shows_tensor_cores(sm, precision, real_bytes, instruction, disassembly):
    if sm < INSTRUCTIONS[resolve(precision, real_bytes == 8).format].capability:
        pytest.skip("this architecture lacks the instruction")
    packing = generate("mma", reduction_of("gauss", 64), sm, precision, real_bytes, per_point=True)
    assert compiler.compile_source(packing, sm)[0].startswith(b"\x7fELF")
    assert re.search(
        instruction, disassembly(generate("mma", reduction_of("gauss", 64), sm, precision, real_bytes), sm)
    )


@pytest.mark.parametrize(("precision", "types"), [("accurate", "F32"), ("tf32", "F32.TF32"), ("bf16", "F32.BF16")])
def test_the_disassembly_shows_both_products_of_a_gradient(precision, types, disassembly):
    text = disassembly(generate("wgmma", reduction_of("gauss", 40, "gradient"), 90, precision), 90)
    assert re.search(rf"HGMMA\.64x(64|128)x\d+\.{types} ", text)
    assert "HGMMA.64x40x16.F32 " in text
    assert "UBLKCP" in text  # a bulk copy


@pytest.mark.parametrize(
    ("precision", "options", "types"),
    [
        ("accurate", {}, "m16n16k16.f32.f32"),
        ("tf32", {}, "m16n16k8.f32.tf32.tf32.f32"),
        ("bf16", {}, "m16n16k16.f32.bf16.bf16.f32"),
        ("accurate", {"real_bytes": 8}, "m8n8k4.f64.f64.f64.f64"),
        ("accurate", {"types": "uint8"}, "m16n16k16.s32.u8.u8.s32"),
    ],
)
def test_the_ptx_of_wmma_has_its_instructions_alone(precision, options, types):
    reduction = reduction_of("sqdist", 64, "smallest") if "types" in options else reduction_of("gauss", 40, "gradient")
    text = generate("wmma", reduction, 80, precision, **options)
    ptx = compiler.compile_for("compute_80", text, headers())[0].decode()
    assert all(
        name in ptx
        for name in ("wmma.load.a", "wmma.load.b", f"wmma.mma.sync.aligned.row.col.{types} ", "wmma.store.d")
    )
    assert not re.search(r"\smma\.sync|ldmatrix", ptx)
    compiler_report(text, 80)


@pytest.mark.parametrize("sm", [sm for sm in GPUS if sm in compiler.capabilities()])
def test_the_table_of_gpus_knows_which_have_vabsdiff4(sm, disassembly):
    plan = on_bytes(reduction_of("manhattan", 32, "smallest")).plan
    text = disassembly(source(plan, kernels.geometry_of("bytes", plan, 4, GPUS[sm]), 4), sm)
    assert ("VABSDIFF4" in text) == INSTRUCTIONS["codes"].is_fast_on(sm)


def test_padding_avoids_the_clamp_that_older_assemblers_miscompile(disassembly):
    packing = generate("mma", reduction_of("hoisted-folds", 130), 90, per_point=True)
    assert "VIMNMX.RELU" not in disassembly(packing, 90)


@pytest.mark.parametrize("sm", TENSOR_GPUS)
@pytest.mark.parametrize("real_bytes", [4, 8])
@pytest.mark.parametrize("features", [1, 64, 250, 4096])
@pytest.mark.parametrize("name", ["three-products", "wide-columns", "weights-on-both-sides"])
def test_some_tile_fits_every_gpu(sm, real_bytes, features, name):
    assert "mma.cuh" in generate("mma", reduction_of(name, features), sm, real_bytes=real_bytes)


def test_deep_formulas_compile():
    f = LazyTensor(torch.zeros(2, 1, 4)) - LazyTensor(torch.zeros(1, 2, 4))
    for _ in range(1000):
        f = f.sin()
    assert compiler.compile_source(generate("direct", summation(f.sum(-1)._expression.formula), 90), 90)[0]


def test_the_first_two_compilations_may_run_side_by_side():
    """The hook delays NVRTC's second library, so that the other thread finds it half loaded."""
    program = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
import cupy
from redux.runtime.cuda.compiler import cubin
sys.addaudithook(lambda event, details: event == "ctypes.dlopen" and "builtins" in str(details) and time.sleep(1))
beside = ThreadPoolExecutor(1).submit(cubin, "// one", 90)
time.sleep(0.9)
print(cubin("// two", 90)[1:4].decode(), beside.result()[1:4].decode())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["ELF", "ELF"]


def test_bounds_that_would_compile_slowly_are_left_out():
    x, y = (LazyTensor(torch.randn(shape)) for shape in ((2, 1, 16), (1, 3, 16)))

    def lines(depth):
        term = x.sqdist(y)
        for n in range(depth):
            term = term * (term - y[n % 16]).sin()
        plan = analyse(summation((-term).exp()._expression.formula), PRECISIONS["accurate"])
        return survey(plan, kernels.geometry_of("mma", plan, 4, GPUS[80]).accuracy, 4).source.count("\n")

    assert lines(1) < lines(4) and lines(48) < lines(4)
