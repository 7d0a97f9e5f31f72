"""End-to-end tests of `diagnose`, and of the models that `train` fits after it."""

import json
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from conftest import read_run_summary, run_cli
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.diagnosis.repetition import make_next_repetition, score_models
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.probes import SPECTRUM_ONLY, TWO_STREAM
from irfail.sections.table_schema import find_undescribed_columns


def test_demo_collapses_and_its_summary_matches_its_predictions(tmp_path, capsys):
    assert main(["demo", "--out", str(tmp_path), "--tile", "32"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("collapsed")
    assert "irfail train phantom:tiles=2240," in output

    summary = read_run_summary(tmp_path)
    predictions = pd.read_csv(tmp_path / "predictions.csv")
    assert ",".join(predictions) == "model,fold,tile,patient,label,p_benign,p_tumour"
    assert predictions.groupby("patient").fold.nunique().eq(1).all()
    accuracies = {}
    for name in "baseline", "spectrum_only", "spatial_only", "two_stream":
        rows = predictions[predictions.model == name]
        is_tumor = rows.label == "tumour"
        accuracies[name] = balanced_accuracy_score(is_tumor, rows.p_tumour > 0.5)
        expected_auroc = roc_auc_score(is_tumor, rows.p_tumour)
        reported = summary["models"][name]
        assert sorted(rows.tile) == list(range(2240))
        assert reported["balanced_accuracy"]["mean"] == pytest.approx(accuracies[name])
        assert reported["auroc"]["mean"] == pytest.approx(expected_auroc, abs=1e-3)
    assert accuracies["two_stream"] - accuracies["baseline"] >= 0.15
    assert sum(summary["cues"]["frequency"]) == pytest.approx(1)
    assert summary["cues"]["color"] > 0.6


def test_seed_determines_predictions_across_processes(npz_path, tmp_path):
    arguments = ["--steps", 5, "--folds", 2, "--repeats", 1, "--device", "cpu"]
    assert run_cli("diagnose", npz_path, "--out", tmp_path / "cli", *arguments).returncode == 0
    options = {"steps": 5, "folds": 2, "repeats": 1, "device": "cpu"}
    irfail.diagnose(npz_path, out=tmp_path / "same_seed", seed=0, **options)
    irfail.diagnose(npz_path, out=tmp_path / "other_seed", seed=1, **options)

    expected = (tmp_path / "cli" / "predictions.csv").read_text()
    assert (tmp_path / "same_seed" / "predictions.csv").read_text() == expected
    assert (tmp_path / "other_seed" / "predictions.csv").read_text() != expected


def test_sheet_of_tiffs_gives_the_same_scores_as_arrays(tiny_cohort, tmp_path):
    file_names = [f"{index}.tif" for index in range(len(tiny_cohort))]
    for file_name, tile in zip(file_names, tiny_cohort.x, strict=True):
        tifffile.imwrite(tmp_path / file_name, tile)
    tiles = tiny_cohort.tiles
    tiles.assign(path=file_names).to_csv(tmp_path / "sheet.csv")
    cohort = irfail.Cohort.from_arrays(tiny_cohort.x, tiles.label, patient=tiles.patient)

    options = {"steps": 5, "folds": 2, "repeats": 1, "cue_tiles": 4, "device": "cpu"}
    sheet_result = irfail.diagnose(tmp_path / "sheet.csv", **options)
    array_result = irfail.diagnose(cohort, **options)
    assert sheet_result.summary["models"] == array_result.summary["models"]
    assert "maps" in sheet_result.tables
    assert not find_undescribed_columns(sheet_result.tables)
    assert any("reference" in omission for omission in sheet_result.summary["left_out"])
    assert array_result.train_command.startswith("irfail.train(cohort,")


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((1, 8, 8), np.uint8, {}),
        ((2000, 8, 8), np.float16, {"folds": 2}),
        ((4, 9, 21), ">i2", {}),
        ((5, 16, 16), np.float64, {"preset": "paper", "folds": 2}),
        ((5, 32, 32), np.uint16, {"arch": "timm/test_vit"}),
    ],
)
def test_unusual_shapes_and_dtypes_give_finite_scores(shape, dtype, options, tmp_path):
    x = np.random.default_rng(0).uniform(0, 200, (36, *shape)).astype(dtype)
    x[:, 1:2] = 7  # a constant band
    cohort = irfail.Cohort.from_arrays(x, np.arange(36) % 3, patient=np.arange(36) // 6)
    irfail.diagnose(cohort, out=tmp_path, steps=5, cue_tiles=4, repeats=1, **options)
    assert "null" not in json.dumps(read_run_summary(tmp_path)["models"])


def test_tiles_without_patients_require_independent(shared_data_directory, tmp_path):
    source = shared_data_directory / "eurosat_ms" / "tiles.npz"
    with pytest.raises(irfail.InputError, match="--independent"):
        irfail.diagnose(source)
    result = irfail.diagnose(
        source, independent=True, steps=100, folds=2, repeats=1, cue_tiles=8, out=tmp_path
    )
    assert result.summary["n_bands"] == 13
    assert result.summary["models"]["two_stream"]["balanced_accuracy"]["low"] > 0.5


@pytest.mark.parametrize(
    ("replaced_arrays", "arguments", "expected_message"),
    [
        ({"patient": None}, [], "--independent"),
        ({"patient": np.arange(120) % 5}, [], "too few patients (5)"),
        ({"y": np.zeros(120)}, [], "at least two classes"),
        ({"y": np.arange(120) == 0}, [], "'True' has only one patient"),
        ({"y": np.array(["a", "b"] * 60, object)}, [], "astype(str)"),
        ({"x": np.zeros((120, 16, 16, 10))}, [], "bands last"),
        ({"x": np.zeros((120, 10, 4, 4))}, [], "sides of 8 to 512"),
        ({"x": np.full((120, 10, 8, 8), np.nan)}, [], "no valid pixel"),
        ({"x": None}, [], "no array named x"),
        ({}, ["--arch", "resnet5O"], "did you mean 'resnet50'"),
        ({}, ["--folds", "9"], "--folds 8 or fewer"),
        ({}, ["--steps", "many"], "'many' is not a valid integer"),
        ({}, ["--config", "missing.toml"], "missing.toml does not exist"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    npz_path, tmp_path, capsys, replaced_arrays, arguments, expected_message
):
    arrays = {name: np.load(npz_path)[name] for name in ("x", "y", "patient")} | replaced_arrays
    source = tmp_path / "invalid.npz"
    np.savez(source, **{name: array for name, array in arrays.items() if array is not None})

    assert main(["diagnose", str(source), "--out", str(tmp_path / "run"), *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected_message in line
    assert not (tmp_path / "run").exists()


def test_directory_with_unrelated_files_is_not_modified(npz_path, tmp_path):
    (tmp_path / "summary.json").write_text("unrelated")
    with pytest.raises(irfail.InputError, match="already holds other files"):
        irfail.diagnose(npz_path, out=tmp_path, steps=5)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["unrelated"]


def test_report_renders_offline_and_escapes_user_names(tiny_cohort, tmp_path, page):
    class_names = np.array(["=1+1", "</script><img src=x onerror=window.hit=1><a href='x'>b</a>"])
    patients = [f"<b>{name}" for name in tiny_cohort.tiles.patient]
    cohort = irfail.Cohort.from_arrays(
        tiny_cohort.x, class_names[tiny_cohort.y], patients, position=tiny_cohort.tiles[["x", "y"]]
    )
    result = irfail.diagnose(cohort, out=tmp_path, steps=5, repeats=1, cue_tiles=4)

    errors = []
    requested_urls = []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_function(
        "[...document.querySelectorAll('figure')].every(f => f.querySelector('.main-svg, table'))"
    )
    # The table of scores is a part of the verdict's card, and has no figure element.
    assert page.locator("figure").count() == sum(map(len, result.chapters.values())) - 1 >= 9
    assert not errors
    assert not any(url.startswith("http") for url in requested_urls)
    assert not page.evaluate("window.hit")
    assert patients[0] in page.locator("figure td").all_text_contents()
    assert class_names[1] in page.locator(".legendtext").all_text_contents()
    assert "'=1+1" in set(pd.read_csv(tmp_path / "predictions.csv").label)


def test_suggested_command_trains_on_the_diagnosed_tiles(npz_path, tmp_path, monkeypatch):
    source = shutil.copy(npz_path, tmp_path / "Ann's $tiles.npz")
    options = {"bands": [2, 5], "preprocess": "normalise vector", "seed": 3}
    result = irfail.diagnose(
        source, out=tmp_path / "run", steps=2, folds=2, repeats=1, cue_tiles=4, **options
    )
    assert irfail.load_run(tmp_path / "run").train_command == result.train_command

    monkeypatch.chdir(tmp_path)
    assert main([*shlex.split(result.train_command)[1:], "--no-evaluate"]) == 0
    manifest = json.loads((tmp_path / "trained" / "model" / "model.json").read_text())
    assert (
        irfail.load_model("trained/model")
        .training_record.find_training_tiles(result.cross_validation.cohort)
        .all()
    )
    assert manifest["bands"] == list(result.cross_validation.cohort.bands)
    assert manifest["recipe"]["steps"] == ["normalise vector"]
    assert manifest["settings"]["seed"] == 3


def test_model_trained_in_another_process_gives_the_same_logits(tiny_cohort, npz_path, tmp_path):
    arguments = ["--method", "baseline", "--steps", 5, "--device", "cpu", "--no-evaluate"]
    assert run_cli("train", npz_path, "--out", tmp_path / "cli", *arguments).returncode == 0
    model = irfail.train(
        npz_path, out=tmp_path / "local", method="baseline", steps=5, device="cpu", evaluate=False
    )

    x = torch.from_numpy(tiny_cohort.x)
    assert torch.equal(irfail.load_model(tmp_path / "cli" / "model")(x), model(x))
    whole_cohort_mean = x.mean((0, 2, 3))
    assert torch.allclose(model.standardise.mean.flatten(), whole_cohort_mean)


def test_help_imports_neither_torch_nor_numpy():
    code = (
        "import sys, irfail.cli; irfail.cli.main(['--help']); "
        "assert not {'torch', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_diagnose_accepts_tensors_in_inference_mode(tiny_cohort):
    x = torch.from_numpy(tiny_cohort.x).bfloat16().requires_grad_()
    with torch.inference_mode():
        cohort = irfail.Cohort.from_arrays(x, torch.from_numpy(tiny_cohort.y), tiny_cohort.groups)
        result = irfail.diagnose(cohort, steps=5, folds=2, repeats=1, cue_tiles=4)
    assert result.summary["n_tiles"] == 120
    assert result.verdict


@pytest.mark.parametrize("is_confounded", [True, False])
def test_report_warns_only_if_label_is_confounded_with_batch(is_confounded):
    patient = np.arange(240) // 20
    y = patient % 2
    batch = y if is_confounded else patient // 6
    x = np.random.default_rng(0).normal(size=(240, 3, 8, 8)) + batch[:, None, None, None]
    cohort = irfail.Cohort.from_arrays(x, y, patient, batch=batch)

    result = irfail.diagnose(cohort, steps=10, cue_tiles=4, repeats=1)
    assert ("confounded with the batch" in result._repr_html_()) == is_confounded
    assert result.tables["confounds"].set_index("factor").spectrum["batch"] > 0.95


def test_repeated_diagnosis_is_reproduced_from_its_folds_file(tiny_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("irfail.diagnosis.repetition.should_stop", lambda *_: False)
    x = tiny_cohort.x[:, :2, :8, :8]
    cohort = irfail.Cohort.from_arrays(x, tiny_cohort.y, tiny_cohort.groups)
    options = {"steps": 2, "repeats": 2, "cue_tiles": 4, "out": tmp_path}

    result = irfail.diagnose(cohort, folds=2, **options)
    predictions = result.tables["predictions"]
    assert result.summary["repetitions"] == 2
    assert set(predictions.fold) == {1, 2, 3, 4}
    assert predictions.groupby(["model", "tile"]).size().eq(2).all()
    baseline_predictions = predictions.query("model == 'baseline'")
    assert baseline_predictions.groupby("fold").patient.agg(frozenset).nunique() == 4

    reproduced = irfail.diagnose(cohort, splits=str(tmp_path / "folds.csv"), **options)
    assert reproduced.summary["differences"] == result.summary["differences"]
    assert len(make_next_repetition(reproduced.cross_validation)) == 2


def test_default_trained_model_is_the_two_stream_model_of_a_diagnosis(tiny_cohort, tmp_path):
    x = tiny_cohort.x
    split = np.where(tiny_cohort.groups < 6, "train", "test")
    cohort = irfail.Cohort.from_arrays(x, tiny_cohort.y, tiny_cohort.groups, split=split)
    predictions = irfail.diagnose(cohort, steps=2, repeats=1, cue_tiles=4).tables["predictions"]

    model = irfail.train(cohort, out=tmp_path, evaluate=False)
    probabilities = model(torch.from_numpy(x[split == "test"])).softmax(1)[:, 1]
    assert np.allclose(predictions.query("model == 'two_stream'").p_1, probabilities, atol=1e-3)


def test_two_stream_outperforms_lda_on_real_breast_cores(shared_data_directory, tmp_path):
    cohort = irfail.load(shared_data_directory / "dcis_mibi" / "tiles.npz")
    cross_validation = make_folds(cohort, Config(), tmp_path)
    splits = [(split.train, split.test) for split in cross_validation.splits]
    lda = make_pipeline(StandardScaler(), LinearDiscriminantAnalysis("lsqr", "auto", [1 / 3] * 3))
    predicted = cross_val_predict(lda, cohort.images["primary"].means, cohort.y, cv=splits)
    lda_score = balanced_accuracy_score(cohort.y, predicted)

    scores = score_models(cross_validation, (SPECTRUM_ONLY, TWO_STREAM))
    assert scores["spectrum_only"].value > lda_score - 0.01
    assert scores["two_stream"].value > lda_score + 0.1


def test_repeated_predefined_split_keeps_test_patients_out_of_training(tiny_cohort, tmp_path):
    x = tiny_cohort.x[:, :2, :8, :8]
    split = np.where(tiny_cohort.groups < 6, "train", "test")
    cohort = irfail.Cohort.from_arrays(x, tiny_cohort.y, tiny_cohort.groups, split=split)
    result = irfail.diagnose(cohort, steps=2, repeats=2, cue_tiles=4, out=tmp_path / "run")
    assert set(result.tables["predictions"].fold) == {1, 2}

    model = irfail.train(
        cohort, out=tmp_path / "final", splits=str(tmp_path / "run" / "folds.csv"), evaluate=False
    )
    assert len(model.training_record.patient_names) == 6
