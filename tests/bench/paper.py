"""Time, throughput and memory of the paper's baseline and cue sweep, on a phantom of its size.

python tests/bench/paper.py [--folds 15] [--steps 1000] [--swept 0] [--tiles 9639]

The store takes 25 GB in the temporary directory (TMPDIR), and is deleted afterwards. On a CPU, try
`--folds 1 --steps 3 --swept 256`. Training uses the default allocator, as in a Python caller's
process. Private memory is measured on Linux only.
"""

import argparse
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import psutil
import torch
from harness import get_private_bytes, time_call

from irfail.config import make_config
from irfail.datasets.cohort import Cohort
from irfail.datasets.image_stack import ImageStack
from irfail.datasets.store import open_store, write_store_index
from irfail.evaluation.cross_validation import CrossValidation, make_folds
from irfail.evaluation.fold import Fold
from irfail.measures.perturbations import CUES
from irfail.measures.sensitivity import sweep_cues
from irfail.methods.baseline import BASELINE
from irfail.stats import score_predictions
from irfail.synthetic.cohort import phantom
from irfail.synthetic.rendering import WAVENUMBERS

TILE_SHAPE = (10, 256, 256)
TILES_PER_SLIDE = 63
PATIENT_COUNT = 14


def write_slide(pixels_path: Path, slide_index: int) -> tuple[np.ndarray, ...]:
    """Write a slide's tiles at their offset in `pixels_path`.

    Returns the tiles' means, variances, valid fractions, hashes and labels.
    """
    slide = phantom(tiles=TILES_PER_SLIDE, patients=1, tile=TILE_SHAPE[1], seed=slide_index)
    with pixels_path.open("r+b") as file:
        file.seek(slide_index * slide.x.nbytes)
        file.write(slide.x.data)
    images = slide.images["primary"]
    labels = slide.tiles["label"].to_numpy()
    return images.means, images.variances, images.valid, images.hashes, labels


def write_phantom_store(directory: Path, slide_count: int) -> Cohort:
    """Write `slide_count` slides in parallel, and return the memory-mapped cohort."""
    pixels_path = directory / "primary.bin"
    pixels_path.touch()
    with ProcessPoolExecutor() as pool:
        slide_summaries = pool.map(partial(write_slide, pixels_path), range(slide_count))
        *summaries, labels = map(np.concatenate, zip(*slide_summaries, strict=True))
    tile_index = np.arange(len(labels))
    pixels = np.memmap(pixels_path, np.float32, "r", shape=(len(labels), *TILE_SHAPE))
    images = {"primary": ImageStack(pixels, tuple(map(str, WAVENUMBERS)), *summaries)}
    patients = (tile_index // TILES_PER_SLIDE % PATIENT_COUNT).astype(str)
    tiles = pd.DataFrame({"tile": tile_index, "label": labels, "patient": patients})
    write_store_index(Cohort(images, ("benign", "tumour"), tiles), directory)
    return open_store(directory)


def sample_private_memory(samples: list[int]) -> None:
    """Append this process's private bytes to `samples` every 50 ms, until the process exits."""
    process = psutil.Process()
    while True:
        samples.append(get_private_bytes(process))
        time.sleep(0.05)


def benchmark_baseline(cross_validation: CrossValidation) -> None:
    config = cross_validation.config
    total_seconds = 0.0
    for fold in cross_validation:
        train_seconds, _ = time_call(partial(fold.fit_model, BASELINE))
        test_seconds, predictions = time_call(partial(fold.get_predictions, BASELINE))
        total_seconds += train_seconds + test_seconds
        accuracy = score_predictions(predictions)["balanced_accuracy"].interval.mean
        print(
            f"fold {fold.number}: trained in {train_seconds:.1f} s "
            f"({config.steps * config.batch_size / train_seconds:,.0f} tiles/s), "
            f"tested in {test_seconds:.1f} s ({len(predictions) / test_seconds:,.0f} tiles/s), "
            f"balanced accuracy {accuracy:.3f}",
            flush=True,
        )
    print(f"baseline on {len(cross_validation)} folds: {total_seconds:.0f} s")


def benchmark_cue_sweep(fold: Fold) -> None:
    tiles = fold.sample_tiles("primary")
    seconds, _ = time_call(lambda: fold.compute_measure(sweep_cues, BASELINE, tiles))
    throughput = len(tiles) * (len(CUES) + 1) / seconds
    print(f"cue sweep of {len(tiles)} tiles: {seconds:.1f} s ({throughput:,.0f} predictions/s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=15, help="number of folds to run")
    parser.add_argument("--steps", type=int, default=1000, help="training steps per fold")
    parser.add_argument("--swept", type=int, default=0, help="test tiles to sweep; 0 for all")
    parser.add_argument("--tiles", type=int, default=9639, help="number of tiles in the store")
    arguments = parser.parse_args()
    config = replace(make_config(preset="paper"), steps=arguments.steps, cue_tiles=arguments.swept)
    memory_samples = []
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        start_time = time.perf_counter()
        cohort = write_phantom_store(directory, arguments.tiles // TILES_PER_SLIDE)
        write_seconds = time.perf_counter() - start_time
        print(f"{cohort}: {cohort.x.nbytes / 1e9:.1f} GB in {write_seconds:.0f} s")

        threading.Thread(target=sample_private_memory, args=(memory_samples,), daemon=True).start()
        cross_validation = make_folds(cohort, config, directory / "cache")[: arguments.folds]
        print(cross_validation.device_context, flush=True)
        benchmark_baseline(cross_validation)
        benchmark_cue_sweep(cross_validation.first_fold)
    print(
        f"peak memory: {max(memory_samples) / 1e9:.1f} GB private, "
        f"{torch.cuda.max_memory_reserved() / 1e9:.1f} GB on the GPU"
    )


if __name__ == "__main__":
    main()
