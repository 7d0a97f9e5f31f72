"""Band selection, pooled results and comparisons, on cohorts with a planted truth."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import read_run_summary
from scipy.ndimage import gaussian_filter
from sklearn.metrics import balanced_accuracy_score, confusion_matrix, roc_auc_score

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.evaluation.band_selection import iter_selection_data
from irfail.evaluation.cross_validation import make_folds
from irfail.sections.table_schema import find_undescribed_columns

MARKUP_NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def selection_directory(tmp_path_factory):
    """A selection of 2 of 12 bands, for a label that belongs to each patient's cores.

    One bit of the label is in the mean of "mean". The other is in the direction of stripes, 2 px
    wide, in the band `MARKUP_NAME`.
    """
    rng = np.random.default_rng(0)
    core = np.arange(240) // 5
    y = core % 4
    stripes = np.tile([1, 1, -1, -1], (8, 2))
    x = rng.normal(size=(240, 12, 8, 8))
    x[:, 1] += (y % 2)[:, None, None]
    x[:, 7] += np.stack([stripes, stripes.T])[y // 2]
    bands = [f"noise {index}" for index in range(12)]
    bands[1] = "mean"
    bands[7] = MARKUP_NAME
    directory = tmp_path_factory.mktemp("selection")
    np.savez(directory / "tiles.npz", x=x, y=y, patient=core // 4, core=core, bands=bands)
    arguments = ["select-bands", directory / "tiles.npz", "--out", directory / "run"]
    assert main([*map(str, arguments), "--count", "2", "--folds", "2"]) == 0
    return directory / "run"


def test_selection_finds_the_planted_bands_and_resolution(selection_directory):
    summary = read_run_summary(selection_directory)
    assert set(summary["bands"]) == {"mean", MARKUP_NAME}
    assert summary["structure_bands"] == [MARKUP_NAME]
    assert summary["stability"]["overlap"] == 1
    assert summary["models"]["two_stream"]["balanced_accuracy"]["mean"] > 0.95
    assert summary["differences"]["spectrum"]["low"] > 0.2
    assert summary["differences"]["even"]["low"] > 0.2
    assert summary["acquisition"]["fewest_bands"] == 2
    assert summary["acquisition"]["coarsest_factor"] == 2
    assert summary["levels"]["region"]["units"] == 48
    assert "patient" not in summary["levels"]


def test_selection_report_is_drawn_from_disk_and_escapes_band_names(selection_directory):
    result = irfail.load_run(selection_directory)
    assert not find_undescribed_columns(result.tables)
    figures = result.figures
    assert {"band-scores", "fold-bands", "resolution-scores", "region-roc"} <= figures.keys()
    report = (selection_directory / "report.html").read_text(encoding="utf-8")
    assert "Selected 2 of 12 bands" in report
    assert MARKUP_NAME not in report


@pytest.mark.parametrize("count", [0, 13])
def test_impossible_count_is_refused_before_any_output(
    selection_directory, count, tmp_path, capsys
):
    source = selection_directory.parent / "tiles.npz"
    assert main(["select-bands", str(source), f"--count={count}", f"--out={tmp_path}/run"]) == 2
    assert f"count={count}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_texture_band_is_found_under_drift_among_redundant_spectral_bands(tmp_path):
    """Band 77 differs only in the scale of its texture: its mean and variance have no signal."""
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=300)
    x = rng.standard_normal((300, 100, 12, 12), np.float32)
    x[:, :40] += (y + rng.normal(size=300))[:, None, None, None]
    texture = np.where(y[:, None, None], x[:, 77], gaussian_filter(x[:, 77], 0.7, axes=(1, 2)))
    texture -= texture.mean((1, 2), keepdims=True)
    x[:, 77] = texture / texture.std((1, 2), keepdims=True)
    x += rng.normal(size=(300, 100, 1, 1)) * np.linspace(-10, 10, 12)
    x[0, :, :3] = np.nan
    cohort = irfail.Cohort.from_arrays(x, y, np.arange(300) // 25)
    for data in iter_selection_data(make_folds(cohort, Config(), tmp_path)):
        assert data.select_bands(1) == [77]


def make_patient_cohort(signal):
    """Return 12 patients of 12 tiles. The odd ones have `signal` added to their mean."""
    patient = np.arange(144) // 12
    x = np.random.default_rng(0).normal(size=(144, 2, 8, 8))
    x += signal * (patient % 2)[:, None, None, None]
    labels = np.array(["benign", "tumour"])[patient % 2]
    return irfail.Cohort.from_arrays(x, labels, [f"P{number}" for number in patient])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Diagnoses of the same patients with a weak and a strong signal, on different folds."""
    options = {"steps": 2, "folds": 2, "repeats": 1, "cue_tiles": 2}
    directory = tmp_path_factory.mktemp("runs")
    return [
        irfail.diagnose(make_patient_cohort(signal), out=directory / name, seed=seed, **options)
        for seed, (name, signal) in enumerate({"weak": 0.06, "strong": 2}.items())
    ]


