"""Compare what a browser draws with the tables, and test `Result.figures` and `export`."""

import html
import shutil
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import irfail
from irfail.cli import main
from irfail.config import make_config
from irfail.diagnosis.summary import compute_verdict, summarize_cohort
from irfail.evaluation.cross_validation import make_folds
from irfail.reporting.methods_paragraph import write_methods_paragraph
from irfail.reporting.run_directory import save_run
from irfail.scheduling.aggregation import _merge_tables
from irfail.sections.registry import compute_section_tables, evaluate_claims, load_sections
from irfail.utils.files import replace_nonfinite

TESTS_DIRECTORY = Path(__file__).parent
# Returns a description of each layout fault in the Plotly figures of a page.
FIND_LAYOUT_FAULTS = r"""() => {
  const TOLERANCE = 2; // pixels; a text's box is larger than its glyphs
  const TEXT_SELECTOR = [
    ".xaxislayer-above text", ".yaxislayer-above text", ".infolayer text",
    ".bartext", ".textpoint text",
  ].join();
  const overlaps = (a, b) =>
    Math.min(a.right, b.right) - Math.max(a.left, b.left) > TOLERANCE &&
    Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2 * TOLERANCE;

  const faults = [];
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    const title = plot.closest("figure").querySelector("h3").textContent;
    const frame = plot.querySelector(".main-svg").getBoundingClientRect();
    const labels = [...plot.querySelectorAll(TEXT_SELECTOR)]
      .map((node) => ({ text: node.textContent.trim(), box: node.getBoundingClientRect() }))
      .filter(({ text, box }) => text && box.width > 1);
    for (const [index, { text, box }] of labels.entries()) {
      const overhang = Math.max(
        frame.left - box.left, box.right - frame.right,
        frame.top - box.top, box.bottom - frame.bottom,
      );
      if (overhang > TOLERANCE) faults.push(`${title}: "${text}" is cut off`);
      for (const other of labels.slice(index + 1)) {
        if (overlaps(box, other.box)) faults.push(`${title}: "${text}" covers "${other.text}"`);
      }
    }
    for (const axis of plot.querySelectorAll(".xaxislayer-above, .yaxislayer-above")) {
      const ticks = [...axis.querySelectorAll("text")].map((node) => node.textContent);
      const numbers = ticks.filter((tick) => /^[−\d]/.test(tick));
      if (new Set(numbers).size < numbers.length) faults.push(`${title}: repeated ticks ${ticks}`);
    }
    const caption = plot.closest("figure").querySelector("figcaption");
    const captionTop = caption.getBoundingClientRect().top;
    if (frame.bottom > captionTop + TOLERANCE) faults.push(`${title}: it covers its caption`);
    if (frame.right > window.innerWidth) faults.push(`${title}: it is wider than the window`);
  }
  return faults;
}"""
IS_DRAWN = """[...document.querySelectorAll('.plotly-graph-div')].every(plot =>
    plot._fullLayout && !plot._fullLayout._redrawFromAutoMarginCount
    && Math.abs(plot._fullLayout.width - plot.clientWidth) < 2
    && Math.abs(plot._fullLayout.height - plot.parentElement.clientHeight) < 2)"""
GET_BOXES = """nodes => nodes.map(node => {
    const {left, right, top, bottom} = node.getBoundingClientRect();
    return {text: node.textContent, left, right, x: (left + right) / 2, y: (top + bottom) / 2};
})"""


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    """A saved study with every section and two folds, computed in this process."""
    directory = tmp_path_factory.mktemp("study")
    config = make_config(
        folds=2,
        steps=4,
        stain_steps=2,
        cue_tiles=10,
        band_models=3,
        rejection_orders=1,
        pruning_fractions=[0.5],
        methods=["jitter", "two_stream", "late_fusion"],
        cues={"heavy blur": ["blur 2", "blur 4"]},
        primary_name="IR",
        reference_name="H&E",
        device="cpu",
    )
    cohort = irfail.phantom(tiles=120, patients=6, tile=16)
    folds = make_folds(cohort, config, directory / "cache")
    verdict, tables = compute_verdict(folds)
    sections = dict.fromkeys(load_sections(), folds)
    for section in load_sections().values():
        tables = _merge_tables(tables, compute_section_tables(section, folds))
    tables |= evaluate_claims(sections, tables)
    summary = summarize_cohort(folds) | verdict
    summary["study"] = "in process"
    summary["sections"] = {name: {} for name in sections}
    summary["claims"] = tables["claims"].to_dict("records")
    summary["protocol"] = write_methods_paragraph(folds, sections, tables)
    save_run(irfail.Result(replace_nonfinite(summary), tables, directory))
    return irfail.load_run(directory)


@pytest.fixture(scope="module")
def report_page(result):
    """The study's report, open in Chromium at a width of 1280 px."""
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium_path)
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        page.goto((result.output_directory / "report.html").as_uri())
        page.wait_for_function(IS_DRAWN)
        yield page
        browser.close()


def get_boxes(page, figure_name, selector):
    """Return the text and screen position of the elements of one figure."""
    figure = page.locator(f"#{figure_name} ~ figure").first
    return pd.DataFrame(figure.locator(selector).evaluate_all(GET_BOXES))


