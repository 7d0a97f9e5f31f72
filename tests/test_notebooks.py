"""The section notebooks: their results on the example phantom, and on edge-case cohorts.

The notebooks run in this process. The example's models are cached, and shared with nbdev_test.
"""

import ast
from dataclasses import replace
from types import SimpleNamespace

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import pearsonr
from sklearn import metrics

import irfail
from irfail.cli import main
from irfail.evaluation.cross_validation import make_folds
from irfail.evaluation.cue_reliance import get_cue_divergences
from irfail.measures.hardness import compute_weight_displacement
from irfail.methods.baseline import BASELINE
from irfail.methods.exclusion import WithoutRandom
from irfail.methods.fusion import LateFusion, Multitask
from irfail.plotting.labels import FigureLabels, set_default_labels
from irfail.sections import cues, dimensionality, localization, overfitting
from irfail.sections.registry import SECTION_TITLES, get_notebook_path
from irfail.sections.table_schema import find_undescribed_columns
from irfail.testing import make_example_folds
from irfail.training.method import ModelSpec


def execute_notebook(section, **parameters):
    """Execute a section's notebook without its known-answer check, and return its variables."""
    namespace = {"__name__": "notebook"}
    for index, cell in enumerate(nbformat.read(get_notebook_path(section), 4).cells):
        if cell.cell_type == "code":
            exec(compile(cell.source, f"<{section}, cell {index}>", "exec"), namespace)
        if "parameters" in cell.metadata.get("tags", []):
            assert parameters.keys() <= namespace.keys()
            namespace.update(run_checks=False, **parameters)
    set_default_labels(FigureLabels())
    assert not find_undescribed_columns(namespace["tables"])
    return SimpleNamespace(**namespace)


def has_papers_sign(notebook, *claim_names):
    estimates = notebook.claims.rows.loc[list(claim_names), "Estimate (95% interval)"]
    return estimates.str.startswith("+").all()


def test_command_copies_notebooks_that_follow_the_template(tmp_path):
    assert main(["notebooks", "--out", str(tmp_path)]) == 0
    for section in SECTION_TITLES:
        cells = nbformat.read(tmp_path / get_notebook_path(section).name, 4).cells
        code_cells = [cell for cell in cells if cell.cell_type == "code"]
        assert code_cells[0].metadata.tags == ["parameters"]
        names = [statement.targets[0].id for statement in ast.parse(code_cells[0].source).body]
        assert names[:4] == ["source", "fold", "config", "cache"]
        assert any("$$" in cell.source for cell in cells if cell.cell_type == "markdown")
        step_cells = [cell for cell in code_cells if "#| export" not in cell.source]
        assert max(cell.source.count("\n") for cell in step_cells) < 25, section
    assert (tmp_path / "own_cohort.ipynb").exists()


def test_data_notebook_gives_the_median_spectrum_of_the_pixels():
    notebook = execute_notebook("data", fold=None)
    tumor_spectra = notebook.cohort.x[notebook.cohort.y == 1].mean((2, 3))
    median_spectrum = notebook.tables["spectra"].query("label == 'tumour'")["median"]
    assert np.allclose(median_spectrum, np.median(tumor_spectra, axis=0))
    test_rows = notebook.tables["folds"].query("role == 'test'")
    assert test_rows["tiles"].sum() == len(notebook.cohort)
    assert test_rows.groupby("patient")["fold"].nunique().eq(1).all()


