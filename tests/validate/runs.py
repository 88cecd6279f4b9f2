"""A small model, and the command line, for tests of `compare`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from click.testing import CliRunner

from unetcl.cli import main
from unetcl.formats.source import Source
from unetcl.formats.store import write_store
from unetcl.graph import Graph
from unetcl.graph.builder import random_unet

GRAPH = random_unet(4, 1)


def unetcl(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def compare(*args):
    """The JSON of a comparison, checked against its exit status."""
    result = unetcl("compare", "--json", *args)
    assert result.exit_code in (0, 1), result.stderr
    report = json.loads(result.stdout)
    assert result.exit_code == (not report["passed"])
    return report


def failed(report):
    """(layer, side) of each check that failed."""
    return [
        (layer["name"], side)
        for layer in report["layers"]
        for side, check in layer["checks"].items()
        if not check["passed"]
    ]


def infer(*args, graph=GRAPH, size=(11, 14)):
    """Extract the graph and run it on an image, in the current folder."""
    write_store(Source("tiny", graph, "test", sha256="ab" * 32), Path("model"))
    np.save("image.npy", np.random.default_rng(0).standard_normal((*size, 3), np.float32))
    result = unetcl("infer", "image.npy", "-w", "model", "--preprocess", "none", *args)
    assert result.exit_code == 0, result.stderr


def renamed(names):
    """GRAPH, with some layers named otherwise."""
    nodes = (
        replace(
            node,
            name=names.get(node.name, node.name),
            inputs=tuple(names.get(name, name) for name in node.inputs),
        )
        for node in GRAPH
    )
    return Graph(tuple(nodes), GRAPH.outputs)


def change(path, position, value):
    values = np.load(path)
    values[position] = value
    np.save(path, values)
