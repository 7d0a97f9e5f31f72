"""Remakes the tables of real cohorts, in balanced accuracy.

python tests/experiments/real_cohorts.py             five diagnoses of each, beside linear models
python tests/experiments/real_cohorts.py methods     the paper's methods and ResNet18, two seeds
python tests/experiments/real_cohorts.py permuted    how often permuted labels give a finding
"""

import sys
import warnings
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import alternatives
import numpy as np
import pandas as pd
from public_cohorts import COHORT_NAMES, get_settings, load_cohort, run_cases
from sklearn.metrics import balanced_accuracy_score

import irfail
from irfail.config import Config
from irfail.diagnosis.verdict import is_informative
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.registry import METHODS, ROBUST_METHODS
from irfail.stats import Interval, estimate_balanced_accuracy
from irfail.training.method import ModelSpec

LINEAR_MODELS = {
    "lda": alternatives.predict_lda,
    "ridge": alternatives.predict_ridge,
    "logistic": alternatives.predict_logistic,
    "linear_stack": alternatives.predict_linear_stack,
}
RESNET = alternatives.FineTunedResNet18
PERMUTATION_COUNT = 17  # for each cohort


def diagnose_cohort(name, seed):
    """Return one diagnosis's verdict and scores, with the linear models' on the same folds."""
    cohort = load_cohort(name)
    result = irfail.diagnose(cohort, cue_tiles=4, **get_settings(cohort, seed))
    summary = result.summary
    row = {
        model: scores["balanced_accuracy"]["mean"] for model, scores in summary["models"].items()
    }
    y = np.concatenate([cohort.y[fold.split.test] for fold in result.cross_validation])
    for model, predict in LINEAR_MODELS.items():
        with warnings.catch_warnings(action="ignore"):  # an inner fold can lack a class
            predicted = np.concatenate([predict(fold) for fold in result.cross_validation])
        row[model] = balanced_accuracy_score(y, predicted)
    return {"cohort": name, "scores": row, "summary": summary}


def print_diagnoses():
    results = run_cases(diagnose_cohort, product(COHORT_NAMES, range(5)))
    scores = pd.DataFrame([row["scores"] for row in results], [row["cohort"] for row in results])
    print((100 * scores.groupby(level=0, sort=False).mean()).round(1).to_string())
    for name in COHORT_NAMES:
        summaries = [row["summary"] for row in results if row["cohort"] == name]
        print(name, *(f"{row['verdict']} ({row['repetitions']})" for row in summaries), sep=", ")


def score_method(name, seed, method_name):
    cohort = load_cohort(name)
    spec = ModelSpec((METHODS | {RESNET.name: RESNET})[method_name])
    with TemporaryDirectory() as cache:
        config = Config(**get_settings(cohort, seed))
        cross_validation = make_folds(cohort, config, Path(cache), keep_checkpoints=False)
        score = estimate_balanced_accuracy(cross_validation.pool_predictions(spec)).value
    return {"cohort": name, "method": method_name, "score": 100 * score}


def print_methods():
    names = [
        "baseline",
        "two_stream",
        "crossfit",
        RESNET.name,
        *(method.name for method in ROBUST_METHODS),
    ]
    rows = pd.DataFrame(run_cases(score_method, product(COHORT_NAMES, range(2), names)))
    table = rows.pivot_table("score", "method", "cohort", sort=False)
    table["mean gain"] = (table - table.loc["baseline"]).mean(axis=1)
    print(table.sort_values("mean gain", ascending=False).round(1).to_string())


def permute_labels(cohort, seed):
    """Permute the labels among patients if they belong to patients, or else among tiles.

    A patient with cores of two diagnoses counts once for each.
    """
    rng = np.random.default_rng(seed)
    labels = pd.Series(cohort.y)
    if (labels.groupby(cohort.groups).nunique() == 1).mean() > 0.8:
        blocks = labels.groupby([cohort.groups, cohort.y])
        y = rng.permutation(blocks.first())[blocks.ngroup()]
    else:
        y = rng.permutation(cohort.y)
    return irfail.Cohort.from_arrays(cohort.x, y, cohort.tiles.get("patient"))


def diagnose_permuted(name, seed):
    cohort = permute_labels(load_cohort(name), seed)
    summary = irfail.diagnose(cohort, cue_tiles=4, **get_settings(cohort, seed)).summary
    scores = [Interval(**model["balanced_accuracy"]) for model in summary["models"].values()]
    return {
        "cohort": name,
        "runs": 1,
        "verdict claims signal": summary["verdict"] not in ("inconclusive", "not_learning"),
        "structure credited": bool(summary["structure"]["credited"]),
        "a model beats chance": any(is_informative(score, summary["chance"]) for score in scores),
    }


def print_permuted():
    cases = [(name, seed) for seed in range(PERMUTATION_COUNT) for name in COHORT_NAMES]
    table = pd.DataFrame(run_cases(diagnose_permuted, cases)).groupby("cohort", sort=False).sum()
    table.loc["all"] = table.sum()
    print(table.to_string())


if __name__ == "__main__":
    commands = {"diagnoses": print_diagnoses, "methods": print_methods, "permuted": print_permuted}
    commands[sys.argv[1] if sys.argv[1:] else "diagnoses"]()
