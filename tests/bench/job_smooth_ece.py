"""A rejection curve of SmoothECE, against one call of relplot for each of its points.

Confidences are at most 0.998, because relplot loses probability mass above that. The error is the
largest difference between the curves.
"""

from collections.abc import Iterator

import numpy as np
import relplot
from harness import Comparison, compare_implementations

from irfail.measures.calibration import compute_rejection_curve

MAX_REJECTED_PERCENT = 95
MIN_RETAINED_COUNT = 50


def compute_curve_with_relplot(
    confidence: np.ndarray, is_correct: np.ndarray, uncertainty: np.ndarray
) -> list[float]:
    order = uncertainty.argsort()
    tile_count = len(order)
    curve = []
    for rejected_percent in range(MAX_REJECTED_PERCENT + 1):
        retained = order[: tile_count - tile_count * rejected_percent // 100]
        if len(retained) >= MIN_RETAINED_COUNT:
            curve.append(relplot.smECE(confidence[retained], is_correct[retained]))
    return curve


def benchmark_curve(tile_count: int) -> Comparison:
    rng = np.random.default_rng(0)
    confidence = rng.uniform(0.5, 0.998, tile_count)
    uncertainty = rng.random(tile_count)
    is_correct = rng.random(tile_count) < confidence - 0.3 * uncertainty
    return compare_implementations(
        job="smooth_ece",
        size=f"a rejection curve of {tile_count} tiles",
        run_irfail=lambda: compute_rejection_curve(confidence, is_correct, uncertainty),
        peer_name="relplot",
        run_peer=lambda: compute_curve_with_relplot(confidence, is_correct, uncertainty),
        compute_error=lambda actual, expected: np.abs(actual - expected).max(),
        tolerance=0.002,
    )


def run_benchmarks() -> Iterator[Comparison]:
    for tile_count in 2900, 300:
        yield benchmark_curve(tile_count)
