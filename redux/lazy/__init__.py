"""The parts of `LazyTensor`: its operations, which only build formulas, and its support for `torch.compile`."""
