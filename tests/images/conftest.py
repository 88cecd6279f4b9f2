import sys

import pytest


@pytest.fixture(params=["imagecodecs", "opencv"])
def decoder(request, monkeypatch):
    """Runs a test with each library that decodes PNG and JPEG."""
    import tifffile  # noqa: F401  It looks for imagecodecs once, on import.

    if request.param == "opencv":
        monkeypatch.setitem(sys.modules, "imagecodecs", None)
    else:
        pytest.importorskip("imagecodecs")
