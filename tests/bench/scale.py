"""Time and peak private memory of `irfail ingest` as cubes grow. Needs Linux and 10 GB of disk.

python tests/bench/scale.py
"""

import subprocess
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from harness import get_private_bytes
from job_ingest import write_envi_slides

IRFAIL_EXECUTABLE = Path(sysconfig.get_path("scripts")) / "irfail"
CUBE_SIZES = [(10, 3200), (10, 10112), (1000, 1024)]  # band count, and side length in pixels


def measure_command(command: list[str | Path]) -> tuple[float, int]:
    """Run `command`, and return its wall time in seconds and its peak private bytes."""
    start_time = time.perf_counter()
    peak_bytes = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, get_private_bytes(process))
        time.sleep(0.02)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - start_time, peak_bytes


def benchmark_cube(band_count: int, slide_size: int) -> None:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        sheet_path = write_envi_slides(directory, 1, band_count, slide_size)
        command = [IRFAIL_EXECUTABLE, "ingest", sheet_path, "--out", directory / "store"]
        seconds, peak_bytes = measure_command(command)
    cube_bytes = 4 * band_count * slide_size**2
    print(
        f"{band_count} x {slide_size} x {slide_size} ({cube_bytes / 1e9:.1f} GB): "
        f"{seconds:5.1f} s, {peak_bytes / 1e9:.2f} GB private",
        flush=True,
    )


def main() -> None:
    for band_count, slide_size in CUBE_SIZES:
        benchmark_cube(band_count, slide_size)


if __name__ == "__main__":
    main()
