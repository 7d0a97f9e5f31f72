"""Tests of library, pretrained and user-defined networks: training, saliency and ONNX export."""

import json
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from experiments.transformer_saliency import compute_hit_rate, make_batch, train_network
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file
from torch import nn
from torchvision import models

import irfail
from irfail.cli import main
from irfail.config import make_config
from irfail.evaluation.cross_validation import make_folds
from irfail.methods.baseline import BASELINE, Baseline
from irfail.methods.fusion import Multitask
from irfail.models.factory import ARCHITECTURES, Task, create_model
from irfail.testing import make_tiles
from irfail.training.forward import compute_outputs
from irfail.training.method import ModelSpec

USER_MODULE = """
from torch import nn

class ScaledResidual(nn.Module):
    def __init__(self, bands, classes):
        super().__init__()
        self.stem = nn.Conv2d(bands, 4, 3)
        self.body = nn.Conv2d(4, 4, 1)
        self.head = nn.Linear(4, classes)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.body(x).add_(x, alpha=0.1).relu_().mean((2, 3)))

def build(bands, classes):
    return ScaledResidual(bands, classes)
"""


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    (logits,) = session.run(["logits"], {"tiles": x})
    return logits, session.get_modelmeta().custom_metadata_map


def test_user_network_is_trained_trusted_and_exported(
    tiny_cohort, npz_path, tmp_path, monkeypatch, capsys
):
    (tmp_path / "lab_networks.py").write_text(USER_MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    arch_option = ["--arch", "lab_networks:build"]
    assert (
        main(
            [
                "train",
                str(npz_path),
                "--out",
                "final",
                "--steps",
                "3",
                "--no-evaluate",
                *arch_option,
            ]
        )
        == 0
    )
    model = irfail.load_model("final/model")
    assert "ScaledResidual" in {type(module).__name__ for module in model.modules()}
    expected = model(torch.from_numpy(tiny_cohort.x)).detach().numpy()

    # Another process has neither imported the module nor registered the architecture.
    del sys.modules["lab_networks"]
    del ARCHITECTURES[next(name for name in ARCHITECTURES if name.startswith("lab_networks:"))]
    export_arguments = ["export", "final/model", "--format", "onnx"]
    assert main(export_arguments) == 2
    assert "needs the code of lab_networks:build" in capsys.readouterr().err
    assert "lab_networks" not in sys.modules

    assert main([*export_arguments, *arch_option]) == 0
    actual, _ = run_onnx("final/model/model.onnx", tiny_cohort.x)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    table = irfail.predict(model, npz_path, precision="fp32").dropna(subset="p_1")
    probabilities = torch.from_numpy(expected).softmax(1)[:, 1].numpy()
    np.testing.assert_allclose(table.p_1, probabilities[table.index], atol=1e-4)


def test_default_model_with_preprocessing_is_exported(tiny_cohort, tmp_path):
    x = tiny_cohort.x[:, :6, :9, :9].copy()
    bands = tiny_cohort.bands[:6]
    cohort = irfail.Cohort.from_arrays(x, tiny_cohort.y, tiny_cohort.groups, bands=bands)
    model = irfail.train(cohort, out=tmp_path, preprocess="baseline rubberband", evaluate=False)
    path = irfail.export(tmp_path / "model", format="onnx")
    assert tmp_path.name.encode() not in path.read_bytes()
    assert b".py" not in path.read_bytes()

    x[0, :, 3, 3] = 0
    x[1, 2, 2, 2] = np.nan
    x[2, :, :, 5] *= 3
    expected = model(torch.from_numpy(x)).numpy()
    assert expected.std(0).min() > 0.01
    for tile_count in 1, len(x):
        actual, metadata = run_onnx(path, x[:tile_count])
        np.testing.assert_allclose(actual, expected[:tile_count], atol=1e-3)
    assert json.loads(metadata["bands"]) == list(bands)
    assert json.loads(metadata["classes"]) == model.classes


@pytest.mark.parametrize(
    "arch", ["mobilenetv3_small_050", "mobilenetv4_conv_small_050", "ghostnet_050", "lcnet_035"]
)
def test_inference_copy_gives_the_networks_logits(arch):
    torch.manual_seed(0)
    tiles = make_tiles(np.random.default_rng(0).normal(size=(4, 5, 32, 32)))
    method = Baseline(Task(arch, 5, 2, 32, 32))
    method(tiles.load())  # updates the batch norms' running statistics
    expected = method.eval()(tiles.load()).detach()
    torch.testing.assert_close(
        compute_outputs(method, tiles).logits, expected, atol=1e-4, rtol=1e-3
    )


def test_weight_tag_starts_from_its_weights_and_reloads_offline(tiny_cohort, tmp_path, monkeypatch):
    try:
        published = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    config = make_config(arch="resnet18.a1_in1k", steps=1, learning_rate=0)
    fold = make_folds(tiny_cohort, config, tmp_path).first_fold
    net = fold.fit_model(BASELINE).net.cpu()
    assert torch.equal(net.layer3[0].conv1.weight, published["layer3.0.conv1.weight"])
    torch.testing.assert_close(net.conv1.weight[:, 3:6], published["conv1.weight"] * 3 / 10)

    def fail_download(*_, **__):
        raise ConnectionError("no network")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    assert torch.equal(fold.fit_model(BASELINE).net.cpu().conv1.weight, net.conv1.weight)
    with pytest.raises(irfail.InputError, match="cannot load the pretrained weights.*no network"):
        irfail.diagnose(tiny_cohort, arch="resnet18.a1_in1k", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("arch", ["squeezenet1_1", "mobilenet_v3_small"])
def test_torchvision_weights_are_read_from_its_cache(arch, tmp_path, monkeypatch):
    published = models.get_model(arch).state_dict()
    file_name = models.get_model_weights(arch)["DEFAULT"].url.rpartition("/")[2]
    (tmp_path / "hub" / "checkpoints").mkdir(parents=True)
    torch.save(published, tmp_path / "hub" / "checkpoints" / file_name)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))

    state = create_model(Task(arch, 1, 2, 32, 32, pretrained=True)).state_dict()
    stem_key, *body_keys, _, head_bias_key = published
    torch.testing.assert_close(state[stem_key], published[stem_key].sum(1, keepdim=True))
    assert all(torch.equal(state[key], published[key]) for key in body_keys)
    assert state[head_bias_key].shape == (2,)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"pretrained": True}, "arch='small' has no pretrained weights"),
        ({"arch": "resnet18.a1_in2k"}, "timm has no weights 'resnet18.a1_in2k'; choose from"),
        ({"arch": lambda *sizes: nn.Conv2d(*sizes, 16), "pretrained": True}, "in its function"),
    ],
)
def test_unavailable_weights_are_rejected(tiny_cohort, options, expected_message):
    with pytest.raises(irfail.InputError, match=expected_message):
        irfail.diagnose(tiny_cohort, **options)


