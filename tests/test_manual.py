"""The code in the manual, the docstrings and the examples runs, and prints what it says."""

import doctest
import importlib
import operator
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import anypca

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["anypca", "anypca._fit", "anypca._model.model", "anypca.nn._collect"]
MODULES += [f"anypca.plot.{path.stem}" for path in sorted(ROOT.glob("src/anypca/plot/_[a-z]*.py"))]


def need(*modules):
    for module in modules:
        pytest.importorskip(module)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name):
    need("torch", "matplotlib")
    assert not doctest.testmod(importlib.import_module(name)).failed


@pytest.mark.parametrize("name", ["PCA", "PCAModel", "Moments", "Outliers", "nn.PCA", "nn.Whiten"])
def test_docstrings_of_classes(name):
    need("torch")
    found = doctest.DocTestFinder().find(operator.attrgetter(name)(anypca), module=False, globs={})
    results = [doctest.DocTestRunner().run(each) for each in found]
    assert sum(result.attempted for result in results) > 2
    assert not any(result.failed for result in results)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks(page):
    need("torch", "matplotlib", "jax", "pandas", "dask")
    names = {}
    for kind, code in re.findall(r"```(python|pycon)\n(.*?)```", page.read_text("utf-8"), re.S):
        if kind == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            session = doctest.DocTestParser().get_doctest(code, names, page.name, None, 0)
            runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE)
            assert not runner.run(session, clear_globs=False).failed
            names = session.globs


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert not [link for link in links if not (page.parent / link).exists()]


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    path = os.pathsep.join(sys.path)
    run = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize(
    ("name", "needs", "says"),
    [
        ("quickstart", ["matplotlib"], "14.89"),
        ("table_analysis", ["matplotlib", "pandas"], "36.20"),
        ("tensors", ["torch"], "(1797, 8)"),
        ("train_digits", ["torch"], "Test accuracy"),
        ("figures", ["matplotlib", "pandas"], "keeps 3 components"),
        ("single_cell", ["scanpy"], "up to signs: True"),
        ("dask_cluster", ["distributed"], "Passes over the data: 1"),
    ],
)
def test_example(name, needs, says):
    need(*needs)
    assert says in run_example(name)


def test_whitening_keeps_self_supervised_training_from_collapsing():
    need("torch")
    without, whitened = re.findall(
        r"embeddings (\S+), linear probe (\d+)", run_example("whiten_digits")
    )
    assert float(without[0]) < 0.01 < 0.5 < float(whitened[0])
    assert int(whitened[1]) > 85


def test_examples_on_files(data):
    need("matplotlib", "pandas")
    assert "59.25" in run_example("file_with_gaps", data / "secom.data")
    penguins = (data / "penguins_raw.csv", "--label", "Species", "--drop", "Sample Number")
    assert "Flipper Length" in run_example("table_analysis", *penguins)


def test_a_file_with_gaps():
    need("pandas")
    Path("gaps.csv").write_text("0;0\n3;\n6;8\n")
    assert "1 cells filled" in run_example("file_with_gaps", "gaps.csv", "--components", "1")


@pytest.mark.only("cupy-gpu")
def test_cupy_example(xp):
    assert "CUDA Device" in run_example("gpu_cupy")
