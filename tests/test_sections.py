"""A minimal study of every section, `run_section`, and the user's own cues."""

import math
import re
import subprocess
import sys
from dataclasses import replace
from importlib.resources import files
from unittest.mock import patch

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from conftest import execute_notebook_cells, read_run_summary
from safetensors.torch import load_file
from scipy import stats
from sklearn.metrics import balanced_accuracy_score

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import CrossValidation, make_folds
from irfail.evaluation.cue_reliance import get_user_cue_divergences
from irfail.measures.sensitivity import sweep_cues
from irfail.methods.baseline import BASELINE
from irfail.methods.logit_weights import LogitCombiner
from irfail.methods.pix2pix import Stainer
from irfail.methods.registry import FUSION_METHODS, ROBUST_METHODS
from irfail.reporting.run_directory import reopen_cross_validation
from irfail.scheduling.job_graph import SweepJob, build_job_stages
from irfail.sections.registry import (
    SECTION_TITLES,
    find_claim_item,
    get_notebook_path,
    load_sections,
)
from irfail.sections.table_schema import TABLE_SCHEMAS, find_undescribed_columns
from irfail.training.forward import compute_outputs
from irfail.training.method import Method, ModelSpec

# Every figure and table that the paper's text cites.
PAPER_REFERENCES = {
    *(f"Fig. 1-{panel}" for panel in "ab"),
    *(f"Fig. 2-{panel}" for panel in "abcde"),
    *(f"Fig. {number}-{panel}" for number in (3, 4) for panel in "abcd"),
    *(f"Tab. {number}" for number in (1, 2, 3)),
}
STUDY_OPTIONS = {"folds": 2, "steps": 5, "cue_tiles": 16, "device": "cpu"}


@pytest.fixture(scope="module")
def study_directory(npz_path, tmp_path_factory):
    """A study with all sections on 120 tiles of 8 patients, with 2 folds and 5 steps."""
    directory = tmp_path_factory.mktemp("study")
    assert not irfail.study(npz_path, out=directory, **STUDY_OPTIONS).summary["failures"]
    return directory


def test_study_runs_every_section_and_method(study_directory):
    summary = read_run_summary(study_directory)
    leaderboard = pd.read_csv(study_directory / "tables" / "leaderboard.csv")
    paper_methods = {method_class.name for method_class in ROBUST_METHODS + FUSION_METHODS}
    assert list(summary["sections"]) == list(SECTION_TITLES)
    assert not leaderboard["failed"].any()
    assert paper_methods | {"crossfit", "ensemble", "longer"} <= set(leaderboard["model"])
    assert set(leaderboard["model"]) | {"pca"} <= set(summary["models"])
    predictions = pd.read_csv(study_directory / "predictions.csv")
    assert predictions.groupby("model").size().to_dict() == dict.fromkeys(summary["models"], 120)


def test_report_renders_without_script_errors_or_nan(study_directory, page):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((study_directory / "report.html").as_uri())
    page.wait_for_function("!document.querySelector('.plotly-graph-div:not(.js-plotly-plot)')")
    assert not errors
    assert "nan" not in page.inner_text("body").split()


def test_joint_sweeps_and_combined_logits_equal_separate_passes(study_directory):
    fold = replace(reopen_cross_validation(study_directory).first_fold, cache_key_overrides={})
    stages = build_job_stages(CrossValidation([fold]), list(SECTION_TITLES))
    sweep_jobs = [job for stage in stages for job in stage if isinstance(job, SweepJob)]
    specs = [spec for job in sweep_jobs for spec in job.specs]
    assert len(specs) == len(set(specs)) > 40
    for spec in specs:
        assert fold.is_fitted(spec)
        model = fold.fit_model(spec)
        tiles = fold.sample_tiles(spec.modality)
        sweep_key = fold.get_measure_key(sweep_cues, spec, tiles, seed=0)
        cached_sweep = load_file(fold.cache.get_path(sweep_key))
        with fold.device_context.activate():
            assert torch.equal(cached_sweep["js"], sweep_cues(model, tiles)["js"]), spec.name
            if isinstance(model, LogitCombiner):
                expected_logits = compute_outputs(model, fold.get_tiles("test")).logits
                assert torch.equal(fold.get_outputs(spec).logits, expected_logits), spec.name


def test_report_opens_with_the_claims_and_has_the_sections_in_order(study_directory):
    html = (study_directory / "report.html").read_text(encoding="utf-8").split("</head>")[-1]
    claims = read_run_summary(study_directory)["claims"]
    headings = re.findall(r"<h[12]>(.*?)</h[12]>", html)
    section_titles = list(SECTION_TITLES.values())
    assert headings[0] == "The paper's claims on this cohort"
    assert [heading for heading in headings if heading in section_titles] == section_titles
    assert "5 steps with a batch size of 32" in html
    assert html.count('<span class="outcome') == len(claims) >= 20
    assert all(f'id="{anchor}"' in html for anchor in re.findall(r'href="#(.*?)"', html))
    # `stability` needs three folds, and the other two need models that are above chance.
    untested = {claim["name"] for claim in claims if claim["mean"] is None}
    assert untested <= {"stability", "pruning", "redrawing"}


