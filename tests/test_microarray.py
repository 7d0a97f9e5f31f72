"""A realistic microarray: full spectra with baseline drift, annotated on a larger, rotated H&E."""

import json
from itertools import product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import shapely
from conftest import read_run_summary
from PIL import Image
from scipy.interpolate import make_interp_spline
from shapely.geometry import mapping, shape
from spectral.io import envi

import irfail
from irfail.cli import main
from irfail.synthetic.rendering import WAVENUMBERS

TILE_SIZE = 16
CELL_TILE_COUNT = 10  # tiles along each side of the square cell around a core
CELL_SIZE = CELL_TILE_COUNT * TILE_SIZE
TILES_PER_CORE = (CELL_TILE_COUNT - 2) ** 2  # before the core is cut to a disc
CORE_RADIUS = 4.52 * TILE_SIZE
FULL_WAVENUMBERS = np.union1d(np.arange(1000, 1801, 10), WAVENUMBERS)
REFERENCE_SCALE = 2.5
REFERENCE_ANGLE = np.radians(25)
REFERENCE_MARGIN = 40
GLASS_INTENSITY = 244


def run_main(*arguments):
    return main(list(map(str, arguments)))


def make_feature(geometry, **properties):
    return {"type": "Feature", "geometry": mapping(geometry), "properties": properties}


def arrange_cores(phantom, row_count, column_count, rng):
    """Arrange the phantom's tiles in a grid of round cores, in the coordinates of the IR image."""
    image_size = (row_count * CELL_SIZE, column_count * CELL_SIZE)
    slide = SimpleNamespace(
        bands=np.zeros((*image_size, len(WAVENUMBERS)), np.float32),
        stain=np.full((*image_size, 3), GLASS_INTENSITY, np.uint8),
        cores={},
        patients={},
        tile_boxes={"benign": [], "tumour": []},
    )
    for core_index, cell_index in enumerate(rng.permutation(row_count * column_count)):
        row, column = divmod(cell_index, column_count)
        name = f"{'ABCDEFG'[row]}-{column + 1}"
        center = shapely.Point((column + 0.5) * CELL_SIZE, (row + 0.5) * CELL_SIZE)
        disc = center.buffer(CORE_RADIUS, quad_segs=64)
        indices = core_index * TILES_PER_CORE + np.arange(TILES_PER_CORE)
        slide.cores[name] = disc
        slide.patients[name] = phantom.tiles.patient[indices[0]]

        indices_by_class = indices[np.argsort(phantom.y[indices])]
        positions = product(range(1, CELL_TILE_COUNT - 1), repeat=2)
        for index, (tile_row, tile_column) in zip(indices_by_class, positions, strict=True):
            top = row * CELL_SIZE + tile_row * TILE_SIZE
            left = column * CELL_SIZE + tile_column * TILE_SIZE
            box = shapely.box(left, top, left + TILE_SIZE, top + TILE_SIZE)
            if disc.contains(box.centroid):
                window = np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
                slide.bands[window] = phantom.x[index].transpose(1, 2, 0)
                slide.stain[window] = phantom.images["reference"].pixels[index].transpose(1, 2, 0)
                slide.tile_boxes[phantom.classes[phantom.y[index]]].append(box)
    return slide


def write_full_spectra(path, bands, rng):
    """Interpolate `(H, W, 10)` bands to full spectra, and add drift that hides their structure."""
    knots = [FULL_WAVENUMBERS[0], *WAVENUMBERS, FULL_WAVENUMBERS[-1]]
    weights = make_interp_spline(knots, np.eye(12)[:, 1:-1], 1)(FULL_WAVENUMBERS)
    cube = bands @ weights.T.astype(np.float32)
    offset, slope = rng.uniform(0, 0.05, (2, *bands.shape[:2], 1)).astype(np.float32)
    cube += offset + slope * np.float32((FULL_WAVENUMBERS - 1000) / 800)
    header = {"wavelength": list(FULL_WAVENUMBERS), "pixel size": [4, 4, "units=Micrometers"]}
    envi.save_image(str(path), cube, ext=".dat", metadata=header)


