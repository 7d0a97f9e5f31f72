"""Remakes the figures of the band selection guide.

python tests/experiments/band_selection.py          4 bands of MIBI and DESI, beside scikit-learn
python tests/experiments/band_selection.py cost     10 of 1,000 bands, on 2,000 tiles of 32 px
"""

import sys
import time
import warnings
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from public_cohorts import get_settings, load_cohort
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import PredefinedSplit

import irfail
from irfail.config import Config
from irfail.datasets.splits import assign_inner_folds
from irfail.evaluation.band_selection import iter_selection_data
from irfail.evaluation.band_sweep import predict_with_bands
from irfail.evaluation.cross_validation import make_folds
from irfail.stats import estimate_balanced_accuracy

BAND_COUNT = 4
SEED_COUNT = 3


def make_discriminant(cohort):
    class_count = len(cohort.classes)
    return LinearDiscriminantAnalysis(priors=np.full(class_count, 1 / class_count))


def select_with_scikit_learn(fold):
    """Return the bands of a forward selection on mean spectra, with irfail's inner folds."""
    tiles = fold.get_tiles("train")
    y = tiles.y.numpy()
    seed = fold.derive_seed("band selection")
    selector = SequentialFeatureSelector(
        make_discriminant(fold.cohort),
        n_features_to_select=BAND_COUNT,
        scoring="balanced_accuracy",
        cv=PredefinedSplit(assign_inner_folds(y, fold.cohort.groups[tiles.index], seed=seed)),
    )
    with warnings.catch_warnings(action="ignore"):  # an inner fold can lack a class
        return selector.fit(tiles.get_mean_spectra(), y).get_support(indices=True)


def score_discriminant(cross_validation, bands_by_fold):
    y = []
    predicted = []
    for fold, bands in zip(cross_validation, bands_by_fold, strict=True):
        train = fold.get_tiles("train")
        test = fold.get_tiles("test")
        model = make_discriminant(fold.cohort).fit(train.get_mean_spectra()[:, bands], train.y)
        y.extend(test.y.tolist())
        predicted.extend(model.predict(test.get_mean_spectra()[:, bands]))
    return balanced_accuracy_score(y, predicted)


def score_selections(name, seed):
    """Score both selections with both classifiers, on the same folds."""
    cohort = load_cohort(name)
    row = {"cohort": name, "seed": seed}
    with TemporaryDirectory() as cache:
        folds = make_folds(cohort, Config(**get_settings(cohort, seed)), Path(cache))
        with folds.device_context.activate():
            joint = [data.select_bands(BAND_COUNT) for data in iter_selection_data(folds)]
        selections = {"irfail": joint, "scikit-learn": list(map(select_with_scikit_learn, folds))}
        for selector, bands in selections.items():
            score = estimate_balanced_accuracy(predict_with_bands(folds, bands))
            row[f"{selector}, two_stream"] = 100 * score.value
            row[f"{selector}, LDA"] = 100 * score_discriminant(folds, bands)
    print(row, flush=True)
    return row


def print_comparison():
    cases = product(range(SEED_COUNT), ["dcis_mibi", "rcc_desi_msi"])
    table = pd.DataFrame([score_selections(name, seed) for seed, name in cases])
    print(table.drop(columns="seed").groupby("cohort").mean().round(1).to_string())


def make_large_cohort():
    """Return noise with one bit of the label in the mean of band 301, and one in stripes in 701."""
    rng = np.random.default_rng(0)
    y = rng.integers(4, size=2000)
    x = rng.integers(0, 64, (2000, 1000, 32, 32), np.uint8)
    stripes = np.tile(8 * (np.arange(32, dtype=np.uint8) // 2 % 2), (32, 1))
    x[:, 300] += 3 * (y % 2).astype(np.uint8)[:, None, None]
    x[:, 700] += np.stack([stripes, stripes.T])[y // 2]
    return irfail.Cohort.from_arrays(x, y, np.arange(2000) // 50)


def print_cost():
    cohort = make_large_cohort()
    cpu_start = time.process_time()
    wall_start = time.monotonic()
    print(irfail.select_bands(cohort, count=10, device="cpu"))
    print(f"{time.process_time() - cpu_start:.0f} CPU s, {time.monotonic() - wall_start:.0f} s")


if __name__ == "__main__":
    commands = {"comparison": print_comparison, "cost": print_cost}
    commands[sys.argv[1] if sys.argv[1:] else "comparison"]()
