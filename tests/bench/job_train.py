"""Training as a Python caller gets it by default, against three loops that a user might write.

These jobs do not call `enable_memory_reuse`, so both sides run with the default allocator. irfail
tunes the allocator only in processes that it starts (the command line, local workers and Slurm
jobs), and these jobs do not measure that gain.

- The plain loop runs in fp32. Its tiles are standardized and on the device before the timing.
- The DataLoader loop, on a GPU only, is the plain loop with 8 loader workers and pinned memory.
- The tuned loop is the plain loop with channels-last, autocast, bf16 tiles and the fused optimizer.

irfail's time includes preparing the tiles. The error is the absolute difference from fp32 in the
first step's loss, with the same weights and batch.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from harness import Comparison, compare_implementations
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, RandomSampler, TensorDataset
from workloads import BAND_COUNT, HAS_CUDA, build_baseline, make_phantom_tiles

from irfail.config import Config
from irfail.training.loop import Update
from irfail.training.method import Method, TrainingContext
from irfail.training.tile_dataset import Batch, TileDataset

LEARNING_RATE = 1e-4


class TrainingSize(NamedTuple):
    arch: str
    tile_size: int
    batch_size: int
    step_count: int


CUDA_SIZES = [
    TrainingSize("resnet50", tile_size=256, batch_size=64, step_count=100),
    TrainingSize("resnet50", tile_size=64, batch_size=64, step_count=100),
    TrainingSize("small", tile_size=64, batch_size=32, step_count=300),
]
CPU_SIZES = [
    TrainingSize("resnet50", tile_size=256, batch_size=16, step_count=5),
    TrainingSize("resnet50", tile_size=128, batch_size=64, step_count=5),
    TrainingSize("resnet50", tile_size=64, batch_size=64, step_count=12),
    TrainingSize("small", tile_size=64, batch_size=32, step_count=150),
]
FP32_SIZES = [
    TrainingSize("resnet50", tile_size=128, batch_size=32, step_count=4),
    TrainingSize("resnet50", tile_size=64, batch_size=64, step_count=6),
    TrainingSize("small", tile_size=64, batch_size=32, step_count=150),
]
SIZES = CUDA_SIZES if HAS_CUDA else CPU_SIZES


def apply_random_symmetry(x: Tensor) -> Tensor:
    for axis in -2, -1:
        if torch.rand(1) < 0.5:
            x = x.flip(axis)
    return x.mT if torch.rand(1) < 0.5 else x


class AugmentedDataset(TensorDataset):
    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        x, y = super().__getitem__(index)
        return apply_random_symmetry(x), y


def iter_random_batches(
    x: Tensor, y: Tensor, batch_size: int, step_count: int, memory_format: torch.memory_format
) -> Iterator[tuple[Tensor, Tensor]]:
    for _ in range(step_count):
        rows = torch.randperm(len(x), device=x.device)[:batch_size]
        yield apply_random_symmetry(x[rows]).contiguous(memory_format=memory_format), y[rows]


def train_network(
    net: nn.Module,
    batches: Iterable[Sequence[Tensor]],
    step_count: int,
    *,
    use_bf16: bool = False,
    fused: bool | None = None,
) -> None:
    optimizer = torch.optim.AdamW(
        net.parameters(), LEARNING_RATE, betas=(0.9, 0.99), weight_decay=1e-4, fused=fused
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for x, y in batches:
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, enabled=use_bf16):
            loss = cross_entropy(net(x), y)
        loss.backward()
        optimizer.step()
        scheduler.step()


def prepare_plain_loop(
    net: nn.Module, tiles: TileDataset, batch_size: int, step_count: int
) -> Callable[[], None]:
    x = tiles.load()
    y = tiles.y.to(x.device)

    def run_loop() -> None:
        batches = iter_random_batches(x, y, batch_size, step_count, torch.contiguous_format)
        train_network(net, batches, step_count)

    return run_loop


def prepare_loader_loop(
    net: nn.Module, tiles: TileDataset, batch_size: int, step_count: int
) -> Callable[[], None]:
    dataset = AugmentedDataset(tiles.load().cpu(), tiles.y)
    loader = DataLoader(
        dataset,
        batch_size,
        sampler=RandomSampler(dataset, num_samples=batch_size * step_count),
        num_workers=8,
        pin_memory=True,
        persistent_workers=True,
    )

    def run_loop() -> None:
        batches = ([tensor.cuda(non_blocking=True) for tensor in batch] for batch in loader)
        train_network(net, batches, step_count)

    return run_loop


def prepare_tuned_loop(
    net: nn.Module, tiles: TileDataset, batch_size: int, step_count: int
) -> Callable[[], None]:
    dtype = tiles.device_context.dtype
    x = tiles.load().to(dtype, memory_format=torch.channels_last)
    y = tiles.y.to(x.device)
    net.to(memory_format=torch.channels_last)

    def run_loop() -> None:
        batches = iter_random_batches(x, y, batch_size, step_count, torch.channels_last)
        train_network(net, batches, step_count, use_bf16=dtype is torch.bfloat16, fused=True)

    return run_loop


class Peer(NamedTuple):
    name: str
    # Does the untimed setup, and returns the function to time.
    prepare_loop: Callable[[nn.Module, TileDataset, int, int], Callable[[], None]]


PLAIN_PEER = Peer("plain fp32 loop", prepare_plain_loop)
LOADER_PEER = Peer("plain fp32 loop with a DataLoader", prepare_loader_loop)
TUNED_PEER = Peer("hand-tuned loop", prepare_tuned_loop)


@torch.no_grad()
def compute_fp32_loss(net: nn.Module, batch: Batch) -> float:
    with torch.autocast(batch.x.device.type, enabled=False):
        return cross_entropy(net(batch.x.float().contiguous()), batch.y).item()


def compute_first_loss_error(size: TrainingSize, context: TrainingContext) -> float:
    """Train a new baseline for one step, and return its loss's absolute difference from fp32."""
    method = build_baseline(size.arch, size.tile_size)
    fp32_net = copy.deepcopy(method.net).to(context.tiles.device_context.device)
    errors = []

    def record_updates(batch: Batch, step: int) -> Iterator[Update]:
        for update in Method.updates(method, batch, step):
            errors.append(abs(update.loss.item() - compute_fp32_loss(fp32_net, batch)))
            yield update

    method.updates = record_updates
    method.fit(replace(context, config=replace(context.config, steps=1)))
    return errors[0]


