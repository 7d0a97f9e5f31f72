"""Image readers: round trips through every format, and what files state about their pixels."""

import json
import struct
import zlib
from pathlib import Path

import h5py
import imagecodecs
import numpy as np
import pandas as pd
import pytest
import scipy.io
import tifffile
import torch
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from spectral.io import envi

import irfail
from irfail.imaging.annotations import open_annotation
from irfail.imaging.formats import find_image_paths, list_image_files, open_image
from irfail.imaging.raster import resample_raster

# The cube is square but not symmetric, so a transposition changes its values and not its shape.
CUBE = np.random.default_rng(0).integers(0, 4000, (5, 48, 48)).astype(np.uint16)
CUBE_BANDS_LAST = CUBE.transpose(1, 2, 0)


RGB = (CUBE_BANDS_LAST[:32, :, :3] % 256).astype(np.uint8)


def read_pixels(path, axes="auto", **options):
    with open_image(path, axes, **options) as raster:
        return np.array(raster.read())


def write_envi(path, cube, header="", encoding="utf-8"):
    """Write the `(bands, height, width)` `cube` as BSQ, with the further lines of `header`."""
    cube.tofile(path.with_suffix(".dat"))
    data_type = envi.dtype_to_envi[cube.dtype.char]
    path.write_text(
        "ENVI\nbands = {}\nlines = {}\nsamples = {}\n".format(*cube.shape)
        + f"data type = {data_type}\ninterleave = bsq\nbyte order = 0\n{header}\n",
        encoding=encoding,
    )
    return path


def write_geotiff(path, cube, **items):
    """Write `cube` with GDAL's metadata. Each keyword is a role, with one value for each band."""
    elements = "".join(
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{value}</Item>'
        for role, values in items.items()
        for band, value in enumerate(values)
    )
    tag = (42112, "s", 0, f"<GDALMetadata>{elements}</GDALMetadata>", True)
    options = {"photometric": "minisblack", "planarconfig": "separate", "metadata": None}
    tifffile.imwrite(path, cube, extratags=[tag], **options)
    return path


def write_sheet(paths, **columns):
    """Write a sheet of one patient for each of `paths`, with alternating labels unless masked."""
    numbers = range(len(paths))
    table = {"path": [path.name for path in paths], "patient": [f"P{n}" for n in numbers]}
    if "mask" not in columns:
        table["label"] = [["benign", "tumour"][number % 2] for number in numbers]
    sheet = paths[0].with_name("sheet.csv")
    pd.DataFrame(table | columns).to_csv(sheet, index=False)
    return sheet


def make_cubes(count, shape=(4, 16, 16)):
    return np.random.default_rng(1).uniform(0.5, 1.5, (count, *shape)).astype(np.float32)


@given(
    shape=st.tuples(st.integers(1, 12), st.integers(8, 20), st.integers(8, 20)),
    dtype=st.sampled_from(["u1", "i2", "u2", "f4", "f8"]),
    interleave=st.sampled_from(["bsq", "bil", "bip"]),
    byte_order=st.sampled_from([0, 1]),
    data=st.data(),
)
def test_envi_round_trips_in_any_window_and_band_order(
    tmp_path_factory, shape, dtype, interleave, byte_order, data
):
    cube = np.random.default_rng(0).uniform(0, 200, shape).astype(dtype)
    path = tmp_path_factory.mktemp("envi") / "cube.hdr"
    envi.save_image(str(path), cube.transpose(1, 2, 0), interleave=interleave, byteorder=byte_order)
    bands = data.draw(st.lists(st.integers(0, shape[0] - 1), min_size=1, unique=True))
    top = data.draw(st.integers(0, 7))
    left = data.draw(st.integers(0, 7))
    with open_image(path) as raster:
        window = raster.select_bands(bands).read(slice(top, None), slice(left, None))
        assert np.array_equal(window, cube[bands, top:, left:])


def test_envi_no_data_value_is_read_as_nan(tmp_path):
    path = tmp_path / "cube.hdr"
    nodata = int(CUBE[0, 0, 0])
    envi.save_image(str(path), CUBE_BANDS_LAST, metadata={"data ignore value": nodata})
    assert np.array_equal(np.isnan(read_pixels(path)), np.equal(CUBE, nodata))


