"""The settings and call arguments that the rules know. Any other that is switched on is refused by name,
since it may change the result."""

import re
from collections.abc import Collection
from typing import Any

from unetcl.formats.keras.site import Unsupported

# These name a layer, build it, or matter only to its training.
_ANY_LAYER = re.compile(
    r"name|custom_name|trainable|dtype|autocast|batch_shape|input_(shape|dtype|dim|length)|lora_(rank|alpha)"
    r"|data_format|dim_ordering|(.*_)?(init|initializer|regularizer|constraint)"
)
_CONV = "filters kernel_size strides padding dilation_rate groups activation use_bias rank"
_NORM = "axis epsilon center scale"
_WHILE_TRAINING = "fused synchronized momentum renorm_momentum"
# By the layer's class, without its "2D" or "3D".
_KNOWN = {
    kind: set(keys.split())
    for kinds, keys in {
        "Activation": "activation",
        "AdaptiveAveragePooling AdaptiveMaxPooling": "output_size",
        "AveragePooling MaxPooling": "pool_size strides padding",
        "BatchNormalization SyncBatchNormalization": f"{_NORM} mode freeze {_WHILE_TRAINING}",
        "Concatenate Softmax": "axis",
        "Conv": _CONV,
        "ConvTranspose": f"{_CONV} output_padding output_shape",
        "Cropping": "cropping",
        "Dense": "units activation use_bias",
        "DepthwiseConv SeparableConv": f"{_CONV} depth_multiplier",
        "ELU LeakyReLU": "alpha negative_slope",
        "GlobalAveragePooling GlobalMaxPooling": "keepdims",
        "GroupNormalization InstanceNormalization": f"{_NORM} groups",
        "LayerNormalization": _NORM,
        "Merge": "mode mode_type concat_axis dot_axes output_shape output_shape_type output_mask_type",
        "Normalization": "axis mean variance invert",
        "PReLU": "shared_axes",
        "Permute": "dims",
        "ReLU": "max_value negative_slope threshold",
        "Rescaling": "scale offset",
        "Reshape": "target_shape",
        "Resizing": "height width interpolation fill_mode fill_value",  # these fill what is padded, if it is
        "UpSampling": "size interpolation",
        "ZeroPadding": "padding",
    }.items()
    for kind in kinds.split()
}


def check_settings(kind: str, config: dict[str, Any]) -> None:
    own = {key: value for key, value in config.items() if not _ANY_LAYER.fullmatch(key)}
    refuse_unknown("setting", own, _KNOWN.get(re.sub("[23]D", "", kind), ()))
    policy = config.get("dtype")
    if isinstance(policy, dict):
        policy = policy["config"].get("name") or policy["class_name"]
    if policy and not re.fullmatch(r"(mixed_)?b?float\d+(_with_float32_vars)?|_?infer", str(policy)):
        raise Unsupported(f"its dtype is {policy!r}")


def refuse_unknown(what: str, given: dict[str, Any], known: Collection[str]) -> None:
    for key, value in given.items():
        if key not in known and not (value is None or value is False or value in ([], {})):
            raise Unsupported(f"its {what} {key!r} is not implemented")
