"""Measurements as data: a file of JSON lines for each benchmark, with a line for each work and program."""

import argparse
import json
import platform
from collections.abc import Iterable, Mapping
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

import redux

FOLDER = Path(__file__).with_name("results")  # the measurements that the docs show


class Row(NamedTuple):
    """What one program measured on one work. redux and its peer have a row each, so either can be timed alone."""

    work: str
    program: str
    figures: dict[str, float]
    device: str
    versions: list[str]
    note: str = ""  # a remark on the method, shown under the table until the row is measured again


Rows = dict[tuple[str, str], Row]  # by work and program


def measured(
    work: str, program: str, device: torch.device, figures: Mapping[str, float | None], packages: Iterable[str] = ()
) -> Row:
    """A row from this machine, with the versions of PyTorch and `packages`. Figures that are None are left out."""
    versions = [f"redux {redux.__version__}"] if program.startswith("redux") else []
    versions.append(f"PyTorch {torch.__version__.partition('+')[0]}")
    if device.type == "cuda":
        versions.append(f"CUDA {torch.version.cuda}")
    versions += map(_version, packages)
    rounded = {name: _rounded(value) for name, value in figures.items() if value is not None}
    return Row(work, program, rounded, device_name(device), versions)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU (threads: {torch.get_num_threads()})"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:  # as for a peer that is imported from a clone
        return f"{package} of unknown version"


def _rounded(value: float) -> float:
    """Six digits keep the files readable. Counts stay exact."""
    return value if isinstance(value, int) else float(f"{value:.6g}")


def add_save_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--save",
        type=Path,
        metavar="FOLDER",
        help="update the measured rows in this benchmark's file in FOLDER (the docs show benchmarks/results)",
    )


def read(path: Path) -> Rows:
    rows = (Row(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines())
    return {(row.work, row.program): row for row in rows}


def save(folder: Path | None, benchmark: str, rows: Iterable[Row]) -> None:
    """Replace or add these rows in the benchmark's file, and keep its other rows. Without a folder, save nothing."""
    if folder is None:
        return
    path = folder / f"{benchmark}.jsonl"
    stored = read(path) if path.exists() else {}
    stored |= {(row.work, row.program): row for row in rows}
    folder.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row._asdict()) + "\n" for row in stored.values()), encoding="utf-8")
