"""Cached stores and saved runs are never stale, and survive other commands, failures and moves."""

import errno
import gc
import importlib
import json
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
from conftest import read_result_files

import irfail
from irfail.cli import main
from irfail.config import Config
from irfail.evaluation.cross_validation import CrossValidation, make_folds
from irfail.ingestion.store_cache import evict_stores, get_store_cache_directory, list_cached_stores
from irfail.methods.baseline import BASELINE
from irfail.methods.registry import make_tuned_spec
from irfail.reporting.run_directory import reopen_cohort, reopen_cross_validation
from irfail.scheduling.aggregation import compute_study_id
from irfail.scheduling.job_graph import StudyPlan
from irfail.scheduling.worker import open_cross_validation
from irfail.utils.files import write_json

STORED = Path(__file__).parent / "stored"
DIAGNOSIS_OPTIONS = {"steps": 1, "folds": 2, "repeats": 1, "cue_tiles": 2, "device": "cpu"}


def write_cohort(directory, seed=0):
    """Write six slides of 2 x 4 tiles of 16 px, and return the path of their sheet."""
    directory.mkdir(parents=True)
    rng = np.random.default_rng(seed)
    lines = ["path,patient,label"]
    for index in range(6):
        np.save(directory / f"{index}.npy", rng.normal(1, 0.1, (3, 32, 64)).astype("f4"))
        lines.append(f"{index}.npy,P{index},{index % 2}")
    (directory / "cohort.csv").write_text("\n".join(lines))
    return directory / "cohort.csv"


