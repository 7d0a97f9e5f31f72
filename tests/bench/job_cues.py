"""The cue sweep, against a plain fp32 loop over the 22 perturbations.

Both use the same random parameters. The error is the largest difference in any cue's share.
"""

from collections.abc import Iterator

import torch
from harness import Comparison, compare_implementations
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from workloads import (
    BAND_COUNT,
    HAS_CUDA,
    copy_for_peer,
    describe_workload,
    make_phantom_tiles,
    train_baseline,
)

from irfail.measures.perturbations import (
    CUES,
    OCTAVE_CENTERS,
    PerturbationParameters,
    sample_perturbation_parameters,
)
from irfail.measures.sensitivity import aggregate_cue_shares, compute_js_divergence, sweep_cues

PEER_BATCH_SIZE = 64


def remove_octave(x: Tensor, level: int) -> Tensor:
    tile_size = x.shape[-1]
    radius = torch.hypot(torch.fft.fftfreq(tile_size)[:, None], torch.fft.rfftfreq(tile_size))
    edges = [0, *(OCTAVE_CENTERS[1:] / 2**0.5), 1]
    is_retained = ((radius < edges[level - 1]) | (radius >= edges[level])).to(x.device)
    return torch.fft.irfft2(torch.fft.rfft2(x) * is_retained, (tile_size, tile_size))


def blur_tiles(x: Tensor, level: int, sigmas: Tensor) -> Tensor:
    tile_count, band_count = x.shape[:2]
    plane_count = tile_count * band_count
    radius = 2 * level + 2
    offsets = torch.arange(-radius, radius + 1, device=x.device)
    kernels = torch.exp(-0.5 * (offsets / sigmas[:, None]) ** 2)
    kernels = (kernels / kernels.sum(1, keepdim=True)).repeat_interleave(band_count, 0)
    planes = pad(x, [radius] * 4, "reflect").flatten(0, 1)[None]
    planes = conv2d(planes, kernels[:, None, :, None], groups=plane_count)
    return conv2d(planes, kernels[:, None, None, :], groups=plane_count).view_as(x)


def permute_cells(x: Tensor, level: int, permutations: Tensor) -> Tensor:
    tile_count, band_count, tile_size, _ = x.shape
    grid_size = level + 1
    cell_size = tile_size // grid_size
    extent = grid_size * cell_size
    output = x.clone()
    cells = x[..., :extent, :extent]
    cells = cells.reshape(tile_count, band_count, grid_size, cell_size, grid_size, cell_size)
    cells = cells.permute(0, 2, 4, 1, 3, 5).flatten(1, 2)
    cells = cells[torch.arange(tile_count)[:, None], permutations]
    cells = cells.unflatten(1, (grid_size, grid_size)).permute(0, 3, 1, 4, 2, 5)
    output[..., :extent, :extent] = cells.reshape(tile_count, band_count, extent, extent)
    return output


def perturb_batch(
    x: Tensor, rows: Tensor, cue: str, level: int, parameters: PerturbationParameters
) -> Tensor:
    """Return `x[rows]` under `cue` at `level`, which counts from 1."""
    match cue:
        case "frequency":
            return remove_octave(x[rows], level)
        case "color":
            return x[rows] + parameters.color[level - 1][rows, :, None, None]
        case "texture":
            return blur_tiles(x[rows], level, parameters.texture[level - 1][rows])
        case "shape":
            return permute_cells(x[rows], level, parameters.shape[level - 1][rows])
    raise ValueError(f"cue={cue!r} has no peer implementation; add one to perturb_batch")


@torch.no_grad()
def run_plain_sweep(model: nn.Module, x: Tensor, parameters: PerturbationParameters) -> Tensor:
    """Return the `(N, 22)` divergences of the standardized tiles `x`."""
    batches = torch.arange(len(x)).split(PEER_BATCH_SIZE)
    intact_logits = torch.cat([model(x[rows]) for rows in batches])
    divergences = []
    for cue, level in CUES:
        logits = [model(perturb_batch(x, rows, cue, level, parameters)) for rows in batches]
        divergences.append(compute_js_divergence(intact_logits, torch.cat(logits)))
    return torch.stack(divergences, 1).cpu()


def compute_share_error(actual: Tensor, expected: Tensor) -> Tensor:
    return (aggregate_cue_shares(actual) - aggregate_cue_shares(expected)).abs().max()


def benchmark_sweep(arch: str, tile_size: int, tile_count: int, step_count: int) -> Comparison:
    tiles = make_phantom_tiles(tile_count, tile_size)
    is_slow = tile_size == 256 and not HAS_CUDA  # trained on smaller tiles, and timed once
    method = train_baseline(arch, 128 if is_slow else tile_size, step_count)
    peer_model = copy_for_peer(method)
    x = tiles.load()
    parameters = sample_perturbation_parameters(tiles.index, BAND_COUNT, seed=0, device=x.device)
    return compare_implementations(
        job="cues",
        size=describe_workload(arch, tile_count, tile_size),
        run_irfail=lambda: sweep_cues(method, tiles)["js"],
        peer_name="plain fp32 loop",
        run_peer=lambda: run_plain_sweep(peer_model, x, parameters),
        compute_error=compute_share_error,
        tolerance=0.01,
        round_count=1 if is_slow else 3,
    )


def run_benchmarks() -> Iterator[Comparison]:
    if HAS_CUDA:
        yield benchmark_sweep("resnet50", tile_size=256, tile_count=512, step_count=1000)
        yield benchmark_sweep("small", tile_size=64, tile_count=2048, step_count=300)
    else:
        for tile_size, tile_count in (256, 64), (128, 128), (64, 256):
            yield benchmark_sweep("resnet50", tile_size, tile_count, step_count=400)
        yield benchmark_sweep("small", tile_size=64, tile_count=768, step_count=300)
