"""Each container gives the result of the same numbers in a plain array."""

import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal

import anypca
from anypca._backends import HOST
from anypca._data.inputs import open_input

pd, pl, pa, xr = map(pytest.importorskip, ("pandas", "polars", "pyarrow", "xarray"))
X = decaying(40, 12)
NAMES = list("abcdefghijkl")
COORDS = {"time": pd.date_range("2020", periods=40), "lat": [60.0, 30, 0], "lon": [0, 90, 180, 270]}
FIELD = xr.DataArray(X.reshape(40, 3, 4), COORDS, tuple(COORDS))
GRID = ("lat", "lon")


def peak_of(call):
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.fixture(params=["memory", "dask", "file"])
def held(request, tmp_path, monkeypatch):
    """Return a function that puts a DataArray in one of these places."""
    monkeypatch.setattr("anypca._data.xarray._SMALL_FILE", 0)
    monkeypatch.setattr(HOST, "block_budget", 2**10)

    def hold(array):
        if request.param == "dask":
            pytest.importorskip("dask")
            return array.chunk({name: 1 + size // 2 for name, size in array.sizes.items()})
        if request.param == "file":
            array.to_netcdf(path := tmp_path / f"{time.monotonic_ns()}.nc")
            request.addfinalizer((array := xr.open_dataarray(path)).close)
        return array

    return hold


@pytest.mark.parametrize("solver", ["covariance", "gram"])
def test_a_field_is_matched_by_label_and_comes_back_labelled(held, solver, tmp_path):
    expected = anypca.fit(X, 3)
    anypca.fit(held(FIELD), 3, feature_axes=GRID, solver=solver).save(tmp_path / "model")
    model = anypca.load(tmp_path / "model")
    assert_same(model, expected)
    scores = model.transform(held(FIELD.transpose("lon", "time", "lat").sortby("lat")))
    assert scores.dims == ("component", "time")
    assert scores.time.equals(FIELD.time)
    assert_allclose(scores.sel(component="PC2"), expected.transform(X)[:, 1])
    rebuilt = expected.inverse_transform(expected.transform(X)).reshape(FIELD.shape)
    xr.testing.assert_allclose(model.inverse_transform(scores.T[:, ::-1]), FIELD.copy(data=rebuilt))
    assert_allclose(model.loadings().sel(lat=30, lon=90), expected.loadings()[5])
    assert model.outliers(FIELD).flagged.dims == ("time",)


def test_land_is_left_out_and_area_is_weighted(held):
    sea = xr.DataArray(normal(3, 4) > -0.6, {name: COORDS[name] for name in GRID}, GRID)
    weight = (np.cos(np.deg2rad(FIELD.lat)) * sea).T.sortby("lat")
    model = anypca.fit(held(FIELD.where(sea)), 2, feature_axes=GRID, feature_weight=weight)
    flat = (np.cos(np.deg2rad(FIELD.lat)) * sea).values.ravel()
    assert_allclose(model.components, anypca.fit(X * flat**0.5, 2).components, atol=1e-9)
    rebuilt = model.inverse_transform(model.transform(held(FIELD.where(sea))))
    for result in (model.loadings().isel(component=0), rebuilt.isel(time=0)):
        assert (result.notnull() == sea).all()


def test_weights_and_masks_may_lack_dimensions():
    weights = xr.DataArray([1.0, 0, 2], {"lat": [0.0, 30, 60]})
    model = anypca.fit(FIELD, 2, feature_axes="lon", sample_weight=weights)
    assert_promise(model, FIELD.values[:, [0, 0, 2]].reshape(-1, 4))
    assert model.feature_names == (0, 90, 180, 270)
    batches = anypca.fit_batches([FIELD[:9], FIELD[9:, ::-1]], 2, feature_axes=GRID)
    assert_same(batches, anypca.fit(X, 2))


def test_a_stacked_dimension_survives():
    stacked = FIELD.stack(cell=GRID)
    model = anypca.fit(stacked, 12)
    xr.testing.assert_allclose(model.inverse_transform(model.transform(stacked)), stacked)
    assert type(anypca.PCA(2).fit(stacked).transform(stacked)) is np.ndarray


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda _: anypca.fit(FIELD), r"feature_axes=\('lat', 'lon'\)"),
        (lambda model: model.transform(FIELD.rename(lat="y")), "no dimension 'lat'"),
        (
            lambda model: model.transform(FIELD.assign_coords(lon=[0, 9, 180, 270])),
            "'lon'.*missing: 90",
        ),
        (
            lambda _: anypca.fit(FIELD, feature_axes=GRID, feature_weight=FIELD.time),
            "dimension 'time'",
        ),
    ],
)
def test_a_mismatch_of_labels_is_named(call, says):
    with pytest.raises(ValueError, match=says):
        call(anypca.fit(FIELD, 2, feature_axes=GRID))


