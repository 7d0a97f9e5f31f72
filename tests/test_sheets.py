"""Sheets, class directories and archives: every row is read, or the source is rejected."""

import csv
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.datasets.splits import make_splits
from irfail.utils.spreadsheet import read_sheet

HEADER = ["path", "patient", "label"]
ROWS = [[f"{index}.npy", f"P{index // 2}", ["benign", "tumour"][index % 2]] for index in range(12)]


@pytest.fixture(scope="module")
def tile_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiles")
    for index, tile in enumerate(np.random.default_rng(0).uniform(1, 2, (12, 2, 8, 8))):
        np.save(directory / f"{index}.npy", tile)
    return directory


def write_csv(directory, rows):
    text = "\n".join(",".join(map(str, row)) for row in rows)
    (directory / "sheet.csv").write_text(text, encoding="utf-8")
    return directory / "sheet.csv"


def write_workbook(directory, rows_by_tab):
    workbook = openpyxl.Workbook(write_only=True)
    for name, rows in rows_by_tab.items():
        tab = workbook.create_sheet(name)
        for row in rows:
            tab.append(row)
    workbook.save(directory / "sheet.xlsx")
    return directory / "sheet.xlsx"


def replace_column(index, values):
    """Return `ROWS` with the column at `index` filled with repetitions of `values`."""
    return [
        [*row[:index], values[number % len(values)], *row[index + 1 :]]
        for number, row in enumerate(ROWS)
    ]


@given(
    cells=st.lists(
        st.text('aé肿≥ ,;\t"|\n#0', max_size=8) | st.sampled_from(["path", "Path", "label", "NA"]),
        min_size=1,
        max_size=6,
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    line_end=st.sampled_from(["\n", "\r\n"]),
)
def test_any_text_survives_any_dialect(tile_directory, cells, separator, encoding, line_end):
    path = tile_directory / "dialect.csv"
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=separator, lineterminator=line_end)
        writer.writerow(["path", "label", "note"])
        writer.writerows([f"{index}.npy", "a", text] for index, text in enumerate(cells))
    assert read_sheet(path).note.tolist() == [text.strip() for text in cells]


@given(st.sets(st.integers(0, 10), min_size=1), st.sampled_from(['"odd', '"', '5"']))
def test_stray_quotes_never_hide_a_row(tile_directory, row_indices, note):
    rows = [[*row, note if index in row_indices else ""] for index, row in enumerate(ROWS)]
    try:
        table = read_sheet(write_csv(tile_directory, [[*HEADER, "note"], *rows]))
    except irfail.InputError as error:
        assert f"row {min(row_indices) + 2}: a quote opens a cell" in str(error)
    else:
        assert table.path.tolist() == [row[0] for row in ROWS]


def test_every_tab_with_a_header_is_read(tile_directory):
    tabs = {
        "Read me": [["Prostate cohort"]],
        "train": [HEADER, *ROWS[:8]],
        "test": [row[::-1] for row in [HEADER, *ROWS[8:]]],
    }
    cohort = irfail.load(write_workbook(tile_directory, tabs))
    assert cohort.tiles[["tile", "patient", "label"]].to_numpy().tolist() == ROWS
    (split,) = make_splits(cohort, Config())
    assert split.test.tolist() == [8, 9, 10, 11]


@pytest.mark.parametrize(
    ("name", "rows", "message"),
    [
        ("Excluded", [HEADER, *ROWS[8:]], "tab 'Excluded' .* may not belong to the cohort"),
        ("B", ROWS[8:], "tab 'B' lists files, but has no column named 'path'"),
        ("B", [HEADER, ["8.npy", "", "benign"]], "row 2 of tab 'B': there is no value"),
    ],
)
def test_ambiguous_second_tab_is_rejected(tile_directory, name, rows, message):
    with pytest.raises(irfail.InputError, match=message):
        irfail.load(write_workbook(tile_directory, {"A": [HEADER, *ROWS[:8]], name: rows}))


@pytest.mark.parametrize("name", ["PatientID", "case_id", "Subject", "Donor No."])
def test_patient_column_is_recognized_by_its_synonyms(tile_directory, name):
    cohort = irfail.load(write_csv(tile_directory, [["path", name, "label"], *ROWS]))
    assert cohort.groups.tolist() == np.arange(6).repeat(2).tolist()


def test_missing_patient_error_lists_the_other_columns(tile_directory, tmp_path, capsys):
    sheet = write_csv(tile_directory, [["path", "Studiennummer", "label"], *ROWS])
    assert main(["diagnose", str(sheet), "--out", str(tmp_path)]) == 2
    assert "columns studiennummer names them, rename it" in capsys.readouterr().err


def test_spellings_of_a_class_are_one_class(tile_directory):
    rows = replace_column(2, ["0", "1", "0.0", "1.0"])
    cohort = irfail.load(write_csv(tile_directory, [HEADER, *rows]))
    assert cohort.classes == ("0", "1")
    assert cohort.y.tolist() == [0, 1] * 6


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        (2, ["benign", "tumour", "NA"], "rows 4, 7, 10, 13: .* marker such as NA"),
        (2, ["benign", "tumour", "tumuor"], "two spellings of one class"),
        (2, ["0", "1", "FALSE", "TRUE"], "two spellings of one class"),
        (1, [*"abcdefghijk", "unknown"], "row 13: there is no value for 'patient'"),
        (0, ["0.npy"], "0.npy is also in row 2"),
    ],
)
def test_ambiguous_cells_are_rejected(tile_directory, column, values, message):
    with pytest.raises(irfail.InputError, match=message):
        irfail.load(write_csv(tile_directory, [HEADER, *replace_column(column, values)]))


def test_split_directories_give_the_split_and_their_subdirectories_the_classes(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), np.uint8)
    for index, image in enumerate(images):
        directory = tmp_path / ["test", "train"][index > 1] / ["benign", "tumour"][index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.{'bmp' if index > 5 else 'png'}")
    cohort = irfail.load(tmp_path)
    assert cohort.tiles.label.value_counts().to_dict() == {"benign": 4, "tumour": 4}
    (split,) = make_splits(cohort, Config(independent=True))
    assert cohort.tiles.tile[split.test].tolist() == ["test/benign/0.png", "test/tumour/1.png"]


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        (b'<row r="13"', b'<row r="999999999999"', "exceeds 1,048,576 rows"),
        (b"<sheetData>", b"<sheetData>" + b" " * 2**24, "expands to"),
    ],
    ids=["row number", "compression"],
)
def test_small_workbook_that_claims_a_huge_size_is_rejected(tmp_path, old_text, new_text, message):
    with (
        zipfile.ZipFile(write_workbook(tmp_path, {"A": [HEADER, *ROWS]})) as original,
        zipfile.ZipFile(tmp_path / "huge.xlsx", "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in original.namelist():
            archive.writestr(name, original.read(name).replace(old_text, new_text))
    with pytest.raises(irfail.InputError, match=message):
        irfail.load(tmp_path / "huge.xlsx")
