"""The limits of each GPU, against a small model of how its tensor cores round. It needs no GPU."""

import pytest
import torch

from redux import Vi, Vj
from redux.codegen.cuda.hardware import GPUS
from redux.formulas.accuracy.screening import screen
from redux.formulas.analysis.plan import analyse, hoisted
from redux.formulas.analysis.precisions import PRECISIONS
from redux.formulas.graph import PAIR, supplied
from redux.formulas.reductions import summation
from redux.ops.request import problem_of
from redux.runtime.aten.evaluate import evaluate, hoist
from redux.runtime.cuda.kernels import geometry_of

from ..support.clouds import CLOUDS
from ..support.contract import worst_row

# The products that an accumulator adds at once, and the bits that it keeps below the last of the largest.
ACCUMULATORS = {70: (4, 0), 75: (4, 1), 80: (8, 1), 89: (8, 1), 90: (16, 2), 100: (16, 2)}
UNIT = 2.0**-24


def binade(values):
    return torch.ldexp((values != 0).double(), torch.frexp(values).exponent - 1)


def cut(values, quantum):
    return torch.where(quantum > 0, (values / quantum).trunc() * quantum, values)


def accumulated(total, a, b, sm):
    """total + Σ a b over one step, for fp16 values."""
    block, extra = ACCUMULATORS[sm]
    for u, v in zip(a.split(block, -1), b.split(block, -1), strict=True):
        largest = torch.maximum((binade(u) * binade(v)).amax(-1), binade(total))
        quantum = largest * 2.0 ** (-23 - extra)
        total = cut(total, quantum) + cut(u * v, quantum[..., None]).sum(-1)
        total = cut(total, binade(total) * 2.0**-23)
    return total


def tensor_dot(left, right, sm, group):
    """The product as kernels/products.cuh computes it: split operands, small products first, and groups of steps."""

    def planes(side):
        scale = binade(side.double().abs().amax(-1, keepdim=True)) * 2.0**-14
        high = (side / scale).half().double()
        return high.split(16, -1), (side / scale - high).half().double().split(16, -1), scale[..., 0]

    (high, low, scale), (other_high, other_low, other_scale) = planes(left), planes(right)
    sums, group = torch.zeros(()), group or len(high)
    for first in range(0, len(high), group):
        steps, total = range(first, min(first + group, len(high))), torch.zeros((), dtype=torch.float64)
        for a, b in [*(sides for k in steps for sides in ((low[k], other_high[k]), (high[k], other_low[k])))]:
            total = accumulated(total, a, b, sm)
        for k in steps:
            total = accumulated(total, high[k], other_high[k], sm)
        sums = sums + total.float()
    return sums * (scale * other_scale).float()


@pytest.mark.parametrize("sm", ACCUMULATORS)
def test_the_table_of_gpus_has_each_accumulators_loss(sm):
    x = torch.randn(500, 64)
    y = x + torch.randn(500, 64) / 20
    loss = (1 - tensor_dot(x, y, sm, 4) / (x.double() * y).sum(1)).mean() / UNIT / 4
    assert 0.85 * GPUS[sm].truncation < loss <= GPUS[sm].truncation


KERNELS = {
    "gauss": lambda s: (-s).exp(),
    "matern": lambda s: (1 + 4 * s.sqrt() + 16 / 3 * s) * (-4 * s.sqrt()).exp(),
    "inverse-power": lambda s: (1 + s / 2) ** -3,
}


@pytest.mark.parametrize("sm", ACCUMULATORS)
@pytest.mark.parametrize("features", [16, 64, 200])
@pytest.mark.parametrize("name", KERNELS)
def test_each_term_that_passes_the_screen_keeps_the_contract(sm, features, name):
    """Clusters of these spreads, under these bandwidths, lie on either side of the limits."""
    shares = []
    for cloud, sharpness in [
        ("clusters-1.5", 3),
        ("clusters-3", 1),
        ("clusters-3", 2),
        ("clusters-5", 0.5),
        ("noise", 20),
    ]:
        x, y = CLOUDS[cloud](200, features).split([60, 140])
        bound = KERNELS[name](Vi(x).sqdist(Vj(y)) * (sharpness / 2 / features))._expression
        plan, tensors = analyse(summation(bound.formula), PRECISIONS["accurate"]), problem_of(bound).tensors
        tiling, (product,) = geometry_of({70: "wmma", 90: "wgmma"}.get(sm, "mma"), plan, 4, GPUS[sm]), plan.products
        (((limit,),), conditions, _) = screen(plan, tiling.accuracy)
        sides = product.left, product.right, product.row, product.column, limit
        left, right, row, column, least = (value[0] for value in map(hoist(sides, tensors).get, sides))
        square = tensor_dot(left[:, None], right[None], sm, tiling.shape.group) + row + column.T
        known = hoist(hoisted(plan.estimates), tensors) | {supplied("product", 0, PAIR): square[..., None]}
        terms, passes = evaluate(plan.estimates[:1], known, tensors[0])[0], square > least
        exact = KERNELS[name]((x[:, None].double() - y).square().sum(-1, True) * (sharpness / 2 / features))
        assert not conditions
        assert worst_row(terms[passes], exact[passes]) <= 2e-5
        shares.append(passes.float().mean())
    assert 0.3 < sum(shares) / len(shares) < 0.99
