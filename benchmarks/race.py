"""Race anypca's defaults against the fastest peer whose variances are within 1e-3 of the truth."""

import argparse
import functools
import json
import math
import statistics
import warnings
from pathlib import Path

import peers  # isort: skip  (It sets a variable that SciPy reads when first imported.)
import numpy as np
from timing import DEVICES, HOST, best, ceilings, once, readable, show, show_header
from workloads import SYNTHETIC, WORKLOADS, dense, true_variances

import anypca

ACCURATE = 1e-3
#: A direct peer is not run where its arithmetic alone would take this many times our whole fit.
HOPELESS = 12
#: Seconds that a first call may spend on setting up: on the CPU, and on a GPU, which compiles.
FIRST_CALL = (0.2, 3.0)
APART = ("tiny", "faiss")
EXTRAS = ("transform", "backward", "estimator")


def error_of(variances, truth, device):
    found = device.get(variances).astype(float)
    return float(np.max(np.abs(found / truth - 1)))


def time_peers(library, device, load, shape, data, truth, limit):
    """Return each peer's time and error. Only those that might win are repeated."""
    results, calls, climbed = {}, {}, set()
    for name, peer in peers.entrants(library, load.kind).items():
        module = peers.load(peer.module)
        if module is None or peers.operations(peer, shape) > limit or peer.ladder in climbed:
            continue
        calls[name] = functools.partial(peer.fit, module, data, load.count)
        try:
            seconds, variances = once(calls[name], device)
        except (ValueError, TypeError, RuntimeError, MemoryError, np.linalg.LinAlgError) as error:
            print(f"skipped: {name} raised {type(error).__name__}")
            continue
        results[name] = (seconds, error_of(variances, truth, device))
        if peer.ladder and results[name][1] <= ACCURATE:
            climbed.add(peer.ladder)
    for name in sorted(results, key=results.get):
        seconds, error = results[name]
        leader = min((t for t, e in results.values() if e <= ACCURATE), default=math.inf)
        enough = (2 * leader if error <= ACCURATE else 0) + FIRST_CALL[device.is_gpu]
        if name == peers.DEFAULT or seconds < enough:
            results[name] = (min(seconds, best(calls[name], device, 0.5, 2)), error)
    return results


def race(name, X, truth, library, device, peak):
    load = WORKLOADS[name]
    data = [*map(device.put, np.split(X, 40))] if load.kind == "stream" else device.put(X)
    fit = functools.partial(
        anypca.fit_batches if load.kind == "stream" else anypca.fit, data, load.count
    )
    model, seconds = fit(), best(fit, device, least=5)
    limit = max(HOPELESS * seconds, 0.5) * peak[0]
    others = time_peers(library, device, load, X.shape, data, truth, limit)
    seconds = min(seconds, best(fit, device, 0.5, 2))
    accurate = {peer: result for peer, result in others.items() if result[1] <= ACCURATE} or others
    # On the smallest data faiss is one compiled call, so it is reported but is not the rival.
    accurate = {peer: result for peer, result in accurate.items() if (name, peer) != APART}
    cells, direct = X.size, model.report.solver != "krylov"
    work = cells * min(X.shape[-2:]) * (X.dtype.itemsize / 4) * direct
    return {
        "workload": name,
        "library": library,
        "seconds": seconds,
        "error": error_of(model.explained_variance, truth, device),
        "megabytes": device.peak_bytes(fit) / 2**20,
        "rival": min(accurate, key=accurate.get, default=None),
        "ceiling": max(work / peak[0], model.report.passes * cells * X.dtype.itemsize / peak[1])
        / seconds,
        "peers": others,
    }


HEADER = ("workload", "library", "anypca", "error", "peak MB", "of ceiling", "rival", "its time")
HEADER += ("ratio", "scikit-learn default (error)")


def ratio(row):
    return row["peers"][row["rival"]][0] / row["seconds"]


def show_row(row, default):
    versus = f"{default[0] / row['seconds']:.1f}x ({default[1]:.0e})" if default else "-"
    ours = (
        readable(row["seconds"]),
        f"{row['error']:.0e}",
        f"{row['megabytes']:.0f}",
        f"{row['ceiling']:.0%}",
    )
    theirs = (row["rival"], readable(row["peers"][row["rival"]][0]), f"**{ratio(row):.2f}**")
    show(row["workload"], row["library"], *ours, *theirs, versus)


