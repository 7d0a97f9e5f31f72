"""Measure how often the leaderboard's intervals cover known gains, on simulated predictions.

Usage: python tests/experiments/interval_coverage.py [TRIAL_COUNT]

A tile is correct with a probability that adds the method's true gain to random effects of the
patient, of the patient under each method, and of each method's training in each fold.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd

from irfail.evaluation.leaderboard import estimate_gain, estimate_pooled_score
from irfail.stats import ALPHA, apply_holm_correction

TRUE_GAINS = np.array([0, 0, 0, 0, 0.02, 0.04, 0.06, 0.08])
TILES_PER_PATIENT = 40
PATIENT_DEVIATION = 0.05
INTERACTION_DEVIATION = 0.03
TRAINING_DEVIATION = 0.02
DESIGNS = {  # patient count, fold count, and whether the folds are overlapping random splits
    "14 patients, 2 folds": (14, 2, False),
    "14 patients, 3 folds": (14, 3, False),
    "70 patients, 3 folds": (70, 3, False),
    "14 patients, 15 random splits": (14, 15, True),
}


def draw_test_tiles(rng, patient_count, fold_count, is_random):
    """Return one row for each fold and test tile, with its patient and label."""
    index = np.arange(patient_count * TILES_PER_PATIENT)
    tiles = pd.DataFrame({"index": index, "group": index // TILES_PER_PATIENT})
    tiles["label"] = np.where(index % 2, "1", "0")
    if not is_random:
        return tiles.assign(fold=tiles["group"] % fold_count)
    return pd.concat(
        tiles[tiles["group"].isin(rng.permutation(patient_count)[:4])].assign(fold=fold)
        for fold in range(fold_count)
    )


def simulate_score(rng, tiles, patient_accuracies):
    """Return the score of one method, whose expected accuracy on each patient is given."""
    patient_count = len(patient_accuracies)
    by_patient = patient_accuracies + rng.normal(0, INTERACTION_DEVIATION, patient_count)
    by_fold = rng.normal(0, TRAINING_DEVIATION, tiles["fold"].max() + 1)
    difficulties = rng.random(patient_count * TILES_PER_PATIENT)  # the same in every fold
    correct = difficulties[tiles["index"]] < by_patient[tiles["group"]] + by_fold[tiles["fold"]]
    p_1 = 1.0 * (correct == (tiles["label"] == "1"))
    return estimate_pooled_score(tiles.assign(p_0=1 - p_1, p_1=p_1))


def run_trial(rng, design):
    """Simulate one leaderboard, and return which of its statements are right."""
    tiles = draw_test_tiles(rng, *design)
    accuracies = rng.normal(0.7, PATIENT_DEVIATION, design[0])
    baseline = simulate_score(rng, tiles, accuracies)
    scores = [simulate_score(rng, tiles, accuracies + gain) for gain in TRUE_GAINS]
    board = apply_holm_correction(pd.DataFrame(estimate_gain(score, baseline) for score in scores))
    by_patient = pd.DataFrame(
        replace(score - baseline, leave_draw_out_values=pd.Series()).interval for score in scores
    )

    def check_coverage(low, high):
        return (low <= TRUE_GAINS) & (high >= TRUE_GAINS)

    return {
        "each gain": check_coverage(board["low"], board["high"]).mean(),
        "all gains jointly": check_coverage(board["joint_low"], board["joint_high"]).all(),
        "any false positive": (board["p"][TRUE_GAINS == 0] < ALPHA).any(),
        "each gain, patients only": check_coverage(by_patient["low"], by_patient["high"]).mean(),
    }


def main():
    trial_count = int(sys.argv[1]) if len(sys.argv) > 1 else 300
    rng = np.random.default_rng(0)
    rates = {
        name: pd.DataFrame(run_trial(rng, design) for _ in range(trial_count)).mean()
        for name, design in DESIGNS.items()
    }
    print(pd.DataFrame(rates).T.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    main()
