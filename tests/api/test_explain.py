"""`explain`, and its diagrams. No GPU is needed, but for comparing an explanation with a real call."""

import csv
import io
import re
from unittest import mock
from xml.etree import ElementTree

import pytest
import torch

import redux
import redux.numpy
from benchmarks import workloads
from redux import LazyTensor, Pm, Vi, Vj, column_index, row_index
from redux.codegen.cuda import layouts
from redux.codegen.cuda.hardware import GPUS
from redux.codegen.cuda.roofline import INSTRUCTION_RATE
from redux.runtime.cuda import compiler, kernels

from ..codegen.test_cache import forget_kernels
from ..conftest import needs_gpu
from ..support.table import FORMULAS, data, lazy

MANY = 100_000, 100_000


def points(features, dtype=torch.float32, device="cpu", sizes=(5, 7)):
    x, y = (torch.randn(count, features).to(device, dtype) for count in sizes)
    return Vi(x), Vj(y)


def gauss(x, y):
    return (-x.sqdist(y)).exp()


def lines(explanation):
    """The text of each label. Where several have it, the first."""
    found, text = {}, str(explanation).replace("\n" + " " * 15, " ")
    for line in text.splitlines():
        found.setdefault(line[:15].strip(), line[15:])
    return found


def test_the_report_of_a_kernel_product():
    x, y = points(64)
    explanation = ((-x.sqdist(y) / 2.5).exp() * y[0]).explain(sizes=MANY, gpu="sm_90")
    (step,), said = explanation.passes, lines(explanation)
    assert said["Reduction"] == "Σ_j exp(−‖x_i − y_j‖² / 2.5) · y_j[0]"
    assert said["Variables"] == "x: 100,000 × 64; y: 100,000 × 64"
    assert [each[:2] for each in explanation.subformulas] == [("‖x_i − y_j‖²", "product")]
    assert (step.engine, step.precision, step.tile) == ("wgmma", "accurate", (192, 128))
    assert said["Tile"].startswith("192 rows × 128 columns") and "three f16 products" in said["Precision"]
    assert said["Shared memory"].startswith(f"{step.shared_bytes:,} bytes")
    assert said["Floor"].startswith("5.08 ms for 10,000,000,000 pairs, by tensor-core products")
    assert explanation.cuda().startswith("// sum over j") and "wgmma.mma_async" in explanation.cuda()
    notebook = explanation._repr_markdown_()
    assert notebook.startswith(r"$$\sum_j \operatorname{exp}\left(-\lVert x_{i} - y_{j} \rVert^2 / 2.5\right)")
    assert "| **Engine** | wgmma" in notebook


@pytest.mark.parametrize(
    ("build", "arguments", "equation"),
    [
        (lambda x, y: x[0] - (y[0] - x[1]), {}, "Σ_j (x_i[0] − (y_j[0] − x_i[1]))"),
        (lambda x, y: x[0] / (y[0] * x[1]) * -y[1], {"axis": 0}, "Σ_i x_i[0] / (y_j[0] · x_i[1]) · (−y_j[1])"),
        (lambda x, y: (-(x | y)) ** 3, {"reduction": "prod"}, "Π_j (−⟨x_i, y_j⟩)^3"),
        (lambda x, y: (x - y).norm2(), {"reduction": "argKmin", "K": 4}, "argKmin(4)_j ‖x_i − y_j‖"),
        (lambda x, y: (x - y).abs().max(-1) + 1, {"reduction": "min"}, "min_j ((max_k |x_i − y_j|) + 1)"),
        (lambda x, y: y * (row_index(5) < column_index()), {}, "Σ_j y_j · [i < j]"),
        (lambda x, y: (x | y) * Pm(torch.ones(2)), {"reduction": "logsumexp"}, "log Σ_j exp(⟨x_i, y_j⟩ · p)"),
    ],
)
def test_mathematics(build, arguments, equation):
    x, y = points(3)
    assert lines(build(x, y).explain(**arguments))["Reduction"] == equation


