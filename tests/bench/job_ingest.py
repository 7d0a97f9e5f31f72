"""Ingestion, against a script that reads each slide into memory and loops over its tiles.

Both detect the tissue, drop invalid and constant tiles, label the rest from a mask, compute each
tile's moments and hash, and write the tiles to disk. Only irfail also waits for them to be synced.
The error is the largest difference between their tiles.
"""

import shutil
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import xxhash
from harness import Comparison, compare_implementations
from PIL import Image
from skimage.filters import threshold_otsu
from spectral.io import envi

from irfail.config import Config
from irfail.ingestion.pipeline import ingest_files

TILE_SIZE = 64
ENVI_FLOAT32 = 4  # the header's code for the data type


def write_envi_slides(
    directory: Path, slide_count: int, band_count: int, slide_size: int, interleave: str = "bsq"
) -> Path:
    """Write slides, a band at a time, and return the path of their sheet.

    Each is a disc of noise on a dark background. The mask marks the right half as tumour.
    `slide_size` must be a multiple of `TILE_SIZE`.
    """
    rng = np.random.default_rng(0)
    grid_size = slide_size // TILE_SIZE
    center_distances = np.hypot(*(np.indices((grid_size, grid_size)) + 0.5 - grid_size / 2))
    is_tissue = (center_distances < 0.47 * grid_size).repeat(TILE_SIZE, 0).repeat(TILE_SIZE, 1)
    is_tumor = np.indices((slide_size, slide_size), np.int32)[1] >= slide_size // 2
    Image.fromarray(is_tumor).convert("L").save(directory / "mask.png")

    sheet_lines = ["path,patient,mask"]
    for slide_index in range(slide_count):
        header = {
            "lines": slide_size,
            "samples": slide_size,
            "bands": band_count,
            "data type": ENVI_FLOAT32,
            "interleave": interleave,
        }
        image = envi.create_image(str(directory / f"{slide_index}.hdr"), header)
        cube = image.open_memmap(writable=True)
        for band in range(band_count):
            noise = 0.5 + rng.random((slide_size, slide_size), np.float32)
            cube[..., band] = noise * np.where(is_tissue, 1, 0.01)
        cube.flush()
        sheet_lines.append(f"{slide_index}.hdr,P{slide_index},mask.png")
    sheet_path = directory / "cohort.csv"
    sheet_path.write_text("\n".join(sheet_lines))
    return sheet_path


def ingest_with_plain_loop(directory: Path, slide_count: int) -> np.ndarray:
    """Write the tiles, masks and labels to `plain.npz`, and return the `(N, C, H, W)` tiles."""
    tiles = []
    masks = []
    labels = []
    summaries = []  # not saved, but computed because irfail computes them
    for slide_index in range(slide_count):
        cube = np.asarray(envi.open(directory / f"{slide_index}.hdr").load())
        mask = np.asarray(Image.open(directory / "mask.png")) > 0
        brightness = cube.mean(2)
        is_tissue = brightness > threshold_otsu(brightness)
        height, width, _ = cube.shape
        for top, left in product(range(0, height, TILE_SIZE), range(0, width, TILE_SIZE)):
            window = np.s_[top : top + TILE_SIZE, left : left + TILE_SIZE]
            if is_tissue[window].mean() <= 0.5:
                continue
            tile = np.ascontiguousarray(cube[window].transpose(2, 0, 1))
            means = tile.mean((1, 2), np.float64)
            variances = tile.var((1, 2), np.float64)
            if np.isfinite(means).all() and variances.any():
                tiles.append(tile)
                masks.append(mask[window])
                labels.append(mask[window].mean() >= 0.05)
                summaries.append((means, variances, xxhash.xxh3_64_intdigest(tile.data)))
    x = np.stack(tiles)
    np.savez(directory / "plain.npz", x=x, mask=np.stack(masks), y=labels)
    return x


def compute_pixel_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        return np.inf
    return np.abs(actual - expected).max()


def benchmark_ingestion(
    slide_count: int, band_count: int, slide_size: int, interleave: str
) -> Comparison:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        sheet_path = write_envi_slides(directory, slide_count, band_count, slide_size, interleave)

        def ingest_with_irfail() -> np.ndarray:
            shutil.rmtree(directory / "store", ignore_errors=True)
            return ingest_files(sheet_path, Config(tile=TILE_SIZE), directory / "store").x

        shape = f"{band_count} x {slide_size} x {slide_size}"
        return compare_implementations(
            job="ingest",
            size=f"{slide_count} ENVI {interleave} slides of {shape}",
            run_irfail=ingest_with_irfail,
            peer_name="read-whole-and-loop script",
            run_peer=lambda: ingest_with_plain_loop(directory, slide_count),
            compute_error=compute_pixel_error,
            tolerance=0,
        )


def run_benchmarks() -> Iterator[Comparison]:
    yield benchmark_ingestion(slide_count=6, band_count=10, slide_size=2048, interleave="bsq")
    yield benchmark_ingestion(slide_count=2, band_count=200, slide_size=768, interleave="bil")
