"""Files of real instruments, each compared with an independent source.

The constants attributed to Orange are those that orange-spectroscopy's `test_readers.py` expects
from its own readers for the same files.
"""

import re
import shutil
import struct
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from spectral.io import envi
from wdf import Wdf

import irfail
from irfail.imaging.formats import find_image_paths, list_image_files, open_image
from irfail.ingestion.units import validate_intensity_scales

PTIR5_MAP = "sample_optir_hyperspectra_generated_spectrum_generated_image.ptir"
OMNIC_MAP = "GCB_1C_ol54_ultrafast map_75um aperture and step.map"
IMC_TIFF = "ome_tiff/20210305_NE_mockData1_s0_a1_ac.ome.tiff"


@pytest.fixture
def formats_directory(shared_data_directory):
    return shared_data_directory / "formats"


def read_image(path, axes="auto"):
    """Return the pixels and the raster of the image at `path`."""
    with open_image(path, axes) as raster:
        return np.array(raster.read()), raster


@pytest.mark.parametrize(
    ("relative_path", "shape", "first_band", "band_unit", "pixel_size"),
    [
        ("agilent/4_noimage_agg256.hdr", (9, 8, 8), "1990.178", "", None),
        ("agilent/4_noimage_agg256.bsp", (9, 8, 8), "1990.178", "cm-1", 88),
        ("agilent/5_Mosaic_agg1024.dat", (9, 8, 4), "1990.178", "", None),
        ("agilent/5_mosaic_agg1024.dmt", (9, 8, 4), "1990.178", "cm-1", 176),
        ("envi/example2.hdr", (1738, 30, 14), "649.9", "cm-1", None),
        ("envi/toy.hdr", (4, 167, 150), "422.16 (423.84)", "", 3e6),
        ("hdf5/20210305_NE_mockData5_003.h5", (4, 162, 182), None, "", None),
        ("hdf5/small_diamond_nxs.nxs", (8, 7, 6), "278", "", None),
        ("imzml/Example_Continuous.imzML", (8399, 3, 3), "100.0833", "m/z", 100),
        ("matlab/trans_mean_camera_41.mat", (1, 676, 844), None, "", None),
        ("mcd/20210305_NE_mockData1.mcd#2", (5, 51, 64), "107Ag", "", 1),
        (IMC_TIFF, (5, 60, 60), "107Ag", "", None),
        ("ome_zarr/v04_cyx.zarr", (2, 64, 64), "channel_0", "", 0.5),
        ("ome_zarr/v05_cyx.zarr", (2, 64, 64), "channel_0", "", 0.5),
        ("perkinelmer_fsm/4x4_pixel_PE_image.fsm", (1626, 4, 4), "4000", "cm-1", 50),
        ("photothermal_ptir/Hyper_Sample.ptir#OPTIR", (451, 5, 7), "900", "cm-1", 20),
        (f"photothermal_ptir/{PTIR5_MAP}", (574, 20, 20), "749.5", "cm-1", 4.405),
        ("photothermal_ptir/sample_optir_image_stack.ptir#2", (19, 51, 51), "790", "cm-1", 0.49),
        ("renishaw_wdf/renishaw_test_map.wdf", (47, 3, 3), "350.6773", "nm", 100),
        ("renishaw_wdf/renishaw_test_streamline.wdf", (394, 49, 45), "924.1953", "cm-1", 2.6),
        ("svs/cmu_small_region.svs", (3, 2967, 2220), None, "", 0.499),
        (f"thermo_map/{OMNIC_MAP}", (432, 13, 11), "678.8489", "cm-1", 75),
        ("../eurosat_ms/original/River/River_10.tif", (13, 64, 64), None, "", 1e7),
    ],
)
def test_real_file_has_expected_shape_and_metadata(
    formats_directory, relative_path, shape, first_band, band_unit, pixel_size
):
    pixels, raster = read_image(formats_directory / relative_path)
    assert pixels.shape == shape
    assert np.isfinite(pixels).mean() > 0.9
    assert (raster.bands[0] if raster.bands else None) == first_band
    assert raster.band_unit == band_unit
    assert raster.pixel_size == (pixel_size and pytest.approx(pixel_size, rel=0.01))


def test_envi_matches_spectral(formats_directory):
    for relative_path in "envi/toy.hdr", "agilent/4_noimage_agg256.hdr":
        path = formats_directory / relative_path
        assert np.array_equal(read_image(path)[0], envi.open(path).open_memmap().transpose(2, 0, 1))


def test_agilent_matches_its_envi_export(formats_directory):
    for name in "4_noimage_agg256.bsp", "5_mosaic_agg1024.dmt":
        path = formats_directory / "agilent" / name
        expected, export = read_image(path.with_suffix(".hdr"))
        with open_image(path) as raster:
            assert raster.bands == export.bands
            assert np.array_equal(raster.read(), expected)
            window = raster.select_bands([7, 2]).read(slice(1, 8, 3), slice(1, None))
            assert np.array_equal(window, expected[[7, 2], 1:8:3, 1:])
    assert len(find_image_paths(formats_directory / "agilent")) == 2


def test_agilent_mosaic_with_a_missing_field_is_rejected(formats_directory, tmp_path):
    for path in (formats_directory / "agilent").glob("5_*.d[mr][dt]"):
        shutil.copyfile(path, tmp_path / path.name.replace("agg", "v1."))
    path = tmp_path / "5_mosaic_v1.1024.dmt"
    assert len(list_image_files(path)) == 3
    assert read_image(path)[0].shape == (9, 8, 4)
    (tmp_path / "5_Mosaic_v1.1024_0000_0001.dmd").unlink()
    with pytest.raises(irfail.InputError, match="lacks .*_0000_0001.dmd"):
        read_image(path)


