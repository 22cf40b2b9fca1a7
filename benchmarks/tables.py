"""Render the tables of docs/benchmarks.md and README.md from the measurements in benchmarks/results."""

import argparse
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from . import hard, libraries, store, workloads
from .gallery_formulas import GALLERY
from .measure import figure, markdown_header, markdown_row, scientific
from .store import Row, Rows
from .workloads import Workload

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "docs" / "benchmarks.md", ROOT / "README.md"]
_MARKED = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end of table -->)", re.DOTALL)

Cells = dict[str, str]  # by the column's title
Line = tuple[Cells, Sequence[Row | None]]  # a line of a table, and the stored rows that it shows


def _cell(row: Row | None, name: str, style: Callable[[float], str] | str = figure) -> str:
    """A figure in this style, which is a function or a format. The cell is empty if it was not measured."""
    if row is None or name not in row.figures:
        return ""
    return format(row.figures[name], style) if isinstance(style, str) else style(row.figures[name])


def _ratio(ours: Row, peer: Row | None, name: str = "ms", style: Callable[[float], str] = "{:.2f}".format) -> str:
    return style(peer.figures[name] / ours.figures[name]) if peer else ""


def workload_cells(workload: Workload, ours: Row, peer: Row | None) -> Cells:
    return {
        "Work": workload.label,
        "Is": _SENSITIVE_FORMULAS.get(workload.label, ""),
        "ms": _cell(ours, "ms"),
        "Error": _cell(ours, "error", scientific),
        "Worst row": _cell(ours, "worst_row", scientific),
        "Dense": _cell(ours, "dense_worst_row", scientific),
        "Extra MB": _cell(ours, "extra_mb", ".0f"),
        "× inputs": _cell(ours, "extra_per_input", ".1f"),
        "Of floor": f"{workload.roofline * 1e3 / ours.figures['ms']:.0%}" if workload.roofline else "",
        "First s": _cell(ours, "first_s", ".2f"),
        "Peer": peer.program if peer else "",
        "Peer's ms": _cell(peer, "ms"),
        "Peer's error": _cell(peer, "error", scientific),
        "Ratio": _ratio(ours, peer),
        "Target": f"{workload.target:.3g}" if workload.target else "",
    }


def _workloads(chosen: list[Workload], titles: list[str], rows: Rows) -> Iterator[Line]:
    for workload in chosen:
        if ours := rows.get((workload.label, "redux")):
            peer = rows.get((workload.label, workload.peer)) if "Ratio" in titles else None
            cells = workload_cells(workload, ours, peer)
            yield {title: cells[title] for title in titles}, [ours, peer]


def _engines(rows: Rows) -> Iterator[Line]:
    programs = {"wgmma, ms": "redux", "mma, ms": "redux-mma", "wmma, ms": "redux-wmma"}
    for work in (workload.label for workload in workloads.GPU if (workload.label, "redux-wmma") in rows):
        own = {title: rows.get((work, program)) for title, program in programs.items()}
        yield {"Work": work} | {title: _cell(row, "ms") for title, row in own.items()}, [*own.values()]


def _features(rows: Rows) -> Iterator[Line]:
    for program in dict.fromkeys(program for _, program in rows):
        own = [row for row in rows.values() if row.program == program]
        title = "PyKeOps" if program == "keops" else program
        yield {"Features": f"{title}, ms"} | {row.work: _cell(row, "ms") for row in own}, own


def _time_and_ratio(ours: Row, peer: Row | None, name: str) -> str:
    ratio = _ratio(ours, peer, name, " ({:.1f})".format)
    return _cell(ours, name) + ratio


def _hard_sums(rows: Rows) -> Iterator[Line]:
    for cloud in hard.SUM_CLOUDS:
        work = hard.work_name(cloud, hard.FEATURES)
        if ours := rows.get((work, "redux")):
            peer = rows.get((work, "keops"))
            cells = {"Cloud": cloud} | {name: _time_and_ratio(ours, peer, f"{name}_ms") for name in hard.SUMS}
            cells["Worst row"] = _cell(ours, "worst_row", scientific)
            cells["Dense"] = _cell(ours, "dense_worst_row", scientific)
            yield cells, [ours, peer]


def _hard_searches(rows: Rows) -> Iterator[Line]:
    for cloud in hard.SEARCH_CLOUDS:
        cells = {"Cloud": cloud}
        shown: list[Row | None] = []
        for features in (3, 16, 48):
            work = hard.work_name(cloud, features)
            if ours := rows.get((work, "redux")):
                peer = rows.get((work, "keops"))
                cells[f"D = {features}, K = 1"] = _time_and_ratio(ours, peer, "argmin_ms")
                cells[f"D = {features}, K = 10"] = _time_and_ratio(ours, peer, "knn-k10_ms")
                shown += [ours, peer]
        yield cells, shown


