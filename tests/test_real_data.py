"""Published figures for public data sets. Axes are published up to sign."""

import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose
from reference import assert_promise

import anypca


def close(xp, array, expected, atol=1e-7, rtol=1e-7):
    if not xp.has_float64:
        atol, rtol = max(atol, 2e-5), max(rtol, 1e-4)
    assert_allclose(xp.numpy(array), expected, atol=atol, rtol=rtol)


def test_iris(xp, data):
    X = xp(np.loadtxt(data / "iris.data", delimiter=",", usecols=range(4)))
    model = anypca.fit(X, 2)
    close(xp, model.explained_variance, [4.22484077, 0.24224357])
    close(xp, model.explained_variance_ratio, [0.92461621, 0.05301557])
    close(xp, model.singular_values, [25.08986398, 6.00785254])
    close(xp, model.noise_variance, 0.05110346761007829)
    close(xp, model.components[0, :], [0.36158968, -0.08226889, 0.85657211, 0.35884393])
    close(xp, model.covariance()[0, :], [0.67919741, -0.03258618, 1.27066452, 0.5321852])
    close(xp, model.precision()[0, :], [10.38525514, -6.82204502, -4.20572606, -1.7510368])
    close(xp, anypca.fit(X).covariance()[0, :], [0.68569351, -0.03926846, 1.27368233, 0.5169038])


@pytest.fixture(scope="module")
def secom(data):
    return np.loadtxt(data / "secom.data")


def test_secom(xp, secom):
    model = anypca.fit(xp(secom), missing="mean")
    variances = [5.34151979e7, 2.17466719e7, 8.24837662e6, 2.07388086e6]
    close(xp, model.explained_variance[:4], variances)
    close(xp, model.explained_variance[19], 7.76560524e4)
    assert xp.numpy(model.explained_variance).min() >= 0
    table = model.summary()
    assert_allclose(table.percent[:6], [59.25, 24.12, 9.15, 2.30, 1.46, 0.52], atol=0.005)
    assert_allclose(table.cumulative[[5, 19]], [96.8, 99.3], atol=0.05)


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.only("numpy", "cupy", "torch-cuda")
def test_secom_converges_with_em(xp, secom, scale):
    model = anypca.fit(xp(secom), 6, missing="em", scale=scale)
    assert model.report.converged
    assert np.isfinite(xp.numpy(model.transform(xp(secom)))).all()


def test_test_set(xp, data):
    model = anypca.fit(xp(np.loadtxt(data / "testSet.txt")))
    close(xp, model.explained_variance, [2.89713496, 0.36651371])
    close(xp, model.components[0, :], [0.52045195, 0.85389096])


def test_us_arrests(xp, data):
    X = np.loadtxt(data / "USArrests.csv", delimiter=",", skiprows=1, usecols=range(1, 5))
    model = anypca.fit(xp(X), scale=True)
    close(xp, model.explained_variance**0.5, [1.5748783, 0.9948694, 0.5971291, 0.4164494])
    close(xp, model.components[0, :], [0.5358995, 0.5831836, 0.2781909, 0.5434321])


def test_mnist(xp, data):
    X = xp(np.loadtxt(data / "mnist_5k.csv.gz", np.uint8, delimiter=",")[:, :784])
    model = anypca.fit(X, 0.95)
    assert model.n_components == 148
    close(xp, model.explained_variance[:3], [337853.37448176, 248167.9129318, 213324.14922991])


def test_gasoline(xp, data):
    spectra = np.loadtxt(data / "gasoline.csv", delimiter=",", skiprows=1, usecols=range(2, 403))
    variances = xp.numpy(anypca.fit(xp(spectra), 3).explained_variance)
    assert_allclose(variances, [0.04415574, 0.00689916, 0.00423165], rtol=1e-4)


def test_kamyr(xp, data):
    X = xp(np.genfromtxt(data / "kamyr.csv", delimiter=","))
    model = anypca.fit(X, 3, missing="mean", scale=True)
    close(xp, model.explained_variance, [2.55501909, 2.13911061, 1.58843126])


