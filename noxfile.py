"""Checks, tests and benchmarks. `nox` runs the default ones; `nox --list` names all."""

import os
from pathlib import Path

import nox

nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"
nox.options.sessions = ["lint", "types", "bare", "tests"]

PROJECT = nox.project.load_toml("pyproject.toml")
ROOT = Path(__file__).parent.resolve()
#: For each backend, the groups to install and the names that pytest knows it by.
BACKENDS = {
    "numpy": (["data"], ["numpy"]),
    "torch": (["torch"], ["torch", "torch-sim"]),
    "cupy-sim": ([], ["cupy-sim"]),
    "array-api-strict": (["strict"], ["strict", "strict-no-float64"]),
    "jax": (["jax"], ["jax"]),
    "cupy": ([f"cuda{os.environ.get('CUDA_MAJOR', 12)}"], ["cupy"]),
    "torch-cuda": (["torch"], ["torch-cuda"]),
}


def install(session, *groups):
    # Compiling all of torch and JAX would take longer than compiling what is imported.
    packages = nox.project.dependency_groups(PROJECT, *groups)
    session.install("--quiet", "--no-compile", "-e", ".", *packages)


def pytest(session, *arguments):
    # Idle BLAS threads spin against the other workers. Tests of threads ask for `two_threads`.
    threads = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    threads["PYTHONDONTWRITEBYTECODE"] = ""  # Or each subprocess would compile its imports again.
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    session.run("pytest", "-q", *workers, *arguments, *session.posargs, env=threads)


@nox.session
def lint(session):
    """Run ruff on all code."""
    session.install("--quiet", *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session
def types(session):
    """Run strict mypy on the source."""
    install(session, "types")
    session.run("mypy")


@nox.session
def tests(session):
    """Run the suite on every backend. The GPU ones are skipped by name where there is no GPU."""
    install(session, "everything")
    pytest(session)


@nox.session
@nox.parametrize("name", list(BACKENDS), ids=list(BACKENDS))
def backend(session, name):
    """Run the suite on one backend, and fail if that is missing."""
    groups, names = BACKENDS[name]
    install(session, "test", *groups)
    pytest(session, "--thorough", *(f"--backend={each}" for each in names))


@nox.session
def dask(session):
    """Test on a local cluster of worker processes."""
    install(session, "test", "dask")
    pytest(session, "--backend=numpy", "tests/test_dask.py")


@nox.session
def interop(session):
    """Test with AnnData, scanpy, skops, MLflow and ONNX."""
    install(session, "interop", "dask")
    files = ["tests/test_containers.py", "tests/test_shipping.py", "tests/test_manual.py"]
    pytest(
        session,
        "--backend=numpy",
        "tests/test_support.py",
        *files,
        "-k",
        "anndata or shipping or single_cell",
    )


@nox.session
def properties(session):
    """Check the promises on many new random problems."""
    install(session, "everything")
    pytest(session, "tests/test_properties.py", "--examples=5000")


@nox.session
def lowest(session):
    """Run the suite on the lowest declared versions of the core dependencies."""
    install(session, "test", "strict")
    session.install(*(each.replace(">=", "==") for each in PROJECT["project"]["dependencies"]))
    pytest(session, "--backend=numpy", "--backend=strict")


@nox.session(python="3.15")
def newest(session):
    """Run the suite on the newest Python and torch, without h5py, which has no build there."""
    install(session, "test", "strict", "jax", "dask")
    data = [each for each in nox.project.dependency_groups(PROJECT, "data") if each != "h5py"]
    session.install("--quiet", "--no-compile", "torch", *data)
    pytest(session)


@nox.session(reuse_venv=False)
def bare(session):
    """Install a wheel with no extras, then the last commit by its git URL, and use each."""
    folder = Path(session.create_tmp()).resolve()
    session.run("python", "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ".")
    session.install("--quiet", str(max(folder.glob("*.whl"))))
    session.chdir(folder)
    session.run("python", "-I", ROOT / "tests/installed.py")
    if (ROOT / ".git").exists():
        session.install("--quiet", "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
        session.run("python", "-I", ROOT / "tests/installed.py")


@nox.session
def examples(session):
    """Run the examples and the code in the manual. `-- models` adds those that download one."""
    install(session, "everything")
    session.run("pytest", "-q", "tests/test_manual.py")
    if "models" in session.posargs:
        session.install("--quiet", "transformers")
        session.chdir(session.create_tmp())
        for name in ("vit_patches", "text_encoder"):
            session.run("python", ROOT / f"examples/{name}.py")


@nox.session
def bench(session):
    """Race the peers. `-- sweep`, `scale`, `features` or `training` runs that benchmark instead."""
    install(session, "bench")
    named = session.posargs[:1] in (["sweep"], ["scale"], ["features"], ["training"])
    script, *arguments = session.posargs if named else ["race", *session.posargs]
    session.run("python", f"benchmarks/{script}.py", *arguments)
