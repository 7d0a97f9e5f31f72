"""Measures each out-of-distribution score's AUROC, with each EuroSAT class held out in turn."""

from dataclasses import replace

import numpy as np
import pandas as pd
from public_cohorts import RESULT_DIRECTORY, load_cohort, run_cases
from sklearn.metrics import roc_auc_score

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.measures.ood_scores import FeatureBank
from irfail.methods.baseline import BASELINE
from irfail.training.forward import compute_outputs


def score_unseen_class(held_out_class):
    full_cohort = load_cohort("eurosat_ms")
    is_known = full_cohort.y != held_out_class
    cohort = irfail.Cohort.from_arrays(full_cohort.x[is_known], full_cohort.y[is_known])
    config = Config(independent=True, threads=1)
    fold = make_folds(cohort, config, RESULT_DIRECTORY, keep_checkpoints=False).first_fold
    model = fold.fit_model(BASELINE)
    train_tiles = fold.get_tiles("train")
    train_features = fold.get_outputs(BASELINE, "train", use_float32=True).features
    feature_bank = FeatureBank.fit(train_features, train_tiles.y, model.net.head)

    index = np.r_[np.flatnonzero(is_known)[fold.split.test], np.flatnonzero(~is_known)]
    test_tiles = replace(
        train_tiles, images=full_cohort.images["primary"], labels=full_cohort.y, index=index
    )
    scores = feature_bank.compute_scores(compute_outputs(model, test_tiles.to_float32()).features)
    return {name: roc_auc_score(~is_known[index], values) for name, values in scores.items()}


if __name__ == "__main__":
    table = pd.DataFrame(run_cases(score_unseen_class, [(label,) for label in range(10)]))
    print(table.agg(["mean", "min", "max"]).T.round(2).to_string())
