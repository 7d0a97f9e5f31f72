"""Time every command and section through Python, the command line and papermill.

python tests/bench/interfaces.py [--cohorts small,large] [--through python,command,papermill]
                                 [--jobs commands,sections] [--steps 5]

Trainings are limited to a few steps, so that the times show everything else; `run.py` times the
steps. Python jobs share one warm process, and papermill starts a kernel for each job. A section job
runs one fold, and trains the models that earlier sections have not. On the command line it also
computes the verdict and writes the report.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import nbformat
import numpy as np
import pandas as pd
from harness import time_call

import irfail
from irfail.sections.registry import SECTION_TITLES
from irfail.synthetic.cohort import PhantomParameters, PhantomSlide, draw_slides
from irfail.synthetic.files import write_slides
from irfail.synthetic.rendering import WAVENUMBERS


class CohortSize(NamedTuple):
    tile_count: int
    band_count: int
    tile_size: int


class CommandCall(NamedTuple):
    command: str
    arguments: list[str]
    options: dict[str, Any]


COHORT_SIZES = {
    "small": CohortSize(tile_count=168, band_count=10, tile_size=40),
    "large": CohortSize(tile_count=1680, band_count=10, tile_size=40),
    "3_bands": CohortSize(tile_count=168, band_count=3, tile_size=96),
    "200_bands": CohortSize(tile_count=168, band_count=200, tile_size=24),
}
JOB_KINDS = ["commands", "sections"]
IRFAIL_EXECUTABLE = Path(sysconfig.get_path("scripts")) / "irfail"


def write_phantom_slides(output_directory: Path, size: CohortSize) -> Path:
    """Write a phantom with its spectra resampled to `size.band_count`, and return its sheet."""
    phantom_bands = np.arange(len(WAVENUMBERS))
    positions = np.linspace(0, phantom_bands[-1], size.band_count)
    one_hot_spectra = np.eye(len(phantom_bands))
    weights = np.stack([np.interp(positions, phantom_bands, row) for row in one_hot_spectra], 1)
    rng = np.random.default_rng(0)

    def resample_bands(slide: PhantomSlide) -> PhantomSlide:
        infrared = np.einsum("bc,chw->bhw", weights.astype(np.float32), slide.infrared)
        infrared += 3e-4 * rng.standard_normal(infrared.shape, np.float32)
        return replace(slide, infrared=infrared)

    slides = draw_slides(PhantomParameters(tiles=size.tile_count, tile=size.tile_size, seed=11))
    wavenumbers = np.interp(positions, phantom_bands, WAVENUMBERS).round(1)
    return write_slides(map(resample_bands, slides), output_directory, wavenumbers=wavenumbers)


def list_command_calls(
    interface: str, sheet_path: Path, output_directory: Path, size: CohortSize, step_count: int
) -> dict[str, CommandCall]:
    """Return the calls by job name, in order. Later calls read the outputs of earlier ones."""
    sheet = str(sheet_path)
    store = f"{output_directory}/store"
    classifier = f"{output_directory}/classifier/model"
    stainer = f"{output_directory}/stainer/model"

    def make_call(command: str, *arguments: str, **options: Any) -> CommandCall:
        """Return the call, with its `out` option resolved in `output_directory`."""
        if "out" in options:
            options["out"] = str(output_directory / options["out"])
        return CommandCall(command, list(arguments), options)

    phantom_options = {"tiles": size.tile_count, "tile": size.tile_size}
    if interface == "command":  # The command writes files, but the function returns a cohort.
        phantom_options["out"] = "phantom"
    calls = {
        "phantom": make_call("phantom", **phantom_options),
        "estimate": make_call("estimate", sheet, tile=size.tile_size),
        "ingest": make_call("ingest", sheet, out="store", tile=size.tile_size),
        "diagnose": make_call("diagnose", store, out="diagnosis", steps=step_count),
        "diagnose again": make_call("diagnose", store, out="diagnosis", steps=step_count),
        "train": make_call("train", store, out="classifier", steps=step_count),
        "predict": make_call("predict", classifier, sheet, out="predictions"),
        "inspect": make_call("inspect", classifier, store, out="inspection"),
        "train a stainer": make_call(
            "train", store, out="stainer", steps=step_count, method="virtual"
        ),
        "stain": make_call("stain", stainer, sheet, out="stained"),
        "study": make_call(
            "study", store, out="study", steps=step_count, folds=2, sections="baseline,cues"
        ),
        "export": make_call("export", f"{output_directory}/study"),
    }
    if interface != "command":  # `irfail explore` serves JupyterLab until it is stopped.
        calls["explore"] = make_call("explore", f"{output_directory}/diagnosis")
    return calls


def run_in_python(call: CommandCall) -> None:
    getattr(irfail, call.command)(*call.arguments, **call.options)


def run_on_command_line(call: CommandCall) -> None:
    flags = [f"--{name}={value}" for name, value in call.options.items()]
    command = [IRFAIL_EXECUTABLE, call.command, *call.arguments, *flags]
    subprocess.run(command, check=True, capture_output=True)


def execute_notebook(path: Path, *papermill_options: str) -> None:
    command = [sys.executable, "-m", "papermill", path, "-", *papermill_options]
    subprocess.run(command, check=True, capture_output=True)


def run_in_papermill(call: CommandCall) -> None:
    source = f"import irfail\nirfail.{call.command}(*{call.arguments}, **{call.options})"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    with TemporaryDirectory() as directory:
        path = Path(directory, "call.ipynb")
        nbformat.write(notebook, path)
        execute_notebook(path, "--kernel=python3", "--language=python")


COMMAND_RUNNERS = {
    "python": run_in_python,
    "command": run_on_command_line,
    "papermill": run_in_papermill,
}


def run_section_fold(interface: str, section: str, output_directory: Path, step_count: int) -> None:
    """Run one fold of `section` on the store that the job `ingest` wrote."""
    config_path = output_directory / "one_fold.toml"
    config_path.write_text(f"folds = 1\ntest_share = 0.3\nsteps = {step_count}\n")
    parameters = {
        "section": section,
        "source": str(output_directory / "store"),
        "config": str(config_path),
        "cache": str(output_directory / "cache"),
    }
    if interface == "python":
        irfail.run_section(fold=1, **parameters)
    elif interface == "papermill":
        papermill_options = []
        for name, value in parameters.items():
            papermill_options += ["--parameters_raw", name, value]
        execute_notebook(Path(irfail.__file__).parent / "runs" / "fold.ipynb", *papermill_options)
    else:
        options = {"out": output_directory / "sections", "config": config_path, "sections": section}
        run_on_command_line(CommandCall("study", [parameters["source"]], options))


def iter_jobs(
    job_kinds: Sequence[str],
    interface: str,
    sheet_path: Path,
    output_directory: Path,
    size: CohortSize,
    step_count: int,
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield each job's name and function. `ingest` always runs, as sections need its store."""
    calls = list_command_calls(interface, sheet_path, output_directory, size, step_count)
    for name, call in calls.items():
        if "commands" in job_kinds or name == "ingest":
            yield name, partial(COMMAND_RUNNERS[interface], call)
    if "sections" in job_kinds:
        for section in SECTION_TITLES:
            run_job = partial(run_section_fold, interface, section, output_directory, step_count)
            yield f"section {section}", run_job


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    list_options = {"--cohorts": COHORT_SIZES, "--through": COMMAND_RUNNERS, "--jobs": JOB_KINDS}
    for flag, choices in list_options.items():
        parser.add_argument(
            flag,
            type=lambda text: text.split(","),
            default=list(choices),
            help=f"any of {', '.join(choices)}",
        )
    parser.add_argument("--steps", type=int, default=5, help="steps per training")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # makes the kernel use this Python environment
    timings = defaultdict(dict)
    for cohort_name in arguments.cohorts:
        size = COHORT_SIZES[cohort_name]
        with TemporaryDirectory() as directory:
            sheet_path = write_phantom_slides(Path(directory, "slides"), size)
            for interface in arguments.through:
                output_directory = Path(directory, interface)
                jobs = iter_jobs(
                    arguments.jobs, interface, sheet_path, output_directory, size, arguments.steps
                )
                for name, run_job in jobs:
                    seconds, _ = time_call(run_job)
                    timings[cohort_name, interface][name] = seconds
                    print(f"{cohort_name}, {interface}, {name}: {seconds:.1f} s", flush=True)
    print(pd.DataFrame(timings).round(1).to_string())


if __name__ == "__main__":
    main()