def test_envi_header_that_declares_terabytes_is_rejected(tmp_path):
    (tmp_path / "cube.dat").write_bytes(b"0")
    (tmp_path / "cube.hdr").write_text(
        "ENVI\nsamples=900000\nlines=900000\nbands=99\ndata type=4\ninterleave=bsq\n"
    )
    with pytest.raises(irfail.InputError, match="claims 320,760 GB"):
        read_pixels(tmp_path / "cube.hdr")


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("tile", [None, (16, 16)])
@pytest.mark.parametrize("byte_order", ["<", ">"])
def test_tiff_round_trips_in_every_layout(tmp_path, compression, tile, byte_order):
    layouts = {
        "planar": (CUBE, {"planarconfig": "separate", "metadata": None}),
        "interleaved": (CUBE_BANDS_LAST, {"planarconfig": "contig", "metadata": None}),
        "pages": (CUBE, {"metadata": None}),
        "plain_bands_first": (CUBE, {}),
        "plain_bands_last": (CUBE_BANDS_LAST, {}),
        "ome": (CUBE[None, :, None], {"ome": True, "metadata": {"axes": "TCZYX"}}),
    }
    for name, (array, options) in layouts.items():
        path = tmp_path / f"{name}.tif"
        tifffile.imwrite(
            path,
            array,
            photometric="minisblack",
            compression=compression,
            tile=tile,
            byteorder=byte_order,
            **options,
        )
        assert np.array_equal(read_pixels(path), CUBE), name


def test_ome_tiff_gives_band_names_and_pixel_size(tmp_path):
    metadata = {
        "axes": "CYX",
        "Channel": {"Name": list("abcde")},
        "PhysicalSizeX": 500,
        "PhysicalSizeXUnit": "nm",
    }
    tifffile.imwrite(tmp_path / "cube.ome.tif", CUBE, metadata=metadata)
    with open_image(tmp_path / "cube.ome.tif") as raster:
        assert raster.bands == tuple("abcde")
        assert raster.pixel_size == 0.5


def test_appended_tiff_pages_are_read_as_bands(tmp_path):
    for band in CUBE:
        tifffile.imwrite(tmp_path / "pages.tif", band, append=True)
    assert np.array_equal(read_pixels(tmp_path / "pages.tif"), CUBE)


