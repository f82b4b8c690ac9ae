"""Saving and loading trees of tensors."""

from typing import Any


def save(path: Any, tree: Any) -> None:
    raise NotImplementedError


def load(path: Any, like: Any = None) -> Any:
    raise NotImplementedError
