"""The README's Python runs as it is printed."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

README = Path(__file__).parents[1] / "README.md"


@pytest.mark.parametrize(
    ("name", "file"),
    [("pancreas_cells", "unet_pancreatic_cell_segmentation.h5"), ("portrait_prisma", "prisma_nchw.onnx")],
    ids=["grey", "rgb"],
)
def test_its_example_gives_the_frameworks_mask(name, file, test_data, tmp_path, monkeypatch):
    folder = test_data / "models" / name
    shutil.copyfile(folder / file, tmp_path / "model.h5")  # the format is told by content
    shutil.copyfile(folder / "input.png", tmp_path / "image.png")
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)[1], names := {})
    expected = np.load(folder / "expected.npy")[..., 0]
    clear = abs(expected - 0.5) > 1e-3
    np.testing.assert_array_equal(names["mask"][clear], (expected > 0.5)[clear])
