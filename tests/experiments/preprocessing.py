"""Measures the effect of each preprocessing step on the collapse.

python tests/experiments/preprocessing.py

The phantom's ten bands are interpolated to 101, and saved as transmittance with a sloping baseline
and a paraffin band that differ from tile to tile. Every row ends with `bin 8`.
"""

import numpy as np
from public_cohorts import RESULT_DIRECTORY
from scipy.interpolate import CubicSpline

import irfail
from irfail.config import Config
from irfail.diagnosis.repetition import score_models
from irfail.diagnosis.verdict import COMPARED_MODEL_NAMES, VerdictEvidence
from irfail.evaluation.cross_validation import make_folds
from irfail.synthetic.rendering import WAVENUMBERS

SEED = 1
GRID = np.arange(1000, 1801, 8)  # wavenumbers
RECIPES = [
    "",
    "absorbance",
    "absorbance, exclude 1430-1500",
    "absorbance, baseline linear",
    "absorbance, baseline rubberband",
    "absorbance, normalise amide",
    "absorbance, normalise vector",
    "absorbance, derivative 2",
    "absorbance, exclude 1430-1500, baseline rubberband, normalise amide",
    "absorbance, exclude 1430-1500, derivative 2, normalise vector",
]


def make_transmittance_cohort():
    """Return the phantom as a spectrometer would have saved it."""
    phantom = irfail.phantom(tiles=1120, tile=32, seed=SEED)
    rng = np.random.default_rng(SEED)
    knots = [GRID[0], *WAVENUMBERS, GRID[-1]]
    interpolation = CubicSpline(knots, np.eye(12)[:, 1:-1], bc_type="natural")(GRID)
    paraffin_band = np.exp(-(((GRID - 1465) / 15) ** 2))
    artifacts = np.array([np.ones(len(GRID)), (GRID - 1000) / 800, paraffin_band])
    x = np.empty((len(phantom), len(GRID), 32, 32), np.float32)
    for index, tile in enumerate(phantom.x):
        drift = rng.uniform(0, 0.1, 3) @ artifacts
        noise = 3e-4 * rng.standard_normal(x.shape[1:])
        x[index] = 10 ** -(np.tensordot(interpolation, tile, 1) + drift[:, None, None] + noise)
    return irfail.Cohort.from_arrays(x, phantom.y, phantom.groups, bands=GRID)


if __name__ == "__main__":
    raw_cohort = make_transmittance_cohort()
    config = Config(seed=SEED, threads=1)
    print("steps", *COMPARED_MODEL_NAMES, "unused", "verdict", sep=" | ")
    for steps in RECIPES:
        cohort = irfail.load(raw_cohort, preprocess=f"{steps}, bin 8")
        cross_validation = make_folds(cohort, config, RESULT_DIRECTORY, keep_checkpoints=False)
        evidence = VerdictEvidence.from_scores(score_models(cross_validation), 2)
        means = [f"{100 * evidence.models[name].mean:.1f}" for name in COMPARED_MODEL_NAMES]
        unused = "{:.1f} ({:.1f} to {:.1f})".format(
            *100 * np.array(evidence.two_stream_over_baseline)
        )
        print(steps or "none", *means, unused, evidence.verdict, sep=" | ", flush=True)