def write_reference(directory, stain):
    """Write the scaled, rotated H&E and its landmarks. Return the IR-to-H&E point mapping."""
    height, width, _ = stain.shape
    cosine, sine = np.cos(REFERENCE_ANGLE), np.sin(REFERENCE_ANGLE)
    matrix = REFERENCE_SCALE * np.array([[cosine, -sine], [sine, cosine]])
    corners = np.array([[0, 0], [width, 0], [width, height], [0, height]])
    offset = REFERENCE_MARGIN - (corners @ matrix.T).min(0)

    def to_reference(points):
        return points @ matrix.T + offset

    inverse = np.linalg.inv(matrix)
    reference = Image.fromarray(stain).transform(
        (to_reference(corners).max(0) + REFERENCE_MARGIN).astype(int).tolist(),
        Image.Transform.AFFINE,
        np.column_stack([inverse, -inverse @ offset]).ravel(),
        Image.Resampling.BILINEAR,
        fillcolor=(GLASS_INTENSITY,) * 3,
    )
    reference.save(directory / "he.png", compress_level=1)
    landmarks = pd.DataFrame(
        np.hstack([corners, to_reference(corners)]),
        columns=["x", "y", "reference_x", "reference_y"],
    )
    landmarks.to_csv(directory / "landmarks.csv", index=False)
    return to_reference


def write_microarray(directory, row_count, column_count, *, seed, contrast=1):
    """Write one slide with two cores per patient. Return its sheet and the H&E's annotations."""
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    core_count = row_count * column_count
    phantom = irfail.phantom(
        tiles=core_count * TILES_PER_CORE,
        patients=core_count // 2,
        tile=TILE_SIZE,
        seed=seed,
        contrast=contrast,
    )
    slide = arrange_cores(phantom, row_count, column_count, rng)
    write_full_spectra(directory / "ir.hdr", slide.bands, rng)
    to_reference = write_reference(directory, slide.stain)

    cores = {name: shapely.transform(disc, to_reference) for name, disc in slide.cores.items()}
    classes = {
        name: shapely.transform(shapely.union_all(boxes), to_reference)
        for name, boxes in slide.tile_boxes.items()
    }
    features = [make_feature(disc, objectType="tmaCore", name=name) for name, disc in cores.items()]
    features += [
        make_feature(outline, objectType="annotation", classification={"name": name})
        for name, outline in classes.items()
    ]
    collection = {"type": "FeatureCollection", "features": features}
    (directory / "he.geojson").write_text(json.dumps(collection))

    table = pd.DataFrame({"region": list(cores)}).assign(
        patient=[f"{seed}-{patient}" for patient in slide.patients.values()],
        path="ir.hdr",
        reference="he.png",
        mask="he.geojson",
        drawn_on="reference",
        landmarks="landmarks.csv",
    )
    table.to_csv(directory / "cohort.csv", index=False)
    return SimpleNamespace(
        sheet=directory / "cohort.csv", table=table, cores=cores, classes=classes
    )


def test_microarray_is_ingested_diagnosed_and_predicted_in_reference_coordinates(tmp_path):
    training = write_microarray(tmp_path / "training", 4, 6, seed=1)
    store = tmp_path / "store"
    bands = ",".join(map(str, WAVENUMBERS))
    options = ["--tile", TILE_SIZE, "--preprocess", "baseline linear", "--bands", bands]
    assert run_main("ingest", training.sheet, "--out", store, *options) == 0
    tiles = irfail.load(store).tiles
    expected_patients = dict(zip(training.table.region, training.table.patient, strict=True))
    assert dict(zip(tiles.region, tiles.patient, strict=True)) == expected_patients

    assert run_main("diagnose", store, "--out", tmp_path / "run") == 0
    summary = read_run_summary(tmp_path / "run")
    assert summary["verdict"] == "collapsed"
    assert summary["n_patients"] == 12

    new = write_microarray(tmp_path / "new", 2, 4, seed=2)
    output_directory = tmp_path / "prediction"
    assert run_main("train", store, "--out", tmp_path / "final", "--no-evaluate") == 0
    assert run_main("predict", tmp_path / "final/model", new.sheet, "--out", output_directory) == 0
    (map_path,) = output_directory.glob("maps/*.geojson")
    is_correct = []
    predicted_regions = set()
    for feature in json.loads(map_path.read_text())["features"]:
        square = shape(feature["geometry"])
        region = feature["properties"]["metadata"]["region"]
        assert square.area == pytest.approx((REFERENCE_SCALE * TILE_SIZE) ** 2, rel=0.01)
        assert new.cores[region].buffer(REFERENCE_SCALE).contains(square)
        predicted_regions.add(region)
        if classification := feature["properties"].get("classification"):
            is_correct.append(new.classes[classification["name"]].contains(square.centroid))
    scores = json.loads((output_directory / "prediction.json").read_text())["scores"]
    assert predicted_regions == set(new.cores)
    assert scores["n_patients"] == 4
    assert scores["n_unclassified"] < 0.1 * len(is_correct)
    assert scores["accuracy"]["mean"] == pytest.approx(np.mean(is_correct))
    assert np.mean(is_correct) > 0.85


