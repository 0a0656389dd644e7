"""Moments, batches, files and other devices."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_promise, assert_same, decaying, normal, planted, tolerance

import anypca
from anypca import Moments

SIZES = [1, 0, 700, 2, 1, 0, 1500, 40]


def split(X):
    return np.split(X, np.cumsum(SIZES))


@pytest.mark.parametrize("options", [{}, {"scale": True}, {"center": False}], ids=str)
@pytest.mark.parametrize("factor", [1, 1e-25, 1e25])
def test_any_batches_keep_the_promise(xp, dtype, options, factor):
    X = planted(2500, 20, np.logspace(0, -5, 20)) + np.linspace(1e3, 1e3 + 1, 2500)[:, None]
    X = xp.numpy(xp(X * factor, dtype))
    model = anypca.fit_batches(map(xp, split(X)), **options)
    assert xp.owns(model.components)
    assert (xp.numpy(model.components).dtype, model.report.passes) == (X.dtype, 1)
    assert_promise(model, X, xp, one_pass=True, **options)


def test_moments_merge_in_any_order_and_pickle(xp):
    X = decaying(2500, 8)
    parts = [pickle.loads(pickle.dumps(Moments.of(xp(part)))) for part in split(X)]
    for total in (sum(parts), sum(parts[::-2]) + sum(parts[1::2])):
        assert total.n_samples == 2500
        for solver in ("auto", "auto", "krylov"):
            assert_same(anypca.fit(total, 3, solver=solver), anypca.fit(X, 3), xp, tolerance(xp))


def test_moments_hold_no_reference_to_a_reused_buffer():
    X, buffer = decaying(40, 3), np.empty((10, 3))

    def refilled():
        for part in np.split(X, 4):
            buffer[:] = part
            yield buffer

    assert_same(anypca.fit_batches(refilled(), 2), anypca.fit(X, 2))
    assert X[3].tobytes() not in pickle.dumps(Moments.of(X))


def test_gaps_take_the_mean_of_all_batches(xp):
    X = decaying(2500, 6) + np.linspace(0, 5, 2500)[:, None]
    X[normal(2500, 6, seed=1) > 1] = X[:800, 2] = np.nan
    model = anypca.fit_batches(map(xp, split(X)), 3, missing="mean", scale=True)
    assert_same(model, anypca.fit(X, 3, missing="mean", scale=True), xp, tolerance(xp))


@pytest.mark.only("torch")
@pytest.mark.parametrize("labelled", [False, True])
def test_data_loader(xp, labelled):
    from torch.utils.data import DataLoader, TensorDataset

    X = decaying(100, 6)
    rows = TensorDataset(xp(X).requires_grad_(), xp(np.arange(100))) if labelled else xp(X)
    assert_same(anypca.fit_batches(DataLoader(rows, 7, shuffle=True), 2), anypca.fit(X, 2), xp)


def test_a_bad_batch_is_named():
    with pytest.raises(ValueError, match=r"batch 1.*row 5.*NaN.*row 0, column 0"):
        anypca.fit_batches([normal(5, 3), normal(5, 3) * np.nan])
    with pytest.raises(ValueError, match=r"batch 1.*4 features"):
        anypca.fit_batches([normal(5, 3), normal(5, 4)])
    with pytest.raises(ValueError, match="0 samples"):
        anypca.fit_batches([])


def test_a_wide_stream_is_refused_but_a_list_is_iterated():
    X = planted(60, 17_000, 0.5 ** np.arange(20))
    batches = np.split(X, 3)
    stream = iter(batches)
    with pytest.raises(ValueError, match=r"17000 columns.*limit is 16384.*read again"):
        anypca.fit_batches(stream, 3)
    assert len(list(stream)) == 2
    model = anypca.fit_batches(batches, 3)
    assert model.report.solver == "krylov"
    assert_promise(model, X)


def test_batches_that_change_between_passes_are_refused():
    class Augmented:
        seed = 0

        def __iter__(self):
            self.seed += 1
            yield normal(30, 5, seed=self.seed)

    with pytest.raises(ValueError, match="changed between passes"):
        anypca.fit_batches(Augmented(), 2, solver="svd")


@pytest.fixture(params=["memmap", "h5py", "zarr"])
def store(request, tmp_path):
    """A function that writes an array to a file and opens it."""

    def memmap(name, values):
        np.save(tmp_path / f"{name}.npy", values)
        return np.load(tmp_path / f"{name}.npy", mmap_mode="r+" if name == "out" else "r")

    if request.param == "memmap":
        yield memmap
    elif request.param == "zarr":
        zarr = pytest.importorskip("zarr")
        yield lambda name, values: zarr.create_array(tmp_path / name, data=values)
    else:
        with pytest.importorskip("h5py").File(tmp_path / "data.h5", "w") as file:
            yield lambda name, values: file.create_dataset(name, data=values)


@pytest.mark.parametrize("kind", ["uint8", "float16", ">f4", "float64"])
@pytest.mark.parametrize(
    ("shape", "solver"), [((900, 30), "auto"), ((30, 900), "gram"), ((200, 90), "krylov")]
)
def test_files(store, monkeypatch, kind, shape, solver):
    monkeypatch.setattr(anypca._backends.HOST, "block_budget", 20_000)
    X = (decaying(*shape) * 20 + 100).astype(kind)
    stored = store("x", X)
    model = anypca.fit(stored, 3, solver=solver)
    assert_promise(model, X)
    out = store("out", np.zeros((len(X), 3)))
    assert model.transform(stored, out=out) is out
    for scores in (out[...], model.transform(stored)):
        assert_allclose(scores, model.transform(X), atol=0.05 if kind == "float16" else 1e-3)


@pytest.mark.usefixtures("two_threads")
def test_a_file_is_never_converted_whole(store):
    X = np.random.default_rng(0).integers(0, 256, (400_000, 100), np.uint8)
    stored = store("x", X)
    tracemalloc.start()
    anypca.fit(stored, 2).transform(stored)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 64 * 2**20


def test_out_must_fit():
    model = anypca.fit(normal(9, 4), 2)
    with pytest.raises(ValueError, match=r"shape \(9, 2\)"):
        model.transform(normal(9, 4), out=np.zeros((9, 2), int))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("solver", ["auto", "gram", "krylov"])
def test_host_data_is_sent_to_a_chosen_device(xp, solver):
    X, like = decaying(300, 40), xp([0.0])
    for model in (
        anypca.fit(X, 3, device=like, solver=solver),
        anypca.fit_batches(np.split(X, 3), 3, device=like),
    ):
        assert xp.owns(model.components)
        assert_same(model, anypca.fit(X, 3), xp, tolerance(xp))


def test_progress_bars(capsys):
    X = decaying(5000, 20)
    model = anypca.fit(X, 2)
    assert not capsys.readouterr().err
    for call in (anypca.fit, Moments.of, model.transform):
        call(X, progress=True)
        assert "5000/5000" in capsys.readouterr().err
    anypca.fit_batches(np.split(X, 5), 2, progress=True)
    assert "5000 rows" in capsys.readouterr().err


def test_waiting_rows_are_summed_once(monkeypatch):
    from anypca._centring import moments

    rows, measure = [], moments._measure
    monkeypatch.setattr(
        moments, "_measure", lambda *args: rows.append(args[0].shape[0]) or measure(*args)
    )
    X, pca = decaying(300, 8), anypca.PCA(2)
    for batch in np.split(X, 3):
        pca.partial_fit(batch).transform(batch)
    assert rows == [100, 100, 100]
    assert_same(pca.model_, anypca.fit(X, 2))
