"""Saved models."""

import contextlib
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import decaying

import anypca

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture
def saved(tmp_path):
    anypca.fit(decaying(30, 5), 2).save(tmp_path / "model.npz")
    return tmp_path / "model.npz"


@pytest.mark.parametrize("shape", [(30, 5), (2, 15, 5)])
def test_round_trip(xp, dtype, shape, tmp_path):
    X = xp(decaying(30, 5).reshape(shape), dtype)
    model = anypca.fit(X, 2, scale=True, whiten="zca", missing="mean")
    model.save(tmp_path / "no suffix")
    loaded = anypca.load(tmp_path / "no suffix")
    assert type(loaded.components) is np.ndarray
    assert (loaded.report, loaded.missing, loaded.n_samples) == (model.report, "mean", shape[-2])
    assert_array_equal(xp.numpy(loaded.to(X).transform(X)), xp.numpy(model.transform(X)))
    assert_array_equal(xp.numpy(loaded.to(X).score_samples(X)), xp.numpy(model.score_samples(X)))


def test_version_1_still_opens():
    model = anypca.load(FIXTURES / "model-v1.npz")
    assert model.feature_names == ("länge", "$b$")
    assert (model.n_samples, model.whiten, model.missing) == (3, True, "mean")
    assert_allclose(model.components, [[0.6, 0.8]])
    assert_allclose(model.transform([[6.0, 8.0], [np.nan, 4.0]]), [[1.0], [0.0]], atol=1e-12)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match=r"No space.*model\.npz"):
        anypca.fit(decaying(9, 3)).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def rewrite(path, header=(), **arrays):
    members = dict(np.load(path))
    text = json.dumps(json.loads(members["header"].tobytes()) | dict(header))
    np.savez(path, **members | arrays | {"header": np.frombuffer(text.encode(), np.uint8)})


def claim_a_terabyte(path):
    member = io.BytesIO()
    header = {"descr": "|u1", "fortran_order": False, "shape": (2**40,)}
    np.lib.format.write_array_header_1_0(member, header)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("header.npy", member.getvalue())


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "cut short"),
        (lambda path: path.write_bytes(b""), "cut short"),
        (lambda path: np.savez(path, x=np.ones(3)), "not a model saved by anypca"),
        (lambda path: rewrite(path, {"version": 4}), "version 4.*upgrade"),
        (lambda path: rewrite(path, {"whiten": "maybe"}), "whiten"),
        (lambda path: rewrite(path, {"feature_names": ["a"]}), "names"),
        (lambda path: rewrite(path, deviations=np.ones(3)), "deviations is damaged"),
        (lambda path: rewrite(path, deviations=np.array([print, 1])), "damaged"),
        (lambda path: np.savez_compressed(path, header=np.zeros(10**7, "u1")), "larger than"),
        (claim_a_terabyte, "does not match"),
    ],
)
def test_an_unusable_file_is_named_with_its_cause(saved, damage, cause):
    damage(saved)
    with pytest.raises(ValueError, match=rf"model\.npz.*{cause}"):
        anypca.load(saved)


def test_random_damage_gives_an_error_or_the_same_model(saved):
    original, model, rng = saved.read_bytes(), anypca.load(saved), np.random.default_rng(0)
    tracemalloc.start()
    try:
        for _ in range(1000):
            damaged = np.frombuffer(original, np.uint8).copy()
            damaged[rng.integers(len(damaged), size=2)] = rng.choice([0, 1, 127, 255], 2)
            saved.write_bytes(damaged.tobytes())
            with contextlib.suppress(ValueError):
                assert_array_equal(anypca.load(saved).covariance(), model.covariance())
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()