def test_every_paper_figure_and_claim_has_a_report_item(study_directory):
    run = irfail.load_run(study_directory)
    sections = load_sections().values()
    items = [item for section in sections for item in section.make_figures(run.tables)]
    missing = PAPER_REFERENCES - {item.paper_reference for item in items}
    assert missing == {"Fig. 1-a"}  # slide maps need positions, which these tiles lack
    claims = run.summary["claims"]
    assert all(find_claim_item(claim, items) is not None for claim in claims)
    linked_names = {name for item in items for name in item.claim_names}
    assert linked_names <= {claim["name"] for claim in claims}


def compute_reference_advantage(predictions):
    """Return the reference baseline's balanced accuracy minus the primary baseline's."""
    scores = {}
    for model, rows in predictions.groupby("model"):
        predicted_labels = rows[["p_0", "p_1"]].to_numpy().argmax(1).astype(str)
        scores[model] = balanced_accuracy_score(rows["label"], predicted_labels)
    return scores["baseline_reference"] - scores["baseline"]


def test_contrast_interval_adds_the_variances_of_patients_and_folds(study_directory):
    tables = irfail.load_run(study_directory).tables
    predictions = tables["predictions"].query("model in ['baseline', 'baseline_reference']")
    leave_one_out_values = [
        compute_reference_advantage(predictions[predictions["patient"] != patient])
        for patient in predictions["patient"].unique()
    ]
    fold_values = [compute_reference_advantage(rows) for _, rows in predictions.groupby("fold")]
    variances = np.array([7 * np.var(leave_one_out_values), stats.sem(fold_values) ** 2])
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / [7, 1]).sum()  # Welch-Satterthwaite
    half_width = max(stats.t.ppf(0.975, degrees_of_freedom) * np.sqrt(variances.sum()), 3 / 120)

    expected = compute_reference_advantage(predictions) + np.array([-half_width, 0, half_width])
    contrast = tables["contrasts"].set_index("contrast").loc["trails"]
    assert np.allclose(contrast[["low", "mean", "high"]].astype(float), expected)


def test_quotes_and_references_match_the_paper(shared_data_directory):
    paper = (shared_data_directory.parent / "paper.txt").read_text(encoding="utf-8")
    replacements = {"$": "", "\\%": "%", "\\sim": "~", "\\kappa": "κ", "\\ell_{1}": "ℓ1"}
    for latex, text in replacements.items():
        paper = paper.replace(latex, text)
    quotes = [claim.quote for section in load_sections().values() for claim in section.CLAIMS]
    assert not [quote for quote in quotes if quote not in paper]
    assert set(re.findall(r"Fig\. \d-\w|Tab\. \d", paper)) <= PAPER_REFERENCES


def test_stainer_output_is_finite_with_constant_target_bands(tiny_cohort, tmp_path):
    x = tiny_cohort.x[:, :4].copy()
    x[:, 2:] = 1
    reference = tiny_cohort.images["reference"].pixels
    cohort = irfail.Cohort.from_arrays(x, tiny_cohort.y, tiny_cohort.groups, reference=reference)
    fold = make_folds(cohort, Config(steps=2, stain_steps=2, device="cpu"), tmp_path).first_fold
    stainer = fold.fit_model(ModelSpec(Stainer, "reference"))
    assert stainer(fold.get_tiles("test", "reference").load()).isfinite().all()


def test_study_executes_the_section_notebooks_without_their_checks(study_directory):
    for name in SECTION_TITLES:
        executed = nbformat.read(study_directory / "notebooks" / f"{name}-fold02.ipynb", 4).cells
        (injected,) = (cell for cell in executed if "injected-parameters" in cell.metadata.tags)
        template = nbformat.read(get_notebook_path(name), 4).cells
        sources = [cell.source for cell in executed if cell is not injected]
        assert sources == [cell.source for cell in template]
        assert "fold = 2" in injected.source
        assert "run_checks = False" in injected.source
        assert any("plotly" in str(cell.get("outputs")) for cell in executed), name


def test_schemas_describe_exactly_the_columns_of_the_sections(study_directory):
    tables = irfail.load_run(study_directory).tables
    assert not find_undescribed_columns(tables)
    # These need a pixel size, tile positions or an inspection.
    optional_columns = {
        "cues": {"micrometres"},
        "ablation": {"micrometres"},
        "dimension": {"features", "lpca", "two_nn", "mle", "points"},
        "predictions": {"p_<class>"},
    }
    for name, table in tables.items():
        absent_columns = TABLE_SCHEMAS[name].columns.keys() - set(table.columns)
        assert absent_columns == optional_columns.get(name, set()), name


