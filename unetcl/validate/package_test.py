"""Runs a bioimage.io package's test input, and holds the outputs against its test outputs."""

from dataclasses import replace
from typing import Any

import numpy as np

from unetcl.backends import open_engine
from unetcl.backends.engine import Engine, RunSpec
from unetcl.errors import DeviceError, ModelError
from unetcl.formats.bioimageio.examples import Tolerance, read_example
from unetcl.formats.detect import find_package
from unetcl.formats.source import Source
from unetcl.graph.shape import Array
from unetcl.segment.budget import Budget
from unetcl.segment.measure import Steps
from unetcl.segment.network import Network
from unetcl.segment.pixels import Request
from unetcl.segment.segmenter import Segmenter
from unetcl.segment.volume import Orientation, Volume, whole


def check_package(source: Source) -> dict[str, Any] | None:
    """None for a model that is no package. "match" is None where the test cannot be run."""
    if not (source.path and source.recipe.layout and (package := find_package(source.path))):
        return None
    try:
        pixels, expected = read_example(package)
        if pixels.shape[-1] != source.graph.input_channels:
            raise ModelError(
                f"The test input has {pixels.shape[-1]} channels, which the network does not take."
            )
    except ModelError as error:
        return {"match": None, "problem": str(error), "outputs": []}
    outputs = []
    for name, (reference, tolerance) in expected.items():
        network = Network.of(replace(source, recipe=replace(source.recipe, heads=(name,))))
        try:
            engine = open_engine(network.graph, None, "fp32", None)
        except DeviceError:
            engine = open_engine(network.graph, "numpy", "fp32", None)
        found = _with_ending(_output(network, engine, pixels), reference)
        outputs.append({"name": name, **_compared(found, reference, tolerance)})
    return {
        "match": all(output["match"] for output in outputs),
        "device": engine.description,
        "outputs": outputs,
    }


def _output(network: Network, engine: Engine, pixels: Array) -> Array:
    if not any(axis.lost for axis in network.geometry.axes):
        return Segmenter(network, engine, Budget(network, engine, None)).run(pixels, Request(False, True))
    # unetcl pads such a network's input so that the output covers it. The test is made without that.
    results = []
    for sample in pixels:
        given = Volume.of(sample.reshape(-1, *sample.shape[-3:]))
        x = Steps(network.recipe.before, Orientation(), given)(
            whole(given.size), given.gather(whole(given.size))
        )
        (y,) = engine.run(x.reshape(1, *sample.shape), RunSpec())
        own = Volume.of(y.reshape(-1, *y.shape[-3:]))
        results.append(
            Steps(network.after, Orientation(), given, own)(
                whole(own.size), own.gather(whole(own.size))
            ).reshape(y.shape)
        )
    return np.stack(results)


def _with_ending(scores: Array, expected: Array) -> Array:
    """unetcl leaves out a final ArgMax or LogSoftmax, which the test's output has been through."""
    if expected.shape[-1] == 1 < scores.shape[-1]:
        return scores.argmax(-1, keepdims=True)
    if expected.shape[-1] > 1 and np.allclose(np.logaddexp.reduce(expected, -1), 0, atol=1e-4):
        return scores - np.logaddexp.reduce(scores, -1, keepdims=True)
    return scores


def _compared(found: Array, expected: Array, tolerance: Tolerance) -> dict[str, Any]:
    if found.shape != expected.shape:
        return {"match": False, "problem": f"its shape is {found.shape}, but the test's is {expected.shape}"}
    difference = np.abs(found - expected)
    different = int(
        np.count_nonzero(~(difference <= tolerance.absolute + tolerance.relative * np.abs(expected)))
    )
    return {
        "match": different <= tolerance.per_million * found.size / 1e6,
        "values": found.size,
        "different": different,
        "largest_difference": float(np.nan_to_num(difference).max()),
    }


def verdict(test: dict[str, Any]) -> list[str]:
    """`check_package`'s answer in words."""
    if test["match"] is None:
        return [f"not run. {test['problem']}"]
    return [
        f"{output['name']} {'matches' if output['match'] else 'DOES NOT MATCH'}: "
        + (
            output.get("problem")
            or f"{output['different']:,} of {output['values']:,} values are beyond the package's tolerance, "
            f"and the largest difference is {output['largest_difference']:.2g}"
        )
        for output in test["outputs"]
    ]
