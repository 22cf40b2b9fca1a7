"""The table on every engine, against dense float64."""

import inspect
from functools import partial

import pytest
import torch

from redux import LazyTensor
from redux.runtime.aten import tiles

from ..conftest import Engine
from ..support.contract import assert_holds
from ..support.dense import GRADIENT_TOLERANCE, TOLERANCE, Dense, assert_matches
from ..support.table import FORMULAS, REDUCTIONS, Formula, data, dense, lazy

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
WEIGHT = Formula(lambda w: w, 0)


def refusal_of(engine, name, reduction, dtype):
    """The words of the error, if this engine has nothing to do in that formula."""
    if engine.name in ("mma", "wmma", "wgmma") and not FORMULAS[name].products:
        return "separates into a matrix product"
    if engine.name == "fma" and name in ("full-metric", "rows-only"):
        return "sum, min or max over the features"
    if engine.name == "wgmma" and dtype == torch.float64 and "sum" in reduction:
        return "no float64 instruction"
    return None


def check(engine, name, reduction, tensors, axis, orders=0):
    """The result, and `orders` orders of gradients for every argument."""
    formula, reduce, dtype = FORMULAS[name], REDUCTIONS[reduction], tensors["x"].dtype
    expression, weight = lazy(formula, tensors, engine.device), LazyTensor(tensors["w"].to(engine.device))
    if refusal := refusal_of(engine, name, reduction, dtype):
        with pytest.raises(ValueError, match=refusal):
            reduce(expression, weight, axis, engine=engine.name)
        return
    names, probes = [*inspect.signature(formula.build).parameters, *["w"] * ("weight" in reduction)], {}

    def results(wrap, options, *leaves):
        """The reduction's, and then the gradients."""
        given = tensors | dict(zip(names, leaves, strict=True))
        found = reduce(wrap(formula, given), wrap(WEIGHT, given), axis, **options)
        found = [*found] if isinstance(found, tuple) else [found]
        last = found[:1]
        for order in range(orders * found[0].is_floating_point()):
            weights = [probes.setdefault((order, n), torch.randn(r.shape).to(dtype)) for n, r in enumerate(last)]
            loss = sum((r.cpu() * p).sum() for r, p in zip(last, weights, strict=True))
            last = torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)
            found += last
        return found

    leaves = [tensors[name] for name in names]
    got, want = (
        results(partial(lazy, device=engine.device), {"engine": engine.name}, *leaves),
        results(dense, {}, *leaves),
    )
    gradients = len(leaves) * orders * got[0].is_floating_point()
    count = len(got) - gradients
    assert got[0].device.type == engine.device
    assert got[0].dtype == (dtype if want[0].is_floating_point() else torch.int64)
    assert_matches(tuple(got[:count]), tuple(want[:count]), TOLERANCE[dtype])
    assert_matches(tuple(got[count:]), tuple(w.double() for w in want[count:]), GRADIENT_TOLERANCE[dtype])
    if got[0].is_floating_point():
        assert_holds(floats(got), lambda *given: floats(results(dense, {}, *given)), leaves, gradients)


def floats(results):
    return [result for result in results if result.is_floating_point()]


@pytest.mark.parametrize("name", FORMULAS)
def test_sum_and_its_gradients(engine, name):
    check(engine, name, "sum", data(77, 150, 19), axis=1, orders=1)


@pytest.mark.parametrize("name", FORMULAS)
@pytest.mark.parametrize("reduction", ["logsumexp", "Kmin_argKmin"])
def test_formulas_over_rows(engine, name, reduction):
    check(engine, name, reduction, data(150, 37, 19), axis=0)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.quick
def test_reductions_and_dtypes(engine, reduction, dtype):
    check(engine, "laplace", reduction, data(45, 531, 24, dtype), axis=1, orders=1)


@pytest.mark.parametrize("name", ["elementwise", "vector-column-weights", "three-products", "poincare", "chebyshev"])
def test_float64_has_float64_accuracy(engine, name):
    check(engine, name, "sum", data(40, 70, 19, torch.float64), axis=1, orders=1)


