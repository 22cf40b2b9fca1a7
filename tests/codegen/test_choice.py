"""Which engines take a reduction on each kind of GPU. No GPU is needed to ask."""

import pytest
import torch

from redux import LazyTensor
from redux.codegen.cuda.hardware import GPUS
from redux.formulas.reductions import Reduction, summation
from redux.ops.request import ranked_problem
from redux.runtime.cuda import choice

from ..support.table import FORMULAS


def chosen(sm, name, features, kind, dtype=torch.float32, engine="auto", precision="accurate"):
    x, y = (LazyTensor(torch.ones(2, features, dtype=dtype), axis) for axis in (0, 1))
    bound = FORMULAS[name].build(x, y)._expression
    reduction = summation(bound.formula) if kind == "sum" else Reduction(kind, bound.formula)
    spec, options = ranked_problem(bound, 1).spec, choice.Options(engine, precision)
    found = choice.passes(reduction, spec.dtype.itemsize, GPUS[sm], options, spec.halves, spec.types)
    return ", ".join(
        f"{step.engine} {step.plan.precision.planes} {step.plan.precision.format}"
        if step.plan.products
        else step.engine
        for step in found
    )


@pytest.mark.parametrize(
    ("arguments", "want"),
    [
        ((90, "laplace", 3, "sum"), "direct"),
        ((90, "laplace", 3, "sum", torch.float32, "auto", "fast"), "wgmma 1 f16"),
        ((90, "laplace", 16, "sum"), "wgmma 2 f16"),
        ((80, "poincare", 64, "sum"), "mma 2 f16"),
        ((90, "manhattan", 3, "sum"), "direct"),
        *(((90, name, 64, "sum"), "fma") for name in ("manhattan", "chebyshev", "max-plus", "product-and-fold")),
        ((70, "laplace", 64, "sum"), "wmma 2 f16"),
        ((70, "laplace", 64, "sum", torch.float64), "fma"),
        ((89, "laplace", 64, "exp_sum", torch.float64), "fma"),
        ((90, "laplace", 64, "smallest"), "wgmma 1 f16, wgmma 2 f16, fma"),
        ((89, "laplace", 64, "smallest", torch.float64), "mma 1 f16, mma 2 f16, fma"),
        ((90, "sqdist", 64, "smallest", torch.float32, "mma", "bf16"), "mma 1 bf16, mma 2 f16, fma"),
        ((90, "sqdist", 16, "smallest"), "wgmma 2 f16, fma"),
        ((90, "sqdist", 3, "smallest"), "fma"),
        ((70, "sqdist", 64, "smallest"), "wmma 1 f16, wmma 2 f16, fma"),
        ((90, "rows-only", 64, "smallest"), "direct"),
        ((90, "sqdist", 784, "smallest", torch.uint8), "wgmma 1 u8, fma"),
        ((80, "dot", 64, "smallest", torch.int8), "mma 1 s8, fma"),
        ((90, "manhattan", 64, "smallest", torch.bool), "wgmma 1 u8, fma"),
        ((90, "manhattan", 64, "smallest", torch.uint8), "bytes 1 codes, fma"),
        ((70, "manhattan", 64, "smallest"), "bytes 1 codes, fma"),
        ((120, "manhattan", 64, "smallest"), "fma"),
        ((90, "manhattan", 64, "smallest", torch.float32, "fma"), "fma"),
        ((103, "sqdist", 64, "smallest", torch.uint8), "mma 1 f16, mma 2 f16, fma"),
        ((75, "sqdist", 64, "smallest", torch.uint8), "mma 1 f16, mma 2 f16, fma"),
        ((90, "cosine", 64, "smallest", torch.uint8), "wgmma 1 u8, fma"),
        ((90, "normalized", 64, "smallest", torch.uint8), "wgmma 1 f16, wgmma 2 f16, fma"),
    ],
)
def test_the_choice(arguments, want):
    assert chosen(*arguments) == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((90, "rows-only", 64, "sum", torch.float32, "fma"), "sum, min or max over the features"),
        ((90, "sqdist", 64, "smallest", torch.float32, "fma", "fast"), "engine='fma' takes none"),
        ((90, "manhattan", 64, "smallest", torch.float32, "mma"), "separates into a matrix product"),
        ((80, "sqdist", 64, "smallest", torch.float32, "wgmma"), "needs a Hopper GPU"),
        ((70, "sqdist", 64, "smallest", torch.float32, "mma"), "needs sm_75 or later.*use engine='wmma'"),
        ((70, "sqdist", 64, "sum", torch.float32, "wmma", "tf32"), "need sm_80 or later"),
    ],
)
def test_what_cannot_run_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        chosen(*arguments)
