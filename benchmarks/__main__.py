"""Print a Markdown table of the workloads: whole warm calls, ours beside the peer's, on the same data."""

import argparse
import os
import tempfile
from functools import partial

import torch

import redux
from redux.ops import request
from redux.runtime.cuda.choice import ENGINES

from . import workloads
from .measure import dense_worst_row, figure, measure, print_header, print_row, scientific
from .peers import peer_of
from .workloads import Workload

_OURS = "Work", "ms", "Error", "Worst row", "Dense", "Extra MB", "× inputs", "Of floor", "First s"


def main() -> None:
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC's own cache would shorten first calls; read when CUDA starts
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="which workloads, such as 'gauss-*' (default: all)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", choices=ENGINES, default="auto")
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    arguments = parser.parse_args()
    offered = workloads.GPU if arguments.device == "cuda" else workloads.CPU
    chosen = workloads.matching(offered, arguments.patterns, parser.error)

    device = torch.device(arguments.device)
    request.host_data.uses_gpu = False
    name = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{name}, PyTorch {torch.__version__}\n")
    print_header(*_OURS, "Peer", "ms", "Error", "Ratio", "Target")
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["REDUX_CACHE_DIR"] = cold_cache  # so that a first call includes the compilation
        for workload in chosen:
            print_row(*_row(workload, device, arguments.engine, not arguments.no_peers))


def _row(workload: Workload, device: torch.device, engine: str, with_peer: bool) -> list[str]:
    torch.manual_seed(0)
    data = workload.data(device)
    with redux.precision(workload.precision):
        ours = measure(partial(workload.formula.run, workloads.on_engine(engine)), workload.formula, data)
    inputs = sum(tensor.nbytes for tensor in data)
    row = [workload.label, figure(ours.seconds * 1e3), *map(scientific, ours.errors)]
    row.append(scientific(dense_worst_row(workload.formula, data)))
    row += (
        ["", ""] if ours.extra_bytes is None else [f"{ours.extra_bytes / 1e6:.0f}", f"{ours.extra_bytes / inputs:.1f}"]
    )
    row += [f"{workload.floor / ours.seconds:.0%}" if workload.floor else "", f"{ours.first_seconds:.2f}"]
    peer = peer_of(workload) if with_peer else None
    if peer is None:
        row += [""] * 4
    else:
        theirs = measure(peer, workload.formula, data)
        row += [
            workload.peer,
            figure(theirs.seconds * 1e3),
            scientific(theirs.errors.whole),
            f"{theirs.seconds / ours.seconds:.2f}",
        ]
    return [*row, f"{workload.target:.3g}" if workload.target else ""]


if __name__ == "__main__":
    main()