def test_mcd_matches_its_ome_tiff_export(formats_directory):
    path = formats_directory / "mcd/20210305_NE_mockData1.mcd"
    pixels, raster = read_image(Path(f"{path}#ROI_001"))
    assert np.array_equal(pixels, tifffile.imread(formats_directory / IMC_TIFF))
    assert raster.bands == read_image(formats_directory / IMC_TIFF)[1].bands
    with pytest.raises(irfail.InputError, match="holds 3 images: 1 'ROI_001', 2 'ROI_002'"):
        read_image(path)


def test_imzml_matches_the_total_ion_currents_in_its_index(formats_directory):
    for name in "Example_Continuous.imzML", "Example_Processed.imzML":
        path = formats_directory / "imzml" / name
        text = path.read_text(encoding="latin-1")
        expected = np.array(re.findall(r'"total ion current" value="([\d.]+)"', text), float)
        assert np.allclose(read_image(path)[0].sum(0), expected.reshape(3, 3), rtol=1e-4)


def test_omnic_map_matches_orange(formats_directory):
    pixels, raster = read_image(formats_directory / "thermo_map/small_Omnic.map")
    assert pixels[0, -1] == pytest.approx([3.98295, 4.01309], abs=1e-5)  # the lowest stage y
    assert (raster.bands[0], raster.bands[-1]) == ("1604.51", "1805.074")


def test_hdf5_matches_orange(formats_directory):
    assert read_image(formats_directory / "hdf5/small_diamond_nxs.nxs")[0][2, 2, 1] == 1373
    path = formats_directory / "hdf5/small_OK.hdf5"
    pixels, raster = read_image(path, "bands_last")
    assert pixels[0, 0].tolist() == [1000.1, 2000.1]
    assert raster.bands == ("100.1", "101.1")
    with pytest.raises(
        irfail.InputError, match=r"shape \(2, 2, 2\), so its band axis is ambiguous"
    ):
        read_image(path)


def test_older_ptir_layout_matches_orange(formats_directory):
    pixels, _ = read_image(formats_directory / "photothermal_ptir/Hyper_Sample.ptir#OPTIR")
    assert pixels[0, -1, :2] == pytest.approx([0.0137912575, -0.08101661])  # the lowest stage y


def test_ptir5_matches_the_spectrum_that_its_software_extracted(formats_directory):
    path = formats_directory / "photothermal_ptir" / PTIR5_MAP
    pixels, raster = read_image(path)
    with h5py.File(path) as file:
        (measurement,) = file["MEASUREMENTS"].values()
        (point,) = (item for item in measurement["GENERATED"].values() if item["DATA"].ndim == 1)
        # The stage's origin is the center of the map, and its y axis points up.
        row = int(10 - point.attrs["PositionY"][0] / raster.pixel_height)
        column = int(10 + point.attrs["PositionX"][0] / raster.pixel_size)
        assert np.array_equal(pixels[:, row, column], point["DATA"])


def test_fsm_matches_its_last_block(formats_directory):
    path = formats_directory / "perkinelmer_fsm/4x4_pixel_PE_image.fsm"
    pixels, raster = read_image(path)
    assert pixels[:, -1, -1].tolist() == list(struct.unpack("<1626f", path.read_bytes()[-6504:]))
    assert raster.bands[-1] == "750"


def test_wdf_that_was_scanned_by_columns_matches_the_vendor_library(formats_directory):
    path = formats_directory / "renishaw_wdf/renishaw_test_streamline.wdf"
    pixels, _ = read_image(path)
    with Wdf(str(path)) as file:
        for row, column in (0, 1), (1, 0), (30, 17), (48, 44):
            assert pixels[:, row, column].tolist() == list(file[49 * column + row])


def test_matlab_file_without_an_image_is_rejected(formats_directory):
    with pytest.raises(irfail.InputError, match=r"holds spec \(401, 2\)"):
        read_image(formats_directory / "matlab/spec_cied65.mat")


def test_sheet_of_acquisitions_becomes_a_cohort(formats_directory, tmp_path):
    """ROI_001 is nearly blank and 47 times dimmer than the others, but is in the same unit."""
    path = formats_directory / "mcd/20210305_NE_mockData1.mcd"
    rows = [f"{path}#ROI_00{number},P{number},{'ab'[number % 2]}" for number in (1, 2, 3)]
    (tmp_path / "sheet.csv").write_text("\n".join(["path,patient,label", *rows]), encoding="utf-8")
    cohort = irfail.load(tmp_path / "sheet.csv", tile=20, tissue="all")
    assert cohort.tiles["patient"].value_counts().to_dict() == {"P1": 9, "P2": 6, "P3": 4}
    assert np.array_equal(cohort.x[0], tifffile.imread(formats_directory / IMC_TIFF)[:, :20, :20])


@pytest.mark.parametrize(
    "name", ["dcis_mibi", "rcc_desi_msi", "bbbc013_translocation", "eurosat_ms"]
)
def test_real_cohort_is_accepted_unless_its_units_are_mixed(shared_data_directory, name):
    with np.load(shared_data_directory / name / "tiles.npz") as arrays:
        x, y = arrays["x"][::4].astype(np.float32), arrays["y"][::4]
        patients = arrays["patient"][::4] if "patient" in arrays else np.arange(len(x)) // 5
    validate_intensity_scales(irfail.Cohort.from_arrays(x, y, patients), 30)
    x[np.isin(patients, np.unique(patients)[::3])] *= 100
    with pytest.raises(irfail.InputError, match="so their units differ"):
        validate_intensity_scales(irfail.Cohort.from_arrays(x, y, patients), 30)
