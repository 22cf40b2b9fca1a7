"""Print a Markdown table of the workloads: whole warm calls, ours beside the peer's, on the same data."""

import argparse
import os
import tempfile
from functools import partial

import torch

import redux
from redux.ops import request
from redux.runtime.dispatch import ENGINES

from . import store, tables, workloads
from .data import Data
from .measure import dense_worst_row, measure, print_header, print_row
from .peers import packages_of, peer_of
from .store import Row
from .workloads import Workload


def main() -> None:
    # NVRTC's own cache would shorten the first calls. CUDA reads this variable when it starts, so it is set first.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # or a peer that runs on JAX takes most of the GPU's memory
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("patterns", nargs="*", help="which workloads, such as 'gauss-*' (default: those in the docs)")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--engine", choices=ENGINES, default="auto")
    parser.add_argument("--no-peers", action="store_true", help="time redux alone")
    store.add_save_option(parser)
    arguments = parser.parse_args()
    offered, published = (workloads.GPU, workloads.PUBLISHED) if arguments.device == "cuda" else (workloads.CPU,) * 2
    chosen = workloads.matching(offered, arguments.patterns, parser.error) or published

    device = torch.device(arguments.device)
    request.host_data.uses_gpu = False
    print(f"{store.device_name(device)}, PyTorch {torch.__version__}\n")
    print_header(*tables.WORKLOAD_TITLES)
    with tempfile.TemporaryDirectory() as cold_cache:
        os.environ["REDUX_CACHE_DIR"] = cold_cache  # so that a first call includes the compilation
        for workload in chosen:
            torch.manual_seed(0)
            data = workload.data(device)
            ours = _measure_redux(workload, data, arguments.engine)
            peer = None if arguments.no_peers else _measure_peer(workload, data)
            del data  # or it would still be held while the next workload's is made
            cells = tables.workload_cells(workload, ours, peer)
            print_row(*(cells[title] for title in tables.WORKLOAD_TITLES))
            store.save(arguments.save, "gpu" if device.type == "cuda" else "cpu", filter(None, [ours, peer]))


def _measure_redux(workload: Workload, data: Data, engine: str) -> Row:
    with redux.precision(workload.precision):
        found = measure(partial(workload.formula.run, workloads.on_engine(engine)), workload.formula, data)
    figures = found.figures()
    figures["dense_worst_row"] = dense_worst_row(workload.formula, data)
    figures["first_s"] = found.first_seconds
    if found.extra_bytes is not None:
        figures["extra_mb"] = found.extra_bytes / 1e6
        figures["extra_per_input"] = found.extra_bytes / sum(tensor.nbytes for tensor in data)
    return store.measured(workload.label, "redux" if engine == "auto" else f"redux-{engine}", data[0].device, figures)


def _measure_peer(workload: Workload, data: Data) -> Row | None:
    work = workload.peers_work or workload
    call = peer_of(work)
    if call is None:
        return None
    if work.data is not workload.data:
        torch.manual_seed(0)
        data = work.data(data[0].device)
    figures = measure(call, work.formula, data).figures()
    return store.measured(workload.label, workload.peer, data[0].device, figures, packages_of(workload.peer))


if __name__ == "__main__":
    main()
