"""Time each feature on a table of 20 columns, at a thousand and at a million rows."""

import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import torch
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
    return {
        "`fit`, array": lambda: anypca.fit(X, 4),
        "`fit`, pandas": lambda: anypca.fit(table, 4),
        "`fit`, nullable pandas": lambda: anypca.fit(nullable, 4),
        "`fit`, polars": lambda: anypca.fit(polars, 4),
        "`sample_weight`": lambda: anypca.fit(X, 4, sample_weight=weights),
        '`"threshold"`': lambda: anypca.fit(X, "threshold"),
        '`missing="mean"`, a fifth missing': lambda: anypca.fit(gaps, 4, missing="mean"),
        '`missing="em"`': lambda: anypca.fit(gaps, 4, missing="em"),
        '`transform` after `"em"`': lambda: estimated.transform(gaps),
        "`transform`, pandas": lambda: model.transform(table),
        "`inverse_transform`": lambda: model.inverse_transform(scores),
        "`score_samples`": lambda: model.score_samples(table),
        "`contributions(X)`": lambda: model.contributions(table),
        "`cos2(X)`": lambda: model.cos2(table),
        "`varimax(X)`": lambda: model.varimax(table),
        "`outliers`": lambda: model.outliers(table),
        "`nn.PCA`, training": lambda: layer(tensor),
        "`plot.biplot`, saved": drawn(anypca.plot.biplot, model, table, labels),
        "`plot.reconstruction`, saved": drawn(anypca.plot.reconstruction, model, table),
    }


if __name__ == "__main__":
    small, large = features(1000), features(1_000_000)
    show_header("feature", "1,000 rows", "1,000,000 rows")
    for name in small:
        show(name, *(readable(best(each[name], seconds=0.5, least=2)) for each in (small, large)))
