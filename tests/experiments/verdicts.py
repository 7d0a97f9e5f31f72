"""Measures how often a verdict is wrong, and whether its intervals cover the true scores.

python tests/experiments/verdicts.py [FIRST_SEED] [COUNT]

A verdict is wrong if it claims a signal that was not planted, denies a clear one that was, or is
false of the same models' scores on many other patients.
"""

import sys
from dataclasses import asdict, replace
from itertools import product

import numpy as np
import pandas as pd
from planted import Design
from public_cohorts import run_cases
from sklearn.metrics import balanced_accuracy_score

import irfail
from irfail.diagnosis.verdict import COMPARED_MODEL_NAMES, DIAGNOSIS_SPECS
from irfail.training.forward import compute_outputs


def is_wrong(verdict, design, true_scores):
    baseline, spectrum, _, two_stream = true_scores
    chance = 1 / design.class_count
    has_clear_signal = design.is_clear and (design.has_spectrum or design.has_structure)
    is_true = {
        "collapsed": design.has_structure
        and two_stream > max(baseline, spectrum)
        and baseline - spectrum < 0.75 * (two_stream - spectrum),
        "spatial": design.has_structure
        and baseline > chance
        and spectrum - chance < max(0.05, (baseline - chance) / 4),
        "uses_both": design.has_spectrum and design.has_structure and baseline > spectrum,
        "spectrum_suffices": design.has_spectrum
        and max(baseline, two_stream) - spectrum < 0.03
        and not (design.has_structure and design.is_clear and spectrum < 0.9),
        "not_learning": max(true_scores) < chance + 0.05 and not has_clear_signal,
        "inconclusive": True,
    }
    return not is_true[verdict]


def score_on_population(fold, population):
    """Return the balanced accuracies of the fold's four models on the cohort `population`."""
    tiles = replace(
        fold.get_tiles("train"),
        images=population.images["primary"],
        labels=population.y,
        index=np.arange(len(population)),
    )
    logits = [compute_outputs(fold.fit_model(spec), tiles).logits for spec in DIAGNOSIS_SPECS[:4]]
    return [balanced_accuracy_score(population.y, model.argmax(1)) for model in logits]


def diagnose_planted(seed):
    design = Design.from_seed(seed)
    result = irfail.diagnose(design.make_cohort(), seed=seed, threads=1, cue_tiles=4)
    population = design.make_cohort(population=True)
    true_scores = np.average(
        [score_on_population(fold, population) for fold in result.cross_validation],
        axis=0,
        weights=[len(fold.split.test) for fold in result.cross_validation],
    )
    return {"seed": seed, "summary": result.summary, "true_scores": true_scores.tolist()}


def compute_coverage(intervals, true_values):
    pairs = zip(intervals, true_values, strict=True)
    return np.mean([interval["low"] <= value <= interval["high"] for interval, value in pairs])


def evaluate_outcome(seed, summary, true_scores):
    design = Design.from_seed(seed)
    baseline, spectrum, _, two_stream = true_scores
    intervals = [summary["models"][name]["balanced_accuracy"] for name in COMPARED_MODEL_NAMES]
    true_differences = two_stream - baseline, two_stream - spectrum, baseline - spectrum
    return asdict(design) | {
        "verdict": summary["verdict"],
        "repetitions": summary["repetitions"],
        "is_wrong": is_wrong(summary["verdict"], design, true_scores),
        "is_decidable": design.is_clear
        and design.patient_count >= 14
        and (design.has_spectrum or design.has_structure),
        "score_coverage": compute_coverage(intervals, true_scores),
        "difference_coverage": compute_coverage(summary["differences"].values(), true_differences),
        "credits_morphology": "arrangement" in summary["structure"]["credited"],
    }


def main(first_seed=50000, count=70):
    results = run_cases(diagnose_planted, product(range(first_seed, first_seed + count)))
    table = pd.DataFrame([evaluate_outcome(**result) for result in results])
    print(pd.crosstab(table.truth, table.verdict).to_string())
    print(f"wrong: {table.is_wrong.sum()} of {len(table)}")
    is_decided = table.verdict[table.is_decidable] != "inconclusive"
    print(f"decided, at a clear effect: {is_decided.sum()} of {len(is_decided)}")
    means = ["score_coverage", "difference_coverage", "repetitions"]
    print(table[means].mean().round(3).to_string())
    print(table.groupby("background")[["is_wrong", *means]].mean().round(3).to_string())
    print("credited with morphology:", table.groupby("truth").credits_morphology.sum().to_dict())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
