"""Time irfail against the code that a user would otherwise run. Use an idle machine.

python tests/bench/run.py [--jobs train,cues] [--json FILE]

The exit status is 1 if any job's error exceeds its tolerance.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

from harness import Comparison

from irfail.config import Config
from irfail.training.device import DeviceContext

# Each function yields one `Comparison` per size. A job's peer is imported only if the job runs.
JOB_FUNCTIONS = {
    "train": "job_train:run_benchmarks",
    "train_tuned": "job_train:run_tuned_benchmarks",
    "train_fp32": "job_train:run_fp32_benchmarks",
    "cues": "job_cues:run_benchmarks",
    "cka": "job_cka:run_benchmarks",
    "hardness": "job_hardness:run_benchmarks",
    "intrinsic_dim": "job_intrinsic_dim:run_benchmarks",
    "gradcam": "job_gradcam:run_benchmarks",
    "smooth_ece": "job_smooth_ece:run_benchmarks",
    "epistemic": "job_epistemic:run_benchmarks",
    "ingest": "job_ingest:run_benchmarks",
    "stain": "job_stain:run_benchmarks",
}


def format_comparison(comparison: Comparison) -> str:
    return (
        f"{comparison.job:14}{comparison.size:52}"
        f"{comparison.ours_s:7.2f} s against {comparison.peer_s:6.2f} s{comparison.ratio:6.2f}x  "
        f"error {comparison.max_error:.2g} (tolerance {comparison.tolerance:g})  {comparison.peer}"
    )


def main() -> int:
    job_names = ", ".join(JOB_FUNCTIONS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", default=",".join(JOB_FUNCTIONS), help=f"any of {job_names}")
    parser.add_argument("--json", type=Path, help="write the results to this file")
    arguments = parser.parse_args()
    jobs = arguments.jobs.split(",")
    for job in jobs:
        if job not in JOB_FUNCTIONS:
            parser.error(f"--jobs contains the unknown job {job!r}; choose from {job_names}")

    print(DeviceContext.from_config(Config()))
    comparisons = []
    for job in jobs:
        for comparison in resolve_name(JOB_FUNCTIONS[job])():
            comparisons.append(comparison)
            print(format_comparison(comparison), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(list(map(asdict, comparisons)), indent=2))
    return 0 if all(comparison.is_within_tolerance for comparison in comparisons) else 1


if __name__ == "__main__":
    sys.exit(main())
