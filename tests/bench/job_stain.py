"""Stainer training and whole-slide staining, against plain fp32 loops over the same networks.

Training runs with the default allocator, as in `job_train.py`. The peer's tiles are prepared
outside the timing, and the error is the relative difference in the generator's first loss.

The staining peer reads the whole slide, translates the same windows into an array, and writes the
same kind of file. The error is the mean absolute difference in 8-bit intensity levels.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tifffile
import torch
from harness import Comparison, compare_implementations
from torch import Tensor
from workloads import BAND_COUNT, HAS_CUDA, copy_for_peer

import irfail
from irfail.commands.stain import SlideStainer, write_stained_slide
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.evaluation.fold import Fold
from irfail.imaging.raster import Raster
from irfail.methods.pix2pix import Stainer
from irfail.training.method import ModelSpec, TrainingContext
from irfail.training.tile_dataset import Batch, Standardizer

STAINER_SPEC = ModelSpec(Stainer)
BATCH_SIZE = 16  # as in `Stainer.schedule`


def make_batch(x: Tensor, reference: Tensor) -> Batch:
    """Return a batch without labels or indices, which a stainer does not read."""
    return Batch(x=x, y=None, index=None, reference=reference)


def train_with_plain_loop(stainer: Stainer, x: Tensor, reference: Tensor, step_count: int) -> None:
    optimizers = [
        torch.optim.Adam(network.parameters(), lr=2e-4, betas=(0.5, 0.999))
        for network in (stainer.critics, stainer.net)
    ]
    for step in range(step_count):
        rows = torch.randperm(len(x))[:BATCH_SIZE]
        updates = stainer.updates(make_batch(x[rows], reference[rows]), step)
        for optimizer, update in zip(optimizers, updates, strict=True):
            optimizer.zero_grad()
            update.loss.backward()
            optimizer.step()


@torch.no_grad()
def compute_generator_loss(stainer: Stainer, batch: Batch) -> Tensor:
    _, generator_update = stainer.updates(batch, 0)
    return generator_update.loss


def benchmark_training(fold: Fold, label: str) -> Comparison:
    config = fold.get_training_config(STAINER_SPEC)
    tiles = fold.get_tiles("train")
    reference_tiles = fold.get_tiles("train", "reference")
    device_context = tiles.device_context
    context = TrainingContext(replace(tiles, reference=reference_tiles), config, seed=0)
    stainer = fold.build_untrained_model(STAINER_SPEC).to(device_context.device)
    peer_stainer = fold.build_untrained_model(STAINER_SPEC).to(device_context.device)
    x = peer_stainer.view(tiles.load())
    reference = reference_tiles.load()

    first_batch = make_batch(x[:BATCH_SIZE], reference[:BATCH_SIZE])
    expected_loss = compute_generator_loss(peer_stainer, first_batch)
    with device_context.autocast():
        actual_loss = compute_generator_loss(stainer, first_batch)
    return compare_implementations(
        job="stain",
        size=f"{label}, {config.steps} steps of {BATCH_SIZE} tiles of {x.shape[2]} px",
        run_irfail=lambda: stainer.fit(context),
        peer_name="plain fp32 loop",
        run_peer=lambda: train_with_plain_loop(peer_stainer, x, reference, config.steps),
        compute_error=lambda *_: abs(actual_loss / expected_loss - 1),
        tolerance=0.01,
    )


def assemble_slide(tiles: np.ndarray, slide_size: int) -> np.ndarray:
    """Return a `(C, slide_size, slide_size)` mosaic that cycles through `(N, C, H, W)` `tiles`."""
    grid_size = slide_size // tiles.shape[2]
    grid = np.arange(grid_size**2).reshape(grid_size, grid_size) % len(tiles)
    return np.block([[tiles[index] for index in row] for row in grid])


@torch.no_grad()
def stain_with_plain_loop(
    stainer: Stainer,
    standardizer: Standardizer,
    slide_path: Path,
    output_path: Path,
    window_size: int,
) -> None:
    raw = torch.from_numpy(np.load(slide_path))[None].to(standardizer.mean.device)
    x = standardizer(raw, assume_valid=True)
    del raw
    slide_size = x.shape[-1]
    margin = stainer.receptive_radius
    image = np.empty((slide_size, slide_size, 3), np.uint8)
    for top, left in product(range(0, slide_size, window_size), repeat=2):
        rows = slice(max(0, top - margin), top + window_size + margin)
        columns = slice(max(0, left - margin), left + window_size + margin)
        window = stainer.convert_to_uint8(stainer(x[..., rows, columns]))[0].permute(1, 2, 0)
        window = window[top - rows.start :, left - columns.start :][:window_size, :window_size]
        image[top : top + window_size, left : left + window_size] = window.cpu()
    tifffile.imwrite(
        output_path,
        image,
        tile=(window_size, window_size),
        compression="zlib",
        compressionargs={"level": 1},
    )


def benchmark_staining(fold: Fold, label: str, slide_size: int, directory: Path) -> Comparison:
    stainer = fold.fit_model(STAINER_SPEC)
    tiles = fold.get_tiles("train")
    slide_stainer = SlideStainer(stainer, tiles.standardizer, tiles.device_context)
    peer_stainer = copy_for_peer(stainer)
    slide_path = directory / "slide.npy"
    irfail_path = directory / "irfail.ome.tif"
    peer_path = directory / "peer.ome.tif"
    np.save(slide_path, assemble_slide(fold.cohort.x, slide_size))

    def stain_with_irfail() -> None:
        raster = Raster(np.load(slide_path, mmap_mode="r"), "CYX")
        write_stained_slide(slide_stainer, raster, irfail_path, pixel_size=None)

    def compute_intensity_error(*_: None) -> float:
        actual = tifffile.imread(irfail_path).astype(np.int16)
        return np.abs(actual - tifffile.imread(peer_path)).mean()

    return compare_implementations(
        job="stain",
        size=f"{label}, a slide of {BAND_COUNT} x {slide_size} x {slide_size}",
        run_irfail=stain_with_irfail,
        peer_name="plain fp32 loop",
        run_peer=lambda: stain_with_plain_loop(
            peer_stainer, tiles.standardizer, slide_path, peer_path, slide_stainer.window_size
        ),
        compute_error=compute_intensity_error,
        tolerance=1,
    )


def benchmark_stainer(
    label: str, arch: str, tile_size: int, step_count: int, slide_size: int
) -> Iterator[Comparison]:
    """Yield the comparison of training, and then that of staining a slide."""
    cohort = irfail.phantom(tiles=48, patients=6, tile=tile_size, seed=7)
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        fold = make_folds(cohort, Config(arch=arch, stain_steps=step_count), directory).first_fold
        yield benchmark_training(fold, label)
        yield benchmark_staining(fold, label, slide_size, directory)


def run_benchmarks() -> Iterator[Comparison]:
    yield from benchmark_stainer(
        "the paper's",
        "resnet50",
        tile_size=256,
        step_count=200 if HAS_CUDA else 2,
        slide_size=4096 if HAS_CUDA else 2048,
    )
    yield from benchmark_stainer(
        "small", "small", tile_size=64, step_count=300 if HAS_CUDA else 60, slide_size=4096
    )