@pytest.mark.only("numpy", "torch", "cupy")
def test_single_cell_counts(xp, data):
    counts = scipy.io.mmread(data / "chr21_counts.mtx.gz", spmatrix=False).T.astype(float)
    model = anypca.fit(xp.convert_sparse(counts), 3)
    close(xp, model.explained_variance, [38.58403093, 8.32735082, 3.19589333])


@pytest.mark.only("numpy", "torch", "cupy")
@pytest.mark.parametrize(("name", "count"), [("secom", 20), ("mnist", 50), ("10x", 20)])
def test_the_promise_on_the_default_path(xp, dtype, data, secom, name, count):
    if name == "10x":
        counts = scipy.io.mmread(data / "chr21_counts.mtx.gz", spmatrix=False).T.astype(dtype)
        given, X = xp.convert_sparse(counts), counts.toarray()
    else:
        X = np.where(np.isnan(secom), np.nanmean(secom, axis=0), secom)
        if name == "mnist":
            X = np.loadtxt(data / "mnist_5k.csv.gz", np.uint8, delimiter=",")[:, :784]
        given, X = xp(X, dtype), X.astype(dtype)
    assert_promise(anypca.fit(given, count), X, xp)


def test_decathlon(data):
    pd = pytest.importorskip("pandas")
    table = pd.read_csv(data / "data_PCA_Decathlon.csv", sep=";", index_col=0).iloc[:, :10]
    model = anypca.fit(table, scale=True)
    assert_allclose(model.explained_variance[:4], [3.272, 1.737, 1.405, 1.057], atol=5e-4)
    sign = np.sign(model.loadings().loc["Long jump", "PC1"])
    columns = (sign * model.loadings(), model.contributions(), model.cos2())
    for event, figures in {
        "100m": (-0.775, 18.344, 0.6),
        "Long jump": (0.742, 16.822, 0.55),
    }.items():
        assert_allclose([each.loc[event, "PC1"] for each in columns], figures, atol=5e-4)
    scores = sign * model.transform(table) * np.sqrt(41 / 40)  # FactoMineR scales by n.
    rows = (model.contributions(table), model.cos2(table), scores)
    assert_allclose([each.loc["Sebrle", "PC1"] for each in rows], (12.158, 0.695, 4.038), atol=5e-4)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_penguins(data, library):
    reader = pytest.importorskip(library)
    options = {"null_values": "NA"} if library == "polars" else {}
    raw = reader.read_csv(data / "penguins_raw.csv", **options)
    with pytest.raises(ValueError, match=r"not numbers.*'Species'.*'Date Egg'"):
        anypca.fit(raw)
    sizes = raw[["Culmen Length (mm)", "Culmen Depth (mm)", "Flipper Length (mm)", "Body Mass (g)"]]
    model = anypca.fit(sizes.drop_nulls() if library == "polars" else sizes.dropna(), scale=True)
    assert_allclose(model.deviations, [1.6594442, 0.8789293, 0.6043475, 0.3293816], atol=1e-7)


def test_em_does_not_blow_up_nearly_empty_columns(data):
    model = anypca.fit(np.loadtxt(data / "secom.data"), 2, missing="em", scale=True)
    assert model.report.converged
    assert model.explained_variance[0] < 100
    assert model.cos2().sum(axis=1).max() < 1 + 1e-9


def test_supplementary_variables_of_the_decathlon(data):
    pd = pytest.importorskip("pandas")
    table = pd.read_csv(data / "data_PCA_Decathlon.csv", sep=";", index_col=0)
    events = table.iloc[:, :10]
    found = anypca.fit(events, 2, scale=True).correlations(events, table[["Rank", "Points"]][::-1])
    assert abs(found["PC1"]).round(2).to_dict() == {"Rank": 0.67, "Points": 0.96}
