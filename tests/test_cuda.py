"""Training, prediction and measurement on an NVIDIA GPU. Run with `pytest -m cuda`."""

import numpy as np
import pytest
import torch

import irfail
from irfail.config import Config
from irfail.evaluation.cross_validation import make_folds
from irfail.measures.saliency import SaliencyMapper
from irfail.measures.sensitivity import aggregate_cue_shares, sweep_cues
from irfail.methods.baseline import BASELINE, Baseline
from irfail.models.factory import Task
from irfail.training.device import DeviceContext
from irfail.training.forward import compute_outputs
from irfail.training.loop import Update
from irfail.training.method import Method, ModelSpec, TrainingContext

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"),
]


@pytest.fixture
def fold(tiny_cohort, tmp_path, monkeypatch):
    """A fold on the GPU, with deterministic cuDNN kernels."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return make_folds(tiny_cohort, Config(steps=30, stain_steps=30), tmp_path).first_fold


def test_diagnose_selects_cuda_and_reaches_the_cpu_verdict(tmp_path):
    result = irfail.diagnose("phantom:", out=tmp_path)
    assert result.cross_validation.device_context.device == "cuda"
    assert result.verdict == "collapsed"
    assert result.summary["differences"]["unused"]["mean"] > 0.15
    assert result.summary["cues"]["color"] > 0.8


def test_model_trained_on_cuda_predicts_on_cpu(tmp_path):
    model = irfail.train("phantom:tiles=560,tile=32", out=tmp_path, device="cuda", evaluate=False)
    cohort = irfail.phantom(tiles=280, tile=32, seed=1)
    predicted = model(torch.from_numpy(cohort.x)).argmax(1).numpy()
    assert np.mean(predicted == cohort.y) > 0.85


def test_study_and_explorer_run_on_cuda(npz_path, tmp_path):
    result = irfail.study(npz_path, out=tmp_path, folds=2, steps=5, workers=6)
    assert not result.tables["leaderboard"].failed.any(), list(result.tables["attempts"].error)
    assert not result.summary["failures"]
    assert result.summary["settings"]["device"] == "cuda"
    assert "is predicted as" in irfail.explore(tmp_path).status.value


def test_cuda_predictions_match_cpu(tiny_cohort, tmp_path):
    model = irfail.train(tiny_cohort, out=tmp_path, method="baseline", steps=30, evaluate=False)
    cpu_predictions = irfail.predict(model, tiny_cohort, device="cpu")
    cuda_predictions = irfail.predict(model, tiny_cohort, device="cuda")
    assert np.allclose(
        cpu_predictions.p_tumour, cuda_predictions.p_tumour, atol=0.05, equal_nan=True
    )


def test_streamed_training_matches_resident_and_never_synchronizes(fold, monkeypatch):
    def forbid_synchronization(method, step_count):
        torch.cuda.set_sync_debug_mode("error" if 3 <= step_count < 30 else "default")

    def train_weights():
        tiles = fold.get_tiles("train")
        with tiles.device_context.activate():
            method = Baseline(fold.get_task())
            method.fit(TrainingContext(tiles, fold.config, 0, after_step=forbid_synchronization))
        return method.state_dict()

    resident_weights = train_weights()
    monkeypatch.setattr(DeviceContext, "has_memory_for", lambda *_: False)
    torch.testing.assert_close(train_weights(), resident_weights, atol=0, rtol=0)


def test_uploads_are_intact_while_the_gpu_is_busy(fold):
    pixels = np.random.default_rng(0).random((60, 10, 256, 256), np.float32)
    tiles = fold.get_tiles("train").with_pixels(pixels)
    matrix = torch.randn(8192, 8192, device="cuda")
    chunks = []
    for start in range(0, 60, 6):
        chunk = tiles[start : start + 6].load()
        torch.matmul(matrix, matrix)  # delays the compute stream
        chunks.append(chunk.clone())
    assert np.array_equal(torch.cat(chunks).cpu(), pixels)


@pytest.mark.parametrize("arch", ["small", "resnet50", "densenet121", "regnet_y_400mf"])
def test_optimized_cuda_logits_match_unoptimized_cpu_network(arch, fold, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pixels = np.random.default_rng(0).standard_normal((6, 10, 32, 32), np.float32)
    tiles = fold.get_tiles("test").to_float32().with_pixels(pixels)
    method = Baseline(Task(arch, 10, 2, 32, 32)).eval()
    expected = method(tiles.load().cpu())
    assert (compute_outputs(method, tiles).logits - expected).norm() < 1e-3 * expected.norm()


def test_cuda_cue_shares_and_saliency_maps_match_cpu(tmp_path):
    cohort = irfail.phantom(tiles=280, tile=64, contrast=6)
    cuda_fold = make_folds(cohort, Config(), tmp_path).first_fold
    cpu_fold = make_folds(cohort, Config(device="cpu", precision="fp32"), tmp_path).first_fold

    def measure_cuda_model_on(fold):
        tiles = fold.get_tiles("test")
        method = cuda_fold.fit_model(BASELINE).to(tiles.device_context.device)
        maps = np.stack(list(SaliencyMapper(method, tiles).iter_maps(tiles)))
        return aggregate_cue_shares(sweep_cues(method, tiles)["js"]), maps

    cuda_shares, cuda_maps = measure_cuda_model_on(cuda_fold)
    cpu_shares, cpu_maps = measure_cuda_model_on(cpu_fold)
    assert (cuda_shares - cpu_shares).abs().max() < 0.01
    assert np.abs(cuda_maps - cpu_maps).mean() < 0.02


def test_out_of_memory_raises_input_error_and_leaves_the_gpu_usable(fold):
    class OversizedAllocation(Method):
        def updates(self, batch, step):
            yield Update(batch.x.new_empty(2**40).sum())

    with pytest.raises(irfail.InputError, match="ran out of memory; set a smaller batch_size"):
        fold.fit_model(ModelSpec(OversizedAllocation))
    fold.fit_model(BASELINE)
