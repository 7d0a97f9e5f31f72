"""Measures the errors of virtual stains on held-out tiles, with one row for each stainer.

python tests/experiments/staining.py [phantom] [bladder]

`bladder` downloads VGG16 for its second row.
"""

import sys

import numpy as np
import pandas as pd
from public_cohorts import DATA_DIRECTORY, RESULT_DIRECTORY, run_cases

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.pix2pix import Stainer
from irfail.sections.staining import measure_translation_errors
from irfail.training.method import ModelSpec


class StainerWithoutDetail(Stainer):
    """pix2pix on the standardized bands alone, as in the paper."""

    def view(self, x):
        network_input = super().view(x)
        network_input[:, x.shape[1] :] = 0
        return network_input


def make_phantom_fold():
    return make_folds(
        irfail.phantom(seed=1), Config(seed=1, threads=1), RESULT_DIRECTORY
    ).first_fold


def make_bladder_fold(perceptual):
    """Return a fold of one core, whose eight blocks serve as patients to hold regions out."""
    pair = np.load(DATA_DIRECTORY / "fda_bladder_hsi" / "pair.npz")
    rgb = pair["rgb"] if len(pair["rgb"]) == 3 else pair["rgb"].transpose(2, 0, 1)
    corners = [(top, left) for top in range(0, 512, 32) for left in range(0, 512, 32)]
    x, reference = (
        np.stack([image[:, top : top + 32, left : left + 32] for top, left in corners])
        for image in (pair["x"], rgb)
    )
    blocks = [f"{top // 256}-{left // 128}" for top, left in corners]
    cohort = irfail.Cohort.from_arrays(x, np.arange(len(x)) % 2, blocks, reference=reference)
    return make_folds(cohort, Config(threads=1, perceptual=perceptual), RESULT_DIRECTORY).first_fold


def score_stainer(name, has_detail, perceptual):
    fold = make_phantom_fold() if name == "phantom" else make_bladder_fold(perceptual)
    spec = ModelSpec(Stainer if has_detail else StainerWithoutDetail)
    errors = measure_translation_errors(fold, spec)["errors"].flatten().tolist()
    columns = [
        f"{model} {metric}" for model in ("pix2pix", "pixel", "mean") for metric in ("mse", "ssim")
    ]
    return dict(zip(columns, errors, strict=True))


CASES = {
    "phantom": [("phantom", True, ""), ("phantom", False, "")],
    "bladder": [("bladder", True, ""), ("bladder", True, "timm/vgg16.tv_in1k")],
}

if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        table = pd.DataFrame(run_cases(score_stainer, CASES[case]), index=CASES[case])
        print(table.round(3).to_string(), flush=True)
