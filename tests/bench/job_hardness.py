"""The seven hardness metrics over ten checkpoints, against plain fp32 passes for each metric.

The peer's tiles are standardized outside the timing, and it accumulates the variance of gradients
as running sums. The error is the 95th percentile of the absolute differences in composite hardness.
The maximum is not used, because rounding can move a tile across a decision boundary, which changes
a count by 1.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from harness import Comparison, compare_implementations
from sklearn.covariance import LedoitWolf
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor, nn
from workloads import build_baseline, copy_for_peer, describe_workload, make_phantom_tiles

from irfail.config import Config
from irfail.measures.hardness import (
    compute_composite_hardness,
    compute_hardness_metrics,
    select_probed_layers,
)
from irfail.training.forward import find_head_name
from irfail.training.method import Method, TrainingContext
from irfail.training.operator_fusion import fold_batch_norms
from irfail.training.tile_dataset import TileDataset

CHECKPOINT_COUNT = 10
NEVER_LEARNED_COUNT = CHECKPOINT_COUNT // 2 + 1  # exceeds any possible count of forgetting events
PEER_BATCH_SIZE = 32


@torch.no_grad()
def predict_logits(nets: Sequence[nn.Module], x: Tensor) -> Tensor:
    """Return `(checkpoints, N, classes)` logits."""
    batches = x.split(PEER_BATCH_SIZE)
    return torch.stack([torch.cat([net(batch) for batch in batches]) for net in nets]).cpu()


def collect_activations(
    net: nn.Module, x: Tensor, layers: Sequence[str], kind: Literal["input", "pooled_output"]
) -> list[np.ndarray]:
    """Return the `(N, D)` input, or spatial mean of the output, of each of `layers`."""
    batches_by_layer = {name: [] for name in layers}

    def store_batch(name: str, layer: nn.Module, inputs: Sequence[Tensor], output: Tensor) -> None:
        activations = inputs[0] if kind == "input" else output.mean((2, 3))
        batches_by_layer[name].append(activations.cpu())

    with ExitStack() as hooks:
        for name in layers:
            layer = net.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(store_batch, name)))
        predict_logits([net], x)
    return [torch.cat(batches).numpy() for batches in batches_by_layer.values()]


def compute_gradient_variance(nets: Sequence[nn.Module], x: Tensor, y: Tensor) -> Tensor:
    sums = torch.zeros(2, len(x), *x.shape[2:], dtype=torch.float64, device=x.device)
    for net in nets:
        for rows in torch.arange(len(x)).split(PEER_BATCH_SIZE):
            batch = x[rows].requires_grad_()
            true_class_logits = net(batch)[range(len(rows)), y[rows]]
            gradient = torch.autograd.grad(true_class_logits.sum(), batch)[0].mean(1)
            sums[:, rows] += torch.stack([gradient, gradient**2])
    mean, mean_square = sums / len(nets)
    return (mean_square - mean**2).clamp(min=0).sqrt().mean((1, 2)).cpu()


def compute_probe_depth(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return the number, from 1, of the first layer whose k-NN probe classifies each tile."""
    is_correct = [
        KNeighborsClassifier(25).fit(activations, y).predict(None) == y.numpy()
        for activations in collect_activations(net, x, select_probed_layers(net), "pooled_output")
    ]
    return torch.tensor(np.argmax([*is_correct, np.ones(len(y))], 0) + 1)


def compute_prototypicality(net: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Return each tile's squared Mahalanobis distance from the nearest class mean."""
    (features,) = collect_activations(net, x, [find_head_name(net)], "input")
    class_means = np.stack([features[y == class_index].mean(0) for class_index in (0, 1)])
    precision = LedoitWolf(assume_centered=True).fit(features - class_means[y]).precision_
    distances = [
        (((features - mean) @ precision) * (features - mean)).sum(1) for mean in class_means
    ]
    return torch.tensor(np.min(distances, 0))


def compute_peer_metrics(nets: Sequence[nn.Module], x: Tensor, y: Tensor) -> dict[str, Tensor]:
    """Return the seven `(N,)` metrics. Each makes its own passes over `x`."""
    one_hot = torch.eye(2)[y]
    final_net = copy.deepcopy(nets[-1])
    fold_batch_norms(final_net)  # so that both sides probe the same activations
    is_correct = predict_logits(nets, x).argmax(2) == y
    forgetting_counts = (is_correct[:-1] & ~is_correct[1:]).sum(0)
    return {
        "learning_speed": (predict_logits(nets, x).argmax(2) == y).float().mean(0),
        "forgetting": forgetting_counts.where(is_correct.any(0), NEVER_LEARNED_COUNT),
        "aum": (predict_logits(nets, x) * (2 * one_hot - 1)).sum(2).mean(0),
        "el2n": (predict_logits(nets, x).softmax(2) - one_hot).norm(dim=2).mean(0),
        "depth": compute_probe_depth(final_net, x, y),
        "vog": compute_gradient_variance(nets, x, y),
        "prototypicality": compute_prototypicality(final_net, x, y),
    }


def train_checkpoints(
    arch: str, tile_size: int, tiles: TileDataset, step_count: int
) -> list[Method]:
    """Return evenly spaced checkpoints. `step_count` must be a multiple of `CHECKPOINT_COUNT`."""
    checkpoints = []

    def save_checkpoint(method: Method, step: int) -> None:
        if step % (step_count // CHECKPOINT_COUNT) == 0:
            checkpoints.append(copy.deepcopy(method).eval().requires_grad_(False))

    learning_rate = 2e-3 if arch == "small" else 1e-4
    config = Config(steps=step_count, batch_size=16, learning_rate=learning_rate)
    context = TrainingContext(tiles, config, seed=0, after_step=save_checkpoint)
    build_baseline(arch, tile_size).fit(context)
    return checkpoints


def benchmark_hardness(arch: str, tile_size: int, tile_count: int, step_count: int) -> Comparison:
    tiles = make_phantom_tiles(tile_count, tile_size)
    checkpoints = train_checkpoints(arch, tile_size, tiles, step_count)
    nets = [copy_for_peer(checkpoint.net) for checkpoint in checkpoints]
    x = tiles.load()

    def compute_error(actual: pd.DataFrame, expected: pd.DataFrame) -> float:
        return (actual["hardness"] - expected["hardness"]).abs().quantile(0.95)

    return compare_implementations(
        job="hardness",
        size=describe_workload(arch, tile_count, tile_size),
        run_irfail=lambda: compute_composite_hardness(compute_hardness_metrics(checkpoints, tiles)),
        peer_name="a plain pass per metric",
        run_peer=lambda: compute_composite_hardness(compute_peer_metrics(nets, x, tiles.y)),
        compute_error=compute_error,
        tolerance=0.05,
        round_count=1 if arch == "resnet50" else 3,
    )


def run_benchmarks() -> Iterator[Comparison]:
    yield benchmark_hardness("resnet50", tile_size=64, tile_count=128, step_count=40)
    yield benchmark_hardness("small", tile_size=64, tile_count=768, step_count=100)
