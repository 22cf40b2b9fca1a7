"""From a user's call to a `Problem` and back: validation, placement, autograd and PyTorch's custom operators."""
