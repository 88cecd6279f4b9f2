"""An nnU-Net v2 folder as training leaves it: plans.json, dataset.json and a checkpoint for each fold."""

import re
from pathlib import Path
from typing import NamedTuple

from unetcl.errors import ModelError
from unetcl.formats.fields import Field, read_json
from unetcl.formats.source import Source
from unetcl.graph import Node

_CHECKPOINT = "checkpoint_final.pth"


class Folder(NamedTuple):
    path: Path
    checkpoints: list[Path]

    @property
    def files(self) -> list[Path]:
        return [*self.checkpoints, self.path / "plans.json", self.path / "dataset.json"]


def _is_folder(path: Path) -> bool:
    return (path / "plans.json").exists() or any(path.glob("fold_*/checkpoint_*.pth"))


def find_folder(path: Path, folds: tuple[str, ...]) -> Folder | None:
    """The model that a path means: a training's folder, its plans, one fold of it, or one checkpoint."""
    if path.name in ("plans.json", "dataset.json") and path.is_file() and _is_folder(path.parent):
        path = path.parent
    if path.is_file():
        parent = path.absolute().parent.parent
        return Folder(parent, [path]) if path.suffix == ".pth" and (parent / "plans.json").exists() else None
    if re.fullmatch(r"fold_\w+", (named := path.absolute()).name) and _is_folder(named.parent):
        path, folds = named.parent, folds or (named.name.removeprefix("fold_"),)
    if any(path.glob("plans.pkl")):
        raise ModelError(
            f"{path} is from nnU-Net version 1, whose plans are pickles. unetcl reads version 2."
        )
    if not _is_folder(path):
        if trainings := sorted(inner.parent for inner in path.glob("*/plans.json")):
            raise ModelError(f"{path} holds nnU-Net's trainings. Give one: {', '.join(map(str, trainings))}.")
        return None
    for name in "plans.json", "dataset.json":
        if not (path / name).is_file():
            raise ModelError(
                f"{path / name} is missing. Copy the whole folder that nnU-Net's training wrote."
            )
    done = sorted(file.parent.name.removeprefix("fold_") for file in path.glob(f"fold_*/{_CHECKPOINT}"))
    folds = folds or tuple(filter(str.isdecimal, done)) or ("all" if "all" in done else "0",)
    for fold in folds:
        if fold not in done:
            others = sorted(path.glob(f"fold_{fold}/*.pth")) or sorted(path.glob("fold_*/*.pth"))
            advice = f"Its folds are {', '.join(done)}." if done else "The training has not finished."
            advice += (
                f" To use another checkpoint, give that file: {others[0]}." if others and not done else ""
            )
            raise ModelError(f"{path} has no fold_{fold}/{_CHECKPOINT}. {advice}")
    return Folder(path, [path / f"fold_{fold}" / _CHECKPOINT for fold in folds])


def read_nnunet(folder: Folder) -> Source:
    from unetcl.formats.nnunet import plans as planned
    from unetcl.formats.nnunet.checkpoint import open_checkpoint
    from unetcl.formats.nnunet.network import FoldBuilder, ensemble

    plans, dataset = map(read_json, folder.files[-2:])
    channels, classes = planned.input_channels(dataset), planned.outputs(dataset)[0]
    folds: list[list[Node]] = []
    for file in folder.checkpoints:
        with open_checkpoint(file) as saved:
            checkpoint = Field(saved, str(file))
            if not folds:  # the first fold speaks for all, as in nnU-Net
                name = checkpoint["init_args"]["configuration"].text()
                trainer, config = checkpoint["trainer_name"].text(), planned.configuration(plans, name)
                design, rank = planned.architecture(config), len(planned.patch_of(config))
                mirroring = _mirroring(checkpoint["inference_allowed_mirroring_axes"], rank)
                if trainer.startswith("nnUNetTrainerBN"):
                    design = design._replace(norm="BatchNorm", norm_options=config.holding(None))
            weights = {key: field.value for key, field in checkpoint["network_weights"].items()}
            prefix = f"{file.parent.name}." if folder.checkpoints[1:] else ""
            folds.append(FoldBuilder(design, weights, str(file), prefix).nodes(channels, classes))
    recipe = planned.recipe(plans, config, dataset, mirroring, len(folds))
    used = ", ".join(file.parent.name.removeprefix("fold_") for file in folder.checkpoints)
    note = f"{trainer[:100]} is not one of nnU-Net's trainers. It is taken to build the network of the plans."
    return Source(
        name=f"{plans['dataset_name'].text('nnU-Net')}_{name}",
        graph=ensemble(folds, channels, classes, rank),
        format=f"nnU-Net v2 {name}, fold{'s' * bool(folds[1:])} {used}",
        recipe=recipe,
        trained_size=recipe.patch,
        notes=() if trainer.startswith("nnUNetTrainer") else (note,),
    )


def _mirroring(field: Field, rank: int) -> tuple[int, ...]:
    axes = field.holding(list(field.value)) if isinstance(field.value, tuple) else field
    return tuple(sorted({axis.count(most=rank - 1) for axis in axes}))
