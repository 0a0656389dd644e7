"""On a machine with a GPU: run its tests, then the race. It needs no network and no installation.

It uses whichever of CuPy and torch sees the card, and prints a table for docs/performance.md.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROBES = {"torch-cuda": "import torch; torch.ones(1).cuda()", "cupy": "import cupy; cupy.ones(1)"}


def python(*arguments, quiet=False, **variables):
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=quiet).returncode


def main():
    start = time.monotonic()
    found = [name for name, code in PROBES.items() if not python("-c", code, quiet=True)]
    if not found:
        sys.exit("Neither torch nor CuPy can use a GPU here.")
    print("Found:", ", ".join(found), flush=True)
    # Each worker takes about 1 GB of the card.
    tests = ["-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "6"]
    tests += [f"--backend={name}" for name in found]
    failed = python(*tests, *sys.argv[1:], OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")
    lost = python("benchmarks/race.py", "--device", *found)
    print(
        f"\nThe tests {'FAILED' if failed else 'passed'}. {time.monotonic() - start:.0f} s in all."
    )
    sys.exit(failed or lost)


if __name__ == "__main__":
    main()
