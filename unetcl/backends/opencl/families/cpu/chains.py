"""Launches of kernels/cpu/chain.cl: short layers that follow each other share one.

Between a chain's layers the workers spin, which wastes cores that others could use. So a layer is chained
only if it is not much longer than a launch, which takes the longer the more threads it wakes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from unetcl.backends.opencl.planning.plan import Constant, Launch, Plan, Table, Tensor
from unetcl.graph.shape import ceil_div

_POINTERS, _MAX_ARGUMENTS, _LINE = 48, 36, 16  # as in the kernel; a cache line counts integers
FEWEST_WORKERS = 8  # with fewer, launches cost less than spinning does when other programs are running
SHORT_LAYER = 24e6  # products of a direct convolution for each worker, for each worker that a launch wakes


class Link(NamedTuple):
    """A launch's first argument, until `chained` has seen it. Its pointers follow, the scratch first."""

    fields: tuple[int, ...]  # of the kernel's Layer; the last is the size of a worker's scratch
    products: int


def _identity(pointer: Any) -> object:
    if isinstance(pointer, Constant):
        return pointer.key
    return pointer.memory if isinstance(pointer, Tensor) else pointer


def _stages(chain: Sequence[Launch]) -> tuple[tuple[Any, ...], ...]:
    """Each layer's pointers. All use the largest scratch, so a worker's part stays in its core's cache."""
    largest = max((launch.args[1] for launch in chain), key=lambda scratch: scratch.nbytes)
    return tuple((largest, *launch.args[2:]) for launch in chain)


def _distinct(stages: Sequence[Sequence[Any]]) -> dict[object, Any]:
    return {_identity(arg): arg for stage in stages for arg in stage if arg is not None}


def _is_short(launch: Launch, workers: int) -> bool:
    return workers >= FEWEST_WORKERS and launch.args[0].products <= SHORT_LAYER * workers**2


def _can_follow(launch: Launch, chain: list[Launch], workers: int) -> bool:
    return (
        launch.program == chain[-1].program
        and all(_is_short(each, workers) for each in (chain[-1], launch))
        and len(_distinct(_stages([*chain, launch]))) <= _POINTERS
    )


def _joined(chain: list[Launch]) -> Launch:
    links, stages = [launch.args[0] for launch in chain], _stages(chain)
    pointers, size = _distinct(stages), max(launch.size for launch in chain)
    places = {None: 0} | {identity: place for place, identity in enumerate(pointers, 1)}
    lines = ceil_div(_MAX_ARGUMENTS + len(links[0].fields), _LINE) + size[0]
    script = np.zeros((len(chain), lines * _LINE), np.int32)
    scratch_size = max(link.fields[-1] for link in links)
    for row, link, stage in zip(script, links, stages, strict=True):
        row[: len(stage)] = [places[_identity(arg)] for arg in stage]
        row[_MAX_ARGUMENTS:][: len(link.fields)] = *link.fields[:-1], scratch_size
    args = Table(script), len(chain), *pointers.values(), *[None] * (_POINTERS - len(pointers))
    return chain[0]._replace(size=size, args=args, stages=stages)


def chained(plan: Plan, stepwise: bool) -> Iterator[Launch]:
    """The plan's launches, with the arguments that the kernels take."""
    chain: list[Launch] = []
    for launch in plan.launches:
        if chain and (stepwise or not _can_follow(launch, chain, plan.hardware.compute_units)):
            yield _joined(chain)
            chain = []
        if not isinstance(launch.args[0], Link):
            yield launch
            continue
        if chain:
            plan.paths[launch.family].add("chained")
        chain.append(launch)
    if chain:
        yield _joined(chain)
