"""Timing and memory utilities, and the comparison of irfail with a peer implementation."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, SupportsFloat

import psutil
import torch


@dataclass(frozen=True)
class Comparison:
    """The result of one job at one size. The field names are the keys of `run.py --json`."""

    job: str
    size: str
    ours_s: float  # irfail's median time, in seconds
    peer: str
    peer_s: float  # the peer's median time, in seconds
    ratio: float  # peer_s / ours_s
    max_error: float
    tolerance: float

    @property
    def is_within_tolerance(self) -> bool:
        """Whether `max_error` is at most `tolerance`. A NaN error is not."""
        return self.max_error <= self.tolerance


def time_call[T](function: Callable[[], T]) -> tuple[float, T]:
    """Return the seconds that `function()` takes, including queued GPU work, and its result."""
    start_time = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time, result


def get_private_bytes(process: psutil.Process) -> int:
    """Return the resident memory of `process` that is not shared or file-backed. Linux only."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def compare_implementations(
    *,
    job: str,
    size: str,
    run_irfail: Callable[[], Any],
    peer_name: str,
    run_peer: Callable[[], Any],
    compute_error: Callable[[Any, Any], SupportsFloat],
    tolerance: float,
    round_count: int = 3,
) -> Comparison:
    """Alternate `run_irfail` and `run_peer` for `round_count` rounds, and compare median times.

    `compute_error` receives the last round's results: irfail's, then the peer's.
    """
    irfail_times = []
    peer_times = []
    for _ in range(round_count):
        results = []
        for function, times in (run_irfail, irfail_times), (run_peer, peer_times):
            seconds, result = time_call(function)
            times.append(seconds)
            results.append(result)
    irfail_seconds = statistics.median(irfail_times)
    peer_seconds = statistics.median(peer_times)
    return Comparison(
        job=job,
        size=size,
        ours_s=irfail_seconds,
        peer=peer_name,
        peer_s=peer_seconds,
        ratio=peer_seconds / irfail_seconds,
        max_error=float(compute_error(*results)),
        tolerance=tolerance,
    )
