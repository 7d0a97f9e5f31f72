"""Ingestion of sheets and directories of slides into a cohort."""

import json
import os
import shutil

import grimp
import numpy as np
import pandas as pd
import pytest
import tifffile
from conftest import read_run_summary, run_cli
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from spectral.io import envi

import irfail
from irfail.cli import main
from irfail.imaging.raster import Raster
from irfail.imaging.registration import measure_shift
from irfail.ingestion.fingerprint import FINGERPRINTED_CODE

TILE_COUNT = 360
CUBES = np.random.default_rng(0).uniform(1, 2, (2, 4, 32, 64)).astype(np.float32)
RIGHT_HALF_MASK = (np.indices((32, 64))[1] >= 32).astype(np.uint8)


@pytest.fixture(scope="session")
def phantom_sheet(tmp_path_factory):
    """The sheet of a phantom that was written as slides. Tests must not modify its files."""
    directory = tmp_path_factory.mktemp("phantom")
    assert (
        main(["phantom", "--out", str(directory), "--tiles", str(TILE_COUNT), "--patients", "6"])
        == 0
    )
    return directory / "cohort.csv"


@pytest.fixture(scope="session")
def phantom_cohort(phantom_sheet):
    return irfail.load(phantom_sheet)


@pytest.fixture
def data_directory(phantom_sheet, tmp_path):
    """A copy of the phantom's files that a test may modify."""
    return shutil.copytree(phantom_sheet.parent, tmp_path / "data")


@pytest.fixture
def sheet(data_directory):
    return data_directory / "cohort.csv"


def rewrite_envi(header_path, transform=lambda cube: cube, **metadata):
    """Apply `transform` to the `(H, W, C)` cube of an ENVI file, and update its header."""
    image = envi.open(header_path)
    cube = transform(np.array(image.open_memmap()))
    metadata = image.metadata | metadata
    del image  # releases the memory map before the file is overwritten
    envi.save_image(str(header_path), cube, ext=".dat", metadata=metadata, force=True)


def copy_envi(header_path, new_stem):
    for suffix in ".hdr", ".dat":
        path = header_path.with_suffix(suffix)
        shutil.copy(path, path.with_stem(new_stem))


def write_masked_sheet(directory, cubes, masks, labels=None):
    """Write one patient for each cube and label image, and return the path of the sheet."""
    lines = ["path,patient,mask,label"]
    for index, (cube, mask) in enumerate(zip(cubes, masks, strict=True)):
        np.save(directory / f"{index}.npy", cube)
        Image.fromarray(mask).save(directory / f"{index}.png")
        lines.append(f"{index}.npy,P{index},{index}.png,{labels[index] if labels else ''}")
    (directory / "sheet.csv").write_text("\n".join(lines))
    return directory / "sheet.csv"


def test_diagnose_reads_a_sheet_and_reuses_its_cached_store(
    phantom_sheet, phantom_cohort, tmp_path
):
    pixels_path = phantom_cohort.store / "primary.bin"
    modified_time = pixels_path.stat().st_mtime_ns
    options = [
        "--steps",
        "1",
        "--folds",
        "2",
        "--repeats",
        "1",
        "--config",
        str(tmp_path / "a.toml"),
    ]
    (tmp_path / "a.toml").write_text("cue_tiles = 4")
    assert main(["diagnose", str(phantom_sheet), "--out", str(tmp_path / "run"), *options]) == 0
    summary = read_run_summary(tmp_path / "run")
    assert summary["n_tiles"] == TILE_COUNT
    assert summary["n_patients"] == 6
    assert summary["classes"] == ["benign", "tumour"]
    assert pixels_path.stat().st_mtime_ns == modified_time
    assert np.array_equal(phantom_cohort.x, irfail.phantom(tiles=TILE_COUNT, patients=6).x)


def test_modified_file_is_ingested_again(data_directory, sheet):
    original_sum = irfail.load(sheet).x.sum(dtype=float)
    rewrite_envi(data_directory / "ir/P01-1.hdr", lambda cube: 1.1 * cube)
    assert irfail.load(sheet).x.sum(dtype=float) > 1.01 * original_sum


