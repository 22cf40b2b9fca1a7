"""Nearest neighbours under four metrics: classify handwritten digits by a vote, with `redux.knn`.

Run `python nearest_neighbours.py`. It writes nearest_neighbours.png in the current folder.
"""

from typing import Final

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

import redux

NEIGHBOURS = 7
METRICS: Final = ("euclidean", "manhattan", "chebyshev", "cosine")  # a function of two LazyTensors is a metric too

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
images = images.float()

# Each image is classified by all the others.
distances, neighbours, guesses, accuracies = {}, {}, {}, {}
for metric in METRICS:
    distances[metric], neighbours[metric] = redux.knn(images, images, NEIGHBOURS, metric, exclude_self=True)
    guesses[metric] = torch.nn.functional.one_hot(labels)[neighbours[metric]].sum(1).argmax(1)
    accuracies[metric] = (guesses[metric] == labels).float().mean().item()
    print(f"{metric:>9}: {accuracies[metric]:.1%} of {len(images):,} digits are classified correctly")

# The picture shows the query on which the metrics differ most in their number of right neighbours.
right = torch.stack([(labels[found] == labels[:, None]).sum(1) for found in neighbours.values()])
query = int(right.float().var(0).argmax())
figure, axes = plt.subplots(len(METRICS), 1 + NEIGHBOURS, figsize=(9, 5.2), layout="constrained")
figure.suptitle("A query and its neighbours, nearest first. Red marks another digit")
for row, metric in zip(axes, METRICS, strict=True):
    row[0].set_ylabel(metric)
    for axis, index in zip(row, [query, *neighbours[metric][query].tolist()], strict=True):
        axis.imshow(images[index].reshape(8, 8).cpu(), cmap="Greys" if labels[index] == labels[query] else "Reds")
        axis.set(title=f"{'query: ' if index == query else ''}{labels[index]}", xticks=[], yticks=[])
figure.savefig("nearest_neighbours.png")
