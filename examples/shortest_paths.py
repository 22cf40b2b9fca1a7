"""Shortest paths by min-plus products: turn one handwritten digit into another, in small steps through the data.

Run `python shortest_paths.py`. It writes shortest_paths.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

from redux import Vi, Vj

STARTS, GOALS = [0, 1, 2, 3], [6, 7, 8, 9]  # the first ten images are the digits 0 to 9

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
images = images.float() / 16

# Any two images are joined by an edge. Its cost is their distance to the fourth power, so short steps pay.
edges = Vi(images).sqdist(Vj(images)) ** 2

# Bellman-Ford: costs[i, g] is the least cost from image i to goal g, and each product allows one more step.
costs = torch.full((len(images), len(GOALS)), torch.inf, device=device)
costs[GOALS, range(len(GOALS))] = 0
next_image = torch.full(costs.shape, -1, device=device)
while True:
    relaxed, through = (edges + Vj(costs)).min_argmin(dim=1)
    is_better = relaxed < costs
    if not is_better.any():
        break
    costs, next_image = relaxed.where(is_better, costs), through.where(is_better, next_image)

paths = [[start] for start in STARTS]
for g, path in enumerate(paths):
    while path[-1] != GOALS[g]:
        path.append(int(next_image[path[-1], g]))
    ends = labels[[path[0], path[-1]]].tolist()
    direct = edges[path[0], path[-1]].to_dense().item()
    print(f"{ends[0]} to {ends[1]}: {len(path) - 1} steps cost {costs[path[0], g]:.0f}, and one leap {direct:.0f}")

figure, axes = plt.subplots(len(paths), max(map(len, paths)), figsize=(9, 4.4), layout="constrained")
figure.suptitle("The cheapest path between two digits, with each image's label")
for row, path in zip(axes, paths, strict=True):
    for axis, index in zip(row, path, strict=False):
        axis.imshow(images[index].reshape(8, 8).cpu(), cmap="Greys")
        axis.set(title=int(labels[index]), xticks=[], yticks=[])
    for axis in row[len(path) :]:
        axis.remove()
figure.savefig("shortest_paths.png")