def test_patient_results_match_scikit_learn(runs):
    result = irfail.load_run(runs[0].output_directory)
    tiles = result.tables["predictions"].query("model == 'two_stream'")
    calls = result.tables["calls"].query("model == 'two_stream'").set_index("patient").sort_index()
    assert np.allclose(calls["p_tumour"], tiles.groupby("patient")["p_tumour"].mean())

    scores = result.summary["levels"]["patient"]["models"]["two_stream"]
    counts = confusion_matrix(calls["label"], calls["call"])
    assert scores["sensitivity"]["tumour"]["mean"] == pytest.approx(counts[1, 1] / 6)
    assert scores["specificity"]["tumour"]["mean"] == pytest.approx(counts[0, 0] / 6)
    expected_accuracy = balanced_accuracy_score(calls["label"], calls["call"])
    assert scores["balanced_accuracy"]["mean"] == pytest.approx(expected_accuracy)
    assert scores["auroc"]["mean"] == pytest.approx(
        roc_auc_score(calls["label"], calls["p_tumour"])
    )
    assert {"patient-roc", "patient-confusion-baseline", "tile-roc"} <= result.figures.keys()


def test_comparison_subtracts_the_reported_scores(runs, tmp_path, capsys):
    directories = [str(run.output_directory) for run in runs]
    assert main(["compare", *directories, "--out", str(tmp_path)]) == 0
    assert "Settings that differ: seed." in capsys.readouterr().out
    differences = read_run_summary(tmp_path)["differences"]
    assert differences.keys() == runs[0].summary["models"].keys()
    for model, difference in differences.items():
        score_a, score_b = (run.summary["models"][model]["balanced_accuracy"] for run in runs)
        assert difference["mean"] == pytest.approx(score_b["mean"] - score_a["mean"])
    assert differences["spectrum_only"]["low"] > 0
    assert {"differences", "unit-accuracies"} <= irfail.load_run(tmp_path).figures.keys()

    reversed_difference = irfail.compare(*runs[::-1]).summary["differences"]["spectrum_only"]
    assert reversed_difference["high"] == pytest.approx(-differences["spectrum_only"]["low"])


def test_run_does_not_differ_from_itself(runs):
    result = irfail.compare(runs[0], runs[0].output_directory)
    assert not find_undescribed_columns(result.tables)
    assert not result.tables["differences"]["mean"].any()
    assert set(result.tables["differences"]["level"]) == {"tile", "patient"}
    assert repr(result).startswith("No significant difference")


def test_runs_without_patients_are_paired_by_slide(runs):
    def remove_patients(run):
        predictions = run.tables["predictions"]
        units = predictions[["tile", "patient"]].drop_duplicates()
        tables = {
            "predictions": predictions.assign(patient=np.nan),
            "tile_units": units.rename(columns={"patient": "slide"}),
        }
        return replace(run, summary=run.summary | {"unit": "slide"}, tables=tables)

    by_slide = irfail.compare(*map(remove_patients, runs)).summary
    assert (by_slide["unit"], by_slide["n_tested"]) == ("slide", 12)
    assert by_slide["differences"] == irfail.compare(*runs).summary["differences"]
    with pytest.raises(irfail.InputError, match="split by patient, but .* by slide"):
        irfail.compare(runs[0], remove_patients(runs[1]))


def test_runs_that_cannot_be_paired_are_refused(runs, selection_directory, tmp_path, capsys):
    predictions = runs[1].tables["predictions"]
    subset = replace(runs[1], tables={"predictions": predictions[predictions["patient"] != "P3"]})
    with pytest.raises(irfail.InputError, match="only .*weak tests patient P3;"):
        irfail.compare(runs[0], subset, out=tmp_path / "comparison")
    assert not (tmp_path / "comparison").exists()

    weak_directory = str(runs[0].output_directory)
    for arguments, cause in (
        ([str(selection_directory)], "has the classes benign, tumour"),
        ([str(tmp_path)], str(tmp_path)),
        ([weak_directory, "--out", weak_directory], "holds a finished diagnosis"),
    ):
        assert main(["compare", weak_directory, *arguments]) == 2
        assert cause in capsys.readouterr().err
