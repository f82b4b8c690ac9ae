"""Writing a file so that a failure, or a kill, leaves the earlier one whole."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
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
