"""A results folder: one command at a time, files that appear whole, and other people's files left alone."""

import errno
import itertools
import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from unetcl.batch.drafts import Drafts, OutputError, Signature
from unetcl.batch.options import Settings
from unetcl.batch.record import STATE, Entry, Record, stamp_of
from unetcl.batch.stages import Done, Failed, Item, Outcome
from unetcl.errors import InputError
from unetcl.files import maybe_taken, move_all, remove

if TYPE_CHECKING:
    from unetcl.batch.workers import Clerk

log = logging.getLogger("unetcl")
RUN = "run.json"
DUMP_LIST = ".unetcl-dumps.json"  # in a dump folder: the files that unetcl wrote there
_SIDECARS = (".ovr", ".aux.xml", ".msk", ".vat.dbf")  # what QGIS and ArcGIS leave beside a file
_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


@contextmanager
def open_results(folder: Path, settings: Settings) -> Iterator["Results"]:
    """The folder, locked. Failures to write inside the block are put into words."""
    try:
        (folder / STATE).mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if _lock(folder, stack):
                for leftover in (folder / STATE).glob("*unetcl-*"):  # of a command that was killed
                    remove(leftover)
            results = Results(folder, settings)
            stack.callback(results.close)
            yield results
    except OSError as error:
        # NumPy reports a short write without its number.
        if error.errno in _FULL or (error.errno is None and "requested and" in str(error)):
            raise OutputError(
                f"There is no room left in {folder} ({error.strerror or 'a write was cut short'}). Free some "
                "space and run the same command again: finished results are kept."
            ) from None
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise OutputError(
                f"Cannot write to {folder}: {error.strerror}. Choose another folder with -o."
            ) from None
        raise


def _lock(folder: Path, stack: ExitStack) -> bool:
    """Wait for the lock, which ends with its process. False where the file system has no locks."""
    lock = filelock.FileLock(folder / STATE / "lock")
    try:
        try:
            stack.enter_context(lock.acquire(blocking=False))
        except filelock.Timeout:
            log.warning("Waiting for another unetcl command that writes to %s.", folder)
            stack.enter_context(lock.acquire(poll_interval=0.2))
    except (NotImplementedError, OSError):
        return False
    return True