def test_store_fingerprint_covers_every_package_that_ingestion_imports():
    graph = grimp.build_graph("irfail", cache_dir=None)
    imported_packages = {
        imported.split(".")[1]
        for module in graph.find_children("irfail.ingestion")
        for imported in graph.find_modules_directly_imported_by(module)
    }
    # The phantom is generated in memory, and never passes through the pipeline.
    assert imported_packages - {"synthetic"} == set(FINGERPRINTED_CODE)


@pytest.mark.parametrize(
    ("file_name", "csv_options"),
    [
        ("semicolons.csv", {"sep": ";", "encoding": "utf-8-sig"}),
        ("utf-16.csv", {"sep": "\t", "encoding": "utf-16"}),
        ("workbook.xlsx", None),
    ],
)
def test_sheet_dialects_give_the_same_cohort(sheet, phantom_cohort, file_name, csv_options):
    table = pd.read_csv(sheet).replace("/", r"\\", regex=True)
    table.columns = ["Path", " PATIENT", "Mask", "reference "]
    table["Remarque"] = "épais; à revoir"
    records = table.to_numpy().tolist()
    title_row = ["Prostate cohort", "", "", "", ""]
    blank_row = [""] * 5
    cells = pd.DataFrame([title_row, blank_row, list(table), *records[:3], blank_row, *records[3:]])
    path = sheet.with_name(file_name)
    if csv_options is None:
        cells.to_excel(path, header=False, index=False)
    else:
        cells.to_csv(path, header=False, index=False, lineterminator="\r\n", **csv_options)

    cohort = irfail.load(path)
    assert set(cohort.tiles.pop("remarque")) == {"épais; à revoir"}
    assert cohort.digest == phantom_cohort.digest


def test_reversed_bands_and_a_shifted_upsampled_reference_give_the_same_cohort(
    data_directory, sheet, phantom_cohort
):
    rewrite_envi(
        data_directory / "ir/P02-1.hdr",
        lambda cube: cube[..., ::-1],
        wavelength=list(phantom_cohort.bands[::-1]),
    )
    reference_path = data_directory / "he/P03-1.png"
    shifted = np.roll(np.asarray(Image.open(reference_path)), (7, -11), (0, 1))
    Image.fromarray(shifted.repeat(2, 0).repeat(2, 1)).save(reference_path)

    assert irfail.ingest(sheet, out=data_directory / "store").digest == phantom_cohort.digest
    check_page = (data_directory / "store/check.html").read_text(encoding="utf-8")
    assert "offset by -11 px in x and 7 px in y" in check_page


def test_bands_are_selected_by_wavenumber_and_pixels_are_binned(phantom_sheet, phantom_cohort):
    binned = irfail.load(phantom_sheet, bands=[1651, 1081], pixel_size=8, tile=32)
    binned_tiles = binned.tiles.assign(x=2 * binned.tiles.x, y=2 * binned.tiles.y)
    matched = phantom_cohort.tiles.reset_index().merge(
        binned_tiles.reset_index(names="binned_index"), on=["slide", "x", "y"]
    )
    original_pixels = phantom_cohort.x[matched["index"]][:, [8, 0]]
    expected_pixels = original_pixels.reshape(-1, 2, 32, 2, 32, 2).mean((3, 5))
    # Binning can move a tile at the tissue edge across the threshold of half tissue.
    assert 0.97 * TILE_COUNT <= len(matched) <= len(binned) <= 1.02 * TILE_COUNT
    assert np.allclose(binned.x[matched["binned_index"]], expected_pixels, atol=1e-6)
    assert (matched.label_x == matched.label_y).all()
    assert binned.bands == ("1651", "1081")
    assert binned.pixel_size == 8


def test_file_without_wavenumbers_takes_those_of_the_other_files(
    data_directory, sheet, phantom_cohort
):
    header_path = data_directory / "ir/P01-1.hdr"
    lines = header_path.read_text().splitlines()
    header_path.write_text("\n".join(line for line in lines if not line.startswith("wavelength")))
    assert np.array_equal(irfail.load(sheet, bands=[1650]).x, phantom_cohort.x[:, 8:9])


