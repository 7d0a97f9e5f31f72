"""Predictions and maps of new slides with a saved model."""

import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from PIL import Image
from shapely.geometry import shape

import irfail
from irfail.cli import main
from irfail.commands import train as train_command
from irfail.measures.artifacts import UNFAMILIAR_INPUTS, simulate_artifact
from irfail.methods.registry import METHODS, resolve_method_class
from irfail.synthetic.cohort import PhantomParameters, draw_slides
from irfail.synthetic.files import write_slides

NEW_COHORT_PARAMETERS = {"tiles": 120, "patients": 2, "tile": 32, "seed": 1}
ARRAY_OPTIONS = {"tissue": "all", "axes": "bands_first"}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    irfail.train("phantom:tiles=560,tile=32", out=output_directory, evaluate=False)
    return output_directory / "model"


@pytest.fixture(scope="module")
def new_cohort():
    return irfail.phantom(**NEW_COHORT_PARAMETERS)


@pytest.fixture(scope="module")
def unlabeled_sheet_path(tmp_path_factory):
    """A sheet of the slides of `new_cohort`, with no column but `path`."""
    slides = draw_slides(PhantomParameters(**NEW_COHORT_PARAMETERS))
    path = write_slides(slides, tmp_path_factory.mktemp("slides"))
    pd.read_csv(path)[["path"]].to_csv(path, index=False)
    return path


@pytest.fixture
def mosaic(new_cohort):
    """The first six tiles of `new_cohort` as one image of two rows."""
    return np.block([list(new_cohort.x[:3]), list(new_cohort.x[3:6])])


