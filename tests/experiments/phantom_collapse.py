"""Measures the phantom's collapse by tile size, seed and grid offset, in balanced accuracy.

python tests/experiments/phantom_collapse.py

`lda` is shrinkage LDA on the mean spectrum, and `baseline_4x` trains for four times the steps.
"""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from alternatives import predict_lda
from public_cohorts import run_cases
from sklearn.metrics import balanced_accuracy_score

from irfail.config import Config
from irfail.datasets.cohort import Cohort
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.baseline import BASELINE
from irfail.methods.probes import TWO_STREAM
from irfail.stats import estimate_balanced_accuracy
from irfail.synthetic.cohort import PhantomParameters, draw_slides, extract_tiles

SPECS = {
    "baseline": BASELINE,
    "baseline_4x": replace(BASELINE, schedule=(("steps", 4 * Config.steps),)),
    "two_stream": TWO_STREAM,
}
CASES = [(32, 2, 0), (32, 2, 4), (32, 2, 16), (64, 3, 32)]  # tile size, seed, grid offset


def make_cohort(tile_size, seed, offset):
    slides = draw_slides(PhantomParameters(tile=tile_size, seed=seed))
    parts = [extract_tiles(slide, tile_size, offset) for slide in slides]
    return Cohort.from_arrays(
        **{name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    )


def score_grid(tile_size, seed, offset):
    cohort = make_cohort(tile_size, seed, offset)
    with TemporaryDirectory() as cache:
        cross_validation = make_folds(
            cohort, Config(seed=seed, threads=1), Path(cache), keep_checkpoints=False
        )
        y = np.concatenate([cohort.y[fold.split.test] for fold in cross_validation])
        predicted = np.concatenate([predict_lda(fold) for fold in cross_validation])
        return {"lda": balanced_accuracy_score(y, predicted)} | {
            name: estimate_balanced_accuracy(cross_validation.pool_predictions(spec)).value
            for name, spec in SPECS.items()
        }


if __name__ == "__main__":
    index = pd.MultiIndex.from_tuples(CASES, names=["tile_size", "seed", "offset"])
    print((100 * pd.DataFrame(run_cases(score_grid, CASES), index)).round(1).to_string())