def _libraries(rows: Rows) -> Iterator[Line]:
    for name, work in libraries.WORKS.items():
        if ours := rows.get((name, "redux")):
            peer = rows.get((name, "keops"))
            cells = {"Step": name, "Is": work.description, "ms": _cell(ours, "ms"), "PyKeOps, ms": _cell(peer, "ms")}
            cells["Ratio"] = _ratio(ours, peer)
            cells["Target"] = f"{work.target:g}" if work.target else ""
            yield cells, [ours, peer]


def streaming_cells(row: Row) -> Cells:
    return {
        "Work": row.work,
        "s": _cell(row, "s"),
        "Transfer alone, s": _cell(row, "transfer_s"),
        "Ratio": f"{row.figures['s'] / row.figures['transfer_s']:.2f}",
        "Error": _cell(row, "error", scientific),
        "Worst row": _cell(row, "worst_row", scientific),
        "Allocated GB": _cell(row, "allocated_gb", ".2f"),
        "Reserved GB": _cell(row, "reserved_gb", ".2f"),
    }


def _ranks(rows: Rows) -> Iterator[Line]:
    for work in dict.fromkeys(work for work, _ in rows):
        own = sorted((row for row in rows.values() if row.work == work), key=lambda row: row.figures["ranks"])
        cells = {"Work": work}
        for row in own:
            ranks = "1 rank" if row.figures["ranks"] == 1 else f"{row.figures['ranks']} ranks"
            cells[f"{ranks}, ms"] = _cell(row, "ms")
            cells[f"Arithmetic alone, {ranks}"] = _cell(row, "arithmetic_ms")
        cells["Worst row"] = scientific(max(row.figures.get("worst_row", 0) for row in own))
        yield cells, own


def endurance_cells(row: Row) -> Cells:
    return {
        "Calls": row.work,
        "s": _cell(row, "s", ".0f"),
        "Host MB": _cell(row, "host_mb", ",.1f"),
        "Python objects": _cell(row, "objects", ","),
        "Tensors' MB": _cell(row, "allocated_mb", ",.1f"),
        "Reserved MB": _cell(row, "reserved_mb", ",.1f"),
        "Other GPU MB": _cell(row, "other_gpu_mb", ",.1f"),
        "Kernels": _cell(row, "kernels", "d"),
    }


def thread_cells(row: Row) -> Cells:
    times = {"1 thread" if count == "1" else count: _cell(row, count) for count in row.figures}
    return {"Work": row.work} | times


def gallery_cells(ours: Row, peer: Row | None) -> Cells:
    cells = [ours.work.split()[0], _cell(ours, "points", ",")]
    for name in ("ms", "gradients_ms"):
        has_both = name in ours.figures and peer and name in peer.figures
        is_refused = name not in ours.figures and GALLERY[cells[0]].has_gradients
        cells += ["refused" if is_refused else _cell(ours, name), _ratio(ours, peer, name, _rough) if has_both else ""]
    return dict(zip(GALLERY_TITLES, [*cells, _cell(ours, "first_s", ".1f")], strict=True))


def _gallery(rows: Rows) -> Iterator[Line]:
    """The formulas and sizes with the least ratios, with or without gradients."""
    pairs = [
        (row, rows[row.work, "keops"])
        for row in rows.values()
        if row.program == "redux" and (row.work, "keops") in rows
    ]

    def least_ratio(pair: tuple[Row, Row]) -> float:
        ours, peer = (row.figures for row in pair)
        return min(peer[name] / ours[name] for name in ("ms", "gradients_ms") if name in ours and name in peer)

    for pair in sorted(pairs, key=least_ratio)[:_SLOWEST_FORMULAS]:
        cells = gallery_cells(*pair)
        yield {title: cells[title] for title in GALLERY_TITLES[:-1]}, pair


def _each_row(cells: Callable[[Row], Cells], rows: Rows) -> Iterator[Line]:
    return ((cells(row), [row]) for row in rows.values())


def _milliseconds(value: float) -> str:
    return f"{value:,.0f} ms" if value >= 100 else f"{value:.3g} ms"


def _rough(ratio: float) -> str:
    """Two digits, or three where the second would say too little."""
    return f"{ratio:.{0 if ratio >= 10 else 1 if ratio >= 1.2 else 2}f}"


