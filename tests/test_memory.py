"""Peak memory does not grow with the input size, beyond the size of the results."""

import subprocess
import sys

import pytest

# Each workload defines `run_workload(scale)`, whose input size is proportional to `scale`.
FORWARD_PASS_WORKLOAD = """
import numpy as np
import torch
from irfail.datasets.cohort import ImageStack
from irfail.methods.baseline import Baseline
from irfail.models.factory import Task
from irfail.training.device import DeviceContext
from irfail.training.forward import compute_outputs
from irfail.training.tile_dataset import Standardizer, TileDataset

images = ImageStack.from_array(np.random.default_rng(0).random((8, 10, 256, 256), np.float32), "x")
device_context = DeviceContext("cpu", torch.float32, 2)
tiles = TileDataset(images, np.zeros(8, int), np.arange(8), Standardizer(10), device_context)
model = Baseline(Task("small", 10, 2, 256, 256)).eval()

def run_workload(scale):
    compute_outputs(model, tiles[np.arange(90 * scale) % 8])
"""
NEIGHBOR_SEARCH_WORKLOAD = """
import torch
from irfail.measures.distances import find_top_inner_products

def run_workload(scale):
    find_top_inner_products(*torch.randn(2, 3000 * scale, 16), 25)
"""
PRINT_PEAK_BYTES = """
import resource

torch.empty(8_000_000)  # after this is freed, glibc serves arrays of this size from its heap
for scale in 1, 10:
    run_workload(scale)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in KiB only on Linux")
@pytest.mark.parametrize(
    "workload",
    [FORWARD_PASS_WORKLOAD, NEIGHBOR_SEARCH_WORKLOAD],
    ids=["forward_pass", "neighbor_search"],
)
def test_peak_memory_is_constant_for_ten_times_the_input(workload):
    output = subprocess.check_output([sys.executable, "-c", workload + PRINT_PEAK_BYTES])
    small_input_peak, large_input_peak = map(int, output.split())
    assert large_input_peak - small_input_peak < 3e8
