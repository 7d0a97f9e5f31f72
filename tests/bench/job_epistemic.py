"""Six uncertainty scores from a model and tiles, against pytorch-ood's detectors.

Each detector is fitted on a DataLoader and called on batches, as in that library's tutorial. Its
tiles are standardized outside the timing. Both sides extract features in fp32, as the uncertainty
section does. The error is 1 minus the lowest rank correlation among the four scores that both
libraries define identically. The two Gaussian scores are timed but not compared, because irfail
shrinks their covariances.
"""

import logging
from collections.abc import Iterator

import torch
from harness import Comparison, compare_implementations
from pytorch_ood import detector
from scipy.stats import spearmanr
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.utils.data import DataLoader, TensorDataset
from workloads import copy_for_peer, describe_workload, make_phantom_tiles, train_baseline

from irfail.measures.ood_scores import FeatureBank, compute_vim_subspace
from irfail.training.forward import compute_outputs, find_head_name

COMPARED_SCORES = ["ASH", "KNN", "NNGuide", "ViM"]
TIMED_SCORES = [*COMPARED_SCORES, "Mahalanobis", "GDA"]
PEER_BATCH_SIZE = 32


@torch.no_grad()
def score_with_pytorch_ood(
    backbone: nn.Module, head: nn.Linear, vim_rank: int, train_loader: DataLoader, test_x: Tensor
) -> dict[str, Tensor]:
    """Fit a detector for each of `TIMED_SCORES`, and return its `(N,)` scores of `test_x`."""
    detectors = {
        "ASH": detector.ASH(
            lambda x: backbone(x)[..., None, None],
            lambda features: head(features.flatten(1)),
            "ash-b",
        ),
        "KNN": detector.KNN(lambda x: normalize(backbone(x)), k=10),
        "NNGuide": detector.NNGuide(backbone, head),
        "ViM": detector.ViM(backbone, vim_rank, head.weight, head.bias),
        "Mahalanobis": detector.Mahalanobis(backbone),
        "GDA": detector.GMM(backbone),
    }
    scores = {}
    for name, ood_detector in detectors.items():
        ood_detector.to(test_x.device).fit(train_loader)
        batch_scores = [ood_detector(batch) for batch in test_x.split(PEER_BATCH_SIZE)]
        scores[name] = torch.cat(batch_scores).cpu()
    return scores


def compute_rank_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    return 1 - min(spearmanr(actual[name], expected[name]).statistic for name in COMPARED_SCORES)


def benchmark_scores(arch: str, tile_size: int, tile_count: int, step_count: int) -> Comparison:
    logging.getLogger("pytorch_ood").setLevel(logging.ERROR)
    tiles = make_phantom_tiles(tile_count, tile_size).to_float32()
    method = train_baseline(arch, 64, step_count)
    train_count = 7 * tile_count // 10
    train_tiles = tiles[:train_count]
    test_tiles = tiles[train_count:]

    backbone = copy_for_peer(method.net)
    head_name = find_head_name(backbone)
    head = backbone.get_submodule(head_name)
    backbone.set_submodule(head_name, nn.Identity())
    train_loader = DataLoader(TensorDataset(train_tiles.load(), train_tiles.y), PEER_BATCH_SIZE)
    test_x = test_tiles.load()

    def fit_feature_bank() -> FeatureBank:
        return FeatureBank.fit(compute_outputs(method, train_tiles).features, train_tiles.y, head)

    def score_with_irfail() -> dict[str, Tensor]:
        bank = fit_feature_bank()
        return bank.compute_scores(compute_outputs(method, test_tiles).features, TIMED_SCORES)

    _, vim_axes = compute_vim_subspace(fit_feature_bank())
    vim_rank = vim_axes.shape[1]
    return compare_implementations(
        job="epistemic",
        size=describe_workload(arch, tile_count, tile_size),
        run_irfail=score_with_irfail,
        peer_name="pytorch-ood",
        run_peer=lambda: score_with_pytorch_ood(backbone, head, vim_rank, train_loader, test_x),
        compute_error=compute_rank_error,
        tolerance=0.05,
        round_count=1 if arch == "resnet50" else 3,
    )


def run_benchmarks() -> Iterator[Comparison]:
    yield benchmark_scores("resnet50", tile_size=64, tile_count=3000, step_count=20)
    yield benchmark_scores("small", tile_size=64, tile_count=2240, step_count=150)
