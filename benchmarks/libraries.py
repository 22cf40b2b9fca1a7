"""Time whole steps of GeomLoss and GPyTorch, unmodified, on redux and on PyKeOps.

A process holds only one of the two under the name `pykeops`, so each has its own, with the same seeded data.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

import redux

from .data import POINTS, noise
from .measure import figure, print_header, print_row, warm_seconds

Step = Callable[[], Tensor]  # it returns the gradient


def _spheres(points: int, features: int, device: torch.device) -> Tensor:
    """Of diameter 1, with more points on one side."""
    x = torch.randn(points, features, device=device) + torch.randn(features).to(device) / 2
    return torch.nn.functional.normalize(x) / 2


def _sinkhorn(cloud: Callable[..., Tensor], features: int, points: int, device: torch.device, **options: Any) -> Step:
    from geomloss import SamplesLoss

    x, y, loss = (
        cloud(points, features, device).requires_grad_(),
        cloud(points, features, device),
        SamplesLoss(**options),
    )
    return lambda: torch.autograd.grad(loss(x, y), x)[0]


def _gaussian_process(points: int, device: torch.device) -> Step:
    import gpytorch

    x = noise(points, 64, device)
    y = (8 * x[:, 0]).sin() + torch.randn(points, device=device) / 10
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.keops.RBFKernel()).to(device)
    likelihood = gpytorch.likelihoods.GaussianLikelihood().to(device)

    def step() -> Tensor:
        torch.manual_seed(0)  # for the trace's probes
        loss = -likelihood(gpytorch.distributions.MultivariateNormal(0 * y, kernel(x))).log_prob(y) / points
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [*kernel.parameters(), *likelihood.parameters()])]
        )

    return step


class _Work(NamedTuple):
    make: Callable[[int, torch.device], Step]
    target: float | None
    times: int = 1  # as many points


_MULTISCALE = partial(_sinkhorn, _spheres, 3, blur=0.01, backend="multiscale")
WORKS = {
    "geomloss-d64": _Work(partial(_sinkhorn, noise, 64, blur=0.05, backend="online"), 8),
    "gpytorch-d64": _Work(_gaussian_process, 8),
    "multiscale-d3": _Work(_MULTISCALE, 1.5),
    "multiscale-d3-million": _Work(_MULTISCALE, None, 10),
}


def _measure(name: str, points: int) -> tuple[float, Any]:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    step = WORKS[name].make(points * WORKS[name].times, device)
    gradient = step().double().numpy(force=True)
    return warm_seconds(step, device), gradient


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    arguments = parser.parse_args()
    print_header("Step", "ms", "PyKeOps, ms", "Gradients differ by", "Ratio", "Target")
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with process(redux.install_as_pykeops) as ours, process() as theirs:
        for name in arguments.only:
            seconds, gradient = ours.submit(_measure, name, arguments.points).result()
            peer = ["", "", ""]
            if find_spec("pykeops") and not arguments.no_peers:
                longer, other = theirs.submit(_measure, name, arguments.points).result()
                difference = (((gradient - other) ** 2).sum() / (other**2).sum()) ** 0.5
                peer = [figure(longer * 1e3), f"{difference:.0e}", f"{longer / seconds:.2f}"]
            print_row(name, figure(seconds * 1e3), *peer, WORKS[name].target or "")


if __name__ == "__main__":
    main()
