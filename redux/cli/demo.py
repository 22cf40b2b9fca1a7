"""`python -m redux demo`: two jobs on real data, each checked against float64."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..lazytensor import LazyTensor, Vi, Vj
from . import samples

_NEIGHBOURS = 5
_TOLERANCE = 1e-5
_CHECKED_ROWS = 256


def main() -> bool:
    """Runs and reports both jobs, on the GPU if there is one. Returns whether both results are right."""
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    print("redux on", torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU")
    results = [_classify_digits(device), _smooth_patches(device)]
    print("All results are right." if all(results) else "A result is WRONG.")
    return all(results)


def _classify_digits(device: torch.device) -> bool:
    images, labels = (tensor.to(device) for tensor in samples.digits())
    queries, known = images[::2], images[1::2]
    square = Vi(queries).sqdist(Vj(known))
    neighbours, seconds = _timed(lambda: square.argKmin(_NEIGHBOURS, dim=1), device)

    exact = samples.exact_distances(queries, known).sort(stable=True).indices[:, :_NEIGHBOURS]
    wrong = int((neighbours != exact).sum())
    accuracy = (labels[1::2][neighbours].cpu().mode(1).values == labels[::2].cpu()).double().mean()
    print(f"\nDigits: the {_NEIGHBOURS} nearest of {len(known)} images for each of {len(queries)} others, D = 64")
    print(f"  engine {_engine(square, device, 'argKmin', K=_NEIGHBOURS)}, time {seconds * 1e3:.2f} ms")
    print(f"  error: {wrong} neighbours differ from float64's; {accuracy:.1%} of the digits are classified correctly")
    return wrong == 0


def _smooth_patches(device: torch.device) -> bool:
    patches = samples.photo_patches(50_000 if device.type == "cuda" else 4_000, device)
    radius = samples.neighbourhood_radius(patches)
    brightness = patches.mean(1, keepdim=True)
    kernel: LazyTensor = (-Vi(patches).sqdist(Vj(patches)) / radius**2).exp()
    product, seconds = _timed(lambda: kernel @ brightness, device)

    exact = (-((samples.exact_distances(patches[:_CHECKED_ROWS], patches) / radius) ** 2)).exp() @ brightness.double()
    error = ((product[:_CHECKED_ROWS] - exact).norm() / exact.norm()).item()
    print(f"\nPhoto patches: a Gaussian kernel product over {len(patches):,} × {len(patches):,} pairs, D = 147")
    print(f"  engine {_engine(kernel * Vj(brightness), device)}, time {seconds * 1e3:.2f} ms")
    print(f"  error: {error:.1e} against float64 on {_CHECKED_ROWS} rows (at most {_TOLERANCE:.0e})")
    return bool(error <= _TOLERANCE)


def _engine(formula: LazyTensor, device: torch.device, *arguments: Any, **options: Any) -> str:
    return formula.explain(*arguments, backend="GPU" if device.type == "cuda" else "CPU", **options).engine


def _timed(call: Callable[[], Tensor], device: torch.device) -> tuple[Tensor, float]:
    """The result and the seconds of a second call, since the first one compiles."""
    synchronize = torch.get_device_module(device).synchronize
    call()
    synchronize()
    start = time.perf_counter()
    result = call()
    synchronize()
    return result, time.perf_counter() - start
