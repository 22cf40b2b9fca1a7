"""Formulas as graphs, their derivatives, and their analysis into a `Plan`. Internal; knows no PyTorch and no CUDA."""
