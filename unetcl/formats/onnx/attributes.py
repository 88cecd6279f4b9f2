"""The attributes that the rules know. Any other is refused by name, since it may change the result."""

from typing import Any

from unetcl.formats.onnx.values import Call, Unsupported

_WINDOW = "auto_pad dilations kernel_shape pads strides"
_REDUCTIONS = "ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare"
# Some of these act only in training, on outputs or modes that are refused, or on the precision of sums.
KNOWN = {
    op: set(names.split())
    for ops, names in {
        "ArgMax": "axis keepdims select_last_index",
        "AveragePool": f"{_WINDOW} ceil_mode count_include_pad",
        "BatchNormalization": "epsilon is_test momentum spatial training_mode",
        "Cast CastLike": "round_mode saturate to",
        "Clip": "max min",
        "Concat Flatten Gather LogSoftmax Softmax": "axis",
        "Constant": "value value_float value_floats value_int value_ints",
        "ConstantOfShape": "value",
        "Conv": f"{_WINDOW} group",
        "ConvTranspose": f"{_WINDOW} group output_padding output_shape",
        "DepthToSpace SpaceToDepth": "blocksize mode",
        "Dropout": "is_test ratio seed",
        "Celu Elu LeakyRelu Swish": "alpha",
        "GatherND": "batch_dims",
        "Gelu": "approximate",
        "Gemm": "alpha beta transA transB",
        "GroupNormalization": "epsilon num_groups stash_type",
        "HardSigmoid": "alpha beta",
        "InstanceNormalization": "epsilon",
        "LayerNormalization RMSNormalization": "axis epsilon stash_type",
        "MaxPool": f"{_WINDOW} ceil_mode storage_order",
        "Mod": "fmod",
        "Pad": "mode pads value",
        "Range": "stash_type",
        _REDUCTIONS: "axes keepdims noop_with_empty_axes",
        "Reshape": "allowzero",
        "Resize": """antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside
            extrapolation_value keep_aspect_ratio_policy mode nearest_mode""",
        "Selu": "alpha gamma",
        "Shape": "end start",
        "Slice": "axes ends starts",
        "Split": "axis num_outputs split",
        "Squeeze Unsqueeze": "axes",
        "Transpose": "perm",
        "Upsample": "mode scales",
    }.items()
    for op in ops.split()
}
_POOL = {"dilations": ([1, 1], [1, 1, 1])}
_CAST = {"round_mode": ("up",), "saturate": (1,)}
_BLOCKS = {"mode": ("DCR", "CRD")}
# Where the rules know only some of an attribute's values.
_VALUES: dict[str, dict[str, Any]] = {
    "ArgMax": {"select_last_index": (0,)},
    "AveragePool": _POOL,
    "BatchNormalization": {"is_test": (1,), "spatial": (1,)},
    "Cast": _CAST,
    "CastLike": _CAST,
    "Celu": {"alpha": (1,)},
    "DepthToSpace": _BLOCKS,
    "Dropout": {"is_test": (1,)},
    "GatherND": {"batch_dims": (0,)},
    "Gelu": {"approximate": ("none", "tanh")},
    "MaxPool": _POOL,
    "Pad": {"mode": ("constant", "reflect", "edge")},
    "Resize": {"mode": ("nearest", "linear", "bilinear", "cubic"), "keep_aspect_ratio_policy": ("stretch",)},
    "SpaceToDepth": _BLOCKS,
    "Swish": {"alpha": (1,)},
    "Upsample": {"mode": ("nearest", "linear", "bilinear")},
}


def check_attributes(call: Call) -> None:
    for name, value in call.attributes.items():
        if name not in KNOWN.get(call.op, ()):
            raise Unsupported(f"its attribute {name!r} is not implemented")
        if (allowed := _VALUES.get(call.op, {}).get(name)) and value not in allowed:
            raise Unsupported(f"its {name} is {value!r}, but must be one of {list(allowed)}")
