"""Writing files so that a failure, or a kill, leaves the earlier ones whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import TypeAlias

FilePath: TypeAlias = str | os.PathLike[str]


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
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is a folder or a device. Pass the name of a file.")
    earlier = target.stat() if target.exists() else None
    # A rename would replace it anyway, and root may write to anything.
    if earlier and not (earlier.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only. Save under another name, or make it writable.")
    with tempfile.TemporaryDirectory(prefix=".jaxq-draft-", dir=target.parent) as folder:
        draft, fresh = Path(folder, "draft"), Path(folder, "fresh")
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        fresh.touch()  # shows what the umask gives a new file
        if earlier and hasattr(os, "chown"):
            for owner in (-1, earlier.st_gid), (earlier.st_uid, -1):
                with contextlib.suppress(PermissionError):  # only root may give a file away
                    os.chown(draft, *owner)
        shutil.copymode(target if target.exists() else fresh, draft)
        os.replace(draft, target)


@contextlib.contextmanager
def replacing_files(folder: Path, is_replaced: Callable[[str], bool], entries: Collection[str]) -> Iterator[Path]:
    """A folder of drafts that belong together. Once all are on disk they move in, and the files they outdate go.

    Readers start from one of `entries`. Those leave first and come last, so that old and new never open as one. A
    failure moves all back, and a kill between the renames leaves both sets in the hidden folder of drafts.
    """
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. Pass the name of a folder.")
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    scratch, moved = Path(tempfile.mkdtemp(prefix=".jaxq-draft-", dir=folder)), list[tuple[Path, Path]]()
    try:
        (new := scratch / "new").mkdir()
        (old := scratch / "old").mkdir()
        yield new
        (fresh := scratch / "fresh").touch()  # shows what the umask gives a new file
        for draft in new.iterdir():
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            shutil.copymode(fresh, draft)
        arriving = sorted((path.name for path in new.iterdir()), key=entries.__contains__)
        leaving = [path.name for path in folder.iterdir() if path.name in arriving or is_replaced(path.name)]
        moves = [(folder / name, old / name) for name in sorted(leaving, key=entries.__contains__, reverse=True)]
        for move in moves + [(new / name, folder / name) for name in arriving]:
            moved.append(move)
            os.replace(*move)
    except BaseException:
        for source, target in reversed(moved):
            if not os.path.lexists(source):
                os.replace(target, source)
        shutil.rmtree(folder if is_new and os.listdir(folder) == [scratch.name] else scratch)
        raise
    shutil.rmtree(scratch)
