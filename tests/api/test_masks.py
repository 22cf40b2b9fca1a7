"""Logic on masks, against PyTorch's on bool tensors."""

import pytest
import torch

from redux import Genred, LazyTensor, Vi, Vj

LOGIC = [
    lambda s, a, b: (s < 20) | (s > 45),
    lambda s, a, b: (s <= 45) & ~(s <= 20),
    lambda s, a, b: a | b,
    lambda s, a, b: (a ^ b) | ((s >= 30) & (s != 0)) | False,
    lambda s, a, b: ~a | ((s > 30) * b),
    lambda s, a, b: torch.logical_or(a, s > 45) & torch.logical_not(b),
    lambda s, a, b: torch.logical_xor(torch.logical_and(s, a), b),
    lambda s, a, b: torch.bitwise_or(a, b) ^ torch.bitwise_not(torch.bitwise_and(a, s < 30)),
    lambda s, a, b: torch.tensor(False) | (torch.tensor(True) & (s < 30)) | torch.maximum(a, b),
]


@pytest.mark.parametrize("logic", LOGIC)
def test_logic(engine, logic):
    x, y = torch.randint(-1, 3, (30, 1, 19)).float(), torch.randint(-1, 3, (1, 40, 19)).float()
    a, b = torch.rand(30, 1, 1) < 0.5, torch.rand(1, 40, 1) < 0.5
    square = (x - y).square().sum(-1, keepdim=True)
    x, y, *masks = (LazyTensor(tensor.to(engine.device)) for tensor in (x, y, a, b))
    got = (logic(x.sqdist(y), *masks) * x.sqdist(y)).sum(1, engine=engine.name)
    assert got.cpu() == pytest.approx((logic(square, a, b) * square).sum(1), rel=1e-5)


def test_a_bar_is_the_dot_product_of_anything_else():
    bits, numbers = torch.tensor([[True, True, False], [False, True, True]]), torch.tensor([[2.0], [0.0]])
    assert (Vi(bits) | Vj(bits)).to_dense().tolist() == [[2, 1], [1, 2]]
    assert (Vi(numbers) | (Vj(numbers) > 1)).to_dense().tolist() == [[2, 0], [0, 0]]
    assert (Vi(bits) | (Vj(numbers) > 1)).sum(1).tolist() == [[2, 2, 1], [1, 2, 2]]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_bitwise_or_is_never_a_dot_product(is_compiled):
    def both(bits):
        rows = bits[:, None]
        return [
            each.sum(1)
            for each in (torch.bitwise_or(rows, Vj(bits)), torch.bitwise_or(Vj(bits), rows), rows | Vj(bits))
        ]

    run = torch.compile(both, backend="aot_eager") if is_compiled else both
    found = run(torch.tensor([[True, True, False], [False, False, True]]))
    assert [each.tolist() for each in found] == [[[2, 2, 1], [1, 1, 2]]] * 2 + [[[2], [1]]]


def test_a_bar_in_formula_text():
    x = torch.tensor([[0.0], [2], [4]])
    assert Genred("(x < 1) | (x > 3)", ["x = Vi(1)"])(x).item() == 2
    assert Genred("Scalprod(x < 1, x > 3)", ["x = Vi(1)"])(x).item() == 0


@pytest.mark.parametrize(
    "misuse", [lambda x: x & (x > 0), lambda x: (x > 0) ^ 2, lambda x: ~x, lambda x: torch.bitwise_or(x, x > 0)]
)
def test_the_operators_refuse_numbers(misuse):
    with pytest.raises(TypeError, match=r"takes masks.*logical_"):
        misuse(Vi(torch.ones(2, 1)))


def test_logic_compiles():
    def count(x):
        square = Vi(x).sqdist(Vj(x))
        return (torch.logical_not(square < 1) & (square < 9) | (square == 0) ^ (square > 99)).sum(1)

    x = torch.tensor([[0.0], [2], [4]])
    assert torch.compile(count, fullgraph=True, backend="aot_eager")(x).tolist() == [[2], [3], [2]]
