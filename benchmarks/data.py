"""The data of the workloads."""

from collections.abc import Callable

import torch
from platformdirs import user_cache_path
from torch import Tensor

from redux.cli import samples

Data = tuple[Tensor, ...]  # a formula's arguments; the first holds the row points, as (..., rows, features)
Maker = Callable[[torch.device], Data]

POINTS = 100_000
_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def noise(points: int, features: int, device: torch.device) -> Tensor:
    return torch.randn(points, features, device=device).div_(features**0.5)


def clouds(features: int, rows: int, columns: int, width: int = 0, dtype: torch.dtype = torch.float32) -> Maker:
    """Row points and column points. With a `width`, also a signal of that many features on the columns."""

    def make(device: torch.device) -> Data:
        x, y = noise(rows, features, device), noise(columns, features, device)
        signal = [torch.randn(len(y), width, device=device)] if width else []
        return tuple(tensor.to(dtype) for tensor in (x, y, *signal))

    return make


def scan(points: int, device: torch.device, seed: int = 0) -> Tensor:
    """A rippled torus as a scanner sees it: ten times denser on one side, noisy, and with one point in 1,000 astray."""
    generator = torch.Generator(device).manual_seed(seed)
    along, around, astray = torch.rand(3, points, generator=generator, device=device)
    along, around = 2 * torch.pi * (10**along - 1) / 9, 2 * torch.pi * around
    tube = 0.35 + 0.05 * (7 * along + seed).sin() * (5 * around).cos()
    reach = 1 + tube * around.cos()
    surface = torch.stack([reach * along.cos(), reach * along.sin(), tube * around.sin()], 1)
    blur = torch.where(astray < 1e-3, 0.3, 1e-3)[:, None]
    return surface + blur * torch.randn(points, 3, generator=generator, device=device)


def one_scan(points: int) -> Maker:
    return lambda device: against_itself(scan(points, device), 100)


def two_scans(points: int) -> Maker:
    """With a random potential on the columns."""
    return lambda device: (scan(points, device), scan(points, device, 1), torch.randn(points, 1, device=device))


def pixels(device: torch.device) -> Data:
    """The places and colours of 270,000 pixels of china.jpg, shuffled, as a bilateral filter takes them."""
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image("china.jpg"), dtype=torch.float32, device=device)
    places = torch.cartesian_prod(*(torch.arange(size, device=device) for size in photo.shape[:2]))
    points = torch.cat([places, photo.flatten(0, 1)], 1)
    return against_itself(points[torch.randperm(len(points), device=device)[:270_000]], 100)


def batches(count: int, points: int, features: int) -> Maker:
    whole = clouds(features, count * points, count * points, 1)
    return lambda device: tuple(torch.unflatten(tensor, 0, (-1, points)) for tensor in whole(device))


def against_itself(points: Tensor, neighbour: int | None = None) -> Data:
    """The points as rows and as columns, and a signal. With `neighbour=k`, the median k-th neighbour is put at 1."""
    points = points / samples.neighbourhood_radius(points, neighbour) if neighbour else points
    return points, points, torch.randn(len(points), 1, device=points.device)


def patches(device: torch.device) -> Data:
    return against_itself(samples.photo_patches(POINTS, device), 100)


def flower(points: int) -> Maker:
    return lambda device: against_itself(samples.photo_patches(points, device, "flower.jpg", 5), 100)


def clusters(device: torch.device, points: int | None = None) -> Data:
    centres, own = 100 * noise(10, 64, device), noise(points or POINTS, 64, device)
    return against_itself(centres[torch.randint(10, (len(own),))] + own, 100)


def far_clusters(points: int) -> Maker:
    def make(device: torch.device) -> Data:
        normal = noise(points, 48, torch.device("cpu")) * 48**0.5
        return against_itself(HARD["far-clusters"](normal).to(device), 100)

    return make


def embeddings(device: torch.device) -> Data:
    """A small language model's last hidden states. They are computed once, and kept in the user's cache as float16."""
    path = user_cache_path("redux-benchmarks", ensure_exists=True) / "embeddings.pt"
    if not path.exists():
        torch.save(_hidden_states(device).half().cpu(), path)
    return against_itself(torch.load(path).to(device).float(), 100)


