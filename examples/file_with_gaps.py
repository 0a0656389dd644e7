"""Fill the gaps of a numeric text file, such as UCI's secom.data; fit, tabulate and rebuild it."""

import argparse
import csv
import sys

import pandas as pd

import anypca

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path")
parser.add_argument("--components", type=int, default=6)
parser.add_argument("--missing", choices=["mean", "em"], default="mean")
parser.add_argument("--header", action="store_const", const=0, help="the first line holds names")
parser.add_argument("--separator", help="default: taken from the first line")
parser.add_argument("--decimal", default=".")
parser.add_argument("--encoding", default="utf-8-sig")
arguments = parser.parse_args()

try:
    raw = pd.read_csv(
        arguments.path,
        sep=arguments.separator,
        header=arguments.header,
        decimal=arguments.decimal,
        encoding=arguments.encoding,
        skipinitialspace=True,
        engine="python",
    )
    table = raw.dropna(how="all").dropna(how="all", axis=1)
    model = anypca.fit(table, arguments.components, missing=arguments.missing)
except (OSError, ValueError, csv.Error) as error:
    parser.error(f"{arguments.path}: {error}")

if table.shape != raw.shape:
    rows, columns = len(raw) - len(table), raw.columns.difference(table.columns).tolist()
    print(f"Left out as empty: {rows} rows, and the columns {columns}", file=sys.stderr)
print(f"{len(table)} rows, {model.n_features} columns, {table.isna().sum().sum()} cells filled")
print(model.summary())

rebuilt = model.inverse_transform(model.transform(table)).to_numpy()
misfit = ((table - rebuilt) ** 2).sum().sum() / ((table - table.mean()) ** 2).sum().sum()
print(f"The reconstruction misses {misfit:.1%} of the observed variance")
