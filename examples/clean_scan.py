"""Clean a 3-D scan of a million points: drop the strays by their neighbours, and smooth the rest with a kernel.

Run `python clean_scan.py`. It writes clean_scan.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

import redux
from redux import Vi, Vj

device = "cuda" if torch.cuda.is_available() else "cpu"
POINTS = 1_000_000
SPACING = POINTS**-0.5  # between neighbours on the unit square
DEPTH, NOISE, STRAYS = 30 * SPACING, 2 * SPACING, 0.05
NEIGHBOURS, REACH, WIDTH = 8, 6 * SPACING, torch.tensor([1.5, 1.5, 6], device=device) * SPACING

# The object is a relief whose height is a photograph's brightness. The scanner adds noise, and some points go astray.
relief = DEPTH * torch.tensor(load_sample_image("flower.jpg")[:420, 110:530]).float().mean(2) / 255
random = torch.Generator().manual_seed(0)
places = torch.rand(POINTS, 2, generator=random)
truth = relief[tuple((places * len(relief)).long().T)]
spread = torch.where(torch.rand(POINTS, generator=random) < STRAYS, 50 * NOISE, NOISE)
scan = torch.column_stack([places, truth + spread * torch.randn(POINTS, generator=random)]).to(device)

# Both reductions are written over all pairs. redux proves that nearly none of them matters, and skips those.
distances, _ = redux.knn(scan, scan, NEIGHBOURS, exclude_self=True)
is_kept = distances[:, -1] < REACH
kept = scan[is_kept]
scores = -(((Vi(kept) - Vj(kept)) / WIDTH) ** 2).sum(-1) / 2
smoothed = scores.sumsoftmaxweight(Vj(kept[:, 2:]), dim=1)[:, 0]

stages = {
    "Scan": (scan, scan[:, 2], truth),
    "Without strays": (kept, kept[:, 2], truth[is_kept.cpu()]),
    "Smoothed": (kept, smoothed, truth[is_kept.cpu()]),
}
errors = {name: (found.cpu() - true).square().mean().sqrt().item() / DEPTH for name, (_, found, true) in stages.items()}
print(f"{POINTS:,} points: the heights' error fell from {errors['Scan']:.1%} to {errors['Smoothed']:.1%} of the depth")

# Each pixel shows one of the dozen or so points that fall into it.
side = round((POINTS / 12) ** 0.5)
figure, axes = plt.subplots(1, 3, figsize=(9.6, 3.5), layout="constrained")
for axis, (name, (points, heights, _)) in zip(axes, stages.items(), strict=True):
    pixels = (points[:, :2].cpu() * side).long().clamp(max=side - 1)
    image = torch.zeros(side, side).index_put_(tuple(pixels.T), heights.cpu())
    axis.imshow(image, cmap="pink", vmin=0, vmax=DEPTH, interpolation="nearest")
    axis.set(title=f"{name}: error {errors[name]:.1%}", xticks=[], yticks=[])
figure.savefig("clean_scan.png")
