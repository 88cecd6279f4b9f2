"""An nnU-Net v2 folder's plans.json and dataset.json, as a Recipe and a description of the network."""

from typing import Any, NamedTuple

from unetcl.errors import ModelError
from unetcl.formats import steps
from unetcl.formats.fields import Field
from unetcl.formats.recipe import Preprocessing, Recipe, Resampling
from unetcl.graph.shape import Size

_MOST = 64  # stages, or blocks in one
_EPSILON = 1e-8
_ASSUMED_SPACINGS = {"NaturalImage2DIO": (999.0, 1.0, 1.0), "Tiff3DIO": (1.0, 1.0, 1.0)}
_READERS = {
    "SimpleITKIO",
    "NibabelIO",
    "SimpleITKIOWithReorient",
    "NibabelIOWithReorient",
    *_ASSUMED_SPACINGS,
}


class Stage(NamedTuple):
    features: int
    kernel: Size
    stride: Size
    blocks: int


class Architecture(NamedTuple):
    residual: bool
    stages: list[Stage]
    decoder_convs: list[int]  # for each stage, the deepest first
    norm: str  # the class's name without its axes, such as "InstanceNorm"; empty for none
    norm_options: Field
    nonlinearity: str
    nonlinearity_options: Field
    bias: bool


def configuration(plans: Field, name: str) -> Field:
    """With what it inherits."""
    configurations, merged, seen = plans["configurations"], dict[str, Any](), set[str]()
    parent: str | None = name
    while parent is not None:
        if parent in seen or not configurations[parent]:
            configurations[parent].refuse("a configuration, and one that does not inherit from itself")
        seen.add(parent)
        merged = {key: field.value for key, field in configurations[parent].items()} | merged
        parent = configurations[parent]["inherits_from"].text(None)
    found = configurations[name].holding(merged)
    if found["previous_stage"]:
        raise ModelError(
            f"{name} is the second stage of a cascade: it takes the masks of another network as input, and "
            "unetcl does not run cascades. Use the folder of 3d_fullres or 3d_lowres."
        )
    _one_of(found["preprocessor_name"], {"DefaultPreprocessor"}, "DefaultPreprocessor")
    _one_of(plans["label_manager"], {"LabelManager"}, "LabelManager")
    return found


def _one_of(field: Field, names: Any, default: str | None = None) -> str:
    """The last part of a class's or a function's name."""
    name = (field.text(default) if default is not None else field.text()).rpartition(".")[2]
    return (
        name
        if name in names
        else field.refuse(f"one that unetcl knows: {', '.join(sorted(filter(None, names)))}")
    )


def patch_of(config: Field) -> Size:
    patch = tuple(side.count(least=1, most=1 << 14) for side in config["patch_size"])
    return patch if len(patch) in (2, 3) else config["patch_size"].refuse("a list of 2 or 3")


def architecture(config: Field) -> Architecture:
    rank, networks = len(patch_of(config)), {"PlainConvUNet": False, "ResidualEncoderUNet": True}
    if config["architecture"]:
        residual = networks[_one_of(config["architecture"]["network_class_name"], networks)]
        options = config["architecture"]["arch_kwargs"]
        _refuse_variants(options)
    else:
        residual = networks[_one_of(config["UNet_class_name"], networks)]
        options = _modernised(config, rank)
    count = options["n_stages"].count(least=2, most=_MOST)

    def sizes(field: Field) -> Size:
        return tuple(side.count(least=1, most=_MOST) for side in field.each(rank))

    blocks = options["n_blocks_per_stage" if residual else "n_conv_per_stage"]
    columns = (
        field.each(count)
        for field in (options["features_per_stage"], options["kernel_sizes"], options["strides"], blocks)
    )
    norms = {"", *(f"{kind}Norm{rank}d" for kind in ("Instance", "Batch"))}
    return Architecture(
        residual,
        [
            Stage(features.count(least=1), sizes(kernel), sizes(stride), convs.count(least=1, most=_MOST))
            for features, kernel, stride, convs in zip(*columns, strict=True)
        ],
        [convs.count(least=1, most=_MOST) for convs in options["n_conv_per_stage_decoder"].each(count - 1)],
        _one_of(options["norm_op"], norms, "")[:-2],
        options["norm_op_kwargs"],
        _one_of(options["nonlin"], {"LeakyReLU", "ReLU", "GELU", "SiLU", "ELU", "Mish"}),
        options["nonlin_kwargs"],
        options["conv_bias"].flag(False),
    )


def _refuse_variants(options: Field) -> None:
    """Options that change the network, and that nnU-Net's planners never set."""
    for name in "nonlin_first", "bottleneck_channels", "block":
        if options[name].value:
            options[name].refuse("left out: unetcl builds only the plain and residual encoders' own blocks")


def _modernised(config: Field, rank: int) -> Field:
    """The options of plans from before nnU-Net 2.3."""
    blocks = config["n_conv_per_stage_encoder"]
    base, most = (
        config["UNet_base_num_features"].count(least=1),
        config["unet_max_num_features"].count(least=1),
    )
    count = min(len(list(blocks)), _MOST)
    return config.holding(
        {
            "n_stages": count,
            "features_per_stage": [min(base << stage, most) for stage in range(count)],
            "kernel_sizes": config["conv_kernel_sizes"].value,
            "strides": config["pool_op_kernel_sizes"].value,
            "n_conv_per_stage": blocks.value,
            "n_blocks_per_stage": blocks.value,
            "n_conv_per_stage_decoder": config["n_conv_per_stage_decoder"].value,
            "norm_op": f"InstanceNorm{rank}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": "LeakyReLU",
            "conv_bias": True,
        }
    )


