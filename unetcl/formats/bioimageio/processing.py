"""A tensor's pre- or post-processing as a recipe's steps."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from unetcl.formats import steps
from unetcl.formats.bioimageio.tensors import Tensor
from unetcl.formats.fields import Field
from unetcl.formats.steps import Span, Statistic, Step

_EPSILON = 1e-6


class Processing:
    """For a tensor that is these channels of the joined inputs or outputs. `inputs` has each input's."""

    def __init__(self, tensor: Tensor, channels: Span, inputs: Mapping[str, Span]) -> None:
        self._tensor, self._channels, self._inputs = tensor, channels, inputs
        self.per_dataset = False  # a step wants statistics of many images

    def steps(self, is_output: bool) -> list[Step]:
        readers: dict[str, Callable[[Field], list[Step]]] = {
            "binarize": lambda options: [steps.Binarize(self._channels, self._numbers(options, "threshold"))],
            "clip": self._clip,
            "ensure_dtype": lambda options: self._cast(options["dtype"].text()),
            "fixed_zero_mean_unit_variance": self._fixed,
            "scale_linear": self._scale_linear,
            "scale_mean_variance": self._scale_mean_variance,
            "scale_range": self._scale_range,
            "sigmoid": lambda options: [steps.Sigmoid(self._channels)],
            "softmax": self._softmax,
            "zero_mean_unit_variance": self._zero_mean_unit_variance,
        }
        found: list[Step] = []
        name = None
        for step in self._tensor.steps:
            field = step["id"] or step["name"]
            if (name := field.text()) not in readers:
                field.refuse(f"a step that unetcl has: {', '.join(readers)}")
            found += readers[name](step["kwargs"])
        return found + (self._cast(self._tensor.dtype) if is_output and name != "ensure_dtype" else [])

    def _cast(self, dtype: str) -> list[Step]:
        if dtype == "bool":
            return [steps.NonZero(self._channels)]
        return [steps.Truncate(self._channels)] if "int" in dtype else []

    def _channel_axis(self, field: Field) -> None:
        channel = next((axis.id for axis in self._tensor.axes if axis.letter == "c"), "channel")
        if field.text(channel) != channel:
            field.refuse(f"the channel axis, {channel}")

    def _numbers(self, options: Field, name: str, default: float | None = None) -> tuple[float, ...]:
        """One, or one for each channel."""
        if not (field := options[name]) and default is not None:
            return (default,)
        count = self._channels[1] - self._channels[0]
        numbers = tuple(one.number() for one in field.each())
        if len(numbers) != 1:
            self._channel_axis(options["axis"])
        return (
            numbers if len(numbers) in (1, count) else field.refuse(f"one number, or {count}: one a channel")
        )

    def _statistic(self, options: Field, reference: bool = False) -> Statistic:
        """Over the step's axes, of its own tensor or else of the one that it refers to."""
        field, axes = options["axes"], self._tensor.axes
        ids = [axis.id for axis in axes]
        over = list(field.value) if isinstance(field.value, str) else [one.text() for one in field]
        if not set(over) <= {*ids, "b", "batch"}:
            field.refuse(f"among the tensor's own: {', '.join(ids)}")
        self.per_dataset |= options["mode"].value == "per_dataset" or "batch" in over
        over, spatial = over or ids, self._tensor.spatial
        kept = tuple(number - len(spatial) for number, axis in enumerate(spatial) if axis.id not in over)
        joint = any(axis.letter == "c" and axis.id in over for axis in axes)
        name = options["reference_tensor"].text(self._tensor.id) if reference else self._tensor.id
        if name == self._tensor.id:
            return Statistic(self._channels, joint, kept)
        span, count = self._inputs.get(name), self._channels[1] - self._channels[0]
        if span is None or not (joint or span[1] - span[0] in (1, count)):
            options["reference_tensor"].refuse("an input with one channel, or as many as this tensor")
        return Statistic(span, joint, kept, of_input=True)

    def _percentiles(self, options: Field) -> tuple[float, float]:
        low, high = options["min_percentile"].number(0.0), options["max_percentile"].number(100.0)
        return (
            (low, high)
            if 0 <= low < high <= 100
            else options["max_percentile"].refuse("above min_percentile, and at most 100")
        )

    def _clip(self, options: Field) -> list[Step]:
        found: list[Step] = []
        if any(sides := (bool(options["min_percentile"]), bool(options["max_percentile"]))):
            bounds = replace(
                self._statistic(options), percentiles=self._percentiles(options), method="inverted_cdf"
            )
            found.append(steps.ClipPercentiles(self._channels, bounds, sides))
        low, high = (_bound(options[name], end) for name, end in (("min", -math.inf), ("max", math.inf)))
        return found + [steps.Clip(self._channels, low, high)] * bool(options["min"] or options["max"])

    def _scale_linear(self, options: Field) -> list[Step]:
        gain, offset = self._numbers(options, "gain", 1.0), self._numbers(options, "offset", 0.0)
        return [steps.ScaleLinear(self._channels, gain, offset)]

    def _fixed(self, options: Field) -> list[Step]:
        epsilon, deviations = options["eps"].number(_EPSILON), self._numbers(options, "std")
        if min(deviations) + epsilon <= 0:
            options["std"].refuse("above zero")
        means = self._numbers(options, "mean")
        return [
            steps.ScaleLinear(self._channels, (1.0,), tuple(-mean for mean in means)),
            steps.ScaleLinear(self._channels, tuple(1 / (one + epsilon) for one in deviations), (0.0,)),
        ]

    def _zero_mean_unit_variance(self, options: Field) -> list[Step]:
        if options["mode"].text("fixed" if options["mean"] else "per_sample") == "fixed":
            return self._fixed(options)
        return [
            steps.ZeroMeanUnitVariance(
                self._channels, self._statistic(options), options["eps"].number(_EPSILON)
            )
        ]

    def _scale_range(self, options: Field) -> list[Step]:
        bounds = replace(self._statistic(options, True), percentiles=self._percentiles(options))
        return [steps.ScaleRange(self._channels, bounds, options["eps"].number(_EPSILON))]

    def _scale_mean_variance(self, options: Field) -> list[Step]:
        own, reference = self._statistic(options), self._statistic(options, True)
        return [steps.ScaleMeanVariance(self._channels, own, reference, options["eps"].number(_EPSILON))]

    def _softmax(self, options: Field) -> list[Step]:
        self._channel_axis(options["axis"])
        return [steps.Softmax(self._channels)]


def _bound(field: Field, end: float) -> float:
    return end if field.value == end else field.number(end)