def test_large_compressed_pyramid_is_read_by_window_and_level(tmp_path):
    ramp = (np.arange(5120) // 32).astype(np.uint8)
    image = np.broadcast_to(ramp[None, :, None], (5120, 5120, 3))
    with tifffile.TiffWriter(tmp_path / "pyramid.ome.tif") as tiff:
        options = {"tile": (512, 512), "compression": "zstd", "photometric": "rgb"}
        tiff.write(image, subifds=1, **options)
        tiff.write(image[::4, ::4] + 1, subfiletype=1, **options)  # The +1 identifies this level.
    with open_image(tmp_path / "pyramid.ome.tif") as raster:
        assert type(raster.array).__module__.startswith("zarr")
        window = raster.select_bands([2, 0]).read(slice(0, 2), slice(30, 99, 3))
        assert np.array_equal(window[0], image[:2, 30:99:3, 0])
        first_row = resample_raster(raster, (160, 160)).read(slice(0, 1))[0, 0]
        assert np.array_equal(first_row, np.arange(160) + 1)


def test_square_matlab_cube_is_not_transposed(tmp_path):
    wavenumbers = np.array([1650.0, 1547, 1401, 1237, 1081])
    variables = {"cube": CUBE_BANDS_LAST, "wn": wavenumbers, "note": "hello"}
    scipy.io.savemat(tmp_path / "v5.mat", variables)
    with h5py.File(tmp_path / "v73.mat", "w", userblock_size=512) as file:
        file["cube"] = CUBE_BANDS_LAST.T  # MATLAB writes in column-major order.
        file["wn"] = wavenumbers[:, None]
    for filename in "v5.mat", "v73.mat":
        with open_image(tmp_path / filename) as raster:
            assert np.array_equal(raster.select_bands([3, 1]).read(), CUBE[[3, 1]])
            assert raster.bands[0] == "1650"


def test_png_drops_alpha_and_keeps_16_bit_values(tmp_path):
    rgb = (CUBE[:3] % 256).astype(np.uint8)
    Image.fromarray(rgb.transpose(1, 2, 0)).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(CUBE[0]).save(tmp_path / "uint16.png")
    assert np.array_equal(read_pixels(tmp_path / "alpha.png"), rgb)
    assert np.array_equal(read_pixels(tmp_path / "uint16.png"), CUBE[:1])


def test_npy_band_axis_is_inferred_or_given(tmp_path):
    np.save(tmp_path / "bands_last.npy", CUBE_BANDS_LAST)
    np.save(tmp_path / "ambiguous.npy", CUBE[:, :5, :5])
    assert np.array_equal(read_pixels(tmp_path / "bands_last.npy"), CUBE)
    assert np.array_equal(read_pixels(tmp_path / "ambiguous.npy", "bands_first"), CUBE[:, :5, :5])


def test_palette_mask_is_read_as_indices(tmp_path):
    indexed = Image.fromarray((CUBE[0] % 3).astype(np.uint8)).convert("P")
    indexed.putpalette([0, 0, 0, 255, 0, 0, 0, 255, 0])
    indexed.save(tmp_path / "indexed.png")
    with open_annotation(tmp_path / "indexed.png") as mask:
        assert mask.get_class_names() == {"0", "1", "2"}


def assert_window_equals(raster, expected, data):
    """Compare a drawn selection of bands, rows and columns of `raster` with `expected`."""
    assert raster.shape == expected.shape
    bands = data.draw(st.lists(st.integers(0, len(expected) - 1), min_size=1, unique=True))
    rows, columns = (
        slice(data.draw(st.integers(0, length - 1)), None, data.draw(st.integers(1, 3)))
        for length in expected.shape[1:]
    )
    window = raster.select_bands(bands).read(rows, columns)
    assert np.allclose(window, expected[bands, rows, columns], rtol=1e-6)


cube_shapes = st.tuples(st.integers(2, 7), st.integers(8, 13), st.integers(14, 20))
frame_offsets = st.tuples(st.integers(0, 5), st.integers(0, 5))


@given(
    shape=cube_shapes,
    interleave=st.sampled_from(["bsq", "bil", "bip"]),
    major=frame_offsets,
    minor=frame_offsets,
    factor=st.sampled_from([1, 100]),
    data=st.data(),
)
def test_envi_frame_offsets_and_calibration_are_applied(
    tmp_path_factory, shape, interleave, major, minor, factor, data
):
    rng = np.random.default_rng(0)
    counts = rng.integers(0, 4000, shape, np.uint16)
    gains, offsets = rng.integers(2, 9, (2, shape[0])) / 4
    header = (
        f"interleave = {interleave}\nreflectance scale factor = {factor}\n"
        f"major frame offsets = {{{major[0]}, {major[1]}}}\n"
        f"minor frame offsets = {{{minor[0]}, {minor[1]}}}\n"
        f"data gain values = {{{', '.join(map(str, gains))}}}\n"
        f"data offset values = {{{', '.join(map(str, offsets)).replace('.', ',')}}}"
    )
    path = write_envi(tmp_path_factory.mktemp("envi") / "cube.hdr", counts, header)
    with path.with_suffix(".dat").open("wb") as file:
        for frame in counts.transpose(
            {"bsq": (0, 1, 2), "bil": (1, 0, 2), "bip": (1, 2, 0)}[interleave]
        ):
            lines = (b"?" * minor[0] + line.tobytes() + b"?" * minor[1] for line in frame)
            file.write(b"?" * major[0] + b"".join(lines) + b"?" * major[1])
    with open_image(path) as raster:
        expected = (counts * gains[:, None, None] + offsets[:, None, None]) / factor
        assert_window_equals(raster, expected, data)


@given(
    shape=cube_shapes,
    container=st.sampled_from(["hdf5", "v5", "v5 struct", "v7.3"]),
    layout=st.sampled_from(["CYX", "YXC", "YCX", "pixels by bands", "bands by pixels"]),
    data=st.data(),
)
def test_named_arrays_round_trip_in_any_layout(tmp_path_factory, shape, container, layout, data):
    ramp = np.add.outer(np.arange(shape[1]), np.arange(shape[2]))
    cube = ramp + np.random.default_rng(0).random(shape)
    variables = {"wn": 1000 + 8.0 * np.arange(shape[0]), "labels": np.ones(shape[1:])}
    if len(layout) == 3:
        variables["r"] = cube.transpose(["CYX".index(axis) for axis in layout])
    else:
        spectra = cube.reshape(shape[0], -1, order=data.draw(st.sampled_from("CF")))
        variables |= {
            "r": spectra.T if layout[0] == "p" else spectra,
            "dY": shape[1],
            "dX": shape[2],
        }
    path = tmp_path_factory.mktemp("arrays") / ("a.h5" if container == "hdf5" else "a.mat")
    if container.startswith("v5"):
        scipy.io.savemat(path, {"scan": variables} if "struct" in container else variables)
    else:
        with h5py.File(path, "w") as file:
            for name, value in variables.items():
                file[f"scan/{name}"] = value if container == "hdf5" else np.atleast_2d(value).T
    with open_image(path) as raster:
        assert_window_equals(raster, cube, data)
        assert (raster.bands[1], raster.band_unit) == ("1008", "cm-1")


@given(
    orientation=st.integers(1, 8), suffix=st.sampled_from([".png", ".jpg", ".tif"]), data=st.data()
)
def test_orientation_matches_pillow(tmp_path_factory, orientation, suffix, data):
    path = tmp_path_factory.mktemp("oriented") / f"picture{suffix}"
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(RGB).save(path, exif=exif)
    with Image.open(path) as image, open_image(path) as raster:
        expected = np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)
        assert_window_equals(raster, expected, data)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_envi_header_is_decoded_and_empty_values_are_absent(tmp_path, encoding):
    header = (
        "band names = {é, ü, c, d, e}\nwavelength = { }\ndata ignore value =\nheader offset =\n"
        "pixel size = {2,5, 2,5, units=µm}"
    )
    with open_image(write_envi(tmp_path / "a.hdr", CUBE, header, encoding)) as raster:
        assert (raster.bands, raster.pixel_size) == (tuple("éücde"), 2.5)
        assert np.array_equal(raster.read(), CUBE)


