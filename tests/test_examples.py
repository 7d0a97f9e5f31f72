"""Every command, program and config file in the guides runs, in order, on a tiny phantom.

Training is limited to two steps, all studies but the first are dry runs, and JupyterLab is not
started.
"""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from test_spectra import write_cohort

import irfail
from irfail.cli import main
from irfail.config import Config, make_config
from irfail.synthetic.cohort import PhantomParameters, draw_slides
from irfail.synthetic.files import write_slides

NOTEBOOK_DIRECTORY = Path(__file__).resolve().parents[1] / "nbs"
PHANTOM_SIZE = {"tiles": 48, "patients": 6, "tile": 16}
# CI itself runs the first two commands, and test_study runs the third.
SKIPPED_COMMANDS = ("python3 ", ".venv/", "papermill ")
USER_MODULE = """
from torch import nn

def MyNet(in_channels, num_classes):
    return nn.Sequential(
        nn.Conv2d(in_channels, 4, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, num_classes),
    )

def load_model():
    return MyNet(10, 2)
"""


def read_code_blocks(guide):
    """Return `(language, code)` for each fenced block in the guide's text."""
    cells = nbformat.read(guide, 4).cells
    text = "\n".join(cell.source for cell in cells if cell.cell_type == "markdown")
    return re.findall(r"^```(sh|python|toml)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


GUIDES = [NOTEBOOK_DIRECTORY / "index.ipynb", *sorted(NOTEBOOK_DIRECTORY.glob("guides/*.ipynb"))]


@pytest.fixture(scope="module", autouse=True)
def minimal_training():
    original_post_init = Config.__post_init__

    def limit_settings(config):
        original_post_init(config)
        settings = vars(config)
        settings.update(steps=2, stain_steps=2, repeats=1, slide_tile=16, cue_tiles=4)
        if config.preset == "paper":
            settings["arch"] = "small"

    def mock_jupyterlab(command, **_):
        return 0 if Path(command[3]).exists() else 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Config, "__post_init__", limit_settings)
        # Timing a step needs more than two of them.
        patch.setattr("irfail.scheduling.cost_estimate._time_training_step", lambda _: (0.1, 1))
        patch.setattr(subprocess, "call", mock_jupyterlab)
        yield


def write_phantom_sheet(directory, seed):
    slides = draw_slides(PhantomParameters(**PHANTOM_SIZE, seed=seed))
    return pd.read_csv(write_slides(slides, directory))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """The files that the guides assume the reader has."""
    directory = tmp_path_factory.mktemp("inputs")
    sheet = write_phantom_sheet(directory, seed=0)
    sheet.assign(site=list("aabbcc")).to_csv(directory / "cohort.csv", index=False)
    sheet[["path"]].to_csv(directory / "new.csv", index=False)
    other_sheet = write_phantom_sheet(directory / "other", seed=1)
    ("other/" + other_sheet).to_csv(directory / "other.csv", index=False)
    for suffix in "hdr", "dat":
        shutil.copy(directory / f"ir/P01-1.{suffix}", directory / f"slide.{suffix}")
    (directory / "mine.py").write_text(USER_MODULE)
    return directory


def prepare_guide(guide):
    """Write the extra files that `guide` assumes, and return the variables that it assumes."""
    namespace = {"irfail": irfail}
    exec(USER_MODULE, namespace)
    model = namespace["load_model"]()
    cohort = irfail.phantom(**PHANTOM_SIZE)
    tiles = torch.from_numpy(cohort.x)
    loader = torch.utils.data.DataLoader([*zip(tiles, cohort.y, strict=True)], 16)
    namespace.update(cohort=cohort, x=cohort.x, y=cohort.y, p=cohort.groups, tiles=tiles)
    namespace.update(model=model, my_model=model, test_loader=loader, my_loader=loader)
    if guide.stem == "spectra":
        sheet, _ = write_cohort(Path(), [16] * 6)
        shutil.copy(sheet, "new.csv")
        shutil.copy("new.csv", "cohort.csv")
    if guide.stem == "explorer":
        namespace["result"] = irfail.diagnose("cohort.csv", out="run")
        shutil.copytree("run", "irfail-demo")
    return namespace


def run_command(line, guide):
    """Run a cheap version of one shell line of `guide`, and return its exit status."""
    if line.startswith(SKIPPED_COMMANDS):
        return 0
    arguments = shlex.split(line, comments=True)[1:]
    if arguments[0] == "phantom":
        arguments += [f"--{name}={value}" for name, value in PHANTOM_SIZE.items()]
    if arguments[0] == "study" and "baseline,cues" not in arguments:
        arguments.append("--dry-run")
    if arguments[0] == "stain" and guide.stem == "index":  # which states that it needs this method
        irfail.train("cohort.csv", out="final", method="virtual")
    return main(arguments)


@pytest.mark.parametrize("guide", [*filter(read_code_blocks, GUIDES)], ids=lambda guide: guide.stem)
def test_examples_run(guide, input_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    namespace = prepare_guide(guide)
    for language, code in read_code_blocks(guide):
        file_name = re.match(r"# (\w+\.(?:py|toml))\n", code)
        if language == "toml":
            path = Path(file_name[1] if file_name else "example.toml")
            path.write_text(code, encoding="utf-8")
            assert make_config(path) != make_config()
        elif file_name:
            Path(file_name[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            exec(code, namespace)
        else:
            for line in code.replace("\\\n", "").splitlines():
                assert run_command(line, guide) == 0, line
