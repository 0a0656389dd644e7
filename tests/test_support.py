"""Each input with each feature, and each feature with each other: right, or refused by name.

`python tests/test_support.py` prints the table of docs/support.md.
"""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import normal

import anypca

LIBRARIES = ("pandas", "pyarrow", "xarray", "dask.array", "torch", "zarr")
pd, pa, xr, da, torch, zarr = map(pytest.importorskip, LIBRARIES)

FEATURES = {
    "fraction": {"n_components": 0.8},
    '`"mle"`': {"n_components": "mle"},
    '`"threshold"`': {"n_components": "threshold"},
    '`"parallel"`': {"n_components": "parallel"},
    "`center=False`": {"center": False},
    "`scale`": {"scale": True},
    "`whiten`": {"whiten": "zca"},
    "`sample_weight`": {"sample_weight": 1 + np.arange(60) % 3},
    "`feature_weight`": {"feature_weight": np.array([1, 0, 2, 1, 1, 0.5, 1, 1])},
    '`missing="mean"`': {"missing": "mean"},
    '`missing="em"`': {"missing": "em"},
    "`device`": {"device": "cpu"},
    **{
        f'`solver="{name}"`': {"solver": name}
        for name in ("covariance", "gram", "krylov", "svd", "randomized")
    },
}


def of_moments(X, **options):
    summing = {name: options.pop(name) for name in ("sample_weight", "device") if name in options}
    return anypca.fit(
        anypca.Moments.of(X, missing=options.get("missing", "raise"), **summing), **options
    )


def of(convert, fit=anypca.fit):
    return lambda X, **options: fit(convert(X), **options)


INPUTS = {
    "array": anypca.fit,
    "table": of(pd.DataFrame),
    "column of lists": of(lambda X: pa.array(X.tolist())),
    "DataArray": of(
        lambda X: xr.DataArray(X, dims=("time", "x")), partial(anypca.fit, feature_axes="x")
    ),
    "sparse": of(scipy.sparse.csr_array),
    "sparse columns": of(lambda X: pd.DataFrame(X).astype(pd.SparseDtype(float, 0))),
    "AnnData": of(lambda X: pytest.importorskip("anndata").AnnData(scipy.sparse.csr_matrix(X))),
    "file": of(lambda X: zarr.create_array({}, data=X)),
    "Dask": of(lambda X: da.from_array(X, (40, 5))),
    "list of batches": of(lambda X: np.split(X, 3), anypca.fit_batches),
    "generator": of(lambda X: iter(np.split(X, 3)), anypca.fit_batches),
    "Arrow reader": of(lambda X: pa.table(list(X.T), list("abcdefgh")).to_reader(25)),
    "Moments": of_moments,
    "with gradient": of(lambda X: torch.tensor(X, requires_grad=True)),
    "stack": of(lambda X: X[None]),
}
ONE_PASS = ("generator", "Arrow reader", "Moments")
#: The inputs that refuse a feature, and a word of the message.
REFUSED = {
    **dict.fromkeys(list(FEATURES)[:4], (("stack",), "one fixed count")),
    '`missing="em"`': ((*ONE_PASS, "with gradient", "stack"), "missing='em'"),
    "`device`": (("Dask",), "device="),
    '`solver="gram"`': (("list of batches", *ONE_PASS), "solver='gram'"),
    '`solver="svd"`': (ONE_PASS, "solver='svd'"),
}


def problem(*features):
    options = {"n_components": 2}
    for feature in features:
        options |= FEATURES[feature]
    X = (normal(60, 2) * [4, 3]) @ normal(2, 8, seed=1) + 0.3 * normal(60, 8, seed=2) + 1
    if "missing" in options:
        X[normal(60, 8, seed=3) > 1.7] = np.nan
    return X, options


def assert_equal_fits(model, expected, options):
    tol = 1e-2 if options.get("missing") == "em" else 1e-7
    model, expected = model.to(np.zeros(0)), expected.to(np.zeros(0))
    for name in ("components", "explained_variance", "mean"):
        wanted = getattr(expected, name)
        assert_allclose(getattr(model, name).reshape(wanted.shape), wanted, atol=tol, rtol=tol)


def took_effect(model, X, feature):
    """Tell whether the option shows in the model, judged without another fit."""
    ((name, value),) = FEATURES[feature].items()
    if name == "device":
        return isinstance(model.components, torch.Tensor)
    model = model.to(np.zeros(0))
    mean, scores = model.mean.ravel(), model.transform(X).reshape(60, -1)
    if value is FEATURES['`"parallel"`']["n_components"]:
        noise = normal(500, 60, 8) * X.std(axis=0, ddof=1)
        levels = np.quantile([np.linalg.eigvalsh(np.cov(each.T)) for each in noise], 0.95, axis=0)
        return model.n_components == np.argmin((np.linalg.eigvalsh(np.cov(X.T)) > levels)[::-1]) > 0
    if name == "n_components":
        shares = np.cumsum(np.linalg.eigvalsh(np.cov(X.T))[::-1]) / np.trace(np.cov(X.T))
        return model.n_components == (1 + np.sum(shares <= value) if value == 0.8 else 2)
    checks = {
        "center": lambda: not mean.any(),
        "scale": lambda: np.allclose(model.scale, X.std(axis=0, ddof=1)),
        "whiten": lambda: np.allclose(np.linalg.eigvalsh(np.cov(scores.T)), [0] * 6 + [1, 1]),
        "sample_weight": lambda: np.allclose(mean, np.average(X, axis=0, weights=value)),
        "feature_weight": lambda: np.allclose(model.scale**-2, value),
        "missing": lambda: np.allclose(mean, np.nanmean(X, axis=0)) == (value == "mean"),
        "solver": lambda: model.report.solver == value,
    }
    return checks[name]()


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("kind", INPUTS)
def test_input_with_feature(kind, feature):
    X, options = problem(feature)
    kinds, word = REFUSED.get(feature, ((), ""))
    if kind in kinds:
        with pytest.raises(ValueError, match=word):
            INPUTS[kind](X, **options)
    else:
        model = INPUTS[kind](X, **options)
        assert_equal_fits(model, anypca.fit(X, **options | {"solver": "svd"}), options)
        assert took_effect(model, X, feature)


@pytest.mark.parametrize("pair", list(itertools.combinations(FEATURES, 2)), ids=" ".join)
def test_two_features(pair):
    X, options = problem(*pair)
    counted = isinstance(options["n_components"], int)
    if options.get("missing") == "em" and not (counted and options.get("center", True)):
        with pytest.raises(ValueError, match="missing='em'"):
            anypca.fit(X, **options)
    elif options.get("solver") == "randomized" and options["n_components"] == 0.8:
        with pytest.raises(ValueError, match="solver='randomized'"):
            anypca.fit(X, **options)
    else:
        plain = options | {"solver": "svd", "device": None, "sample_weight": None}
        rows = np.repeat(X, options.get("sample_weight", 1), axis=0)
        model = anypca.fit(X, **options)
        assert_equal_fits(model, anypca.fit(rows, **plain), options)
        assert np.isfinite(model.to(X).score_samples(X)).all()


def table():
    lines = [["", *INPUTS], ["---"] * (1 + len(INPUTS))]
    for feature in FEATURES:
        refusing = REFUSED.get(feature, ((),))[0]
        lines.append([feature, *("no" if kind in refusing else "yes" for kind in INPUTS)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def test_the_manual_has_this_table():
    assert table() in (Path(__file__).parents[1] / "docs/support.md").read_text("utf-8")


if __name__ == "__main__":
    print(table())
