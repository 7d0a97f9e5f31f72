"""Tests of `inspect` on models with a known reliance, and of `diagnose` on a user's network."""

import copy
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import read_run_summary
from scipy.stats import norm
from torch import nn
from torch.utils.data import DataLoader

import irfail
from irfail.cli import main
from irfail.commands.inspect import reopen_inspection
from irfail.methods.baseline import BASELINE
from irfail.sections.table_schema import find_undescribed_columns

FAST_OPTIONS = {"steps": 10, "cue_tiles": 20, "repeats": 1, "folds": 2}


@pytest.fixture(scope="module")
def planted_cohort():
    """The class is encoded in band 0's mean, band 1's variance and band 2's horizontal gradient."""
    y = np.arange(240) % 2
    is_positive = y[:, None, None]
    x = np.random.default_rng(0).normal(size=(240, 3, 10, 14))
    x[:, 0] += is_positive
    x[:, 1] *= 1 + is_positive
    x[:, 2] = np.where(is_positive, np.sort(x[:, 2], axis=2), x[:, 2])
    return irfail.Cohort.from_arrays((500 + 40 * x).astype(np.float32), y, np.arange(240) // 20)


class SingleCueModel(nn.Module):
    """Classifies `planted_cohort` by the one cue that leads to `verdict`."""

    def __init__(self, verdict, wrap_logits=lambda logits: logits):
        super().__init__()
        self.verdict = verdict
        self.wrap_logits = wrap_logits
        self.head = nn.Linear(1, 2)
        self.head.load_state_dict({"weight": torch.tensor([[-3.0], [3]]), "bias": torch.zeros(2)})

    def forward(self, x):
        x = (x - 500) / 40
        # Users' models often keep an activation as an attribute.
        self.last_feature = {
            "reads_spectrum": x[:, 0].mean((1, 2)) - 0.5,
            "reads_mixture": x[:, 1].std((1, 2)) - 1.5,
            "reads_arrangement": (x[:, 2, :, 7:] - x[:, 2, :, :7]).mean((1, 2)) - 0.8,
            "at_chance": x[:, 1, 0, 0] * 0 + 1,
        }[self.verdict]
        return self.wrap_logits(self.head(self.last_feature.view(-1, 1)))


def build_unpooled_cnn(bands=3, classes=2):
    """Return a CNN of a local class, which has no pooling and returns a tuple."""

    class UnpooledCNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(
                nn.BatchNorm2d(bands),
                nn.Conv2d(bands, 4, 3),
                nn.ReLU(),
                nn.Dropout(0.1),
                nn.Conv2d(4, 4, 3),
            )
            self.head = nn.Linear(4 * 6 * 10, classes)

        def forward(self, x):
            self.last_features = self.body(x)
            return (self.head(self.last_features.view(len(x), -1)),)

    return UnpooledCNN()


def train_unpooled_cnn(cohort):
    torch.manual_seed(0)
    model = build_unpooled_cnn()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        (logits,) = model(torch.from_numpy(cohort.x))
        nn.functional.cross_entropy(logits, torch.from_numpy(cohort.y)).backward()
        optimizer.step()
    return model


def get_modes_and_hook_counts(model):
    return [
        (module.training, len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in model.modules()
    ]


@pytest.mark.parametrize("verdict", ["reads_spectrum", "reads_mixture", "reads_arrangement"])
def test_verdict_names_the_planted_reliance(verdict, planted_cohort):
    result = irfail.inspect(SingleCueModel(verdict), planted_cohort, **FAST_OPTIONS)
    assert result.verdict == verdict
    assert len(result.summary["left_out"]) == 1  # the model has no layers to compare
    assert "cues" in result.summary
    assert "For a reviewer" in result._repr_html_()


def test_model_at_chance_is_not_analyzed_further(planted_cohort):
    result = irfail.inspect(SingleCueModel("at_chance"), planted_cohort, **FAST_OPTIONS)
    assert result.verdict == "at_chance"
    assert not result.summary["left_out"]
    assert "cues" not in result.summary
    assert "For a reviewer" not in result._repr_html_()


@pytest.mark.parametrize(
    "wrap_logits",
    [
        lambda logits: (torch.ones(len(logits), 7), logits),
        lambda logits: SimpleNamespace(logits=logits),
        lambda logits: {"p": logits.softmax(1)},
        lambda logits: logits.diff().sigmoid().squeeze(),
    ],
    ids=["tuple", "object", "probabilities", "single_output"],
)
def test_output_formats_give_the_same_probabilities(wrap_logits, planted_cohort):
    pairs = zip(planted_cohort.x, planted_cohort.y, strict=True)
    loader = DataLoader([{"image": x, "label": y} for x, y in pairs], batch_size=50)
    result = irfail.inspect(SingleCueModel("reads_spectrum", wrap_logits), loader, **FAST_OPTIONS)

    logits = SingleCueModel("reads_spectrum")(torch.from_numpy(planted_cohort.x))
    expected = logits.softmax(1)[:, 1].detach()
    predictions = result.tables["predictions"].query("model == 'baseline'").sort_values("tile")
    assert result.verdict == "reads_spectrum"
    assert np.allclose(predictions.p_1, expected, atol=1e-4)


def test_half_precision_cnn_is_fully_analyzed_and_not_modified(planted_cohort, tmp_path, page):
    model = train_unpooled_cnn(planted_cohort).half()
    model.body[3].eval()
    model.head.register_forward_hook(lambda *_: None)
    expected_state = get_modes_and_hook_counts(model)
    expected_weights = copy.deepcopy(model.state_dict())

    result = irfail.inspect(model, planted_cohort, out=tmp_path, **FAST_OPTIONS)
    assert get_modes_and_hook_counts(model) == expected_state
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)
    assert not result.summary["left_out"]
    assert {"cka", "dimension", "saliency_examples"} <= set(result.tables)
    assert len(result.tables["alignment"]) == 12
    assert not find_undescribed_columns(result.tables)
    assert irfail.load_run(tmp_path).verdict == result.verdict

    explorer = irfail.explore(result)
    explorer.controls.saliency.value = True
    assert "changes the probability" in explorer.status.value

    page.goto((tmp_path / "report.html").as_uri())
    page.wait_for_function("!document.querySelector('.plotly-graph-div:not(.js-plotly-plot)')")
    report_text = page.inner_text("body")
    assert "For a reviewer" in report_text
    # The stored tables use these names for the model, but the report must not.
    assert not re.findall("(?i).*(?:baseline|primary).*", f"{report_text}\n{result}")


def test_classes_name_the_outputs_and_intervals_stay_over_few_patients(planted_cohort):
    labels = np.array(["tumour", "benign"])[planted_cohort.y]
    cohort = irfail.Cohort.from_arrays(planted_cohort.x, labels, planted_cohort.groups % 4)
    model = SingleCueModel("reads_spectrum")
    assert irfail.inspect(model, cohort, **FAST_OPTIONS).verdict == "at_chance"

    result = irfail.inspect(model, cohort, classes=["Tumour", "benign"], **FAST_OPTIONS)
    summary = result.summary
    assert result.verdict == "reads_spectrum"
    assert (summary["unit"], summary["n_patients"], summary["n_tested"]) == ("patient", 4, 4)
    assert "spectrum_only" not in summary["models"]
    assert "differences" not in summary
    assert "too few patients (4)" in summary["left_out"][0]


def test_model_with_the_wrong_band_count_is_rejected(planted_cohort):
    with pytest.raises(irfail.InputError, match="the model fails on tiles of shape"):
        irfail.inspect(nn.Conv2d(5, 2, 3), planted_cohort)


@pytest.mark.parametrize(
    ("patient_count", "options", "expected_message"),
    [
        (12, {"folds": 13}, "--folds 12 or fewer"),
        (12, {"group_by": "site"}, "no column 'site'"),
        (3, {"group_by": "site"}, "no column 'site'"),
        (3, {"splits": "part"}, "no column 'part'"),
        (3, {"folds": 1}, "folds=1"),
    ],
)
def test_invalid_split_setting_is_rejected(
    planted_cohort, patient_count, options, expected_message
):
    patients = planted_cohort.groups % patient_count
    cohort = irfail.Cohort.from_arrays(planted_cohort.x, planted_cohort.y, patients)
    with pytest.raises(irfail.InputError, match=expected_message):
        irfail.inspect(SingleCueModel("reads_spectrum"), cohort, **options)


def test_unused_accuracy_matches_the_planted_structure(planted_cohort, monkeypatch):
    monkeypatch.setattr("irfail.training.method.run_training", pytest.fail)
    x = planted_cohort.x.copy()
    # With unit noise on band 0's mean, the model's error rate is 1 - norm.cdf(0.5).
    x[:, 0] += 40 * np.random.default_rng(0).normal(size=(len(x), 1, 1))
    cohort = irfail.Cohort.from_arrays(x, planted_cohort.y, planted_cohort.groups)

    result = irfail.inspect(SingleCueModel("reads_spectrum"), cohort, **FAST_OPTIONS)
    unused = result.summary["differences"]["unused"]
    assert 0.15 < unused["low"] < 1 - norm.cdf(0.5) < unused["high"]
    assert "Unused accuracy" in repr(result)
    assert "irfail.train(cohort," in repr(result)


def test_training_patients_are_excluded_or_marked(planted_cohort, tmp_path):
    cohort = planted_cohort
    irfail.train(
        cohort[cohort.groups < 8], out=tmp_path, method="baseline", steps=20, evaluate=False
    )

    result = irfail.inspect(tmp_path / "model", cohort, **FAST_OPTIONS)
    assert result.summary["training_tiles"] == {"count": 160, "scored": False}
    assert set(result.tables["predictions"].patient) == {"8", "9", "10", "11"}

    source = tmp_path / "training.npz"
    np.savez(source, x=cohort.x[:60], y=cohort.y[:60], patient=cohort.groups[:60])
    run_directory = tmp_path / "inspection"
    result = irfail.inspect(tmp_path / "model", source, out=run_directory, **FAST_OPTIONS)
    assert "training patients" in repr(result)
    assert read_run_summary(run_directory)["training_tiles"] == {"count": 60, "scored": True}
    assert "These are not test scores" in (run_directory / "report.html").read_text("utf-8")
    assert len(reopen_inspection(run_directory).cohort) == 60


def test_command_accepts_a_function_and_its_output_index(npz_path, tmp_path, monkeypatch, capsys):
    (tmp_path / "two_head_model.py").write_text(
        "from torch import nn\n"
        "class TwoHeads(nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x[:, :2, 0, 0], 0 * x[:, :2, 0, 0] - 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "fast.toml").write_text("folds = 2")
    arguments = ["inspect", "two_head_model:TwoHeads", str(npz_path), "--out", str(tmp_path / "a")]
    arguments += ["--config", str(tmp_path / "fast.toml")]
    assert main(arguments) == 2
    assert "'0' (8, 2), '1' (8, 2)" in capsys.readouterr().err

    assert main([*arguments, "--output", "1"]) == 0
    assert "at_chance" in capsys.readouterr().out
    predictions = irfail.load_run(tmp_path / "a").tables["predictions"].query("model == 'baseline'")
    assert predictions.p_1.eq(0.5).all()
    assert len(reopen_inspection(tmp_path / "a", model="two_head_model:TwoHeads").cohort) == 120


def test_user_cue_reveals_the_band_that_the_model_reads(planted_cohort):
    cues = {
        f"band {band}": lambda x, band=band: x + torch.eye(3)[band, :, None, None]
        for band in (0, 1)
    }
    cohort = planted_cohort[planted_cohort.groups < 3]
    result = irfail.inspect(SingleCueModel("reads_spectrum"), cohort, cues=cues, **FAST_OPTIONS)
    divergences = result.tables["cues"].set_index("cue").js
    assert divergences["band 1"] < 1e-9 < 1e-4 < divergences["band 0"]


def test_model_file_is_never_unpickled(npz_path, tmp_path):
    torch.save(nn.Conv2d(10, 2, 16), tmp_path / "model.pt")
    with pytest.raises(irfail.InputError, match="never unpickled"):
        irfail.inspect(tmp_path / "model.pt", npz_path)
    with pytest.raises(irfail.InputError, match="does not exist"):
        irfail.inspect(tmp_path / "missing", npz_path)


def test_diagnose_trains_a_user_architecture(planted_cohort, tmp_path):
    options = {"folds": 2, "steps": 60, "repeats": 1, "cue_tiles": 10}
    result = irfail.diagnose(planted_cohort, arch=build_unpooled_cnn, out=tmp_path, **options)
    assert result.summary["models"]["baseline"]["balanced_accuracy"]["low"] > 0.55
    baseline = result.cross_validation.first_fold.fit_model(BASELINE)
    assert type(baseline.net.model).__name__ == "UnpooledCNN"

    with pytest.raises(irfail.InputError, match="gives no network"):
        irfail.diagnose(planted_cohort, arch=lambda bands, classes: nn.Linear(bands, classes))


def test_user_module_instance_is_never_run_or_trained(planted_cohort):
    model = build_unpooled_cnn()
    expected_weights = copy.deepcopy(model.state_dict())
    options = {"folds": 2, "steps": 2, "repeats": 1, "cue_tiles": 4}
    irfail.diagnose(planted_cohort, arch=lambda bands, classes: model, **options)

    model.forward = torch.no_grad()(model.forward)
    with pytest.raises(irfail.InputError, match="closure"):
        irfail.inspect(model, planted_cohort)
    torch.testing.assert_close(model.state_dict(), expected_weights, rtol=0, atol=0)


def test_uint8_tiles_keep_their_dtype_and_tile_indices_are_not_patients(planted_cohort):
    class Uint8Model(SingleCueModel):
        def forward(self, x):
            return super().forward(100 + 4 * x.float() if x.dtype is torch.uint8 else 0 * x)

    x = ((planted_cohort.x - 100) / 4).round().astype(np.uint8)
    batch = (x, planted_cohort.y, np.arange(240))
    model = Uint8Model("reads_spectrum")
    result = irfail.inspect(model, batch, classes=np.array(["a", "b"]), **FAST_OPTIONS)
    assert result.verdict == "reads_spectrum"
    assert result.summary["n_patients"] is None
    assert not result.summary["notes"]  # no warning about training without patients
