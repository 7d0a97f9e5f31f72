"""Leaks that a cohort must prevent, and its subsets and preview."""

import io

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import irfail
from irfail.config import Config
from irfail.datasets.splits import make_splits
from irfail.datasets.store import write_store
from irfail.ingestion.external_test import append_external_test_set
from irfail.utils.names import normalize_identifier

FIELD = np.random.default_rng(0).normal(1, 0.1, (3, 64, 80)).astype(np.float32)
TILES = np.random.default_rng(1).normal(1, 0.1, (24, 3, 16, 16)).astype(np.float32)
LABELS = np.arange(24) % 2
PATIENTS = np.arange(24) // 4


@given(
    numbers=st.tuples(st.integers(0, 120), st.integers(0, 120)),
    other_numbers=st.tuples(st.integers(0, 120), st.integers(0, 120)),
    template=st.sampled_from(["P{}-{}", "p-{:03}_{:02}", "P {}.{}", "P_{:04}/{} "]),
)
def test_identifiers_are_equal_exactly_if_their_numbers_are(numbers, other_numbers, template):
    key = normalize_identifier(template.format(*numbers))
    assert key == normalize_identifier("P{}-{}".format(*numbers))
    other_key = normalize_identifier(template.format(*other_numbers))
    assert (key == other_key) == (numbers == other_numbers)


def test_patient_spellings_are_one_group_also_after_an_edit_and_in_a_test_set():
    names = [template.format(patient) for patient in range(6) for template in ["{}", "{:03}"] * 2]
    cohort = irfail.Cohort.from_arrays(TILES, LABELS, names)
    assert cohort.groups.tolist() == PATIENTS.tolist()

    test_cohort = irfail.Cohort.from_arrays(TILES[20:], LABELS[20:], ["04.0"] * 4)
    with pytest.raises(irfail.InputError, match="patient 4 is in both sources"):
        append_external_test_set(cohort[:20], test_cohort, Config())

    cohort.tiles.loc[20:, "patient"] = "0004"
    assert irfail.load(cohort).groups.tolist() == PATIENTS.clip(0, 4).tolist()


@given(
    top=st.integers(0, 15),
    left=st.integers(0, 15),
    rotation_count=st.integers(0, 3),
    is_flipped=st.booleans(),
)
def test_any_crop_and_orientation_of_a_slide_is_found(top, left, rotation_count, is_flipped):
    def cut_tiles(slide):
        return (
            slide[:, :48, :48]
            .reshape(3, 3, 16, 3, 16)
            .transpose(1, 3, 0, 2, 4)
            .reshape(9, 3, 16, 16)
        )

    copy = np.rot90(FIELD[:, top : top + 48, left : left + 48], rotation_count, (1, 2))
    x = np.concatenate([cut_tiles(FIELD), cut_tiles(copy[:, :: -1 if is_flipped else 1])])
    with pytest.raises(irfail.InputError, match="patient A.* the same (image|tissue)"):
        irfail.Cohort.from_arrays(x, LABELS[:18], [*"A" * 9, *"B" * 9])


def test_jpeg_copies_of_real_tiles_share_a_group_with_their_originals(shared_data_directory):
    originals = np.load(shared_data_directory / "idc_breast_he/tiles.npz")["x"][::8]
    copies = []
    for tile in originals[:40]:
        buffer = io.BytesIO()
        Image.fromarray(tile.transpose(2, 1, 0)).save(buffer, "JPEG", quality=95)
        copies.append(np.asarray(Image.open(buffer)).transpose(2, 0, 1))
    groups = irfail.Cohort.from_arrays(
        np.concatenate([originals, copies]), np.arange(340) % 2
    ).groups
    assert groups[:300].tolist() == list(range(300))
    assert (groups[300:] == groups[:40]).mean() >= 0.9


