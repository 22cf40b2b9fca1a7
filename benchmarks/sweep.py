"""Time every tile shape that fits, and show how far the chosen one is from the best. Needs a GPU."""

import argparse
import random
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch

import redux
from redux.codegen.cuda.shapes import candidates
from redux.codegen.cuda.tiling import Shape, Tiling
from redux.runtime.cuda import driver, kernels, levels, scripts, search, sums
from redux.runtime.cuda.kernels import Kernels
from redux.runtime.problem import Problem

from . import workloads
from .measure import figure, print_header, print_row
from .workloads import Workload

_ROUNDS = 3
Run = Callable[[Kernels], object]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["gauss-d64"], help="which workloads (default: gauss-d64)")
    parser.add_argument("--engine", choices=["auto", "wgmma", "mma", "wmma", "fma"], default="auto")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="list the N best shapes too")
    arguments = parser.parse_args()
    chosen = workloads.matching(workloads.GPU, arguments.patterns, parser.error)
    if not torch.cuda.is_available():
        parser.error("tile shapes are timed on an NVIDIA GPU, and there is none")
    print(f"{torch.cuda.get_device_name()}; a shape is ({', '.join(Shape._fields)})\n")
    print_header("Work", "Shapes", "Chosen", "ms", "Best", "ms", "Chosen / best")
    for workload in chosen:
        loaded, problem, run = last_pass(workload, arguments.engine)
        if loaded is None or not isinstance(loaded.geometry, Tiling):
            continue
        times = sweep(loaded, problem, run)
        shape = loaded.geometry.shape
        best, *_ = ranked = sorted(times, key=times.__getitem__)
        both = tuple(shape), figure(times[shape]), tuple(best), figure(times[best])
        print_row(workload.label, len(times), *both, f"{times[shape] / times[best]:.2f}")
        for other in ranked[: arguments.show]:
            print_row("", "", "", "", tuple(other), figure(times[other]), "")


def last_pass(workload: Workload, engine: str) -> tuple[Kernels | None, Problem, Run]:
    """The kernels that the workload runs last (its gradient, or a search's first filter), and a way to run others."""
    with (
        redux.precision(workload.precision),
        mock.patch.object(scripts, "MOST_PAIRS", 0),
        mock.patch.object(sums, "run", wraps=sums.run) as summed,
        mock.patch.object(search, "run", wraps=search.run) as searched,
    ):
        workload.formula.run(workloads.with_options(engine=engine, skip=False), *workload.data(torch.device("cuda")))
    if summed.called:
        loaded, problem, csr, _ = summed.call_args.args
        return loaded, problem, lambda other: sums.run(other, problem, csr)
    reduction, cascade, problem = searched.call_args.args

    def run(other: Kernels) -> None:
        def swapped(*key: Any) -> Kernels:
            return other if key[1] is other.plan else kernels.kernels(*key)

        with mock.patch.object(search, "kernels", swapped), mock.patch.object(levels, "kernels", swapped):
            search.run(reduction, cascade, problem)

    like = problem.tensors[0]
    return kernels.kernels(*cascade[0][:2], like.element_size(), like.device) if cascade else None, problem, run


def sweep(loaded: Kernels, problem: Problem, run: Run) -> dict[Shape, float]:
    like = problem.tensors[0]
    shapes = candidates(loaded.geometry.engine, loaded.plan, like.element_size(), driver.gpu(like.device))
    with ThreadPoolExecutor() as pool:
        others = list(
            pool.map(lambda shape: kernels.load(loaded.plan, shape, like.element_size(), like.device), shapes)
        )
    # At its power limit a GPU's clock depends on what ran before, so the order changes from round to round.
    times: dict[Shape, list[float]] = {shape.shape: [] for shape in shapes}
    for number in range(_ROUNDS):
        for shape, other in random.Random(number).sample(list(zip(times, others, strict=True)), len(others)):
            times[shape].append(milliseconds(run, other))
    return {shape: statistics.median(series) for shape, series in times.items()}


def milliseconds(run: Run, loaded: Kernels) -> float:
    """One run on the GPU's clock, with the packing and the merge. The call is queued while another one runs."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run(loaded)
    start.record()
    run(loaded)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


if __name__ == "__main__":
    main()
