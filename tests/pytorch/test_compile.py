"""`torch.compile`, `torch.export` and the operators behind them."""

import ast
import inspect
import io
import operator
import pickle
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import redux
from redux import ComplexLazyTensor, Genred, KernelSolve, LazyTensor, Vi, Vj, cluster, column_index, row_index
from redux import numpy as on_arrays
from redux.lazy.recording import Setting
from redux.ops import operators
from redux.runtime import dispatch

from ..conftest import needs_gpu
from ..support.dense import Dense, assert_matches
from ..support.operations import OPERATIONS, operands
from ..support.table import REDUCTIONS

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")

ALIASES = ["x = Vi(16)", "y = Vj(16)", "b = Vj(3)"]
PRODUCT = Genred("Exp(-SqDist(x, y)) * b", ALIASES, axis=1)
SOLVE = KernelSolve("Exp(-SqDist(x, y)) * b", ALIASES, "b", axis=1)
BLOCKS = torch.tensor([[0, 10], [10, 30]]), torch.tensor([[0, 25], [25, 50]])
RANGES = cluster.from_matrix(*BLOCKS, torch.tensor([[True, False], [True, True]]))


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def points(device="cpu", rows=30, columns=50):
    tensors = torch.randn(rows, 16) / 4, torch.randn(columns, 16) / 4, 0.5 + torch.rand(columns, 3)
    return [tensor.to(device).requires_grad_() for tensor in tensors]