@pytest.fixture(scope="module")
def microarray(tmp_path_factory):
    return write_microarray(tmp_path_factory.mktemp("microarray"), 1, 4, seed=3, contrast=20)


def load_table(microarray, table, **options):
    """Load `table` as a sheet in the microarray's directory."""
    sheet = microarray.sheet.with_name("changed.csv")
    table.to_csv(sheet, index=False)
    return irfail.load(sheet, tile=TILE_SIZE, **options)


def test_rotated_reference_is_registered_to_the_pixel(microarray):
    cohort = load_table(microarray, microarray.table, preprocess="baseline linear", bands=["1081"])
    phantom = irfail.phantom(tiles=256, patients=2, tile=TILE_SIZE, seed=3, contrast=20)
    indices = [np.abs(phantom.x[:, :1] - tile).max((1, 2, 3)).argmin() for tile in cohort.x]
    assert np.allclose(cohort.x, phantom.x[indices, :1], atol=1e-5)

    actual = cohort.images["reference"].pixels.astype(float)
    expected = phantom.images["reference"].pixels[indices]
    unshifted_error, *shifted_errors = (
        np.abs(np.roll(actual, shift, (2, 3)) - expected).mean()
        for shift in ((0, 0), (0, 1), (1, 0))
    )
    assert unshifted_error < min(shifted_errors) / 2


def test_transform_gives_the_same_tiles_as_its_landmarks(microarray):
    points = pd.read_csv(microarray.sheet.with_name("landmarks.csv")).assign(one=1)
    matrix = np.linalg.lstsq(points[["reference_x", "reference_y", "one"]], points[["x", "y"]])[0]
    table = microarray.table.drop(columns="landmarks").assign(transform=str(matrix.T.tolist()))
    expected = load_table(microarray, microarray.table)
    assert np.array_equal(load_table(microarray, table).x, expected.x)


def test_tiles_stay_inside_box_regions(microarray):
    table = pd.DataFrame(
        {"region": ["20 20 100 70", "180 30 64 64"], "patient": ["a", "b"], "label": ["u", "v"]}
    ).assign(path="ir.hdr")
    positions = load_table(microarray, table).tiles.groupby("patient")[["x", "y"]]
    assert (positions.min().to_numpy() >= [[20, 20], [180, 30]]).all()
    assert (positions.max().to_numpy() + TILE_SIZE <= [[120, 90], [244, 94]]).all()
    assert positions.size()["b"] == 16


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"region": "A-1"}, "overlaps .* under another patient, which leaks"),
        ({"region": ["A-1", "A-2", "A-3", "Z-9"]}, "no objects named Z-9"),
        ({"drawn_on": ""}, "rows 2, 3, 4, 5: .* which image the annotations were drawn on"),
        ({"drawn_on": "image"}, "drawn_on"),
        ({"landmarks": ""}, "place it with 'landmarks' or a 'transform'"),
    ],
)
def test_sheet_that_would_misplace_a_core_is_rejected(microarray, columns, message):
    with pytest.raises(irfail.InputError, match=message):
        load_table(microarray, microarray.table.assign(**columns))


def test_polygons_on_background_are_rejected(microarray):
    features = [
        make_feature(shapely.box(0, top, 640, top + 14), classification={"name": name})
        for top, name in ((0, "benign"), (146, "tumour"))
    ]
    microarray.sheet.with_name("glass.geojson").write_text(json.dumps(features))
    table = pd.DataFrame([{"path": "ir.hdr", "patient": "a", "mask": "glass.geojson"}])
    with pytest.raises(irfail.InputError, match="mostly miss the tissue: 0%"):
        load_table(microarray, table)
