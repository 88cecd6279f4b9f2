"""Launches of kernels/cpu/pixels.cl."""

from collections.abc import Iterator

from unetcl.backends.opencl.planning.layout import Layout
from unetcl.backends.opencl.planning.plan import Launch, Plan, Program, Tensor

LARGE_RESULT = 16 << 20  # bytes


def program(layout: Layout) -> Program:
    return Program.of("cpu/pixels.cl", **layout.defines)


def by_rows(plan: Plan) -> Iterator[Launch]:
    """The plan's launches, with the faster twins of a plain import and export.

    An import clears the result's flag, which keeps the result's memory from every layer. A large one is
    cleared by a launch of its own instead.
    """
    large = plan.result is not None and plan.result.nbytes >= LARGE_RESULT
    for launch in plan.launches:
        if launch.kernel not in ("import_pixels", "export_result"):
            yield launch
            continue
        args, tensor = launch.args, next(arg for arg in launch.args if isinstance(arg, Tensor))
        launch = launch._replace(program=program(plan.layout), group=(1,))
        if large and launch.kernel == "import_pixels":
            args = tuple(None if arg is plan.result else arg for arg in args)
        elif large:
            yield launch._replace(kernel="clear_flag", size=(1,), args=(plan.result,))
        yield launch._replace(
            size=(tensor.shape.batch * tensor.shape.height,), args=(*args, tensor.layout.lanes)
        )
