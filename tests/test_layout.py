"""The rules of the architecture."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import normal

import anypca
from anypca._backends import HOST, Backend, backend_of
from anypca._backends.cpu.tiles import tiled_product
from anypca._ledger import on
from anypca._solvers import subspace

PACKAGE = Path(__file__).parents[1] / "src/anypca"
LAYERS = [
    *(
        "_accuracy",
        "_labels",
        "_options",
        "_layout",
        "_pickles",
        "_backends",
        "_ledger",
        "_at_zero",
        "_roots",
        "_zca",
        "_data",
    ),
    *("_centring", "_solvers", "_derivative", "_model", "_fit", "_resume"),
    *("_estimator", "nn", "onnx", "plot", "__init__"),
]
FILES = {str(path.relative_to(PACKAGE)): path for path in sorted(PACKAGE.rglob("*.py"))}


def layer(name):
    return Path(name).parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", FILES)
def test_a_module_imports_only_from_layers_above(name):
    used = {each.split(".")[1] for each in imports(FILES[name]) if each.startswith("anypca.")}
    assert used <= set(LAYERS[: LAYERS.index(layer(name)) + 1])


@pytest.mark.parametrize(
    "name", [name for name in FILES if layer(name) not in ("_backends", "_data")]
)
def test_only_backends_and_data_ask_which_library(name):
    frameworks = {"torch", "cupy", "cupyx", "jax", "dask", "pandas", "polars", "array_api_compat"}
    used = {each.split(".")[0] for each in imports(FILES[name])}
    assert not used & (frameworks - {"torch"} if layer(name) == "nn" else frameworks)
    assert not re.search(
        r"\bis_a\(|is (not )?(HOST|np\.ndarray)|\.name [!=]=", FILES[name].read_text("utf-8")
    )


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize(
    "shape", [(4099, 700, 5), (7, 2100, 1301), (9, 60_001, 20), (70, 900, 800)]
)
@pytest.mark.usefixtures("two_threads")
def test_large_products_match_matmul(shape, orders):
    rows, depth, columns = shape
    left = np.asarray(normal(rows, depth), order=orders[0])
    right = np.asarray(normal(depth, columns, seed=1), order=orders[1])
    with HOST.guard(left.size):
        assert_allclose(HOST.product(left, right), left @ right, atol=1e-9)
    assert_allclose(tiled_product(left, right), left @ right, atol=1e-9)


@pytest.mark.parametrize("count", [1, 4, 9])
@pytest.mark.only("numpy", "torch", "cupy")
def test_subspace_iteration_matches_lapack(xp, dtype, count):
    ranks = np.arange(1, 65)
    spectra = [1 / ranks, ranks * 0, ranks * 0 + 1, 0.9**ranks, 1e-3**ranks, 1.0 * (ranks < 3)]
    spectra += [1 - ranks / 200, 1e-3 ** (ranks // 6), np.where(ranks < 2, 1, 1e-4 / ranks)]
    axes = np.linalg.qr(normal(len(spectra), 64, 64))[0]
    stack = ((axes * np.array(spectra)[:, None]) @ axes.mT).astype(dtype)
    tol, backend = 1e-4 if stack.dtype == "float32" else 2e-9, backend_of(xp(stack))
    with backend.guard():
        each = [subspace.leading(backend, xp(matrix), count, tol / 2)[:2] for matrix in stack]
        together = subspace.leading(backend, xp(stack), count, tol / 2)[:2]
    values, vectors = (
        np.stack([*(on(HOST, pair[part]) for pair in each), *on(HOST, together[part])])
        for part in range(2)
    )
    stack, spectra = np.concatenate([stack, stack]), 2 * spectra
    assert_allclose(values, np.array(spectra)[:, :count], rtol=tol, atol=tol / 100)
    assert_allclose(vectors @ stack, values[..., None] * vectors, atol=tol)
    assert_allclose(vectors @ vectors.mT - np.eye(count), 0, atol=tol)


@pytest.mark.parametrize("options", [{}, {"solver": "krylov", "scale": True}], ids=str)
def test_a_call_enters_the_guard_once(monkeypatch, options):
    X, entries, guard = normal(300, 40), [], HOST.guard
    model = anypca.fit(X, 3, **options)
    monkeypatch.setattr(HOST, "guard", lambda *size: entries.append(1) or guard(*size))
    calls = [lambda x: anypca.fit(x, 3, **options), lambda x: anypca.fit(x[None], 3, **options)]
    for call in [*calls, model.transform, model.score_samples, model.cos2]:
        entries.clear()
        call(X)
        assert len(entries) == 1


def test_every_float16_is_widened_as_numpy_would():
    every = np.arange(2**16, dtype=np.uint16).view(np.float16).reshape(256, -1).T
    np.testing.assert_array_equal(HOST.cast(every, HOST.xp.float32), every.astype(np.float32))


def test_import_loads_no_framework():
    code = "import sys, anypca; anypca.fit([[0.0], [1.0]]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE.parent, text=True)
    assert not set(loaded.split()) & {"sklearn", "torch", "jax", "dask", "matplotlib", "pandas"}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("width", [5, 100, 800])
@pytest.mark.usefixtures("two_threads")
def test_primitives_match_their_standard_versions(xp, width):
    X = normal(1280, width)
    matrix, stack = X.T @ X / 1280, np.eye(4) + 0.1 * np.ones((3, 4, 4))

    def results(be, convert):
        with be.guard(X.size):
            total = be.cross_sum()
            for part in np.split(X, 2):
                total.add(convert(part))
            values, vectors = be.top_eigh(convert(matrix), 3)
            return [
                total.total() / 1280,
                (vectors[:3, :].T * values[:3]) @ vectors[:3, :],
                be.shifted(convert(X), convert(X[0])),
                be.add_outer(convert(matrix) * 1, convert(X[0]), convert(X[1])),
                be.inverse_cholesky(convert(matrix)),
                be.inverse_stack(convert(stack)),
                be.svd(convert(matrix))[0],
                be.dots(convert(X), convert(X), -2) / 1280,
                be.dots(convert(X), convert(X), -1) / width,
                be.product(convert(np.tile(X.T[:3], 4)), convert(np.tile(X, (4, 1)))) / 5120,
                be.matmul(
                    convert(X[:64].reshape(2, 32, -1))[..., 1:].mT,
                    convert(X[:64].reshape(2, 32, -1)),
                ),
                be.over_cholesky(convert(matrix), convert(X.T[:, :3])),
                be.column_means(convert(X)),
                be.without_nan(convert(np.where(X > 1, np.nan, X))),
                be.weighted_sums(convert(X[:, :1]), convert(X)),
                be.xp.abs(be.qr(convert(X), triangle=True)),
                be.xp.abs(be.qr(convert(X))),
            ]

    standard = Backend("standard", np, "cpu", has_float64=True)
    for ours, expected in zip(
        results(backend_of(xp(X)), xp), results(standard, np.array), strict=True
    ):
        assert_allclose(xp.numpy(ours), expected, atol=1e-10 if xp.has_float64 else 1e-3)
