"""Remakes the tables of the deployment guide, on the first fold of seeds 0 to 2.

python tests/experiments/deployment.py stress        artefacts, unfamiliar inputs and clean scores
python tests/experiments/deployment.py estimators    the choice of the detector's estimator

Names of cohorts after the command restrict it to those cohorts.
"""

import copy
import sys
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from planted import Design
from public_cohorts import get_settings, load_cohort, run_cases
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.inference.batch_classifier import BatchClassifier
from irfail.inference.model_evaluation import (
    fit_detector,
    is_bright_field,
    run_stress_test,
)
from irfail.measures.artifacts import TOLERATED_ARTIFACTS, UNFAMILIAR_INPUTS, simulate_artifact
from irfail.measures.ood_scores import OOD_ESTIMATORS, FeatureBank
from irfail.methods.probes import TWO_STREAM, select_fit_rows

FIRST_COHORTS = ["planted", "phantom", "idc_breast_he", "dcis_mibi"]
LAST_COHORTS = ["eurosat_ms", "bbbc013_translocation", "fda_organs_hsi", "rcc_desi_msi"]
SEEDS = range(3)
FALSE_ALARM_RATE = 0.05


def make_cohort(name, seed):
    if name == "phantom":
        return irfail.phantom(tiles=560, tile=32, seed=seed)
    if name != "planted":
        return load_cohort(name)
    cohort = Design(seed, "both", "qcl_breast_mir", True, True, False, 14, 2, 15, 1).make_cohort()
    # The bands are principal components. An offset makes them positive, as absorbances are.
    offset = 5 * cohort.x.std((0, 2, 3))[:, None, None]
    return irfail.Cohort.from_arrays(cohort.x + offset, cohort.y, cohort.groups)


def make_first_fold(name, seed, cache_directory):
    cohort = make_cohort(name, seed)
    tissue = "dark" if name in ("idc_breast_he", "fda_organs_hsi") else "bright"
    config = Config(tissue=tissue, **get_settings(cohort, seed))
    return make_folds(cohort, config, Path(cache_directory)).first_fold


def score_linear_model(fold):
    """Return the balanced accuracy of shrinkage LDA on the mean spectra of clean test tiles."""
    cohort = fold.cohort
    spectra = cohort.images["primary"].means
    priors = np.full(len(cohort.classes), 1 / len(cohort.classes))
    lda = LinearDiscriminantAnalysis("lsqr", shrinkage="auto", priors=priors)
    lda.fit(spectra[fold.split.train], cohort.y[fold.split.train])
    return balanced_accuracy_score(cohort.y[fold.split.test], lda.predict(spectra[fold.split.test]))


@torch.no_grad()
def score_clean_tiles(fold, model):
    """Return the balanced accuracies on all test tiles, with and without the repair."""

    def predict_chunk(chunk):
        x = chunk.load()
        repaired = model.repair(x)
        before = model.combine_logits([model.spectrum(x), model.spatial(x)]).argmax(1)
        after = before.clone()
        if (is_changed := (repaired != x).flatten(1).any(1)).any():
            after[is_changed] = model(x[is_changed]).argmax(1)
        return before, after

    tiles = fold.get_tiles("test")
    before, after = (balanced_accuracy_score(tiles.y, y) for y in tiles.map_chunks(predict_chunk))
    return {"linear": score_linear_model(fold), "unrepaired": before, "repaired": after}


def measure_stress(name, seed):
    with TemporaryDirectory() as cache_directory:
        fold = make_first_fold(name, seed, cache_directory)
        model = fold.fit_model(TWO_STREAM)
        standardizer = fold.get_tiles("train").standardizer
        context = fold.device_context
        classifiers = {
            "repaired": BatchClassifier(standardizer, model, fit_detector(fold), context)
        }
        if name == "planted":
            unrepaired = copy.deepcopy(model)
            unrepaired.repair = nn.Identity()
            classifiers["unrepaired"] = BatchClassifier(standardizer, unrepaired, None, context)
        with context.activate():
            stress = run_stress_test(fold, classifiers, max_tile_count=160).assign(cohort=name)
            clean = score_clean_tiles(fold, model)
    return {"stress": stress.to_dict("records"), "clean": clean | {"cohort": name}}


