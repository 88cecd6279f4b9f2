"""What the same layer means in different versions and backends of Keras."""

import re
from dataclasses import dataclass

from unetcl.formats.keras.config import Network
from unetcl.formats.keras.files import KerasFile
from unetcl.formats.keras.stored import Stored


@dataclass(frozen=True)
class Dialect:
    version: tuple[int, ...]
    theano: bool  # pads "same" at the start
    flip: bool  # true convolution, where other backends correlate
    old_bilinear: bool  # TensorFlow 1's rule, without half-pixel centres
    freezes_norms: bool  # a batch norm that is not trainable never runs in training mode


def is_theano(file: KerasFile, stored: list[Stored], backend: str = "") -> bool:
    """Keras 1 does not name its backend, but only TensorFlow ends the names of weights in ":0"."""
    if backend := file.backend or backend:
        return backend == "theano"
    return any(re.search(r"(_W(_\d+)?|^param_\d+)$", name) for layer in stored for name in layer.weight_names)


def detect(network: Network, version: str, theano: bool, flip: bool | None) -> Dialect:
    configs = [layer.config for layer in network.walk()]
    numbers = tuple(int(number) for number in re.findall(r"[0-9]{1,4}", version)[:3])
    if not numbers:  # Keras 3's to_json() names no version
        numbers = (1, 2) if any("dim_ordering" in config for config in configs) else (3,)
    # tf.keras never saved "bilinear" while it had the old rule: TensorFlow 1.14 leaves the setting out.
    standalone = numbers < (2, 4) and not version.endswith("-tf")
    return Dialect(numbers, theano, theano if flip is None else flip, standalone, not standalone)