def test_envi_data_of_any_suffix_opens_but_not_of_another_size(tmp_path):
    path = write_envi(tmp_path / "a.hdr", CUBE).with_suffix(".dat").rename(tmp_path / "a.pix")
    assert np.array_equal(read_pixels(path), CUBE)
    CUBE.astype(np.float32).tofile(path)
    with pytest.raises(irfail.InputError, match="46,080 bytes, but its header implies 23,040"):
        read_pixels(path)


def test_geotiff_scale_and_offset_are_applied(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", CUBE[:2], scale=[0.5, 2], offset=[0, -7])
    assert np.array_equal(read_pixels(path), [CUBE[0] * 0.5, CUBE[1] * 2.0 - 7])
    assert np.array_equal(read_pixels(path, is_legacy=True), CUBE[:2])


def test_16_bit_color_png_is_whole_unless_decoding_is_legacy(tmp_path):
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(CUBE_BANDS_LAST[..., :4].copy()))
    assert np.array_equal(read_pixels(tmp_path / "a.png"), CUBE[:3])
    assert np.array_equal(read_pixels(tmp_path / "a.png", is_legacy=True), CUBE[:3] >> 8)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_fourth_tiff_band_is_kept_unless_it_is_opacity(tmp_path, dtype):
    path = tmp_path / "a.tif"
    cube = CUBE[:4].astype(dtype)
    tifffile.imwrite(path, cube.transpose(1, 2, 0), photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read_pixels(path), cube)
    assert np.array_equal(read_pixels(path, is_legacy=True), cube[:3])
    cube[3] = 1 if dtype == np.float32 else np.iinfo(dtype).max
    tifffile.imwrite(path, cube.transpose(1, 2, 0), photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(read_pixels(path), cube[:3])


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("YCbCr", ".tif"),
        ("CMYK", ".tif"),
        ("RGBA", ".tif"),
        ("P", ".tif"),
        ("RGB", ".bmp"),
        ("P", ".bmp"),
    ],
)
def test_color_modes_are_read_as_rgb(tmp_path, mode, suffix):
    image = Image.fromarray(RGB).convert(mode)
    image.save(tmp_path / f"a{suffix}")
    pixels = read_pixels(tmp_path / f"a{suffix}").transpose(1, 2, 0)
    assert np.abs(pixels - np.asarray(image.convert("RGB"), int)).max() <= 1


def test_white_is_zero_is_inverted_except_for_boolean_arrays_and_labels(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, CUBE[0], photometric="miniswhite")
    assert np.array_equal(read_pixels(path), 65535 - CUBE[:1])
    assert np.array_equal(read_pixels(path, is_label_image=True), CUBE[:1])
    is_set = CUBE[0] > 1000
    tifffile.imwrite(path, is_set)
    assert np.array_equal(read_pixels(path)[0], is_set)
    tifffile.imwrite(path, is_set, photometric="miniswhite", metadata=None, software="scanner")
    with Image.open(path) as image:
        assert np.array_equal(read_pixels(path)[0], image)


