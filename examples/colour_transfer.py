"""Optimal transport: give one photograph the colours of another, by Sinkhorn's algorithm in the log domain.

Run `python colour_transfer.py`. It writes colour_transfer.png in the current folder.
"""

import math

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

from redux import LazyTensor, Vi, Vj

SAMPLES, EPSILON, STEPS = 1000, 0.02, 300  # a smaller epsilon gives a sharper plan, and needs more steps

device = "cuda" if torch.cuda.is_available() else "cpu"
source, target = (
    torch.tensor(load_sample_image(name)[::2, ::2], device=device) / 255 for name in ("china.jpg", "flower.jpg")
)
chosen = torch.randperm(source[..., 0].numel(), generator=torch.Generator().manual_seed(0))[:SAMPLES]
x, y = source.reshape(-1, 3)[chosen], target.reshape(-1, 3)[chosen]


def affinity(colours: torch.Tensor) -> LazyTensor:
    return -Vi(colours).sqdist(Vj(y)) / EPSILON


# The plan is exp(u_i + v_j + affinity_ij). In turn, u and v give each row and each column a mass of 1 / SAMPLES.
u, v = torch.zeros(2, SAMPLES, 1, device=device)
for _ in range(STEPS):
    u = -math.log(SAMPLES) - (affinity(x) + Vj(v)).logsumexp(dim=1)
    v = -math.log(SAMPLES) - (affinity(x) + Vi(u)).logsumexp(dim=0)

plan = (affinity(x) + Vi(u) + Vj(v)).exp()
cost = (plan * Vi(x).sqdist(Vj(y))).sum(dim=1).sum().item()
imbalance = (SAMPLES * plan.sum(dim=1) - 1).abs().max().item()
print(f"transport cost {cost:.4f}; every row of the plan has its mass to within {imbalance:.1e}")

# Any colour, sampled or not, goes to the mean of the targets under its row of the plan. A softmax needs no u.
recoloured = (affinity(source.reshape(-1, 3)) + Vj(v)).sumsoftmaxweight(Vj(y), dim=1).reshape(source.shape)

panels = {"Source": source, "Target": target, "Source in the target's colours": recoloured}
figure, axes = plt.subplots(1, 3, figsize=(9.6, 2.5), layout="constrained")
for axis, (title, image) in zip(axes, panels.items(), strict=True):
    axis.imshow(image.clamp(0, 1).cpu())
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("colour_transfer.png", bbox_inches="tight")
