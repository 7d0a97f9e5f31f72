"""Seeded property tests of the cross-validation splits."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import irfail
from irfail.config import make_config
from irfail.datasets.splits import make_splits


@given(
    patient_count=st.integers(6, 30),
    max_class_count=st.integers(2, 5),
    has_one_class_per_patient=st.booleans(),
    preset=st.sampled_from(["quick", "paper"]),
    seed=st.integers(0, 1000),
)
def test_splits_are_disjoint_by_patient_and_train_on_every_class(
    patient_count, max_class_count, has_one_class_per_patient, preset, seed
):
    rng = np.random.default_rng(seed)
    class_count = min(max_class_count, patient_count // 3)
    patients = rng.permutation(np.arange(patient_count).repeat(rng.integers(1, 9, patient_count)))
    labels = patients % class_count
    if not has_one_class_per_patient:  # Randomize all labels but the first of each patient.
        first_indices = np.unique(patients, return_index=True)[1]
        is_first = np.isin(np.arange(len(labels)), first_indices)
        labels = np.where(is_first, labels, rng.integers(class_count, size=len(labels)))
    cohort = irfail.Cohort.from_arrays(rng.random((len(labels), 1, 8, 8)), labels, patients)
    config = make_config(preset=preset, seed=seed, test_share=0.34 if preset == "paper" else None)
    splits = make_splits(cohort, config)

    assert len(splits) == config.folds
    for split in splits:
        partitions = split.inner_train, split.validation, split.test
        patient_sets = [set(patients[indices]) for indices in partitions]
        assert all(patient_sets)
        assert sum(map(len, patient_sets)) == len(set().union(*patient_sets)) == patient_count
        assert sorted([*split.inner_train, *split.validation]) == list(split.train)
        assert set(labels[split.inner_train]) == set(range(class_count))
    if preset == "quick":
        test_indices = np.concatenate([split.test for split in splits])
        assert sorted(test_indices) == list(range(len(labels)))


def test_duplicate_independent_tiles_are_on_the_same_side_of_a_split():
    tiles = np.random.default_rng(0).random((15, 1, 8, 8)).repeat(2, 0)
    cohort = irfail.Cohort.from_arrays(tiles, np.arange(30) // 2 % 2)
    for split in make_splits(cohort, make_config(independent=True)):
        assert set(split.train // 2).isdisjoint(split.test // 2)
