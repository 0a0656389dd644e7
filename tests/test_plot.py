"""Plots draw the model's numbers, and users' text as typed."""

import itertools
import warnings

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


@pytest.mark.parametrize("row", [None, -1])
def test_a_full_reconstruction_is_the_original(xp, ax, row):
    X = xp(decaying(40, 6))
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


def assert_apart(ax, count):
    ax.figure.canvas.draw()
    boxes = [
        text.get_window_extent() for text in ax.texts if text.get_visible() and text.get_text()
    ]
    assert len(boxes) == count
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_row_names_do_not_overlap_at_any_size(ax):
    X = np.repeat(normal(10, 3), 3, axis=0)
    anypca.plot.scores(anypca.PCA().fit(X), X, names=[f"sample {i}" for i in range(30)], ax=ax)
    for size in ((6.4, 4.8), (9, 4)):
        ax.figure.set_size_inches(size)
        assert_apart(ax, 30)


def test_an_ellipse_holds_its_share_of_its_group(ax):
    X, groups = normal(4000, 2) @ [[3, 1], [0, 1]], np.arange(4000) % 2
    X[groups == 1] = X[groups == 1, ::-1] + 9
    model = anypca.fit(X)
    anypca.plot.scores(model, X, groups, ellipses=0.9, ax=ax)
    for group, ellipse in enumerate(ax.patches):
        points = ax.transData.transform(model.transform(X[groups == group]))
        assert ellipse.contains_points(points, radius=0).mean() == pytest.approx(0.9, abs=0.02)
    assert (
        len({path.vertices.tobytes() for path in ax.collections[0].get_paths()}) == group + 1 == 2
    )


def test_a_numeric_label_gets_a_colour_bar(ax):
    pd, X = pytest.importorskip("pandas"), normal(9, 2)
    anypca.plot.scores(anypca.fit(X), X, pd.Series(X[:, 0], name="$x$"), ax=ax)
    assert ax.collections[0].colorbar.ax.get_ylabel() == "$x$"
    assert sorted(ax.collections[0].get_array()) == sorted(X[:, 0])


def test_dates_gaps_and_categories_as_labels(ax):
    pd, X = pytest.importorskip("pandas"), normal(30, 2)
    model, clusters = anypca.fit(X), pd.Series(np.arange(30) % 12, dtype="category")
    for labels in (
        pd.Series(pd.date_range("2020", periods=30)),
        np.where(X[:, 0] > 0, X[:, 1], np.nan),
    ):
        dots = anypca.plot.scores(model, X, labels, ax=ax).collections[-1]
        assert dots.colorbar
        assert np.ma.count(dots.get_offsets()) == 60
    texts = anypca.plot.scores(model, X, clusters, ax=ax).get_legend().get_texts()
    assert [text.get_text() for text in texts] == list(map(str, range(12)))


def test_loadings_are_sorted_bars_for_named_variables(ax):
    table = pytest.importorskip("pandas").DataFrame(decaying(40, 4), columns=NAMES)
    model = anypca.fit(table)
    anypca.plot.loadings(model, 1, ax=ax)
    expected = model.loadings()["PC2"].sort_values(ascending=False)
    assert_allclose([bar.get_width() for bar in ax.patches], expected)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(expected.index)


@pytest.mark.parametrize("label", [float, "{} nm".format], ids=["numbers", "text"])
def test_loadings_are_lines_for_spectra(ax, label):
    waves = np.arange(900, 1000, 2)
    model = anypca.fit(
        pytest.importorskip("pandas").DataFrame(decaying(9, 50), columns=map(label, waves))
    )
    anypca.plot.loadings(model, ax=ax)
    assert_allclose(ax.lines[2].get_xydata(), np.c_[waves, model.loadings()["PC3"]])


def test_two_feature_axes_are_drawn_as_pictures(xp, ax):
    images = xp(decaying(40, 12).reshape(40, 3, 4))
    model = anypca.fit(images, 2, feature_axes=(1, 2))
    anypca.plot.loadings(model, ax=ax)
    drawn = [each.images[0] for each in ax.figure.axes if each.images]
    assert_allclose([each.get_array().ravel() for each in drawn], xp.numpy(model.loadings()).T)
    assert drawn[1].norm(0) == 0.5
    figure = anypca.plot.reconstruction(model, images, row=7).figure
    plt.close(figure)
    expected = [xp.numpy(x)[7] for x in (images, model.inverse_transform(model.transform(images)))]
    assert_allclose([each.images[0].get_array() for each in figure.axes[:2]], expected, atol=1e-5)


def test_two_columns_are_rebuilt_on_the_first_axis(ax):
    X = decaying(40, 2)
    anypca.plot.reconstruction(anypca.fit(X), X, ax=ax)
    first = anypca.fit(X, 1)
    assert_allclose(
        [c.get_offsets() for c in ax.collections], [X, first.inverse_transform(first.transform(X))]
    )


def test_outliers_are_named_and_explained(xp, ax):
    X = decaying(200, 6)
    model = anypca.fit(xp(X), 2)
    X[17, 4] += 30
    found = model.outliers(xp(X), alpha=0.001)
    bars = anypca.plot.outliers(model, xp(X), alpha=0.001, row=17, top=3, ax=ax)
    assert (ax.lines[0].get_xdata()[0], ax.lines[1].get_ydata()[0]) == found[2:4]
    assert {int(text.get_text()) for text in ax.texts} == set(
        np.flatnonzero(xp.numpy(found.flagged))
    )
    assert bars.get_yticklabels()[0].get_text() == "x4"
    share = xp.numpy(found.q_contributions)[17, 4] / xp.numpy(found.q)[17]
    assert bars.patches[3].get_width() == pytest.approx(100 * share, rel=1e-4)


def test_a_long_scree_and_the_circle_use_their_room(ax):
    model = anypca.fit(decaying(100, 80))
    assert anypca.plot.scree(model, ax=ax).get_yscale() == "log"
    assert_allclose(ax.lines[0].get_ydata(), model.summary().percent)
    circle = anypca.plot.correlation_circle(model)
    assert_apart(circle, 12)
    assert circle.patches[0].get_window_extent().width > 0.9 * circle.bbox.width
    plt.close(circle.figure)


def test_a_name_is_drawn_in_a_font_that_has_it(ax):
    X = normal(2, 2)
    anypca.plot.scores(anypca.fit(X), X, names=["ⓐ", "b"], ax=ax)  # Only STIX has the first.
    with warnings.catch_warnings(action="error"):
        ax.figure.canvas.draw()
    assert sorted(len(text.get_fontfamily()) for text in ax.texts) == [1, 2]


@pytest.mark.parametrize(
    ("plot", "options", "says"),
    [
        ("scores", {"labels": [1, 2]}, "2 labels for 9 rows"),
        ("scores", {"names": ["a"]}, "1 names for 9 rows"),
        ("scores", {"components": (0, "PC2")}, "got .0, 'PC2'"),
        ("outliers", {"row": "nobody"}, "no row 'nobody'"),
        ("reconstruction", {"row": -10}, "no row -10"),
    ],
)
def test_bad_input_is_named(ax, plot, options, says):
    with pytest.raises(ValueError, match=says):
        getattr(anypca.plot, plot)(anypca.fit(normal(9, 3)), normal(9, 3), ax=ax, **options)


def test_too_few_components(ax):
    with pytest.raises(ValueError, match="fit more"):
        anypca.plot.scores(anypca.fit(normal(9, 3), 1), normal(9, 3), ax=ax)
