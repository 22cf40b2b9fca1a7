"""From a `Plan` and a GPU's description to CUDA source and launch geometry. Internal; knows no PyTorch and no CuPy."""