def test_cli_predicts_and_maps_unlabeled_slides(
    model_directory, new_cohort, unlabeled_sheet_path, tmp_path, capsys
):
    assert (
        main(["predict", str(model_directory), str(unlabeled_sheet_path), "--out", str(tmp_path)])
        == 0
    )
    table = pd.read_csv(tmp_path / "predictions.csv")
    is_ok = table.status == "ok"
    assert f"{is_ok.sum()} ok" in capsys.readouterr().out
    assert is_ok.mean() >= 0.95
    assert table.uncertainty[is_ok].between(0, 1).all()

    # Without annotations, tiles with under 5% tumor are kept too, whereas the phantom drops them.
    positions = new_cohort.tiles[["x", "y"]].assign(slide="ir/" + new_cohort.tiles.slide + ".hdr")
    matched = positions.merge(table, on=["slide", "x", "y"], validate="one_to_one")
    assert len(matched) == len(new_cohort) <= len(table) < 1.15 * len(new_cohort)
    logits = irfail.load_model(model_directory)(torch.from_numpy(new_cohort.x)).detach()
    assert (matched.p_tumour - logits.softmax(1)[:, 1].numpy()).abs().max() < 0.03
    assert (matched.predicted == new_cohort.tiles.label).mean() > 0.85

    maps = json.loads((tmp_path / "prediction.json").read_text())["maps"]
    assert len(maps) == 2
    for stem, slide_name in maps.items():
        rows = table[table.slide == slide_name]
        features = json.loads((tmp_path / "maps" / f"{stem}.geojson").read_text())["features"]
        for feature, row in zip(features, rows.itertuples(), strict=True):
            assert shape(feature["geometry"]).bounds == (row.x, row.y, row.x + 32, row.y + 32)
            if row.status == "ok":
                assert feature["properties"]["classification"]["name"] == row.predicted
        assert Image.open(tmp_path / "maps" / f"{stem}.png").width > 700
        raster = tifffile.imread(tmp_path / "maps" / f"{stem}.tif")
        assert np.allclose(
            raster[1, rows.y // 32, rows.x // 32], rows.p_tumour, atol=1e-5, equal_nan=True
        )
        assert np.isfinite(raster[1]).sum() == (rows.status == "ok").sum()

    slides = pd.read_csv(tmp_path / "slides.csv").set_index("slide")
    tumor_counts = (table.predicted == "tumour").groupby(table.slide).sum()
    assert np.allclose(slides.area_tumour, tumor_counts[slides.index] * 0.128**2)
    assert slides.call.notna().all()


def test_stride_adds_shifted_tiles_and_keeps_areas(model_directory, mosaic, tmp_path):
    np.save(tmp_path / "image.npy", mosaic)
    table = irfail.predict(
        model_directory, tmp_path / "image.npy", out=tmp_path / "out", stride=16, **ARRAY_OPTIONS
    )
    assert sorted(zip(table.x, table.y, strict=True)) == list(
        product(range(0, 65, 16), (0, 16, 32))
    )
    rows = table[table.status == "ok"]
    windows = np.stack([mosaic[:, row.y :, row.x :][:, :32, :32] for row in rows.itertuples()])
    logits = irfail.load_model(model_directory)(torch.from_numpy(windows))
    assert np.allclose(rows.p_tumour, logits.softmax(1)[:, 1], atol=1e-3)
    assert tifffile.imread(tmp_path / "out/maps/image_npy.tif").shape == (2, 4, 6)
    (slide,) = table.attrs["slides"]
    assert slide["area_benign"] + slide["area_tumour"] == pytest.approx(len(rows) * 0.064**2)
    with pytest.raises(irfail.InputError, match="choose from 1, 2, 4, 8, 16, 32"):
        irfail.predict(model_directory, tmp_path / "image.npy", stride=10, **ARRAY_OPTIONS)
    with pytest.raises(irfail.InputError, match="already cut into tiles"):
        irfail.predict(model_directory, "phantom:tiles=28,tile=32", stride=16)


def test_own_maps_are_not_read_as_slides(model_directory, mosaic, tmp_path):
    np.save(tmp_path / "image.npy", mosaic)
    first, second = (
        irfail.predict(model_directory, tmp_path, out=tmp_path / "out", **ARRAY_OPTIONS)
        for _ in range(2)
    )
    assert first.equals(second)


@pytest.mark.parametrize("name", UNFAMILIAR_INPUTS)
def test_unfamiliar_tiles_get_no_class_and_no_call(name, model_directory, new_cohort):
    x = simulate_artifact(new_cohort.x[:20], name)
    table = irfail.predict(model_directory, irfail.Cohort.from_arrays(x, None))
    assert table.predicted.isna().mean() >= 0.95
    assert table.attrs["slides"][0]["call"] is None
    assert list(irfail.load_model(model_directory).get_statuses(x)) == list(table.status)


def test_results_of_another_source_are_not_replaced(
    model_directory, mosaic, unlabeled_sheet_path, tmp_path
):
    np.save(tmp_path / "image.npy", mosaic)
    irfail.predict(model_directory, unlabeled_sheet_path, out=tmp_path / "out")
    with pytest.raises(irfail.InputError, match="holds the results of"):
        irfail.predict(
            model_directory, tmp_path / "image.npy", out=tmp_path / "out", **ARRAY_OPTIONS
        )


def test_missing_tile_of_an_image_is_marked_invalid(model_directory, mosaic, tmp_path):
    mosaic[:, :32, 32:64] = np.nan
    np.save(tmp_path / "image.npy", mosaic)
    for _ in range(2):  # The same source may replace its results.
        table = irfail.predict(
            model_directory, tmp_path / "image.npy", out=tmp_path / "out", **ARRAY_OPTIONS
        )
    unusable = table[table.status != "ok"]
    assert len(table) == 6
    assert unusable[["x", "y", "status"]].values.tolist() == [[32, 0, "invalid"]]
    assert unusable.predicted.isna().all()
    assert {path.stem for path in (tmp_path / "out" / "maps").iterdir()} == {"image_npy"}


def test_image_without_usable_tiles_gives_rows_without_predictions(
    model_directory, mosaic, tmp_path
):
    np.save(tmp_path / "flat.npy", np.ones_like(mosaic))
    table = irfail.predict(
        model_directory, tmp_path / "flat.npy", out=tmp_path / "out", **ARRAY_OPTIONS
    )
    assert len(table) == 6
    assert not (table.status == "ok").any()
    assert table[["predicted", "uncertainty", "p_tumour"]].isna().all(axis=None)


def test_finer_pixels_are_binned_and_positions_stay_in_file_pixels(
    model_directory, new_cohort, mosaic, tmp_path
):
    np.save(tmp_path / "fine.npy", mosaic.repeat(2, 1).repeat(2, 2))
    (tmp_path / "fine.csv").write_text("path,pixel_size\nfine.npy,2\n")
    table = irfail.predict(model_directory, tmp_path / "fine.csv", **ARRAY_OPTIONS)
    expected = irfail.predict(model_directory, new_cohort)[:6]
    assert sorted(set(table.x)) == [0, 64, 128]
    assert np.allclose(table.p_tumour, expected.p_tumour, atol=0.03)


def test_bands_are_matched_by_wavenumber_and_mismatches_are_rejected(
    model_directory, new_cohort, mosaic, tmp_path
):
    def predict_arrays(**arrays):
        np.savez(tmp_path / "tiles.npz", **arrays)
        return irfail.predict(model_directory, tmp_path / "tiles.npz", out=tmp_path / "out")

    x = new_cohort.x
    wavenumbers = np.array(new_cohort.bands, int)
    np.save(tmp_path / "nine_bands.npy", mosaic[:9])
    with pytest.raises(irfail.InputError, match="no band 1081"):
        predict_arrays(x=x, bands=wavenumbers + 40)
    with pytest.raises(irfail.InputError, match="has 9 bands"):
        predict_arrays(x=x[:, :9])
    with pytest.raises(irfail.InputError, match="16 x 16 px"):
        predict_arrays(x=x[..., :16, :16])
    with pytest.raises(irfail.InputError, match="nine_bands.npy"):
        irfail.predict(model_directory, tmp_path / "nine_bands.npy", axes="bands_first")
    assert not (tmp_path / "out").exists()
    assert predict_arrays(x=x[:, ::-1], bands=wavenumbers[::-1]).equals(predict_arrays(x=x))


def test_binned_store_and_its_sheet_give_the_same_positions(tmp_path):
    slides = draw_slides(PhantomParameters(tiles=120, patients=6, tile=32))
    sheet_path = write_slides(slides, tmp_path / "slides")
    irfail.ingest(sheet_path, out=tmp_path / "store", pixel_size=8, tile=16, align=False)
    model = irfail.train(tmp_path / "store", out=tmp_path, method="spectrum_only", evaluate=False)
    from_store = irfail.predict(model, tmp_path / "store").set_index("tile")
    from_sheet = irfail.predict(model, sheet_path).set_index("tile")
    assert from_store[["x", "y"]].equals(from_sheet.loc[from_store.index, ["x", "y"]])
    assert from_store.x.max() > 64


def test_constant_tile_with_a_missing_pixel_is_marked_flat(model_directory, new_cohort):
    x = new_cohort.x[:2].copy()
    x[0] = x[0].mean((1, 2), keepdims=True)
    x[0, :, 0, 0] = np.nan
    table = irfail.predict(model_directory, irfail.Cohort.from_arrays(x, None))
    assert list(table.status) == ["flat", "ok"]


@pytest.mark.parametrize("method_name", METHODS)
def test_loaded_model_matches_the_fitted_model_of_every_method(
    method_name, tiny_cohort, tmp_path, monkeypatch
):
    # The instance is captured in `fit`, since even the training cache restores it from its state.
    method_class = resolve_method_class(method_name)
    original_fit = method_class.fit
    original_save_model = train_command.save_model
    captured = {}

    def fit_and_capture(method, context):
        original_fit(method, context)
        captured["method"] = method  # Any submodels finish earlier.

    def save_and_capture(model, *arguments):
        captured["standardizer"] = model.standardise
        if method_name == "stacked":  # Its parts are trained again after `fit`.
            captured["method"] = model.method
        original_save_model(model, *arguments)

    monkeypatch.setattr(method_class, "fit", fit_and_capture)
    monkeypatch.setattr(train_command, "save_model", save_and_capture)
    irfail.train(
        tiny_cohort, out=tmp_path, method=method_name, steps=3, device="cpu", evaluate=False
    )

    x = torch.from_numpy(tiny_cohort.x[:24])
    cohort = irfail.Cohort.from_arrays(x, None)
    with torch.no_grad():
        expected_logits = captured["method"].eval()(captured["standardizer"](x))
        loaded_logits = irfail.load_model(tmp_path / "model")(x)
    assert torch.allclose(loaded_logits, expected_logits, atol=1e-5)
    expected = expected_logits.softmax(1)[:, 1]
    for precision, tolerance in ("auto", 0.03), ("fp32", 1e-4):
        table = irfail.predict(tmp_path / "model", cohort, precision=precision)
        assert (table.status == "ok").all()
        assert np.allclose(table.p_tumour, expected, atol=tolerance)
    assert table.equals(irfail.predict(tmp_path / "model", cohort, precision="fp32"))
