"""Labels are data: they keep their type, and weights are matched by them."""

import datetime
import decimal
import enum
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_same, decaying

import anypca

pd = pytest.importorskip("pandas")

COLUMNS = {
    "floats": pd.Index([400.0, 402.5, 405.0], name="nm"),
    "float32": pd.Index([0.1, 0.2, np.nan], "float32"),
    "integers": pd.Index([2, 1, 0]),
    "range": pd.RangeIndex(3),
    "mixed": pd.Index([1, "1", None], object),
    "others": pd.Index([decimal.Decimal("1.50"), b"\xff", datetime.timedelta(1, 2, 3)]),
    "dates": pd.Index([datetime.date(2020, 1, day) for day in (1, 2, 3)]),
    "times": pd.date_range("2020-03-28", periods=3, tz="Europe/Paris"),
    "nanoseconds": pd.to_datetime([1, 2, 10**18 + 1]),
    "durations": pd.to_timedelta([1, 2, 4], "h"),
    "periods": pd.period_range("2020", periods=3, freq="Q"),
    "bins": pd.cut([0.5, 1.5, 2.5], [0, 1, 2, 3, 4]),
    "tuples": pd.Index([(1, "a"), (2, "b"), (3,)], tupleize_cols=False),
    "levels": pd.MultiIndex.from_arrays(
        [["a", "a", "b"], pd.to_datetime(["2020", "2021", "2020"])], names=["site", None]
    ),
}


def table_with(columns, rows=12):
    return pd.DataFrame(decaying(rows, 3), [f"row {at}" for at in range(rows)], columns)


@pytest.mark.parametrize("kind", COLUMNS)
@pytest.mark.parametrize("dtype", ["float64", "Float64"])
def test_labels_come_back_as_given(kind, dtype, tmp_path):
    table = table_with(COLUMNS[kind])
    given, shuffled = table.astype(dtype), table.iloc[:, [2, 0, 1]]
    fitted = anypca.fit(given)
    fitted.save(tmp_path / "model")
    merged = anypca.fit(anypca.Moments.of(given[:5]) + anypca.Moments.of(shuffled[5:]))
    streamed = anypca.fit_batches([given[:5], shuffled[5:]])
    stored = (anypca.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted)))
    for model in (fitted, merged, streamed, *stored):
        assert list(map(type, model.feature_names)) == list(map(type, table.columns.tolist()))
        rebuilt = model.inverse_transform(model.transform(shuffled))
        pd.testing.assert_frame_equal(rebuilt, table, check_column_type="equiv")
        assert model.loadings().index.equals(table.columns)
    assert anypca.fit(given, whiten="zca").transform(shuffled).columns.equals(table.columns)


def test_text_labels_match_those_that_print_the_same():
    pl, table = pytest.importorskip("polars"), table_with(COLUMNS["floats"])
    model = anypca.fit(table)
    scores = model.transform(pl.from_pandas(table.iloc[:, ::-1].rename(columns=str)))
    assert_allclose(scores.to_numpy(), model.transform(table))
    assert model.inverse_transform(scores).columns == ["400.0", "402.5", "405.0"]


class Colour(enum.Enum):
    RED, GREEN, BLUE = 1, 2, 3


def test_a_label_of_an_unknown_class_is_saved_as_text(tmp_path):
    table = table_with(list(Colour))
    anypca.fit(table).save(tmp_path / "model")
    model = anypca.load(tmp_path / "model")
    assert model.feature_names[0] == "Colour.RED"
    assert_allclose(model.transform(table.iloc[:, ::-1]), anypca.fit(table).transform(table))


def test_a_model_with_pandas_labels_loads_without_pandas(tmp_path):
    anypca.fit(table_with(COLUMNS["periods"])).save(tmp_path / "model")
    code = "import sys, anypca; sys.modules['pandas'] = None; m = anypca.load(sys.argv[1]); "
    code += "print(m.feature_names[0], m.loadings().shape)"
    source = Path(anypca.__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model"], cwd=source)
    assert printed.decode().strip() == "2020Q1 (3, 3)"


WEIGHTED = {
    "fit": lambda table, weights: anypca.fit(table, 2, sample_weight=weights),
    "moments": lambda table, weights: anypca.fit(anypca.Moments.of(table, weights), 2),
    "batches": lambda table, weights: anypca.fit_batches(
        [table[:5], table[5:]], 2, sample_weight=weights
    ),
    "batches again": lambda table, weights: anypca.fit_batches(
        [table[:5], table[5:]], 2, sample_weight=weights, solver="svd"
    ),
    "estimator": lambda table, weights: anypca.PCA(2).fit(table, sample_weight=weights).model_,
    "later batch": lambda table, weights: (
        anypca.PCA(2).partial_fit(table[:0]).partial_fit(table, sample_weight=weights).model_
    ),
}


@pytest.mark.parametrize("route", WEIGHTED)
def test_weights_are_matched_by_label(route):
    table, fit = table_with(list("abc")), WEIGHTED[route]
    weights = pd.Series(np.arange(12.0), table.index)
    expected = anypca.fit(table, 2, sample_weight=weights.to_numpy())
    assert_same(fit(table, weights[::-1]), expected)
    assert_same(fit(table.set_axis([7] * 12), weights.set_axis([7] * 12)), expected)
    assert_allclose(expected.contributions(table, weights[::-1]).sum(), 100)
    with pytest.raises(ValueError, match=r"lacks the table's row 'row 0'.*to_numpy"):
        fit(table, weights.reset_index(drop=True))
    with pytest.raises(ValueError, match="repeated labels"):
        fit(table.set_axis([1, 2] * 6), weights.set_axis([2, 1] * 6))


def test_xarray_weights_are_matched_by_their_coordinates():
    xr, table = pytest.importorskip("xarray"), table_with(list("abc"))
    weights = pd.Series(np.arange(12.0), table.index)
    for given in (table, xr.DataArray(table)):
        model = anypca.fit(given, 2, sample_weight=weights[::-1].to_xarray())
        assert_same(model, anypca.fit(table, 2, sample_weight=weights))


def test_batches_that_each_count_from_zero_are_not_matched_twice():
    batch = table_with(list("abc"), 5).reset_index(drop=True)
    with pytest.raises(ValueError, match="two batches"):
        anypca.fit_batches([batch, batch], sample_weight=pd.Series(np.arange(10.0)))


def test_plots_take_labels_of_any_type_and_match_groups_by_label():
    pytest.importorskip("matplotlib")
    table = table_with(COLUMNS["floats"])
    model, groups = anypca.fit(table), pd.Series(np.arange(12) < 3, table.index)
    drawn = [anypca.plot.biplot(model, table, each) for each in (groups, groups[::-1])]
    assert_allclose(*(ax.collections[0].get_facecolors() for ax in drawn))
    assert "402.5" in [text.get_text() for text in drawn[0].texts]
