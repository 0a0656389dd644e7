"""Train a small network on digits, through a whitening PCA layer."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import anypca

torch.manual_seed(0)
X, y = load_digits(return_X_y=True)
parts = train_test_split((X / 16).astype("float32"), y, random_state=0)
train_x, test_x, train_y, test_y = map(torch.tensor, parts)

network = torch.nn.Sequential(
    torch.nn.Linear(64, 128),
    torch.nn.ReLU(),
    # ZCA keeps the coordinates, so the next layer is not upset when components change places.
    anypca.nn.PCA(128, 40, whiten="zca", momentum=0.1, refresh_every=5),
    torch.nn.Linear(128, 10),
)
optimiser = torch.optim.Adam(network.parameters(), lr=3e-3)
for _ in range(20):
    for rows in torch.randperm(len(train_x)).split(64):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(train_x[rows]), train_y[rows]).backward()
        optimiser.step()

accuracy = (network.eval()(test_x).argmax(1) == test_y).float().mean()
print(f"Test accuracy: {accuracy:.1%}")
assert accuracy > 0.95
