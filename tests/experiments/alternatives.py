"""Models that the probes are compared with, built from scikit-learn and timm.

Each `predict_*` function takes a fold and returns the class indices of its test tiles.
"""

from dataclasses import replace

import numpy as np
import timm
import torch
from scipy.ndimage import gaussian_filter
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight
from torch.nn.functional import conv2d, interpolate

from irfail import Method

PENALTIES = np.logspace(-3, 5, 9)


def _make_inner_splits(fold):
    y = fold.cohort.y[fold.split.train]
    groups = fold.cohort.groups[fold.split.train]
    return list(StratifiedGroupKFold(min(5, len(set(groups)))).split(y, y, groups))


def _standardize_features(fold, features):
    return StandardScaler().fit(features[fold.split.train]).transform(features)


def _predict_from_spectrum(fold, model):
    spectra = _standardize_features(fold, fold.cohort.images["primary"].means)
    model.fit(spectra[fold.split.train], fold.cohort.y[fold.split.train])
    return model.predict(spectra[fold.split.test])


def _make_grid_search(fold, model, grid):
    return GridSearchCV(model, grid, scoring="balanced_accuracy", cv=_make_inner_splits(fold))


def predict_lda(fold):
    class_count = len(fold.cohort.classes)
    priors = np.full(class_count, 1 / class_count)
    return _predict_from_spectrum(fold, LinearDiscriminantAnalysis("lsqr", "auto", priors))


def predict_ridge(fold):
    model = RidgeClassifier(class_weight="balanced")
    return _predict_from_spectrum(fold, _make_grid_search(fold, model, {"alpha": PENALTIES}))


def predict_logistic(fold):
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    return _predict_from_spectrum(fold, _make_grid_search(fold, model, {"alpha": PENALTIES[:-2]}))


def _pool_patch_responses(level, train, rng):
    """Return the pooled responses of 8 principal components to 48 whitened 3 x 3 patches."""
    level = (level / level[train].std((0, 2, 3), keepdims=True).clip(1e-6)).clip(-6, 6)
    pixels = np.moveaxis(level, 1, -1)
    sample = pixels[train].reshape(-1, level.shape[1])
    pca = PCA(min(8, level.shape[1]), whiten=True, random_state=0)
    pca.fit(sample[rng.integers(len(sample), size=50_000)])
    components = pca.transform(pixels.reshape(-1, level.shape[1])).reshape(*pixels.shape[:3], -1)

    windows = np.lib.stride_tricks.sliding_window_view(components, (3, 3), (1, 2))
    rows, columns = (rng.integers(side, size=5000) for side in windows.shape[1:3])
    patches = windows[rng.choice(train, 5000), rows, columns].reshape(5000, -1)
    variances, axes = np.linalg.eigh(np.cov(patches.T))
    filters = patches[:48] @ (axes / (variances + 0.1)) @ axes.T
    filters /= (patches @ filters.T).std(0)[:, None].clip(1e-6)

    kernels = torch.from_numpy(filters).float().view(48, -1, 3, 3)
    pooled = []
    for chunk in torch.from_numpy(components).float().permute(0, 3, 1, 2).split(16):
        responses = conv2d(chunk, kernels)
        pooled.append(torch.cat([responses.abs(), (responses - 1).relu()], 1).mean((2, 3)))
    return torch.cat(pooled).sqrt().numpy()


def _fit_ridge_path(features, y, new_features):
    """Return `(penalties, N, classes)` scores of class-balanced ridge regressions."""
    targets = np.tile(np.eye(y.max() + 1)[y], len(PENALTIES))
    model = Ridge(PENALTIES.repeat(y.max() + 1), solver="svd")
    model.fit(features, targets, compute_sample_weight("balanced", y))
    return model.predict(new_features).reshape(len(new_features), len(PENALTIES), -1).swapaxes(0, 1)


def predict_linear_stack(fold):
    """Stack ridge regressions on the spectrum, on patch features of a pyramid, and on both."""
    train = fold.split.train
    rng = np.random.default_rng(fold.derive_seed("linear stack"))
    x = fold.cohort.x.astype(np.float32)
    x = x - x.mean((2, 3), keepdims=True)
    levels = [x]
    while len(levels) < 4 and min(x.shape[2:]) >= 4:
        blurred = gaussian_filter(x, 1, axes=(2, 3))
        levels.append(x - blurred)
        x = blurred[..., ::2, ::2]
    structure = np.hstack([_pool_patch_responses(level, train, rng) for level in levels])
    spectra = fold.cohort.images["primary"].means

    y = fold.cohort.y[train]
    train_scores = []
    test_scores = []
    for features in spectra, structure, np.hstack([spectra, structure]):
        features = _standardize_features(fold, features)
        path = np.empty((len(PENALTIES), len(y), y.max() + 1))
        for inner, held_out in _make_inner_splits(fold):
            path[:, held_out] = _fit_ridge_path(
                features[train[inner]], y[inner], features[train[held_out]]
            )
        best = np.argmax([balanced_accuracy_score(y, scores.argmax(1)) for scores in path])
        train_scores.append(path[best])
        test_scores.append(_fit_ridge_path(features[train], y, features[fold.split.test])[best])
    stack = LogisticRegression(class_weight="balanced", max_iter=1000)
    return stack.fit(np.hstack(train_scores), y).predict(np.hstack(test_scores))


class FineTunedResNet18(Method):
    """An ImageNet ResNet18 whose stem is widened to all bands, on tiles upsampled to 64 px."""

    name = "fine_tuned_resnet18"

    @classmethod
    def schedule(cls, config):
        return replace(config, learning_rate=1e-3)

    def build_network(self, task):
        return timm.create_model(
            "resnet18.a1_in1k", pretrained=True, in_chans=task.bands, num_classes=task.classes
        )

    def view(self, x):
        return interpolate(x, 64, mode="bilinear")
