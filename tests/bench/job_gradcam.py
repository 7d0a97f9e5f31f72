"""Grad-CAM++ maps, against pytorch-grad-cam used as its README shows, in batches of 32.

The peer's tiles are standardized outside the timing. The error is the mean absolute difference
between the maps, whose values range from 0 to 1.
"""

from collections.abc import Iterator

import numpy as np
from harness import Comparison, compare_implementations
from pytorch_grad_cam import GradCAMPlusPlus
from pytorch_grad_cam.utils.model_targets import ClassifierOutputTarget
from workloads import HAS_CUDA, copy_for_peer, describe_workload, make_phantom_tiles, train_baseline

from irfail.measures.saliency import SaliencyMapper

TARGET_LAYERS = {"resnet50": "layer4.2", "small": "layer3"}
PEER_BATCH_SIZE = 32


def benchmark_maps(arch: str, tile_size: int, tile_count: int, step_count: int) -> Comparison:
    tiles = make_phantom_tiles(tile_count, tile_size)
    method = train_baseline(arch, 64, step_count)
    net = copy_for_peer(method.net)
    x = tiles.load()
    targets = [ClassifierOutputTarget(class_index) for class_index in tiles.y.tolist()]

    def run_peer() -> np.ndarray:
        maps = []
        with GradCAMPlusPlus(net, [net.get_submodule(TARGET_LAYERS[arch])]) as grad_cam:
            for start in range(0, tile_count, PEER_BATCH_SIZE):
                rows = slice(start, start + PEER_BATCH_SIZE)
                maps.append(grad_cam(x[rows], targets[rows]))
        return np.vstack(maps)

    return compare_implementations(
        job="gradcam",
        size=describe_workload(arch, tile_count, tile_size),
        run_irfail=lambda: np.stack(list(SaliencyMapper(method, tiles).iter_maps(tiles))),
        peer_name="pytorch-grad-cam",
        run_peer=run_peer,
        compute_error=lambda actual, expected: np.abs(actual - expected).mean(),
        tolerance=0.02,
    )


def run_benchmarks() -> Iterator[Comparison]:
    yield benchmark_maps("resnet50", tile_size=256, tile_count=32, step_count=20)
    yield benchmark_maps("resnet50", tile_size=128, tile_count=128, step_count=20)
    yield benchmark_maps("small", tile_size=64, tile_count=768, step_count=150)
    if HAS_CUDA:  # On a GPU, setup time dominates the sizes above.
        yield benchmark_maps("resnet50", tile_size=256, tile_count=512, step_count=1000)
