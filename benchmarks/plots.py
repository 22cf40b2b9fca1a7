"""Draw times against a size, on logarithmic axes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

Times = Mapping[str, Sequence[float]]  # each program's milliseconds, or NaN for a size that it has not run


def against_sizes(panels: Mapping[str, Times], unit: str, sizes: Sequence[int], path: Path) -> None:
    """One panel for each title, side by side."""
    drawing = Figure(figsize=(3 + 4 * len(panels), 4), layout="constrained")
    for axes, (title, times) in zip(drawing.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        for name, series in times.items():
            axes.loglog(sizes, series, marker="o", label=name)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
        axes.set_xticks([], minor=True)
        axes.set(xlabel=unit, ylabel="milliseconds", title=title)
        axes.grid(alpha=0.3)
        axes.legend()
    with rc_context({"svg.fonttype": "none"}):
        drawing.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
