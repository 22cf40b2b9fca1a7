"""Generated formulas, shapes, batches, dtypes, data and reductions, against dense float64 (generated.py)."""

import math
import random
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings
from hypothesis import strategies as st

from redux.scale import stream

from ..conftest import Engine
from ..support import generated
from ..support.contract import worst_row
from ..support.dense import GRADIENT_TOLERANCE, TOLERANCE

CASES_IN_A_SHARD = 50
MOST_DOUBT = 0.02  # a case whose reference moves by more than this share checks too little, and does not count


def reference(case, tensors, kept_pairs, columns, probe, share, draw=0):
    """The result, each gradient, and the largest magnitude on the way. A selection is taken at the given columns."""
    floor = torch.finfo(torch.float64 if case.dtype == torch.float64 else torch.float32).tiny
    step = generated.Disturbance(share, floor, probe.device, draw)
    exact = {name: tensor.detach().double().requires_grad_(tensor.requires_grad) for name, tensor in tensors.items()}
    values, weight, counts = generated.densely(case, exact, kept_pairs, step)
    best = None
    if columns is not None:
        result = values.gather(-2, columns.clamp(min=0)).masked_fill(columns < 0, 0)
        sign = -1 if case.reduction == "max" else 1
        ranked = (sign * values.detach()).masked_fill(~counts, math.inf)
        ranked = torch.nn.functional.pad(ranked, (0, 0, 0, columns.shape[-2]), value=math.inf)
        best = sign * ranked.sort(-2).values[..., : columns.shape[-2], :]
    elif case.reduction in ("sum", "mean"):
        result = step(values * counts).sum(-2) / (counts.sum(-2) if case.reduction == "mean" else 1)
    else:  # the backward pass computes the scores anew, so their errors do not cancel against the shift's
        scores = values.masked_fill(~counts, -math.inf)
        shift = scores.detach().amax(-2, keepdim=True)
        terms = step((scores - shift).exp())
        first, second = (step(step(terms * factor).sum(-2)) for factor in (weight, 1))
        result = shift[..., 0, :] + first.log() if case.reduction == "logsumexp" else first / second
        assume(shift.abs().max() < 1000)
    gradients = torch.autograd.grad(result, [exact[name] for name in case.differentiated], probe.double())
    return [result.detach(), *gradients], best, step.largest


def check(case, engine, **options):
    tensors = generated.tensors_of(case, engine.device)
    ranges, kept_pairs = None, torch.ones(case.rows, case.columns, dtype=torch.bool)
    if case.is_sparse:
        ranges, kept_pairs = generated.pattern_of(case)
    result, columns = generated.lazily(case, tensors, engine=engine.name, ranges=ranges, **options)
    assert result.dtype == case.dtype
    probe = torch.randn(result.shape).to(result)
    got = [result.detach(), *torch.autograd.grad(result, [tensors[name] for name in case.differentiated], probe)]

    share = TOLERANCE[torch.float64 if case.dtype == torch.float64 else torch.float32] / 10
    (want, best, largest), *disturbed = (
        reference(case, tensors, kept_pairs.to(engine.device), columns, probe, each) for each in (0, share, -share)
    )
    limits = torch.finfo(case.dtype)
    assume(largest < 1e18 and max(tensor.abs().max() for tensor in want) < limits.max / 2)
    names, pairs = ["the result", *case.differentiated], [*zip(got, want, *(d[0] for d in disturbed), strict=True)]
    if columns is not None:
        is_missing = columns < 0
        assert torch.equal(is_missing, best.isinf())
        assert torch.equal(got[0][is_missing].double(), best[is_missing])
        assert ((columns.sort(-2).values.diff(dim=-2) > 0) | (columns.sort(-2).values[..., 1:, :] < 0)).all()
        got[0].masked_fill_(is_missing, 0)
        names.append("the best values")
        pairs.append([t.masked_fill(is_missing, 0) for t in (want[0], best, *(d[1] for d in disturbed))])

    def worst_moved(number, exact, smallest, draw):
        """As the dense formula's worst row would be, with each of its steps off by a rounding."""
        moved = reference(case, tensors, kept_pairs.to(engine.device), columns, probe, rounding, draw)[0][number]
        return worst_row(moved, exact, smallest=smallest)

    verdicts, draws = [], range(1, 9)
    rounding = 2.0 ** (-53 if case.dtype == torch.float64 else -24) * 2
    for number, (name, (found, exact, *moved)) in enumerate(zip(names, pairs, strict=True)):
        assert found.shape == exact.shape
        tolerance = (GRADIENT_TOLERANCE if name in case.differentiated else TOLERANCE)[case.dtype]
        tolerance = 10 * share if name == "the best values" else tolerance
        doubt = max((each - exact).norm() for each in moved) * 4 + limits.tiny * exact.numel() ** 0.5
        error, size = (found.double() - exact).norm(), exact.norm()
        assert error <= tolerance * size + doubt, (
            f"{name}: an error of {error:.2e} in {size:.2e}, with {doubt:.2e} in doubt"
        )
        if found.dim() and name != "the best values":
            smallest = max(1e-30 * largest, 16 * limits.tiny)
            off = worst_row(found, exact, smallest=smallest)
            assert off <= 2 * tolerance or off <= 10 * max(map(partial(worst_moved, number, exact, smallest), draws)), (
                f"{name}: a row is off by {off:.2e}"
            )
        verdicts.append(doubt <= MOST_DOUBT * size)
    assume(verdicts[0])


def for_generated_cases(engine, name, test):
    """On a GPU each smaller case would be compiled, so a failure is not shrunk there."""
    is_cpu = engine.device == "cpu"

    @seed(name)
    @settings(
        max_examples=CASES_IN_A_SHARD,
        phases=[Phase.generate, Phase.shrink][: 1 + is_cpu],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(generated.cases(engine.name, 200_000 if is_cpu else 4_000_000))
    def run(case):
        test(case, engine)

    run()


def test_generated_reductions(engine, shard):
    for_generated_cases(engine, f"{engine} {shard}", check)


def test_generated_reductions_in_chunks(shard):
    def in_chunks(case, engine):
        chance = random.Random(case.seed)

        def sizes(_, problem, *__):
            rows, columns = (chance.randint(n // 4 + 1, n) for n in (problem.rows, problem.columns))
            return problem.spec._replace(batches=chance.randint(1, 3), rows=rows, columns=columns)

        with mock.patch.object(stream, "chunk_sizes", sizes):
            check(case._replace(is_sparse=False), engine, memory=1e9)

    for_generated_cases(Engine("torch", "cpu"), f"chunks {shard}", in_chunks)


ROLLED = "rolled", "q"
CUBIC, WEIGHTED = ("cube", ("/", generated.DIFFERENCE, "s")), ("square", ("/", generated.DIFFERENCE, "scales"))


@pytest.mark.parametrize(
    ("formula", "reduction", "weight"),
    [
        (generated.mean(("*", generated.X, ROLLED)), "sumsoftmaxweight", ROLLED),
        (("*", generated.mean(CUBIC), generated.mean(("*", WEIGHTED, ROLLED))), "sum", None),
    ],
    ids=["softmax", "two-products"],
)
def test_concatenations_within_padding(engine, formula, reduction, weight):
    """Their clamped indices are what older assemblers miscompile (codegen/cuda/printer.py)."""
    shape = 314, 64, 130, ((), (), ())
    case = generated.Case(
        formula, reduction, weight, 1, False, torch.float32, *shape, "plain", 1, False, False, ("q",), 0
    )
    settings(deadline=None, database=None)(given(st.just(case))(lambda case: check(case, engine)))()
