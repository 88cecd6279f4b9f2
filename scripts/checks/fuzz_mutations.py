"""The damage that fuzz_readers.py does. Each function changes one file in place."""

import copy
import json
import math
import pickle
import pickletools
import zipfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import h5py
import numpy as np
import onnx
import yaml

INTEGERS = [0, 1, -1, 2, 3, 4, -2, 7, 255, 65535, 2**20, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
FLOATS = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e9, 1e38, math.inf, math.nan]
STRINGS = ["", "..", "../x", "a/b", "\0", "\n", "é" * 300, "same", "valid", "NOTSET", "linear"]


def mutate_bytes(path: Path, rng: Random) -> None:
    data = bytearray(path.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        at, length = rng.randrange(len(data) or 1), rng.choice([1, 1, 1, 2, 4, 8, 64])
        match rng.randrange(12):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + length]
            case 2:
                data[at:at] = rng.randbytes(length)
            case 3 | 4:
                data[at : at + length] = rng.choice([b"\0", b"\xff", b"\x7f"]) * length
            case 5 | 6:
                source = rng.randrange(len(data) or 1)
                data[at : at + length] = data[source : source + length]
            case _:
                data[at : at + 1] = bytes(byte ^ 1 << rng.randrange(8) for byte in data[at : at + 1])
    path.write_bytes(data)


def _slots(tree: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            yield tree, key
            yield from _slots(tree[key])


def _mutated_json(text: str | bytes, rng: Random) -> str:
    slots = list(_slots(tree := json.loads(text)))
    for parent, key in rng.sample(slots, min(len(slots), rng.choice([1, 1, 2, 5]))):
        if isinstance(parent, list) and key >= len(parent):
            continue
        kin = [p[k] for p, k in slots if k == key and (k in p if isinstance(p, dict) else k < len(p))]
        alike = {int: INTEGERS, float: FLOATS, str: STRINGS}.get(type(parent[key]), kin)
        odd = [None, True, [], {}, [[]], [0, 0], 10**400, *INTEGERS[:3], *FLOATS[-3:], *STRINGS[:3]]
        if rng.random() < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(rng.choice([kin, alike, odd])))
    return json.dumps(tree)


def mutate_json(path: Path, rng: Random) -> None:
    path.write_text(_mutated_json(path.read_bytes(), rng))


def mutate_yaml(path: Path, rng: Random) -> None:
    text = json.dumps(yaml.safe_load(path.read_bytes()), default=str)
    path.write_text(yaml.safe_dump(json.loads(_mutated_json(text, rng))))


def mutate_checkpoint(path: Path, rng: Random) -> None:
    """Mostly its pickle, under a checksum that still matches; half the time only the numbers in that."""
    if not zipfile.is_zipfile(path) or rng.random() < 0.2:
        return mutate_bytes(path, rng)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(name for name in members if name.endswith("data.pkl"))
    data = bytearray(members[name])
    if rng.random() < 0.5:
        numbers = [at for opcode, _, at in pickletools.genops(members[name]) if opcode.name == "BININT1"]
        for at in sorted(rng.sample(numbers, rng.choice([1, 2, 8])), reverse=True):
            data[at : at + 2] = pickle.dumps(rng.choice(INTEGERS), 2)[2:-1]
    else:
        path.write_bytes(data)
        mutate_bytes(path, rng)
        data = bytearray(path.read_bytes())
    with zipfile.ZipFile(path, "w") as archive:
        for member, content in (members | {name: bytes(data)}).items():
            archive.writestr(member, content)


