"""A package's files, in a folder or a zip. Nothing is fetched, and nothing outside the package is read."""

import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from unetcl.errors import ModelError
from unetcl.formats import memo
from unetcl.formats.detect import description_among
from unetcl.formats.fields import Field

_LARGEST_DESCRIPTION = 1 << 20
_MOST_PACKING, _HARMLESS = 200, 256 << 20  # past both, a zip is made to fill a disk


def is_zip(path: Path) -> bool:
    return path.suffix.lower() not in (".yaml", ".yml")


def _leaves(name: str) -> bool:
    return bool(re.search(r"^[/\\]|^[A-Za-z]:|(^|[/\\])\.\.([/\\]|$)|\x00", name))


class Package:
    """An unpacked one. `origin` names it in messages."""

    def __init__(self, description: Path, origin: str) -> None:
        self.origin, self._folder = origin, description.parent
        self.description = Field(_parsed(description, origin), origin)

    def _find(self, name: str) -> Path | None:
        path = self._folder / name
        if not path.resolve().is_relative_to(self._folder.resolve()):
            raise ModelError(
                f"In {self.origin}, {name!r} is a link that leaves the package. Copy the file in."
            )
        return path if path.is_file() else None

    def file(self, source: Field) -> Path | None:
        """None if the package lacks it. A URL stands for the file of that name beside the description."""
        name = source.text()
        if re.match(r"\w{2,}://", name):
            from urllib.parse import unquote

            name = unquote(re.split("[?#]", name)[0].removesuffix("/content").rpartition("/")[2])
        if _leaves(name):
            source.refuse("a file inside the package")
        return self._find(name)

    def checked(self, entry: Field) -> Path | None:
        """The file that an entry's source names, if it has the entry's checksum."""
        path, wanted = self.file(entry["source"]), entry["sha256"].value
        if path and wanted is not None and memo.sha256(path) != entry["sha256"].text().strip().lower():
            raise ModelError(
                f"{path.name} does not have the SHA-256 checksum that {self.origin} gives it: the file is "
                "damaged, or is another model's. Download it again."
            )
        return path


class _ZippedPackage(Package):
    """Only the files that are asked for are unpacked."""

    def __init__(self, archive: Any, folder: Path, origin: str) -> None:
        self._archive, self._folder, self.origin = archive, folder, origin
        self._entries = {entry.filename: entry for entry in archive.infolist()}
        inner = PurePosixPath(description_among(self._entries) or "")
        self._root = inner.parent
        super().__init__(self._find(inner.name) or folder / inner.name, origin)

    def _find(self, name: str) -> Path | None:
        import zipfile

        if not (entry := self._entries.get(str(self._root / name))):
            return None
        if not (path := self._folder / name).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with self._archive.open(entry) as packed, path.open("wb") as unpacked:
                    shutil.copyfileobj(packed, unpacked)  # it stops at the declared size
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError):
                raise ModelError(
                    f"{entry.filename!r} in {self.origin} does not unpack to what the zip declares. "
                    "Download it again."
                ) from None
        return path


@contextmanager
def open_package(path: Path) -> Iterator[Package]:
    """What `find_package` gave. A zip's files exist until the block ends."""
    if not is_zip(path):
        yield Package(path, str(path))
        return
    import zipfile

    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        entries = archive.infolist()
        for entry in entries:
            if _leaves(entry.filename):
                raise ModelError(
                    f"{path} is refused: its entry {entry.filename[:100]!r} would leave its folder."
                )
            if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ModelError(
                    f"{path} is packed by another method than deflate. Unpack it, and give the folder."
                )
            if entry.compress_size > 2 * entry.file_size + 1024:
                raise ModelError(
                    f"{path} is refused: {entry.filename[:100]!r} holds far more than it declares."
                )
        if (total := sum(entry.file_size for entry in entries)) > max(
            _MOST_PACKING * path.stat().st_size, _HARMLESS
        ):
            raise ModelError(
                f"{path} is refused: it unpacks to {total >> 20} MB, far more than its own size."
            )
        yield _ZippedPackage(archive, Path(folder), str(path))


def _parsed(path: Path, origin: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        """Plain data only. Merges are refused, since a few lines of them can fill any memory."""

        def flatten_mapping(self, node: Any) -> None:
            seen = set()
            for key, _ in node.value:
                if not isinstance(key, yaml.ScalarNode) or key.value in seen or key.value == "<<":
                    raise ValueError(
                        f"the key on line {key.start_mark.line + 1} is repeated, or is no plain name"
                    )
                seen.add(key.value)

    Loader.add_constructor("tag:yaml.org,2002:timestamp", Loader.construct_yaml_str)
    try:
        if path.stat().st_size > _LARGEST_DESCRIPTION:
            raise ValueError("it is far too large")
        return yaml.load(path.read_bytes(), Loader)
    except (yaml.YAMLError, ValueError, KeyError, IndexError, RecursionError) as error:
        reason = " ".join(str(error).split())[:300]
        raise ModelError(f"The description in {origin} is damaged, or is not plain YAML: {reason}.") from None