def test_run_section_gives_the_tables_of_the_study_without_training(npz_path, study_directory):
    study = irfail.load_run(study_directory)
    options = STUDY_OPTIONS | {"cache": study_directory / "cache"}
    with patch.object(Method, "fit", side_effect=AssertionError("a model was trained")):
        result = irfail.run_section("cues", npz_path, **options)
    for name in study.summary["sections"]["cues"]["tables"]:
        pd.testing.assert_frame_equal(result.tables[name], study.tables[name])
    expected_claims = [claim for claim in study.summary["claims"] if claim["section"] == "cues"]
    assert result.summary["claims"] == expected_claims
    assert result.figures.keys() < study.figures.keys()

    with pytest.raises(irfail.InputError, match="holds a finished run"):
        irfail.run_section("cues", npz_path, out=study_directory, **options)


def test_settings_replace_the_sections_constants(tiny_cohort, tmp_path):
    def compute_tables(section, **options):
        options |= {"fold": 1, "steps": 2, "cue_tiles": 12, "cache": tmp_path}
        return irfail.run_section(section, tiny_cohort, **options).tables

    tables = compute_tables("cues", downsampling_factors=[3], pruning_fractions=[0.3])
    assert set(tables["ablation"]["factor"]) == {"1", "3", "bulk"}
    assert set(tables["pruning"]["share"]) == {0, 0.3}

    options = {"downsampling_factors": [3], "mask_size_edges": [0.4], "example_tiles": 2}
    tables = compute_tables("localization", **options)
    assert set(tables["detection"]["size"]) == {"none", "under 40%", "40% or more"}
    assert tables["saliency_examples"].groupby("modality").size().tolist() == [2, 2]

    for percent in 5, 20:  # The second call must not read the first one's models.
        tables = compute_tables("overfitting", excluded_percent=percent)
        training_count = len(tables["hardness"].query("modality == 'primary'"))
        assert set(tables["memorisation"]["tiles"]) == {math.ceil(training_count * percent / 100)}


def test_user_cues_are_measured_again_after_an_edit_and_survive_reopening(tiny_cohort, tmp_path):
    def run_with_gain(gain):
        cues = {"<gain>": lambda x: x.mul_(gain), "heavy blur": ["blur 2", "blur 6"]}
        options = {"steps": 2, "cue_tiles": 12, "downsampling_factors": [16], "fold": 2}
        return irfail.run_section("cues", tiny_cohort, out=tmp_path, cues=cues, **options)

    identity = run_with_gain(1).tables["cues"]
    result = run_with_gain(0)
    table = result.tables["cues"]
    assert identity.query("cue == '<gain>'")["js"].tolist() == [0]
    (response,) = table.query("cue == '<gain>'")["js"]
    assert response > 0
    assert table.query("cue != '<gain>'").equals(identity.query("cue != '<gain>'"))
    assert table.query("cue == 'heavy blur'").groupby("modality").size().tolist() == [2, 2]
    assert np.allclose(table.groupby("modality")["share"].sum(), 2)
    assert "<gain>" not in result.to_html()

    with patch("irfail.measures.user_cues.get_registered_function", return_value=None):
        fold = reopen_cross_validation(tmp_path).get_fold(2)
        assert np.isclose(get_user_cue_divergences(fold, BASELINE)["<gain>", 1].mean(), response)


def test_invalid_user_cue_is_refused_before_anything_is_written(tiny_cohort, tmp_path):
    with pytest.raises(irfail.InputError, match=r"cue 'crop' .* returned shape \(4, 10, 8, 16\)"):
        irfail.run_section("cues", tiny_cohort, out=tmp_path, cues={"crop": lambda x: x[:, :, :8]})
    assert not list(tmp_path.iterdir())


def test_papermill_runs_a_copied_notebook_on_another_cohort(npz_path, tmp_path):
    irfail.copy_notebooks(tmp_path)
    (tmp_path / "lab.toml").write_text("steps = 5")
    command = [sys.executable, "-m", "papermill", "02_baseline.ipynb", "out.ipynb"]
    for name, value in {"source": npz_path, "fold": 2, "config": "lab.toml", "cache": "c"}.items():
        command += ["-p", name, str(value)]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    cells = nbformat.read(tmp_path / "out.ipynb", 4).cells
    assert "folds [2] of Cohort(120 tiles" in str([cell.get("outputs") for cell in cells])
    assert len(list(tmp_path.glob("c/*.safetensors"))) > 2


def test_fold_notebook_runs_a_section_by_name(npz_path, tmp_path):
    parameters = {"section": "baseline", "source": str(npz_path), "fold": 2, "config": {"steps": 2}}
    parameters |= {"cache": str(tmp_path / "cache"), "out": str(tmp_path)}
    template_path = files("irfail") / "runs" / "fold.ipynb"
    execute_notebook_cells(template_path, tmp_path / "out.ipynb", parameters)
    assert set(pd.read_parquet(tmp_path / "fold_scores.parquet")["fold"]) == {2}
