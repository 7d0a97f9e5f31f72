"""Open damaged copies of small images, and report every outcome other than pixels or `InputError`.

Usage: python tests/experiments/fuzz_readers.py FORMATS_DIRECTORY [MUTATIONS_PER_FILE]

FORMATS_DIRECTORY is `formats` in the public data. Each copy is opened in a forked process with
limits on memory and CPU time, so this runs on Linux only.
"""

import logging
import os
import re
import resource
import shutil
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import psutil
import scipy.io
import tifffile
from PIL import Image

from irfail.imaging.conversions import make_pixels_square
from irfail.imaging.formats import open_image
from irfail.utils.errors import InputError

REAL_FILES = {  # the file to damage, and the path to open
    "agilent/5_mosaic_agg1024.dmt": "5_mosaic_agg1024.dmt",
    "envi/toy.hdr": "toy.hdr",
    "imzml/Example_Continuous.imzML": "Example_Continuous.imzML",
    "perkinelmer_fsm/4x4_pixel_PE_image.fsm": "4x4_pixel_PE_image.fsm",
    "photothermal_ptir/Hyper_Sample.ptir": "Hyper_Sample.ptir#1",
    "renishaw_wdf/renishaw_test_map.wdf": "renishaw_test_map.wdf",
}
TEXT_NUMBERS = [b"", b"0", b"-1", b"1e308", b"nan", b"1,5", b"4000000000", b"{", b"}"]
BINARY_NUMBERS = [bytes(4), b"\xff\xff\xff\x7f", b"\xff" * 4, b"\x01\0\0\0", b"\0\0\x01\0"]


def write_synthetic_files(directory):
    """Write small images with as much metadata as possible, and return the files to damage."""
    cube = np.random.default_rng(0).integers(0, 255, (3, 10, 12), np.uint8)
    cube.tofile(directory / "full.dat")
    (directory / "full.hdr").write_text(
        "ENVI\nsamples = 12\nlines = 10\nbands = 3\ndata type = 1\ninterleave = bsq\n"
        "wavelength = {1, 2, 3}\nbbl = {1, 0, 1}\ndata gain values = {2, 3, 4}\n"
        "major frame offsets = {0, 0}\nreflectance scale factor = 9\ndata ignore value = 7\n"
        "pixel size = {1, 2, units=um}\n",
        encoding="utf-8",
    )
    metadata = {"axes": "CYX", "PhysicalSizeX": 1, "PhysicalSizeY": 2}
    tifffile.imwrite(directory / "a.ome.tif", cube, photometric="minisblack", metadata=metadata)
    picture = Image.fromarray(cube.transpose(1, 2, 0))
    picture.convert("YCbCr").save(directory / "ycbcr.tif")
    picture.convert("P").save(directory / "a.bmp")
    variables = {"r": cube.reshape(3, -1).T, "wn": [1.0, 2, 3], "dX": 12, "dY": 10}
    scipy.io.savemat(directory / "spero.mat", variables)
    scipy.io.savemat(directory / "struct.mat", {"scan": variables})
    with h5py.File(directory / "a.h5", "w") as file:
        file.update(variables)
    return [path for path in sorted(directory.iterdir()) if path.suffix != ".dat"]


def mutate_content(content, rng):
    """Return `content` truncated, or with a number or a few bytes replaced."""
    kind = rng.integers(8)
    if kind == 0:
        return content[: rng.integers(len(content))]
    numbers = list(re.finditer(rb'(?<=[ "{])\d+(?=[,"}\r\n])', content))
    if kind < 4 and numbers:
        match = numbers[rng.integers(len(numbers))]
        replacement = TEXT_NUMBERS[rng.integers(len(TEXT_NUMBERS))]
        return content[: match.start()] + replacement + content[match.end() :]
    # Headers are at the start of most files.
    offset = rng.integers(min(len(content), rng.choice([256, 2500, len(content)])))
    replacement = BINARY_NUMBERS[rng.integers(len(BINARY_NUMBERS))] if kind < 7 else rng.bytes(1)
    return content[:offset] + replacement + content[offset + len(replacement) :]


def read_image(path):
    with open_image(path) as raster:
        make_pixels_square(raster).read(slice(0, 64), slice(0, 64))


def read_in_child_process(path):
    """Return "read", "refused", "escaped" or the name of the signal that ended the process."""
    if process_id := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        return (
            signal.Signals(-status).name if status < 0 else ["read", "refused", "escaped"][status]
        )
    max_bytes = psutil.Process().memory_info().vms + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    resource.setrlimit(resource.RLIMIT_CPU, (3, 4))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        read_image(path)
    except InputError:
        os._exit(1)
    except BaseException as error:
        print(f"  {path.name}: {error!r:.200}", flush=True)
        os._exit(2)
    os._exit(0)


def fuzz_readers(formats_directory, mutation_count):
    """Print the outcomes for each file, and return the number of failures."""
    failure_count = 0
    with TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        paths = {file: file for file in write_synthetic_files(directory)}
        for name, opened_name in REAL_FILES.items():
            for file in (formats_directory / name).parent.iterdir():
                shutil.copyfile(file, directory / file.name)
            paths[directory / Path(name).name] = directory / opened_name
        for file, path in paths.items():
            read_image(path)  # imports the reader's libraries before the fork
            content = file.read_bytes()
            outcomes = Counter()
            for seed in range(mutation_count):
                file.write_bytes(mutate_content(content, np.random.default_rng(seed)))
                outcome = read_in_child_process(path)
                outcomes[outcome] += 1
                if outcome not in ("read", "refused"):
                    failure_count += 1
                    print(f"  {file.name}, seed {seed}: {outcome}", flush=True)
            print(file.name, dict(outcomes), flush=True)
    return failure_count


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    sys.exit(fuzz_readers(Path(sys.argv[1]), count) > 0)
