"""Reading a safetensors file's bytes straight into the memory that JAX will use, and writing one."""

import io
import json
import math
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jaxq.core.granularity import Shape


def read_header(path: Path, file: io.BufferedReader, fix: str) -> dict[str, Any]:
    """Validate a safetensors file and return its header, leaving `file` positioned at the first tensor's bytes."""
    # The library is used only to check every size and offset against the file's length. Reading through its "pread"
    # back end would hold the largest tensor twice, because it reads even a slice whole, into memory that JAX then
    # copies to align it. It also cannot return float8 to NumPy.
    try:
        with safetensors.safe_open(path, "numpy"):
            pass
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(
            f"this file is truncated, or is not a safetensors file ({error}). It starts with {file.read(24)!r}. {fix}"
        ) from None
    return json.loads(file.read(int.from_bytes(file.read(8), "little")))


def write(draft: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str], path: Path) -> None:
    """Write `tensors` to `draft`. Errors name `path`, the file that the draft will replace.

    The arrays must be in C order, because safetensors ignores their strides.
    """
    try:
        safetensors.numpy.save_file(tensors, draft, metadata)
    except safetensors.SafetensorError as error:
        raise OSError(f"{path}: could not be written ({error}).") from None


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """An uninitialized array, aligned so that JAX's CPU back end can use it without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def to_device(array: np.ndarray, sharding: Any = None) -> Any:
    """Put `array` on a device, unless JAX would narrow its 64-bit type. In that case it stays a NumPy array."""
    return jax.device_put(array, sharding) if jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype else array
