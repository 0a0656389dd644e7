"""Time each feature on a table of 20 columns, at a thousand and at a million rows."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
import xarray as xr
from timing import best, readable, show, show_header
from workloads import dense

import anypca


def drawn(plot, *arguments):
    def call():
        figure = plot(*arguments).figure
        figure.savefig(io.BytesIO())
        plt.close(figure)

    return call


def features(rows):
    X, rng = dense(rows, 20, "float64", decay=1), np.random.default_rng(0)
    gaps = np.where(rng.random(X.shape) < 0.2, np.nan, X)
    table, weights, labels = pd.DataFrame(X).add_prefix("x"), rng.random(rows), np.arange(rows) % 5
    nullable, polars, tensor = table.astype("Float64"), pl.from_numpy(X), torch.from_numpy(X)
    model, estimated = anypca.fit(table, 4, scale=True), anypca.fit(gaps, 4, missing="em")
    layer, scores = anypca.nn.PCA(20, 4), model.transform(table)
    maps, lists = X.reshape(-1, 20, 100), pa.FixedSizeListArray.from_arrays(X.ravel(), 20)
    field = xr.DataArray(
        X.reshape(-1, 4, 5), {"lat": range(4), "lon": range(5)}, ("t", "lat", "lon")
    )
    arrow, half, some = pa.Table.from_pandas(table), X.astype("float16"), np.arange(20) % 4
    unnamed = anypca.fit(half, 4)
    return {
        "`fit`, array": lambda: anypca.fit(X, 4),
        "`fit`, pandas": lambda: anypca.fit(table, 4),
        "`fit`, nullable pandas": lambda: anypca.fit(nullable, 4),
        "`fit`, polars": lambda: anypca.fit(polars, 4),
        "`fit`, Arrow reader": lambda: anypca.fit(arrow.to_reader(50_000), 4),
        "`fit`, column of lists": lambda: anypca.fit(lists, 4),
        "`fit`, DataArray": lambda: anypca.fit(field, 4, feature_axes=("lat", "lon")),
        "`feature_axes=1`": lambda: anypca.fit(maps, 4, feature_axes=1),
        "`feature_weight`, some 0": lambda: anypca.fit(X, 4, feature_weight=some),
        "`sample_weight`": lambda: anypca.fit(X, 4, sample_weight=weights),
        '`"threshold"`': lambda: anypca.fit(X, "threshold"),
        '`"parallel"`': lambda: anypca.fit(X, "parallel"),
        '`missing="mean"`, a fifth missing': lambda: anypca.fit(gaps, 4, missing="mean"),
        '`missing="em"`': lambda: anypca.fit(gaps, 4, missing="em"),
        '`transform` after `"em"`': lambda: estimated.transform(gaps),
        "`transform`, pandas": lambda: model.transform(table),
        "`transform`, float16": lambda: unnamed.transform(half),
        "`inverse_transform`": lambda: model.inverse_transform(scores),
        "`score_samples`": lambda: model.score_samples(table),
        "`contributions(X)`": lambda: model.contributions(table),
        "`cos2(X)`": lambda: model.cos2(table),
        "`varimax(X)`": lambda: model.varimax(table),
        "`outliers`": lambda: model.outliers(table),
        "`q_contributions`": lambda: model.outliers(table).q_contributions,
        "`correlations`": lambda: model.correlations(table, weights),
        "`nn.PCA`, training": lambda: layer(tensor),
        "`plot.biplot`, saved": drawn(anypca.plot.biplot, model, table, labels),
        "`plot.outliers`, saved": drawn(anypca.plot.outliers, model, table),
        "`plot.reconstruction`, saved": drawn(anypca.plot.reconstruction, model, table),
    }


if __name__ == "__main__":
    small, large = features(1000), features(1_000_000)
    show_header("feature", "1,000 rows", "1,000,000 rows")
    for name in small:
        show(name, *(readable(best(each[name], seconds=0.5, least=2)) for each in (small, large)))
