"""Finds the published ZF_UNET_224 weights on this machine, or downloads them."""

import hashlib
import logging
import os
from pathlib import Path
from typing import Any

from unetcl.errors import ModelError
from unetcl.formats.open import WEIGHTS_FOLDER

URL = "https://github.com/ZFTurbo/ZF_UNET_224_Pretrained_Model/releases/download/v1.0/zf_unet_224.h5"
MD5 = "203146f209baf34ac0d793e1691f1ab7"
NAME = "zf_unet_224"
_FILE_NAMES = f"{NAME}.h5", f"{NAME}_weights_tf_dim_ordering_tf_generator.h5"  # the second is Keras's
_TIMEOUT = 20  # seconds of silence

log = logging.getLogger("unetcl")


def published_file() -> Path:
    """The file from the current folder, ./weights or Keras's cache; else downloaded to ./weights."""
    keras = Path(os.path.expanduser(os.environ.get("KERAS_HOME") or "~/.keras"))
    for folder in Path(), WEIGHTS_FOLDER, keras / "models":
        for path in (folder / name for name in _FILE_NAMES):
            if os.path.isfile(path):
                with path.open("rb") as file:
                    md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
                other = "" if md5 == MD5 else " Its md5 is not that of the published file."
                log.warning("Using %s.%s", path, other)
                return path
    return _download(WEIGHTS_FOLDER / _FILE_NAMES[0])


class _Bar:
    """A rich progress bar with the interface that pooch calls."""

    def __init__(self, progress: Any, name: str) -> None:
        self.total = 0
        self._progress, self._task = progress, progress.add_task(name, total=None)

    def update(self, count: int) -> None:
        self._progress.update(self._task, total=self.total or None, advance=count)

    def reset(self) -> None:
        self._progress.update(self._task, completed=0)

    def close(self) -> None:
        self._progress.refresh()


def _download(path: Path) -> Path:
    import pooch
    from requests import HTTPError, RequestException
    from rich import progress as bars
    from rich.console import Console

    log.warning("Downloading %s to %s.", URL, path)
    pooch.get_logger().setLevel(logging.WARNING)
    columns = bars.BarColumn(), bars.DownloadColumn(), bars.TransferSpeedColumn(), bars.TimeRemainingColumn()
    try:
        with bars.Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            bar: Any = _Bar(progress, path.name)
            downloader: Any = pooch.HTTPDownloader(progressbar=bar, chunk_size=1 << 16, timeout=_TIMEOUT)
            pooch.retrieve(URL, f"md5:{MD5}", path.name, path.parent, downloader=downloader)
        return path
    except HTTPError as error:
        reason = f"the server answered {getattr(error.response, 'status_code', 'with an error')}"
    except RequestException:
        reason = "the server cannot be reached, or the connection broke"
    except ValueError:
        reason = f"what arrived does not have the md5 {MD5}, and was discarded"
    raise ModelError(
        f"The download failed: {reason}. Fetch {URL} some other way and run `unetcl extract-weights FILE`, "
        "or run `unetcl extract-weights --demo` for a model that needs no download."
    )
