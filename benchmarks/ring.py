"""Time reductions over the ranks of a group, beside each rank's arithmetic alone. Start it with torchrun."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from redux import Vi, Vj

from .data import noise
from .measure import figure, print_header, print_row

_FEATURES = 64
_CALLS = 5


def _product(x: Tensor, y: Tensor, **options: Any) -> Any:
    return (-Vi(x).sqdist(Vj(y))).exp().sum(1, **options)


def _gradients(x: Tensor, y: Tensor, **options: Any) -> Any:
    x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
    return torch.autograd.grad(_product(x, y, **options).sum(), (x, y))


def _neighbours(x: Tensor, y: Tensor, **options: Any) -> Any:
    return Vi(x).sqdist(Vj(y)).argKmin(10, 1, **options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="torchrun --nproc-per-node P -m benchmarks.ring", description=__doc__)
    parser.add_argument("--points", type=int, default=5000, help="on a side, over all the ranks")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    x, y = (noise(arguments.points // size, _FEATURES, device) for _ in "xy")
    backend = "GPU" if device.type == "cuda" else "CPU"
    works = {"sum": (_product, x), "sum and both gradients": (_gradients, x), "10 neighbours": (_neighbours, x)}
    if rank == 0:
        print_header("Work", "Ranks", "ms", "Arithmetic alone, ms")
    for name, (work, rows) in (works | {"sum of one row": (_product, x[:1])}).items():
        whole = _seconds(partial(work, rows, y, backend=backend, group=dist.group.WORLD), device)
        block = _seconds(partial(work, rows, y, backend=backend), device)
        if rank == 0:
            print_row(name, size, figure(whole * 1e3), figure(size * block * 1e3))
    dist.destroy_process_group()


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    """Until the last rank has finished. Every rank makes the same number of calls."""
    times = []
    for _ in range(1 + _CALLS):
        dist.barrier()
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


if __name__ == "__main__":
    main()
