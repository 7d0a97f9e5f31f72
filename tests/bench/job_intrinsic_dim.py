"""Three estimates of intrinsic dimension, against three calls of scikit-dimension.

The error is the largest relative difference between the estimates.
"""

from collections.abc import Iterator

import numpy as np
from harness import Comparison, compare_implementations
from skdim.id import MLE, TwoNN, lPCA

from irfail.measures.intrinsic_dim import effective_dimension

LATENT_DIMENSION = 12


def estimate_with_skdim(features: np.ndarray) -> dict[str, float]:
    local_pca = lPCA(ver="ratio", alphaRatio=0.95).fit_pw(features, n_neighbors=20)
    return {
        "lpca": local_pca.dimension_pw_.mean(),
        "two_nn": TwoNN().fit(features).dimension_,
        "mle": MLE().fit(features, n_neighbors=6).dimension_,
    }


def compute_relative_error(actual: dict[str, float], expected: dict[str, float]) -> float:
    return np.max([abs(actual[name] / expected[name] - 1) for name in expected])


def benchmark_estimates(point_count: int, feature_count: int) -> Comparison:
    rng = np.random.default_rng(0)
    latent_points = rng.normal(size=(point_count, LATENT_DIMENSION))
    projection = rng.normal(size=(LATENT_DIMENSION, feature_count))
    features = (latent_points @ projection).clip(0).astype(np.float32)
    return compare_implementations(
        job="intrinsic_dim",
        size=f"{point_count} x {feature_count} features",
        run_irfail=lambda: effective_dimension(features),
        peer_name="scikit-dimension",
        run_peer=lambda: estimate_with_skdim(features),
        compute_error=compute_relative_error,
        tolerance=1e-3,
    )


def run_benchmarks() -> Iterator[Comparison]:
    yield benchmark_estimates(point_count=2900, feature_count=2048)
    yield benchmark_estimates(point_count=750, feature_count=64)