def _headlines(titles: dict[str, str], offered: list[Workload], rows: Rows) -> Iterator[Line]:
    peers = {workload.label: workload.peer for workload in offered}
    for work, title in titles.items():
        ours, peer = rows[work, "redux"], rows[work, peers[work]]
        cells = {"Job": title, "redux": _cell(ours, "ms", _milliseconds)}
        cells["Peer"] = f"{_PEER_NAMES[peer.program]}, {_cell(peer, 'ms', _milliseconds)}"
        yield cells | {"Peer's time over ours": _ratio(ours, peer, style=_rough)}, [ours, peer]


def _headline_libraries(rows: Rows) -> Iterator[Line]:
    for work, title in _HEADLINE_LIBRARIES.items():
        ours, peer = rows[work, "redux"], rows[work, "keops"]
        cells = {"Step": title, "On redux": _cell(ours, "ms", _milliseconds)}
        cells["On PyKeOps"] = _cell(peer, "ms", _milliseconds)
        cells["Ratio"] = _ratio(ours, peer, style=_rough)
        yield cells, [ours, peer]


_SENSITIVE_FORMULAS = {
    "gauss-d64-narrow": "`exp(-30 * sqdist) @ b`",
    "gauss-d64-cut": "`((sqdist < 1.2) * exp(-sqdist)) @ b`",
    "gauss-d64-classes": "`exp(-sqdist) @ one_hot`, for ten classes",
    "softmin-d64-sharp": "softmin with 0.005 in the place of 0.05",
    "softmin-d64-sharp-grad": "the same, with the gradient",
    "moments-d64": "Σ `exp(-sqdist) * (x - y) ** 2`, as in a lengthscale's gradient",
}
_SLOWEST_FORMULAS = 6
_PEER_NAMES = {
    "keops": "PyKeOps",
    "jz-tree": "jz-tree",
    "flashlib-fp16": "FlashLib in fp16",
    "flash-kmeans-fp16": "flash-kmeans in fp16",
    "flash-sinkhorn-tf32": "flash-sinkhorn in tf32",
    "torch-sdpa": "PyTorch's attention",
    "torch-fp32": "dense PyTorch",
    "scipy-kdtree": "SciPy's k-d tree",
    "scipy-kdtree-pairs": "SciPy's k-d tree",
    "faiss": "Faiss",
}
_HEADLINES_GPU = {
    "gauss-patches": "Gaussian kernel product, 100,000 photo patches",
    "knn-patches-fp16": "10 nearest neighbours of each of those patches",
    "embeddings-gauss": "Gaussian kernel product, 50,000 text embeddings",
    "scan-gauss-1m": "Gaussian kernel product, a million points of a simulated 3-D scan",
    "scan-knn-1m": "10 nearest neighbours of each of those points",
    "small-molecules": "Coulomb forces in 20,000 simulated molecules",
    "gauss-d64": "Gaussian kernel product, 100,000 points of noise in 64 dimensions",
    "softmin-d64": "a Sinkhorn half-step on that noise",
    "kmeans-d128": "k-means assignment, a million points of noise to 4,096 centres",
    "gauss-d96-n2000": "Gaussian kernel product, only 2,000 points",
    "attention-f16": "attention in fp16, 16 heads of 8,192 tokens",
}
_HEADLINES_CPU = {
    "flower-gauss": "Gaussian kernel product, 10,000 photo patches",
    "scan-knn-30k": "10 nearest neighbours, 30,000 points of a simulated 3-D scan",
    "scan-radius-100k": "radius graph, 100,000 such points",
    "knn-d64-k10": "10 nearest neighbours, 10,000 points of noise in 64 dimensions",
}
_HEADLINE_LIBRARIES = {
    "geomloss-d64": "GeomLoss's Sinkhorn loss, 64 features",
    "gpytorch-d64": "GPyTorch's marginal likelihood, 64 features",
    "multiscale-d3": "GeomLoss's multiscale Sinkhorn loss, 3 features",
    "multiscale-d3-million": "the same with a million points",
}

GALLERY_TITLES = ["Formula", "Points", "ms", "Ratio", "With gradients, ms", "Their ratio", "First s"]
_TIME = ["Work", "ms", "Error"]
_ROW_ERRORS = ["Worst row", "Dense"]
_COSTS = ["Extra MB", "× inputs", "Of floor", "First s"]
_PEER = ["Peer", "Peer's ms", "Peer's error", "Ratio", "Target"]
WORKLOAD_TITLES = [*_TIME, *_ROW_ERRORS, *_COSTS, *_PEER]
_COMPARED = ["Extra MB", *_PEER[:-1]]
_OF_SUMS, _OF_SEARCHES = _TIME + _ROW_ERRORS + _COMPARED, _TIME + _COMPARED

