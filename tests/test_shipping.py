"""A fitted estimator goes where scikit-learn's does. `nox -s interop` installs the libraries."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import decaying, normal
from sklearn.base import clone
from sklearn.decomposition import IncrementalPCA
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import anypca

X = decaying(60, 5)
OPTIONS = [{}, {"whiten": "zca", "eps": 0.1, "scale": True}, {"feature_weight": [1, 0, 2, 1, 1]}]


@pytest.fixture(params=OPTIONS, ids=str)
def pipeline(request):
    return make_pipeline(StandardScaler(), anypca.PCA(2, **request.param)).fit(X)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_every_pickle_protocol(pipeline, protocol):
    loaded = pickle.loads(pickle.dumps(pipeline, protocol))
    np.testing.assert_array_equal(loaded.transform(X), pipeline.transform(X))
    assert loaded[-1].partial_fit(X).n_samples_seen_ == 120


def test_it_stands_in_for_incremental_pca():
    ours, theirs = (kind(2, batch_size=7).fit(X) for kind in (anypca.PCA, IncrementalPCA))
    assert clone(ours).batch_size == 7
    assert ours.partial_fit(X[:9]).n_samples_seen_ == theirs.partial_fit(X[:9]).n_samples_seen_
    assert not hasattr(anypca.PCA(), "n_samples_seen_")


def test_skops(pipeline):
    sio, pd = pytest.importorskip("skops.io"), pytest.importorskip("pandas")
    table = pd.DataFrame(X, columns=list("abcde"))
    for fitted, rows in ((pipeline, X), (clone(pipeline[-1]).fit(table), table)):
        stored = sio.dumps(fitted)
        untrusted = sio.get_untrusted_types(data=stored)
        assert set(untrusted) <= {"anypca.PCA", "anypca.PCAModel", "anypca.Moments"}
        loaded = sio.loads(stored, trusted=untrusted)
        np.testing.assert_array_equal(loaded.transform(rows), fitted.transform(rows))


@pytest.mark.parametrize("form", ["cloudpickle", "skops"])
def test_mlflow(pipeline, tmp_path, form):
    flavour = pytest.importorskip("mlflow.sklearn")
    options = {"serialization_format": form, "pip_requirements": []}
    if form == "skops":
        options["skops_trusted_types"] = ["anypca.PCA", "anypca.PCAModel", "anypca.Moments"]
    flavour.save_model(pipeline, tmp_path / "model", **options)
    loaded = flavour.load_model(str(tmp_path / "model"))
    np.testing.assert_array_equal(loaded.transform(X), pipeline.transform(X))


def run_onnx(graph, rows):
    session = pytest.importorskip("onnxruntime").InferenceSession(graph.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: rows})[0]


@pytest.mark.parametrize("options", [*OPTIONS, {"missing": "mean", "center": False}], ids=str)
def test_skl2onnx(options, dtype):
    skl2onnx = pytest.importorskip("skl2onnx")
    anypca.onnx.register()
    rows = (X + 1e4 * options.get("center", True)).astype(dtype)
    rows[normal(60, 5) > (1.5 if "missing" in options else np.inf)] = np.nan
    pipeline = make_pipeline(FunctionTransformer(), anypca.PCA(2, **options)).fit(rows)
    scores = run_onnx(skl2onnx.to_onnx(pipeline, rows[:1]), rows)
    assert scores.dtype == dtype
    assert_allclose(scores, pipeline.transform(rows), atol=1e-5 if dtype == "float32" else 1e-10)


@pytest.mark.parametrize("kind", ["PCA", "Whiten"])
def test_a_layer_exports_to_onnx(kind):
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("onnxscript")
    x = torch.tensor(X[:, :4] + 1e4, dtype=torch.float32)
    net = torch.nn.Sequential(getattr(anypca.nn, kind)(4, 2))
    net(x)
    shapes = [{0: torch.export.Dim("n")}]
    graph = torch.onnx.export(net.eval(), (x,), dynamic_shapes=shapes, verbose=False).model_proto
    assert_allclose(run_onnx(graph, x[:7].numpy()), net(x[:7]), atol=1e-5)
