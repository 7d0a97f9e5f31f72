"""Loads the public cohorts, and runs resumable experiments on them in parallel."""

import json
import os
from pathlib import Path
from tempfile import gettempdir

from joblib import Parallel, delayed

import irfail
from irfail.utils.files import write_json
from irfail.utils.hashing import compute_digest, compute_package_digest

DATA_DIRECTORY = Path(
    os.environ.get("IRFAIL_DATA", Path(__file__).resolve().parents[3] / "shared" / "data")
)
RESULT_DIRECTORY = Path(
    os.environ.get("IRFAIL_EXPERIMENTS", Path(gettempdir()) / "irfail-experiments")
)
COHORT_NAMES = [
    "dcis_mibi",
    "eurosat_ms",
    "bbbc013_translocation",
    "fda_organs_hsi",
    "idc_breast_he",
    "rcc_desi_msi",
]


def load_cohort(name):
    return irfail.load(DATA_DIRECTORY / name / "tiles.npz")


def get_settings(cohort, seed):
    """Return the default settings, on one thread."""
    return {"seed": seed, "threads": 1, "independent": cohort.n_patients is None}


def _run_case(function, case):
    key = compute_digest(function.__name__, case, compute_package_digest())
    path = RESULT_DIRECTORY / f"{function.__name__}-{key}.json"
    if not path.exists():
        write_json(path, function(*case))
    return json.loads(path.read_text(encoding="utf-8"))


def run_cases(function, cases):
    """Return `function(*case)` for each case, with one process per core.

    Results are stored under a hash of irfail's source, so an interrupted experiment resumes.
    """
    return Parallel(-1, batch_size=1)(delayed(_run_case)(function, case) for case in cases)