def benchmark_training(
    job: str, peer: Peer, size: TrainingSize, *, precision: Literal["auto", "fp32"] = "auto"
) -> Comparison:
    arch, tile_size, batch_size, step_count = size
    tile_count = 512 if HAS_CUDA else 2 * batch_size
    tiles = make_phantom_tiles(tile_count, tile_size, precision=precision)
    config = Config(steps=step_count, batch_size=batch_size, learning_rate=LEARNING_RATE)
    context = TrainingContext(tiles, config, seed=0)
    method = build_baseline(arch, tile_size)
    peer_net = build_baseline(arch, tile_size).net.to(tiles.device_context.device)

    # Each of these two calls runs one step, which warms up its side.
    loss_error = compute_first_loss_error(size, context)
    peer.prepare_loop(peer_net, tiles, batch_size, 1)()
    batch_shape = f"{batch_size} x {BAND_COUNT} x {tile_size} x {tile_size}"
    return compare_implementations(
        job=job,
        size=f"{arch}, {step_count} steps of {batch_shape}",
        run_irfail=lambda: method.fit(context),
        peer_name=peer.name,
        run_peer=peer.prepare_loop(peer_net, tiles, batch_size, step_count),
        compute_error=lambda *_: loss_error,
        tolerance=0.05,
    )


def run_benchmarks() -> Iterator[Comparison]:
    peers = [LOADER_PEER, PLAIN_PEER] if HAS_CUDA else [PLAIN_PEER]
    for peer in peers:
        for size in SIZES:
            yield benchmark_training("train", peer, size)


def run_tuned_benchmarks() -> Iterator[Comparison]:
    for size in SIZES:
        yield benchmark_training("train_tuned", TUNED_PEER, size)


def run_fp32_benchmarks() -> Iterator[Comparison]:
    """Measure the code path of a CPU without bf16."""
    for size in FP32_SIZES:
        yield benchmark_training("train_fp32", PLAIN_PEER, size, precision="fp32")
