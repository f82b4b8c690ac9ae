"""A progress bar for work that turns out to be long."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_QUIET_SECONDS = 2


def progress(items: Iterable[T], description: str) -> Iterable[T]:
    from tqdm import tqdm  # Importing it here keeps `import jaxq` quick.

    return tqdm(items, description, delay=_QUIET_SECONDS, leave=False)