def _hidden_states(device: torch.device, count: int = 50_000, length: int = 125) -> Tensor:
    """Those of the first tokens of Python's language reference, read in passages of `length`."""
    from pydoc_data.topics import topics

    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(_MODEL)(" ".join(topics.values()), return_tensors="pt").input_ids[0, :count]
    model = AutoModel.from_pretrained(_MODEL).to(device)
    with torch.no_grad():
        return torch.cat(
            [model(part).last_hidden_state.flatten(0, 1) for part in tokens.view(-1, length).to(device).split(20)]
        )


def with_lengthscales(make: Maker) -> Maker:
    def extended(device: torch.device) -> Data:
        x, *others = make(device)
        return x, *others, 0.5 + torch.rand(x.shape[-1], device=device)

    return extended


def groups(count: int) -> Maker:
    """Groups of 11 to 29 points, and a signal. A point's last feature is its group, and the last tensor their ends."""

    def make(device: torch.device) -> Data:
        sizes = torch.randint(11, 30, (count,), device=device)
        labels = torch.arange(count, device=device).repeat_interleave(sizes)
        points = torch.column_stack([torch.randn(len(labels), 3, device=device), labels])
        return *against_itself(points), sizes.cumsum(0)

    return make


def classes(device: torch.device) -> Data:
    x, y = clouds(64, POINTS, POINTS)(device)
    return x, y, torch.eye(10, device=device)[torch.randint(10, (len(y),))]


def heads(dtype: torch.dtype, device: torch.device) -> Data:
    return tuple(torch.randn(3, 16, 8192, 64, device=device, dtype=dtype))


def unit_vectors(device: torch.device) -> Data:
    return tuple(torch.nn.functional.normalize(t) for t in clouds(100, 10_000, 1_000_000)(device))


def quantised(make: Maker, dtype: torch.dtype) -> Maker:
    """The same points as bytes that span 0 to 255, or for `torch.bool` as their signs."""

    def convert(points: Tensor) -> Tensor:
        return points > 0 if dtype == torch.bool else (128 + 40 * points / points.std()).clamp(0, 255).to(dtype)

    return lambda device: tuple(map(convert, make(device)))


def half_space(device: torch.device) -> Data:
    """Points whose first coordinate is positive, as the hyperbolic metric needs."""
    return tuple(torch.cat([t[:, :1].abs() + 0.1, t[:, 1:]], 1) for t in clouds(64, POINTS, POINTS)(device))


# Ways to reshape a standard normal cloud so that an expanded square loses its digits, or its range.
HARD: dict[str, Callable[[Tensor], Tensor]] = {
    "plain": lambda z: z,
    "offset": lambda z: z + 1e4,
    "far-clusters": lambda z: z + 300 * torch.randn_like(z[:7])[torch.arange(len(z)) % 7],
    "near-duplicates": lambda z: z[torch.arange(len(z)) % (len(z) // 4)] + 1e-3 * torch.randn_like(z),
    "thin-sheet": lambda z: torch.randn(len(z), 2) @ torch.randn_like(z[:2]) + 1e-3 * z,
    "mixed-units": lambda z: z * torch.logspace(-3, 4, z.shape[1]),
    "one-outlier": lambda z: z.index_fill(0, torch.tensor(len(z) - 1), 1e6),
    "tiny": lambda z: 1e-9 * z,
    "huge": lambda z: 1e9 * z,
    "sorted-line": lambda z: torch.outer(torch.linspace(0, 100, len(z)), torch.randn_like(z[0])) + 0.01 * z,
}
# Ways to reshape such a cloud so that many of a point's neighbours are at equal distances.
TIED: dict[str, Callable[[Tensor], Tensor]] = {
    "duplicates": lambda z: z[torch.randint(20, (len(z),))],
    "all-equal": lambda z: z[:1].repeat(len(z), 1),
}
# Ways to reshape it so that no one range of 256 values suits all its entries.
LONG_TAILED: dict[str, Callable[[Tensor], Tensor]] = {
    "heavy-tails": lambda z: z * torch.randn(3, *z.shape).square().mean(0).rsqrt(),  # Student's t, of 3 degrees
    "cauchy": lambda z: z / torch.randn_like(z),
}


def reshaped(cloud: str, features: int, rows: int) -> Maker:
    """Some random points of a cloud of those tables, against all of them."""

    def make(device: torch.device) -> Data:
        points = (HARD | TIED | LONG_TAILED)[cloud](torch.randn(POINTS, features)).to(device)
        return points[torch.randperm(POINTS)[:rows]], points

    return make
