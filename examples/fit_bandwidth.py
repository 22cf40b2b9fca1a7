"""Learn a Gaussian kernel's bandwidth by gradient descent, for a soft nearest-neighbour classifier of digits."""

import torch
from sklearn.datasets import load_digits

from redux import LazyTensor, Vi, Vj

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
images, votes = images.float(), torch.nn.functional.one_hot(labels).float()
known, tuning, test = (slice(start, None, 3) for start in range(3))
log_width = torch.tensor(4.0, device=device, requires_grad=True)


def probabilities(queries: torch.Tensor) -> torch.Tensor:
    scores: LazyTensor = -Vi(queries).sqdist(Vj(images[known])) / (2 * log_width.exp() ** 2)
    shares: torch.Tensor = scores.sumsoftmaxweight(Vj(votes[known]), dim=1)
    return shares


def accuracy() -> float:
    return (probabilities(images[test]).argmax(1) == labels[test]).float().mean().item()


before = accuracy()
optimiser = torch.optim.Adam([log_width], lr=0.1)
for _ in range(40):
    optimiser.zero_grad()
    (probabilities(images[tuning]) - votes[tuning]).square().mean().backward()
    optimiser.step()
after = accuracy()
print(f"bandwidth {log_width.exp().item():.1f}: accuracy on unseen digits went from {before:.1%} to {after:.1%}")
