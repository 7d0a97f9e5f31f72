"""Diagnose and repair CNNs that read only the mean spectrum of many-band images.

Start with `diagnose`. This is the package's only hand-written module. Public names are imported on
first use, so `import irfail` does not load PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # gives editors and type checkers the signatures
    from irfail.commands.array_api import cka as cka
    from irfail.commands.array_api import cue_profile as cue_profile
    from irfail.commands.array_api import saliency as saliency
    from irfail.commands.array_api import uncertainty_scores as uncertainty_scores
    from irfail.commands.compare import compare as compare
    from irfail.commands.diagnose import diagnose as diagnose
    from irfail.commands.explore import explore as explore
    from irfail.commands.export import export as export
    from irfail.commands.ingest import estimate as estimate
    from irfail.commands.ingest import ingest as ingest
    from irfail.commands.inspect import inspect as inspect
    from irfail.commands.notebooks import copy_notebooks as copy_notebooks
    from irfail.commands.predict import predict as predict
    from irfail.commands.run_section import run_section as run_section
    from irfail.commands.select_bands import select_bands as select_bands
    from irfail.commands.stain import stain as stain
    from irfail.commands.study import study as study
    from irfail.commands.train import train as train
    from irfail.datasets.cohort import Cohort as Cohort
    from irfail.imaging.raster import Raster as Raster
    from irfail.inference.saved_model import load_model as load_model
    from irfail.ingestion.sources import load as load
    from irfail.measures.calibration import smooth_ece as smooth_ece
    from irfail.measures.intrinsic_dim import effective_dimension as effective_dimension
    from irfail.measures.saliency import concordance as concordance
    from irfail.measures.similarity import agreement as agreement
    from irfail.reporting.result import Result as Result
    from irfail.reporting.run_directory import load_run as load_run
    from irfail.sections.table_schema import describe_tables as describe_tables
    from irfail.synthetic.cohort import phantom as phantom
    from irfail.training.loop import Update as Update
    from irfail.training.method import Method as Method
    from irfail.utils.errors import InputError as InputError

_MODULE_BY_NAME = {
    "Cohort": "datasets.cohort",
    "InputError": "utils.errors",
    "Method": "training.method",
    "Raster": "imaging.raster",
    "Result": "reporting.result",
    "Update": "training.loop",
    "agreement": "measures.similarity",
    "cka": "commands.array_api",
    "compare": "commands.compare",
    "concordance": "measures.saliency",
    "copy_notebooks": "commands.notebooks",
    "cue_profile": "commands.array_api",
    "describe_tables": "sections.table_schema",
    "diagnose": "commands.diagnose",
    "effective_dimension": "measures.intrinsic_dim",
    "estimate": "commands.ingest",
    "explore": "commands.explore",
    "export": "commands.export",
    "ingest": "commands.ingest",
    "inspect": "commands.inspect",
    "load": "ingestion.sources",
    "load_model": "inference.saved_model",
    "load_run": "reporting.run_directory",
    "phantom": "synthetic.cohort",
    "predict": "commands.predict",
    "run_section": "commands.run_section",
    "saliency": "commands.array_api",
    "select_bands": "commands.select_bands",
    "smooth_ece": "measures.calibration",
    "stain": "commands.stain",
    "study": "commands.study",
    "train": "commands.train",
    "uncertainty_scores": "commands.array_api",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'irfail' has no attribute {name!r}")
    return getattr(import_module(f".{_MODULE_BY_NAME[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
