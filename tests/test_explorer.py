"""The explorer in a real JupyterLab, controlled through a real browser."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import psutil
import pytest
import torch
from conftest import IRFAIL_EXECUTABLE, wait_until

import irfail
from irfail.cli import main
from irfail.plotting.explorer import draw_prediction_chart, draw_spectrum_chart
from irfail.training.device import DeviceContext

JUPYTERLAB_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ip=127.0.0.1",
    "--IdentityProvider.token=t",
    "--LabApp.expose_app_in_browser=True",
    "--LabApp.news_url=",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]


class Screen(NamedTuple):
    perturbed_image: str
    prediction_bars: list[str]
    status: str


def read_screen(page):
    bars = page.locator(".irfail-prediction-chart [id^=primary-] path")
    return Screen(
        page.locator(".irfail-picture").nth(1).get_attribute("src"),
        bars.evaluate_all("paths => paths.map(path => path.getAttribute('d'))"),
        page.locator(".irfail-status").inner_text(),
    )


def wait_for_charts(page):
    page.wait_for_function(
        "document.querySelectorAll('.irfail-chart svg').length == 4", timeout=120_000
    )


def find_layout_faults(page):
    """Return the chart labels that overlap, and the widgets that exceed the output area."""
    return page.evaluate("""() => {
        const faults = [];
        for (const chart of document.querySelectorAll('.irfail-chart svg')) {
            const labels = [...chart.querySelectorAll('text')];
            labels.forEach((first, index) => labels.slice(index + 1).forEach(second => {
                const [a, b] = [first, second].map(label => label.getBoundingClientRect());
                const width = Math.min(a.right, b.right) - Math.max(a.left, b.left);
                const height = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
                if (width > 2 && height > 2) faults.push([first.textContent, second.textContent]);
            }));
        }
        const output = document.querySelector('.irfail-status').closest('.jp-OutputArea-output');
        for (const widget of output.querySelectorAll('.jupyter-widgets, svg')) {
            if (widget.getBoundingClientRect().right > output.getBoundingClientRect().right + 1)
                faults.push(widget.getAttribute('class'));
        }
        return faults;
    }""")


def find_free_port():
    with socket.socket() as connection:
        connection.bind(("127.0.0.1", 0))
        return connection.getsockname()[1]


def is_listening(port):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def open_explorer(page, run_directory, jupyter_directory):
    """Start `irfail explore run_directory`, open it in `page`, and wait for the charts."""
    port = find_free_port()
    page.set_viewport_size({"width": 1280, "height": 1500})
    environment = os.environ | {
        f"JUPYTER_{name}_DIR": str(jupyter_directory / name)
        for name in ("CONFIG", "DATA", "RUNTIME")
    }
    command = [
        IRFAIL_EXECUTABLE,
        "explore",
        "--port",
        str(port),
        *JUPYTERLAB_OPTIONS,
        run_directory,
    ]
    server = psutil.Popen(command, env=environment)
    try:
        wait_until(lambda: server.poll() is not None or is_listening(port))
        assert server.returncode is None, "irfail explore exited"
        page.goto(f"http://127.0.0.1:{port}/lab/tree/explore.ipynb?token=t")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'",
            timeout=90_000,
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        wait_for_charts(page)
        yield
    finally:
        if server.returncode is None:
            for process in [*server.children(recursive=True), server]:
                process.kill()


@contextmanager
def expect_change(page, *fields, status=""):
    """After the block, wait until `fields` of the screen (by default all) have changed."""
    before = read_screen(page)
    yield

    def has_changed():
        after = read_screen(page)
        return status in after.status and all(
            getattr(after, field) != getattr(before, field) for field in fields or Screen._fields
        )

    wait_until(has_changed)


def drag_slider(page, name, fraction):
    track = page.locator(f".irfail-{name} .noUi-base").bounding_box()
    page.locator(f".irfail-{name} .noUi-handle").hover()
    page.mouse.down()
    page.mouse.move(track["x"] + fraction * track["width"], track["y"], steps=3)
    page.mouse.up()


def click_profile_label(page, text):
    """Click the profile just above the label `text`, which is centered on a group of columns."""
    box = page.locator(".irfail-profile-chart text", has_text=text).bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] - 40)


def get_tile_count(page):
    return float(page.get_attribute(".irfail-tile .noUi-handle", "aria-valuemax"))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    irfail.diagnose(
        "phantom:tiles=280,tile=32", out=directory, steps=60, folds=2, repeats=1, cue_tiles=20
    )
    return directory


def test_every_control_changes_the_screen(page, run_directory, tmp_path):
    predictions = irfail.load_run(run_directory).tables["predictions"]
    false_negatives = predictions.query("model == 'baseline' & label == 'tumour' & p_tumour < 0.5")
    with open_explorer(page, run_directory, tmp_path):
        with expect_change(page, status="colour at severity 1"):
            drag_slider(page, "severity", 0)
        with expect_change(page, status="octave 1"):
            drag_slider(page, "cue", 0)
        with expect_change(page):
            drag_slider(page, "tile", 0.5)
        labels = page.locator(".irfail-chart text").all_text_contents()
        assert {"1600", "benign", "tumour"} <= set(labels)
        assert find_layout_faults(page) == []
        with expect_change(page, "perturbed_image"):
            page.select_option(".irfail-red select", label="1081")
        with expect_change(page, "perturbed_image"):
            page.check(".irfail-saliency input")
        with expect_change(page, status="patient P02"):
            page.select_option(".irfail-patient select", label="P02")

        page.select_option(".irfail-class select", label="tumour")
        wait_until(lambda: "is tumour" in read_screen(page).status, 30)
        page.select_option(".irfail-patient select", label="all")
        for model in "spatial_only", "baseline":
            with expect_change(page, "prediction_bars"):
                page.select_option(".irfail-model select", label=model)
        page.check(".irfail-errors-only input")
        wait_until(lambda: get_tile_count(page) == len(false_negatives), 30)

        with expect_change(page, status="colour at severity 3"):
            click_profile_label(page, "colour")
        wait_until(lambda: page.locator(".irfail-gallery button").count() > 8, 30)
        with expect_change(page):
            page.locator(".irfail-gallery button").nth(1).click()

        name = str(predictions.query("label == 'benign'")["tile"].iloc[-1])
        with expect_change(page, status=f"Tile {name} of"):
            page.fill(".irfail-name input", name)
            page.press(".irfail-name input", "Enter")

        screen = read_screen(page)
        page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => null)")
        page.reload()
        wait_for_charts(page)
        assert read_screen(page).prediction_bars == screen.prediction_bars
        with expect_change(page, status="colour at severity 5"):
            drag_slider(page, "severity", 1)


def test_run_reopens_with_its_stored_models_on_other_hardware(run_directory, monkeypatch):
    monkeypatch.setattr(
        DeviceContext, "from_config", lambda _: DeviceContext("cpu", torch.float32, 1)
    )
    monkeypatch.setattr(
        "irfail.training.method.run_training", lambda *_: pytest.fail("a model was retrained")
    )
    explorer = irfail.explore(run_directory)
    actual = explorer.get_predictor(explorer.controls.model.value).predictions
    stored = irfail.load_run(run_directory).tables["predictions"]
    expected = stored.query("model == 'baseline'").sort_values("tile")
    assert np.allclose(actual.p_tumour, expected.p_tumour, atol=0.02)


def test_run_with_a_modified_source_is_refused_before_jupyterlab_starts(
    npz_path, tmp_path, monkeypatch, capsys
):
    source = shutil.copy(npz_path, tmp_path)
    irfail.diagnose(source, out=tmp_path / "run", steps=5, repeats=1, folds=2)
    arrays = dict(np.load(npz_path))
    np.savez(source, **arrays | {"x": arrays["x"] + 1})
    monkeypatch.setattr(subprocess, "call", lambda *_, **__: pytest.fail("JupyterLab started"))
    assert main(["explore", "--no-browser", str(tmp_path / "run")]) == 2
    assert "has changed since" in capsys.readouterr().err


def test_inspection_reopens_with_its_model(npz_path, tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv2d(10, 2, 3), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    )
    irfail.inspect(model, npz_path, out=tmp_path)
    with pytest.raises(irfail.InputError, match="model"):
        irfail.explore(tmp_path)
    explorer = irfail.explore(tmp_path, model=model)
    index = explorer.filtered_indices[0]
    expected = model(torch.from_numpy(explorer.cohort.x[[index]])).softmax(1).detach()
    actual = explorer.get_perturbations(explorer.controls.model.value, index).probabilities[0]
    assert np.allclose(actual, expected, atol=1e-4)


def test_labels_of_many_bands_and_classes_do_not_overlap(page):
    bands = [f"marker {index} long name" for index in range(41)]
    classes = [f"HerbaceousVegetation{index}" for index in range(10)]
    spectrum = draw_spectrum_chart(bands, np.zeros((2, 41)))
    prediction = draw_prediction_chart(classes, {"primary": np.full((2, 10), 0.1)})
    page.set_content(
        '<div class="jp-OutputArea-output"><p class="irfail-status"></p>'
        f'<div class="irfail-chart">{spectrum}{prediction}</div></div>'
    )
    assert page.locator("text", has_text="marker").count() == 41
    assert find_layout_faults(page) == []


def test_cohort_with_one_band_and_no_patients_can_be_explored(tiny_cohort, tmp_path):
    labels = np.array(["<i>", "b"])[tiny_cohort.y]
    cohort = irfail.Cohort.from_arrays(tiny_cohort.x[:, :1], labels)
    irfail.diagnose(cohort, out=tmp_path, steps=5, repeats=1, independent=True)
    explorer = irfail.explore(tmp_path)
    explorer.controls.label.value = "<i>"
    assert "is &lt;i&gt;" in explorer.status.value


def test_cohort_loaded_with_settings_can_be_explored(npz_path, tmp_path):
    irfail.diagnose(irfail.load(npz_path, bands=[1, 2]), out=tmp_path, steps=5, repeats=2)
    assert irfail.explore(tmp_path).cohort.bands == ("1", "2")
