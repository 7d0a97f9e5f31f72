"""`study --executor slurm` on a real Slurm installation. Run with `bash tests/with_slurm.sh`."""

import os
import stat
import subprocess

import pytest
from conftest import (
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
from irfail.scheduling.sbatch import get_max_array_size

pytestmark = pytest.mark.skipif(
    "IRFAIL_TEST_SLURM" not in os.environ,
    reason="needs a dedicated Slurm installation: bash tests/with_slurm.sh",
)


def list_queue(*options):
    command = ["squeue", "--all", "--noheader", "--array", *options]
    return subprocess.check_output(command, text=True).split()


@pytest.fixture
def inside_allocation(monkeypatch):
    """The environment of a Jupyter server that runs as a Slurm job."""
    variables = {"JOB_ID": "999", "MEM_PER_CPU": "4000", "CPUS_ON_NODE": "8", "NTASKS": "8"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("SBATCH_PARTITION", "nonexistent")


def test_study_reports_a_killed_job_and_resubmits_only_that_job(
    tiny_cohort, tmp_path, inside_allocation
):
    cohort = irfail.Cohort.from_arrays(tiny_cohort.x, tiny_cohort.y, tiny_cohort.groups)
    run_directory = tmp_path / "run"
    started_jobs_path = tmp_path / "started"
    options = STUDY_OPTIONS | {"sections": "data", "threads": 1, "folds": 1, "test_share": 0.3}
    options["arch"] = lambda bands, classes: nn.Conv2d(bands, classes, 16)
    slurm = {
        "partition": "hidden",
        "memory_gb": 2,
        "minutes": 10,
        "array_limit": 2,
        "options": ["--comment=from the options"],
        "setup": [f"echo $SLURM_JOB_ID >> {started_jobs_path}"],
    }

    def run_study(*, wait):
        return irfail.study(
            cohort, out=run_directory, executor="slurm", slurm=slurm, wait=wait, **options
        )

    queued = run_study(wait=False)
    assert "The same command gathers" in repr(queued)
    assert run_study(wait=False).job_ids == queued.job_ids
    assert set(list_queue("--format=%k")) == {"from", "the", "options"}
    array_ids = list_queue("--format=%F")
    assert max(map(array_ids.count, array_ids)) == get_max_array_size() == 3

    notebook_job_id = queued.job_ids[-2]
    wait_until(lambda: notebook_job_id in list_queue("--states=R", "--format=%i"), 1200)
    subprocess.run(["scancel", "--full", "--signal=KILL", notebook_job_id], check=True)
    wait_until(lambda: not list_queue(), 600)
    (failure,) = run_study(wait=False).summary["failures"]
    assert failure.startswith("data-fold01: it was stopped")

    started_count = len(started_jobs_path.read_text().split())
    assert not run_study(wait=True).summary["failures"]
    # Only the killed job and the aggregation have run again.
    assert len(started_jobs_path.read_text().split()) == started_count + 2
    assert not run_study(wait=False).summary["failures"]
    assert not list_queue()

    (log_directory,) = run_directory.glob("cache/study-*/slurm")
    for path in log_directory, *log_directory.glob("*.pkl"), *log_directory.glob("*.sh"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path
    (tmp_path / "ordinary").touch()
    assert (run_directory / "report.html").stat().st_mode == (tmp_path / "ordinary").stat().st_mode

    with run_jobs_in_process():
        irfail.study(cohort, out=tmp_path / "local", **options)
    assert read_run_summary(run_directory)["verdict"]
    assert read_result_files(run_directory) == read_result_files(tmp_path / "local")


def test_rejected_submission_is_reported_in_one_line(npz_path, tmp_path, capsys):
    config_path = tmp_path / "cluster.toml"
    config_path.write_text('[slurm]\npartition = "nonexistent"')
    arguments = ["study", npz_path, "--out", tmp_path / "run", "--config", config_path]
    assert main([*map(str, arguments), "--executor", "slurm", *STUDY_ARGUMENTS]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "partition" in message
