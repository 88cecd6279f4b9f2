"""Where unetcl's own files live, and how any file is written whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path


@cache
def resource(name: str) -> Path:
    """A shipped file or folder, such as "kernels": inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parent
    return package / name if (package / name).exists() else package.parent / name


def cache_dir() -> Path:
    """The folder for what can be rebuilt. It may not exist yet, and may not be writable."""
    if chosen := os.environ.get("UNETCL_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return platformdirs.user_cache_path("unetcl", appauthor=False)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary name, with the same suffix, that becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".unetcl-{os.getpid()}-{os.urandom(4).hex()}{path.suffix}")
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
