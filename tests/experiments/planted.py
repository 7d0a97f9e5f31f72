"""Cohorts of 16 px tiles with a known truth, planted in real images or in Gaussian noise.

A simulated patient is a set of random crops from one real patient or core, plus an offset in the
spectrum. Labels are drawn at random, so only the planted signal relates to them.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from public_cohorts import DATA_DIRECTORY, load_cohort
from scipy.linalg import sqrtm

import irfail

TRUTHS = ["spectrum", "structure", "both", "both_strong", "mixture", "neither", "by_patient"]
BACKGROUNDS = ["qcl_breast_mir", "dcis_mibi", "idc_breast_he", "eurosat_ms", "noise"]
SIDE = 16


@cache
def load_background(name):
    """Return a list of `(N, C, H, W)` real images, one entry for each patient or core."""
    if name == "qcl_breast_mir":
        file = np.load(DATA_DIRECTORY / name / "cubes.npz")
        images = np.lib.stride_tricks.sliding_window_view(file["x"], (32, 32), (1, 2))
        images = np.moveaxis(images[:, ::8, ::8], 0, 2)
        cores = file["core"][16:-15:8, 16:-15:8]
        return [images[cores == core] for core in range(1, 7)]
    cohort = load_cohort(name)
    return [cohort.x[cohort.groups == group] for group in np.unique(cohort.groups)]


def _sample_crops(rng, name, band_count, patient_count, tiles_per_patient):
    if name == "noise":
        shape = (patient_count * tiles_per_patient, band_count)
        spectra = rng.standard_normal((*shape, 1, 1), np.float32)
        return rng.standard_normal((*shape, SIDE, SIDE), np.float32) + spectra
    sources = load_background(name)
    crops = []
    for source in rng.integers(len(sources), size=patient_count):
        for index in rng.integers(len(sources[source]), size=tiles_per_patient):
            image = sources[source][index]
            top, left = rng.integers(np.array(image.shape[1:]) - SIDE + 1)
            crops.append(image[:, top : top + SIDE, left : left + SIDE])
    return np.array(crops, np.float32)


@cache
def _measure_background(name, band_count):
    """Return each band's deviation within tiles, and a root of the mean spectra's covariance."""
    x = _sample_crops(np.random.default_rng(0), name, band_count, 500, 4)
    deviations = np.sqrt(x.var((2, 3)).mean(0))
    covariance = np.atleast_2d(np.cov((x.mean((2, 3)) / deviations).T))
    return deviations, sqrtm(covariance).real


@dataclass(frozen=True)
class Design:
    seed: int
    truth: str
    background: str
    is_clear: bool  # otherwise the effect is a third as large
    is_faint: bool  # variation within tiles is 2% of its natural size
    has_drift: bool  # a smooth gradient within each tile, stronger than the texture
    patient_count: int
    class_count: int
    band_count: int  # of the noise background
    imbalance: int  # the commonest class's frequency over the rarest's

    @classmethod
    def from_seed(cls, seed):
        rng = np.random.default_rng([seed, 0])
        truth = TRUTHS[seed % len(TRUTHS)]
        patient_count = int(rng.choice([6, 10, 14, 14, 30, 60]))
        class_count = int(rng.choice([2, 2, 3, 5, 10]))
        return cls(
            seed=seed,
            truth=truth,
            background=BACKGROUNDS[seed % len(BACKGROUNDS)],
            is_clear=bool(rng.random() < 2 / 3),
            is_faint={"both": True, "both_strong": False}.get(truth, bool(rng.random() < 0.5)),
            has_drift=bool(rng.random() < 0.5),
            patient_count=patient_count,
            class_count=min(class_count, patient_count // 3 if truth == "by_patient" else 10),
            band_count=int(rng.choice([1, 3, 10, 40, 200])),
            imbalance=int(rng.choice([1, 2, 5])),
        )

    @property
    def has_spectrum(self):
        return self.truth in ("spectrum", "both", "both_strong")

    @property
    def has_structure(self):
        return self.truth in ("structure", "both", "both_strong", "mixture")

    @property
    def tiles_per_patient(self):
        return min(100, 1800 // self.patient_count)

    def draw_labels(self, rng, patient_count, tiles_per_patient):
        patient = np.arange(patient_count).repeat(tiles_per_patient)
        if self.truth == "by_patient":
            return patient % self.class_count, patient
        frequencies = np.geomspace(self.imbalance, 1, self.class_count)
        y = rng.choice(self.class_count, len(patient), p=frequencies / frequencies.sum())
        return y, patient

    def _draw_pattern(self, rng, y):
        """Return waves of a frequency for each class, or scattered pixels of a density for each."""
        if self.truth == "mixture":
            density = 0.2 * y[:, None, None] / (self.class_count - 1)
            return 4.0 * (rng.random((len(y), SIDE, SIDE)) < density)
        angle, phase = rng.uniform(0, 2 * np.pi, (2, len(y), 1, 1))
        rows, columns = np.indices((SIDE, SIDE))
        frequency = np.linspace(0.6, 2.4, self.class_count)[y, None, None]
        return np.sin(frequency * (np.cos(angle) * rows + np.sin(angle) * columns) + phase)

    def make_cohort(self, *, population=False):
        """Return the cohort, or if `population`, 4,000 tiles of 1,000 other patients."""
        rng = np.random.default_rng([self.seed, 3 if population else 2])
        counts = (1000, 4) if population else (self.patient_count, self.tiles_per_patient)
        y, patient = self.draw_labels(rng, *counts)
        deviations, spectrum_root = _measure_background(self.background, self.band_count)
        x = _sample_crops(rng, self.background, self.band_count, *counts)
        x /= deviations[:, None, None]
        band_count = x.shape[1]

        population_rng = np.random.default_rng([self.seed, 1])
        class_means = population_rng.normal(size=(self.class_count, band_count))
        class_means -= class_means.mean(0)
        class_means /= np.sqrt(np.square(class_means).sum(1).mean())
        band_direction = population_rng.normal(size=band_count).astype(np.float32)
        band_direction /= np.linalg.norm(band_direction)

        effect = 1 if self.is_clear else 1 / 3
        offsets = 0.4 * rng.normal(size=(counts[0], band_count))[patient]
        if self.has_spectrum:
            offsets += effect * 0.8 * np.sqrt(self.class_count) * class_means[y]
        spectra = x.mean((2, 3)) + offsets @ spectrum_root
        if self.has_structure:
            strength = effect * band_count**0.25 * np.exp(0.2 * rng.normal(size=counts[0]))
            if self.truth == "both_strong":  # strong enough for the baseline to learn
                strength *= 4
            pattern = strength[patient, None, None] * self._draw_pattern(rng, y)
            x += pattern.astype(np.float32)[:, None] * band_direction[:, None, None]
        if self.has_drift:
            rows, columns = 2 * np.indices((SIDE, SIDE), np.float32) / SIDE - 1
            surfaces = np.stack([rows, columns, rows * columns, rows**2, columns**2])
            x += np.tensordot(2 * rng.standard_normal((*x.shape[:2], 5), np.float32), surfaces, 1)
        x -= x.mean((2, 3), keepdims=True)
        x *= 0.02 if self.is_faint else 1
        x += spectra[..., None, None]
        return irfail.Cohort.from_arrays(x, y, patient)
