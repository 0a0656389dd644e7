"""Self-supervised learning on the digits: two views of an image are pulled together.

With nothing else in the loss, the easiest answer is one embedding for all images. Whitening the
embeddings, with gradients through the batch's statistics, rules that out.
"""

import torch
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import anypca

digits = load_digits()
images = torch.tensor(digits.images / 16, dtype=torch.float32)
train, test, train_labels, test_labels = train_test_split(images, digits.target, random_state=0)


def view(batch):
    kept = torch.rand_like(batch) > 0.2
    return batch * kept + 0.2 * torch.randn_like(batch)


def run(name, head):
    torch.manual_seed(0)
    layers = [
        torch.nn.Flatten(),
        torch.nn.Linear(64, 128),
        torch.nn.ReLU(),
        torch.nn.Linear(128, 16),
    ]
    net = torch.nn.Sequential(*layers, head)
    optimiser = torch.optim.Adam(net.parameters(), lr=3e-3)
    for _ in range(600):
        batch = train[torch.randint(len(train), (256,))]
        first, second = net(torch.cat([view(batch), view(batch)])).chunk(2)
        optimiser.zero_grad()
        (first - second).square().mean().backward()
        optimiser.step()
    with torch.no_grad():
        seen, unseen = net.eval()(train), net(test)
    accuracy = LogisticRegression(max_iter=1000).fit(seen, train_labels).score(unseen, test_labels)
    print(
        f"{name}: spread of the embeddings {unseen.std(0).mean():.3f}, linear probe {accuracy:.0%}"
    )


run("Without whitening", torch.nn.Identity())
run("With nn.Whiten", anypca.nn.Whiten(16))