def test_baseline_notebook_agrees_with_scikit_learn():
    notebook = execute_notebook("baseline", fold=None)
    fold = notebook.first_fold
    first_scores = notebook.tables["fold_scores"].query("fold == 1 and modality == 'primary'")
    first_scores = first_scores.set_index("part")
    assert first_scores["balanced_accuracy"].to_dict() == pytest.approx(notebook.scores)
    tiles = fold.get_tiles("test")
    raw_accuracy = (fold.fit_model(BASELINE).net(tiles.load()).argmax(1) == tiles.y).double().mean()
    assert abs(first_scores["plain_accuracy"]["test"] - raw_accuracy) < 0.02

    def score_with_sklearn(metric, partition="test"):
        predictions = notebook.cross_validation.pool_predictions(BASELINE, partition)
        return metric(predictions["label"] == "tumour", predictions["p_tumour"])

    scores = notebook.tables["generalisation"].query("modality == 'primary'")
    scores = scores.set_index(["metric", "part"])["mean"]
    test_auroc = score_with_sklearn(metrics.roc_auc_score)
    train_auroc = score_with_sklearn(metrics.roc_auc_score, "train")
    assert np.isclose(scores["auroc", "test"], test_auroc)
    assert np.isclose(scores["auroc", "gap"], train_auroc - test_auroc)
    assert np.isclose(scores["auprc", "test"], score_with_sklearn(metrics.average_precision_score))
    assert has_papers_sign(notebook, "trails")


def test_staining_notebook_beats_the_trivial_predictors():
    notebook = execute_notebook("staining")
    tables = notebook.tables
    errors = tables["translation"].query("source == 'primary' and measure == 'mse'")["mean"]
    stainer_error, regression_error, mean_image_error = errors
    assert stainer_error < regression_error < mean_image_error
    assert abs(mean_image_error - 1) < 0.25
    relative_error = notebook.stainer_error / notebook.mean_image_error
    assert relative_error == pytest.approx(stainer_error / mean_image_error, abs=0.15)

    predictions = tables["predictions"].query("model == 'virtual'")
    scores = tables["generalisation"].set_index(["modality", "metric", "part"])["mean"]
    expected_auroc = metrics.roc_auc_score(predictions["label"], predictions["p_tumour"])
    assert np.isclose(scores["virtual", "auroc", "test"], expected_auroc)
    mapped = tables["maps"].query("modality == 'virtual'")
    assert np.allclose(np.sort(mapped["p_tumour"]), np.sort(predictions["p_tumour"]))
    assert has_papers_sign(notebook, "virtual_gains")


def test_test_patients_references_reach_no_stainer_or_fusion_model(tiny_cohort, tmp_path):
    config = replace(make_example_folds().config, steps=3, stain_steps=3)

    def train_with_noisy_reference(noisy_indices):
        reference = tiny_cohort.images["reference"].pixels.copy()
        noise_shape = reference[noisy_indices].shape
        reference[noisy_indices] = np.random.default_rng(0).integers(256, size=noise_shape)
        cohort = irfail.Cohort.from_arrays(
            tiny_cohort.x, tiny_cohort.y, tiny_cohort.groups, reference=reference
        )
        fold = make_folds(cohort, config, tmp_path).first_fold
        tensors = []
        for spec in ModelSpec(LateFusion), ModelSpec(Multitask):
            tensors += [fold.get_outputs(spec).logits, *fold.fit_model(spec).state_dict().values()]
        return torch.cat([tensor.flatten() for tensor in tensors]), fold.split

    expected, split = train_with_noisy_reference([])
    assert torch.equal(train_with_noisy_reference(split.test)[0], expected)
    assert not torch.equal(train_with_noisy_reference(split.train[:1])[0], expected)


@pytest.fixture(scope="module")
def cues_notebook():
    return execute_notebook("cues", fold=None)


def test_cue_profile_shows_the_phantoms_collapse(cues_notebook):
    primary, reference = cues.summarize_cue_profile(cues_notebook.profile).values()
    assert np.isclose(sum(primary["frequency"]), 1)
    assert np.isclose(primary["color"] + primary["shape"] + primary["texture"], 1)
    assert primary["frequency"][0] > 0.5
    assert reference["frequency"][0] < 0.15
    assert primary["empty_octaves"] == [2]
    assert primary["color"] > 0.4
    assert primary["texture"] < 0.1
    assert reference["color"] < 0.3 < reference["texture"]
    assert has_papers_sign(cues_notebook, "high_frequency", "collapse_costs", "kappa")

    # The phantom has the paper's 4 µm pixels, and the finest octave has 112 cycles in 1,024 µm.
    scales = cues_notebook.profile.query("modality == 'primary'").set_index(["cue", "level"])
    assert np.isclose(scales["micrometres"]["frequency", 7], 1024 / 112)
    assert scales["micrometres"]["shape", 1] == 64

    divergences = get_cue_divergences(cues_notebook.first_fold, BASELINE)["frequency"][:32]
    assert np.allclose(cues_notebook.octave_responses, divergences.mean().dropna(), atol=1e-4)


