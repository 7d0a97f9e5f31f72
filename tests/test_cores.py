"""Labels of microarray cores in training, in an external test set and in prediction."""

import json

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image
from test_microarray import make_feature

import irfail
from irfail.config import Config
from irfail.ingestion.external_test import append_external_test_set

CORES = {
    f"A-{index + 1}": shapely.box(48 * index + 8, 8, 48 * index + 40, 40) for index in range(6)
}
RIGHT_HALVES = [shapely.box(48 * index + 24, 8, 48 * index + 40, 40) for index in range(6)]
ALTERNATING_LABELS = ["u", "v"] * 3
TRAIN_OPTIONS = {"tile": 8, "steps": 2, "method": "baseline", "evaluate": False}


def write_cores(directory, seed, annotations=(), mask_values=None, **columns):
    """Write a slide of six cores with 16 tiles of 8 px each, and return the path of its sheet.

    Args:
        annotations: Pairs of a polygon and its class.
        mask_values: If given, the mask is a label image with these (left half, right half) values.
        **columns: Additional columns of the sheet.
    """
    directory.mkdir(exist_ok=True)
    y, x = np.indices((48, 288)) + 0.5
    is_tissue = shapely.contains_xy(shapely.union_all(list(CORES.values())), x, y)
    noise = np.random.default_rng(seed).normal(0, 0.02, (48, 288, 4))
    np.save(directory / "ir.npy", np.float32(is_tissue[..., None] + noise))

    features = [make_feature(core, objectType="tmaCore", name=name) for name, core in CORES.items()]
    for polygon, name in annotations:
        features.append(make_feature(polygon, classification={"name": name}))
    (directory / "a.geojson").write_text(json.dumps(features))
    if mask_values:
        left_value, right_value = mask_values
        is_right = shapely.contains_xy(shapely.union_all(RIGHT_HALVES), x, y)
        mask = np.uint8(np.where(is_right, right_value, left_value))
        Image.fromarray(mask).save(directory / "a.png")

    table = pd.DataFrame({"patient": [f"{seed}-{name}" for name in CORES]}).assign(
        path="ir.npy",
        region=[f"a.geojson#{name}" for name in CORES],
        mask="a.png" if mask_values else "a.geojson",
    )
    table.assign(**columns).to_csv(directory / "sheet.csv", index=False)
    return directory / "sheet.csv"


def test_mask_values_keep_their_classes_when_one_value_is_absent(tmp_path):
    sheet = write_cores(tmp_path / "a", 0, mask_values=(0, 1))
    model = irfail.train(sheet, out=tmp_path, mask_classes=["benign", "tumour"], **TRAIN_OPTIONS)

    table = irfail.predict(model, write_cores(tmp_path / "b", 1, mask_values=(255, 1)))
    expected_labels = np.where(table.x % 48 >= 24, "tumour", "")
    assert table.label.fillna("").tolist() == expected_labels.tolist()

    sheet_with_unknown_value = write_cores(tmp_path / "c", 2, mask_values=(0, 7))
    assert not irfail.predict(model, sheet_with_unknown_value).attrs["scores"]


def test_new_sheets_inherit_the_settings_of_the_training_sheet(tmp_path):
    annotations = [(half, "tumour") for half in RIGHT_HALVES]
    training_sheet = write_cores(tmp_path / "training", 0, annotations)
    new_sheet = write_cores(tmp_path / "new", 1, annotations)
    cohort = irfail.ingest(training_sheet, out=tmp_path / "store", tile=8, unannotated="benign")

    combined = append_external_test_set(cohort, new_sheet, Config())
    assert combined.tiles.groupby(["split", "label"]).size().tolist() == [48] * 4

    model = irfail.train(cohort, out=tmp_path, bands=["1", "2"], **TRAIN_OPTIONS)
    assert irfail.predict(model, new_sheet).attrs["scores"]["n_tiles"] == 96
    assert not irfail.predict(model, write_cores(tmp_path / "unannotated", 2)).attrs["scores"]


def test_scores_exclude_training_patients_when_there_are_others(tmp_path):
    sheet = write_cores(tmp_path, 0, label=ALTERNATING_LABELS, split=["train"] * 4 + ["test"] * 2)
    model = irfail.train(sheet, out=tmp_path, **TRAIN_OPTIONS)
    scores = irfail.predict(model, sheet).attrs["scores"]
    assert scores["n_patients"] == 2
    assert scores["n_tiles"] == 32


def test_core_label_does_not_apply_to_ignored_annotations(tmp_path):
    sheet = write_cores(tmp_path, 0, [(RIGHT_HALVES[0], "Ignore*")], label=ALTERNATING_LABELS)
    assert irfail.load(sheet, tile=8).tiles.groupby("patient").size().tolist() == [8] + [16] * 5


def test_core_with_both_a_label_and_an_annotation_is_rejected(tmp_path):
    sheet = write_cores(tmp_path, 0, [(RIGHT_HALVES[0], "v")], label=ALTERNATING_LABELS)
    with pytest.raises(irfail.InputError, match="labelled u, but its region is annotated too"):
        irfail.load(sheet, tile=8)


def test_external_test_set_may_share_a_slide_but_not_tissue(tmp_path):
    sheet = write_cores(tmp_path, 0, label=ALTERNATING_LABELS)
    table = pd.read_csv(sheet)
    table[:4].to_csv(sheet, index=False)
    cohort = irfail.load(sheet, tile=8)

    test_sheet = tmp_path / "test.csv"
    table[4:].to_csv(test_sheet, index=False)
    assert len(append_external_test_set(cohort, test_sheet, Config())) == 96

    box_in_first_core = "11 11 20 20"
    table[4:].assign(region=[box_in_first_core, table.region[5]]).to_csv(test_sheet, index=False)
    with pytest.raises(irfail.InputError, match="the same tissue of ir.npy is in both"):
        append_external_test_set(cohort, test_sheet, Config())


def test_label_that_is_confounded_with_the_microarray_is_flagged(tmp_path):
    tables = []
    for seed, label in enumerate("uv"):
        table = pd.read_csv(write_cores(tmp_path / label, seed)).drop(columns="mask")
        tables.append(
            table.assign(label=label, path=f"{label}/ir.npy", region=f"{label}/" + table.region)
        )
    pd.concat(tables).to_csv(tmp_path / "combined.csv", index=False)
    result = irfail.diagnose(
        tmp_path / "combined.csv", tile=8, steps=1, folds=2, repeats=1, cue_tiles=4
    )
    assert result.summary["batch"]["confounded"]


def test_tiles_are_grouped_by_core_when_there_are_no_patients(tmp_path):
    sheet = write_cores(tmp_path, 0, label=ALTERNATING_LABELS, patient="")
    assert irfail.load(sheet, tile=8).groups.tolist() == np.arange(6).repeat(16).tolist()
