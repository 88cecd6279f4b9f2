import io
from contextlib import contextmanager

import numpy as np
import pytest

from tests.batch import zoo
from unetcl.backends.numpy import NumpyEngine
from unetcl.errors import UnetclError
from unetcl.formats import store
from unetcl.graph.builder import RandomGraph
from unetcl.images.sample import write_sample
from unetcl.images.write import probability_writer
from unetcl.npy import write_npy
from unetcl.validate.dumps import write_dumps

VALUES = zoo.noise(1, 1, 60, 60).astype(np.float32)


@pytest.mark.parametrize("values", [VALUES, VALUES[0, 0].T, zoo.noise(5, 7, 3)[::-1], VALUES[:0]])
def test_the_bytes_are_numpys(values, tmp_path):
    np.save(expected := io.BytesIO(), np.ascontiguousarray(values))
    write_npy(tmp_path / "a.npy", values)
    assert (tmp_path / "a.npy").read_bytes() == expected.getvalue()


@contextmanager
def file_size_limit(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def extract(folder):
    net = RandomGraph(1)
    net.conv(net.input, 400)
    store.write_store(zoo.source_of(net.graph()), folder)


def write_probabilities(path, values):
    with probability_writer(path, values.shape) as write:
        write(values)


WRITERS = {
    "array": lambda folder: write_npy(folder / "a.npy", VALUES),
    "dumps": lambda folder: write_dumps(NumpyEngine(zoo.passing()), VALUES, folder),
    "probabilities": lambda folder: write_probabilities(folder / "a.npy", VALUES[0, 0, ..., None]),
    "sample": lambda folder: write_sample(folder / "a.png", 0, 60, 60),
    "store": extract,
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_lacks_room_for_its_last_byte_is_an_error(name, tmp_path_factory):
    WRITERS[name](roomy := tmp_path_factory.mktemp("roomy"))
    largest = max(path.stat().st_size for path in roomy.rglob("*.npy"))
    with pytest.raises((OSError, UnetclError), match="too large"), file_size_limit(largest - 1):
        WRITERS[name](tmp_path_factory.mktemp("tight"))
