name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, bare, lowest, dask, interop, examples, tests]
        python: ["3.14"]
        include:
          - { session: tests, python: "3.14", options: --thorough }
          - { session: newest, python: "3.15" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
      - run: pip install nox
      - run: nox --session ${{ matrix.session }} -- ${{ matrix.options }}