def test_dissection_tables_have_their_closed_form_values(cues_notebook):
    tables = cues_notebook.tables
    assert np.allclose(tables["cka"].query("a == b")["cka"], 1)
    # Independent Gaussian weights have a relative total variation of 2 / sqrt(pi).
    assert tables["kernels"].query("stage == 'untrained'")["relative"].between(1.0, 1.25).all()
    tiles = cues_notebook.first_fold.sample_tiles("primary")
    intact_accuracy = (cues_notebook.model(tiles.load()).argmax(1) == tiles.y).double().mean()
    assert abs(tables["pruning"]["accuracy"][0] - intact_accuracy) < 0.021

    pruning = pd.DataFrame({"share": [0, 0.5], "balanced_accuracy": [0.9, 0.6]})
    pruning = pruning.assign(fold=1, modality="primary", chance=0.5)
    assert np.allclose(cues._add_relative_loss(pruning, pruning)["relative_loss"], [0, 0.75])


def test_spatial_ablation_costs_only_the_reference(cues_notebook):
    tables = cues_notebook.tables
    changes = tables["ablation"].query("metric == 'balanced_accuracy' and part == 'change'")
    changes = changes.set_index(["modality", "factor"])["mean"]
    assert abs(changes["primary", "bulk"]) < 0.05
    assert changes["reference", "bulk"] < -0.05

    kappas = tables["agreement"].set_index(["modality", "rival"])["label_kappa"]
    assert kappas["primary", "bulk"] > max(0.3, 0.6 * kappas["primary", "another seed"])
    assert kappas["reference", "another seed"] - kappas["reference", "bulk"] > 0.15
    expected = metrics.cohen_kappa_score(cues_notebook.baseline_correct, cues_notebook.bulk_correct)
    assert np.isclose(cues_notebook.kappa, expected)


def test_overfitting_notebook_finds_the_hard_tiles():
    notebook = execute_notebook("overfitting")
    table = notebook.tables["memorisation"].query("modality == 'primary'")
    means = table.set_index(["left_out", "measure"])["mean"]
    assert means["hardest", "excluded"] < means["random", "excluded"] - 0.3
    assert np.isclose(means["hardest", "memorisation"], notebook.accuracies["memorisation"])

    fold = notebook.first_fold
    hardness = overfitting.compute_tile_hardness(fold, BASELINE)
    assert np.allclose(notebook.margins["AUM"], hardness["aum"][notebook.margins.index], atol=1e-3)
    networks = (fold.build_untrained_model(BASELINE).net, fold.fit_model(BASELINE).net)
    assert np.isclose(compute_weight_displacement(*networks)["all"], notebook.displacement, 1e-3)


def test_fold_stability_is_a_similarity_with_jackknife_pseudo_values():
    fold_cka = overfitting._analyze_stability(make_example_folds(), BASELINE)["fold_cka"]
    assert fold_cka["cka"].between(0, 1).all()
    pairs = pd.DataFrame({"a": [1, 1, 2], "b": [2, 3, 3], "cka": [0.9, 0.6, 0.3]})
    pseudo_values = overfitting._compute_pseudo_values(pairs.assign(modality="primary"))
    assert np.allclose(pseudo_values["cka"], [1.2, 0.6, 0])