@pytest.mark.parametrize("is_aperio", [True, False])
def test_jpeg_2000_is_ycbcr_only_in_aperio_files(tmp_path, is_aperio):
    samples = np.asarray(Image.fromarray(RGB).convert("YCbCr")) if is_aperio else RGB
    tile = imagecodecs.jpeg2k_encode(samples, codecformat="j2k", mct=False, reversible=True)
    tifffile.imwrite(
        tmp_path / "a.svs",
        iter([tile]),
        shape=RGB.shape,
        dtype="uint8",
        tile=RGB.shape[:2],
        compression=33003,
        photometric="rgb",
        description="Aperio Image Library" if is_aperio else None,
        metadata=None,
    )
    assert np.abs(read_pixels(tmp_path / "a.svs").transpose(1, 2, 0) - RGB.astype(int)).max() <= 3


def test_ome_label_is_skipped_and_several_scenes_need_a_name(tmp_path):
    def write_scenes(names):
        with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
            tiff.write(RGB, metadata={"Name": "label image", "PhysicalSizeX": 30})
            for number, name in enumerate(names, 1):
                metadata = {"Name": name, "PhysicalSizeX": number, "Channel": {"Name": [name]}}
                tiff.write(CUBE[number], metadata=metadata)
        return tmp_path / "a.ome.tif"

    assert np.array_equal(read_pixels(write_scenes(["20x"])), CUBE[1:2])
    path = write_scenes(["left", "right"])
    with pytest.raises(irfail.InputError, match="holds 2 images: 1 'left', 2 'right'"):
        read_pixels(path)
    with open_image(Path(f"{path}#2")) as raster:
        assert np.array_equal(raster.read(), CUBE[2:3])
        assert (raster.bands, raster.pixel_size) == (("right",), 2)


