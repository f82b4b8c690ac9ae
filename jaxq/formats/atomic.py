"""Writing files so that a failure, or a kill, leaves the earlier ones whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]

_DRAFTS = ".jaxq-draft-"  # how the name of a folder of drafts begins


def as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a str or a Path, got {type(path).__name__}. The path comes first.")
    return Path(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place, owner and permissions of `path` once it is whole and on disk."""
    target = path.resolve()  # through a link, as `open` would
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{path}: the folder {target.parent} does not exist. Create it first.")
    _check_replaceable(path)
    with tempfile.TemporaryDirectory(prefix=_DRAFTS, dir=target.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        _finish(draft, target if target.exists() else _fresh_file(Path(folder)))
        os.replace(draft, target)


@contextlib.contextmanager
def replacing_files(folder: Path, is_replaced: Callable[[str], bool], entries: Collection[str]) -> Iterator[Path]:
    """A folder of drafts that belong together. Once all are on disk they move in, and the files they outdate go.

    `is_replaced` knows every name that such a set of files can have. Readers start from one of `entries`. Those leave
    first and come last, so that old and new never open as one. A failure moves all back. A kill between the renames
    leaves both sets in the hidden folder of drafts, which `recovery_advice` finds.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Pass the name of a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    _check_writable(folder)
    leaving = sorted(path for path in folder.iterdir() if is_replaced(path.name))
    for path in leaving:
        _check_replaceable(path)
    scratch, moved = Path(tempfile.mkdtemp(prefix=_DRAFTS, dir=folder)), list[tuple[Path, Path]]()
    try:
        (unfinished := scratch / "unfinished").mkdir()
        (old := scratch / "old").mkdir()
        yield unfinished
        for draft in unfinished.iterdir():
            _finish(draft, _predecessor(draft, leaving) or _fresh_file(scratch))
        new = unfinished.rename(scratch / "new")
        moves = [(path, old / path.name) for path in sorted(leaving, key=lambda path: path.name not in entries)]
        moves += [(path, folder / path.name) for path in sorted(new.iterdir(), key=lambda path: path.name in entries)]
        for move in moves:
            moved.append(move)
            os.replace(*move)
    except BaseException:
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(folder if is_new and os.listdir(folder) == [scratch.name] else scratch)
        raise
    shutil.rmtree(scratch)


def recovery_advice(folder: Path) -> str:
    """What to do if `replacing_files` was killed while it moved files in `folder`. Empty if it was not."""
    waiting = {path.parent for path in folder.glob(f"{_DRAFTS}*/new/*")}
    if not waiting:
        return ""
    new = max(waiting, key=os.path.getmtime)
    return (
        f"A save was killed while it moved its files into place, and nothing is lost. To finish it, move the files in "
        f"{new} into {folder}, over any of the same name. Then delete {new.parent}, whose folder 'old' holds the "
        "earlier files that had been moved out."
    )


def _check_replaceable(path: Path) -> None:
    if path.exists():
        if not path.is_file():
            raise ValueError(f"{path} is a folder or a device, where a file is to be written. Save under another name.")
        _check_writable(path)


def _check_writable(path: Path) -> None:
    # The mode is read too, since a rename would replace a read-only file anyway, and root may write to anything.
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise PermissionError(f"{path} is read-only. Save under another name, or make it writable.")


def _predecessor(draft: Path, leaving: list[Path]) -> Path | None:
    """The file of the same name or else of the same kind, so that a private model stays private in other shards."""
    files = [path for path in leaving if path.exists()]
    return min(files, key=lambda path: (path.name != draft.name, path.suffix != draft.suffix), default=None)


def _fresh_file(folder: Path) -> Path:
    """It shows the permissions that a new file gets here. Libraries often create theirs as private."""
    (path := folder / "fresh").touch()
    return path


def _finish(draft: Path, like: Path) -> None:
    """Flush `draft` to disk, and give it the owner and the permissions of `like`."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    shutil.copystat(like, draft)  # unlike `copymode`, this carries an access control list along
    os.utime(draft)
    if hasattr(os, "chown"):
        for owner in (-1, like.stat().st_gid), (like.stat().st_uid, -1):
            with contextlib.suppress(PermissionError):  # only root may give a file away
                os.chown(draft, *owner)
