"""A study runs from a built wheel, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from conftest import STUDY_ARGUMENTS, read_run_summary

PROJECT_ROOT = Path(__file__).resolve().parents[1]


def build_and_unpack_wheel(source_directory, site_directory):
    """Build the wheel from an sdist of a copy of the project, and unpack it."""
    ignore = shutil.ignore_patterns(".*", "_proc", "nbs", "build", "*.egg-info")
    shutil.copytree(PROJECT_ROOT, source_directory, ignore=ignore)
    command = [sys.executable, "-m", "build", source_directory]
    subprocess.run(command, check=True, capture_output=True)
    shutil.unpack_archive(next(source_directory.glob("dist/*.whl")), site_directory, "zip")


def register_broken_kernel(jupyter_directory):
    """Register a `python3` kernel whose interpreter does not exist."""
    path = jupyter_directory / "kernels" / "python3" / "kernel.json"
    path.parent.mkdir(parents=True)
    kernel_spec = {"argv": ["no-such-python"], "display_name": "broken", "language": "python"}
    path.write_text(json.dumps(kernel_spec))


def test_wheel_runs_a_study_despite_a_broken_kernel_and_special_characters(npz_path, tmp_path):
    site_directory = tmp_path / "site"
    build_and_unpack_wheel(tmp_path / "source", site_directory)
    register_broken_kernel(tmp_path)
    code = (
        "import sys, irfail.cli; "
        f"assert irfail.cli.__file__.startswith({str(site_directory)!r}); "
        "sys.exit(irfail.cli.main())"
    )
    output_name = "é {run} 'a' %j"
    arguments = ["study", npz_path, "--out", output_name, *STUDY_ARGUMENTS, "--sections", "data"]
    subprocess.run(
        [sys.executable, "-c", code, *arguments],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site_directory), "JUPYTER_PATH": str(tmp_path)},
        check=True,
    )
    assert read_run_summary(tmp_path / output_name)["sections"]["data"]["folds"] == [1, 2]
    assert len(list((tmp_path / output_name).glob("notebooks/*.ipynb"))) == 2
    assert len(list(site_directory.glob("irfail/notebooks/*.ipynb"))) == 11
