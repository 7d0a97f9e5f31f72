"""Preprocessing of full spectra from the files to a prediction, and its disk and memory use."""

import json
import shutil
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from spectral.io import envi

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.ingestion.external_test import append_external_test_set
from irfail.reporting.run_directory import reopen_cross_validation
from irfail.utils.files import read_manifest

WAVENUMBERS = np.arange(1900.0, 899, -10)
STEPS = "absorbance 100, exclude 1400-1500, baseline rubberband, normalise amide, bin 2"
TRAIN_OPTIONS = {"steps": 5, "method": "baseline", "device": "cpu", "evaluate": False}
TILE_SIZE = 8


def make_peak(center, wavenumbers):
    """Return a peak of height 1 that is exactly 0 at 40 wavenumbers or more from `center`."""
    return np.clip(1 - ((wavenumbers - center) / 40) ** 2, 0, None)


# The mean height of the DNA peak over the two bands that `bin 2` merges into band 1085.
BINNED_DNA_HEIGHT = make_peak(1080, np.array([1080, 1090])).mean()


def simulate_transmittance(dna_ratio, rng, wavenumbers):
    """Return percent transmittance `(H, W, bands)`, with DNA at `dna_ratio` times amide I.

    Each pixel has a random thickness, linear baseline and paraffin peak.
    """
    thickness, offset, slope, paraffin = rng.uniform(0.3, 0.6, (4, *dna_ratio.shape, 1))
    tissue = make_peak(1650, wavenumbers) + dna_ratio[..., None] * make_peak(1080, wavenumbers)
    baseline = offset + slope * wavenumbers / 1e4
    return 100 * 10 ** -(thickness * tissue + baseline + paraffin * make_peak(1450, wavenumbers))


def write_envi(path, cube, wavenumbers):
    header = {"wavelength": list(wavenumbers), "pixel size": [5, 5, "units=Micrometers"]}
    envi.save_image(str(path), cube.astype(np.float32), ext=".dat", metadata=header)


