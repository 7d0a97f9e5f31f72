"""The model, report and directory that `train` writes."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.measures.artifacts import TOLERATED_ARTIFACTS
from irfail.methods.probes import TWO_STREAM
from irfail.methods.two_stream_cnn import SpatialNetwork
from irfail.sections.table_schema import find_undescribed_columns


def make_faint_cohort(seed=0, *, prefix="MRN"):
    """Return 12 patients whose class lies only in stripes of 0.1% of the tiles' level."""
    rng = np.random.default_rng(seed)
    y = np.arange(240) % 2
    stripes = np.tile((-1) ** np.arange(12), (12, 1))
    texture = rng.normal(size=(240, 3, 12, 12)) + np.stack([stripes, stripes.T])[y, None]
    x = rng.uniform(0.9, 1.1, (240, 3, 1, 1)) + 1e-3 * texture
    patients = [f"{prefix}{4000 + index // 20}" for index in range(240)]
    return irfail.Cohort.from_arrays(x.astype(np.float32), y, patients)


@pytest.fixture(scope="module")
def cohort():
    return make_faint_cohort()


@pytest.fixture(scope="module")
def output_directory(cohort, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    path = directory / "tiles.npz"
    np.savez(path, x=cohort.x, y=cohort.y, patient=cohort.tiles.patient.to_numpy(str))
    assert main(["train", str(path), "--out", str(directory), "--steps", "5"]) == 0
    return directory


def test_report_scores_the_model_of_a_diagnosis(cohort, output_directory, tmp_path):
    result = irfail.load_run(output_directory)
    expected = make_folds(cohort, Config(), tmp_path).pool_predictions(TWO_STREAM)
    assert np.allclose(result.tables["predictions"].p_1, expected.p_1, atol=1e-3)
    assert {"model-reliability", "model-losses", "model-band-ranges"} <= result.figures.keys()
    assert set(result.tables["stress"].model) == {"two_stream", "baseline"}
    assert not find_undescribed_columns(result.tables)
    assert "dead pixel" in (output_directory / "report.html").read_text(encoding="utf-8")


def test_reports_without_patients_are_compared_by_slide(cohort, tmp_path):
    unnamed = irfail.Cohort.from_arrays(
        cohort.x[:120, :, :8, :8], cohort.y[:120], slide=np.arange(120) // 20
    )
    irfail.train(unnamed, out=tmp_path, method="spectrum_only", steps=1, independent=True)
    summary = irfail.compare(tmp_path, tmp_path).summary
    assert (summary["unit"], summary["n_tested"]) == ("slide", 6)


def test_default_model_tolerates_artifacts_on_faint_structure(output_directory):
    stress = irfail.load_run(output_directory).tables["stress"].query("model == 'two_stream'")
    rows = stress.set_index("artifact").loc[["clean", *TOLERATED_ARTIFACTS]]
    assert rows.balanced_accuracy.min() >= 0.97
    assert rows.classified.min() >= 0.9


def test_saved_model_holds_no_path_and_nothing_derived_from_names(
    cohort, output_directory, tmp_path
):
    renamed = make_faint_cohort(prefix="X")
    irfail.train(renamed, out=tmp_path, steps=5, evaluate=False)
    for path in (output_directory / "model").glob("[!.]*"):
        assert path.read_bytes() == (tmp_path / "model" / path.name).read_bytes()


def test_training_patients_are_never_scored_as_test_patients(cohort, output_directory, tmp_path):
    new_images = make_faint_cohort(1).x
    x = np.concatenate([cohort.x[:1], new_images[1:60]])
    patients = np.repeat(["renamed", "mrn-4003", "new"], 20)
    mixed = irfail.Cohort.from_arrays(x, cohort.y[:60], patients)
    scores = irfail.predict(output_directory / "model", mixed).attrs["scores"]
    assert (scores["n_patients"], scores["on_training_patients"]) == (1, False)

    exported = shutil.copytree(output_directory / "model", tmp_path / "model")
    anonymous = irfail.Cohort.from_arrays(cohort.x[:20], cohort.y[:20])
    irfail.predict(exported, anonymous, out=tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / "prediction.json").read_text())
    assert manifest["scores"]["on_training_patients"]


def test_only_a_model_of_the_same_cohort_is_replaced(cohort, output_directory, tmp_path):
    model_directory = shutil.copytree(output_directory / "model", tmp_path / "model")
    (first_path,) = model_directory.glob("weights-*")
    backup_path = first_path.copy(model_directory / "weights-best.safetensors")
    (tmp_path / "report.html").write_text("the user's own")
    with pytest.raises(irfail.InputError, match="trained on other tiles"):
        irfail.train(make_faint_cohort(1), out=tmp_path)
    assert first_path.exists()

    irfail.train(cohort, out=tmp_path, method="spectrum_only", evaluate=False)
    assert backup_path.exists()
    assert not first_path.exists()
    assert (tmp_path / "report.html").read_text() == "the user's own"
    assert irfail.load_run(tmp_path / "model-report").summary["method"] == "spectrum_only"


def test_interrupted_save_does_not_block_the_next_training(cohort, output_directory, tmp_path):
    shutil.copytree(output_directory / "model", tmp_path / "model")
    (tmp_path / "model" / "model.json").unlink()
    model = irfail.train(cohort, out=tmp_path, method="spectrum_only", evaluate=False)
    assert model.method.name == "spectrum_only"


@pytest.mark.parametrize("factor", [65535, 1 / 255])
def test_one_tile_in_other_units_does_not_degrade_the_probes(factor, cohort, tmp_path):
    x = cohort.x.copy()
    x[5] *= factor
    damaged = irfail.Cohort.from_arrays(x, cohort.y, cohort.groups)
    model = irfail.train(damaged, out=tmp_path, evaluate=False)
    new_cohort = make_faint_cohort(1)
    predicted = model(torch.from_numpy(new_cohort.x)).argmax(1)
    assert balanced_accuracy_score(new_cohort.y, predicted) > 0.97
    assert model.get_statuses(x[5:6]) == ["out_of_range"]


def test_every_stream_of_stacked_trains_on_every_patient(cohort, tmp_path):
    model = irfail.train(cohort, out=tmp_path, method="stacked", steps=2, evaluate=False)
    assert isinstance(model.method.spatial, SpatialNetwork)
    assert model.method.spectrum.centre.abs().max() < 1e-4  # The mean of all standardized tiles.


def test_own_network_is_deployed_and_edited_code_is_refused(cohort, tmp_path, monkeypatch):
    code = (
        "from torch import nn\n"
        "def build(bands, classes):\n"
        "    return nn.Sequential(nn.Conv2d(bands, classes, 12), nn.{}(), nn.Flatten())\n"
    )
    for name, activation in ("first", "Tanh"), ("moved", "Tanh"), ("edited", "Sigmoid"):
        (tmp_path / f"{name}_network.py").write_text(code.format(activation))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    model = irfail.train(cohort, out="out", arch="first_network:build", steps=3)
    assert model.method.name == "crossfit"
    assert irfail.load_run("out").summary["test_folds"] == 1

    model = irfail.train(
        cohort, out="out", arch="first_network:build", method="baseline", steps=3, evaluate=False
    )
    x = torch.from_numpy(cohort.x[:4])
    assert torch.equal(irfail.load_model("out/model", arch="moved_network:build")(x), model(x))
    with pytest.raises(irfail.InputError, match="has changed since its training"):
        irfail.load_model("out/model", arch="edited_network:build")