def read_axis(page, figure_name, axis, positions):
    """Convert screen `positions` to values, as a reader would from the labels of `axis`."""
    ticks = get_boxes(page, figure_name, f".{axis}tick text")
    values = ticks["text"].str.replace("−", "-").str.rstrip("%").astype(float)
    return np.polyval(np.polyfit(ticks[axis[0]], values, 1), positions)


def read_nearest_labels(page, figure_name, axis, positions):
    """Return the label of `axis` that is nearest to each of the screen `positions`."""
    ticks = get_boxes(page, figure_name, f".{axis}tick text")
    return [ticks["text"][(ticks[axis] - position).abs().idxmin()] for position in positions]


def test_ablation_scores_stand_above_their_factors(result, report_page):
    rows = result.tables["ablation"].query(
        "modality == 'primary' and part == 'train' and metric == 'balanced_accuracy'"
    )
    points = get_boxes(report_page, "spatial-ablation", ".scatterlayer .trace:nth-child(2) .point")
    labels = read_nearest_labels(report_page, "spatial-ablation", "x", points["x"])
    # Each label's second line is the pixel size in µm.
    assert labels == [*(f"{factor}{4 * factor}" for factor in (1, 2, 4, 8)), "bulk"]
    assert list(rows["factor"]) == ["1", "2", "4", "8", "bulk"]
    scores = read_axis(report_page, "spatial-ablation", "y", points["y"])
    np.testing.assert_allclose(scores, 100 * rows["mean"], atol=1)


def test_complementarity_segments_do_not_overlap(result, report_page):
    name = "complementarity-of-the-modalities"
    bars = get_boxes(report_page, name, ".barlayer .point:first-child path")
    bars = bars[bars["right"] - bars["left"] > 0]
    shares = result.tables["complement"].loc[0, ["both", "only_primary", "only_stain", "neither"]]
    expected_edges = 100 * np.cumsum([0, *shares[shares > 0]])
    for side, expected in ("left", expected_edges[:-1]), ("right", expected_edges[1:]):
        np.testing.assert_allclose(
            read_axis(report_page, name, "x", bars[side]), expected, atol=0.5
        )


def test_spectra_are_drawn_at_their_wavenumbers(result, report_page):
    rows = result.tables["spectra"].query("label == 'benign'")
    points = get_boxes(report_page, "mean-spectra", ".point")[: len(rows)]
    wavenumbers = read_axis(report_page, "mean-spectra", "x", points["x"])
    np.testing.assert_allclose(wavenumbers, rows["band"].astype(float), atol=2)
    medians = read_axis(report_page, "mean-spectra", "y", points["y"])
    np.testing.assert_allclose(medians, rows["median"], atol=0.01)
    assert get_boxes(report_page, "mean-spectra", ".xtitle")["text"][0].startswith("Wavenumber (cm")


def test_leaderboard_draws_each_interval_beside_its_method(result, report_page):
    rows = result.tables["leaderboard"].query("model != 'baseline'")
    bars = get_boxes(report_page, "leaderboard", "path.xerror")
    assert read_nearest_labels(report_page, "leaderboard", "y", bars["y"]) == list(rows["model"])
    for side, column in ("left", "low"), ("right", "high"):
        drawn = read_axis(report_page, "leaderboard", "x", bars[side])
        np.testing.assert_allclose(drawn, 100 * rows[column], atol=1)


def test_scale_bar_matches_the_tiles(report_page):
    image = get_boxes(report_page, "example-tiles", "image").iloc[0]
    bar = get_boxes(report_page, "example-tiles", ".shapelayer path[d]").iloc[0]
    assert get_boxes(report_page, "example-tiles", ".annotation-text")["text"][0] == "50 µm"
    drawn_length = 16 * 4 * (bar["right"] - bar["left"]) / (image["right"] - image["left"])
    assert drawn_length == pytest.approx(50, abs=1)


def test_figures_use_the_modality_names_and_have_no_upload_button(report_page):
    text = " ".join(report_page.locator(".js-plotly-plot text").all_text_contents())
    assert "virtual H&E" in text
    assert "IR, test" in text
    assert "primary" not in text
    assert "reference" not in text
    buttons = report_page.locator(".modebar-btn").evaluate_all(
        "nodes => nodes.map(node => node.dataset.title)"
    )
    assert any("Download" in title for title in buttons)
    assert not any("Share" in title for title in buttons)


@pytest.mark.parametrize("width", [1280, 400])
def test_no_label_is_covered_cut_off_or_repeated(report_page, width):
    report_page.set_viewport_size({"width": width, "height": 900})
    try:
        report_page.wait_for_function(IS_DRAWN)
        assert report_page.evaluate(FIND_LAYOUT_FAULTS) == []
    finally:
        report_page.set_viewport_size({"width": 1280, "height": 900})
        report_page.wait_for_function(IS_DRAWN)


