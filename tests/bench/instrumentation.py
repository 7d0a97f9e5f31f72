"""Patches that log each training and each pass of a model over tiles, for `whole_fold.py`."""

import json
import math
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from irfail.evaluation.cue_reliance import _measure_scrambled_logits, list_scramble_kinds
from irfail.measures.perturbations import CUES
from irfail.measures.sensitivity import _predict_perturbed
from irfail.measures.similarity import _iter_batch_grams
from irfail.training.forward import optimize_for_inference
from irfail.training.method import Method, TrainingContext, run_training
from irfail.training.tile_dataset import TileDataset
from irfail.utils.hashing import compute_digest

# The most versions of each tile that a function predicts. Any other function predicts one.
VARIANT_COUNTS = {
    _predict_perturbed.__code__: len(CUES) + 1,
    _measure_scrambled_logits.__code__: len(list_scramble_kinds(256, 256)),
}


def compute_model_digest(method: Method) -> str:
    """Hash the weights and settings of `method`, except `log_prior`, which only shifts logits."""
    state = method.state_dict()
    weights = [tensor.cpu().numpy() for name, tensor in state.items() if "log_prior" not in name]
    settings = {
        name: value
        for name, value in vars(method).items()
        if isinstance(value, int | float) and name != "training"
    }
    return compute_digest(repr(method), settings, *weights)


def patch_function(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Replace `original` in every loaded irfail module. Later imports get the replacement too."""
    name = original.__name__
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("irfail.") and vars(module).get(name) is original:
            setattr(module, name, replacement)


def install_logging(log_path: Path) -> None:
    """Patch irfail to append one JSON line to `log_path` for each training and each pass.

    Call it once in every process. A line has the fields `kind` ("training" or "pass"), `name`,
    `start`, `end`, `tiles` (a "model digest:tile index" for each tile that a network ran on) and
    `key`, a digest of everything else that determines the result.
    """
    original_iter_chunks = TileDataset.iter_chunks
    input_row_counts = Counter()  # by model digest, in the current pass

    @contextmanager
    def log_event(
        kind: str, name: str, model_digests: Iterable[str], tiles: TileDataset, *key_values: object
    ) -> Iterator[None]:
        """Log the block. `model_digests` is consumed only at its end, so it may be a generator."""
        shape = tiles.images.pixels.shape
        key = compute_digest(name, shape, tiles.device_context.dtype, *key_values)
        start_time = time.time()
        try:
            yield
        finally:
            pairs = [f"{digest[:12]}:{index}" for digest in model_digests for index in tiles.index]
            entry = {"kind": kind, "name": name, "key": key, "tiles": pairs}
            with log_path.open("a") as file:
                print(json.dumps(entry | {"start": start_time, "end": time.time()}), file=file)

    def run_logged_training(method: Method, context: TrainingContext, **options: Any) -> None:
        key_values = (context.tiles.index, context.seed, context.config, options)
        digests = [compute_model_digest(method)]
        with log_event("training", method.name, digests, context.tiles, *key_values):
            run_training(method, context, **options)

    def count_input_rows(digest: str, net: nn.Module, inputs: Sequence[Tensor]) -> None:
        input_row_counts[digest] += len(inputs[0])

    def optimize_with_counters(method: nn.Module, *arguments: Any, **options: Any) -> nn.Module:
        """Return the optimized copy, with a row counter on its network and on each part's."""
        optimized = optimize_for_inference(method, *arguments, **options)
        for name, part in method.named_modules():
            if isinstance(part, Method) and list(part.net.parameters()):
                hook = partial(count_input_rows, compute_model_digest(part))
                optimized.get_submodule(name).net.register_forward_pre_hook(hook)
        return optimized

    def iter_executed_digests(rows_per_pass: int) -> Iterator[str]:
        """Yield each network's digest once for each pass that it made."""
        for digest, row_count in input_row_counts.items():
            yield from [digest] * math.ceil(row_count / rows_per_pass)

    def iter_logged_chunks(
        tiles: TileDataset, name: str, variant_count: int
    ) -> Iterator[TileDataset]:
        input_row_counts.clear()
        with log_event("pass", name, iter_executed_digests(variant_count * len(tiles)), tiles):
            yield from original_iter_chunks(tiles)

    def iter_chunks(tiles: TileDataset) -> Iterator[TileDataset]:
        """Log the iteration as a pass named "module.function" after its caller."""
        caller = sys._getframe(1)
        if caller.f_code is TileDataset.map_chunks.__code__:
            caller = caller.f_back
        module_name = caller.f_globals["__name__"]
        if module_name == TileDataset.__module__:  # the batches of a training, which is logged
            return original_iter_chunks(tiles)
        name = f"{module_name.rpartition('.')[2]}.{caller.f_code.co_name}"
        return iter_logged_chunks(tiles, name, VARIANT_COUNTS.get(caller.f_code, 1))

    def iter_logged_grams(
        method: Method, tiles: TileDataset, layers: Sequence[str]
    ) -> Iterator[Tensor]:
        with log_event("pass", "cka", [compute_model_digest(method)], tiles, tiles.index, layers):
            yield from _iter_batch_grams(method, tiles, layers)

    patch_function(run_training, run_logged_training)
    patch_function(optimize_for_inference, optimize_with_counters)
    patch_function(_iter_batch_grams, iter_logged_grams)
    TileDataset.iter_chunks = iter_chunks
