"""Results of `study` with the local executor, and its recovery from failures."""

import errno
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest.mock import Mock, patch

import nbformat
import numpy as np
import psutil
import pytest
from conftest import (
    IRFAIL_EXECUTABLE,
    STUDY_ARGUMENTS,
    STUDY_OPTIONS,
    read_result_files,
    read_run_summary,
    run_jobs_in_process,
    wait_until,
)
from torch import nn

import irfail
from irfail.cli import main
from irfail.methods.baseline import BASELINE


def start_study(source, output_directory):
    command = [IRFAIL_EXECUTABLE, "study", source, "--out", output_directory, *STUDY_ARGUMENTS]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return psutil.Popen(command, stderr=subprocess.DEVNULL, env=environment)


def find_descendants(process, module_name):
    """Return the descendants of `process` that run the module `module_name`."""
    descendants = []
    for child in process.children(recursive=True):
        with suppress(psutil.Error):
            if any(argument.endswith(module_name) for argument in child.cmdline()):
                descendants.append(child)
    return descendants


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_next_worker(known_processes):
    """Kill the next worker that this process starts, as the out-of-memory killer would."""

    def find_new_workers():
        return set(find_descendants(psutil.Process(), "popen_loky_posix")) - known_processes

    wait_until(find_new_workers).pop().kill()


def get_modification_times(run_directory):
    paths = (run_directory / "cache").rglob("*")
    return {
        path: path.stat().st_mtime_ns
        for path in paths
        if path.suffix in (".safetensors", ".parquet")
    }


@pytest.fixture
def run_directory(completed_study_directory, tmp_path):
    """A copy of the completed study."""
    return shutil.copytree(completed_study_directory, tmp_path / "run")


@pytest.fixture
def in_process_jobs():
    with run_jobs_in_process():
        yield


def test_repeated_study_recomputes_nothing_as_its_dry_run_predicts(npz_path, run_directory, capsys):
    original_times = get_modification_times(run_directory)
    arguments = ["study", str(npz_path), "--out", str(run_directory), *STUDY_ARGUMENTS]
    assert main([*arguments, "--dry-run"]) == 0
    assert "12 trainings (12 cached) and 0 notebooks" in capsys.readouterr().out
    assert main(arguments) == 0
    assert get_modification_times(run_directory) == original_times


def test_one_changed_pixel_invalidates_every_cached_model(npz_path, run_directory, tmp_path):
    arrays = dict(np.load(npz_path))
    arrays["x"][0, 0, 0, 0] += 1
    np.savez(tmp_path / "changed.npz", **arrays)
    options = STUDY_OPTIONS | {"out": run_directory, "dry_run": True}
    assert irfail.study(npz_path, threads=3, **options).trainings.cached.all()
    assert not irfail.study(tmp_path / "changed.npz", **options).trainings.cached.any()


def test_diagnosis_fewer_sections_or_failures_do_not_erase_a_study(
    npz_path, run_directory, completed_study_directory, in_process_jobs, capsys
):
    with pytest.raises(irfail.InputError, match="holds a finished study"):
        irfail.diagnose(npz_path, out=run_directory, steps=5)
    irfail.study(npz_path, out=run_directory, **STUDY_OPTIONS | {"sections": "data"})

    with patch("irfail.scheduling.worker._run_job", side_effect=MemoryError):
        result = irfail.study(npz_path, out=run_directory, **STUDY_OPTIONS | {"steps": 6})
    assert "train-baseline-fold01: MemoryError:" in result.summary["failures"]
    assert irfail.load_run(result.output_directory).verdict is None

    disk_full = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with patch("irfail.reporting.run_directory.write_text", disk_full):
        assert main(["study", str(npz_path), "--out", str(run_directory), *STUDY_ARGUMENTS]) == 1
    assert "No space left on device" in capsys.readouterr().err
    assert read_run_summary(run_directory) == read_run_summary(completed_study_directory)
    assert read_result_files(run_directory) == read_result_files(completed_study_directory)


