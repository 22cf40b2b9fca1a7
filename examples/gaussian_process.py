"""A Gaussian process through GPyTorch, whose KeOps kernels run on redux: predict the progression of diabetes.

Run `python gaussian_process.py`, with gpytorch installed. It writes gaussian_process.png in the current folder.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_diabetes

import redux

redux.install_as_pykeops()  # GPyTorch looks for PyKeOps once, when it is imported

import gpytorch  # noqa: E402

STEPS, FIRST_LENGTH = 30, 3.0

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
diabetes = load_diabetes()
x, y = (torch.tensor((a - a.mean(0)) / a.std(0), device=device).float() for a in (diabetes.data, diabetes.target))
train, test = slice(None, 342), slice(342, None)


class Model(gpytorch.models.ExactGP):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(x[train], y[train], gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.keops.RBFKernel(ard_num_dims=x.shape[1]))

    def forward(self, points: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(points.new_zeros(len(points)), self.kernel(points))


model = Model().to(device)
model.kernel.base_kernel.lengthscale = FIRST_LENGTH
evidence = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.5)

# Below these two sizes, by default 800 and 512 points, GPyTorch stores its matrices and does not reduce them lazily.
settings = gpytorch.settings
with settings.max_cholesky_size(10), settings.max_eager_kernel_size(10), settings.eval_cg_tolerance(1e-5):
    for _ in range(STEPS):
        optimiser.zero_grad()
        (-evidence(model(x[train]), y[train])).backward()
        optimiser.step()
    with torch.no_grad():
        prediction = model.likelihood(model.eval()(x[test]))
        mean, deviation = prediction.mean, prediction.stddev

lengths = model.kernel.base_kernel.lengthscale.detach()[0]
scale, noise = model.kernel.outputscale.item(), model.likelihood.noise.item()
explained = 1 - ((mean - y[test]).square().mean() / y[test].var(correction=0)).item()
covered = ((mean - y[test]).abs() < 1.96 * deviation).float().mean().item()
print(f"signal variance {scale:.2f}, noise variance {noise:.2f}")
print(f"on {len(mean)} unseen patients, R² is {explained:.2f}, and the 95% intervals hold {covered:.0%}")

centre, margin, observed = torch.stack([mean, 1.96 * deviation, y[test]])[:, mean.argsort()].cpu()
figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), width_ratios=[2, 1], layout="constrained")
left.fill_between(range(len(mean)), centre - margin, centre + margin, alpha=0.2, label="95% interval")
left.plot(centre, label="predicted")
left.plot(observed, "k.", label="observed")
left.set(xlabel="unseen patients, in order of prediction", ylabel="progression after a year, standardised")
left.legend()
right.barh(diabetes.feature_names, 1 / lengths.cpu())
right.set(xlabel="relevance: 1 / length scale", ylabel="feature (s1 to s6: blood serum)")
figure.savefig("gaussian_process.png")
