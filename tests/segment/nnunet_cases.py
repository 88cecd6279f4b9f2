"""The folders that scripts/fixtures/make_nnunet_fixtures.py made with nnunetv2, and its masks."""

from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data" / "nnunet"
NAMES = sorted(path.name for path in DATA.iterdir())


def expected(name):
    return np.load(DATA / name / "expected.npz")


def assert_like_nnunet(mask, reference):
    assert mask.shape == reference.shape
    assert (mask == reference).mean() >= 0.999
    for label in np.unique(reference):
        found, wanted = mask == label, reference == label
        assert 2 * (found & wanted).sum() / (found.sum() + wanted.sum()) >= 0.99
