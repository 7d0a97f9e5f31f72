"""Predefined splits, grouped splits and external test sets, from a sheet and the command line."""

import numpy as np
import pandas as pd
import pytest
import torch

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.datasets.splits import SplitError, make_splits
from irfail.synthetic.cohort import PhantomParameters, draw_slides
from irfail.synthetic.files import write_slides

TEST_PATIENTS = ["P07", "P08"]


@pytest.fixture(scope="module")
def sheet_directory(tmp_path_factory):
    """Sheets of eight patients at four sites: `all`, `train`, `test`, and all with a `split`."""
    directory = tmp_path_factory.mktemp("sites")
    slides = draw_slides(PhantomParameters(tiles=64, patients=8, tile=16))
    sheet = pd.read_csv(write_slides(slides, directory))
    sheet = sheet.drop(columns="reference").assign(Site=list("NNSSEEWW"))
    is_test = sheet.patient.isin(TEST_PATIENTS)
    sheets = {
        "all": sheet,
        "train": sheet[~is_test],
        "test": sheet[is_test],
        "split": sheet.assign(Split=np.where(is_test, "Test", "train")),
    }
    for name, rows in sheets.items():
        rows.to_csv(directory / f"{name}.csv", index=False)
    return directory


def run_diagnose(source, output_directory, *options):
    """Run a short `irfail diagnose`, and return its exit status."""
    arguments = ["diagnose", source, "--out", output_directory, *options]
    arguments += ["--tile", 16, "--steps", 1, "--repeats", 1]
    return main([str(argument) for argument in arguments])


def compute_predictions(source, output_directory, *options):
    assert run_diagnose(source, output_directory, *options) == 0
    return pd.read_csv(output_directory / "predictions.csv")


def test_group_by_tests_each_site_in_one_fold_and_folds_csv_reproduces_it(
    sheet_directory, tmp_path
):
    sheet_path = sheet_directory / "all.csv"
    grouped = compute_predictions(sheet_path, tmp_path / "a", "--group-by", "site", "--folds", 2)
    sites = grouped.patient.map(pd.read_csv(sheet_path).set_index("patient").Site)
    assert grouped.groupby(sites).fold.nunique().tolist() == [1] * 4
    assert grouped.fold.nunique() == 2

    rerun = compute_predictions(
        sheet_path, tmp_path / "b", "--splits", tmp_path / "a/folds.csv", "--group-by", "site"
    )
    pd.testing.assert_frame_equal(grouped, rerun)


def test_external_test_set_equals_predefined_split(sheet_directory, tmp_path):
    predefined = compute_predictions(sheet_directory / "split.csv", tmp_path / "a")
    external = compute_predictions(
        sheet_directory / "train.csv", tmp_path / "b", "--test", sheet_directory / "test.csv"
    )
    assert set(predefined.patient) == set(TEST_PATIENTS)
    pd.testing.assert_frame_equal(predefined.drop(columns="tile"), external.drop(columns="tile"))


def test_patient_in_cohort_and_external_test_set_is_rejected(sheet_directory, tmp_path, capsys):
    test_path = sheet_directory / "test.csv"
    assert run_diagnose(sheet_directory / "all.csv", tmp_path, "--test", test_path) == 2
    assert "patient P07, P08 is in both" in capsys.readouterr().err


def test_patient_on_both_sides_of_split_column_is_rejected(sheet_directory, tmp_path, capsys):
    sheet = pd.read_csv(sheet_directory / "split.csv").replace("P08", "P01")
    sheet.to_csv(sheet_directory / "leak.csv", index=False)
    assert run_diagnose(sheet_directory / "leak.csv", tmp_path) == 2
    assert "P01" in capsys.readouterr().err


def test_final_model_is_not_trained_on_predefined_test_set(sheet_directory, tmp_path):
    def train_weights(name):
        source = sheet_directory / f"{name}.csv"
        model = irfail.train(
            source, out=tmp_path / name, tile=16, steps=3, method="baseline", evaluate=False
        )
        return model.state_dict()

    torch.testing.assert_close(train_weights("split"), train_weights("train"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("roles", "reason"),
    [
        ("train train train train train train", "fold 1 has no test patients"),
        ("train train test test test test", "fold 1 has no training patient of class 'b'"),
        ("train train test val test test", "of class 'b' outside the validation set"),
        ("train test test train test test", "none is left for validation"),
        ("train train test train train train", "class 'b' is never tested"),
    ],
)
def test_each_invalid_predefined_split_has_its_own_reason(roles, reason):
    x = np.random.default_rng(0).random((6, 1, 8, 8))
    cohort = irfail.Cohort.from_arrays(x, [*"aaabbb"], np.arange(6), split=roles.split())
    with pytest.raises(SplitError, match=r"^splits='split': ") as raised:
        make_splits(cohort, Config(splits="split"))
    assert raised.value.reason.endswith(reason)
