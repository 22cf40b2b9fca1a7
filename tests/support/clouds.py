"""Data with structure, on which an expanded square or a shared scale loses digits. Each gives (points, features)."""

import torch


def clusters(spread):
    return lambda n, d: torch.randn(n, d) + spread * torch.randn(5, d)[torch.randint(5, (n,))]


def with_some(change):
    """Noise, with a tenth of the points changed."""

    def cloud(n, d):
        points = torch.randn(n, d)
        return torch.where(torch.rand(n, 1) < 0.1, change(points), points)

    return cloud


CLOUDS = {
    "noise": torch.randn,
    "offset": lambda n, d: torch.randn(n, d) + 100,
    **{f"clusters-{spread}": clusters(spread) for spread in (1.5, 3, 5, 10, 30, 100)},
    "twins": lambda n, d: torch.randn(n // 3 + 1, d)[torch.randint(n // 3 + 1, (n,))] + 1e-3 * torch.randn(n, d),
    "duplicates": lambda n, d: torch.randn(n // 9 + 1, d)[torch.randint(n // 9 + 1, (n,))],
    "far-points": with_some(lambda points: 30 * points),
    "padding": with_some(lambda points: torch.full_like(points, 1e4)),
    "heavy-tails": lambda n, d: (
        torch.randn(n, d) / torch.rand(n, d).clamp(min=1e-3).sqrt() / torch.rand(n, 1).add(0.05)
    ),
    "sparse": lambda n, d: torch.rand(n, d) * (torch.rand(n, d) < 0.15) + torch.eye(d)[torch.randint(d, (n,))],
    "mixed-units": lambda n, d: torch.randn(n, d) * 10 ** (4 * torch.rand(d) - 3),
    "sheet": lambda n, d: torch.randn(n, 2) @ torch.randn(2, d) + 1e-2 * torch.randn(n, d),
    "curve": lambda n, d: (9 * torch.rand(n, 1) * torch.rand(d)).sin(),
}