def test_ome_data_set_is_read_across_files_and_rejected_without_one(tmp_path):
    planes = "".join(
        f'<TiffData FirstC="{band}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{band}.ome.tif">urn:uuid:{band}</UUID></TiffData>'
        for band in range(2)
    )
    for band in range(2):
        xml = (
            '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" '
            f'UUID="urn:uuid:{band}"><Image ID="Image:0"><Pixels DimensionOrder="XYCZT" '
            'Type="uint16" SizeX="48" SizeY="48" SizeC="2" SizeZ="1" SizeT="1" '
            f'PhysicalSizeX="0,5">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"{band}.ome.tif", CUBE[band], description=xml, metadata=None)
    with open_image(tmp_path / "0.ome.tif") as raster:
        assert np.array_equal(raster.read(), CUBE[:2])
        assert raster.pixel_size == 0.5
    assert tmp_path / "1.ome.tif" in list_image_files(tmp_path / "0.ome.tif")
    (tmp_path / "1.ome.tif").unlink()
    with pytest.raises(irfail.InputError, match="lacks 1 of its 2 planes"):
        read_pixels(tmp_path / "0.ome.tif")


def write_named_tiff(path, cube, names, dialect):
    if dialect == "geotiff":
        write_geotiff(path, cube, description=names)
    elif dialect == "imagej":
        tifffile.imwrite(path, cube, imagej=True, metadata={"axes": "CYX", "Labels": names})
    elif dialect == "ome":
        metadata = {"axes": "CYX", "Channel": {"Name": names}}
        tifffile.imwrite(path, cube, ome=True, photometric="minisblack", metadata=metadata)
    else:
        with tifffile.TiffWriter(path) as tiff:
            for plane, name in [*zip(cube, names, strict=True), (RGB, "thumbnail")]:
                description = f"<QPI><Name>{name}</Name></QPI>"
                tiff.write(
                    plane, software="PerkinElmer-QPI", description=description, metadata=None
                )
    return path


@pytest.mark.parametrize("dialect", ["geotiff", "imagej", "ome", "qptiff"])
def test_tiff_bands_are_matched_by_name(tmp_path, dialect):
    cubes = make_cubes(2)
    names = ["DAPI", "CD8", "CK", "CD3"]
    paths = [
        write_named_tiff(tmp_path / "a.tif", cubes[0], names, dialect),
        write_named_tiff(tmp_path / "b.tif", cubes[1, ::-1], names[::-1], dialect),
    ]
    cohort = irfail.load(write_sheet(paths))
    assert cohort.bands == tuple(names)
    assert np.array_equal(cohort.x, cubes)


def test_repeated_band_names_are_numbered(tmp_path):
    cubes = make_cubes(2)
    names = ["DAPI", "CD8", "DAPI", "CK"]
    sheet = write_sheet(
        [write_named_tiff(tmp_path / f"{n}.tif", cubes[n], names, "ome") for n in (0, 1)]
    )
    assert irfail.load(sheet).bands == ("DAPI#1", "CD8", "DAPI#2", "CK")
    assert np.array_equal(irfail.load(sheet, bands=["DAPI#2"]).x, cubes[:, 2:3])
    with pytest.raises(irfail.InputError, match="several bands are named DAPI"):
        irfail.load(sheet, bands=["DAPI", "CK"])


@pytest.mark.parametrize(
    ("header", "expected_bands"),
    [("wavelengths = {1000, 1100, 1200, 1300}", ("1000", "1300")), ("", ("1", "4"))],
)
def test_bad_bands_of_any_file_are_left_out_of_all(tmp_path, header, expected_bands):
    cubes = make_cubes(3)
    lists = ["", "bbl = {1, 0, 1, 1}", "bbl = {1, 1, 0, 1}"]
    paths = [write_envi(tmp_path / f"{n}.hdr", cubes[n], f"{header}\n{lists[n]}") for n in range(3)]
    cohort = irfail.load(write_sheet(paths))
    assert cohort.bands == expected_bands
    assert np.array_equal(cohort.x, cubes[:, [0, 3]])
    with pytest.raises(irfail.InputError, match="without its bad bands"):
        irfail.load(write_sheet(paths), bands=["1100" if header else "2"])


def test_resolution_tags_give_the_pixel_size_unless_they_are_for_print(tmp_path):
    def write_pair(resolutions):
        paths = [tmp_path / "a.tif", tmp_path / "b.tif"]
        for path, image, resolution in zip(paths, (RGB, 255 - RGB), resolutions, strict=True):
            tifffile.imwrite(path, image, resolution=(resolution, resolution))
        return write_sheet(paths)

    assert irfail.load(write_pair([72, 600])).pixel_size is None
    with pytest.raises(irfail.InputError, match="pixels of 0.5 µm but most files have 0.25"):
        irfail.load(write_pair([101_600, 50_800]))


def test_non_square_pixels_are_averaged_and_keep_their_labels(tmp_path):
    cube = make_cubes(1, (2, 32, 96))[0]
    mask = np.zeros((32, 96), np.uint8)
    mask[:16, 48:] = 1
    np.save(tmp_path / "mask.npy", mask)
    path = write_envi(tmp_path / "a.hdr", cube, "pixel size = {1, 3, units=Micrometers}")
    cohort = irfail.load(write_sheet([path], mask=["mask.npy"]), tile=16, tissue="all")
    assert cohort.pixel_size == 3
    assert cohort.y.tolist() == [0, 1, 0, 0]
    assert np.allclose(cohort.x[1], cube[:, :16, 48:].reshape(2, 16, 16, 3).mean(3))


def test_slides_in_two_units_are_rejected_unless_their_headers_convert_them(tmp_path):
    def write_slides(header):
        return write_sheet(
            [
                write_envi(tmp_path / f"{n}.hdr", cube * 100 if n else cube, header if n else "")
                for n, cube in enumerate(cubes)
            ]
        )

    cubes = make_cubes(3)
    with pytest.raises(
        irfail.InputError, match="slide 0.hdr has values of about 1.0.*other 2 have 10"
    ):
        irfail.load(write_slides(""), tile=8, tissue="all")
    assert np.allclose(irfail.load(write_slides("reflectance scale factor = 100")).x, cubes)


def test_model_receives_the_units_that_it_was_trained_on(tmp_path):
    counts = (make_cubes(12) * 1000 + 300 * (np.arange(12) % 2)[:, None, None, None]).astype("u2")
    header = "reflectance scale factor = 1000\nwavelength = {1, 2, 3, 5}\nwavelength units = um"
    sheet = write_sheet([write_envi(tmp_path / f"{n}.hdr", counts[n], header) for n in range(12)])
    model = irfail.train(
        sheet, out=tmp_path / "run", method="spectrum_only", decoding="legacy", evaluate=False
    )
    manifest_path = tmp_path / "run/model/model.json"
    manifest = json.loads(manifest_path.read_text(encoding="utf-8"))
    for key in "settings", "reading":  # Formats 1 to 3 lack the setting.
        manifest.get(key, {}).pop("decoding", None)
    manifest_path.write_text(json.dumps(manifest), encoding="utf-8")

    expected = model(torch.from_numpy(counts.astype(np.float32))).softmax(1)[:, 1].detach()
    assert np.allclose(irfail.predict(manifest_path.parent, sheet)["p_tumour"], expected, atol=1e-4)
    with pytest.raises(irfail.InputError, match="cut with decoding='calibrated'"):
        irfail.predict(manifest_path.parent, irfail.load(sheet))
    write_envi(tmp_path / "0.hdr", counts[0], header.replace("um", "Wavenumber"))
    with pytest.raises(irfail.InputError, match="bands in cm-1, but they must be in µm"):
        irfail.predict(manifest_path.parent, tmp_path / "0.hdr")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"labels": np.indices((40, 40))[0] // 10}, "looks like a label map"),
        ({"spectra": CUBE.reshape(48, -1), "wn": np.arange(48.0)}, "matrix of spectra"),
        ({"spectra": CUBE.reshape(10, -1)}, "matrix of spectra"),
        ({"cube": np.ones((10, 96, 128), np.uint8)}, "band axis is ambiguous"),
        ({"raw": CUBE_BANDS_LAST, "corrected": CUBE_BANDS_LAST}, "name one with --dataset"),
    ],
)
def test_ambiguous_matlab_file_is_rejected(tmp_path, variables, message):
    scipy.io.savemat(tmp_path / "a.mat", variables)
    with pytest.raises(irfail.InputError, match=message):
        read_pixels(tmp_path / "a.mat")


