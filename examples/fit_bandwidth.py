"""Learn a Gaussian kernel's bandwidth by gradient descent, for a soft nearest-neighbour classifier of digits.

Run `python fit_bandwidth.py`. It writes fit_bandwidth.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits

from redux import Vi, Vj

STEPS, RATE = 40, 0.1

device = "cuda" if torch.cuda.is_available() else "cpu"
images, labels = (torch.tensor(array, device=device) for array in load_digits(return_X_y=True))
images = images.float()
votes = torch.nn.functional.one_hot(labels).float()
known, tuning, test = (slice(start, None, 3) for start in range(3))
log_width = torch.tensor(4.0, device=device, requires_grad=True)


def probabilities(queries: torch.Tensor) -> torch.Tensor:
    scores = -Vi(queries).sqdist(Vj(images[known])) / (2 * log_width.exp() ** 2)
    return scores.sumsoftmaxweight(Vj(votes[known]), dim=1)


def accuracy() -> float:
    return (probabilities(images[test]).argmax(1) == labels[test]).float().mean().item()


widths, accuracies = [log_width.exp().item()], [accuracy()]
optimiser = torch.optim.Adam([log_width], lr=RATE)
for _ in range(STEPS):
    optimiser.zero_grad()
    (probabilities(images[tuning]) - votes[tuning]).square().mean().backward()
    optimiser.step()
    widths.append(log_width.exp().item())
    accuracies.append(accuracy())
print(f"bandwidth {widths[-1]:.1f}: accuracy on unseen digits went from {accuracies[0]:.1%} to {accuracies[-1]:.1%}")

figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3), layout="constrained")
left.plot(widths)
left.set(xlabel="step", ylabel="bandwidth", ylim=0)
right.plot([100 * share for share in accuracies])
right.set(xlabel="step", ylabel="accuracy on unseen digits, %")
figure.savefig("fit_bandwidth.png")