@pytest.mark.parametrize(
    ("build", "arguments", "said", "share"),
    [
        (gauss, {}, "replaces the above if the data needs under 40% of the pairs", None),
        (gauss, {"sizes": (9000, 9000)}, "the formula allows it, but at this size", 1),
        (LazyTensor.sqdist, {"reduction": "argKmin", "K": 128}, "replaces the above", None),
        (LazyTensor.sqdist, {"reduction": "argKmin", "K": 500}, "no: it serves up to 160 neighbours", 1),
        (lambda x, y: 1 / (1 + x.sqdist(y)), {}, "no: no exponential or threshold", 1),
        (gauss, {"skip": False}, "no: skip=False", 1),
        (gauss, {"engine": "mma"}, "no: it needs the default precision, and the engine", 1),
        (gauss, {"engine": "torch"}, "no: this engine visits every pair", 1),
    ],
)
def test_whether_it_skips(build, arguments, said, share):
    explanation = build(*points(3)).explain(**{"sizes": MANY, "gpu": "sm_90"} | arguments)
    assert lines(explanation)["Skipping"].startswith(said)
    assert (explanation.can_skip, explanation.visited_share) == (not said.startswith("no"), share)


def test_shared_subformulas_are_written_once():
    formula = LazyTensor.__or__(*points(3))
    for _ in range(200):
        formula = formula.sin() + formula.cos()
    explanation = formula.explain(engine="torch")
    assert len(str(explanation)) < 20_000 and len(explanation._repr_markdown_()) < 40_000


@pytest.mark.parametrize("name", FORMULAS)
def test_the_table(name):
    """Each formula's subformulas are those that the analysis is known to find, and its LaTeX is valid."""
    mathtext = pytest.importorskip("matplotlib.mathtext")
    formula = FORMULAS[name]
    explanation = lazy(formula, data(4, 5, 19)).explain(gpu="sm_90")
    kinds = [each.kind for each in explanation.subformulas]
    assert (kinds.count("product"), len(kinds) - kinds.count("product")) == (formula.products, formula.folds)
    for line in explanation._repr_markdown_().split("$$")[1::2]:
        for name, known in {r"\lVert": r"\|", r"\rVert": r"\|", r"\lvert": "|", r"\rvert": "|", r"\lt": "<"}.items():
            line = line.replace(name, known)
        assert mathtext.MathTextParser("path").parse(f"${line}$").width > 0


@pytest.mark.parametrize(
    ("build", "kind", "words"),
    [
        (lambda x, y: (x - y).abs().sum(-1), "fold", "abs depends on both i and j"),
        (lambda x, y: (x / (x + y)).sum(-1), "fold", "a divisor depends on both"),
        (lambda x, y: (x + y).min(-1), "fold", "only a sum can be one, not min"),
        (lambda x, y: (x + y).argmin(-1), "loop", "tiles keep no positions"),
        (lambda x, y: (x + y).sum(-1), "fold", "no term of its summand multiplies a row by a column"),
        (lambda x, y: ((x - y) ** 6).sum(-1), "fold", "5 pairs of vectors, and a product takes up to 4"),
        (lambda x, y: ((x - y) ** 14).sum(-1), "fold", "more than 24 terms, or to a degree above 12"),
        (lambda x, y: (x * y + (x[0] * y[0]).sin()).sum(-1), "fold", "a scalar that depends on both i and j"),
        (lambda x, y: (x * y).weightedsqnorm(Pm(torch.ones(144))), "loop", "rearranges features"),
        (lambda x, y: sum((x**n | y) for n in range(1, 6)), "loop", "up to 4 products.*up to 4 folds"),
    ],
)
def test_why_a_subformula_is_no_product(build, kind, words):
    last = build(*points(12)).explain().subformulas[-1]
    assert last.kind == kind
    assert re.search(words, last.reason)


# A formula, its features and dtype, the arguments, and the engines with words from the first one's reason
CASES = [
    (gauss, 3, torch.float32, {}, "direct", "up to 8 features"),
    (gauss, 3, torch.float32, {"precision": "fast"}, "wgmma", "precision 'fast'"),
    (gauss, 64, torch.float64, {}, "mma", "more than 8 features"),
    (gauss, 64, torch.float32, {"use_double_acc": True}, "mma", "more than 8 features"),
    (gauss, 200, torch.float32, {"engine": "mma", "axis": 0}, "mma", "asked for"),
    (lambda x, y: gauss(x, y) * y, 3, torch.float32, {"reduction": "mean"}, "direct", "up to 8"),
    (lambda x, y: x | y, 64, torch.float16, {"reduction": "logsumexp"}, "wgmma", "more than 8"),
    (lambda x, y: (x - y).abs().sum(-1), 8, torch.float32, {}, "direct", "a fold pays beyond 24"),
    (lambda x, y: (x - y).abs().sum(-1), 64, torch.float32, {}, "fma", "no product; its folds pay"),
    (LazyTensor.sqdist, 64, torch.float32, {"reduction": "argKmin", "K": 5}, "wgmma wgmma fma", "more than 8"),
    (lambda x, y: (x - y).abs().sum(-1), 64, torch.float32, {"reduction": "argKmin", "K": 5}, "bytes fma", "bytes"),
    (LazyTensor.sqdist, 64, torch.uint8, {"reduction": "min"}, "wgmma fma", "more than 8"),
    (LazyTensor.sqdist, 3, torch.float32, {"reduction": "argmax"}, "direct", "no filter pays"),
]


