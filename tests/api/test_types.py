"""What a type checker tells a user: the types of results, and mistakes in names."""

import re
import subprocess
import sys
from pathlib import Path
from typing import get_args

import pytest
import torch

from redux import Vi, Vj, metrics
from redux.formulas.analysis.precisions import PRECISIONS
from redux.lazy.reductions import ReductionName
from redux.ops import options
from redux.ops.solve.solver import Settings

PRELUDE = """
import numpy as np
import torch
import redux
import redux.numpy as on_arrays
from redux import ComplexLazyTensor, Genred, KernelSolve, LazyTensor, Vi, Vj

t, a = torch.ones(5, 3), np.ones((5, 3))
x, y, z = Vi(t), LazyTensor(t[None]), ComplexLazyTensor(t, 0)
K = (-x.sqdist(y) / 2).exp()
N = on_arrays.Vi(a) | on_arrays.Vj(a)
"""
LAZY, COMPLEX, TENSOR, ARRAY = "LazyTensor[Tensor]", "ComplexLazyTensor[Tensor]", "Tensor", "ndarray"
TYPES = {
    **dict.fromkeys(["x - y", "2 * x", "t[0] / x", "x**2", "x < y", "x | y", "x[0]", "K.T", "K.where(K > 0, 0)"], LAZY),
    **dict.fromkeys(["x.sum(-1)", "x.max()", "x.mean(dim=-1)", "LazyTensor.cat((x, y), -1)", "z.abs()"], LAZY),
    **dict.fromkeys(["z * x", "x * z", "1j - z", "z.conj().sum(-1)"], COMPLEX),
    **dict.fromkeys(["K.sum(1)", "K.argmin(dim=0, nan='omit')", "K.logsumexp(1)", "K.argKmin(3, 1)"], TENSOR),
    **dict.fromkeys(["K @ t", "K.solve(t, alpha=0.1)", "K.min_argmin(1)[1]", "z.sum(1)", "K.to_dense()"], TENSOR),
    **dict.fromkeys(["redux.knn(t, t, 2, 'cosine').indices", "Genred('x', ['x = Vi(3)'])(t)"], TENSOR),
    **dict.fromkeys(["N.sum(1)", "N @ a", "K.matvec(a)", "on_arrays.knn(a, a, 2).distances"], ARRAY),
    **dict.fromkeys(["redux.knn(t, t, 2).edge_index", "redux.radius(t, t, [1.0], box=3).offsets"], TENSOR),
    **dict.fromkeys(["on_arrays.knn(a, a, 2).edge_index", "on_arrays.radius(a, a, 1, mask=N > 0).edge_index"], ARRAY),
    "on_arrays.generic_sum('x', 'a = Vi(3)', 'x = Vi(3)')(a)": ARRAY,
    "N - 1": "LazyTensor",
    "K.shape": "tuple[int, ...]",
    "z.ni": "int | None",
    "K.sum(2)": "Any",  # the features, or j after a batch axis
    "1j * x": "Any",
}
MISTAKES = {
    "K.argkmin(3, 1)": 'has no attribute "argkmin"',
    "(x - y).sqr()": 'has no attribute "sqr"',
    "z.conjugate()": 'has no attribute "conjugate"',
    "K.sum(1, engin='torch')": "engin",
    "K.sum(1, engine='trch')": "No overload variant",
    "K.argKmin(3, 1, precison='fast')": 'Unexpected keyword argument "precison"',
    "K.argKmin(3, 1, precision='quick')": 'Argument "precision"',
    "K.min_argmin(1, nan='skip')": 'Argument "nan"',
    "K.matvec(t, backend='gpu')": 'Argument "backend"',
    "K.solve(t, maxiter=5)": 'Unexpected keyword argument "maxiter"',
    "K.solve(t, preconditioner='cholesky')": 'Argument "preconditioner"',
    "K.explain('summ')": "Argument 1",
    "K.backend = 'gpu'": "Incompatible types in assignment",
    "redux.knn(t, t, 2, 'euclidian')": "Argument 4",
    "redux.precision('quick')": "Argument 1",
    "Genred('x', [], engine='trch')": 'Argument "engine"',
    "KernelSolve('x', [], 'x')(t, alpah=1)": 'Unexpected keyword argument "alpah"',
    "x - 'y'": 'argument type "str"',
}


@pytest.fixture(scope="module")
def said(tmp_path_factory):
    """What mypy says of each line of one program."""
    pytest.importorskip("mypy")
    lines = [*PRELUDE.splitlines(), *(f"reveal_type({each})" for each in TYPES), *MISTAKES]
    program = tmp_path_factory.mktemp("types") / "program.py"
    program.write_text("\n".join(lines), encoding="utf-8")
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--cache-dir",
        program.parent / "cache",
        program,
    ]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    assert "checked 1 source file" in output, output
    messages = dict.fromkeys(lines, "")
    for number, message in re.findall(r"program\.py:(\d+): (.*)", output):
        messages[lines[int(number) - 1]] += message
    return messages


def test_the_types_of_results(said):
    assert not [said[line] for line in PRELUDE.splitlines() if said[line]]
    for expression, expected in TYPES.items():
        short = re.sub(r"(?<=ndarray)\[.*\]|(\w+\.)+(?=\w)", "", said[f"reveal_type({expression})"])
        assert short == f'note: Revealed type is "{expected}"', expression


def test_mistakes_are_caught(said):
    for line, words in MISTAKES.items():
        assert said[line].startswith("error"), line
        assert words in said[line], line


def test_the_literals_are_the_values_that_run():
    kernel = Vi(torch.ones(3, 2)) | Vj(torch.ones(3, 2))
    with pytest.raises(ValueError, match="unknown engine") as engines:
        kernel.sum(1, engine="")
    with pytest.raises(ValueError, match="unknown reduction") as reductions:
        kernel.explain("")
    for error, literal in ((engines, options.EngineName), (reductions, ReductionName)):
        assert set(re.findall(r"'(\w+)'", str(error.value))) == set(get_args(literal))
    assert set(get_args(options.PrecisionName)) == set(PRECISIONS)
    assert set(metrics.NAMES) == {*metrics.METRICS, "minkowski"}
    assert set(Settings._fields) <= options.SolveKeywords.__optional_keys__
