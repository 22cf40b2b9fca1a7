"""The accuracy contract of docs/accuracy.md, as assertions."""

import torch

from .dense import Dense

ROW_TOLERANCE = {torch.float64: 2e-12, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 1.6e-2}
ROW_GRADIENT_TOLERANCE = {**ROW_TOLERANCE, torch.float32: 2e-4}
_SMALLEST = {torch.float64: 1e-290, torch.float16: 1e-3}  # of a row that is judged, and else 1e-30
_DRAWS = 8


def worst_row(got, exact, sizes=None, smallest=1e-30):
    """The largest relative error of a row, which is the last axis. It is inf if a row should be finite and is not."""
    assert got.shape == exact.shape
    sizes = row_sizes(exact) if sizes is None else sizes
    errors = row_sizes(got.detach().to(exact) - exact).div(sizes).nan_to_num(torch.inf, torch.inf)
    judged = errors[(sizes > smallest) & (sizes < torch.finfo(got.dtype).max / 4)]
    return judged.max().item() if judged.numel() else 0.0


def row_sizes(tensor):
    largest = tensor.detach().abs().amax(-1, keepdim=True).clamp(min=1e-300)
    return (tensor.detach() / largest).norm(dim=-1) * largest[..., 0]


def assert_holds(got, reference, tensors, gradients=0, names=None, gain=1):
    """No row of `got` is further from float64 than the tolerance, or than ten times the dense formula's worst row.

    `reference(*tensors)` gives a tuple like `got`, of which the last `gradients` are such, in the tensors' dtype.
    A row below 1e-30 is not judged, since its terms underflow; nor one below `gain` times that, which amplifies them.
    """
    exact = _in(torch.float64, reference, tensors)
    for number, (found, wanted) in enumerate(zip(got, exact, strict=True)):
        tolerance = (ROW_GRADIENT_TOLERANCE if number >= len(got) - gradients else ROW_TOLERANCE)[found.dtype]
        smallest = _SMALLEST.get(found.dtype, 1e-30) * gain
        ours, theirs = worst_row(found, wanted, smallest=smallest), 0.0
        for dense, near in _dense_draws(reference, tensors) if ours > tolerance else ():
            share = 2.0**-29 if found.dtype == torch.float64 else 1  # float64 errs by so much of what float32 does
            rounded = dense[number] if found.dtype == torch.float64 else dense[number].to(found.dtype)
            theirs = max(theirs, share * worst_row(rounded, near[number], row_sizes(wanted), smallest))
            if ours <= 10 * theirs:
                break
        name = names[number] if names else f"result {number}"
        assert ours <= max(tolerance, 10 * theirs), f"{name}: a row is off by {ours:.1e}, and dense by {theirs:.1e}"


def _dense_draws(reference, tensors):
    """The formula in float32 and in float64. One row that has cancelled sets the dense formula's worst error, and any
    one rounding of it may be lucky. So further draws move the data by a last bit or two."""
    generator = torch.Generator().manual_seed(0)
    for draw in range(_DRAWS):
        shares = (torch.randint(-2, 3, t.shape, generator=generator).to(t.device) * 2.0**-23 for t in tensors)
        moved = [
            (t.detach().double() * (1 + share * bool(draw))).float() for t, share in zip(tensors, shares, strict=True)
        ]
        yield _in(torch.float32, reference, moved), _in(torch.float64, reference, moved)


def _in(dtype, reference, tensors):
    with Dense.computing_in(dtype):
        return [result.detach() for result in reference(*(t.detach().to(dtype).requires_grad_() for t in tensors))]
