"""What earlier releases stored opens whole."""

import io
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_same
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import anypca

FIXTURES = Path(__file__).parent / "fixtures"
X = np.array([[i * i % 7, i % 3 + 0.5 * i, 5 * i % 4] for i in range(12)], float)
pytestmark = pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")


def unpickled(name):
    return pickle.loads((FIXTURES / name).read_bytes())


def test_labels_saved_as_text_still_match_their_table():
    table = pytest.importorskip("pandas").DataFrame(X, columns=[400.0, 402.5, 405.0])
    model = anypca.load(FIXTURES / "numbered-v1.npz")
    assert model.feature_names == ("400.0", "402.5", "405.0")
    assert_allclose(model.transform(table.iloc[:, ::-1]), anypca.fit(X, 2).transform(X))
    assert_allclose(model.contributions(X, np.ones(12)).sum(axis=0), 100)


def test_a_file_of_version_2():
    model = anypca.load(FIXTURES / "numbered-v2.npz")
    assert model.feature_names == (400.0, 402.5, 405.0)
    assert_allclose(model.transform(X), anypca.fit(X, 2, whiten=True).transform(X))


@pytest.mark.parametrize("release", ["0.1", "versioned"])
def test_pickles_go_on_working(release):
    stored = unpickled(f"objects-{release}.pkl")
    expected = anypca.fit(X, 2, scale=True, whiten=True)
    assert_allclose(stored["model"].transform(X), expected.transform(X))
    assert stored["model"].outliers(X).q_limit == pytest.approx(expected.outliers(X).q_limit)
    assert_same(anypca.fit(stored["moments"] + anypca.Moments.of(X[8:]), 2), anypca.fit(X, 2))
    gappy = np.where(np.arange(36).reshape(12, 3) == 7, np.nan, X).astype("float32")
    merged = stored["gappy moments"] + anypca.Moments.of(gappy[8:])
    options = {"n_components": 2, "missing": "mean", "scale": True}
    assert_same(anypca.fit(merged, **options), anypca.fit(gappy, **options), tol=1e-5)
    for name in ("fitted", "partly fitted"):
        assert_same(stored[name].model_, anypca.fit(X[:8], 2))
        assert_same(stored[name].partial_fit(X[8:]).model_, anypca.fit(X, 2))


def test_a_pipeline():
    expected = make_pipeline(StandardScaler(), anypca.PCA(2)).fit_transform(X)
    assert_allclose(joblib.load(FIXTURES / "pipeline-0.1.joblib").transform(X), expected)


@pytest.mark.parametrize("release", ["0.1", "versioned"])
def test_pickles_with_tensors(release):
    x, stored = pytest.importorskip("torch").tensor(X), unpickled(f"torch-{release}.pkl")
    expected = anypca.fit(x, 2)
    stored["layer"](x[8:])
    merged = anypca.fit(stored["moments"] + anypca.Moments.of(x[8:]), 2)
    for model in (stored["model"], merged, stored["layer"].model):
        assert_allclose(model.explained_variance, expected.explained_variance, rtol=1e-6)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("anypca") and "._" in f"{module}.{name}"), (module, name)
        return super().find_class(module, name)


def test_new_pickles_name_only_public_classes():
    pd, torch = pytest.importorskip("pandas"), pytest.importorskip("torch")
    table, layer = pd.DataFrame(X), anypca.nn.PCA(3, 2)
    layer(torch.tensor(X))
    objects = [anypca.fit(table, 2), anypca.Moments.of(table), layer, anypca.fit(X).report]
    objects += [anypca.PCA(2).fit(table), anypca.PCA(2).partial_fit(torch.tensor(X))]
    others = [objects[0].summary(), objects[0].outliers(X), anypca.nn.Whiten(3)]
    others += [anypca.PCA(1, feature_axes=1, feature_weight=[1, 0, 2], init=None).fit(X)]
    stored = PublicOnly(io.BytesIO(pickle.dumps([objects, others])))
    model, moments, layer, _, *estimators = stored.load()[0]
    for each in (model, anypca.fit(moments, 2), layer.model, *(pca.model_ for pca in estimators)):
        assert_same(each, anypca.fit(X, 2), tol=1e-6)


def test_a_newer_pickle_is_refused():
    for stored in (anypca.fit(X), anypca.Moments.of(X)):
        with pytest.raises(ValueError, match="Upgrade anypca"):
            object.__new__(type(stored)).__setstate__(stored.__getstate__() | {"version": 9})
