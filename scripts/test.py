"""Build .venv with the contributor tools, then run every test: the notebooks, and then tests/."""

import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
VENV_DIRECTORY = PROJECT_DIRECTORY / ".venv"
PYTHON = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin") / "python"
# Two tests run at once, and many start a subprocess, which should reuse compiled bytecode.
TEST_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": ""}


def install_project() -> None:
    """Create .venv if it is missing, and install irfail in it with the contributor tools."""
    if not PYTHON.parent.exists():
        venv.create(VENV_DIRECTORY, with_pip=True)
    subprocess.run(
        [PYTHON, "-m", "pip", "install", "--quiet", "--no-compile", "-e", ".[dev]"], check=True
    )


def run_notebooks() -> None:
    """Run nbdev_test, and exit unless it succeeds. Its status is 0 even if it finds no notebook."""
    process = subprocess.run(
        [PYTHON, "scripts/nbdev_command.py", "nbdev_test", "--n_workers", "2", "--do_print"],
        env=TEST_ENVIRONMENT | {"PYTHONUTF8": "1"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
    )
    notebook_count = process.stdout.count("- Completed ")
    if process.returncode or not notebook_count or "Success." not in process.stdout:
        sys.exit(f"{process.stdout}\nThe notebooks failed, or none ran.")
    print(f"notebooks: {notebook_count} passed, 0 failed", flush=True)


def main() -> int:
    os.chdir(PROJECT_DIRECTORY)
    install_project()
    if sys.argv[1:] == ["--install-only"]:
        return 0
    run_notebooks()
    xdist_options = ["-n", "2", "--dist", "loadfile", "--no-loadscope-reorder"]
    command = [PYTHON, "-m", "pytest", *xdist_options, *sys.argv[1:]]
    return subprocess.call([*map(str, command)], env=TEST_ENVIRONMENT)


if __name__ == "__main__":
    sys.exit(main())