# Each table's name in the pages' markers: the benchmark whose file it reads, and the function that makes its lines.
TABLES: dict[str, tuple[str, Callable[[Rows], Iterable[Line]]]] = {
    "skipping": ("gpu", partial(_workloads, workloads.SKIPPING, _OF_SUMS)),
    "cells": ("gpu", partial(_workloads, workloads.CELLS, _OF_SUMS)),
    "graphs": ("gpu", partial(_workloads, workloads.GRAPHS, _OF_SEARCHES)),
    "sums": ("gpu", partial(_workloads, workloads.SUMS, _OF_SUMS)),
    "training": ("gpu", partial(_workloads, workloads.TRAINING, _OF_SUMS)),
    "sensitive-sums": ("gpu", partial(_workloads, workloads.SENSITIVE_SUMS, ["Work", "Is", "ms", *_ROW_ERRORS])),
    "searches": ("gpu", partial(_workloads, workloads.SEARCHES, _OF_SEARCHES)),
    "cliffs": ("gpu", partial(_workloads, workloads.CLIFFS, _OF_SUMS)),
    "engines": ("gpu", _engines),
    "cpu": ("cpu", partial(_workloads, workloads.CPU, _OF_SUMS)),
    "threads": ("threads", partial(_each_row, thread_cells)),
    "gallery-gpu": ("gallery-gpu", _gallery),
    "gallery-cpu": ("gallery-cpu", _gallery),
    "features": ("features", _features),
    "hard-sums": ("hard-sums", _hard_sums),
    "hard-searches": ("hard-searches", _hard_searches),
    "libraries": ("libraries", _libraries),
    "streaming": ("streaming", partial(_each_row, streaming_cells)),
    "ranks": ("ring", _ranks),
    "endurance": ("endurance", partial(_each_row, endurance_cells)),
    "headlines-gpu": ("gpu", partial(_headlines, _HEADLINES_GPU, workloads.GPU)),
    "headlines-cpu": ("cpu", partial(_headlines, _HEADLINES_CPU, workloads.CPU)),
    "headline-libraries": ("libraries", _headline_libraries),
}


def table(name: str, folder: Path) -> str:
    """The table in Markdown, without the columns that are empty throughout, and its caption."""
    benchmark, make_lines = TABLES[name]
    lines = list(make_lines(store.read(folder / f"{benchmark}.jsonl")))
    titles = list(dict.fromkeys(title for cells, _ in lines for title in cells))
    titles = [title for title in titles if any(cells.get(title) for cells, _ in lines)]
    body = [markdown_row(*(cells.get(title, "") for title in titles)) for cells, _ in lines]
    caption = _caption([row for _, rows in lines for row in rows if row])
    return "\n".join([markdown_header(*titles), *body, "", caption])


def _caption(rows: list[Row]) -> str:
    """The devices, versions and notes of these rows. If the devices differ, it says which program ran on which."""
    devices = list(dict.fromkeys(row.device for row in rows))
    sentences = []
    for device in devices:
        own = [row for row in rows if row.device == device]
        programs = ", ".join(dict.fromkeys(row.program for row in own))
        named = dict.fromkeys(version for row in own for version in row.versions)
        versions = ", ".join(sorted(named, key=lambda version: not version.startswith("redux")))
        sentences.append(f"{device}: {versions}." if len(devices) == 1 else f"{device} for {programs}: {versions}.")
    sentences += dict.fromkeys(row.note for row in rows if row.note)
    return f"<sub>{' '.join(sentences)}</sub>"


def render(page: str, folder: Path) -> str:
    """The page's text, with a fresh table between each pair of markers."""
    return _MARKED.sub(lambda found: f"{found[1]}{table(found[2], folder)}\n{found[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="files from --save, to merge into benchmarks/results first")
    arguments = parser.parse_args()
    names = sorted({f"{benchmark}.jsonl" for benchmark, _ in TABLES.values()})
    for path in arguments.files:
        if path.name not in names or not path.is_file():
            parser.error(f"{path} is not a benchmark's file: those are named {', '.join(names)}")
    for path in arguments.files:
        store.save(store.FOLDER, path.stem, store.read(path).values())
    for page in PAGES:
        page.write_text(render(page.read_text(encoding="utf-8"), store.FOLDER), encoding="utf-8")


if __name__ == "__main__":
    main()
