"""Time redux beside PyKeOps on clouds whose close pairs an expanded square would lose, each against itself."""

import argparse
from functools import partial

import torch

from redux import LazyTensor
from redux.cli import samples

from . import peers
from .data import HARD, POINTS, TIED, Data
from .formulas import GAUSS, MATERN, SOFTMIN, Formula, neighbours, with_gradient
from .measure import dense_worst_row, figure, measure, print_header, print_row, scientific

_FEATURES, _NEIGHBOUR = 48, 8
_FORMULAS = {"gauss": GAUSS, "matern": MATERN, "softmin": SOFTMIN, "gauss-grad": with_gradient(GAUSS)}
_SEARCHES = {"argmin": neighbours(1, "euclidean"), "knn-k10": neighbours(10, "euclidean")}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.hard", description=__doc__)
    parser.add_argument("--points", type=int, default=POINTS)
    parser.add_argument("--features", type=int, default=_FEATURES)
    parser.add_argument("--neighbours", action="store_true", help="time searches, and not sums")
    arguments = parser.parse_args()
    formulas = _SEARCHES if arguments.neighbours else _FORMULAS
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("Milliseconds, and in brackets PyKeOps's time over ours\n")
    print_header("Cloud", *formulas, "Worst row", "Dense")
    for name, reshape in (HARD | TIED if arguments.neighbours else HARD).items():
        torch.manual_seed(0)
        points = reshape(torch.randn(arguments.points, arguments.features)).to(device)
        area = points.new_tensor([samples.neighbourhood_radius(points, _NEIGHBOUR) ** 2])
        data = points, points, 0.5 + torch.rand(len(points), 1, device=device), area
        cells, errors = zip(*(_cell(formula, data) for formula in formulas.values()), strict=True)
        dense = max(filter(None, (dense_worst_row(formula, data) for formula in formulas.values())), default=None)
        print_row(name, *cells, scientific(torch.tensor(errors).max().item()), scientific(dense))


def _cell(formula: Formula, data: Data) -> tuple[str, float]:
    ours, peer = measure(partial(formula.run, LazyTensor), formula, data), peers.keops(formula)
    ratio = f" ({measure(peer, formula, data).seconds / ours.seconds:.1f})" if peer else ""
    return figure(ours.seconds * 1e3) + ratio, ours.errors.worst_row


if __name__ == "__main__":
    main()
