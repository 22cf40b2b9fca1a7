"""The parts of `LazyTensor`.

Its base classes, each derived from the one before: `symbolic` (data and attributes), `elementwise`, `features`,
`reductions`, `matrices` and `pairs`. `axes` reduces over several axes at once. `overrides` serves PyTorch's functions,
and `signatures` type checkers. `recording`, `steps` and `replay` serve `torch.compile`.
"""