@pytest.mark.parametrize(
    ("name", "reduction"),
    [
        ("gauss", "sum"),
        ("laplace", "logsumexp"),
        ("dot", "sumsoftmaxweight"),
        ("full-metric", "sum"),
        ("laplace", "Kmin"),
    ],
)
def test_second_order_gradients(engine, name, reduction):
    check(engine, name, reduction, data(30, 41, 10), axis=1, orders=2)


def test_third_order_gradients(engine):
    check(engine, "dot", "sum", data(9, 20, 10), axis=1, orders=3)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min_argmin"])
@pytest.mark.parametrize(
    ("rows", "columns"), [(1, 1), (1, 5000), (700, 1), (31, 15), (257, 129), (513, 1040), (3, 20001)]
)
@pytest.mark.quick
def test_ragged_sizes(engine, reduction, rows, columns):
    tensors = data(rows + 1, columns + 1, 19)  # a single point would be a parameter under x[:, None]
    x, y = tensors["x"].detach()[1:, 0], tensors["y"].detach()[0, 1:]
    square = LazyTensor(x.to(engine.device), axis=0).sqdist(LazyTensor(y.to(engine.device), axis=1))
    want = REDUCTIONS[reduction](1 / Dense(x[:, None]).sqdist(Dense(y[None])), None, 1)
    assert_matches(REDUCTIONS[reduction](1 / square, None, 1, engine=engine.name), want, 1e-5)


@pytest.mark.parametrize("features", [1, 2, 3, 8, 16, 37, 64, 100, 128, 200, 784])
def test_any_number_of_features(engine, features):
    tensors = data(70, 290, features)
    check(engine, "gauss", "sum", tensors, axis=1, orders=1)
    check(engine, "sqdist", "argKmin", tensors, axis=1)


@pytest.mark.parametrize("name", ["three-products", "vector-column-weights", "wide-columns", "wide-difference"])
@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "min_argmin"])
def test_wide_formulas(engine, name, reduction):
    check(engine, name, reduction, data(40, 150, 301), axis=1)


@pytest.mark.parametrize("reduction", ["sum", "sumsoftmaxweight", "Kmin_argKmin"])
@pytest.mark.parametrize(
    ("row_batch", "column_batch"), [((3,), (3,)), ((2, 1), (3,)), ((), (2,)), ((2,), ()), ((1,), (1,))]
)
def test_batches_broadcast(engine, reduction, row_batch, column_batch):
    tensors = data(33, 50, 19, torch.float32, row_batch, column_batch)
    check(engine, "two-products", reduction, tensors, axis=max(len(row_batch), len(column_batch)) + 1, orders=1)


@pytest.mark.parametrize("reduction", ["sum", "weighted-logsumexp", "Kmin_argKmin"])
@pytest.mark.parametrize(("name", "features"), [("two-products", 19), ("wide-difference", 3)])
def test_the_torch_engine_joins_many_tiles(monkeypatch, reduction, name, features):
    monkeypatch.setattr(tiles, "_CPU_PAIRS", 28)
    monkeypatch.setattr(tiles, "_TILE_COLUMNS", 7)
    tensors = data(6, 500, features, torch.float32, (2,), ())
    tensors["w"] = tensors["b"]
    check(Engine("torch", "cpu"), name, reduction, tensors, axis=2)


@pytest.mark.quick
def test_batched_parameters(engine):
    tensors = data(33, 50, 19) | {"scales": (0.5 + torch.rand(4, 1, 1, 19)).requires_grad_()}
    check(engine, "lengthscales", "sum", tensors, axis=1, orders=1)


@pytest.mark.parametrize("shape", [(50,), (50, 1), (50, 7), (2, 50, 130)])
@pytest.mark.quick
def test_matrix_products(engine, shape):
    x, y, v = torch.randn(33, 1, 12) / 3, torch.randn(1, 50, 12) / 3, torch.randn(shape)
    kernel = (-LazyTensor(x.to(engine.device)).sqdist(y.to(engine.device))).exp()
    matrix = (-Dense(x).sqdist(y)).exp().array[..., 0]
    assert_matches(kernel.matvec(v.to(engine.device), engine=engine.name), matrix @ v.double(), 1e-5)
    assert_matches(kernel.T.rmatvec(v.to(engine.device), engine=engine.name), matrix @ v.double(), 1e-5)
    assert_matches(kernel @ v.to(engine.device), matrix @ v.double(), 1e-5)