@pytest.mark.parametrize(("build", "features", "dtype", "arguments", "engines", "words"), CASES)
def test_the_engine_and_its_reason(build, features, dtype, arguments, engines, words):
    explanation = build(*points(features, dtype)).explain(**arguments, sizes=MANY, gpu="sm_90")
    assert " ".join(step.engine for step in explanation.passes) == engines
    assert words in explanation.passes[0].reason


@needs_gpu
@pytest.mark.parametrize(("build", "features", "dtype", "arguments"), [case[:4] for case in CASES])
def test_the_source_is_what_a_call_compiles(build, features, dtype, arguments):
    formula, arguments = build(*points(features, dtype, "cuda", (4000, 4000))), dict(arguments)
    explanation = formula.explain(**arguments)
    reduce, count = (
        getattr(formula, arguments.pop("reduction", "sum")),
        [arguments.pop("K")] if "K" in arguments else [],
    )
    forget_kernels()
    with mock.patch.object(compiler, "cubin", wraps=compiler.cubin) as compiled:
        reduce(*count, **{"axis": 1} | arguments)
    assert {explanation.cuda(), explanation.cuda("prepare")} <= {call.args[0] for call in compiled.call_args_list}
    assert torch.cuda.get_device_name() in lines(explanation)["Device"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_tracked", [False, True])
def test_half_data_is_read_in_place_unless_it_needs_a_gradient(dtype, is_tracked):
    x, y = (torch.randn(4000, 64, dtype=dtype, requires_grad=is_tracked) for _ in "xy")
    explanation = (Vi(x) | Vj(y)).explain("logsumexp", gpu="sm_90")
    assert f"ROW_WIDTH = {64 if is_tracked else 32}," in explanation.cuda()


@needs_gpu
def test_a_gradient_is_explained_as_it_runs():
    tensor = torch.randn(50, 40, device="cuda", requires_grad=True)
    y = Vj(tensor)
    kernel = gauss(Vi(tensor.detach() + 1), y)
    total = kernel.logsumexp(1).sum()
    with mock.patch.object(kernels, "source", wraps=kernels.source) as generated:
        forget_kernels()
        total.backward()
    assert kernel.explain("logsumexp", gradient=y).cuda() == kernels.source(*generated.call_args.args)


def test_a_gradient_for_the_columns_is_a_sum_over_the_rows():
    x, y = points(64)
    explanation = gauss(x, y).explain(gradient=y, sizes=MANY, gpu="sm_90")
    assert lines(explanation)["Reduction"].startswith("Σ_i") and "g_i" in lines(explanation)["Reduction"]
    assert "second product for 64 features" in lines(explanation)["Precision"]
    assert explanation.floor == pytest.approx(2 * gauss(x, y).explain(sizes=MANY, gpu="sm_90").floor)


@pytest.mark.parametrize(
    "label",
    [
        "gauss-d3",
        "gauss-d64",
        "gauss-d784-fast",
        "gauss-d64-f64",
        "gauss-d64-e64",
        "attention-f32",
        "knn-d128-k10",
        "knn-l1-d128",
        "knn-minkowski3-d128",
        "knn-uint8-d128",
    ],
)
def test_floors_agree_with_the_benchmarks(label):
    """Those are worked out for each workload by itself."""
    (workload,) = workloads.matching(workloads.GPU, [label], pytest.fail)

    class Explained(LazyTensor):
        def __matmul__(self, v):
            return (self * Vj(v)).explain(gpu="sm_90")

        def argKmin(self, count, dim):
            return self.explain("argKmin", K=count, gpu="sm_90")

        def sumsoftmaxweight(self, weight, dim):
            return self.explain("sumsoftmaxweight", weight=weight, gpu="sm_90")

    with redux.precision(workload.precision):
        explanation = workload.formula.run(Explained, *workload.data(torch.device("meta")))
    assert explanation.floor == pytest.approx(workload.roofline, rel=0.02)


def test_the_floor_of_a_search_in_three_dimensions():
    """Each pair takes three differences, three multiply-adds and a comparison."""
    explanation = LazyTensor.sqdist(*points(3)).explain("argKmin", K=10, sizes=(10**4, 10**6), gpu="sm_90")
    assert explanation.floor == pytest.approx(7e10 / INSTRUCTION_RATE, rel=0.02)


@pytest.mark.parametrize(("features", "count", "orders"), [(3, 100_000, True), (3, 90_000, False), (1, 100_000, False)])
def test_a_sum_orders_its_points_only_if_it_is_long_enough(features, count, orders):
    explanation = gauss(*points(features)).explain(sizes=(count, count), gpu="sm_90")
    assert lines(explanation)["Skipping"].startswith("replaces the above") == orders


def test_other_targets_and_front_ends():
    x, y = points(64)
    assert gauss(x, y).explain(gpu="sm_75").engine == "mma"
    assert gauss(x, y).explain(gpu="sm_70").engine == "wmma"
    assert "sm_90 is assumed" in lines(gauss(x, y).explain())["Device"]
    on_host = gauss(x, y).explain(backend="CPU")
    assert (on_host.engine, on_host.floor, on_host.passes[0].tile) == ("simd", None, None)
    assert x.sqdist(y).explain("min").engine == "scan"
    assert gauss(Vi(0, 64), Vj(1, 64)).explain(sizes=(5, 7)).cuda() == gauss(x, y).explain().cuda()
    assert redux.numpy.Vi(torch.ones(3, 20).numpy()).sqdist(y[:20]).explain().engine == "wgmma"
    assert (x.exp1j() * y.exp1j()).explain().engine == "direct"
    pattern = [[[0, 2]], [1], [[0, 3]], [[0, 3]], [1], [[0, 2]]]
    assert "for 6 pairs" in lines(gauss(x, y).explain(ranges=pattern))["Floor"]


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda k, x: k.explain("softmax"), "unknown reduction 'softmax'.*sumsoftmaxweight"),
        (lambda k, x: k.explain("argKmin"), "K is a number of neighbours"),
        (lambda k, x: k.explain("sum", K=3), "takes no K"),
        (lambda k, x: k.explain("min", weight=x), "takes no weight"),
        (lambda k, x: k.explain(gpu="H100"), "unknown gpu 'H100'.*sm_90"),
        (lambda k, x: k.explain(sizes=5), r"sizes is a pair \(rows, columns\)"),
        (lambda k, x: k.explain(gpu="sm_80", engine="wgmma"), "needs a Hopper GPU"),
        (lambda k, x: k.explain(gradient=x + 1), "gradient takes one of the LazyTensors"),
        (lambda k, x: k.explain(gradient=Pm(2.0)), "gradient takes one of the LazyTensors"),
        (lambda k, x: k.explain("min", gradient=x), "only the selected pairs"),
        (lambda k, x: Vi(0, 2).explain(), "pass sizes="),
        (lambda k, x: k.explain(engine="torch").cuda(), "has no kernel"),
        (lambda k, x: k.explain("min").layout(), "a scan has no tiles"),
        (lambda k, x: k.explain().layout("rows"), "rows do not pass through shared memory"),
        (lambda k, x: k.explain().layout().save("tile.png"), r"\.svg or \.csv"),
    ],
)
def test_bad_arguments(attempt, words):
    x, y = points(32)
    with pytest.raises(ValueError, match=words):
        attempt(gauss(x, y), x)