def extras(wanted, devices, factor):
    """Yield a name, the calls of ours and of the rival, and their device."""
    sklearn = peers.load(peers.SKLEARN)
    if "transform" in wanted and "numpy" in devices:
        for n, d, k in ((1_000_000, 100, 10), (70_000, 784, 50), (1, 100, 10), (1, 784, 50)):
            X = dense(max(n, 2000), d)
            ours, theirs, rows = anypca.PCA(k).fit(X), sklearn.PCA(k).fit(X), X[:n]
            for name, each in (("model", ours.model_), ("PCA", ours)):
                calls = (functools.partial(pca.transform, rows) for pca in (each, theirs))
                yield f"{name}.transform {n}x{d}, against scikit-learn", *calls, HOST
    if "estimator" in wanted and "numpy" in devices:
        for X, k in ((dense(150, 4, "float64"), 2), (dense(256, 768), 32)):
            calls = functools.partial(anypca.PCA(k).fit, X), functools.partial(anypca.fit, X, k)
            yield f"PCA.fit {X.shape[0]}x{X.shape[1]}, against anypca.fit", *calls, HOST
    for library in [name for name in devices if name.startswith("torch") and "backward" in wanted]:
        device = devices[library]
        for shape, k in (((256 * factor, 768), 32), ((4096 * factor, 256), 16), ((64, 196, 64), 3)):
            x = device.put(dense(math.prod(shape[:-1]), shape[-1]).reshape(shape)).requires_grad_()
            calls = (functools.partial(backward, axes, x, k) for axes in (our_axes, svd_axes))
            yield (
                f"{library} fit and backward {'x'.join(map(str, shape))}, against SVD",
                *calls,
                device,
            )


def our_axes(x, k):
    return anypca.fit(x, k).components


def svd_axes(x, k):
    centred = x - x.mean(-2, keepdim=True)
    return peers.load("torch").linalg.svd(centred, full_matrices=False).Vh[..., :k, :]


def backward(axes, x, k):
    x.grad = None
    axes(x, k).pow(4).sum().backward()


def chart(rows, path):
    import matplotlib.pyplot as plt

    ax = plt.subplots(figsize=(7.5, 4.2), layout="constrained")[1]
    points = {"anypca": [(1, row["error"]) for row in rows]}
    for row in rows:
        for name, (seconds, error) in row["peers"].items():
            points.setdefault(name.split()[0].strip(","), []).append(
                (seconds / row["seconds"], error)
            )
    for name, pairs in points.items():
        times, errors = np.transpose(pairs)
        ax.scatter(
            times, np.maximum(errors, 1e-9), s=45 if name == "anypca" else 16, label=name, alpha=0.8
        )
    ax.axhline(ACCURATE, color="0.5", linestyle="--", linewidth=1)
    ax.set(
        xscale="log", yscale="log", xlabel="Time, as a multiple of anypca's on the same workload"
    )
    ax.set_ylabel("Largest relative error of a variance (floor 1e-9)")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    ax.figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"default: all of {', '.join([*WORKLOADS, *EXTRAS])}"
    )
    parser.add_argument("--device", nargs="+", choices=DEVICES, default=["numpy", "torch"])
    parser.add_argument("--rows", type=int, help="factor on the rows; default: 1, and 10 on a GPU")
    parser.add_argument("--json", type=Path, help="write every peer's result here")
    parser.add_argument("--chart", type=Path, help="draw time against error here")
    arguments = parser.parse_args()
    names = arguments.names or [*WORKLOADS, *EXTRAS]
    if unknown := set(names) - {*WORKLOADS, *EXTRAS}:
        parser.error(f"unknown workloads {sorted(unknown)}; real data needs ANYPCA_DATA")
    warnings.simplefilter("ignore")
    devices = {name: DEVICES[name]() for name in arguments.device}
    gpu = next((device for device in devices.values() if device.is_gpu), None)
    factor, peak = arguments.rows or (10 if gpu else 1), ceilings(gpu or HOST)
    print(*(device.describe() for device in devices.values()), sep="\n")
    print(f"Ceilings: {peak[0] / 1e9:.0f} GFLOP/s in float32, {peak[1] / 1e9:.0f} GB/s\n")
    show_header(*HEADER)
    rows = []
    for name in [name for name in names if name in WORKLOADS]:
        load, default = WORKLOADS[name], None
        running = [library for library in devices if peers.entrants(library, load.kind)]
        if running:
            X = load.make(factor)
            truth = true_variances(X, load.count, gpu)
        for library in running:
            row = race(name, X, truth, library, devices[library], peak)
            if not row["peers"]:
                show(name, library, readable(row["seconds"]), "no peer ran")
                continue
            rows.append(row)
            default = rows[-1]["peers"].get(peers.DEFAULT, default)
            show_row(rows[-1], default)
    print()
    for group in [[library] for library in devices] + [list(devices)] * (len(devices) > 1):
        chosen = [row for row in rows if row["library"] in group and row["workload"] in SYNTHETIC]
        if chosen:
            mean = statistics.geometric_mean(map(ratio, chosen))
            print(f"Geometric mean, {' and '.join(group)}: {mean:.2f}")
    for row in rows:
        if row["workload"] == APART[0] and APART[1] in row["peers"]:
            print(
                f"Outside the mean: {APART[1]} takes {readable(row['peers'][APART[1]][0])} on tiny"
            )
    print()
    for title, ours, theirs, device in extras(names, devices, factor):
        mine, other = best(ours, device), best(theirs, device)
        show(title, readable(mine), readable(other), f"**{other / mine:.2f}**")
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1))
    if arguments.chart:
        chart(rows, arguments.chart)


if __name__ == "__main__":
    main()
