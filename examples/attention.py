"""Attention with a custom score: denoise a photograph, each pixel attending to all the pixels that look like it.

Run `python attention.py`. It writes attention.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_sample_image

from redux import Vi, Vj

SIDE, PATCH, NOISE = 96, 5, 0.1
TEMPERATURE, REACH = 0.005, 6.0  # of the patches' mean squared difference, and in pixels

device = "cuda" if torch.cuda.is_available() else "cpu"
clean = torch.tensor(load_sample_image("china.jpg")[40 : 40 + SIDE, 130 : 130 + SIDE], device=device) / 255
noisy = clean + NOISE * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(device)

# A pixel's query and key are both the patch around it, and its value is its colour.
padded = torch.nn.functional.pad(noisy.permute(2, 0, 1), [PATCH // 2] * 4, mode="reflect")
patches = torch.nn.functional.unfold(padded, PATCH).T
positions = torch.cartesian_prod(torch.arange(SIDE), torch.arange(SIDE)).to(device, torch.float32)

# In place of a dot product: how much more two patches differ than noise explains, and how far apart they lie.
mismatch = (Vi(patches).sqdist(Vj(patches)) / patches.shape[1] - 2 * NOISE**2).relu()
scores = -mismatch / TEMPERATURE - (Vi(positions) - Vj(positions)).norm2() / REACH
denoised = scores.sumsoftmaxweight(Vj(noisy.reshape(-1, 3)), dim=1).reshape(clean.shape)

before, after = (-10 * (image - clean).square().mean().log10().item() for image in (noisy, denoised))
print(f"attention over {len(patches):,} × {len(patches):,} pairs took the PSNR from {before:.1f} to {after:.1f} dB")

# One row of the matrix is small enough to store.
row, column = 40, 48
weights = scores[row * SIDE + column, :].to_dense().softmax(1).reshape(SIDE, SIDE)
panels = {
    "Photograph": clean,
    f"Noisy: {before:.1f} dB": noisy,
    f"Denoised: {after:.1f} dB": denoised,
    "Ringed pixel's weights (√)": weights.sqrt(),
}
figure, axes = plt.subplots(1, 4, figsize=(10.4, 3), layout="constrained")
for axis, (title, image) in zip(axes, panels.items(), strict=True):
    axis.imshow(image.clamp(0, 1).cpu(), cmap="magma")
    axis.plot(column, row, "o", color="lime", fillstyle="none", markersize=9)
    axis.set(title=title, xticks=[], yticks=[])
figure.savefig("attention.png", bbox_inches="tight")
