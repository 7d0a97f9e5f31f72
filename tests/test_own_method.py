"""User-defined methods, including the example in the methods guide, run as a user would."""

import json
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import run_cli

import irfail
from irfail.cli import main
from irfail.methods.invariance import Jitter

GUIDE_PATH = Path(__file__).resolve().parents[1] / "nbs" / "guides" / "methods.ipynb"


class JitterClone(Jitter):
    pass


@pytest.fixture
def module_path(tmp_path):
    """The guide's `mine.py`, which defines the method `Smoothed`, written into `tmp_path`."""
    cells = json.loads(GUIDE_PATH.read_text(encoding="utf-8"))["cells"]
    text = "\n".join("".join(cell["source"]) for cell in cells)
    path = tmp_path / "mine.py"
    path.write_text(re.search(r"```python\n(# mine.py.*?)```", text, re.DOTALL)[1])
    return path


def test_user_method_is_ranked_and_editing_it_retrains_only_it(npz_path, module_path, tmp_path):
    (tmp_path / "lab.toml").write_text(
        "[tuning.smoothed]\namount = 0.2\n[tuning.jitter]\nlearning_rate = 1e30"
    )
    arguments = ["study", npz_path, "--out", "run", "--config", "lab.toml", "--device", "cpu"]
    arguments += ["--sections", "robust", "--methods", "mine:Smoothed,jitter"]
    arguments += ["--seeds", 2, "--folds", 2, "--steps", 5]
    process = run_cli(*arguments, cwd=tmp_path)
    assert process.returncode == 0, process.stdout + process.stderr
    leaderboard = pd.read_csv(tmp_path / "run/tables/leaderboard.csv").set_index("model")
    assert leaderboard.tuned["smoothed"]
    assert not leaderboard.tuned["longer"]
    assert leaderboard.seeds["smoothed"] == 2
    assert list(leaderboard.index[leaderboard.failed]) == ["jitter"]
    assert "diverged" in leaderboard.note["jitter"]

    module_path.write_text(module_path.read_text().replace("= 0.1", "= 0.15"))
    estimate = run_cli(*arguments, "--dry-run", cwd=tmp_path).stdout
    cached_counts = re.findall(r"^ *(\w+) +2 +(\d)$", estimate, re.MULTILINE)
    uncached_models = [name for name, cached_count in cached_counts if cached_count != "2"]
    assert uncached_models == ["smoothed", "smoothed_repeat1"]


@pytest.mark.usefixtures("module_path")
def test_saved_model_imports_user_method_only_with_method_option(
    npz_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    method_option = ["--method", "mine:Smoothed"]
    assert (
        main(
            [
                "train",
                str(npz_path),
                "--out",
                "final",
                "--steps",
                "5",
                "--no-evaluate",
                *method_option,
            ]
        )
        == 0
    )
    del sys.modules["mine"]

    predict_arguments = ["predict", "final/model", str(npz_path), "--out", "new"]
    assert main(predict_arguments) == 2
    assert "name it with --method" in capsys.readouterr().err
    assert "mine" not in sys.modules
    assert main([*predict_arguments, *method_option]) == 0
    del sys.modules["mine"]


def test_dry_run_estimates_subclass_like_its_built_in_parent(tiny_cohort, tmp_path, monkeypatch):
    monkeypatch.setattr("irfail.scheduling.cost_estimate._time_training_step", lambda _: (1.0, 0))
    options = {"out": tmp_path, "sections": "robust", "folds": 3, "dry_run": True}
    user_estimate = irfail.study(tiny_cohort, methods=[f"{__name__}:JitterClone"], **options)
    built_in_estimate = irfail.study(tiny_cohort, methods=["jitter"], **options)
    assert "jitterclone" in set(user_estimate.trainings.model)
    assert user_estimate.seconds == pytest.approx(built_in_estimate.seconds)