@pytest.mark.parametrize("name", ["ViT with registers", "LeViT"])
def test_transformer_saliency_peaks_on_the_deciding_patch(name):
    net = train_network(name, seed=0)
    x, _, cells = (tensor[1::2] for tensor in make_batch(64))
    assert compute_hit_rate(irfail.saliency(net, x, 1), cells) > 0.8


def test_saliency_works_without_gradients_in_the_backbone_or_the_caller():
    class FrozenBackbone(nn.Sequential):
        def forward(self, x):
            with torch.no_grad():
                features = self[0](x)
            return self[1](features.mean((2, 3)))

    net = FrozenBackbone(nn.ReLU(), nn.Linear(1, 1))
    nn.init.ones_(net[1].weight)
    nn.init.constant_(net[1].bias, 5)
    x = torch.rand(3, 1, 8, 8)
    x[:, :, 2, 5] = 9
    with torch.inference_mode():
        assert (irfail.saliency(net, x, 1)[:, 2, 5] > 0.99).all()


@pytest.mark.parametrize(
    ("options", "expected_channel_count", "has_dropout"),
    [({}, 20, False), ({"stain_detail": False}, 10, False), ({"preset": "paper"}, 10, True)],
)
def test_settings_select_the_stainer(
    tiny_cohort, tmp_path, options, expected_channel_count, has_dropout
):
    config = replace(make_config(**options), arch="small", folds=2)
    fold = make_folds(tiny_cohort, config, tmp_path).first_fold
    generator = fold.build_untrained_model(ModelSpec(Multitask)).net.unet
    assert generator.downs[0][0].in_channels == expected_channel_count
    assert any(isinstance(layer, nn.Dropout) for layer in generator.modules()) == has_dropout
