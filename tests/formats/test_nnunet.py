import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path
from random import Random

import numpy as np
import pytest

from tests.segment.nnunet_cases import DATA
from unetcl.errors import ModelError
from unetcl.formats.fields import read_json
from unetcl.formats.nnunet import plans
from unetcl.formats.nnunet.checkpoint import open_checkpoint
from unetcl.formats.open import open_model
from unetcl.formats.source import ReadOptions
from unetcl.formats.store import read_store, write_store

CHECKPOINT = "fold_0/checkpoint_final.pth"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DATA / "plain" / "model", tmp_path / "model")


def refusal(path, **options):
    with pytest.raises(ModelError) as caught:
        open_model(path, ReadOptions(**options), cache=False)
    return str(caught.value)


def edit(path, keys, value):
    table = inner = json.loads(path.read_text())
    *above, last = keys.split()
    for key in above:
        inner = inner[key]
    inner[last] = value
    path.write_text(json.dumps(table))


def repacked(path, change):
    """`change` takes a member's name and bytes."""
    with zipfile.ZipFile(path) as archive:
        members = {name: change(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)


@pytest.mark.parametrize("protocol", range(2, 6))
@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_that_calls_a_function_never_runs_it(folder, tmp_path, protocol, zipped):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    data = pickle.dumps({"network_weights": Payload()}, protocol)
    if zipped:
        repacked(folder / CHECKPOINT, lambda name, old: data if name.endswith("data.pkl") else old)
    else:
        (folder / CHECKPOINT).write_bytes(data)
    assert "checkpoint_final.pth" in refusal(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_are_torchs_own_in_every_type_and_view(tmp_path, zipped):
    torch = pytest.importorskip("torch")
    base = torch.randn(4, 6, generator=torch.manual_seed(0))
    tensors = {str(kind): base.to(kind) for kind in (torch.half, torch.bfloat16, torch.double, torch.int64)}
    tensors |= {"view": base.T[1::2, 2:], "whole": base, "parameter": torch.nn.Parameter(base[1])}
    other = {"device": torch.device("cpu"), "log": [np.float32(1), np.arange(3), {1, 2}, b"x"], (1, 2): 3}
    torch.save(tensors | other, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    with open_checkpoint(tmp_path / "a.pth") as saved:
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(saved[name].array(), tensor.detach().float())


def test_the_format_before_pytorch_1_6_gives_the_same_weights(folder):
    zipped = open_model(folder).graph.fingerprint
    shutil.copy(DATA / "plain" / "legacy.pth", folder / CHECKPOINT)
    assert open_model(folder).graph.fingerprint == zipped


def test_a_tensor_that_reaches_past_its_storage_is_refused(folder):
    repacked(folder / CHECKPOINT, lambda name, old: old[:4] if "/data/" in name else old)
    assert "cut short" in refusal(folder)
    strides = b"(K\x1bK\x1bK\tK\x03K\x01t"  # of the first 4×1×3×3×3 weights
    shutil.copy(DATA / "plain" / "model" / CHECKPOINT, folder / CHECKPOINT)
    repacked(folder / CHECKPOINT, lambda name, old: old.replace(strides, strides.replace(b"\x1b", b"\xff")))
    assert "past the end" in refusal(folder)


def test_a_damaged_checkpoint_gives_only_clear_errors(folder):
    path, rng = folder / CHECKPOINT, Random(0)
    sound = path.read_bytes()
    for length in 0, 1, 100, len(sound) // 2, len(sound) - 1:
        path.write_bytes(sound[:length])
        assert "checkpoint_final.pth is damaged" in refusal(folder)
    for _ in range(20):
        path.write_bytes(sound)
        at = rng.randrange(8000)
        repacked(path, lambda name, old: old[:at] + old[at + 40 :] if name.endswith(".pkl") else old)  # noqa: B023
        assert str(folder) in refusal(folder)


FULL = "configurations 3d_fullres"
OPTIONS = f"{FULL} architecture arch_kwargs"


@pytest.mark.parametrize(
    ("keys", "value", "said"),
    [
        (f"{FULL} previous_stage", "3d_lowres", "cascade"),
        (f"{FULL} inherits_from", "3d_fullres", "inherit from itself"),
        (f"{FULL} patch_size", [16, 0, 16], "patch_size[1] is 0"),
        (f"{FULL} spacing", [1, 1], "spacing is another list, but must be a list of 3"),
        (f"{FULL} normalization_schemes", ["Mine"], "'Mine', but must be one that unetcl knows"),
        (f"{FULL} preprocessor_name", "Mine", "preprocessor_name is 'Mine'"),
        (f"{FULL} resampling_fn_probabilities_kwargs order", 3, "order is 3, but must be 0 or 1"),
        (f"{FULL} architecture network_class_name", "a.Primus", "PlainConvUNet"),
        (f"{OPTIONS} features_per_stage", [4, 6, 5], "is 5×4×3×3×3, but they call for 6×4×3×3×3"),
        (f"{OPTIONS} n_conv_per_stage", 1, "for which the plans have no layer"),
        (f"{OPTIONS} n_conv_per_stage", 2, "it has no 'encoder.stages.0.0.convs.1.conv.weight'"),
        (f"{OPTIONS} nonlin_first", True, "nonlin_first"),
        ("configurations", {}, "configurations.3d_fullres is missing"),
        ("transpose_forward", [0, 0, 1], "an order of"),
    ],
)
def test_plans_that_cannot_be_followed_are_refused_with_the_reason(folder, keys, value, said):
    edit(folder / "plans.json", keys, value)
    assert said in refusal(folder)


def test_a_trainer_of_ones_own_gets_a_note(folder):
    assert not open_model(folder).notes
    repacked(folder / CHECKPOINT, lambda name, old: old.replace(b"nnUNetTrainer", b"MyOwnTrainer1"))
    assert "MyOwnTrainer1 is not one of" in open_model(folder).notes[0]


def test_another_datasets_labels_do_not_fit(folder):
    edit(folder / "dataset.json", "labels", {"background": 0, "one": 1})
    assert "do not fit" in refusal(folder)


def test_a_damaged_or_missing_file_is_named(folder):
    (folder / "plans.json").write_text("{")
    assert "plans.json is damaged" in refusal(folder)
    (folder / "dataset.json").unlink()
    assert "dataset.json is missing" in refusal(folder)


def test_a_path_near_a_training_says_what_to_give(folder):
    assert str(folder) in refusal(folder.parent)
    assert "Its folds are 0." in refusal(folder, folds=("3",))
    (folder / CHECKPOINT).rename(best := folder / "fold_0" / "checkpoint_best.pth")
    assert str(best) in refusal(folder)
    assert open_model(best).format == "nnU-Net v2 3d_fullres, fold 0"


@pytest.mark.parametrize("name", ["plans.json", "dataset.json"])
def test_a_trainings_json_files_stand_for_its_folder(folder, name):
    assert open_model(folder / name).format == "nnU-Net v2 3d_fullres, fold 0"


def test_fold_all_counts_only_alone_or_by_name(folder):
    shutil.copytree(folder / "fold_0", folder / "fold_all")
    assert open_model(folder).format.endswith("fold 0")
    assert open_model(folder, ReadOptions(folds=("all", "0"))).format.endswith("folds all, 0")
    shutil.rmtree(folder / "fold_0")
    assert open_model(folder).format.endswith("fold all")


def test_an_extracted_folder_keeps_the_recipe(tmp_path):
    source = open_model(DATA / "residual_regions" / "model", cache=False)
    write_store(source, tmp_path / "extracted")
    assert read_store(tmp_path / "extracted").recipe == source.recipe


def test_published_plans_are_understood(test_data):
    config = plans.configuration(
        read_json(Path(test_data, "volumes", "published_plans.json")), "3d_fullres_bs8"
    )
    design = plans.architecture(config)
    assert design.residual and [stage.blocks for stage in design.stages] == [1, 3, 4, 6, 6, 6]
    assert plans.patch_of(config) == (192, 192, 192)
