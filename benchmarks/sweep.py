"""Time `auto` against our own solvers, and each interface against scikit-learn, at random."""

import argparse
import functools
import statistics
import warnings
from typing import NamedTuple

import numpy as np
import timing
import torch
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import best, once, readable, show, show_header
from workloads import counts, dense

import anypca

INTERFACES = ("fit", "PCA", "fit_transform", "transform", "nn.PCA")
SPECTRA = ("power", "power", "steep", "flat", "floor", "clusters", "sparse")
#: A direct solver is not tried where its square matrix would be this much wider than the other.
HOPELESS = 6


class Problem(NamedTuple):
    rows: int
    width: int
    wanted: int | float | None
    dtype: str
    layout: str
    spectrum: str
    scale: bool
    weighted: bool

    def __str__(self):
        flags = [self.dtype, self.layout, self.spectrum]
        flags += ["scale"] * self.scale + ["weights"] * self.weighted
        return f"{self.rows}x{self.width}, {self.wanted}, {', '.join(flags)}"


def draw(rng, cells):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    while True:
        rows, width = (int(10 ** rng.uniform(1, top)) for top in (6, 5))
        small = min(rows, width)
        if rows * width <= cells and rows * width * small <= 1500 * cells:
            break
    count = int(small ** rng.uniform(0, 1))
    wanted = pick(count, count, count, count, pick(0.5, 0.8, 0.95), None)
    dtype = pick("float32", "float32", "float64", "float64", "float16", "uint8")
    shape = pick("rows", "rows", "columns", "strided"), pick(*SPECTRA)
    return Problem(rows, width, wanted, dtype, *shape, rng.random() < 0.2, rng.random() < 0.15)


def make(problem, seed):
    n, d = problem.rows, problem.width
    if problem.spectrum == "flat":
        X = np.random.default_rng(seed).standard_normal((n, d), np.float32)
    elif problem.spectrum == "sparse":
        return counts(n, d, (0.01, 0.03, 0.1)[seed % 3], (12, 40)[seed % 2], seed)
    elif problem.spectrum == "floor":
        X = dense(n, d, decay=1.5, noise=0.1, seed=seed)
    elif problem.spectrum == "clusters":
        rng = np.random.default_rng(seed)
        X = (
            rng.standard_normal((n, d), np.float32)
            + rng.standard_normal((8, d), np.float32)[np.arange(n) % 8]
        )
    else:
        X = dense(n, d, seed=seed) if problem.spectrum == "power" else dense(n, d, "f8", 2, 0, seed)
    if problem.dtype == "uint8":
        X = (X - X.min()) * (255 / np.ptp(X))
    X = X.astype(problem.dtype, order="F" if problem.layout == "columns" else "C")
    return np.repeat(X, 2, axis=1)[:, ::2] if problem.layout == "strided" else X


def quick(call):
    return best(call, seconds=0.15, least=2)


def own_solvers(problem, fit, auto):
    """Return the time of each exact solver that might compete."""
    n, d = problem.rows, problem.width
    names = ["covariance"] * (d <= max(HOPELESS * n, 100) and d <= 6000)
    names += ["gram"] * (n <= max(HOPELESS * d, 100) and n <= 6000)
    names += ["krylov"] * (4 * fit().n_components <= min(n, d)) + ["svd"] * (n * d < 10**5)
    calls = {name: functools.partial(fit, solver=name) for name in names}
    first = {name: once(call)[0] for name, call in calls.items()}
    return {name: quick(calls[name]) if t < 3 * auto else t for name, t in first.items()}


def interfaces(problem, X, fit):
    """Return our time and scikit-learn's for each interface; none if its answer is inaccurate."""
    theirs = PCA(problem.wanted, random_state=0)
    whole = make_pipeline(StandardScaler(), theirs) if problem.scale else theirs
    ours, model = anypca.PCA(problem.wanted, scale=problem.scale), fit()
    try:
        whole.fit(X)
    except (TypeError, ValueError):  # It has no fractions or scaling for sparse data.
        return {}
    rows = X.shape[0]
    truth = model.explained_variance * (rows / (rows - 1) if problem.scale else 1)
    found = theirs.explained_variance_
    if len(found) != len(truth) or np.any(abs(found - truth) > 1e-3 * truth + 1e-12 * truth[0]):
        return {}
    rival_fit, rival_both = quick(lambda: whole.fit(X)), quick(lambda: whole.fit_transform(X))
    times = {
        "fit": (quick(fit), rival_fit),
        "PCA": (quick(lambda: ours.fit(X)), rival_fit),
        "fit_transform": (quick(lambda: ours.fit_transform(X)), rival_both),
        "transform": (quick(lambda: ours.transform(X)), quick(lambda: whole.transform(X))),
    }
    # The layer is for dense data with more rows than features.
    if problem.width <= min(rows, 2000) and problem.spectrum != "sparse":
        layer, x = anypca.nn.PCA(X.shape[1], len(truth), scale=problem.scale), torch.from_numpy(X)
        times["nn.PCA"] = (quick(lambda: layer(x)), rival_both)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cells", type=float, default=3e7, help="the most cells in a problem")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    timing.PAUSE = 0.1
    rng, regrets = np.random.default_rng(arguments.seed), []
    leads = {name: [] for name in INTERFACES}
    show_header("problem", "auto", "best solver", "auto / best", *INTERFACES)
    for index in range(arguments.problems):
        problem = draw(rng, arguments.cells)
        X = make(problem, index)
        weights = 1 + np.arange(X.shape[0]) % 4 if problem.weighted else None
        options = {"scale": problem.scale, "sample_weight": weights}
        fit = functools.partial(anypca.fit, X, problem.wanted, **options)
        auto, chosen = quick(fit), fit().report.solver
        solvers = own_solvers(problem, fit, auto)
        auto, winner = min(auto, quick(fit)), min(solvers, key=solvers.get)
        regrets.append(max(1, auto / solvers[winner]))
        times = {} if problem.weighted else interfaces(problem, X, fit)
        for name, (ours, theirs) in times.items():
            leads[name].append(theirs / ours)
        cells = [f"{leads[name][-1]:.2f}" if name in times else "-" for name in INTERFACES]
        show(problem, f"{chosen} {readable(auto)}", winner, f"{regrets[-1]:.2f}", *cells)
    near = np.mean(np.array(regrets) <= 1.5)
    print(f"\nauto is within 1.5x of the best solver on {near:.0%}; at worst {max(regrets):.2f}x\n")
    show_header("against scikit-learn", "problems", "geometric mean", "worst", "1.2x slower")
    for name, ratios in leads.items():
        if ratios:
            mean, slower = statistics.geometric_mean(ratios), sum(r < 1 / 1.2 for r in ratios)
            show(name, len(ratios), f"{mean:.2f}", f"{min(ratios):.2f}", slower)


if __name__ == "__main__":
    main()
