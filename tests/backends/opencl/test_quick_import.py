from importlib.metadata import version

from tests.backends.opencl.helpers import in_child


def test_pyopencl_learns_its_true_version_and_the_real_module_is_left_to_others():
    code = """
        import importlib, sys
        from unetcl.backends.opencl.runtime.quick_import import import_pyopencl
        print(import_pyopencl().VERSION_TEXT, sys.modules["pytools.version"].VERSION_TEXT)
        from importlib import metadata
        print(metadata.__name__, metadata is sys.modules["importlib.metadata"])
    """
    assert in_child(code).split() == [version("pyopencl"), version("pytools"), "importlib.metadata", "True"]
