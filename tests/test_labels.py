"""Tissue detection, and the labels that QuPath exports and label images give to tiles."""

import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import irfail
from irfail.imaging.annotations import PolygonAnnotation
from irfail.imaging.geojson import parse_geojson_objects
from irfail.imaging.raster import Raster
from irfail.imaging.tissue_detection import detect_tissue, survey_tissue

SLIDE = np.random.default_rng(0).uniform(1, 2, (2, 8, 32)).astype(np.float32)  # four 8 px tiles


def make_feature(geometry, name=None, **fields):
    properties = {"classification": name and {"name": name}} | fields.pop("properties", {})
    return {"geometry": shapely.geometry.mapping(geometry), "properties": properties, **fields}


def make_box(left, right):
    return shapely.box(left, 0, right, 8)


def load_labels(directory, mask, label="", **options):
    """Return the label of each kept tile of `SLIDE` by x. `mask` is features or a label image."""
    np.save(directory / "slide.npy", SLIDE)
    mask_name = "mask.geojson" if isinstance(mask, list) else "mask.npy"
    if isinstance(mask, list):
        (directory / mask_name).write_text(json.dumps(mask))
    else:
        np.save(directory / mask_name, mask)
    (directory / "sheet.csv").write_text(f"path,mask,label\nslide.npy,{mask_name},{label}")
    tiles = irfail.load(directory / "sheet.csv", tile=8, tissue="all", **options).tiles
    return dict(zip(tiles.x, tiles.label, strict=True))


@given(st.floats(0.03, 0.7), st.integers(10, 30), st.sampled_from([1, 100, 4000]))
def test_tissue_is_found_in_transmittance_and_in_its_absorbance(transmittance, radius, scale):
    rng = np.random.default_rng(0)
    disk = np.hypot(*(np.indices((64, 64)) - 32)) < radius
    absorbance = -np.log10(transmittance) * disk * rng.uniform(0.6, 1.4, disk.shape)
    noise = rng.normal(0, 0.003, disk.shape)
    for image in 10**-absorbance + noise, np.abs(absorbance + noise):
        assert (detect_tissue(scale * image)[0] == disk).mean() > 0.99


def test_real_tumour_is_kept_and_its_glass_is_dropped(shared_data_directory):
    tumour, glass = (
        np.asarray(Image.open(next(shared_data_directory.glob(f"kather2016_sample/{code}*/*.tif"))))
        for code in ("01", "08")
    )
    slide = np.tile(glass, (3, 3, 1))
    slide[150:300, 150:300] = tumour
    expected = np.pad(np.ones((3, 3), bool), 3)
    assert np.array_equal(survey_tissue(Raster(slide, "YXC"), 50).is_tissue, expected)


@given(st.lists(st.tuples(st.integers(0, 16), st.integers(0, 16)), min_size=3, max_size=8))
def test_closed_polyline_labels_the_pixels_of_its_polygon(points):
    polygon = shapely.MultiPoint([*points, (3, 3), (9, 4), (4, 9)]).convex_hull
    annotation = PolygonAnnotation(
        parse_geojson_objects(make_feature(shapely.LineString(polygon.exterior), "Tumor"))
    )
    codes = annotation.rasterize_window(slice(0, 16), slice(0, 16), 1, {"Tumor": 1})
    y, x = np.indices((16, 16)) + 0.5
    assert np.array_equal(codes == 1, shapely.contains_xy(polygon, x, y))


def test_detections_of_any_qupath_version_label_nothing(tmp_path):
    features = [
        make_feature(make_box(0, 8), "Tumor", id="PathAnnotationObject"),
        make_feature(make_box(8, 32), "Stroma", id="PathAnnotationObject"),
        make_feature(make_box(9, 12), "Tumor", id="PathCellObject"),
        make_feature(make_box(17, 20), "Tumor", properties={"object_type": "detection"}),
        make_feature(make_box(25, 28), "Tumor", properties={"objectType": "cell"}),
    ]
    assert load_labels(tmp_path, features) == {0: "Tumor", 8: "Stroma", 16: "Stroma", 24: "Stroma"}


def test_only_tissue_outside_every_outline_is_unannotated(tmp_path):
    features = [
        make_feature(make_box(0, 8), "Tumor"),
        make_feature(make_box(8, 16), "Tumor: G3"),
        make_feature(make_box(16, 24)),
    ]
    labels = load_labels(tmp_path, features, unannotated="benign")
    assert labels == {0: "Tumor", 8: "Tumor", 24: "benign"}


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([], "it has no annotation, so all of the tissue would be benign"),
        ([{"shapes": []}], "no GeoJSON feature"),
        ([make_feature(make_box(0, 8), "Tumor", id="PathTileObject")], "it has detections"),
        ([make_feature(shapely.LineString([(0, 0), (8, 0), (8, 8)]), "Tumor")], "is not closed"),
        (
            [make_feature(make_box(0, 8), "Tumor"), make_feature(shapely.Point(20, 4), "Tumor")],
            "points of class Tumor outside every outline",
        ),
    ],
)
def test_findings_that_are_not_read_do_not_make_a_slide_benign(tmp_path, features, message):
    with pytest.raises(irfail.InputError, match=message):
        load_labels(tmp_path, features, unannotated="benign")


def test_uncertain_positive_class_is_asked_for_only_if_a_tile_has_both(tmp_path):
    aligned, mixed = (
        [make_feature(make_box(0, x), "HCC"), make_feature(make_box(x, 32), "cirrhosis")]
        for x in (8, 10)
    )
    assert load_labels(tmp_path, aligned)[8] == "cirrhosis"
    with pytest.raises(irfail.InputError, match="give it with --positive"):
        load_labels(tmp_path, mixed)
    assert load_labels(tmp_path, mixed, positive="HCC")[8] == "HCC"
    assert load_labels(tmp_path, mixed, positive="none")[8] == "cirrhosis"


@pytest.mark.parametrize("options", [{}, {"ignore": -100}])
def test_negative_mask_values_are_unlabeled(tmp_path, options):
    mask = np.tile(np.repeat([0, -100, 1, -1], 8), (8, 1))
    assert load_labels(tmp_path, mask, **options) == {0: "0", 16: "1"}


def test_indexed_masks_with_permuted_palettes_are_rejected(tmp_path):
    for name, palette in ("a", [0, 0, 0, 255, 0, 0]), ("b", [255, 0, 0, 0, 0, 0]):
        np.save(tmp_path / f"{name}.npy", SLIDE + ord(name) / 1000)
        mask = Image.fromarray(np.uint8(np.indices((8, 32))[1] >= 16))
        mask.putpalette(palette)
        mask.save(tmp_path / f"{name}.png")
    (tmp_path / "sheet.csv").write_text("path,mask\na.npy,a.png\nb.npy,b.png")
    with pytest.raises(irfail.InputError, match=r"index 0 has the colour \(0, 0, 0\) in .* a.png"):
        irfail.load(tmp_path / "sheet.csv", tile=8)


def test_outlines_that_fit_both_the_image_and_its_reference_need_drawn_on(tmp_path):
    np.save(tmp_path / "slide.npy", SLIDE)
    Image.new("RGB", (40, 10)).save(tmp_path / "he.png")
    features = [make_feature(make_box(0, 16), "Tumor"), make_feature(make_box(16, 32), "Stroma")]
    (tmp_path / "a.geojson").write_text(json.dumps(features))
    (tmp_path / "sheet.csv").write_text("path,mask,reference\nslide.npy,a.geojson,he.png")
    with pytest.raises(irfail.InputError, match="fit both the image and its reference"):
        irfail.load(tmp_path / "sheet.csv", tile=8)
