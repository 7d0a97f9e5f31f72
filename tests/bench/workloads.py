"""The phantom tiles and baseline models that the jobs share."""

import copy
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import nn

from irfail.config import Config
from irfail.datasets.cohort import Cohort
from irfail.methods.baseline import Baseline
from irfail.models.factory import Task
from irfail.synthetic.cohort import phantom
from irfail.training.device import DeviceContext
from irfail.training.method import TrainingContext
from irfail.training.tile_dataset import Standardizer, TileDataset

HAS_CUDA = torch.cuda.is_available()
BAND_COUNT = 10


@cache
def _make_cohort(tile_count: int, tile_size: int) -> Cohort:
    return phantom(tiles=tile_count, patients=4, tile=tile_size, contrast=6, seed=7)


def make_phantom_tiles(
    tile_count: int, tile_size: int, *, precision: Literal["auto", "fp32"] = "auto"
) -> TileDataset:
    """Return `tile_count` standardized tiles of `tile_size` px on the fastest device."""
    cohort = _make_cohort(tile_count, tile_size)
    images = cohort.images["primary"]
    index = np.arange(tile_count)
    device_context = DeviceContext.from_config(Config(precision=precision))
    standardizer = Standardizer(BAND_COUNT).fit(images, index).to(device_context.device)
    return TileDataset(images, cohort.y, index, standardizer, device_context)


def describe_workload(arch: str, tile_count: int, tile_size: int) -> str:
    """Return the `size` label of a job that runs `arch` on phantom tiles."""
    return f"{arch}, {tile_count} tiles of {BAND_COUNT} x {tile_size} x {tile_size}"


def build_baseline(arch: str, tile_size: int) -> Baseline:
    """Return an untrained two-class baseline, with the same initial weights on every call."""
    torch.manual_seed(0)
    return Baseline(Task(arch, BAND_COUNT, 2, tile_size, tile_size))


@cache
def train_baseline(arch: str, tile_size: int, step_count: int) -> Baseline:
    """Return a baseline trained on 512 phantom tiles. It is cached, so do not modify it."""
    method = build_baseline(arch, tile_size)
    config = Config(
        steps=step_count,
        batch_size=64 if HAS_CUDA else 16,
        learning_rate=2e-3 if arch == "small" else 3e-4,
    )
    method.fit(TrainingContext(make_phantom_tiles(512, tile_size), config, seed=0))
    return method


def copy_for_peer[M: nn.Module](model: M) -> M:
    """Return a copy of `model` in PyTorch's default memory format, as a user would have it."""
    return copy.deepcopy(model).to(memory_format=torch.contiguous_format)