def test_a_lazily_opened_field_is_read_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(HOST, "block_budget", 2**21)
    cube = np.random.default_rng(0).random((8, 130_000, 10), np.float32)
    xr.DataArray(cube, dims=("lat", "time", "lon")).to_netcdf(tmp_path / "field.nc")
    with xr.open_dataarray(tmp_path / "field.nc") as field:
        peak = peak_of(lambda: anypca.fit(field, 2, feature_axes=GRID).transform(field))
    assert peak < cube.nbytes / 3


@pytest.mark.parametrize("form", ["dense", "csr", "csc"])
@pytest.mark.parametrize("backed", [False, True])
def test_anndata(tmp_path, monkeypatch, form, backed):
    anndata = pytest.importorskip("anndata")
    monkeypatch.setattr(HOST, "block_budget", 2**10)
    monkeypatch.setattr("anypca._data.anndata._CELLS_AT_ONCE", 50)
    counts = X * (normal(40, 12) > 0)
    matrix = counts if form == "dense" else scipy.sparse.csr_matrix(counts).asformat(form)
    adata = anndata.AnnData(matrix, var=pd.DataFrame(index=NAMES))
    fewer = anypca.fit(adata[:, ["k", "b", "c"]], 2)
    if backed:
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    for solver in ("auto", "krylov", "svd"):
        assert_promise(model := anypca.fit(adata, 3, solver=solver), counts)
    assert model.feature_names == tuple(NAMES)
    assert_promise(anypca.PCA(3).fit(adata.X).model_, counts)
    assert_allclose(fewer.transform(adata), fewer.transform(counts[:, [10, 1, 2]]), atol=1e-12)


def test_arrow_batches_are_streamed_and_matched_by_name(tmp_path):
    parquet, table = pytest.importorskip("pyarrow.parquet"), pa.table(list(X.T), NAMES)
    parquet.write_table(table, tmp_path / "rows.parquet")
    first, second = table.to_batches(25)
    for model in (
        anypca.fit(table.to_batches()[0], 3),
        anypca.fit(table.to_reader(7), 3),
        anypca.PCA(3).fit(table.to_reader(7)).model_,
        anypca.fit_batches([first, second.select(NAMES[::-1])], 3),
        anypca.fit_batches(parquet.ParquetFile(tmp_path / "rows.parquet").iter_batches(9), 3),
    ):
        assert_same(model, anypca.fit(X, 3))
        assert_allclose(model.transform(second)["PC1"], model.transform(X)[25:, 0])


COLUMNS = {
    "pandas": lambda rows: pd.Series(rows),
    "pandas table": lambda rows: pd.DataFrame({"embedding": rows}),
    "pandas on Arrow": lambda rows: pd.Series(rows, dtype=pd.ArrowDtype(pa.list_(pa.float64()))),
    "polars": lambda rows: pl.Series(rows),
    "polars table": lambda rows: pl.DataFrame({"embedding": rows}),
    "Arrow": lambda rows: pa.array([[0.0], *rows])[1:],
    "Arrow chunks": lambda rows: pa.chunked_array([rows[:7], rows[7:]]),
    "objects": lambda rows: pd.Series(rows).to_numpy(),
    "list": list,
}


@pytest.mark.parametrize("kind", COLUMNS)
def test_a_column_of_lists(kind):
    rows, column = X.tolist(), COLUMNS[kind]
    model = anypca.fit(column(rows), 3)
    assert_same(model, anypca.fit(X, 3))
    assert_allclose(
        anypca.PCA(3).fit(column(rows)).transform(column(rows)), model.transform(column(rows))
    )
    for bad, says in (([1.0], "Row 9 has 1 numbers, but row 0 has 12"), (None, "Row 9 is null")):
        with pytest.raises(ValueError, match=says):
            anypca.fit(column([*rows[:9], bad, *rows[10:]]))


