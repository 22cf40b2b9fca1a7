"""Real data for the demo and the benchmarks, from what ships with scikit-learn."""

import torch
from torch import Tensor


def digits() -> tuple[Tensor, Tensor]:
    """The 1,797 images of 8 × 8 pixels in the UCI set of handwritten digits, and their labels."""
    from sklearn.datasets import load_digits

    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images, dtype=torch.float32), torch.tensor(labels)


def photo_patches(count: int, device: torch.device, name: str = "china.jpg", side: int = 7) -> Tensor:
    """Random patches of a photograph. The sky of china.jpg gives many pairs that are close, and far from the centre."""
    from sklearn.datasets import load_sample_image

    photo = torch.tensor(load_sample_image(name), dtype=torch.float32) / 255
    patches = photo.unfold(0, side, 1).unfold(1, side, 1)
    height, width = patches.shape[:2]
    chosen = torch.randperm(height * width, generator=torch.Generator().manual_seed(0))[:count]
    return patches[chosen // width, chosen % width].flatten(1).to(device)


def exact_distances(x: Tensor, y: Tensor) -> Tensor:
    """All the distances (M, N) in float64, from differences, so that close points lose no digits."""
    return torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")


def neighbourhood_radius(points: Tensor, neighbour: int = 100) -> float:
    """The median distance to the `neighbour`-th nearest point, from a sample of 128 points."""
    sample, k = points[:: max(len(points) // 128, 1)], min(neighbour, len(points))
    radii = [exact_distances(rows, points).topk(k, largest=False).values[:, -1] for rows in sample.split(16)]
    return torch.cat(radii).median().item()
