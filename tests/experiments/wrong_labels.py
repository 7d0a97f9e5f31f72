"""Measures how well the composite hardness detects flipped labels, in 5% of the phantom's tiles."""

import numpy as np
from public_cohorts import RESULT_DIRECTORY, run_cases
from sklearn.metrics import roc_auc_score

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.baseline import BASELINE
from irfail.sections.overfitting import collect_fold_hardness, rank_tiles_by_hardness


def score_hardness(modality):
    cohort = irfail.phantom(seed=1)
    is_flipped = np.random.default_rng(1).permutation(len(cohort)) < len(cohort) // 20
    noisy_cohort = irfail.Cohort.from_arrays(
        cohort.images[modality].pixels, cohort.y ^ is_flipped, cohort.groups
    )
    cross_validation = make_folds(noisy_cohort, Config(threads=1), RESULT_DIRECTORY)
    fold_hardness = collect_fold_hardness(cross_validation, BASELINE)
    ranking = rank_tiles_by_hardness(cross_validation.cohort, fold_hardness)["hardness"]
    is_flipped_by_rank = is_flipped[ranking.index]
    auroc = roc_auc_score(is_flipped_by_rank, ranking.hardness)
    precision = is_flipped_by_rank[: is_flipped.sum()].mean()
    return f"{modality}: AUROC {auroc:.2f}; {precision:.0%} of the hardest 5% are flipped"


if __name__ == "__main__":
    print(*run_cases(score_hardness, [("primary",), ("reference",)]), sep="\n")