def gauss(x, y, width=1.0):
    return (-((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1) / width).exp()


def with_gradients(function, tensors):
    results = function(*tensors)
    results = tuple(results) if isinstance(results, tuple) else (results,)
    if results[0].requires_grad:
        results += torch.autograd.grad(results[0].sin().sum(), tensors, materialize_grads=True)
    return tuple(result.to("cpu", torch.float64 if result.is_floating_point() else None) for result in results)


def assert_same(compiled, function, tensors):
    assert_matches(with_gradients(compiled, tensors), with_gradients(function, tensors), 1e-5)


@pytest.mark.parametrize("reduction", ["sum", "logsumexp", "Kmin_argKmin"])
def test_a_whole_graph_with_its_backward_pass(engine, reduction):
    def step(x, y, b):
        return REDUCTIONS[reduction](gauss(2 * x, y) * Vj(b)[0], None, 1, engine=engine.name)

    def dense(x, y, b):
        return REDUCTIONS[reduction]((-Dense(2 * x[:, None]).sqdist(y[None])).exp() * b[None, :, :1], None, 1)

    tensors = points(engine.device)
    got, want = with_gradients(torch.compile(step, fullgraph=True), tensors), with_gradients(dense, tensors)
    assert_matches(got, want, 1e-5)


def attributes(x, y, b):
    kernel = gauss(x, y)
    assert isinstance(kernel, LazyTensor)
    assert (kernel.ndim, kernel.dim(), kernel.batchdims, kernel.dtype, kernel.is_complex) == (
        1,
        3,
        None,
        "float32",
        False,
    )
    assert Vi(x).nj is None
    return kernel.T.sum(kernel.nbatchdims) * kernel.shape[0] / kernel.nj


def with_ranges(x, y, b):
    kernel = gauss(x, y)
    whole = kernel * 2
    kernel.ranges = RANGES
    return kernel.mean(1) + whole.sum(1)


def shared(x, y, b):
    f = gauss(x, y)
    for _ in range(30):
        f = f.sin() + f.cos()
    return f @ b


def with_precision(x, y, b):
    with redux.precision("bf16"):
        rough = gauss(x, y) @ b
    return (gauss(x, y) @ b) + 100 * rough


FUNCTIONS = {
    **{name: lambda x, y, b, reduce=reduce: reduce(gauss(x, y), Vj(b), 1) for name, reduce in REDUCTIONS.items()},
    **{function.__name__: function for function in (attributes, with_ranges, shared, with_precision)},
    "products": lambda x, y, b: (x[:, 0] @ gauss(x, y)) @ b + gauss(x, y).matvec(b, dtype_acc="float64"),
    "batches": lambda x, y, b: LazyTensor(x.view(2, 15, 1, 16)).sqdist(y.view(2, 1, 25, 16)).logsumexp(dim=1),
    "functions": lambda x, y, b: torch.where(row_index() > column_index(), torch.exp(Vi(x) | Vj(y)), 0.5).sum(1),
    "tensor-first": lambda x, y, b: (
        (b[None] * (x[:, None] - Vj(y)).norm2() / LazyTensor([1.0, 2.0, 3.0])).prod(0).log()
    ),
    "features": lambda x, y, b: LazyTensor.cat((gauss(x, y), (Vi(x) * Vj(y))[2:5]), -1)[3:20, ::2, :].sum(1),
    "activations": lambda x, y, b: row_index() % 3 * gauss(x, y).clamp(min=0.1).gelu() @ b,
    "total": lambda x, y, b: torch.sum(gauss(x, y) * gauss(x, y).detach(), (0, 1)),
    "topk": lambda x, y, b: gauss(x, y).topk(3).values,
    "knn": lambda x, y, b: redux.knn(x, y, 4, "cosine"),
    "dense": lambda x, y, b: gauss(x, y).to_dense(),
    "complex": lambda x, y, b: ((Vi(x) | Vj(y)).exp1j().conj() * ComplexLazyTensor(b[None])).imag.sum(1),
    "derivative": lambda x, y, b: (-Vi(x).sqdist(Vj(y))).exp().grad(Vi(x), Vj(b)[0]).sum(1),
    "placeholders": lambda x, y, b: Vi(0, 16).sqdist(Vj(y)).sum(1)(x),
    "genred": lambda x, y, b: PRODUCT(x, y, b) + Genred("x | y", ALIASES[:2], "LogSumExp", 1)(x, y),
    "solve": lambda x, y, b: gauss(y, y).solve(b, alpha=2.0) + SOLVE(y, y, b, alpha=3.0),
    "checkpoint": lambda x, y, b: checkpoint(lambda x: gauss(x, y) @ b, x, use_reentrant=False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_surface_compiles_whole(device, name):
    assert_same(torch.compile(FUNCTIONS[name], fullgraph=True, backend="aot_eager"), FUNCTIONS[name], points(device))


def complex_operations(z, w, a):
    return [
        *(z + w, 1j - z, a * z, z / a, 2 / z, -z, z**2, z**w, a**z, 2**z, z == w, z != w, a == z, a.where(a > 0, z)),
        *(z.T, z[1], z[:5, :, :], z.concat(a), LazyTensor.cat((a, z), -1), z.sum(-1), z.mean(-1), z.prod(-1)),
        *(z.sqdist(w), z.normalize(), z.norm(-1), z.weightedsqdist(w, 2.0), z.tensorprod(w), z.matvecmult(w)),
        *(z.vecmatmult(w), z.difference_matrix(w), z.keops_kron(w, [2], [2]), z.extract(1, 1), z.rsqrt()),
        *(torch.conj(z), torch.real(z), torch.view_as_real(z), ComplexLazyTensor(0.5) * z, LazyTensor(2j) * a),
    ]


@pytest.mark.parametrize("part", range(4))
def test_every_operation_is_built_within_one_graph(part):
    """Each formula leaves the graph as a record. A method that lacks its decorator would break the graph."""
    rows = [(row.lazy, [*inspect.signature(row.lazy).parameters]) for row in [*OPERATIONS.values()][part::3]]

    def build(x, y, p, q):
        named = operands(Vi(x), Vj(y), Vi(p), Vj(q), LazyTensor.__or__)
        if part == 3:
            return complex_operations(named["u"][:2].exp1j(), named["v"][:2].imag2complex() + 1, named["a"])
        return [function(*[named[name] for name in names if name in named]) for function, names in rows]

    tensors = torch.randn(9, 19) / 5, torch.randn(7, 19) / 5, 0.5 + torch.rand(9, 4), 0.5 + torch.rand(7, 4)
    got, want = torch.compile(build, fullgraph=True, backend="eager")(*tensors), build(*tensors)
    for recorded, plain in zip(got, want, strict=True):
        assert (type(recorded), recorded.formula) == (type(plain), plain.formula)
        torch.testing.assert_close(recorded.to_dense(), plain.to_dense(), rtol=0, atol=0, equal_nan=True)


def test_complex_reductions_compile_whole():
    def step(x, y, b):
        waves = (Vi(x) | Vj(y)).exp1j()
        total = waves @ b + waves.sum(1) * waves.mean(1) * waves.ndim + waves.to_dense()[:, :1]
        return torch.view_as_real(total + (x[:, 0] @ waves).sum() + waves.rmatvec(x[:, 0]).sum())

    assert_same(torch.compile(step, fullgraph=True, backend="aot_eager"), step, points())


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "or_", "lt", "ge", "ne"])
def test_operators_keep_their_order(name):
    def both(x, y, b):
        apply = getattr(operator, name)
        return apply(gauss(x, y), b[None, :, :1]).concat(apply(b[None, :, 1:2], gauss(x, y))).sum(1)

    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager"), both, points())


def test_a_product_keeps_its_order_as_the_first_thing_compiled():
    """The kernel is square, so the other order would give no error."""
    program = """
import torch, redux
x, y, v = torch.randn(3, 9, 9)
K = redux.Vi(x) | redux.Vj(y)
got = torch.compile(lambda: (K @ v, v @ K), fullgraph=True, backend="eager")()
torch.testing.assert_close(got, (x @ y.T @ v, v @ x @ y.T))
print("right")
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "right\n"


def test_a_default_device(device):
    def step(x, y, b):
        kernel = gauss(x, y)
        kernel -= b[0, 0]
        return kernel @ b

    tensors = points(device)
    with torch.device(device):
        assert_same(torch.compile(step, backend="aot_eager"), step, tensors)


def test_a_routine_compiles_by_itself():
    assert_same(torch.compile(PRODUCT, backend="aot_eager"), PRODUCT, points())


@pytest.mark.parametrize("dynamic", [None, True])
def test_new_sizes_and_numbers_compile_nothing(device, dynamic):
    def step(x, y, b, width):
        return (gauss(x, y, width) / len(y)) @ b

    counter = CompileCounterWithBackend("aot_eager")
    compiled, counts = torch.compile(step, fullgraph=True, backend=counter, dynamic=dynamic), []
    for n in range(12):
        tensors, width = points(device, 20 + 7 * n, 51 + 3 * n), 0.5 + n
        assert_same(*(lambda *t, f=f, width=width: f(*t, width) for f in (compiled, step)), tensors)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1]


def test_the_default_precision_is_read_at_each_call():
    compiled, (x, y, b) = torch.compile(lambda x, y, b: gauss(x, y) @ b, fullgraph=True, backend="aot_eager"), points()
    with redux.precision("bf16"):
        rough = compiled(x, y, b)
        assert torch.equal(rough, gauss(x, y) @ b)
    assert torch.equal(compiled(x, y, b), gauss(x, y) @ b)
    assert not torch.equal(rough, gauss(x, y) @ b)


def test_formulas_that_were_built_before(device):
    def use(kernel, waves, b):
        return (kernel.T.t() * kernel + (waves * kernel).real) @ b / kernel.shape[1]

    def outside(use):
        def function(x, y, b):
            kernel = gauss(x, y, 1 + len(x) / 9) + row_index() / 64
            return use(kernel.sin() if len(x) == 5 else kernel, (Vi(x) | Vj(y)).exp1j(), b)

        return function

    compiled = torch.compile(use, fullgraph=True, backend="aot_eager")
    for rows in (30, 30, 40, 5):
        assert_same(outside(compiled), outside(use), points(device, rows))


def test_a_formula_outlives_its_graph():
    def broken(x, y, b):
        kernel = gauss(x, y)
        torch._dynamo.graph_break()
        return kernel.square() @ b

    x, y, b = points()
    assert_same(torch.compile(broken, backend="aot_eager"), lambda x, y, b: gauss(x, y).square() @ b, [x, y, b])
    kernel, waves = torch.compile(lambda: (gauss(x, y), gauss(x, y).exp1j()), fullgraph=True, backend="aot_eager")()
    plain = gauss(x, y)
    assert (kernel.shape, kernel.formula) == (plain.shape, plain.formula)
    for use in (lambda f: f, lambda f: Vj(b).maximum(f), torch.exp, lambda f: pickle.loads(pickle.dumps(f))):
        assert_matches(use(kernel).sum(1), use(plain).sum(1), 1e-6)
    assert torch.equal((plain * waves).sum(1), (plain * plain.exp1j()).sum(1))


def test_a_deferred_reduction_outlives_its_graph():
    x, y, _ = points()
    deferred = torch.compile(lambda: Vi(0, 16).sqdist(Vj(2 * y)).sum(1), fullgraph=True, backend="aot_eager")()
    for each in (deferred, pickle.loads(pickle.dumps(deferred))):
        assert_matches(each(x), Vi(x).sqdist(Vj(2 * y)).sum(1), 1e-6)


def test_a_record_that_is_first_used_without_gradients_keeps_them():
    x, y, b = points()
    kernel = torch.compile(lambda: gauss(x, y)[[3, 1], :], fullgraph=True, backend="aot_eager")()
    with torch.inference_mode():
        assert kernel.shape == (2, 50)
    assert_same(lambda *_: kernel @ b, lambda *_: gauss(x, y)[[3, 1], :] @ b, [x, y, b])


def test_methods_are_not_compiled_one_by_one_where_dynamo_gives_up():
    """Each would be compiled again for every new formula, up to Dynamo's limit."""

    def loop(kernel, b):
        for _ in range(12):
            torch._dynamo.graph_break()
            kernel = (kernel * b[0, 0]).maximum(b[0, 1]).sin()
        return kernel @ b

    x, y, b = points()
    torch.compile(lambda: gauss(x, y) @ b, backend="eager")()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        assert torch.equal(torch.compile(loop, backend="eager")(gauss(x, y), b), loop(gauss(x, y), b))


@pytest.mark.parametrize("name", ["deferred", "arrays", "preconditioner", "text", "setting"])
def test_what_cannot_be_traced_runs_between_graphs(name):
    deferred, array = Vi(0, 16).sqdist(Vj(1, 16)).sum(1), torch.randn(9, 2).numpy()

    def setting(x, y, b):
        def use(kernel):
            kernel.ranges = RANGES
            return kernel @ b

        return use(torch.compiler.disable(gauss)(x, y))

    function = {
        "setting": setting,
        "deferred": lambda x, y, b: deferred(2 * x, y),
        "arrays": lambda x, y, b: x * torch.as_tensor(on_arrays.Vi(array).sqdist(on_arrays.Vj(array)).sum(1)).sum(),
        "preconditioner": lambda x, y, b: gauss(y, y).solve(b, alpha=2.0, preconditioner=lambda r: r / 2),
        "text": lambda x, y, b: x * len(gauss(x, y).formula),
    }[name]
    assert_same(torch.compile(function, backend="aot_eager"), function, points())


def test_errors_keep_their_words():
    x, y, _ = points()
    with pytest.raises(Exception, match="cannot combine vectors of sizes 16 and 3"):
        torch.compile(lambda: (Vi(x) - Vj(y[:, :3])).sum(1), fullgraph=True, backend="aot_eager")()


@needs_gpu
def test_compiled_cuda_graphs():
    def step(x, y, b):
        nearest = Vi(x).sqdist(Vj(y)).min(1, engine="mma")
        return gauss(x, y) @ b + gauss(x, y, 0.5).logsumexp(1) + nearest

    compiled = torch.compile(step, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        assert_same(compiled, step, points("cuda"))


@pytest.mark.parametrize("name", ["sum", "sumsoftmaxweight", "Kmin", "with_ranges"])
def test_opcheck(engine, name):
    with mock.patch.object(dispatch, "run", wraps=dispatch.run) as run:
        FUNCTIONS[name](*points(engine.device))
    reduction, problem, options = run.call_args_list[0].args
    problem = problem._replace(tensors=[tensor.detach().requires_grad_(name != "Kmin") for tensor in problem.tensors])
    operator = operators.reduce_waiting if name in ("Kmin", "with_ranges") else operators.reduce
    arguments = operators.to_arguments(reduction, problem, options._replace(engine=engine.name))
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


class Model(torch.nn.Module):
    def forward(self, x, y, b):
        return gauss(x, y).sumsoftmaxweight(Vj(b), 1)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    rows, columns, file = torch.export.Dim("rows"), torch.export.Dim("columns"), io.BytesIO()
    shapes = {0: rows}, {0: columns}, {0: columns}
    torch.export.save(torch.export.export(Model(), tuple(points(device)), dynamic_shapes=shapes, strict=strict), file)
    assert_same(torch.export.load(file).module(), Model(), points(device, 7, 90))


def test_the_job_of_an_exported_program_still_runs():
    """Σ_j exp(x - y), as the first release writes it. This text never changes."""
    job = (
        '{"reduction":{"kind":"sum","value":[["variable",[],[0],1,1],["variable",[],[1],1,2],["sub",[0,1],[],1,3],'
        '["exp",[2],[],1,3]],"weight":[["constant",[],[1.0],1,0]],"nan_first":false,"is_logged":false},'
        '"options":{"engine":"auto","precision":"accurate","is_gradient":false},"is_half":false,"types":[],"names":[]}'
    )
    x, y = torch.randn(1, 4, 1), torch.randn(1, 6, 1)
    (got,) = torch.ops.redux.reduce([x, y], [], [1, 4, 6, 0], job)
    assert_matches(got[..., 0], (x.double() - y.mT).exp().sum(2), 1e-6)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_jit_trace_is_refused(device):
    with pytest.raises(RuntimeError, match=r"use torch\.compile"):
        torch.jit.trace(Model(), tuple(points(device)))


@pytest.mark.parametrize("name", [*REDUCTIONS, "solve", "knn", "dense", "genred"])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_meta_and_fake_tensors_give_shapes(device, kind, name):
    def described(tensors):
        results = FUNCTIONS[name](*tensors)
        results = tuple(results) if isinstance(results, tuple) else (results,)
        if results[0].requires_grad:
            results += torch.autograd.grad(results[0].sum(), tensors[1])
        return [(result.shape, result.dtype, result.device == tensors[0].device) for result in results]

    tensors, mode = points(device), FakeTensorMode()
    want = described(tensors)
    if kind == "meta":
        assert described([tensor.to("meta") for tensor in tensors]) == want
    else:
        with mode:
            assert described([*map(mode.from_tensor, tensors)]) == want


PACKAGE = Path(redux.__file__).parent


@pytest.mark.parametrize("public", [LazyTensor, ComplexLazyTensor, Genred, KernelSolve, LazyTensor._deferred])
def test_the_class_that_one_reads_is_the_class_that_runs(public):
    """Also after a compilation: each member is written in its class's body, and each method is defined there."""
    torch.compile(lambda x, y, b: gauss(x, y) @ b, fullgraph=True, backend="eager")(*points())
    for kind in [each for each in public.__mro__ if each.__module__.startswith("redux")]:
        nodes = [*ast.walk(ast.parse(inspect.getsource(kind)))]
        written = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        written |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        written |= {"_complex", "_deferred"}  # links to classes that are defined later
        for name, member in vars(kind).items():
            if inspect.isroutine(member) or not (name.startswith("__") or name in vars(kind).get("__slots__", ())):
                assert name in written, (kind, name)
            if inspect.isroutine(member) and not isinstance(member, Setting):
                assert inspect.unwrap(member).__qualname__.startswith(f"{kind.__name__}."), (kind, name)


def test_no_module_sets_attributes_by_name_on_import():
    for path in PACKAGE.rglob("*.py"):
        for statement in ast.parse(path.read_text(encoding="utf-8")).body:
            if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
                assert "setattr(" not in ast.unparse(statement), path


def private_torch_names(path):
    """Imports from PyTorch and attributes of what they bind, with a part that starts with one underscore."""
    nodes = [*ast.walk(ast.parse(path.read_text(encoding="utf-8")))]
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    chains = [ast.unparse(node).partition(".") for node in nodes if isinstance(node, ast.Attribute)]
    names = [*imported.values(), *(f"{imported.get(root, root)}.{rest}" for root, _, rest in chains)]
    return {name for name in names if re.fullmatch(r"torch(\.\w+)*\._[^\W_][\w.]*", name)}


def test_private_pytorch_names_stand_in_one_file():
    found = {path.name: private_torch_names(path) for path in PACKAGE.rglob("*.py") if private_torch_names(path)}
    assert list(found) == ["pytorch_internals.py"], found
    assert {"torch._dynamo.exc.RestartAnalysis", "torch._C._DisableFuncTorch"} <= found["pytorch_internals.py"]


def test_importing_redux_needs_no_private_name():
    """Each is used within a function that gives its reason, and neither an import nor a plain call loads Dynamo."""
    for statement in ast.parse((PACKAGE / "runtime" / "pytorch_internals.py").read_text(encoding="utf-8")).body[1:]:
        if isinstance(statement, ast.FunctionDef):
            assert ast.get_docstring(statement), statement.name
        else:
            assert not re.search(r"[. ]_[^\W_]", ast.unparse(statement))
    program = """
import sys, torch
del torch._C._dynamo.eval_frame.set_code_exec_strategy
import redux
x = torch.ones(3, 2)
print(((redux.Vi(x) | redux.Vj(x)) @ x).sum().item(), "torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "36.0 False\n"