def mutate_hdf5(path: Path, rng: Random) -> None:
    with h5py.File(path, "r+") as file:
        if "model_config" in file.attrs and rng.random() < 0.6:
            file.attrs["model_config"] = _mutated_json(file.attrs["model_config"], rng)
            return
        names: list[str] = []
        file.visit(names.append)
        odd = [
            np.float32(np.nan),
            np.zeros(0),
            np.arange(3),
            np.ones((2, 2)),
            "text",
            np.array([b"\xff", b""]),
        ]
        if rng.random() < 0.3 and (owners := [name for name in ["/", *names] if len(file[name].attrs)]):
            attributes = file[rng.choice(owners)].attrs
            del attributes[key := rng.choice(list(attributes))]
            if rng.random() < 0.8:
                attributes[key] = rng.choice(odd)
            return
        shape = getattr(file[name := rng.choice(names)], "shape", None) or (1,)
        del file[name]
        match rng.randrange(7):
            case 0:
                file[name] = rng.choice(odd)
            case 1:
                file[name] = h5py.SoftLink(rng.choice(["/", "/" + name, "/" + rng.choice(names)]))
            case 2:
                file[name] = rng.choice([h5py.ExternalLink(path.name, "/"), file["/"]])
            case 3:
                file.create_dataset(name, (*shape[:-1], rng.choice([0, 5, 2**34])), "f4")
            case 4:
                file[name] = np.full(shape, rng.choice(FLOATS)).astype(
                    rng.choice(["f2", ">f8", "c8", "S4", "?"])
                )
            case 5:
                file.create_group(name)


def mutate_zip(path: Path, rng: Random) -> None:
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = rng.choice([*members, "config.json"])
    path.write_bytes(members[name])
    rng.choice([mutate_bytes, *[mutate_json if name.endswith(".json") else mutate_hdf5] * 3])(path, rng)
    members[name] = path.read_bytes()
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def _fields(message: Any) -> Iterator[tuple[Any, Any]]:
    for field, value in message.ListFields():
        yield message, field
        if field.message_type and field.name != "value_info":
            for child in value if hasattr(value, "append") else [value]:
                yield from _fields(child)


def mutate_onnx(path: Path, rng: Random) -> None:
    model = onnx.load(path, load_external_data=False)
    for _ in range(rng.choice([1, 1, 2, 4])):
        fields = list(_fields(model))
        # By kind of field first, so that the rare ones get their turn.
        wanted = rng.choice(
            sorted({field.full_name for _, field in fields}) + ["onnx.TensorProto.raw_data"] * 5
        )
        kin = [(message, field) for message, field in fields if field.full_name == wanted] or fields
        (message, field), (donor, _) = rng.choice(kin), rng.choice(kin)
        value, borrowed = getattr(message, field.name), getattr(donor, field.name, None)
        if rng.random() < 0.15:
            message.ClearField(field.name)
        elif hasattr(value, "append"):
            at = rng.randrange(len(value))
            if field.message_type or rng.random() < 0.3:
                value.insert(at, value[at]) if rng.random() < 0.5 else value.pop(at)
            else:
                value[at] = _other(message, field, value[at], rng.choice(list(borrowed or value)), rng)
        elif not field.message_type and not field.enum_type:
            setattr(message, field.name, _other(message, field, value, borrowed, rng))
    path.write_bytes(model.SerializeToString())


def _other(message: Any, field: Any, value: Any, borrowed: Any, rng: Random) -> Any:
    if type(borrowed) is type(value) and rng.random() < 0.5:
        return borrowed
    if field.name == "op_type":
        return rng.choice(sorted({schema.name for schema in onnx.defs.get_all_schemas()}))
    if field.name == "raw_data" and value:
        whole = message.data_type == onnx.TensorProto.INT64
        number = np.int64(rng.choice(INTEGERS)) if whole else np.float32(rng.choice(FLOATS))
        at = rng.randrange(0, len(value), number.itemsize)
        return value[:at] + number.tobytes() + value[at + number.itemsize :]
    if isinstance(value, int):
        return rng.choice(INTEGERS if field.type == field.TYPE_INT64 else range(30))
    if isinstance(value, float):
        return rng.choice(FLOATS)
    return rng.choice(STRINGS).encode() if isinstance(value, bytes) else rng.choice(STRINGS)