def test_matlab_vector_named_x_is_spectral_unless_it_fits_a_side(tmp_path):
    for length, expected_bands in (5, ("0", "1", "2", "3", "4")), (48, None):
        scipy.io.savemat(tmp_path / "a.mat", {"cube": CUBE_BANDS_LAST, "x": np.arange(length)})
        with open_image(tmp_path / "a.mat") as raster:
            assert raster.bands == expected_bands


def test_per_band_statistics_are_not_wavenumbers(tmp_path):
    band_count = CUBE_BANDS_LAST.shape[2]
    wavelengths = 500 + 10 * np.arange(band_count)
    variables = {"cube": CUBE_BANDS_LAST, "band_mean": np.arange(band_count) % 2}
    for extra_variables, expected in (
        ({}, None),
        ({"wavelength": wavelengths}, tuple(map(str, wavelengths))),
    ):
        scipy.io.savemat(tmp_path / "a.mat", variables | extra_variables)
        with open_image(tmp_path / "a.mat") as raster:
            assert raster.bands == expected


@pytest.mark.parametrize(("offset", "value"), [(184, 0), (184, 14), (145, 8)])
def test_matlab_file_with_a_damaged_tag_is_rejected(tmp_path, offset, value):
    """Byte 184 is the type of the cube's values, and byte 145 has its complex flag."""
    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"cube": CUBE_BANDS_LAST, "note": {"text": "ab", "z": 1j, "none": []}})
    assert np.array_equal(read_pixels(path), CUBE_BANDS_LAST.transpose(2, 0, 1))
    content = bytearray(path.read_bytes())
    content[offset] = value
    path.write_bytes(content)
    with pytest.raises(irfail.InputError, match="has an invalid type"):
        read_pixels(path)


def test_distant_band_is_selected_only_from_a_bin_or_for_legacy_decoding(tmp_path):
    cubes = make_cubes(2)
    header = "wavelength = {1000, 1016, 1032, 1048}"
    sheet = write_sheet(
        [write_envi(tmp_path / f"{index}.hdr", cube, header) for index, cube in enumerate(cubes)]
    )
    with pytest.raises(irfail.InputError, match="no band 1023"):
        irfail.load(sheet, bands=[1023])
    legacy = irfail.load(sheet, bands=[1023], decoding="legacy")
    assert np.array_equal(legacy.x[:, 0], np.asarray(cubes)[:, 1])
    binned = irfail.load(sheet, bands=[1001], preprocess="bin 2")
    assert np.allclose(binned.x[:, 0], np.asarray(cubes)[:, :2].mean(1))


