"""Training time of the small network beside other programs, with the default and with one thread.

Run it with OMP_NUM_THREADS unset, on a machine that is otherwise idle:

    python tests/bench/busy_machine.py --programs 0 1 2

PyTorch is imported before irfail, as it often is in a notebook. `spinning` is PyTorch's own
behavior. On an idle machine the default should equal it, and on a busy one it should stay within
1.3 times `one thread`.
"""

import argparse
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.baseline import Baseline
from irfail.training import threads
from irfail.training.method import TrainingContext


def wait_for_monitor_exit():
    if thread := threads._MONITOR.thread:
        with patch.object(threads, "_IDLE_TIMEOUT_SECONDS", 0):
            thread.join()


def time_training(fold, thread_count, step_count):
    """Return the seconds of one training of `step_count` steps, and its weights."""
    context = TrainingContext(fold.get_tiles("train"), replace(fold.config, steps=step_count), 0)
    with replace(fold.device_context, threads=thread_count).activate():
        method = Baseline(fold.get_task())
        start_time = time.perf_counter()
        method.fit(context)
        return time.perf_counter() - start_time, method.state_dict()


def time_variants(fold, step_count, include_spinning):
    """Return the seconds of each variant, after checking that the monitor changes no weight."""
    thread_count = fold.device_context.threads
    seconds = {}
    seconds["one thread"], _ = time_training(fold, 1, step_count)
    seconds["default"], weights = time_training(fold, thread_count, step_count)
    if include_spinning:
        wait_for_monitor_exit()
        with patch("irfail.training.device.avoid_spinning_when_busy", nullcontext):
            seconds["spinning"], expected_weights = time_training(fold, thread_count, step_count)
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--programs", type=int, nargs="+", default=[0, 1], help="busy loops to run")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-spinning", action="store_true", help="omit the slowest variant")
    arguments = parser.parse_args()

    cohort = irfail.phantom(tiles=96, patients=6)
    fold = make_folds(cohort, Config(device="cpu"), Path("unused")).first_fold
    print(f"{fold.device_context}; median seconds of {arguments.steps} steps")
    time_training(fold, fold.device_context.threads, 3)  # Warm-up.
    for program_count in arguments.programs:
        with ExitStack() as programs:
            for _ in range(program_count):
                process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
                programs.enter_context(process)
                programs.callback(process.kill)
            rounds = [
                time_variants(fold, arguments.steps, not arguments.no_spinning)
                for _ in range(arguments.rounds)
            ]
        medians = {name: statistics.median(row[name] for row in rounds) for name in rounds[0]}
        columns = ", ".join(f"{name} {seconds:.2f}" for name, seconds in medians.items())
        ratio = medians["default"] / medians["one thread"]
        print(f"{program_count} other programs: {columns}; default / one thread = {ratio:.2f}")


if __name__ == "__main__":
    main()