@pytest.mark.parametrize("kernel", ["reduce", "prepare"])
def test_the_source_compiles(kernel):
    pytest.importorskip("cupy")
    text = gauss(*points(32)).explain(gpu="sm_80").cuda(kernel)
    assert compiler.compile_source(text, 80)[0].startswith(b"\x7fELF")


def records(diagram):
    return [{name: int(value) for name, value in row.items()} for row in csv.DictReader(io.StringIO(diagram.csv()))]


def test_the_pairs_lie_as_the_instruction_leaves_them():
    """In PTX's accumulator of 64 × N, register 4 b + 2 h + e of a warp's lane 4 g + t is (g + 8 h, 8 b + 2 t + e)."""
    explanation = gauss(*points(64)).explain(gpu="sm_90")
    found = records(explanation.layout())
    assert len(found) == 192 * 128
    for each in found:
        (g, t), (b, h), e = divmod(each["lane"], 4), divmod(each["register"] // 2, 2), each["register"] % 2
        assert (each["row"], each["column"]) == (16 * (each["warp"] - 4) + g + 8 * h, 8 * b + 2 * t + e)


@pytest.mark.parametrize("engine", ["wgmma", "mma", "wmma"])
def test_a_matrix_of_an_operand_meets_every_bank_once(engine):
    """Eight points by 16 bytes are what one phase of a warp's load, or of wgmma, reads."""
    for side in ("columns", "rows"):
        found = records(gauss(*points(200)).explain(gpu="sm_90", engine=engine).layout(side))
        matrix = [r for r in found if 8 <= r[side[:-1]] < 16 and 24 <= r["feature"] < 32 and r["plane"] == 1]
        assert sorted(each["bank"] for each in matrix) == sorted([*range(32)] * 2)
        assert all(each["bank"] == each["byte"] // 4 % 32 for each in found)


@pytest.mark.parametrize("gpu", ["sm_70", "sm_75", "sm_90"])
@pytest.mark.parametrize(("build", "features", "dtype", "arguments"), [case[:4] for case in CASES])
def test_every_element_has_one_owner(gpu, build, features, dtype, arguments):
    if gpu == "sm_70" and "engine" in arguments:
        arguments = arguments | {"engine": "wmma"}
    for step in build(*points(features, dtype)).explain(**arguments, sizes=MANY, gpu=gpu).passes:
        pairs = records(step.layout())
        assert len({(each["row"], each["column"]) for each in pairs}) == len(pairs) == step.tile[0] * step.tile[1]
        places = [each["byte"] for each in records(step.layout("columns"))]
        assert len(set(places)) == len(places) and max(places) < step.shared_bytes <= GPUS[int(gpu[3:])].shared_bytes


@pytest.mark.parametrize(
    ("name", "wrong", "of", "words"),
    [
        ("column", lambda lane, k: k // 2 * 8 + lane % 2 * 2 + k % 2, "pairs", r"\(0, 0\) has 2 owners"),
        ("row_offset", lambda r: r % 2 * 8 + 1, "pairs", r"\(0, 0\) has 0 owners"),
        ("accumulator", lambda r, k: k, "pairs", "share a register"),
        ("in_plane", lambda points, point, half: (half + point) * 16, "columns", "overlap"),
    ],
)
def test_a_wrong_description_is_caught(monkeypatch, name, wrong, of, words):
    monkeypatch.setattr(layouts, name, wrong)
    with pytest.raises(RuntimeError, match=words):
        gauss(*points(64)).explain(gpu="sm_90").layout(of)


def test_the_header_is_the_description():
    """Its expressions are Python's too, but for the division."""
    bodies = re.findall(r"auto (\w+)\((.*)\) {\n  return (.*);", layouts.header())
    assert len(bodies) == 8
    for name, parameters, body in bodies:
        names = [parameter.split()[1] for parameter in parameters.split(", ")]
        for numbers in torch.randint(200, (20, len(names))).tolist():
            assert eval(body.replace("/", "//"), dict(zip(names, numbers, strict=True))) == getattr(layouts, name)(
                *numbers
            )


def test_pictures_and_files(tmp_path):
    diagram = gauss(*points(64)).explain(gpu="sm_80").layout()
    diagram.save(tmp_path / "tile.svg", rows=16, columns=8)
    diagram.save(tmp_path / "tile.csv")
    texts = [each.text for each in ElementTree.parse(tmp_path / "tile.svg").iter("{http://www.w3.org/2000/svg}text")]
    assert texts[-65:] == [*map(str, [*range(32)] * 2), "warp 0"]
    assert (tmp_path / "tile.csv").read_text().startswith("row,column,warp,lane,register\n0,0,0,0,0\n0,1,0,0,1\n")
    assert diagram._repr_svg_().startswith("<svg")