def test_study_uses_corrected_patients_and_one_method_beside_a_reference(tmp_path, in_process_jobs):
    cohort = irfail.ingest("phantom:tiles=48,patients=8,tile=16", out=tmp_path / "store")
    assert len(set(cohort.groups)) == 8
    cohort.tiles.loc[cohort.tiles.patient == "P08", "patient"] = "P07"
    options = {"steps": 1, "folds": 2, "cue_tiles": 2, "device": "cpu"}
    result = irfail.study(cohort, out=tmp_path / "run", sections="fusion", methods="irm", **options)
    assert not result.summary["failures"]
    assert result.summary["n_patients"] == 7
    assert result.tables["predictions"].groupby("patient").fold.nunique().tolist() == [1] * 7
    assert irfail.load_run(tmp_path / "run").tables["families"].family.tolist() == ["virtual stain"]


def test_workers_and_kernels_get_a_local_network_function_under_a_long_tmpdir(
    npz_path, tmp_path, monkeypatch
):
    class MeanSpectrum(nn.Linear):
        def forward(self, x):
            return super().forward(x.mean((2, 3)))

    temporary_directory = tmp_path / ("t" * 120)
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    result = irfail.study(
        npz_path,
        out=tmp_path / "run",
        arch=lambda bands, classes: MeanSpectrum(bands, classes),
        workers=1,
        threads=1,
        **STUDY_OPTIONS,
    )
    assert result.verdict
    assert not result.summary["failures"]
    weights = result.cross_validation.first_fold.fit_model(BASELINE).net.parameters()
    assert [tuple(weight.shape) for weight in weights] == [(2, 10), (2,)]

    assert list(result.summary["sections"]) == ["data", "baseline"]
    for section in result.summary["sections"].values():
        assert section["folds"] == [1, 2]
        for name in section["tables"]:
            assert (tmp_path / "run" / "tables" / f"{name}.csv").exists()
    notebook_paths = list((tmp_path / "run" / "notebooks").iterdir())
    assert len(notebook_paths) == 4
    for path in notebook_paths:
        cells = nbformat.read(path, 4).cells
        outputs = [output for cell in cells for output in cell.get("outputs", [])]
        assert any("application/vnd.plotly.v1+json" in output.get("data", {}) for output in outputs)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_study_resumes_after_each_failure_and_gives_identical_results(
    npz_path, completed_study_directory, tmp_path
):
    # The parent process is killed while a kernel runs, and no descendant survives it.
    process = start_study(npz_path, tmp_path)
    wait_until(lambda: find_descendants(process, "ipykernel_launcher"), timeout_seconds=600)
    descendants = process.children(recursive=True)
    process.kill()
    wait_until(lambda: not any(map(is_alive, descendants)), timeout_seconds=30)
    assert not (tmp_path / "summary.json").exists()

    # A worker is killed. Only its job fails.
    options = STUDY_OPTIONS | {"out": tmp_path, "workers": 1, "threads": 1}
    with ThreadPoolExecutor(1) as executor:
        killing = executor.submit(kill_next_worker, set(psutil.Process().children()))
        summary = irfail.study(npz_path, **options).summary
        killing.result()
    (failure,) = summary["failures"]
    assert failure.startswith("baseline-fold01: its process was killed")
    assert failure in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert summary["sections"]["baseline"]["folds"] == [2]
    assert summary["sections"]["data"]["folds"] == [1, 2]

    # Two processes resume the study at the same time.
    process = start_study(npz_path, tmp_path)
    wait_until(lambda: find_descendants(process, "popen_loky_posix"), timeout_seconds=600)
    with run_jobs_in_process():
        assert not irfail.study(npz_path, **options).summary["failures"]
    assert process.wait() == 0
    assert read_result_files(tmp_path) == read_result_files(completed_study_directory)
