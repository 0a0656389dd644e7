"""Time what a training loop calls, beside the same thing written by hand in torch."""

import argparse
import itertools

import torch
from timing import DEVICES, best, readable, show, show_header
from workloads import dense

import anypca


def fit_and_backward(x, k):
    def by_eigh():
        centred = x - x.mean(0)
        return torch.linalg.eigh(centred.T @ centred / (len(x) - 1))[1][:, -k:].T

    def by_svd():
        return torch.linalg.svd(x - x.mean(0), full_matrices=False).Vh[:k]

    def step(axes):
        x.grad = None
        axes().pow(4).sum().backward()

    x.requires_grad_()
    theirs = by_svd if len(x) < x.shape[1] else by_eigh
    return lambda: step(lambda: anypca.fit(x, k).components), lambda: step(theirs)


def layer(x, k, refresh_every=10**9):
    d, batches = x.shape[1], itertools.cycle(x.chunk(16))
    ours = anypca.nn.PCA(d, k, momentum=0.1, refresh_every=refresh_every, device=x.device)
    scatter, axes = x.new_zeros(d, d), x.new_ones(d, k)

    def theirs():
        centred = (rows := next(batches)) - rows.mean(0)
        scatter.addmm_(centred.T, centred, beta=0.9, alpha=0.1)
        return centred @ (torch.linalg.eigh(scatter)[1][:, -k:] if refresh_every == 1 else axes)

    for _ in range(20):
        ours(next(batches))
    return lambda: ours(next(batches)), theirs


def refreshing(x, k):
    return layer(x, k, refresh_every=1)


def evaluating(x, k, rows=None):
    ours = anypca.nn.PCA.from_model(anypca.fit(x, k))
    theirs, x = ours.to_linear().requires_grad_(False), x[:rows]
    return lambda: ours(x), lambda: theirs(x)


def one_row(x, k):
    return evaluating(x, k, rows=1)


def whitening(x, groups):
    ours, size = anypca.nn.Whiten(x.shape[1], groups, device=x.device), x.shape[1] // groups
    x.requires_grad_()

    def theirs(x):
        centred = (x - x.mean(0)).reshape(-1, groups, size).transpose(0, 1)
        values, axes = torch.linalg.eigh(centred.mT @ centred / (len(x) - 1))
        return centred @ (axes * (values[:, None] + 1e-5).rsqrt() @ axes.mT)

    return (lambda f=f: torch.autograd.grad(f(x).pow(4).sum(), x) for f in (ours, theirs))


def collecting(x, _):
    net, d = torch.nn.Sequential(torch.nn.Identity()), x.shape[1]

    def ours():
        with anypca.nn.collect(net, "0") as seen:
            for batch in x.chunk(16):
                net(batch)
        return seen["0"].mean

    def theirs():
        total, scatter = x.new_zeros(d).double(), x.new_zeros(d, d).double()
        for batch in x.chunk(16):
            total += (rows := net(batch).double()).sum(0)
            scatter.addmm_(rows.T, rows)

    return ours, theirs


#: A title, what it is set against, the function that makes both calls, and rows, columns, count.
ROWS = [
    ("Fit and backward", "autograd through `eigh`", fit_and_backward, 4096, 256, 16),
    ("Fit and backward", "autograd through `svd`", fit_and_backward, 256, 768, 32),
    ("Fit and backward", "autograd through `eigh`", fit_and_backward, 6000, 2048, 16),
    ("`nn.PCA` between refreshes", "centre, float32 `addmm_`, project", layer, 2048, 768, 64),
    ("`nn.PCA` between refreshes", "the same", layer, 128, 64, 8),
    ("`nn.PCA` refreshing at each step", "the same, and `eigh`", refreshing, 2048, 768, 64),
    ("`nn.PCA` refreshing at each step", "the same, and `eigh`", refreshing, 128, 64, 8),
    ("`nn.PCA` in eval mode", "`torch.nn.Linear`", evaluating, 2048, 768, 64),
    ("`nn.PCA` in eval mode, one row of", "`torch.nn.Linear`", one_row, 2048, 768, 64),
    ("`nn.Whiten` and backward", "float32 autograd through `eigh`", whitening, 2048, 512, 1),
    ("`nn.Whiten` and backward", "the same", whitening, 2048, 512, 16),
    ("`nn.Whiten` and backward", "the same", whitening, 256, 64, 1),
    ("`nn.collect`, 16 batches of", "float64 sum and `addmm_`", collecting, 2048, 768, 0),
    ("`nn.collect`, 16 batches of", "the same", collecting, 128, 64, 0),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the rows whose title has one of these")
    parser.add_argument("--device", choices=["torch", "torch-cuda"], default="torch")
    arguments = parser.parse_args()
    device = DEVICES[arguments.device]()
    print(device.describe(), end="\n\n")
    show_header("Call", "Against, written by hand", "anypca", "By hand", "Ratio")
    for title, against, make, n, d, count in ROWS:
        if any(word in title for word in arguments.words or [""]):
            batches = 16 if make in (layer, refreshing, collecting) else 1
            calls = make(device.put(dense(batches * n, d)), count)
            ours, theirs = (best(call, device) for call in calls)
            size = f", {'groups' if make is whitening else 'k'}={count}" * bool(count)
            times = (readable(ours), readable(theirs), f"**{theirs / ours:.2f}**")
            show(f"{title} {n} × {d}{size}", against, *times)


if __name__ == "__main__":
    main()
