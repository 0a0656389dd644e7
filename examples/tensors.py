"""Fit a tensor where it lies, on a GPU if there is one, and take a gradient through the fit."""

import torch
from sklearn.datasets import load_digits

import anypca

device = "cuda" if torch.cuda.is_available() else "cpu"
x = torch.tensor(load_digits().data, dtype=torch.float32, device=device, requires_grad=True)

model = anypca.fit(x, 8)
scores = model.transform(x)
print(f"Scores: {tuple(scores.shape)}, {scores.dtype} on {scores.device}")

# Three of the pixels are always 0, which makes the gradient of torch.linalg.svd NaN.
(model.inverse_transform(scores) - x).square().mean().backward()
assert x.grad.isfinite().all()
print(f"The gradient of the reconstruction error has norm {x.grad.norm():.4f}")