def list_cached_sources():
    return [Path(store.source).parent.name for store in list_cached_stores()]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IRFAIL_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def sheet(tmp_path):
    return write_cohort(tmp_path / "first")


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """A function that writes modules by name, and forgets them as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write_and_unload(**sources):
        for name, text in sources.items():
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()

    return write_and_unload


def test_store_is_shared_by_sheet_names_and_spellings_and_survives_chmod(sheet):
    store = irfail.load(sheet, tile=16).store
    (sheet.parent / "0.npy").chmod(0o600)
    copy = shutil.copy(sheet, sheet.with_name("copy.csv"))
    for source in sheet, copy, sheet.parent / ".." / "first" / "cohort.csv":
        cohort = irfail.load(source, tile=16)
        assert cohort.store == store
        assert Path(cohort.source).samefile(source)
    assert len(list_cached_stores()) == 1


def test_outdated_store_is_evicted_only_once_it_is_unused(sheet, tmp_path):
    cohort = irfail.load(sheet, tile=16)
    store = cohort.store
    np.save(sheet.parent / "0.npy", 2 * np.load(sheet.parent / "0.npy"))
    assert irfail.load(sheet, tile=16).store != store
    assert irfail.load(store).digest == cohort.digest

    del cohort
    gc.collect()
    irfail.load(write_cohort(tmp_path / "second"), tile=16)
    assert not store.exists()
    assert list_cached_sources() == ["first", "second"]


def test_least_recently_used_store_is_evicted_at_the_limit(sheet, tmp_path, monkeypatch):
    irfail.load(sheet, tile=16)
    monkeypatch.setenv("IRFAIL_CACHE_GB", str(2.5 * list_cached_stores()[0].byte_count / 1e9))
    third_sheet = write_cohort(tmp_path / "third", 2)
    for source in write_cohort(tmp_path / "second", 1), sheet, third_sheet:
        irfail.load(source, tile=16)
        gc.collect()
    assert sorted(list_cached_sources()) == ["first", "third"]


def test_cache_command_lists_stores_and_clears_the_unused_ones(sheet, tmp_path, capsys):
    cohort = irfail.load(sheet, tile=16)
    irfail.load(write_cohort(tmp_path / "second"), tile=16)
    gc.collect()
    user_file = cohort.store.parent / "notes" / "keep.txt"
    user_file.parent.mkdir()
    user_file.touch()

    assert main(["cache", "info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "Stores: 2"
    assert [line.endswith(str(sheet)) for line in lines if "in use" in line] == [True]

    assert main(["cache", "clear"]) == 0
    assert "Stores deleted: 1" in capsys.readouterr().out
    assert list_cached_sources() == ["first"]
    assert user_file.exists()


def test_store_of_an_earlier_format_is_evicted_only_at_the_limit(sheet, tmp_path):
    old_store = shutil.copytree(STORED / "store-2", get_store_cache_directory() / (16 * "a"))
    irfail.load(sheet, tile=16)
    assert (old_store / "store.json").exists()
    evict_stores(0)
    assert not old_store.exists()


@pytest.mark.skipif(sys.platform == "win32", reason="flock is a POSIX call")
def test_concurrent_ingests_without_flock_write_one_correct_store(sheet, tmp_path):
    expected = irfail.load(sheet, tile=16)
    with (
        patch.dict(os.environ, IRFAIL_CACHE=str(tmp_path / "no_flock")),
        patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "not implemented")),
        ThreadPoolExecutor(3) as executor,
    ):
        cohorts = list(executor.map(lambda _: irfail.load(sheet, tile=16), range(3)))
    for cohort in cohorts:
        assert np.array_equal(cohort.x, expected.x)
        assert (cohort.store / "primary.bin").stat().st_size == expected.x.nbytes


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX resource limits")
def test_full_disk_is_not_blamed_on_a_slide_and_the_ingest_resumes(sheet, tmp_path, capsys):
    import resource

    arguments = ["ingest", str(sheet), "--tile", "16", "--out", str(tmp_path / "store")]
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))  # The third slide exceeds it.
    try:
        exit_status = main(arguments)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    message = capsys.readouterr().err
    assert exit_status == 1
    assert "store cannot be written" in message
    assert ".npy" not in message
    assert main(arguments) == 0
    assert irfail.load(tmp_path / "store").digest == irfail.load(sheet, tile=16).digest


def test_editing_a_module_that_a_step_imports_rebuilds_the_store(sheet, write_module):
    step = "import lab_gain\ndef scale(spectra, wavenumbers):\n    return spectra * lab_gain.GAIN"
    means = []
    for gain in 1, 100:
        write_module(lab_scaling=step, lab_gain=f"GAIN = {gain}")
        means.append(irfail.load(sheet, tile=16, preprocess="lab_scaling:scale").x.mean())
    assert means == pytest.approx([1, 100], rel=0.01)


def test_model_key_covers_patients_and_imported_code_but_not_threads(
    tiny_cohort, write_module, tmp_path
):
    fold = make_folds(tiny_cohort, Config(threads=1), tmp_path).first_fold

    def compute_key(cohort=tiny_cohort, spec=BASELINE, threads=1):
        folds = CrossValidation.from_splits(cohort, Config(threads=threads), [fold.split], tmp_path)
        return folds.first_fold.get_model_key(spec)

    assert compute_key(threads=4) == compute_key()
    tiles = tiny_cohort.tiles.copy()
    first, second = tiles.patient[fold.split.inner_train].unique()[:2]
    tiles["patient"] = tiles.patient.replace(first, second)
    assert compute_key(replace(tiny_cohort, tiles=tiles)) != compute_key()

    method = "import irfail, lab_sign\nclass Signed(irfail.Method): pass"
    keys = []
    for sign in 1, -1, 1:
        write_module(lab_method=method, lab_sign=f"SIGN = {sign}")
        keys.append(compute_key(spec=make_tuned_spec("lab_method:Signed", Config())))
    assert keys[0] == keys[2] != keys[1]


def test_study_records_its_own_sheet_when_the_store_is_shared(sheet, tmp_path):
    irfail.load(sheet, tile=16)
    copy = shutil.copy(sheet, sheet.with_name("copy.csv"))
    with (
        patch("irfail.commands.study.run_locally"),
        patch("irfail.commands.study.aggregate_study", open_cross_validation),
    ):
        folds = irfail.study(copy, out=tmp_path / "study", sections="data", tile=16)
    assert folds.cohort.source == str(copy)


def test_study_id_covers_the_code_of_cues_and_the_names_of_images(write_module, tmp_path):
    def compute_id(factor, primary_name="IR"):
        write_module(lab_cue=f"def scale(x):\n    return {factor} * x")
        config = Config(cues={"scaled": "lab_cue:scale"}, primary_name=primary_name)
        return compute_study_id(StudyPlan(tmp_path, tmp_path, "digest", config, ("data",)))

    assert compute_id(2) == compute_id(2)
    assert len({compute_id(2), compute_id(3), compute_id(2, "Raman")}) == 3


def test_stored_runs_reopen_on_their_own_tiles(tmp_path):
    with pytest.raises(irfail.InputError, match="has changed since"):  # Its phantom differs.
        reopen_cohort(STORED / "run-1")
    cohort, _, manifest = reopen_cohort(STORED / "run-2")
    assert list(cohort.images) == ["primary", "reference"]

    # An inspection of format 2 has no store, and its digest omits the reference images.
    inspected_cohort = replace(cohort, images={"primary": cohort.images["primary"]})
    write_json(tmp_path / "config.json", manifest | {"cohort": inspected_cohort.digest})
    assert list(reopen_cohort(tmp_path)[0].images) == ["primary"]


def test_store_that_is_opened_by_its_path_is_not_evicted(sheet):
    cohort = irfail.load(irfail.load(sheet, tile=16).store)
    gc.collect()
    assert not evict_stores(0)
    assert cohort.store.exists()


def test_run_survives_a_failed_rerun_and_a_move_with_its_source(tmp_path):
    sheet = write_cohort(tmp_path / "cluster" / "data")
    run_directory = tmp_path / "cluster" / "runs" / "first"
    cohort = irfail.load(sheet, tile=16)
    result = irfail.diagnose(cohort, out=run_directory, **DIAGNOSIS_OPTIONS)
    expected_files = read_result_files(run_directory)

    disk_full = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with (
        patch("irfail.reporting.run_directory.write_text", disk_full),
        pytest.raises(OSError, match="cannot be written.*No space left"),
    ):
        irfail.diagnose(cohort, out=run_directory, **DIAGNOSIS_OPTIONS | {"seed": 1})
    assert read_result_files(run_directory) == expected_files
    assert irfail.load_run(run_directory).summary["settings"]["seed"] == 0

    shutil.rmtree(tmp_path / "cache")
    shutil.move(tmp_path / "cluster", tmp_path / "laptop")
    reopened = reopen_cross_validation(tmp_path / "laptop" / "runs" / "first")
    assert np.array_equal(reopened.cohort.x, cohort.x)
    assert all(fold.is_fitted(BASELINE) for fold in reopened)
    expected = result.cross_validation.splits
    assert [split.test.tolist() for split in reopened.splits] == [s.test.tolist() for s in expected]

    # With other splits, the stored model of each fold has trained on that fold's test tiles.
    with patch("irfail.evaluation.cross_validation.make_splits", return_value=expected[::-1]):
        reopened = reopen_cross_validation(tmp_path / "laptop" / "runs" / "first")
    assert not any(fold.is_fitted(BASELINE) for fold in reopened)

    shutil.rmtree(tmp_path / "laptop" / "data")
    with pytest.raises(irfail.InputError, match="was not moved together with the run"):
        reopen_cross_validation(tmp_path / "laptop" / "runs" / "first")


def test_run_of_format_2_reopens_although_its_npz_has_keys_that_it_did_not_read(tmp_path):
    phantom = irfail.phantom(tiles=48, patients=6, tile=8)
    arrays = {"x": phantom.x, "y": phantom.y, "patient": phantom.groups}
    path = tmp_path / "tiles.npz"
    np.savez(path, **arrays)
    result = irfail.diagnose(path, out=tmp_path / "run", **DIAGNOSIS_OPTIONS)
    manifest_path = tmp_path / "run" / "config.json"
    manifest = json.loads(manifest_path.read_bytes())
    manifest["settings"]["seed"] = 5  # stands for a change in how the splits are drawn
    manifest_path.write_text(json.dumps(manifest | {"version": 2}), encoding="utf-8")

    np.savez(path, **arrays, core=np.arange(48) // 4)
    reopened = reopen_cross_validation(tmp_path / "run")
    for fold, expected in zip(reopened, result.cross_validation, strict=True):
        assert np.array_equal(fold.split.test, expected.split.test)
        assert fold.is_fitted(BASELINE)
    np.savez(path, **arrays | {"x": phantom.x + 1})
    with pytest.raises(irfail.InputError, match="has changed since"):
        reopen_cross_validation(tmp_path / "run")


def test_phantom_run_reopens_where_the_phantom_is_rounded_differently(tmp_path):
    irfail.diagnose("phantom:tiles=48,patients=6,tile=16", out=tmp_path / "a", **DIAGNOSIS_OPTIONS)
    with patch("irfail.synthetic.rendering.DETECTOR_NOISE", 5.0001e-4):
        cohort = reopen_cross_validation(tmp_path / "a").cohort
    assert cohort.digest != irfail.phantom(tiles=48, patients=6, tile=16).digest
    with (
        patch("irfail.synthetic.rendering.DETECTOR_NOISE", 0.05),
        pytest.raises(irfail.InputError, match="has changed since"),
    ):
        reopen_cross_validation(tmp_path / "a")
