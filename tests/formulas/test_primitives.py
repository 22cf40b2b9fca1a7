"""The table of primitives: its rows are true and complete, and a new function needs nothing else."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import redux
from redux.codegen.cpu.primitives import LONG, SHORT
from redux.codegen.cuda.headers import headers
from redux.formulas import graph, operations
from redux.formulas.accuracy.enclosures import enclosure
from redux.formulas.accuracy.intervals import Interval
from redux.formulas.primitives import PRIMITIVES
from redux.runtime.aten.evaluate import evaluate
from redux.runtime.aten.primitives import ELEMENTWISE

SPELLED = {op: row for op, row in PRIMITIVES.items() if not row.stands_for}  # no back end sees a marker


def test_every_row_is_spelled_in_every_back_end():
    assert ELEMENTWISE.keys() == SPELLED.keys()
    assert SPELLED.keys() - LONG.keys() - SHORT.keys() == {"less", "equal", "where"}  # the renderer spells those
    assert not [op for op, row in SPELLED.items() if not row.infix and f" {op}(" not in headers()["operations.cuh"]]


def test_no_two_rows_have_one_name_in_formula_text():
    names = [name for row in PRIMITIVES.values() for name in row.names.split()]
    assert len(names) == len(set(names))


ENCLOSED = {
    **{op: lambda *args, op=op: graph.apply(op, *args[: SPELLED[op].arity]) for op in SPELLED},
    **{op: lambda a, b, op=op: graph.fold(op, graph.concat(a, b)) for op in sorted(graph.FOLDS)},
    "power": lambda a, b: operations.power(a, 2) + operations.power(b, 3),
    "where": lambda a, b: operations.where(a, b, a - 1),
    "mod": lambda a, b: graph.apply("mod", a, 2.25, -1),
    "int64": lambda a, b: operations.where(a, b, graph.apply("int64", a, *[0] * 3, b, *[0] * 3, data=(0, 0))),
    "unknown-ends": lambda a, b: operations.sign(graph.apply("sqrt", a) - b) + operations.step(graph.ONE / b),
}


def value_and_ends(build):
    """Values of a formula of two arguments, and its bounds over random intervals around them."""
    a, b, *ends = nodes = [graph.variable(index, 1, graph.ROW) for index in range(6)]
    formula = build(a, b)
    bounds = enclosure(formula, {a: Interval(*ends[:2]), b: Interval(*ends[2:])})
    # Multiples of 1/2 land on every pole, kink and tie.
    draws = (torch.randint(-6, 7, (2, 3, 1, 20_000, 1)) / 2).double().sort(1).values
    tensors = [draws[0, 1], draws[1, 1], draws[0, 0], draws[0, 2], draws[1, 0], draws[1, 2]]
    return evaluate((formula, *bounds), dict(zip(nodes, tensors, strict=True)), tensors[0])


@pytest.mark.parametrize("name", ENCLOSED)
def test_intervals_enclose_every_value(name):
    value, low, high = value_and_ends(ENCLOSED[name])
    assert not ((low > value + 1e-12) | (high < value - 1e-12) | (value.isnan() & ~low.isnan())).any()
    assert low.isfinite().any()


SLACK = 1.13  # erf has this slope at 0
GROWTHS = {
    "exponential": lambda a, f, slope: (f > 0) & (slope <= SLACK * f),
    "logarithmic": lambda a, f, slope: slope * a.abs() <= SLACK,
    "unit slope": lambda a, f, slope: slope <= SLACK,
    "concave": lambda a, f, slope: (f.sign() == a.sign()) & (slope <= SLACK) & (slope * a.abs() <= SLACK * f.abs()),
    "saturating": lambda a, f, slope: (a < 0) | ((f > 0) & (slope * a <= SLACK * f.clamp(max=1))),
}


@pytest.mark.parametrize("op", [op for op, row in SPELLED.items() if row.arity == 1 and row.names])
def test_the_facts_of_a_function_are_true(op):
    row = SPELLED[op]

    def f(a):
        return ELEMENTWISE[op](a, out=None)

    a = torch.linspace(-9, 9, 1000, dtype=torch.float64)
    is_defined = ~f(a).isnan()
    assert row.edge != "none" or is_defined.all()
    assert row.is_signed or (f(a)[is_defined] >= 0).all()
    assert not row.keeps_nan or f(a * torch.nan).isnan().all()
    if row.growth:
        slope = (f(a + 1e-6) - f(a - 1e-6)).abs() / 2e-6
        assert GROWTHS[row.growth](a, f(a), slope / (1 + row.steepening * a.abs()))[is_defined].all()


# One function with no edge, one with a domain, and one of two arguments whose row leaves out all that it may.
NEW_ROWS = """
PRIMITIVES["sinh"] = _function(
    lambda g, out, a: (strong_mul(g, apply("exp", a) + apply("exp", -a)) * 0.5,), increasing, "Sinh"
)
PRIMITIVES["atanh"] = Primitive(lambda g, out, a: (strong_div(g, _one_minus_square(a)),), monotone, "Atanh")
PRIMITIVES["hypot"] = Primitive(lambda g, out, a, b: (strong_mul(g, a / out), strong_mul(g, b / out)), names="Hypot")
"""
NEW_SPELLINGS = """
ELEMENTWISE |= {"sinh": torch.sinh, "atanh": torch.atanh, "hypot": torch.hypot}
"""
NEW_CUDA_SPELLINGS = """
namespace op {
INLINE real sinh(real a) { return ::sinh(a); }
INLINE real atanh(real a) { return ::atanh(a); }
INLINE real hypot(real a, real b) { return ::hypot(a, b); }
}
"""
NEW_VECTOR_SPELLINGS = """
LONG["sinh"] = lambda a: (functions.expm1(a) - functions.expm1(-a)) / 2
LONG["atanh"] = lambda a: (functions.log1p(a) - functions.log1p(-a)) / 2
SHORT["hypot"] = lambda a, b: intrinsic("sqrt", a * a + b * b)
"""


def test_a_new_primitive_takes_only_a_row_and_a_spelling(tmp_path):
    """Adds both to a copy of the package, in which new_primitives.py and the tests of every row must then pass."""
    for package in (redux, redux.formulas, redux.codegen):
        copy = tmp_path.joinpath(*package.__name__.split("."))
        shutil.copytree(Path(package.__file__).parent, copy, dirs_exist_ok=True)
    additions = {
        "formulas/primitives.py": NEW_ROWS,
        "runtime/aten/primitives.py": NEW_SPELLINGS,
        "codegen/cpu/primitives.py": NEW_VECTOR_SPELLINGS,
        "codegen/cuda/kernels/operations.cuh": NEW_CUDA_SPELLINGS,
    }
    for file, addition in additions.items():
        with (tmp_path / "redux" / file).open("a", encoding="utf-8") as source:
            source.write(addition)
    shutil.copy(__file__, tmp_path)
    shutil.copy(Path(__file__).with_name("new_primitives.py"), tmp_path)
    chosen = "new_primitives or sinh or atanh"
    command = [sys.executable, "-m", "pytest", "-q", "-k", chosen, "new_primitives.py", "test_primitives.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
