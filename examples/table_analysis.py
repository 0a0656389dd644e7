"""From a raw table to an analysis: by default the wines that scikit-learn bundles.

For the Palmer penguins: table_analysis.py penguins_raw.csv --label Species --drop "Sample Number"
"""

import argparse

import matplotlib.pyplot as plt
import pandas as pd
from sklearn.datasets import load_wine

import anypca

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="a text table whose first line holds the column names")
parser.add_argument("--label", default="target", help="the column to colour by")
parser.add_argument("--drop", nargs="*", default=[], help="numeric columns to leave out")
arguments = parser.parse_args()

if arguments.path:
    raw = pd.read_csv(arguments.path, sep=None, engine="python", encoding="utf-8-sig")
else:
    raw = load_wine(as_frame=True).frame
if unknown := {arguments.label, *arguments.drop} - set(raw):
    parser.error(f"no column {sorted(unknown)}; choose --label and --drop among {list(raw)}")
table = raw.drop(columns=[arguments.label, *arguments.drop]).select_dtypes("number")
print("Left out:", ", ".join(raw.columns.difference(table.columns)), "\n")

# The columns have different units, so each is scaled. Gaps are estimated with the model.
model = anypca.fit(table, 3, scale=True, missing="em")
print(model.summary(), "\n")
print(model.loadings().round(2), "\n")
print("After varimax:", model.varimax().round(2), sep="\n")

outliers = model.outliers(table, alpha=0.001)
print("\nUnusual rows:", *table.index[outliers.flagged])

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 4.4), layout="constrained")
anypca.plot.biplot(model, table, raw[arguments.label], top=7, ax=left)
anypca.plot.correlation_circle(model, top=13, ax=right)
figure.savefig("analysis.png", dpi=90)
print("Saved analysis.png")
