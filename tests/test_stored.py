"""Stores, models and runs from earlier releases still load.

The files in `stored/` are never regenerated. The number in each name is its format version.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import irfail

STORED = Path(__file__).parent / "stored"
EXPECTED = json.loads((STORED / "expected.json").read_text())


def assert_logits_match(model_name, tiles, expected_key, tolerance):
    logits = irfail.load_model(STORED / model_name)(torch.tensor(tiles))
    assert torch.allclose(logits, torch.tensor(EXPECTED[expected_key]), atol=tolerance)


def test_store_of_format_1_keeps_its_pixels_and_metadata():
    cohort = irfail.load(STORED / "store-1")
    assert cohort.x.sum(dtype=float) == pytest.approx(EXPECTED["pixel_sum"])
    assert cohort.n_patients == 6
    assert cohort.classes == ("benign", "tumour")
    assert cohort.bands[0] == "1081"
    assert cohort.pixel_size == 4
    assert np.array_equal(cohort.mask.any((1, 2)), cohort.y)
    assert cohort.images["reference"].pixels.shape == (24, 3, 8, 8)
    assert np.allclose(cohort.images["primary"].means, cohort.x.mean((2, 3)))


def test_store_with_early_slide_summaries_can_be_trained_on(tmp_path):
    store = shutil.copytree(STORED / "store-1", tmp_path / "store")
    (store / "slides.json").write_text(json.dumps([{"name": "P01-1", "patient": "P01"}]))
    model = irfail.train(store, out=tmp_path / "trained", method="spectrum_only", evaluate=False)
    assert model.classes == ["benign", "tumour"]


def test_store_of_format_2_keeps_its_pixels_and_recipe():
    cohort = irfail.load(STORED / "store-2")
    assert cohort.x.sum(dtype=float) == pytest.approx(EXPECTED["pixel_sum_2"])
    assert len(cohort.bands) == 9
    assert cohort.recipe.steps[1] == "baseline rubberband"


def test_store_of_format_3_keeps_its_pixels_and_bands():
    cohort = irfail.load(STORED / "store-3")
    assert cohort.x.sum(dtype=float) == pytest.approx(EXPECTED["pixel_sum_3"])
    assert cohort.bands == ("1081", "1650")
    assert cohort.n_patients == 6


def test_model_of_format_1_gives_its_original_logits():
    assert_logits_match("model-1", irfail.load(STORED / "store-1").x[:4], "logits", 1e-2)


@pytest.mark.parametrize("method", ["crossfit", "virtual"])
def test_composite_model_of_format_1_gives_its_original_logits(method):
    tiles = np.load(STORED / "tiles-16.npy")
    assert_logits_match(f"model-1-{method}", tiles, f"logits_1_{method}", 1e-4)


def test_model_of_format_2_preprocesses_raw_tiles():
    assert_logits_match("model-2", irfail.load(STORED / "store-1").x[:4], "logits_2", 1e-2)


def test_model_of_format_3_gives_its_original_logits():
    assert_logits_match("model-3", np.load(STORED / "tiles-16.npy"), "logits_3", 1e-2)


def test_model_of_format_4_gives_its_original_logits_and_statuses():
    assert_logits_match("model-4", np.load(STORED / "tiles-16.npy"), "logits_4", 1e-2)
    tiles = irfail.phantom(tiles=48, patients=6, tile=16).x[:8]
    model = irfail.load_model(STORED / "model-4")
    assert set(model.get_statuses(tiles)) == {"ok"}
    assert set(model.get_statuses(tiles / 255)) == {"out_of_range"}


def test_model_of_format_3_keeps_its_units_and_training_patients():
    cohort = irfail.phantom(tiles=64, patients=8, tile=16)
    assert irfail.load_model(STORED / "model-3").ingest_config.decoding == "legacy"
    assert irfail.predict(STORED / "model-3", cohort).attrs["scores"]["n_patients"] == 2


def test_run_of_format_1_keeps_its_predictions_and_verdict():
    result = irfail.load_run(STORED / "run-1")
    expected = pd.read_csv(STORED / "run-1" / "predictions.csv")
    assert np.allclose(result.tables["predictions"].p_tumour, expected.p_tumour)
    assert repr(result).startswith(result.verdict)
    assert result.verdict in result._repr_html_()


def test_run_of_format_2_keeps_both_repetitions():
    result = irfail.load_run(STORED / "run-2")
    predictions = result.tables["predictions"]
    expected = pd.read_csv(STORED / "run-2" / "predictions.csv")
    assert predictions.groupby(["model", "tile"]).size().eq(2).all()
    assert np.allclose(predictions.p_tumour, expected.p_tumour)
    assert result.summary["repetitions"] == 2
    assert result.verdict in result._repr_html_()


def test_run_of_format_3_keeps_its_predictions_and_figures():
    result = irfail.load_run(STORED / "run-3")
    expected = pd.read_csv(STORED / "run-3" / "predictions.csv")
    assert np.allclose(result.tables["predictions"].p_tumour, expected.p_tumour)
    assert {"verdict", "mean-spectra"} <= set(result.figures)
