"""pandas, polars and Arrow tables."""

import decimal
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import assert_same, normal

import anypca

pd, pl, pa = (pytest.importorskip(name) for name in ("pandas", "polars", "pyarrow"))


@pytest.fixture
def table():
    numbers = (normal(20, 3) * 10).round()
    columns = {"a": numbers[:, 0], "b": numbers[:, 1].astype(int), "c": numbers[:, 2] > 0}
    return pd.DataFrame(columns, index=[f"row {number}" for number in range(20)])


KINDS = {
    "mixed": lambda table: table,
    "nullable": lambda table: table.convert_dtypes(),
    "arrow-backed": lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda table: table.astype(object),
    "decimals": lambda table: table.assign(b=[decimal.Decimal(int(b)) for b in table["b"]]),
    "polars": pl.from_pandas,
    "pyarrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
}


@pytest.mark.parametrize("gap", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_any_numeric_columns(table, kind, gap):
    table.iloc[3, 0] = np.nan if gap else 1
    model = anypca.fit(KINDS[kind](table), 2, missing="mean")
    plain = anypca.fit(table.to_numpy(float), 2, missing="mean")
    assert_same(model, plain)
    assert model.feature_names == ("a", "b", "c")
    scores = model.transform(KINDS[kind](table[["c", "a", "b"]]))
    assert type(scores) is type(model.loadings()) is type(KINDS[kind](table))
    assert_allclose(np.asarray(scores["PC2"]), plain.transform(table.to_numpy(float))[:, 1])
    assert_allclose(np.asarray(model.inverse_transform(scores)["b"])[:3], table["b"][:3], atol=0.1)
    assert (
        len(model.score_samples(KINDS[kind](table)))
        == len(model.outliers(KINDS[kind](table)).q)
        == 20
    )


def test_results_keep_index_and_names(table, tmp_path):
    anypca.fit(table, 2).save(tmp_path / "model")
    model = anypca.load(tmp_path / "model")
    scores = model.transform(table)
    for result in (
        scores,
        model.cos2(table),
        model.score_samples(table),
        model.outliers(table).flagged,
    ):
        assert result.index.equals(table.index)
    rebuilt = model.inverse_transform(scores[["PC2", "PC1"]])
    assert rebuilt.equals(model.inverse_transform(scores))
    assert list(rebuilt.columns) == list(model.loadings().index) == ["a", "b", "c"]
    assert list(model.summary().to_frame().index) == ["PC1", "PC2"]
    assert model.summary().to_frame("polars").columns == [
        "component",
        "variance",
        "percent",
        "cumulative",
    ]


def test_batches_are_matched_by_name(table):
    first, second = table[:9], table[9:][["b", "c", "a"]]
    assert_same(anypca.fit_batches([first, second], 2), anypca.fit(table, 2))
    assert_same(
        anypca.fit(anypca.Moments.of(first) + anypca.Moments.of(second), 2), anypca.fit(table, 2)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.assign(who="x", when=pd.Timestamp(0)), "not numbers: 'who'.*'when'"),
        (lambda t: t.assign(b=t["b"].astype("category")), "not numbers: 'b'"),
        (lambda t: t.assign(b=t["b"] * 1j), "not numbers: 'b'"),
        (lambda t: t.assign(a="1,5"), "'a' seem to hold numbers with decimal commas"),
        (lambda t: t.set_axis(["a", "b", "a"], axis=1), "Duplicate column names: 'a'"),
        (lambda t: t.assign(b=np.nan), "missing .* column 'b'"),
        (lambda t: t.assign(b=np.inf), "inf.*column 'b'"),
    ],
)
def test_bad_columns_are_named(table, change, message):
    with pytest.raises(ValueError, match=message):
        anypca.fit(change(table), missing="mean")


def test_decimal_commas_in_polars():
    with pytest.raises(ValueError, match="decimal_comma=True"):
        anypca.fit(pl.read_csv(io.StringIO("a;b\n1,5;2\n2,5;1\n"), separator=";"))


def test_other_columns_are_named(table):
    with pytest.raises(ValueError, match=r"\(missing: 'b'\)"):
        anypca.fit(table).transform(table.rename(columns={"b": "z"}))


def test_the_estimator_goes_by_position_and_returns_arrays(table):
    numbered = table.set_axis([2, 1, 0], axis=1)
    pca = anypca.PCA(2).fit(numbered)
    assert_allclose(pca.transform(numbered.set_axis([0, 1, 2], axis=1)), pca.fit_transform(table))
    assert type(pca.transform(table)) is np.ndarray
    with pytest.raises(ValueError, match="same order"):
        pca.transform(table[["b", "a", "c"]])


def test_a_labelled_row_is_matched_by_name():
    table = pd.DataFrame({"a": [1.0, 2, 4, 8], "b": [3, 1, 3, 1]})
    model = anypca.fit(table)
    assert_allclose(model.transform(table.iloc[0][::-1]), model.transform(table).iloc[0])


def test_outliers_of_an_arrow_table():
    table = pytest.importorskip("pyarrow").table({"a": [1.0, 2, 4, 8], "b": [3.0, 1, 3, 1]})
    assert anypca.fit(table, 1).outliers(table, 0.001).flagged.to_pylist() == [False] * 4


@pytest.mark.parametrize("index_name", [None, "id"])
def test_a_stored_pandas_index_is_no_feature(index_name):
    frame = pd.DataFrame(normal(60, 3), columns=list("abc")).query("a > 0").rename_axis(index_name)
    stored, model = pa.Table.from_pandas(frame), anypca.fit(frame, 2)
    assert stored.num_columns == 4
    assert_same(anypca.fit_batches(stored.to_batches(7), 2), model)
    for X in [stored] if index_name else [stored, pl.from_arrow(stored)]:
        assert_same(anypca.fit(X, 2), model)
        assert_same(anypca.fit(X, 2, feature_weight=np.ones(3)), model)
        assert_allclose(anypca.PCA(2).fit(X).transform(X), model.transform(frame), atol=1e-12)


def test_a_stored_index_is_read_by_a_model_that_has_that_column():
    frame = pd.DataFrame(normal(20, 3), columns=["a", "b", "id"])
    model, stored = anypca.fit(frame, 2), pa.Table.from_pandas(frame.set_index("id"))
    assert_allclose(model.transform(stored).to_pandas(), model.transform(frame))
    assert_allclose(anypca.PCA(2).fit(frame).transform(stored), model.transform(frame))


@pytest.mark.parametrize(("kind", "dtype"), [("Int128", "float64"), ("Float16", "float32")])
def test_the_widest_and_narrowest_columns_of_polars(kind, dtype):
    X = np.round(10 * normal(30, 3))
    model = anypca.fit(pl.DataFrame(X).cast(getattr(pl, kind)), 2)
    assert model.components.dtype == dtype
    assert_same(model, anypca.fit(X, 2), tol=1e-5)
