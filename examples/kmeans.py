"""k-means: paint a photograph with 12 colours. Both steps of Lloyd's algorithm are reductions.

Run `python kmeans.py`. It writes kmeans.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

from redux import Vi, Vj, column_index

COLOURS, STEPS = 12, 25

device = "cuda" if torch.cuda.is_available() else "cpu"
photo = torch.tensor(load_sample_image("china.jpg"), device=device).float()
pixels = photo.reshape(-1, 3)
start = pixels[torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0))[:COLOURS]]

centres = start
errors = []
for _ in range(STEPS):
    # Over j: the nearest centre of each pixel.
    squares, nearest = Vi(pixels).sqdist(Vj(centres)).min_argmin(dim=1)
    errors.append(squares.mean().sqrt().item())
    # Over i: the mean of each centre's pixels. A centre that has none stays where it is.
    belongs = Vi(nearest) == column_index(COLOURS)
    counts = belongs.sum(dim=0)
    centres = torch.where(counts > 0, (belongs.T @ pixels) / counts, centres)

print(f"{len(pixels):,} pixels in {COLOURS} colours: the RMS error fell from {errors[0]:.1f} to {errors[-1]:.1f}")

painted = centres[nearest].reshape(photo.shape)
by_brightness = centres.sum(1).argsort()
panels = {"Photograph": photo, f"In {COLOURS} colours": painted, "Means": centres[by_brightness, None]}
figure, axes = plt.subplots(1, 3, figsize=(9, 3.1), width_ratios=[9, 9, 1], layout="constrained")
for axis, (title, image) in zip(axes, panels.items(), strict=True):
    axis.imshow(image.round().byte().cpu())
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("kmeans.png", bbox_inches="tight")
