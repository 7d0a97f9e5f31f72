"""Fixtures and helpers that several test modules use."""

import json
import os
import shutil
import subprocess
import sysconfig
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import settings

import irfail

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

IRFAIL_EXECUTABLE = Path(sysconfig.get_path("scripts")) / "irfail"
SHARED_DATA_DIRECTORY = Path(
    os.environ.get("IRFAIL_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
)
STUDY_OPTIONS = {"folds": 2, "steps": 5, "device": "cpu", "sections": "data,baseline"}
STUDY_ARGUMENTS = [f"--{name}={value}" for name, value in STUDY_OPTIONS.items()]


def pytest_collection_modifyitems(items):
    """Start the slowest modules first, so that parallel workers finish at about the same time."""
    items.sort(key=lambda item: item.path.stem not in ("test_study", "test_docs"))


def run_cli(*arguments, **options):
    """Run the installed `irfail` command in a subprocess. `options` go to `subprocess.run`."""
    command = [IRFAIL_EXECUTABLE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def list_trainable_specs():
    """Return one primary-modality spec for each method that a study trains, with dependencies."""
    from irfail.config import Config
    from irfail.diagnosis.verdict import DIAGNOSIS_SPECS
    from irfail.sections.registry import load_sections

    specs = list(DIAGNOSIS_SPECS)
    for section in load_sections().values():
        specs += section.get_required_models(Config())
    spec_by_method = {}
    while specs:
        spec = specs.pop(0)
        specs += spec.dependencies.values()
        if spec.modality == "primary":
            spec_by_method.setdefault(spec.method, spec)
    return list(spec_by_method.values())


def read_run_summary(run_directory):
    """Read `summary.json`, and fail if it holds NaN or infinity, which strict JSON forbids."""
    text = (run_directory / "summary.json").read_text(encoding="utf-8")
    return json.loads(text, parse_constant=pytest.fail)


def read_result_files(run_directory):
    """Return the bytes of each CSV file of results, by file name."""
    paths = [run_directory / "predictions.csv", *run_directory.glob("tables/*.csv")]
    return {path.name: path.read_bytes() for path in paths}


def wait_until(condition, timeout_seconds=120):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s"
        time.sleep(0.05)
    return value


def execute_notebook_cells(template_path, output_path, parameters, *, setup_code=""):
    """Run a notebook's code as `run_notebook` does, but in this process and with no outputs."""
    namespace = {}
    for cell in json.loads(template_path.read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
        if "parameters" in cell["metadata"].get("tags", []):
            namespace |= parameters


@contextmanager
def run_jobs_in_process():
    """Run the jobs of local studies in this process, which saves starting workers and kernels."""
    from irfail.scheduling.worker import execute_job

    def run_jobs(plan, stages, *_):
        for job in chain.from_iterable(stages):
            execute_job(plan, job)

    with (
        patch("irfail.commands.study.run_locally", run_jobs),
        patch("irfail.scheduling.notebook_runner.run_notebook", execute_notebook_cells),
    ):
        yield


@pytest.fixture(scope="session", autouse=True)
def isolated_cache_directory(tmp_path_factory):
    """Keep the tests' ingested stores out of the user's cache."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("IRFAIL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def tiny_cohort():
    return irfail.phantom(tiles=120, patients=8, tile=16)


@pytest.fixture(scope="session")
def npz_path(tiny_cohort, tmp_path_factory):
    """`tiny_cohort` as an `.npz` file, with its reference images and masks."""
    path = tmp_path_factory.mktemp("source") / "tiles.npz"
    np.savez(
        path,
        x=tiny_cohort.x,
        y=tiny_cohort.y,
        patient=tiny_cohort.groups,
        reference=tiny_cohort.images["reference"].pixels,
        mask=tiny_cohort.mask,
    )
    return path


@pytest.fixture
def shared_data_directory():
    """The directory of public data sets. The test is skipped if it is absent."""
    if not SHARED_DATA_DIRECTORY.exists():
        pytest.skip("the public data is absent; set IRFAIL_DATA to its directory")
    return SHARED_DATA_DIRECTORY


@pytest.fixture
def page():
    """A Playwright page in headless Chromium. The test is skipped without Chromium."""
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        yield browser.new_page(viewport={"width": 1400, "height": 1500})
        browser.close()


@pytest.fixture(scope="session")
def completed_study_directory(npz_path, tmp_path_factory):
    """The output directory of a study with `STUDY_ARGUMENTS` that ran without interruption."""
    output_directory = tmp_path_factory.mktemp("completed_study")
    with run_jobs_in_process():
        result = irfail.study(npz_path, out=output_directory, threads=1, **STUDY_OPTIONS)
    assert not result.summary["failures"]
    return output_directory