def test_lists_of_one_size_are_not_copied():
    column = pa.FixedSizeListArray.from_arrays(pa.array(X.ravel()), 12)
    for given in (column, pa.table({"embedding": column}), pl.Series(column)):
        assert np.shares_memory(open_input(given).data, X)
    with pytest.raises(ValueError, match=r"pass it alone: X\['embedding'\]"):
        anypca.fit(pa.table({"id": range(40), "embedding": column}))


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_rows_of_tensors_and_narrow_floats(xp, kind):
    torch = pytest.importorskip("torch")
    x = xp(X + 3).to(getattr(torch, kind))
    for given in (x, list(x), x.reshape(4, 10, 12)):
        model = anypca.fit(given, 3, scale="8" in kind, feature_axes=-1)
        assert_promise(model, xp.numpy(x.float()), xp, scale="8" in kind)
    assert model.transform(x).dtype == (torch.float32 if "8" in kind else x.dtype)


def test_sparse_columns_stay_sparse():
    levels = np.random.default_rng(0).zipf(1.5, 20_000) % 400
    table = pd.get_dummies(
        pd.DataFrame({"size": levels % 5 / 4, "kind": levels.astype(str)}), sparse=True
    )
    assert peak_of(lambda: anypca.fit(table, 3).transform(table)) < 8 * table.size / 4
    dense = table.iloc[:2000].astype(float).to_numpy()
    model = anypca.fit(table.iloc[:2000], 3)
    assert_promise(model, dense)
    assert_allclose(model.transform(table.iloc[:2000, ::-1]), model.transform(dense), atol=1e-12)


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_model_picks_its_columns_and_the_estimator_does_not(library):
    columns = dict(zip(NAMES, X.T, strict=True))
    wider = library({"text": ["x"] * 40, **dict(reversed(columns.items()))})
    model = anypca.fit(library(columns), 2)
    assert_allclose(model.transform(wider)["PC2"], model.transform(X)[:, 1])
    with pytest.raises(ValueError, match="feature names should match"):
        anypca.PCA(2).fit(library(columns)).transform(wider)


def test_the_estimator_matches_labelled_containers_too():
    table = pd.DataFrame(X, columns=NAMES)
    array, expected = xr.DataArray(table), anypca.fit(X, 2).transform(X)
    pca = anypca.PCA(2).partial_fit(array[:9]).partial_fit(array[9:, ::-1])
    assert_allclose(pca.transform(array.T[::-1]), expected)
    for fitted in (pca, anypca.PCA(2).fit(anypca.Moments.of(table))):
        with pytest.raises(ValueError, match="same order"):
            fitted.transform(table.iloc[:, ::-1])


def test_labelled_weights_and_other_columns_are_matched_across_libraries():
    table = pd.DataFrame(X, columns=NAMES).assign(a="text")
    weight = xr.DataArray(np.arange(12.0), {"name": NAMES})
    model = anypca.fit(table, 2, feature_weight=weight[::-1])
    assert_allclose(model.components, anypca.fit(X * weight.values**0.5, 2).components, atol=1e-9)
    first = model.transform(table)["PC1"].to_xarray()
    assert model.correlations(table, first[::-1])["PC1"].item() == pytest.approx(1)
    model = anypca.fit(FIELD.transpose("lon", "time", "lat"), 2, feature_axes=GRID)
    scores = model.transform(FIELD)
    assert_allclose(model.correlations(FIELD, scores[::-1].T), np.eye(2), atol=1e-9)
    assert_allclose(model.transform(FIELD.values.transpose(2, 0, 1)).T, scores)


class Endless:
    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        raise AssertionError("It was iterated.")


@pytest.mark.parametrize(
    ("given", "says"),
    [
        (Endless(), "test_containers.Endless. Pass an array"),
        ([Endless()], "list of test_containers.Endless"),
        ("rows.csv", "a str. Read the file first"),
        ({"a": [1, 2]}, "a dict"),
        (FIELD.to_dataset(name="sst"), "xarray.Dataset. Pass one of its variables"),
        (iter([X]), "fit_batches"),
    ],
)
def test_anything_else_is_refused_by_name(given, says):
    with pytest.raises(TypeError, match=says):
        anypca.fit(given)