def test_nearest_neighbor_classifier_memorizes_half_of_random_labels():
    rng = np.random.default_rng(0)
    points = rng.random(4000)
    y = rng.integers(2, size=4000)
    is_excluded = WithoutRandom.select_excluded(points, 5, seed=4000)

    def predict_nearest_neighbor(is_stored):
        distances = np.abs(points[is_excluded, None] - points[is_stored])
        predicted = y[is_stored][distances.argmin(1)]
        table = pd.DataFrame({"p_0": 1 - predicted, "p_1": predicted})
        return table.assign(label=y[is_excluded].astype(str), group=range(200))

    estimates = overfitting.estimate_memorization(
        predict_nearest_neighbor(np.ones(4000, dtype=bool)), predict_nearest_neighbor(~is_excluded)
    )
    assert estimates["included"].value == 1
    assert estimates["memorisation"].interval.low < 0.5 < estimates["memorisation"].interval.high


def test_dimensionality_notebook_compares_every_reduction():
    notebook = execute_notebook("dimensionality")
    expected_models = ["baseline", "pca", "autoencoder", "mlp", "baseline_reference"]
    assert notebook.tables["reduction"]["model"].tolist() == expected_models
    assert notebook.tables["dimension"]["mean"].between(1, 64).all()  # there are 64 features
    assert notebook.dimension == pytest.approx(notebook.tables["dimensions"]["two_nn"][0], rel=0.25)


def test_band_correlation_counts_bands_and_not_folds():
    shap, noise, unrelated = np.random.default_rng(0).normal(size=(3, 10))
    one_fold = pd.DataFrame({"band": range(10), "shap": shap, "balanced_accuracy": unrelated})
    one_fold["high_frequency"] = 0.1 * noise - shap
    correlations = dimensionality.correlate_band_usefulness(one_fold)
    assert correlations["r"][0] < -0.9
    assert correlations["p"][0] < 0.01 < correlations["p"][1]
    repeated = dimensionality.correlate_band_usefulness(pd.concat([one_fold] * 15))
    assert np.allclose(repeated["p"], correlations["p"])

    # Without positive autocorrelation the interval is SciPy's. Smooth series give no information.
    compute_interval = dimensionality._compute_fisher_interval
    alternating = pd.Series(noise + 3 * (-1) ** np.arange(10))
    expected = pearsonr(shap, alternating)
    interval = compute_interval(expected.statistic, pd.Series(shap), alternating)
    assert np.allclose(interval[1:], expected.confidence_interval())
    ramp = pd.Series(np.arange(10.0))
    assert compute_interval(0.9, ramp, ramp**2)[1:] == (-1, 1)


def test_localization_notebook_misses_small_tumours():
    notebook = execute_notebook("localization")
    tables = notebook.tables
    concordance = tables["concordance"].set_index(["modality", "size", "maps"])["mean"]
    assert concordance["reference", "all", "excess"] > 0
    rates = tables["detection"].query("modality == 'primary' and factor == '1'").set_index("size")
    assert rates["mean"]["under 10%"] < rates["mean"]["75% or more"] - 0.15
    assert np.allclose(notebook.rates["mean"], rates["mean"][notebook.rates.index])
    assert np.allclose(
        notebook.overlaps.mean(axis=1), tables["tile_concordance"]["concordance"][:5]
    )


def test_mask_sizes_are_binned_and_sorted_by_their_edges():
    labels = localization.bin_mask_fractions([1.0, 0.1, 0.74, 0.09], (0.1, 0.25, 0.5, 0.75))
    assert labels.tolist() == ["75% or more", "10 to 25%", "50 to 75%", "under 10%"]
    labels = localization.bin_mask_fractions([0.5, 0.03, 0.01], (0.025, 0.2))
    table = localization._sort_by_mask_size(pd.DataFrame({"size": ["all", *labels, "none"]}))
    assert list(table["size"]) == ["none", "under 2.5%", "2.5 to 20%", "20% or more", "all"]


def test_uncertainty_notebook_scores_every_estimator():
    notebook = execute_notebook("uncertainty")
    tables = notebook.tables
    fold = notebook.first_fold
    outputs = fold.fit_model(BASELINE).net(fold.get_tiles("test").load()).detach()
    assert np.allclose(notebook.confidences["confidence"], outputs.softmax(1).amax(1), atol=0.03)
    assert len(tables["alignment"]) == 2 * 12
    assert tables["alignment"]["mean"].gt(0).all()

    starts = tables["rejection"].query("rejected == 0")
    starts = starts.merge(tables["fold_calibration"], on=["fold", "modality"])
    assert np.allclose(starts["ece_x"], starts["ece_y"])
    curve = tables["rejection"].query("modality == 'primary' and estimator == 'KNN'")["ece"]
    assert np.allclose(list(notebook.errors.values()), curve.iloc[[0, 20, 40, 60]], atol=0.005)


