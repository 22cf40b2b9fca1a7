"""Kernel ridge regression: rebuild a photograph from a few of its pixels, with `LazyTensor.solve`.

Run `python kernel_ridge.py`. It writes kernel_ridge.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

from redux import LazyTensor, Vi, Vj

SAMPLES, LENGTH, RIDGE = 2000, 10.0, 0.05  # the length is in pixels

device = "cuda" if torch.cuda.is_available() else "cpu"
photo = torch.tensor(load_sample_image("flower.jpg")[40:380:2, 140:480:2], device=device) / 255
height, width, _ = photo.shape
positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)).to(device, torch.float32)
colours = photo.reshape(-1, 3)
order = torch.randperm(len(colours), generator=torch.Generator().manual_seed(0)).to(device)
known, hidden = order[:SAMPLES], order[SAMPLES:]


def kernel(x: torch.Tensor, y: torch.Tensor) -> LazyTensor:
    return (-(Vi(x) - Vj(y)).norm2() / LENGTH).exp()


# Conjugate gradients solve (K + ridge) weights = colours - mean, for red, green and blue at once.
mean = colours[known].mean(0)
weights = kernel(positions[known], positions[known]).solve(colours[known] - mean, alpha=RIDGE)
predicted = mean + kernel(positions, positions[known]) @ weights

explained = 1 - ((predicted - colours)[hidden].square().mean() / colours[hidden].var(0).mean()).item()
print(f"{SAMPLES:,} pixels explain {explained:.1%} of the variance of the other {len(hidden):,}")

given = torch.ones_like(colours).index_copy(0, known, colours[known])
panels = {f"Given: {SAMPLES / len(colours):.0%} of the pixels": given, "Predicted": predicted, "Photograph": colours}
figure, axes = plt.subplots(1, 3, figsize=(9, 3.4), layout="constrained")
for axis, (title, pixels) in zip(axes, panels.items(), strict=True):
    axis.imshow(pixels.reshape(photo.shape).clamp(0, 1).cpu())
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("kernel_ridge.png", bbox_inches="tight")
