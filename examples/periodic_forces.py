"""Cool a gas of Lennard-Jones atoms in a periodic box until it freezes into a web of crystals, and list their bonds.

Run `python periodic_forces.py`. It writes periodic_forces.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.collections import LineCollection

import redux
from redux import Vi, Vj

device = "cuda" if torch.cuda.is_available() else "cpu"
SIDE, SPACING = 70, 1.5  # the atoms start on a square grid. Lengths are in units of an atom's diameter
BOX, CUTOFF, BOND = SIDE * SPACING, 2.5, 1.4
STEPS, STEP, TEMPERATURE = 1000, 0.015, 0.2


def forces_on(atoms: torch.Tensor) -> torch.Tensor:
    """Written over all pairs, by their nearest images. redux skips those that are far past the cutoff."""
    gaps = (Vi(atoms) - Vj(atoms)).mod(BOX, -BOX / 2)
    squares = gaps.sqnorm2()
    strengths = (48 / squares**7 - 24 / squares**4).where((squares > 0) & (squares <= CUTOFF**2), 0)
    return (strengths * gaps).sum(dim=1)


random = torch.Generator().manual_seed(0)
atoms = SPACING * torch.cartesian_prod(*[torch.arange(SIDE, device=device) + 0.5] * 2)
velocities = torch.randn(atoms.shape, generator=random).to(device)
for _ in range(STEPS):
    velocities += STEP * forces_on(atoms)
    velocities *= (TEMPERATURE / velocities.square().mean()).sqrt()  # takes away the heat of condensation
    atoms = (atoms + STEP * velocities) % BOX
forces = forces_on(atoms)

# The same pairs as a list, as a neural potential would take them. The energy's gradient gives the forces again.
positions = atoms.clone().requires_grad_()
pairs = redux.radius(positions, positions, CUTOFF, exclude_self=True, box=BOX)
energy = (4 / pairs.distances**12 - 4 / pairs.distances**6).sum() / 2  # each pair is listed both ways
(gradient,) = torch.autograd.grad(energy, positions)
mismatch = ((forces + gradient).norm() / forces.norm()).item()

bonds = redux.radius(atoms, atoms, BOND, exclude_self=True, box=BOX)
counts = bonds.offsets.diff()
frozen = (counts == 6).float().mean().item()
print(f"{len(atoms):,} atoms: {frozen:.0%} have a crystal's six bonds, and the two forces differ by {mismatch:.0e}")

figure, (whole, corner) = plt.subplots(1, 2, figsize=(9, 4.3), layout="constrained")
dots = whole.scatter(*atoms.cpu().T, c=counts.cpu(), s=5, linewidths=0, cmap=plt.get_cmap("viridis_r", 7))
dots.set_clim(-0.5, 6.5)
figure.colorbar(dots, label="bonds")
whole.set(title="The box", xlim=(0, BOX), ylim=(0, BOX), aspect=1, xticks=[], yticks=[])

# Shifting by half the box brings its four corners together.
shifted = (atoms.cpu() + BOX / 2) % BOX - BOX / 2
is_near = shifted.abs().amax(1) < 12
edges = bonds.edge_index.cpu()
segments = shifted[edges[:, is_near[edges].all(0)].T].tolist()
corner.add_collection(LineCollection(segments, colors="0.7", linewidths=1))
corner.scatter(*shifted[is_near].T, s=12, color="0.2", zorder=2)
corner.quiver(*shifted[is_near].T, *forces.cpu()[is_near].T, color="crimson", scale=330, width=0.004, zorder=3)
corner.axhline(0, color="tab:blue", linestyle="--")
corner.axvline(0, color="tab:blue", linestyle="--")
corner.set(title="Bonds and forces where its corners meet", xlim=(-9, 9), ylim=(-9, 9), aspect=1, xticks=[], yticks=[])
figure.savefig("periodic_forces.png")