def input_channels(dataset: Field) -> int:
    names = dataset["modality"] or dataset["channel_names"]
    return len(names.items()) or names.refuse("a table with an entry for each channel")


def outputs(dataset: Field) -> tuple[int, tuple[int, ...]]:
    """How many the network has, and for regions the label that each writes."""
    labels = [
        [label.count() for label in field.each()]
        for name, field in dataset["labels"].items()
        if name != "ignore"
    ]
    if all(len(values) == 1 for values in labels):
        count = len({values[0] for values in labels})
        return (count, ()) if count > 1 else dataset["labels"].refuse("the background and at least one more")
    count = sum(any(values) for values in labels)
    return count, tuple(label.count(most=255) for label in dataset["regions_class_order"].each(count))


def recipe(plans: Field, config: Field, dataset: Field, mirroring: tuple[int, ...], folds: int) -> Recipe:
    patch, channels, regions = patch_of(config), input_channels(dataset), outputs(dataset)[1]
    reader = _one_of(plans["image_reader_writer"], _READERS)
    transpose = tuple(axis.count() for axis in plans["transpose_forward"])
    if sorted(transpose) != [0, 1, 2]:
        plans["transpose_forward"].refuse("an order of 0, 1 and 2")
    schemes, masks = list(config["normalization_schemes"]), list(config["use_mask_for_norm"])
    if min(len(schemes), len(masks)) < channels:
        config["normalization_schemes"].refuse(f"a list of {channels}, as must use_mask_for_norm")
    intensities = plans["foreground_intensity_properties_per_channel"]
    spacing = tuple(side.number(above=0) for side in config["spacing"].each(len(patch)))
    return Recipe(
        channel_files=True,
        orient="RAS" if reader.endswith("Reorient") else None,
        axes="zyx",
        transpose=transpose,
        crop=True,
        masked=tuple(
            c for c in range(channels) if masks[c].flag() and schemes[c].text() == "ZScoreNormalization"
        ),
        statistics=None if reader == "NaturalImage2DIO" else "stack",
        preprocessing=Preprocessing("none"),
        before=tuple(
            step for c in range(channels) for step in _normalisation(schemes[c], intensities[str(c)], c)
        ),
        spacing=None if config["resampling_fn_data"].text() == "no_resampling_hack" else spacing,
        resampling=_resampling(config, reader),
        patch=patch,
        windows="nnunet",
        half_sums=folds == 1,  # nnU-Net rounds each fold's sums by themselves, which one sum cannot follow
        tta=bool(mirroring),
        flip_axes=mirroring,
        activation="sigmoid" if regions else "softmax",
        regions=regions,
    )


def _normalisation(scheme: Field, intensities: Field, channel: int) -> list[steps.Step]:
    one = channel, channel + 1
    if scheme.value == "CTNormalization":
        low, high, mean, deviation = (
            intensities[name].number() for name in ("percentile_00_5", "percentile_99_5", "mean", "std")
        )
        gain = 1 / max(deviation, _EPSILON)
        return [steps.Clip(one, low, high), steps.ScaleLinear(one, (gain,), (-mean * gain,))]
    others: dict[str, list[steps.Step]] = {
        "ZScoreNormalization": [steps.ZeroMeanUnitVariance(one, steps.Statistic(one), _EPSILON)],
        "RescaleTo01Normalization": [
            steps.ScaleRange(one, steps.Statistic(one, percentiles=(0, 100)), _EPSILON)
        ],
        "RGBTo01Normalization": [steps.ScaleLinear(one, (1 / 255,), (0.0,))],
        "NoNormalization": [],
    }
    return others[_one_of(scheme, {"CTNormalization", *others})]


def _resampling(config: Field, reader: str) -> Resampling:
    def rule(what: str, known: tuple[int, ...]) -> tuple[Any, bool | None]:
        functions = {"resample_data_or_seg_to_shape", "resample_torch_fornnunet", "no_resampling_hack"}
        function = _one_of(config[f"resampling_fn_{what}"], functions)
        options = config[f"resampling_fn_{what}_kwargs"]
        separate = options["force_separate_z"].flag(None)
        if function != "resample_data_or_seg_to_shape":
            _one_of(options["mode"], {"linear"}, "linear")
            _one_of(options["aniso_axis_mode"], {"nearest-exact"}, "nearest-exact")
            return (1, 0), separate
        orders = []
        for name, default in ("order", 3), ("order_z", 0):
            orders.append(options[name].count(default))
            if orders[-1] not in known:
                options[name].refuse(" or ".join(map(str, known)))
        return tuple(orders), separate if "force_separate_z" in dict(options.items()) else False

    (orders, separate), (orders_back, separate_back) = rule("data", (0, 1, 3)), rule("probabilities", (0, 1))
    assumed, converts = _ASSUMED_SPACINGS.get(reader), reader.startswith("SimpleITK")
    return Resampling("nnunet", orders, orders_back, separate, separate_back, assumed, converts)
