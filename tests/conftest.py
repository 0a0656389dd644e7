"""`--backend NAME` chooses the array libraries. Tests without the `xp` fixture count as NumPy's."""

import importlib.util
import os
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import threadpoolctl
from libraries import GPU, NAMES, family, open_library, tune

os.environ.setdefault("MPLBACKEND", "Agg")
#: Of a test with more cases than this, each library but NumPy runs one in three.
MANY_CASES = 5


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=NAMES, help="default: all")
    parser.addoption("--examples", type=int, help="random cases per property; default: 40 fixed")
    parser.addoption("--thorough", action="store_true", help="run every case of every test")


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough: run only with --thorough")
    config.addinivalue_line("markers", "sampled(n): run one case in n, unless --thorough")
    config.addinivalue_line("markers", "only(*families): run on these array libraries only")
    for name in config.getoption("backend") or ():
        try:
            open_library(name)
        except Exception as error:
            raise pytest.UsageError(f"The backend {name} cannot be used: {error!r}") from error


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        metafunc.parametrize("xp", NAMES, indirect=True)


def backend_name(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("xp", "numpy")


def pytest_collection_modifyitems(config, items):
    chosen = config.getoption("backend") or NAMES

    def wanted(item):
        name, only = backend_name(item), item.get_closest_marker("only")
        if only and "numpy" not in only.args and "xp" not in item.fixturenames:
            raise pytest.UsageError(f"{item.nodeid} would never run: give it the `xp` fixture.")
        known_as = {family(name), {"torch": "torch-cpu", "cupy": "cupy-gpu"}.get(name, name)}
        return name in chosen and (only is None or bool(known_as & set(only.args)))

    items[:] = filter(wanted, items)
    if not config.getoption("thorough"):
        items[:] = sampled(items)
    if "torch-sim" in map(backend_name, items) and importlib.util.find_spec("torch"):
        open_library("torch-sim")  # Autograd counts the devices once, at its first backward pass.


def sampled(items):
    """Keep a fixed, scattered share of slow or many cases. A real GPU keeps all."""
    cases, dropped = defaultdict(list), set()
    for item in items:
        cases[item.function, backend_name(item)].append(item)
    slow = defaultdict(list)
    for (function, name), group in cases.items():
        group.sort(key=lambda item: zlib.crc32(item.name.encode()))
        if group[0].get_closest_marker("thorough"):
            dropped |= {*group}
        if marker := group[0].get_closest_marker("sampled"):
            slow[function, marker.args[0]] += group * (name not in GPU)
        if name not in ("numpy", *GPU) and len(group) > MANY_CASES and not marker:
            dropped |= {*group} - {*group[::3]}
    for (_, step), group in slow.items():
        dropped |= {*group} - {*group[::step]}
    return [item for item in items if item not in dropped]


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[-1] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in reasons.items():
        terminalreporter.line(f"{reason} ({count} tests)")


@pytest.fixture
def xp(request, monkeypatch):
    """One array library: call it to make an array."""
    name = request.param
    try:
        library = open_library(name)
    except Exception:
        if name in GPU:
            pytest.skip(f"{name} needs a GPU")
        if name == "cupy-sim" and importlib.util.find_spec("cupy"):
            pytest.skip("the real CuPy is installed")
        raise
    if name in ("torch-sim", "torch-cuda"):  # CuPy keeps the plans that these inputs really get.
        tune(library, monkeypatch, scaled_down=True)
    return library


@pytest.fixture
def two_threads():
    """Let fits share their work out, however few threads the suite is run with."""
    with ThreadPoolExecutor(1) as setter:  # A thread that ends, and so keeps no claim on BLAS.
        before = setter.submit(threadpoolctl.threadpool_limits, 2, "blas").result()
    yield
    with before:
        pass


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    return request.param


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets."""
    if "ANYPCA_DATA" not in os.environ:
        pytest.skip("ANYPCA_DATA is not set")
    return Path(os.environ["ANYPCA_DATA"])