def print_table(title, table):
    print(f"\n{title}\n{(100 * table).round(1).to_string()}")


def print_stress(names):
    results = run_cases(measure_stress, product(names, SEEDS))
    clean = pd.DataFrame([result["clean"] for result in results])
    print_table("Balanced accuracy on clean tiles", clean.groupby("cohort", sort=False).mean())
    stress = pd.DataFrame([row for result in results for row in result["stress"]])
    for model, rows in stress.groupby("model", sort=False):
        changes = rows[rows["artifact"].isin(list(TOLERATED_ARTIFACTS))]
        table = changes.pivot_table("change", "cohort", "artifact", sort=False)
        print_table(f"Change in balanced accuracy: {model}", table)
        table = rows.pivot_table("classified", "cohort", "artifact", sort=False)
        print_table(f"Tiles with a class: {model}", table)


def make_feature_bank(features, y):
    """Return a bank whose head, which five estimators need, is a logistic regression."""
    regression = LogisticRegression(class_weight="balanced", max_iter=300).fit(features, y)
    weight = torch.tensor(regression.coef_).double()
    bias = torch.tensor(regression.intercept_).double()
    if len(weight) == 1:
        weight = torch.cat([-weight, weight]) / 2
        bias = torch.cat([-bias, bias]) / 2
    return FeatureBank(torch.tensor(features).double(), y, weight, bias, lunar_epochs=50)


@torch.no_grad()
def describe_tiles(x, detector):
    """Return the detector's three descriptors of the standardized tiles `x`."""
    batches = [detector.descriptor(detector.repair(batch)).values() for batch in x.split(16)]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def measure_estimators(name, seed):
    """Return each estimator's share of unfamiliar tiles found, at 5% false alarms on test tiles."""
    with TemporaryDirectory() as cache_directory:
        fold = make_first_fold(name, seed, cache_directory)
        detector = fit_detector(fold)
    train = fold.get_tiles("train")
    train = train[select_fit_rows(train, 400)]
    clean = fold.cohort.x[np.random.default_rng(seed).permutation(fold.split.test)[:180]]
    shifted = [
        simulate_artifact(clean[:20], artifact, seed=seed, is_bright_field=is_bright_field(fold))
        for artifact in UNFAMILIAR_INPUTS
    ]
    queries = train.standardizer(torch.from_numpy(np.concatenate([clean, *shifted])))
    parts = zip(
        describe_tiles(train.load(), detector), describe_tiles(queries, detector), strict=True
    )
    is_detected = dict.fromkeys(OOD_ESTIMATORS, False)
    for features, query_features in parts:
        bank = make_feature_bank(features.numpy(), train.y)
        for estimator, scores in bank.compute_scores(query_features).items():
            limit = scores[: len(clean)].quantile(1 - FALSE_ALARM_RATE / len(detector.limits))
            is_detected[estimator] |= (scores[len(clean) :] > limit).numpy()
    return [
        {"cohort": name, "estimator": estimator, "found": mask.mean()}
        for estimator, mask in is_detected.items()
    ]


def print_estimators(names):
    results = run_cases(measure_estimators, product(names, SEEDS))
    rows = pd.DataFrame([row for result in results for row in result])
    rows["cohorts"] = np.where(rows["cohort"].isin(FIRST_COHORTS), "first four", "last four")
    table = rows.pivot_table("found", "estimator", "cohorts", sort=False)
    print_table("Unfamiliar tiles found at 5% false alarms", table)


if __name__ == "__main__":
    commands = {"stress": print_stress, "estimators": print_estimators}
    commands[sys.argv[1]](sys.argv[2:] or FIRST_COHORTS + LAST_COHORTS)
