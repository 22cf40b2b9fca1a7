"""Time every tile shape that fits, and show how far the chosen one is from the best. Needs a GPU."""

import argparse
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch

import redux
from redux.codegen import tiling
from redux.codegen.tiling import Shape, Tiling
from redux.runtime import cuda_engines, driver, kernels
from redux.runtime.kernels import Kernels
from redux.runtime.problem import Problem

from . import workloads
from .measure import figure, print_header, print_row
from .workloads import Workload

_ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["gauss-d64"], help="which workloads (default: gauss-d64)")
    parser.add_argument("--engine", choices=["auto", "wgmma", "wmma"], default="auto")
    parser.add_argument("--show", type=int, default=0, metavar="N", help="list the N best shapes too")
    arguments = parser.parse_args()
    chosen = workloads.matching(workloads.GPU, arguments.patterns, parser.error)
    if not torch.cuda.is_available():
        parser.error("tile shapes are timed on an NVIDIA GPU, and there is none")
    print(f"{torch.cuda.get_device_name()}; a shape is ({', '.join(Shape._fields)})\n")
    print_header("Work", "Shapes", "Chosen", "ms", "Best", "ms", "Chosen / best")
    for workload in chosen:
        loaded, problem = last_pass(workload, arguments.engine)
        if not isinstance(loaded.geometry, Tiling):
            continue
        times, shape = sweep(loaded, problem), loaded.geometry.shape
        best, *_ = ranked = sorted(times, key=times.__getitem__)
        both = tuple(shape), figure(times[shape]), tuple(best), figure(times[best])
        print_row(workload.label, len(times), *both, f"{times[shape] / times[best]:.2f}")
        for other in ranked[: arguments.show]:
            print_row("", "", "", "", tuple(other), figure(times[other]), "")


def last_pass(workload: Workload, engine: str) -> tuple[Kernels, Problem]:
    """What the workload runs last: its gradient, if it has one."""
    with redux.precision(workload.precision), mock.patch.object(cuda_engines, "run", wraps=cuda_engines.run) as run:
        workload.formula.run(workloads.on_engine(engine), *workload.data(torch.device("cuda")))
    loaded, problem = run.call_args.args
    return loaded, problem


def sweep(loaded: Kernels, problem: Problem) -> dict[Shape, float]:
    like = problem.tensors[0]
    shapes = tiling.candidates(loaded.geometry.engine, loaded.plan, like.element_size(), driver.gpu(like.device))
    with ThreadPoolExecutor() as pool:
        others = list(
            pool.map(lambda shape: kernels.load(loaded.plan, shape, like.element_size(), like.device), shapes)
        )
    # At its power limit a GPU's clock depends on what ran before, so the order changes from round to round.
    times: dict[Shape, list[float]] = {shape.shape: [] for shape in shapes}
    for number in range(_ROUNDS):
        for shape, other in random.Random(number).sample(list(zip(times, others, strict=True)), len(others)):
            times[shape].append(milliseconds(other, problem))
    return {shape: statistics.median(series) for shape, series in times.items()}


def milliseconds(loaded: Kernels, problem: Problem) -> float:
    """On the GPU, with the packing and the merge. The call is queued while another one runs."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    cuda_engines.run(loaded, problem)
    start.record()
    cuda_engines.run(loaded, problem)
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


if __name__ == "__main__":
    main()
