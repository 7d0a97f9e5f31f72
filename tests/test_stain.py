"""Virtual staining of new slides with a saved model."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch

import irfail
from irfail.cli import main
from irfail.measures.artifacts import simulate_artifact


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("trained")
    irfail.train(
        "phantom:tiles=280,tile=32",
        out=output_directory,
        method="virtual",
        steps=100,
        evaluate=False,
    )
    return output_directory / "model"


@pytest.fixture(scope="module")
def narrow_slide():
    return irfail.phantom(tiles=2, patients=1, tile=128).x[0, :, :13]


def test_sliding_windows_match_one_pass_over_the_slide(model_directory, tmp_path):
    cohort = irfail.phantom(tiles=2, patients=1, tile=512, seed=1)
    slide = np.concatenate(cohort.x, 2)[:, :301, :731]
    reference = np.concatenate(cohort.images["reference"].pixels, 2)[:, :301, :731]
    np.save(tmp_path / "slide.npy", slide)
    options = ["--out", tmp_path / "out", "--axes", "bands_first"]
    assert main(list(map(str, ["stain", model_directory, tmp_path / "slide.npy", *options]))) == 0
    with tifffile.TiffFile(tmp_path / "out" / "slide_npy.ome.tif") as tiff:
        stained = tiff.asarray().transpose(2, 0, 1).astype(int)
        assert tiff.is_ome
        assert 'PhysicalSizeX="4.0"' in tiff.ome_metadata

    model = irfail.load_model(model_directory)
    stainer = model.method.stainer
    x = model.standardise(torch.from_numpy(slide)[None])
    expected = stainer.convert_to_uint8(stainer(x))[0].numpy()
    assert stained.shape == reference.shape
    is_stained = (stained < 255).any(0)
    brightness = slide.mean(0)
    assert is_stained[brightness > np.median(brightness)].mean() > 0.97
    assert np.abs(np.where(is_stained, stained - expected, 0)).mean((0, 1)).max() < 1.5
    assert np.corrcoef(stained[1][is_stained], reference[1][is_stained])[0, 1] > 0.6


def test_glass_and_blurred_tissue_stay_white(model_directory, tmp_path):
    tiles = irfail.phantom(tiles=36, patients=1, tile=32, seed=1).x
    slide = np.block([list(row) for row in np.split(tiles, 6)])
    slide[:, :, :64] = simulate_artifact(slide[None, :, :, :64], "glass")[0]
    slide[:, :64, 128:] = simulate_artifact(slide[None, :, :64, 128:], "blur")[0]
    np.save(tmp_path / "slide.npy", slide)
    (path,) = irfail.stain(
        model_directory, tmp_path / "slide.npy", out=tmp_path / "out", axes="bands_first"
    )
    is_white = (tifffile.imread(path) == 255).all(2)
    assert is_white[:, :56].all()
    assert is_white[:64, 128:].all()
    assert is_white[64:, 64:].mean() < 0.25
    tiles = pd.read_csv(tmp_path / "out" / "tiles.csv")
    assert set(tiles.query("x >= 128 and y < 64").status) == {"unfamiliar"}


def test_tiled_cohort_is_written_as_pages_of_one_file(model_directory, tmp_path):
    cohort = irfail.phantom(tiles=6, patients=1, tile=32)
    (path,) = irfail.stain(model_directory, cohort, out=tmp_path)
    assert tifffile.imread(path).shape == (6, 32, 32, 3)


def test_model_without_a_stainer_is_rejected_before_writing(tiny_cohort, tmp_path):
    model = irfail.train(tiny_cohort, out=tmp_path, method="baseline", steps=2, evaluate=False)
    with pytest.raises(irfail.InputError, match="'baseline'.* has no stainer"):
        irfail.stain(model, tiny_cohort, out=tmp_path / "stained")
    assert not (tmp_path / "stained").exists()


def test_training_a_stainer_requires_reference_images(tiny_cohort, tmp_path):
    cohort = irfail.Cohort.from_arrays(tiny_cohort.x, tiny_cohort.y, tiny_cohort.groups)
    with pytest.raises(irfail.InputError, match="needs a reference"):
        irfail.train(cohort, out=tmp_path, method="virtual")


def test_missing_perceptual_weights_are_named(tiny_cohort, tmp_path):
    with pytest.raises(irfail.InputError, match="model.safetensors"):
        irfail.train(tiny_cohort, out=tmp_path, method="virtual", perceptual=str(tmp_path))


def test_slide_narrower_than_a_tile_is_stained(model_directory, narrow_slide, tmp_path):
    slide_path = tmp_path / "slide.npy"
    np.save(slide_path, narrow_slide)
    (path,) = irfail.stain(model_directory, slide_path, out=tmp_path / "out", axes="bands_first")
    assert tifffile.imread(path).shape == (13, 128, 3)


@pytest.mark.parametrize("factor", [1000, 0.01, 0])
def test_slide_in_other_units_is_rejected(factor, model_directory, narrow_slide, tmp_path):
    slide_path = tmp_path / "slide.npy"
    np.save(slide_path, factor * narrow_slide)
    with pytest.raises(irfail.InputError, match="check the units"):
        irfail.stain(model_directory, slide_path, out=tmp_path / "out", axes="bands_first")
    assert not list(tmp_path.glob("out/*.tif"))


@pytest.mark.parametrize("white_level", [1, 65535])
def test_colors_do_not_depend_on_the_reference_bit_depth(white_level, tiny_cohort, tmp_path):
    reference = tiny_cohort.images["reference"].pixels
    cohort = irfail.Cohort.from_arrays(
        tiny_cohort.x, tiny_cohort.y, tiny_cohort.groups, reference=reference / 255 * white_level
    )
    model = irfail.train(cohort, out=tmp_path, method="virtual", steps=5, evaluate=False)
    (path,) = irfail.stain(model, cohort, out=tmp_path / "stained")
    assert np.allclose(tifffile.imread(path).mean((0, 1, 2)), reference.mean((0, 2, 3)), atol=12)
