"""Rows of weight 0, gaps however they are marked, and rounding in a constant column."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal, one_of, tolerance

import anypca

FITS = {
    **{
        solver: lambda X, solver=solver, **options: anypca.fit(X, 2, solver=solver, **options)
        for solver in ("covariance", "gram", "krylov", "svd")
    },
    "stack": lambda X, **options: one_of(anypca.fit(X[None, ...], 2, **options), 0),
    "batches": lambda X, **options: anypca.fit_batches([X[:9, :], X[9:, :]], 2, **options),
    "batches again": lambda X, **options: anypca.fit_batches(
        [X[:9, :], X[9:, :]], 2, solver="svd", **options
    ),
}
JUNK = [np.nan, np.inf, "largest"]


def with_junk(junk, dtype="float64", rows=60):
    X, weights = decaying(rows, 4, dtype), (np.arange(rows) % 3 > 0) * 1.0
    X[:, 3] = 0.1
    clean = X[weights > 0]
    X[weights == 0] = np.finfo(dtype).max if junk == "largest" else junk
    return X, weights, clean


@pytest.mark.parametrize("route", FITS)
@pytest.mark.parametrize("junk", JUNK)
@pytest.mark.parametrize("options", [{}, {"scale": True, "missing": "mean"}], ids=str)
def test_a_row_of_weight_zero_may_hold_anything(xp, dtype, junk, route, options):
    X, weights, clean = with_junk(junk, dtype if xp.has_float64 else "float32")
    model = FITS[route](xp(X), sample_weight=weights, **options)
    assert model.n_samples == len(clean)
    assert_promise(model, clean, xp, scale=bool(options), one_pass=route == "batches")


@pytest.mark.parametrize("junk", JUNK)
@pytest.mark.parametrize("container", ["sparse", "dask", "zarr", "pandas"])
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_junk_in_any_container(container, junk, solver):
    X, weights, clean = with_junk(junk)
    given = {
        "sparse": lambda: scipy.sparse.csr_array(X),
        "dask": lambda: pytest.importorskip("dask.array").from_array(X, (31, 4)),
        "zarr": lambda: pytest.importorskip("zarr").create_array({}, data=X),
        "pandas": lambda: pytest.importorskip("pandas").DataFrame(X).astype("Float64"),
    }[container]()
    model = anypca.fit(given, 2, sample_weight=weights, solver=solver)
    assert_promise(model, clean)
    shares = np.asarray(model.contributions(given, weights))
    assert_allclose(shares[weights > 0], model.contributions(clean), atol=1e-9)
    assert not shares[weights == 0].any()


def test_junk_does_not_reach_em_or_the_estimator():
    X, weights, _ = with_junk(np.inf)
    X[1, 0] = np.nan
    fits = [anypca.fit(X, 1, missing="em", sample_weight=weights)]
    assert_same(*fits, anypca.fit(X[weights > 0], 1, missing="em"))
    X, weights, clean = with_junk(np.nan)
    scores = anypca.PCA(2).fit_transform(X, sample_weight=weights)
    assert_allclose(scores[weights > 0], anypca.PCA(2).fit_transform(clean))
    assert np.isnan(scores[weights == 0]).all()


def test_a_bad_cell_that_counts_is_still_located():
    X, weights, _ = with_junk(np.nan)
    X[7, 2] = np.nan
    for given in (X, X[None], scipy.sparse.csr_array(X)):
        with pytest.raises(ValueError, match="row 7, column 2"):
            anypca.fit(given, 2, sample_weight=weights)


@pytest.mark.only("torch")
@pytest.mark.parametrize("junk", JUNK)
def test_junk_gets_no_gradient_and_gives_none(xp, junk):
    X, weights, clean = with_junk(junk)
    x, reference = xp(X).requires_grad_(), xp(clean).requires_grad_()
    anypca.fit(x, 2, sample_weight=weights, scale=True).components.pow(3).sum().backward()
    anypca.fit(reference, 2, scale=True).components.pow(3).sum().backward()
    assert_allclose(xp.numpy(x.grad)[weights > 0], xp.numpy(reference.grad), atol=1e-9)
    assert not xp.numpy(x.grad)[weights == 0].any()


@pytest.mark.parametrize("size", [1, 1e-3, 7])
def test_weighted_contributions_sum_to_100(xp, size):
    X, weights = xp(decaying(50, 5)), size * np.random.default_rng(0).random(50)
    model = anypca.fit(X, 3, sample_weight=weights)
    shares = xp.numpy(model.contributions(X, sample_weight=weights))
    assert_allclose(shares.sum(axis=0), 100, rtol=tolerance(xp))
    assert_allclose(xp.numpy(model.contributions(X[:9, :], weights[:9])), shares[:9], atol=1e-4)


def test_masked_weights_are_refused():
    X, weights = normal(6, 2), np.ma.masked_array(np.ones(6), np.arange(6) == 4)
    for call in (
        lambda: anypca.fit(X, sample_weight=weights),
        lambda: anypca.fit(X[None], sample_weight=weights),
        lambda: anypca.fit_batches([X], sample_weight=weights),
        lambda: anypca.PCA().partial_fit(X, sample_weight=weights),
    ):
        with pytest.raises(ValueError, match="row 4 has a missing or masked"):
            call()


def test_shuffled_batches_do_not_get_each_others_weights():
    class Shuffled:
        rng = np.random.default_rng(0)

        def __iter__(self):
            yield self.rng.permutation(normal(30, 5))

    with pytest.raises(ValueError, match="shuffling"):
        anypca.fit_batches(Shuffled(), 2, solver="svd", sample_weight=np.arange(30))


GAPS = np.zeros((90, 5), bool)
GAPS[[0, 44, 88, 89], [1, 0, 4, 4]] = True
CELLS = np.round(decaying(90, 5) * 100)
MARKED = np.where(GAPS, -999, CELLS)


def netcdf4(path, dtype, **attributes):
    with pytest.importorskip("netCDF4").Dataset(path, "w") as file:
        axes = [file.createDimension(*each).name for each in (("time", 90), ("cell", 5))]
        variable = file.createVariable("x", dtype, axes, fill_value=-999, chunksizes=(20, 5))
        variable.setncatts(attributes)
        variable[:] = np.ma.masked_array(CELLS, GAPS)
    return pytest.importorskip("netCDF4").Dataset(path)


def netcdf3(path, **options):
    with scipy.io.netcdf_file(path, "w") as file:
        file.createDimension("time", 90)
        file.createDimension("cell", 5)
        variable = file.createVariable("x", "d", ("time", "cell"))
        variable[:], variable.missing_value = MARKED, -999.0
    return scipy.io.netcdf_file(path, mmap=False, **options).variables["x"]


def as_hdf5(path):
    netcdf4(path, "f8").close()
    return pytest.importorskip("h5py").File(path)["x"]


def through_xarray(path, zarr_format):
    pytest.importorskip("zarr")
    data = pytest.importorskip("xarray").Dataset({"x": (("a", "b"), np.where(GAPS, np.nan, CELLS))})
    options = {"encoding": {"x": {"_FillValue": -999.0}}, "consolidated": False}
    data.to_zarr(path, zarr_format=zarr_format, **options)
    return pytest.importorskip("zarr").open_array(path / "x")


def masked_dask(path):
    da = pytest.importorskip("dask.array")
    return da.ma.masked_equal(da.from_array(MARKED.astype(int), (30, 3)), -999)


CONTAINERS = {
    "netCDF4": lambda path: netcdf4(path, "f8")["x"],
    "netCDF4 integers": lambda path: netcdf4(path, "i4")["x"],
    "netCDF4 packed": lambda path: netcdf4(path, "i2", scale_factor=0.5, add_offset=10.0)["x"],
    "netCDF3": netcdf3,
    "netCDF3 masking": lambda path: netcdf3(path, maskandscale=True),
    "HDF5": as_hdf5,
    "HDF5 fill": lambda path: (
        pytest.importorskip("h5py").File(path, "w").create_dataset("x", data=MARKED, fillvalue=-999)
    ),
    "zarr text": lambda path: pytest.importorskip("zarr").create_array(
        {}, data=MARKED, attributes={"_FillValue": "NaN", "missing_value": "-999"}
    ),
    "zarr 2": lambda path: through_xarray(path, 2),
    "zarr 3": lambda path: through_xarray(path, 3),
    "undecoded xarray": lambda path: pytest.importorskip("xarray").DataArray(
        MARKED, attrs={"_FillValue": -999}
    ),
    "masked Dask": masked_dask,
    "masked rows": lambda path: list(np.ma.masked_array(MARKED, GAPS)),
    "masked objects": lambda path: np.ma.masked_array(np.where(GAPS, "?", CELLS.astype("O")), GAPS),
    "pandas NA": lambda path: np.where(GAPS, pytest.importorskip("pandas").NA, CELLS.astype("O")),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.filterwarnings("ignore:numpy.ndarray size changed")
def test_a_gap_is_a_gap_however_it_is_marked(tmp_path, monkeypatch, container):
    monkeypatch.setattr("anypca._backends.HOST.block_budget", 800)
    given, plain = CONTAINERS[container](tmp_path / "data"), np.where(GAPS, np.nan, CELLS)
    expected = anypca.fit(plain, 2, missing="mean")
    with pytest.raises(ValueError, match=r"NaN.*row (0, column 1|44, column 0|88, column 4)"):
        anypca.fit(given, 2)
    for solver in ("covariance", "gram"):
        assert_same(anypca.fit(given, 2, missing="mean", solver=solver), expected)
    assert_same(anypca.fit(anypca.Moments.of(given, missing="mean"), 2, missing="mean"), expected)
    assert_allclose(np.asarray(expected.transform(given)), expected.transform(plain))


@pytest.mark.only("torch")
@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_a_masked_tensor(xp):
    given = pytest.importorskip("torch.masked").masked_tensor(xp(MARKED), xp(~GAPS))
    expected = anypca.fit(np.where(GAPS, np.nan, CELLS), 2, missing="mean")
    assert_same(anypca.fit(given, 2, missing="mean"), expected, xp)


def shares_and_their_sum(dtype, size=1.0):
    shares = np.random.default_rng(0).random((200, 3)).astype(dtype)
    shares = shares / shares.sum(axis=1, keepdims=True) * size
    X = np.column_stack([shares, shares[:, 0] + shares[:, 1] + shares[:, 2]])
    assert np.ptp(X[:, 3])
    return X


@pytest.mark.parametrize("route", FITS)
@pytest.mark.parametrize("size", [1, 1e20])
def test_rounding_is_not_scaled_up(xp, dtype, route, size):
    X = shares_and_their_sum(dtype if xp.has_float64 else "float32", size)
    model = FITS[route](xp(X), scale=True)
    assert xp.numpy(model.scale)[3] == 1
    expected = anypca.fit(X[:, :3], 2, scale=True).explained_variance
    assert_allclose(xp.numpy(model.explained_variance), expected, rtol=1e-4)


def test_each_column_rounds_in_its_own_dtype():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame(shares_and_their_sum("float32"), columns=list("abcs"))
    table = table.assign(fine=1 + 1e-9 * normal(200), whole=2**52 + np.arange(200) % 2)
    for given in (table, table.astype({"s": "Float32"})):
        streamed = anypca.PCA(scale=True).partial_fit(given[:90]).partial_fit(given[90:]).model_
        for model in (anypca.fit(given, scale=True), streamed):
            assert (model.scale == 1).tolist() == [False, False, False, True, False, False]
    assert anypca.fit(shares_and_their_sum("float16"), scale=True).scale[3] == 1


@pytest.mark.parametrize("route", ["covariance", "stack", "batches"])
def test_one_real_step_among_many_rows_is_not_rounding(route):
    X = np.column_stack([normal(100_000), np.full(100_000, 1000.0)]).astype("float32")
    X[5, 1] += 0.0625
    assert_allclose(FITS[route](X, scale=True).scale[1], 0.0625 / 100_000**0.5, rtol=1e-3)
