"""What a results folder's run.json says of the last run, and that run's model."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from unetcl.backends.engine import TOLERANCE
from unetcl.errors import InputError, ModelError
from unetcl.formats.source import ReadOptions, Source
from unetcl.validate.dumps import INDEX

RUN_VERSION = 1


class RunDevice(NamedTuple):
    label: str
    selector: str
    description: str
    precision: Any


class Run(NamedTuple):
    """What run.json says."""

    folder: Path  # holds input.npy, and a dump folder for each device
    image: str
    window: list[int] | None
    devices: list[RunDevice]
    model: str | None  # None for the demo
    sha256: str
    read_options: ReadOptions
    options: dict[str, Any]


def read_run(results: Path) -> Run:
    path = results / "run.json"
    if not path.is_file():
        if (results / INDEX).exists() or any(results.glob("[0-9]*.npy")):
            raise InputError(
                f"{results} is one dump folder. Name a second, or the folder that holds run.json."
            )
        raise InputError(f"There is no {path}. Run `unetcl infer IMAGE` first, or name the folder it wrote.")
    try:
        record = json.loads(path.read_text(encoding="utf-8"))
        if record["format_version"] > RUN_VERSION:
            raise InputError(f"{path} was written by a newer unetcl. Upgrade unetcl to read it.")
        if not (dumps := record["dumps"]):
            raise InputError(f"The last run in {results} wrote no dumps. Run `unetcl infer IMAGE --dump`.")
        entries, model = {entry["label"]: entry for entry in record["devices"]}, record["model"]
        devices = [
            RunDevice(*(str(entries[label][key]) for key in RunDevice._fields)) for label in dumps["devices"]
        ]
        if not devices or any(device.precision not in TOLERANCE for device in devices):
            raise ValueError
        return Run(
            results / dumps["folder"],
            Path(dumps["image"]).name,
            dumps["window"] and [int(edge) for edge in dumps["window"]],
            devices,
            model["path"] and str(model["path"]),
            model["sha256"],
            ReadOptions(**model["read_options"]),
            dict(record["options"]),
        )
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is damaged, or is not unetcl's. Run `unetcl infer IMAGE` again.") from None


def model_of(run: Run, weights: str | None) -> Source:
    from unetcl.formats import demo
    from unetcl.formats.open import open_model

    path = weights or run.model
    try:
        extracted = path and Path(path, "manifest.json").exists()  # it has been read with those options
        source = (
            open_model(Path(path), ReadOptions() if extracted else run.read_options)
            if path
            else demo.open_demo()
        )
    except ModelError as error:
        if weights:
            raise
        raise ModelError(
            f"The last run's model is needed. {error} If it has moved, name it with -w."
        ) from None
    if source.sha256 != run.sha256:
        raise ModelError(
            f"{path or 'The demo model'} is not the model that the last run used: its hash differs. "
            "Run `unetcl infer` again, or name that model with -w."
        )
    return source
