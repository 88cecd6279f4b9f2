"""Launches of kernels/cpu/pixels.cl."""

from unetcl.backends.opencl.planning.plan import Launch, Plan, Program, Tensor


def by_rows(launch: Launch, plan: Plan) -> Launch:
    """The faster twin of a plain import or export. Any other launch stays as it is."""
    if launch.kernel not in ("import_pixels", "export_result"):
        return launch
    tensor = next(arg for arg in launch.args if isinstance(arg, Tensor))
    return launch._replace(
        program=Program.of("cpu/pixels.cl", **plan.layout.defines),
        size=(tensor.shape.batch * tensor.shape.height,),
        group=(1,),
        args=(*launch.args, tensor.layout.lanes),
    )
