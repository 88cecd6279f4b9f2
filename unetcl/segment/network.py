"""A model made ready to give masks, and what it needs of a device."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Protocol

from unetcl.backends.engine import Precision, RunSpec
from unetcl.formats.recipe import Recipe
from unetcl.formats.source import Source
from unetcl.formats.steps import Sigmoid, Softmax, Step
from unetcl.graph import Graph, Shape, ops
from unetcl.graph.geometry import Axis, Geometry
from unetcl.graph.output import Head, Output, choose_output
from unetcl.graph.shape import Array, Size


@dataclass(frozen=True)
class Network:
    source: Source
    graph: Graph  # the source's, with one output and its activation
    geometry: Geometry
    output: Output  # what its channels are
    after: tuple[Step, ...] = ()  # what is done to the graph's output once its windows are blended

    @classmethod
    def of(cls, source: Source) -> "Network":
        recipe, names = source.recipe, source.output_names
        output = choose_output(source.graph, recipe.activation, recipe.heads, recipe.multi_label, names)
        geometry = Geometry.of(output.graph, source.trained_size)
        after = tuple(_steps_after(source, output))
        output = output._replace(heads=tuple(_activated(head, after) for head in output.heads))
        network = cls(source, output.graph, geometry, output, after)
        return network._ending_on_logits() if network.patch or network.resamples else network

    def for_masks(self) -> "Network":
        """Without the outputs that no mask needs, so that the device can decide."""
        if self.mask_channels == self.classes:
            return self
        heads = tuple(head.name for head in self.output.heads[: self.output.deciding])
        return Network.of(replace(self.source, recipe=replace(self.recipe, heads=heads)))

    @property
    def classes(self) -> int:
        """The output's channels."""
        return self.output.channels

    @property
    def mask_channels(self) -> int:
        """How many of them, from the first, decide the mask."""
        return self.output.mask_channels

    @property
    def takes_sigmoids_for_classes(self) -> bool:
        heads, recipe = self.output.heads[: self.output.deciding], self.recipe
        sigmoids = all(head.activation in ("sigmoid", "hard_sigmoid") for head in heads)
        return sigmoids and self.mask_channels > 1 and not (recipe.multi_label or recipe.regions)

    def _ending_on_logits(self) -> "Network":
        """MONAI and nnU-Net blend and resample logits, so an activation that was added comes after that."""
        own, graph = {node.name for node in self.source.graph}, self.graph
        steps: dict[str, Step] = {}

        def visit(name: str, first: int) -> None:
            node, span = graph[name], (first, first + graph.channels[name])
            for source in () if name in own else node.inputs:
                visit(source, first)
                first += graph.channels[source]
            if name not in own and isinstance(node.op, ops.Activation | ops.Softmax):
                steps[name] = Softmax(span) if isinstance(node.op, ops.Softmax) else Sigmoid(span)

        visit(graph.outputs[0], 0)
        nodes = tuple(replace(node, op=ops.Identity()) if node.name in steps else node for node in graph)
        return replace(self, graph=replace(graph, nodes=nodes), after=(*steps.values(), *self.after))

    @property
    def labels(self) -> int:
        """The classes of a mask, as its writers count them: 1 is a plain foreground."""
        return max(self.recipe.regions) + 1 if self.recipe.regions else self.mask_channels

    @property
    def patch(self) -> Size | None:
        """The size of the overlapping windows that a Sweep uses, whatever the image."""
        recipe, geometry = self.recipe, self.geometry
        wanted = geometry.rank == 3 or recipe.halo is not None
        in_file = (wanted and geometry.is_global) or recipe.overlap is not None
        patch = recipe.patch and (recipe.patch * geometry.rank if len(recipe.patch) == 1 else recipe.patch)
        return patch or (self.trained_size if in_file else None)

    @property
    def halo(self) -> Size | None:
        """What is dropped at the edges of windows that cannot be exact, unless patches are asked for."""
        recipe = self.recipe
        return recipe.halo if any(recipe.halo or ()) and not recipe.patch and recipe.overlap is None else None

    @property
    def resamples(self) -> bool:
        """One spacing for a 2-D network is met as a slide is read."""
        return len(self.recipe.spacing or ()) > (self.graph.rank == 2)

    @property
    def sweeps(self) -> bool:
        """Whether every image needs a Sweep."""
        recipe = self.recipe
        steps = recipe.before or self.after or recipe.crop or recipe.regions or recipe.halo is not None
        return bool(self.graph.rank == 3 or self.patch or self.resamples or steps or recipe.axes)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """All three: a 2-D network leaves the slices as they are."""
        return (Axis(1, Fraction(1), 0, 0, 0), *self.geometry.axes)[-3:]

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def recipe(self) -> Recipe:
        return self.source.recipe

    @property
    def trained_size(self) -> Size | None:
        return self.source.trained_size or self.geometry.fixed_size


def _steps_after(source: Source, output: Output) -> Iterator[Step]:
    """The recipe's steps for the outputs that were chosen, at their channels there."""
    graph = source.graph
    ends = pairwise([0, *accumulate(graph.channels[name] for name in graph.outputs)])
    spans = dict(zip(source.output_names or graph.outputs, ends, strict=True))
    for head in output.heads:
        steps = (step for step in source.recipe.after if step.channels == spans[head.name])
        yield from (step.moved(head.channels.start - step.channels[0]) for step in steps)


def _activated(head: Head, after: tuple[Step, ...]) -> Head:
    """With the activation that its steps add."""
    for step in after:
        if isinstance(step, Sigmoid | Softmax) and step.channels[0] == head.channels.start:
            head = head._replace(activation=type(step).__name__.lower(), added=True)
    return head


class Runner(Protocol):
    """An engine, a pool of them, or a link to one in another process. See `Engine` for the members."""

    kind: str
    description: str
    precision: Precision

    @property
    def ignores_windows(self) -> bool: ...

    def run(self, pixels: Array, spec: RunSpec, /) -> Array: ...

    def bytes_needed(self, shape: Shape) -> int: ...

    def fits(self, shape: Shape) -> bool: ...