def test_image_and_mask_may_be_datasets_of_one_file(tmp_path):
    cube = make_cubes(1, (3, 16, 32))[0]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(
            {"raw": 2 * cube, "scan/corrected": cube, "mask": np.indices((16, 32))[1] // 16}
        )
    sheet = write_sheet([tmp_path / "a.h5"], mask=["a.h5#mask"])
    cohort = irfail.load(sheet, dataset="scan/corrected", tile=16, tissue="all")
    assert np.array_equal(np.concatenate(cohort.x, 2), cube)
    assert cohort.y.tolist() == [0, 1]


def write_huge_claim(path):
    """Write a tiny file whose header declares an image of hundreds of megabytes or more."""
    if path.name == "v5.mat":
        scipy.io.savemat(path, {"cube": np.ones((9, 9, 3))})
        shapes = (struct.pack("<3i", side, side, 3) for side in (9, 10_000))
        path.write_bytes(path.read_bytes().replace(*shapes))
    elif path.suffix in (".mat", ".h5"):
        with h5py.File(path, "w") as file:
            file.create_dataset("cube", (3, 200_000, 200_000), "f4", chunks=(1, 256, 256))
    elif path.suffix == ".zarr":
        zarr.create_array(path, shape=(3, 200_000, 200_000), dtype="f4")
    elif path.suffix == ".tif":
        tifffile.imwrite(path, CUBE[0], compression="zlib", metadata=None)
        with tifffile.TiffFile(path, mode="r+b") as tiff:
            for name in "ImageWidth", "ImageLength", "RowsPerStrip":
                tiff.pages.first.tags[name].overwrite(60_000)
    else:
        content = imagecodecs.png_encode(RGB[:2].copy())
        chunk = b"IHDR" + struct.pack(">II", 13_000, 13_000) + content[24:29]
        path.write_bytes(content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:])


@pytest.mark.parametrize("name", ["v5.mat", "v73.mat", "a.h5", "a.zarr", "a.tif", "a.png"])
def test_tiny_file_that_claims_a_huge_image_is_rejected_on_opening(tmp_path, name):
    write_huge_claim(tmp_path / name)
    with (
        pytest.raises(irfail.InputError, match="of pixels but has only"),
        open_image(tmp_path / name),
    ):
        pass


def test_user_reader_supplies_pixels_and_metadata(tmp_path, monkeypatch):
    (tmp_path / "lab_reader.py").write_text(
        "import numpy as np\nimport irfail\n"
        "def read_scan(path):\n"
        "    cube = np.fromfile(path, 'f4').reshape(4, 16, 16)\n"
        "    return irfail.Raster(cube, 'CYX', bands=np.arange(1000.0, 1004), pixel_size=2)\n"
        "def read_nothing(path):\n    return None\n",
        encoding="utf-8",
    )
    monkeypatch.syspath_prepend(tmp_path)
    cubes = make_cubes(2)
    paths = [tmp_path / "a.scan", tmp_path / "b.scan"]
    for cube, path in zip(cubes, paths, strict=True):
        cube.tofile(path)
    sheet = write_sheet(paths)
    cohort = irfail.load(sheet, reader="lab_reader:read_scan", bands=[1003, 1000])
    assert np.array_equal(cohort.x, cubes[:, [3, 0]])
    assert cohort.pixel_size == 2
    with pytest.raises(irfail.InputError, match="unknown type.*your own --reader"):
        irfail.load(sheet)
    with pytest.raises(irfail.InputError, match="read_nothing returned a NoneType"):
        irfail.load(sheet, reader="lab_reader:read_nothing")


def test_prediction_is_equal_for_every_kind_of_path(tmp_path):
    cubes = make_cubes(12)
    cohort = irfail.Cohort.from_arrays(cubes, np.arange(12) % 2, np.arange(12))
    model = irfail.train(cohort, out=tmp_path / "run", method="spectrum_only", evaluate=False)
    zarr.create_array(tmp_path / "a.zarr", data=cubes[0])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update({"scans/left": cubes[1], "scans/right": cubes[0]})
    expected = irfail.predict(model, cohort)["p_1"][0]
    for number, name in enumerate(["a.zarr", "a.h5#scans/right"]):
        table = irfail.predict(model, tmp_path / name, out=tmp_path / str(number))
        assert table["p_1"].tolist() == pytest.approx([expected], abs=1e-5)


def test_directory_listing_has_each_image_once(tmp_path):
    expected = ["a/1.bmp", "a/2.hdr", "b/3.zarr", "b/4.czi"]
    for name in "a/1.bmp", "a/2.hdr", "a/2.dat", "a/.5.png", "b/3.zarr/0.png", "b/4.czi", "b/6.txt":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert find_image_paths(tmp_path) == [tmp_path / name for name in expected]


def test_real_unclassified_qupath_export_needs_a_default_class(shared_data_directory):
    path = shared_data_directory / "formats/qupath/qupath05.geojson"
    with pytest.raises(irfail.InputError, match="no annotation has a class"), open_annotation(path):
        pass
    with open_annotation(path, "tumour") as annotation:
        assert annotation.classes == ["tumour"] * 3
