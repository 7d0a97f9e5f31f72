"""CKA between all 53 convolutions of ResNet50, against the faster of ckatorch and torch-cka.

Both peers run in fp32 on the same batch as irfail, which is standardized outside their timing. The
error is irfail's largest difference, on every fourth layer, from ckatorch in float64.
"""

import contextlib
import copy
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from harness import Comparison, compare_implementations, time_call
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import describe_workload, make_phantom_tiles, train_baseline

from irfail.measures.similarity import compute_layer_cka
from irfail.measures.weight_ablation import get_weight_layers


@torch.no_grad()
def compute_with_ckatorch(
    net: nn.Module, layers: Sequence[str], batches: Iterable[Sequence[Tensor]], device: str
) -> Tensor:
    """Return the CKA matrix of a single batch.

    ckatorch's `CKA` class accepts only 3-D activations, so `cka_base` is called on each pair.
    """
    from ckatorch.core import cka_base

    activations = []
    for name in layers:
        net.get_submodule(name).register_forward_hook(
            lambda layer, inputs, output: activations.append(output.flatten(1))
        )
    ((x, _),) = batches
    net(x.to(device))
    cka = torch.ones(len(layers), len(layers))
    for row, column in itertools.combinations(range(len(layers)), 2):
        similarity = cka_base(activations[row], activations[column], unbiased=True)
        cka[row, column] = similarity
        cka[column, row] = similarity
    return cka


@torch.no_grad()
def compute_with_torch_cka(
    net: nn.Module, layers: Sequence[str], batches: DataLoader, device: str
) -> Tensor:
    """Return the CKA matrix between `net` and a copy of it."""
    from torch_cka import CKA

    cka = CKA(net, copy.deepcopy(net), "a", "b", layers, layers, device)
    cka.compare(batches)
    return cka.export()["CKA"]


PEERS = {"ckatorch": compute_with_ckatorch, "torch-cka": compute_with_torch_cka}


def benchmark_cka(arch: str, tile_size: int, tile_count: int, step_count: int) -> Comparison:
    tiles = make_phantom_tiles(tile_count, tile_size)
    device = tiles.device_context.device
    method = train_baseline(arch, 64, step_count)
    layers = list(get_weight_layers(method.net))
    shuffled_tiles = tiles[np.random.default_rng(0).permutation(tile_count)]
    x = shuffled_tiles.load().cpu()
    loader = DataLoader(TensorDataset(x, shuffled_tiles.y), batch_size=32)

    def run_peer(name: str) -> Tensor:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            return PEERS[name](copy.deepcopy(method.net), layers, loader, device).cpu()

    expected = compute_with_ckatorch(
        copy.deepcopy(method.net).double(), layers[::4], [(x.double(), shuffled_tiles.y)], device
    )
    fastest_peer = min(PEERS, key=lambda name: time_call(partial(run_peer, name))[0])
    return compare_implementations(
        job="cka",
        size=describe_workload(arch, tile_count, tile_size),
        run_irfail=lambda: compute_layer_cka(method, tiles, layers=layers)["cka"],
        peer_name=fastest_peer,
        run_peer=partial(run_peer, fastest_peer),
        compute_error=lambda actual, _: (actual[::4, ::4] - expected).abs().max(),
        tolerance=1e-3,
    )


def run_benchmarks() -> Iterator[Comparison]:
    for tile_size in 64, 128:
        yield benchmark_cka("resnet50", tile_size, tile_count=32, step_count=20)