def test_robust_notebook_ranks_two_stream_first():
    notebook = execute_notebook("robust")
    leaderboard = notebook.tables["leaderboard"].set_index("model")
    gains = leaderboard["mean"]
    assert not notebook.tables["attempts"]["error"].any()
    expected_models = ["baseline", "jitter", "cvar", "mcd", "two_stream", "ensemble", "longer"]
    assert list(leaderboard.index) == expected_models
    assert gains["two_stream"] > max(0.1, 2 * gains.drop("two_stream").max())
    assert leaderboard["texture"]["two_stream"] > leaderboard["texture"]["baseline"] + 0.2
    assert np.isclose(notebook.gain, gains["jitter"])


def test_fusion_notebook_is_consistent_with_the_scores():
    notebook = execute_notebook("fusion")
    tables = notebook.tables
    assert not tables["attempts"]["error"].any()
    accuracy = tables["scores"].query("metric == 'accuracy'").set_index("model")["mean"]
    fractions = tables["complement"].set_index("stain").loc["virtual"]
    expected_gains = accuracy[["transfer", "early_fusion", "late_fusion"]] - accuracy["virtual"]
    assert np.isclose(fractions["both"] + fractions["only_primary"], accuracy["baseline"])
    assert np.allclose(tables["potential"]["won"] * fractions["only_primary"], expected_gains)
    assert np.isclose(notebook.potential, fractions["only_primary"])


def make_edge_case_cohort(band_count, class_count, tile_shape, has_reference_and_masks):
    """Return 36 tiles with no patients, missing values, a blank tile and markup in the labels."""
    rng = np.random.default_rng(0)
    tile_count = 36
    x = rng.normal(size=(tile_count, band_count, *tile_shape))
    x[0, 0, :3] = np.nan
    x[1] = 0
    y = np.array(["<b>", "=1", "c"])[np.arange(tile_count) % class_count]
    if not has_reference_and_masks:
        return irfail.Cohort.from_arrays(x, y)
    reference = rng.random((tile_count, 3, *tile_shape))
    mask = rng.random((tile_count, *tile_shape)) < 0.2
    return irfail.Cohort.from_arrays(x, y, reference=reference, mask=mask)


@pytest.mark.parametrize(
    ("band_count", "class_count", "tile_shape", "has_reference_and_masks", "expected_text"),
    [
        pytest.param(1, 2, (8, 8), False, "no masks", id="one_band"),
        pytest.param(200, 3, (19, 33), True, "3 evenly spaced bands out of 200", id="200_bands"),
    ],
)
def test_every_notebook_handles_edge_case_cohorts(
    band_count, class_count, tile_shape, has_reference_and_masks, expected_text, tmp_path
):
    cohort = make_edge_case_cohort(band_count, class_count, tile_shape, has_reference_and_masks)
    config = {"steps": 2, "folds": 2, "independent": True, "band_models": 3, "device": "cpu"}
    html = ""
    estimates = {}
    for section in SECTION_TITLES:
        notebook = execute_notebook(section, source=cohort, config=config, cache=tmp_path)
        html += "".join(item.to_html() for item in notebook.make_figures(notebook.tables))
        if notebook.CLAIMS:
            estimates |= notebook.claims.rows["Estimate (95% interval)"].to_dict()
        if "attempts" in notebook.tables:
            errors = notebook.tables["attempts"]["error"]
            assert not errors.any(), list(errors)
    assert estimates["methods_gain"]
    assert bool(estimates["trails"]) == has_reference_and_masks
    assert ("no reference" not in html) == has_reference_and_masks
    assert "<b>" not in html
    assert expected_text in html
