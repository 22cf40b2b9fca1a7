"""The back end for any device: the `torch` engine, which reduces tiles of pairs with PyTorch's own operations."""