def test_all_errors_are_reported_in_one_line(data_directory, sheet, capsys):
    image_directory = data_directory / "ir"
    (image_directory / "P01-1.dat").unlink()
    os.truncate(image_directory / "P02-1.dat", 1000)
    rewrite_envi(image_directory / "P03-1.hdr", wavelength=list(range(2000, 2010)))
    table = pd.read_csv(sheet)
    for name, transform, metadata in [
        ("nine", lambda cube: cube[..., :9], {"wavelength": list(range(9))}),
        ("coarse", lambda cube: cube, {"pixel size": [9, 9, "units=Micrometers"]}),
        ("masked", lambda cube: cube, {}),
    ]:
        copy_envi(image_directory / "P04-1.hdr", name)
        rewrite_envi(image_directory / f"{name}.hdr", transform, **metadata)
        table.loc[len(table)] = table.loc[3].replace("ir/P04-1.hdr", f"ir/{name}.hdr")
    Image.new("L", (100, 100)).save(data_directory / "small.png")
    table.loc[8, "mask"] = "small.png"
    table.loc[9] = table.loc[4].replace({"P05": "P01", "ir/P05-1.hdr": "ir/P05-1.dat"})
    table.replace("P06", "p01 ").to_csv(sheet, index=False)

    assert main(["diagnose", str(sheet), "--out", str(data_directory / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    for expected_text in [
        "8 problems",
        "too few patients (5)",
        "no data file",
        "truncated",
        "no band 1081",
        "has 9 bands",
        "pixels of 9 µm",
        "mask is 100 x 100",
        "under another patient",
    ]:
        assert expected_text in line
    assert not (data_directory / "run").exists()


def test_reference_of_another_slide_is_rejected(data_directory, sheet):
    reference_path = data_directory / "he/P01-1.png"
    size = Image.open(reference_path).size
    Image.open(data_directory / "he/P02-1.png").resize(size).save(reference_path)
    with pytest.raises(irfail.InputError, match="row 2: the reference does not match"):
        irfail.load(sheet)


def test_copied_slide_under_another_patient_is_rejected(data_directory, sheet):
    copy_envi(data_directory / "ir/P04-1.hdr", "copy")
    table = pd.read_csv(sheet)
    table.loc[0] = table.loc[3].replace({"ir/P04-1.hdr": "ir/copy.hdr", "P04": "P01"})
    table.to_csv(sheet, index=False)
    with pytest.raises(
        irfail.InputError, match="patient P01 and .* patient P04 are the same image"
    ):
        irfail.load(sheet)


def test_copied_slide_is_rejected_even_if_other_tiles_are_annotated(tmp_path):
    masks = np.uint8([np.where(RIGHT_HALF_MASK, 9, 0), np.where(RIGHT_HALF_MASK, 1, 9)])
    with pytest.raises(irfail.InputError, match="are the same image"):
        irfail.load(write_masked_sheet(tmp_path, CUBES[[0, 0]], masks), tile=32, ignore=9)


def test_invalid_pixels_are_counted_and_excluded_from_statistics(
    data_directory, sheet, phantom_cohort
):
    left, top = phantom_cohort.tiles.loc[0, ["x", "y"]]

    def insert_invalid_values(cube):
        cube[top : top + 5, left : left + 4] = -9999
        cube[top + 9, left, 3] = np.inf
        return cube

    metadata = {"data ignore value": -9999}
    rewrite_envi(data_directory / "ir/P01-1.hdr", insert_invalid_values, **metadata)
    result = irfail.diagnose(
        sheet, out=data_directory / "run", steps=1, folds=2, cue_tiles=0, repeats=1
    )
    assert result.summary["notes"][0].startswith("201 values in 1 primary tiles")
    assert "null" not in json.dumps([result.summary["models"], result.summary["cues"]])

    first_tile = phantom_cohort.x[0].astype(float)
    first_tile[:, :5, :4] = np.nan
    first_tile[3, 9, 0] = np.nan
    expected_means = phantom_cohort.images["primary"].means.copy()
    expected_means[0] = np.nanmean(first_tile, (1, 2))
    assert np.allclose(result.cross_validation.cohort.images["primary"].means, expected_means)


def test_band_normalized_to_one_is_not_treated_as_saturated(tmp_path):
    cubes = np.pad(CUBES / CUBES[:, :1], [(0, 0), (0, 0), (0, 32), (0, 0)])
    masks = [np.tile(RIGHT_HALF_MASK, (2, 1))] * 2
    cohort = irfail.load(write_masked_sheet(tmp_path, cubes, masks), tile=32)
    assert cohort.y.tolist() == [0, 1, 0, 1]


def test_255_is_a_class_in_a_black_and_white_mask(tmp_path):
    sheet = write_masked_sheet(tmp_path, CUBES[:1], [255 * RIGHT_HALF_MASK])
    assert irfail.load(sheet, tile=32).tiles.label.tolist() == ["0", "255"]


def test_masks_that_disagree_about_255_are_rejected(tmp_path):
    sheet = write_masked_sheet(tmp_path, CUBES, [RIGHT_HALF_MASK, 255 * RIGHT_HALF_MASK])
    with pytest.raises(irfail.InputError, match="255 may be a class"):
        irfail.load(sheet, tile=32)


def test_label_images_need_mask_classes_to_be_mixed_with_plain_labels(tmp_path):
    Image.fromarray(255 * RIGHT_HALF_MASK).save(tmp_path / "mask.png")
    np.save(tmp_path / "a.npy", CUBES[0])
    np.save(tmp_path / "b.npy", CUBES[1])
    sheet = tmp_path / "sheet.csv"
    sheet.write_text("path,mask,label\na.npy,mask.png,\nb.npy,,Normal ")
    with pytest.raises(irfail.InputError, match="name the values with mask_classes"):
        irfail.load(sheet, tile=32)
    cohort = irfail.load(sheet, tile=32, mask_classes=["normal", "lesion"], positive="Lesion")
    assert cohort.classes == ("normal", "lesion")
    assert cohort.y.tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize("labels", [["0", "1"], ["1", "2"], ["normal", "tumor"]])
@pytest.mark.parametrize("foreground_value", [1, 255])
def test_labeled_tiles_keep_their_masks(tmp_path, labels, foreground_value):
    masks = [np.zeros_like(RIGHT_HALF_MASK), foreground_value * RIGHT_HALF_MASK]
    cohort = irfail.load(write_masked_sheet(tmp_path, CUBES, masks, labels))
    assert cohort.tiles.fraction.tolist() == [0, 0.5]
    assert cohort.tiles.label.tolist() == labels


@given(
    height=st.integers(24, 64),
    width=st.integers(24, 64),
    tile_size=st.integers(8, 20),
    block_size=st.integers(1, 10_000),
)
def test_tiles_equal_the_slide_pixels_for_any_block_size(
    tmp_path_factory, height, width, tile_size, block_size
):
    directory = tmp_path_factory.mktemp("tiling")
    rng = np.random.default_rng(0)
    cubes = {}
    for name in "a.tif", "b.tif":
        cubes[name] = rng.uniform(1, 2, (2, height, width)).astype(np.float32)
        tifffile.imwrite(directory / name, cubes[name])
    (directory / "sheet.csv").write_text("path,label\na.tif,0\nb.tif,1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("irfail.imaging.raster.BLOCK_SIZE", block_size)
        cohort = irfail.load(directory / "sheet.csv", tile=tile_size, tissue="all")

    expected_count = 2 * (height // tile_size) * (width // tile_size)
    assert len(cohort) == cohort.tiles.tile.nunique() == expected_count
    for pixels, row in zip(cohort.x, cohort.tiles.itertuples(), strict=True):
        expected = cubes[row.slide][:, row.y : row.y + tile_size, row.x : row.x + tile_size]
        assert np.array_equal(pixels, expected)


def test_ingest_does_not_write_into_a_directory_of_other_files(data_directory, sheet):
    assert main(["ingest", str(sheet), "--out", str(data_directory / "ir")]) == 2
    assert len(list((data_directory / "ir").iterdir())) == 12


def test_check_page_escapes_patient_and_class_names(data_directory, sheet, page):
    markup = "<img src=x onerror=window.hit=1>"
    pd.read_csv(sheet).replace("P01", markup).to_csv(sheet, index=False)
    for path in data_directory.glob("annotations/*"):
        path.write_text(path.read_text().replace("benign", markup))
    assert main(["ingest", str(sheet), "--out", str(data_directory / "store")]) == 0
    page.goto((data_directory / "store/check.html").as_uri())
    assert page.locator("svg[role=img]").count() == 6
    assert markup in page.locator("table").inner_text()
    assert not page.evaluate("window.hit")


def test_labels_of_a_real_slide_match_its_pathologist_mask(shared_data_directory, tmp_path):
    image_path = shared_data_directory / "idc_breast_he/slide_14306.png"
    mask_path = image_path.with_stem("slide_14306_mask")
    (tmp_path / "sheet.csv").write_text(f"path,mask\n{image_path},{mask_path}")
    cohort = irfail.load(tmp_path / "sheet.csv", tile=50)
    mask = np.asarray(Image.open(mask_path))
    assert len(cohort) > 0.9 * 431
    assert np.array_equal(cohort.y, mask[cohort.tiles.y, cohort.tiles.x])


def test_real_class_directories_are_loaded_as_tiles(shared_data_directory):
    cohort = irfail.load(shared_data_directory / "kather2016_sample")
    assert cohort.x.shape == (8, 3, 150, 150)
    assert len(cohort.classes) == 8
    assert irfail.load(shared_data_directory / "eurosat_ms/original").x.shape == (2, 13, 64, 64)


def test_real_reference_is_registered_and_a_flipped_one_is_rejected(shared_data_directory):
    pair = np.load(shared_data_directory / "fda_bladder_hsi/pair.npz")
    image = Raster(pair["x"], "CYX")
    rgb = pair["rgb"]
    tissue_fraction = np.ones((8, 8))
    shifted = Raster(np.roll(rgb, (5, -9), (1, 2)), "CYX")
    assert measure_shift(image, shifted, tissue_fraction, 64) == (5, -9)
    for flipped in rgb[:, ::-1], rgb[:, ::-1, ::-1]:
        with pytest.raises(irfail.InputError, match="does not match"):
            measure_shift(image, Raster(flipped, "CYX"), tissue_fraction, 64)


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
def test_full_disk_is_reported_as_a_write_error_and_ingest_resumes(
    phantom_sheet, phantom_cohort, tmp_path
):
    def limit_file_size():
        import resource

        max_bytes = phantom_cohort.x.nbytes // 2
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))

    arguments = ["ingest", phantom_sheet, "--out", tmp_path]
    process = run_cli(*arguments, preexec_fn=limit_file_size)
    assert process.returncode == 1
    assert "File too large" in process.stderr
    assert "be read" not in process.stderr
    assert main(list(map(str, arguments))) == 0
    assert irfail.load(tmp_path).digest == phantom_cohort.digest


def test_tiles_are_written_again_after_fsync_fails(
    phantom_sheet, phantom_cohort, tmp_path, monkeypatch, capsys
):
    def corrupt_and_fail(file_descriptor):
        if os.fstat(file_descriptor).st_size > phantom_cohort.x.nbytes // 2:
            with (tmp_path / "primary.bin").open("r+b") as file:
                file.write(bytes(10_000))
            raise OSError("Input/output error")

    arguments = ["ingest", str(phantom_sheet), "--out", str(tmp_path)]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", corrupt_and_fail)
        assert main(arguments) == 1
        assert "cannot be written" in capsys.readouterr().err
    assert main(arguments) == 0
    assert np.array_equal(irfail.load(tmp_path).x, phantom_cohort.x)
