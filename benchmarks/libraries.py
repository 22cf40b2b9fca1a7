"""Time whole steps of GeomLoss and GPyTorch, unmodified, on redux and on PyKeOps.

Only one of the two can be imported as `pykeops` in a process, so each runs in its own, on the same seeded data.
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

from . import peers, store
from .data import POINTS, noise
from .measure import figure, print_header, print_row, warm_seconds

Step = Callable[[], Tensor]  # runs forward and backward, and returns the gradient


def _spheres(points: int, features: int, device: torch.device) -> Tensor:
    """Points on a sphere of diameter 1, more of them on one side than on the other."""
    x = torch.randn(points, features, device=device) + torch.randn(features).to(device) / 2
    return torch.nn.functional.normalize(x) / 2


def _sinkhorn(cloud: Callable[..., Tensor], features: int, points: int, device: torch.device, **options: Any) -> Step:
    from geomloss import SamplesLoss

    x = cloud(points, features, device).requires_grad_()
    y = cloud(points, features, device)
    loss = SamplesLoss(**options)
    return lambda: torch.autograd.grad(loss(x, y), x)[0]


def _gaussian_process(points: int, device: torch.device) -> Step:
    import gpytorch

    x = noise(points, 64, device)
    y = (8 * x[:, 0]).sin() + torch.randn(points, device=device) / 10
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.keops.RBFKernel()).to(device)
    likelihood = gpytorch.likelihoods.GaussianLikelihood().to(device)

    def step() -> Tensor:
        torch.manual_seed(0)  # GPyTorch estimates a trace from random probes
        loss = -likelihood(gpytorch.distributions.MultivariateNormal(0 * y, kernel(x))).log_prob(y) / points
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [*kernel.parameters(), *likelihood.parameters()])]
        )

    return step


class _Work(NamedTuple):
    description: str
    package: str
    make: Callable[[int, torch.device], Step]
    target: float | None  # for PyKeOps's time over ours
    size_factor: int = 1  # the step takes this many times --points


_ONLINE = partial(_sinkhorn, noise, 64, blur=0.05, backend="online")
_MULTISCALE = partial(_sinkhorn, _spheres, 3, blur=0.01, backend="multiscale")
_ONLINE_SPHERES = partial(_sinkhorn, _spheres, 3, blur=0.01, backend="online")
WORKS = {
    "geomloss-d64": _Work("online Sinkhorn, blur 0.05", "geomloss", _ONLINE, 8),
    "gpytorch-d64": _Work("the marginal likelihood of an RBF kernel", "gpytorch", _gaussian_process, 8),
    "multiscale-d3": _Work(
        "block-sparse Sinkhorn, blur 0.01, on two unevenly covered spheres", "geomloss", _MULTISCALE, 1.5
    ),
    "multiscale-d3-million": _Work("the same", "geomloss", _MULTISCALE, 3, size_factor=10),
    "online-d3": _Work("online Sinkhorn, blur 0.01, on the same spheres", "geomloss", _ONLINE_SPHERES, None),
}


def _measure(name: str, program: str, points: int) -> tuple[store.Row, Any]:
    """The step's time as a row, and its gradient as an array. This runs in the program's own process."""
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    work = WORKS[name]
    step = work.make(points * work.size_factor, device)
    gradient = step().double().numpy(force=True)
    figures = {"ms": warm_seconds(step, device) * 1e3, "points": points * work.size_factor}
    return store.measured(name, program, device, figures, [work.package, *peers.packages_of(program)]), gradient


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.libraries", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    print_header("Step", "ms", "PyKeOps, ms", "Gradients differ by", "Ratio", "Target")
    process = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with process(redux.install_as_pykeops) as ours, process() as theirs:
        for name in arguments.only:
            row, gradient = ours.submit(_measure, name, "redux", arguments.points).result()
            store.save(arguments.save, "libraries", [row])
            ms = row.figures["ms"]
            peer_cells = ["", "", ""]
            if find_spec("pykeops") and not arguments.no_peers:
                peer, peer_gradient = theirs.submit(_measure, name, "keops", arguments.points).result()
                store.save(arguments.save, "libraries", [peer])
                difference = (((gradient - peer_gradient) ** 2).sum() / (peer_gradient**2).sum()) ** 0.5
                peer_cells = [figure(peer.figures["ms"]), f"{difference:.0e}", f"{peer.figures['ms'] / ms:.2f}"]
            print_row(name, figure(ms), *peer_cells, WORKS[name].target or "")


if __name__ == "__main__":
    main()
