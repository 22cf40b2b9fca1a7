"""Time redux beside PyKeOps on clouds whose close pairs an expanded square would lose, each against itself."""

import argparse
from functools import partial

import torch

from redux import LazyTensor
from redux.cli import samples

from . import peers, store
from .data import HARD, POINTS, TIED, Data
from .formulas import GAUSS, MATERN, SOFTMIN, Formula, neighbours, with_gradient
from .measure import dense_worst_row, figure, measure, print_header, print_row, scientific

FEATURES = 48
_BANDWIDTH_NEIGHBOUR = 8  # a kernel's bandwidth is the median distance to this neighbour
SUMS = {"gauss": GAUSS, "matern": MATERN, "softmin": SOFTMIN, "gauss-grad": with_gradient(GAUSS)}
SEARCHES = {"argmin": neighbours(1, "euclidean"), "knn-k10": neighbours(10, "euclidean")}
SUM_CLOUDS = HARD
SEARCH_CLOUDS = HARD | TIED


def work_name(cloud: str, features: int) -> str:
    return f"{cloud}-d{features}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hard", description=__doc__)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--features", type=int, default=FEATURES)
    parser.add_argument("--neighbours", action="store_true", help="time searches, and not sums")
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    formulas = SEARCHES if arguments.neighbours else SUMS
    clouds = SEARCH_CLOUDS if arguments.neighbours else SUM_CLOUDS
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("Milliseconds, and in brackets PyKeOps's time over ours\n")
    print_header("Cloud", *formulas, "Worst row", "Dense")
    for cloud, reshape in clouds.items():
        torch.manual_seed(0)
        points = reshape(torch.randn(arguments.points, arguments.features)).to(device)
        area = points.new_tensor([samples.neighbourhood_radius(points, _BANDWIDTH_NEIGHBOUR) ** 2])
        data = points, points, 0.5 + torch.rand(len(points), 1, device=device), area
        ours, theirs, worst_row = _measure(formulas, data, not arguments.no_peers)
        dense = max(filter(None, (dense_worst_row(formula, data) for formula in formulas.values())), default=None)
        cells = (figure(ms) + (f" ({theirs[name] / ms:.1f})" if theirs else "") for name, ms in ours.items())
        print_row(cloud, *cells, scientific(worst_row), scientific(dense))

        work = work_name(cloud, arguments.features)
        size = {"points": arguments.points}
        rows = [
            store.measured(work, "redux", device, {**ours, "worst_row": worst_row, "dense_worst_row": dense} | size)
        ]
        if theirs:
            rows.append(store.measured(work, "keops", device, theirs | size, peers.packages_of("keops")))
        store.save(arguments.save, "hard-searches" if arguments.neighbours else "hard-sums", rows)


def _measure(
    formulas: dict[str, Formula], data: Data, with_peer: bool
) -> tuple[dict[str, float], dict[str, float], float]:
    """Each formula's milliseconds on redux and on PyKeOps, and the error of redux's worst row in any of them."""
    ours, theirs = {}, {}
    errors = []
    for name, formula in formulas.items():
        found = measure(partial(formula.run, LazyTensor), formula, data)
        ours[f"{name}_ms"] = found.seconds * 1e3
        errors.append(found.errors.worst_row)
        if with_peer and (peer := peers.keops(formula)):
            theirs[f"{name}_ms"] = measure(peer, formula, data).seconds * 1e3
    return ours, theirs, torch.tensor(errors).max().item()  # unlike Python's max, PyTorch's never hides a NaN


if __name__ == "__main__":
    main()