def test_copied_slides_stay_on_one_side_without_patients():
    x = np.concatenate([TILES, TILES[:4], TILES[4:8, :, ::-1]])
    cohort = irfail.Cohort.from_arrays(x, np.arange(32) % 2, slide=np.arange(32) // 4)
    assert cohort.groups[::4].tolist() == [0, 1, 2, 3, 4, 5, 0, 1]

    training, test = (irfail.Cohort.from_arrays(part, LABELS[:8]) for part in (x[4:12], x[24:]))
    with pytest.raises(irfail.InputError, match="tile 4, 5, 6, 7 shows tissue that is also in"):
        append_external_test_set(training, test, Config())


def test_tiles_whose_positions_overlap_stay_on_one_side():
    position = np.column_stack([np.arange(24) // 3 * 40 + np.arange(24) % 3 * 12, np.zeros(24)])
    columns = {"slide": ["a"] * 24, "position": position}
    cohort = irfail.Cohort.from_arrays(TILES, LABELS, **columns)
    assert cohort.groups.tolist() == (np.arange(24) // 3).tolist()

    leaky = irfail.Cohort.from_arrays(TILES, LABELS, split=["train"] * 20 + ["test"] * 4, **columns)
    with pytest.raises(irfail.InputError, match="tile 18, 19, 20 have the same tissue"):
        make_splits(leaky, Config(independent=True))
    with pytest.raises(irfail.InputError, match="too few groups of tiles that neither overlap"):
        make_splits(cohort[:12], Config(independent=True))


@pytest.mark.parametrize(
    "name",
    ["idc_breast_he", "rcc_desi_msi", "fda_organs_hsi", "bbbc013_translocation", "dcis_mibi"],
)
def test_real_cohort_keeps_its_patients(shared_data_directory, name):
    path = shared_data_directory / name / "tiles.npz"
    cohort = irfail.load(path)
    assert np.array_equal(cohort.groups, pd.factorize(np.load(path)["patient"])[0])
    assert len(make_splits(cohort, Config())) == 3


def test_subset_of_a_store_equals_the_cohort_of_the_same_arrays(tmp_path):
    labels = np.where(PATIENTS == 3, "rare", LABELS)
    arrays = {
        "x": TILES,
        "y": labels,
        "patient": PATIENTS,
        "mask": TILES[:, 0] > 1,
        "tile": np.arange(24),
    }
    write_store(irfail.Cohort.from_arrays(**arrays), tmp_path)
    cohort = irfail.load(tmp_path)

    subset = cohort[cohort.tiles.patient != "3"]
    expected = irfail.Cohort.from_arrays(**{k: array[PATIENTS != 3] for k, array in arrays.items()})
    assert subset.classes == ("0", "1")
    assert subset.digest == expected.digest
    assert np.array_equal(subset.x, expected.x)
    assert subset.store is None
    with pytest.raises(irfail.InputError, match="none of the 24 tiles"):
        cohort[cohort.tiles.patient == "P99"]


def test_preview_counts_each_class_and_escapes_its_name():
    labels = np.where(PATIENTS < 2, "<script>", "tumour")
    text = irfail.Cohort.from_arrays(TILES, labels, PATIENTS)._repr_html_()
    rows = BeautifulSoup(text, "html.parser").select("tr")[1:]
    cells = [[cell.text for cell in row.select("td")[:3]] for row in rows]
    assert cells == [["<script>", "8", "2"], ["tumour", "16", "4"]]
    assert "<script>" not in text


def test_few_slides_of_one_class_each_are_not_split_by_tile():
    slides = np.arange(24) // 6
    cohort = irfail.Cohort.from_arrays(TILES, slides % 2, slide=slides)
    with pytest.raises(irfail.InputError, match="4 slides of one class each"):
        make_splits(cohort, Config(independent=True))

    slides = np.arange(24) // 5
    cohort = irfail.Cohort.from_arrays(TILES, slides % 2, slide=slides)
    for split in make_splits(cohort, Config(independent=True, group_by="slide", folds=2)):
        assert set(slides[split.train]).isdisjoint(slides[split.test])