def write_cohort(directory, tissue_sizes, wavenumbers=WAVENUMBERS, seed=0):
    """Write one slide with a square of tissue per patient. Return the sheet and the DNA ratios."""
    rng = np.random.default_rng(seed)
    rows = []
    dna_ratios = []
    for index, size in enumerate(tissue_sizes):
        class_index = index % 2
        dna_ratio = rng.uniform(0.2, 0.4, (size, size)) + 0.3 * class_index
        cube = rng.normal(99, 0.1, (48, 48, len(wavenumbers)))
        cube[16 : 16 + size, 16 : 16 + size] = simulate_transmittance(dna_ratio, rng, wavenumbers)
        write_envi(directory / f"{index}.hdr", cube, wavenumbers)
        rows.append(
            {"path": f"{index}.hdr", "patient": f"P{seed}{index}", "label": "ab"[class_index]}
        )
        dna_ratios.append(dna_ratio)
    sheet = directory / "cohort.csv"
    pd.DataFrame(rows).to_csv(sheet, index=False)
    return sheet, dna_ratios


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Six raw slides, their preprocessed store, and a model trained on it."""
    directory = tmp_path_factory.mktemp("spectra")
    sheet, dna_ratios = write_cohort(directory, [16] * 6)
    store = irfail.ingest(sheet, out=directory / "store", tile=TILE_SIZE, preprocess=STEPS)
    model = irfail.train(directory / "store", out=directory, **TRAIN_OPTIONS)
    return SimpleNamespace(
        directory=directory, sheet=sheet, dna_ratios=dna_ratios, store=store, model=model
    )


def test_preprocessing_recovers_the_true_ratio_before_bands_are_selected(dataset):
    cohort = irfail.load(dataset.sheet, tile=TILE_SIZE, preprocess=STEPS, bands=["1085"])
    ratio_grid = np.reshape(dataset.dna_ratios, (6, 2, TILE_SIZE, 2, TILE_SIZE))
    ratio_tiles = ratio_grid.swapaxes(2, 3).reshape(-1, TILE_SIZE, TILE_SIZE)
    assert np.allclose(cohort.x[:, 0], ratio_tiles * BINNED_DNA_HEIGHT, atol=1e-5)
    assert not any(1400 <= float(band) <= 1500 for band in dataset.store.bands)
    report = (dataset.directory / "store/check.html").read_text(encoding="utf-8")
    assert "8 x 8 px (40 x 40 µm)" in report


def test_prediction_applies_the_steps_exactly_once_for_every_source(dataset):
    raw_cohort = irfail.load(dataset.sheet, tile=TILE_SIZE)
    logits = dataset.model.without_preprocessing()(torch.tensor(dataset.store.x))
    expected = logits.softmax(1)[:, 1].detach()
    assert expected.std() > 1e-3
    probabilities = dataset.model(torch.tensor(raw_cohort.x)).softmax(1)[:, 1]
    assert torch.allclose(probabilities, expected, atol=1e-5)
    for source in dataset.sheet, raw_cohort, dataset.directory / "store":
        table = irfail.predict(dataset.directory / "model", source, device="cpu", precision="fp32")
        assert np.allclose(table["p_b"], expected, atol=1e-4)
    with pytest.raises(irfail.InputError, match="give the raw images"):
        irfail.predict(dataset.model, irfail.load(raw_cohort, preprocess="normalise vector"))


def test_prediction_reads_exactly_the_training_bands(dataset, tmp_path):
    """An extra band would change the rubber-band baseline, and so the prediction."""
    original_path = dataset.directory / "1.hdr"
    cube = np.array(envi.open(original_path).open_memmap())[..., ::-1]
    ascending = WAVENUMBERS[::-1]
    wide_cube = np.dstack([cube, np.full((48, 48, 1), 99)])
    write_envi(tmp_path / "wide.hdr", wide_cube, [*ascending, 1910])
    write_envi(tmp_path / "narrow.hdr", cube[..., 5:], ascending[5:])

    expected = irfail.predict(dataset.model, original_path)
    actual = irfail.predict(dataset.model, tmp_path / "wide.hdr")
    assert len(expected) == 4
    assert np.array_equal(actual["p_b"], expected["p_b"])
    with pytest.raises(irfail.InputError, match="no band 900, 910.*the same raw bands"):
        irfail.predict(dataset.model, tmp_path / "narrow.hdr")


def test_external_test_set_and_inspection_use_the_training_recipe(dataset, tmp_path):
    sheet, dna_ratios = write_cohort(tmp_path, [16] * 2, np.arange(700.0, 2101, 10), seed=1)
    combined = append_external_test_set(dataset.store, sheet, Config())
    external_tiles = combined.x[len(dataset.store) :]
    expected = dna_ratios[0][:TILE_SIZE, :TILE_SIZE] * BINNED_DNA_HEIGHT
    assert np.allclose(external_tiles[0, combined.bands.index("1085")], expected, atol=1e-5)
    result = irfail.inspect(dataset.directory / "model", sheet, device="cpu", folds=2)
    assert np.array_equal(result.cross_validation.cohort.x, external_tiles)


@pytest.mark.parametrize("kind", ["store", "model"])
def test_version_1_reader_rejects_a_directory_with_a_recipe(dataset, kind):
    with pytest.raises(irfail.InputError, match="newer irfail"):
        read_manifest(dataset.directory / kind / f"{kind}.json", f"irfail {kind}", max_version=1)


def test_user_step_is_hashed_and_imported_only_when_requested(
    dataset, tmp_path, monkeypatch, capsys
):
    def write_step(expression):
        sys.modules.pop("my_steps", None)
        source = f"def step(spectra, wavenumbers):\n    return {expression}\n"
        (tmp_path / "my_steps.py").write_text(source)

    monkeypatch.syspath_prepend(tmp_path)
    raw_cohort = irfail.load(dataset.sheet, tile=TILE_SIZE)
    factors = {"2 * spectra": 2, "wavenumbers * spectra": WAVENUMBERS[::-1, None, None]}
    for expression, factor in factors.items():
        write_step(expression)
        cohort = irfail.load(dataset.sheet, tile=TILE_SIZE, preprocess="my_steps:step")
        assert np.allclose(cohort.x, factor * raw_cohort.x[:, ::-1])
    del sys.modules["my_steps"]

    model = irfail.train(cohort.store, out=tmp_path, **TRAIN_OPTIONS)
    assert len(irfail.predict(model, cohort)) == len(cohort)
    with pytest.raises(irfail.InputError, match="if you trust that"):
        model(torch.tensor(raw_cohort.x))
    command = ["predict", str(tmp_path / "model"), str(dataset.sheet)]
    command += ["--out", str(tmp_path / "predictions")]
    assert main(command) == 2
    assert "my_steps" not in sys.modules

    command += ["--preprocess", "my_steps:step"]
    assert main(command) == 0
    assert "may have changed" not in capsys.readouterr().err

    write_step("spectra[:, 1:]")
    assert main(command) == 2
    stderr = capsys.readouterr().err
    assert "may have changed" in stderr
    assert "the same shape" in stderr


def test_reopening_a_run_does_not_import_a_user_step(tmp_path):
    run_directory = shutil.copytree(Path(__file__).parent / "stored/run-1", tmp_path / "run")
    manifest = json.loads((run_directory / "config.json").read_text())
    manifest["settings"]["preprocess"] = ["my_steps:step"]
    (run_directory / "config.json").write_text(json.dumps(manifest))
    with pytest.raises(irfail.InputError, match="would run the code of my_steps:step"):
        reopen_cross_validation(run_directory)


@pytest.mark.parametrize(
    ("steps", "expected_message"),
    [
        ("absorbance", "for percent, write 'absorbance 100'"),
        ("keep 2800-3000", "no band lies in 2800-3000, as they span 900-1900"),
        ("exclude 0-4000", "no band is left"),
        ("exclude 930-1000, derivative 2", "900-920 has 3 bands, fewer than window=9"),
        ("bin 200", "has only 101 bands"),
        ("snv", "no preprocessing step 'snv'"),
        ("no_such_module:step", "cannot import"),
    ],
)
def test_invalid_steps_are_rejected(dataset, steps, expected_message):
    with pytest.raises(irfail.InputError, match=expected_message):
        irfail.load(dataset.sheet, tile=TILE_SIZE, preprocess=steps)


def test_estimate_matches_the_ingested_store(dataset):
    estimate = irfail.estimate(dataset.sheet, tile=TILE_SIZE, preprocess=STEPS, batch_size=10)
    assert estimate.shape == dataset.store.x.shape
    assert estimate.batch_bytes == dataset.store.x[:10].nbytes
    assert estimate.counts.to_numpy().tolist() == [[4, 0], [0, 4]] * 3
    paths = [dataset.directory / "store" / name for name in ("primary.bin", "moments.npz")]
    store_bytes = sum(path.stat().st_size for path in paths)
    assert estimate.store_bytes == pytest.approx(store_bytes, rel=0.01)


def test_patient_without_tiles_is_reported_with_a_smaller_tile_size(tmp_path):
    sheet, _ = write_cohort(tmp_path, [16] * 5 + [8])
    suggestion = "no patient is lost with --tile 8"
    note = f"No tile of 16 x 16 px (80 x 80 µm) is kept for patient P05; {suggestion}"
    assert note in irfail.estimate(sheet, tile=16).notes
    cohort = irfail.load(sheet, tile=16)
    assert note in cohort.notes
    assert cohort.n_patients == 5
    assert irfail.load(sheet, tile=8).n_patients == 6
    with pytest.raises(irfail.InputError, match=suggestion):
        irfail.diagnose(sheet, tile=16)


def test_batch_larger_than_memory_is_rejected_before_writing_tiles(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("IRFAIL_CACHE", str(tmp_path))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    np.lib.format.open_memmap(tmp_path / "sparse.npy", "w+", np.uint8, (1700, 768, 768))
    filenames = [f"{index}.npy" for index in range(6)]
    for filename in filenames:
        (tmp_path / filename).hardlink_to(tmp_path / "sparse.npy")
    sheet = tmp_path / "cohort.csv"
    table = pd.DataFrame({"path": filenames, "patient": range(6), "label": [0, 1] * 3})
    table.to_csv(sheet, index=False)

    assert main(["diagnose", str(sheet), "--out", str(tmp_path / "run"), "--preset", "paper"]) == 2
    assert "54 tiles of 256 x 256 px and 1,700 bands is 24.1 GB" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.bin"))


def test_store_larger_than_disk_is_rejected_before_writing_tiles(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("IRFAIL_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000))
    with pytest.raises(irfail.InputError, match="the store needs 679 kB.*'bin 2'"):
        irfail.load(dataset.sheet, tile=TILE_SIZE)
    assert not list(tmp_path.rglob("*.bin"))
    assert len(irfail.load(dataset.sheet, tile=TILE_SIZE, preprocess="bin 2")) == 24


def test_peak_memory_is_below_half_of_a_raw_1700_band_tile(tmp_path):
    rng = np.random.default_rng(0)
    filenames = ["0.npy", "1.npy"]
    for filename in filenames:
        cube = np.lib.format.open_memmap(tmp_path / filename, "w+", np.float32, (1700, 160, 160))
        cube[:10] = rng.random((10, 160, 160))
    sheet = tmp_path / "cohort.csv"
    pd.DataFrame({"path": filenames, "label": [0, 1]}).to_csv(sheet, index=False)

    tracemalloc.start()
    cohort = irfail.load(sheet, preprocess="normalise vector, bin 100")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert cohort.x.shape == (2, 17, 160, 160)
    assert peak_bytes < cube.nbytes / 2