class Results:
    """Puts drafts in place. Only the thread that opened the folder may use this."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self.folder, self.record, self._settings = folder, Record(folder), settings
        self._check_run_file()
        self.record.prepare()
        root = folder.absolute() / STATE / f"unetcl-{os.getpid()}-{os.urandom(8).hex()}"
        root.mkdir()
        self.drafts = Drafts(str(root))
        self._prefix = os.path.join(folder, "")
        self._subfolders = {""}  # that are known to exist
        self._dumped: set[str] = set()  # by this command

    def close(self) -> None:
        self.record.close()
        remove(self.drafts.root)

    def is_done(self, item: Item) -> bool:
        entry = self.record.latest.get(item.name)
        if entry is None:
            return False
        with suppress(OSError):
            stamp = stamp_of(item.path, *item.others, sidecars=item.sidecars)
            return entry[1:4] == (item.absolute, stamp, self._settings.whole) and all(
                signature.matches(self._prefix + file) for file, signature in entry.files.items()
            )
        return False

    def check_file(self, name: str) -> bool:
        """Refuse a name that something of the user's holds, or that cannot be used. True if ours holds it."""
        try:
            os.lstat(self._prefix + name)
        except FileNotFoundError:
            return False
        except OSError as error:
            raise InputError(f"{self.folder / name} cannot be written: {error.strerror}.") from None
        if name not in self.record.written or not os.path.exists(self._prefix + name):
            raise _in_the_way(self.folder / name)
        return True

    def publish(self, outcomes: Sequence[Outcome], clerk: "Clerk | None" = None) -> list[Outcome]:
        """Record the images' files with one write, and move them in. An image whose place is taken fails."""
        places = [self._prefix + file for one in outcomes if isinstance(one, Done) for file in one.paths]
        taken = set(clerk.call(maybe_taken, places, maybe_taken) if clerk else places)
        outcomes = [self._make_way(outcome, taken) for outcome in outcomes]
        done = [outcome for outcome in outcomes if isinstance(outcome, Done)]
        whole, basis = self._settings
        replaced = {file for one in done for file in one.paths if file in self.record.written}
        self.record.add(
            [Entry(one.item.name, one.item.absolute, one.stamp, whole, one.signatures, basis) for one in done]
        )
        moves = []
        for one in done:
            for file, path in one.paths.items():
                if file in replaced and os.path.isdir(self._prefix + file):
                    self._replace_folder(Path(path), self.folder / file)
                else:
                    moves.append((path, self._prefix + file))
        if clerk:
            clerk.call(move_all, moves, lambda _: move_all([m for m in moves if os.path.lexists(m[0])]))
        else:
            move_all(moves)
        return list(outcomes)

    def _make_way(self, outcome: Outcome, taken: set[str]) -> Outcome:
        """Only the paths in `taken` may be in use."""
        item = outcome.item
        if isinstance(outcome, Done):
            try:
                for file in [
                    file for file in outcome.paths if self._prefix + file in taken and self.check_file(file)
                ]:
                    _keep_if_edited(self.folder / file, self.record.written[file])
                for file in [file for file in outcome.paths if file in self.record.written]:
                    self._set_sidecars_aside(file)
            except InputError as error:
                for path in outcome.paths.values():
                    remove(path)
                return Failed(item, str(error))
            if (subfolder := item.name.rpartition("/")[0]) not in self._subfolders:
                (self.folder / subfolder).mkdir(parents=True, exist_ok=True)
                self._subfolders.add(subfolder)
            if item.name in self.record.latest:
                self._set_outdated_aside(outcome)
        elif (entry := self.record.latest.get(item.name)) and (left := self._present(entry)):
            return Failed(item, f"{outcome.problem} {left[0]} is from an earlier run.")
        return outcome

    def _present(self, entry: Entry) -> list[Path]:
        return [self.folder / file for file in entry.files if os.path.exists(self._prefix + file)]

    def _set_sidecars_aside(self, name: str) -> None:
        """GDAL would show the last result's overviews and statistics as the new one's."""
        for path in [Path(self._prefix + name + end) for end in _SIDECARS]:
            if os.path.lexists(path):
                kept = _set_aside(path, "outdated")
                log.warning("%s is of the result that is replaced, and is kept as %s.", path, kept.name)

    def _set_outdated_aside(self, done: Done) -> None:
        """Files of another model or image would pass for those of the new mask beside them."""
        name, now = done.item.name, (done.stamp, self._settings.basis)
        for file, entry in self.record.origins[name].items():
            path = self.folder / file
            if file not in done.paths and (entry.stamp, entry.basis) != now and path.exists():
                kept = _set_aside(path, "outdated")
                log.warning("%s is from another model, image or options, and is kept as %s.", path, kept.name)
        last, dumps = self.record.latest[name], self.folder / name
        if (last.stamp, last.basis) != now and name not in self._dumped and (dumps / DUMP_LIST).exists():
            log.warning("The dumps in %s are from an earlier run.", dumps)

    def _replace_folder(self, draft: Path, folder: Path) -> None:
        old = self.drafts.path()
        with suppress(FileNotFoundError):
            folder.rename(old)
        draft.rename(folder)
        remove(old)

    def check_dumps(self, name: str) -> None:
        path = self.folder / name
        if not os.path.lexists(path) or (path / DUMP_LIST).is_file():
            return
        if path.is_symlink() or not path.is_dir() or any(path.iterdir()):
            raise _in_the_way(path)

    def publish_dumps(self, name: str, draft: Path) -> None:
        """Replace a dump folder whole. Files that the user has put in the old one go into the new one."""
        self.check_dumps(name)
        folder = self.folder / name
        files = _files(draft)
        masks = {file: Signature.of(draft / file) for file in files if Path(file).stem == "mask"}
        listed = {"format_version": 1, "files": files, "masks": masks}
        (draft / DUMP_LIST).write_text(json.dumps(listed), encoding="ascii")
        ours = {DUMP_LIST, *files}
        with suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads((folder / DUMP_LIST).read_bytes())
            ours.update(earlier["files"])
            for file in set(_files(folder)).intersection(earlier["masks"]):
                _keep_if_edited(folder / file, [Signature(*earlier["masks"][file])])
        for file in set(_files(folder)) - ours:
            (draft / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / file, draft / file, follow_symlinks=False)
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._replace_folder(draft, folder)
        self._dumped.add(name)

    def _check_run_file(self) -> None:
        path = self.folder / RUN
        try:
            ours = not os.path.lexists(path) or "unetcl" in json.loads(path.read_bytes())
        except ValueError:  # damaged: ours, if anything here is
            ours = bool(self.record.latest)
        except (TypeError, IsADirectoryError, FileNotFoundError):
            ours = False
        if not ours:
            raise _in_the_way(path)

    def publish_run(self, run: dict[str, Any]) -> None:
        (path := self.drafts.path()).write_text(json.dumps(run, indent=2) + "\n", encoding="ascii")
        os.replace(path, self.folder / RUN)


def _keep_if_edited(path: Path, written: Sequence[Signature]) -> None:
    if path.is_file() and not path.stat().st_size:
        return
    if not any(signature.matches(path) for signature in written):
        kept = _set_aside(path, "edited")
        log.warning("%s has changed since unetcl wrote it, and is kept as %s.", path, kept.name)


def _set_aside(path: Path, why: str) -> Path:
    """Rename a_mask.png to a_mask.edited-1.png, say."""
    stem, joint, kind = path.name.rpartition("_")
    kind, _, suffix = kind.partition(".")
    names = (path.with_name(f"{stem}{joint}{kind}.{why}-{n}.{suffix}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and unetcl did not write it. Move it, or choose another folder with -o."
    )
