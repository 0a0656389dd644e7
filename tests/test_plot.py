"""Plots draw the model's numbers, and users' text as typed."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import decaying, normal

import anypca

plt = pytest.importorskip("matplotlib.pyplot")
NAMES = ["$a_1$", "_hidden", "x<y", r"$\bad$"]


@pytest.fixture
def ax():
    figure, ax = plt.subplots()
    yield ax
    figure.canvas.draw()
    plt.close(figure)


def test_scree(xp, ax):
    model = anypca.fit(xp([[-3.0, 1.0], [0.0, -2.0], [3.0, 1.0]]))
    assert anypca.plot.scree(model, threshold=0.9, ax=ax) is ax
    assert_allclose([bar.get_height() for bar in ax.patches], [75, 25], rtol=1e-5)
    assert_allclose([line.get_ydata() for line in ax.lines], [[75, 100], [90, 90]], rtol=1e-5)


@pytest.mark.parametrize("plot", ["scores", "biplot"])
def test_points_are_the_scores(xp, ax, plot):
    X = xp(decaying(40, 5))
    model = anypca.fit(X, 3)
    assert (
        getattr(anypca.plot, plot)(
            model, X, xp(np.arange(40) % 3, "int32"), components=(2, 0), ax=ax
        )
        is ax
    )
    drawn, scores = ax.collections[0].get_offsets(), xp.numpy(model.transform(X))
    assert_allclose(np.sort(drawn, axis=0), np.sort(scores[:, [2, 0]], axis=0))
    assert ax.get_xlabel() == f"PC3 ({model.summary().percent[2]:.1f}%)"


def test_correlation_circle_names_only_the_strongest(xp, ax):
    model = anypca.fit(xp(decaying(50, 590)), 2)
    anypca.plot.correlation_circle(model, top=5, ax=ax)
    strongest = np.argsort(xp.numpy(model.cos2()).sum(axis=1))[-5:]
    assert {text.get_text() for text in ax.texts} == {"", *(f"x{j}" for j in strongest)}


@pytest.mark.parametrize(("width", "row"), [(2, None), (6, None), (6, -1)])
def test_a_full_reconstruction_is_the_original(xp, ax, width, row):
    X = xp(decaying(40, width))
    anypca.plot.reconstruction(anypca.fit(X, whiten=True), X, row=row, ax=ax)
    drawn = (
        [line.get_ydata() for line in ax.lines]
        if row
        else [c.get_offsets() for c in ax.collections]
    )
    assert_allclose(*(drawn if len(drawn) == 2 else drawn[0].T), atol=1e-4)


def test_names_and_labels_stay_text(ax):
    table = pytest.importorskip("pandas").DataFrame(decaying(40, 4), columns=NAMES)
    anypca.plot.biplot(anypca.fit(table, 2), table, NAMES * 10, ax=ax)
    for texts in (ax.texts, ax.get_legend().get_texts()):
        assert {text.get_text() for text in texts if not text.get_parse_math()} == set(NAMES)


def test_a_sample_keeps_far_rows_and_rare_labels(ax):
    X, labels = normal(200_000, 2), np.arange(200_000) == 5
    X[77] = 50
    anypca.plot.scores(anypca.fit(X), X, labels, ax=ax)
    dots = ax.collections[0]
    assert len(dots.get_offsets()) == 20_000
    assert dots.get_offsets().max() > 60
    assert len(np.unique(dots.get_facecolors(), axis=0)) == 2


def test_too_few_components(ax):
    with pytest.raises(ValueError, match="fit more"):
        anypca.plot.scores(anypca.fit(normal(9, 3), 1), normal(9, 3), ax=ax)