def test_one_gain_has_one_interval(result):
    def get_interval(table_name, query):
        (interval,) = result.tables[table_name].query(query)[["mean", "low", "high"]].to_numpy()
        return pytest.approx(interval)

    unused = result.summary["differences"]["unused"]
    assert list(unused.values()) == get_interval("leaderboard", "model == 'two_stream'")
    pairs = [
        ("leaderboard", "model == 'jitter'", "contrast == 'methods_gain'"),
        ("leaderboard", "model == 'virtual'", "contrast == 'virtual_gains'"),
        ("recovery", "model == 'virtual'", "contrast == 'virtual_gains'"),
        ("recovery", "model == 'baseline_reference'", "contrast == 'trails'"),
        ("reduction", "model == 'pca'", "contrast == 'reduction' and which == 'pca'"),
        (
            "memorisation",
            "modality == 'primary' and left_out == 'hardest' "
            "and measure == 'test_balanced_accuracy'",
            "contrast == 'hard_tiles_harm'",
        ),
    ]
    for table_name, table_query, contrast_query in pairs:
        expected = get_interval(table_name, table_query)
        assert get_interval("contrasts", contrast_query).expected == expected, table_name


def test_intervals_of_two_folds_stay_in_range_and_claims_name_what_they_count(result):
    claims = result.tables["claims"].set_index("name")
    in_points = claims[claims["unit"] != ""].drop("cues_shift")  # a difference of differences
    assert in_points[["low", "high"]].abs().max(axis=None) <= 1
    assert result.tables["leaderboard"][["low", "high"]].abs().max(axis=None) <= 1
    contrasts = result.tables["contrasts"].groupby("contrast")["which"].agg(set)
    assert contrasts["epistemic"] == set(result.tables["alignment"]["estimator"]) - {"random"}
    assert contrasts["methods_trail"] == {"jitter"}
    assert "paper's" in claims.loc["methods_trail", "statement"]


def test_figure_names_are_unique_and_do_not_depend_on_the_modality_names(result):
    names = [item.name for chapter in result.chapters.values() for item in chapter]
    assert len(names) == len(set(names))
    assert {"verdict", "from-primary-to-reference", "the-hardest-tiles-primary"} <= set(names)
    for figure in result.figures.values():
        assert "sendChartToCloud" in figure.layout.modebar.remove


def test_result_and_figures_draw_themselves_in_a_notebook(result):
    summary = result.summary | {"verdict": None, "sections": {"baseline": {}}}
    section_result = replace(result, summary=summary)
    shell = InteractiveShell.instance()
    try:
        with capture_output() as captured:
            shell.display_formatter.format(section_result)
    finally:
        InteractiveShell.clear_instance()
    bundles = [output.data for output in captured.outputs]
    claims = result.tables["claims"].set_index("name")
    card = html.unescape(bundles[0]["text/html"])
    assert claims.loc["overfits", "statement"] in card
    assert claims.loc["kappa", "statement"] not in card
    plots = [bundle for bundle in bundles if "application/vnd.plotly.v1+json" in bundle]
    assert len(plots) == len(section_result.figures) > 0
    assert "<script" not in result._repr_html_()


def copy_run(source, directory):
    return shutil.copytree(source, directory / "run", ignore=shutil.ignore_patterns("cache"))


def test_export_without_a_browser_writes_tables_and_methods(result, tmp_path, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "none"))
    directory = irfail.export(copy_run(result.output_directory, tmp_path))
    assert {path.suffix for path in directory.iterdir()} == {".csv", ".txt"}
    claims = pd.read_csv(directory / "00-claims.csv")
    assert list(claims["outcome"]) == list(result.tables["claims"]["outcome"])
    assert not claims["figure"].str.startswith("'", na=False).any()
    scores = pd.read_csv(directory / "02-scores.csv", index_col="Model")
    expected = result.summary["models"]["spatial_only"]["auroc"]["mean"]
    assert scores.loc["Structure only", "AUROC"].startswith(f"{100 * expected:.1f} (")
    methods = (directory / "methods.txt").read_text(encoding="utf-8")
    assert "The spectrum probe" in methods
    assert "judged to have collapsed" in methods


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_export_of_a_stored_diagnosis_replaces_only_its_own_files(tmp_path, monkeypatch):
    run_directory = copy_run(TESTS_DIRECTORY / "stored" / "run-2", tmp_path)
    directory = irfail.export(run_directory, primary_name="IR <raw>")
    (svg_path,) = directory.glob("*baseline-on-training*.svg")
    assert "IR <raw>, test" in "".join(ElementTree.parse(svg_path).getroot().itertext())
    assert "The spectrum probe" in (directory / "methods.txt").read_text(encoding="utf-8")

    (directory / "notes.svg").touch()
    assert main(["export", str(run_directory), "--format", "pdf"]) == 0
    assert [path.name for path in directory.glob("*.svg")] == ["notes.svg"]
    verdict_path = directory / "01-verdict.pdf"
    assert verdict_path.read_bytes().startswith(b"%PDF")

    monkeypatch.setenv("BROWSER_PATH", str(tmp_path / "none"))
    irfail.export(run_directory)
    assert verdict_path.exists()
    assert verdict_path.name in set(pd.read_csv(directory / "captions.csv")["file"])
