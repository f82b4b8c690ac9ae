"""The folder in which a quantized checkpoint grows, one shard for each layer, and from which a run resumes."""

import json
import shutil
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxq.calibrate.spec import Spec
from jaxq.core.qtensor import QTensor, assemble, codes_of, grid_of
from jaxq.core.qtype import iq4_nl, qint4
from jaxq.io.atomic import replacing, replacing_files
from jaxq.io.hf import rotations
from jaxq.io.hf.folder import CONFIG, INDEX, SHARD, SINGLE_FILE, Folder
from jaxq.io.hf.layout import choose_schemes
from jaxq.io.hf.overwriting import is_replaced
from jaxq.io.hf.saved_config import saved_config
from jaxq.io.hf.schemes import Scheme, activation_scheme
from jaxq.io.hf.writer import shard_name, write_index, write_json, write_shard
from jaxq.llm.architecture import Architecture
from jaxq.llm.rounding import States
from jaxq.llm.tokenizer import COMPANIONS

_SECONDS_BETWEEN_STATES = 20  # The states are large, so a run that resumes may repeat this much work.


class Draft:
    """Every file appears whole or not at all, so a run may be killed at any time."""

    def __init__(
        self, path: Path, model: Architecture, config: dict[str, Any], activations: Spec | None, is_final: bool
    ) -> None:
        """A draft that is not final only leads to a GGUF file, so what other runtimes make of it does not matter."""
        self.path, self._model, self._config = path, model, config
        self._inputs = None if activations is None else activation_scheme(activations)
        self._saved_at, self._has_warned = time.monotonic(), not is_final
        path.mkdir(parents=True, exist_ok=True)

    def windows(self, make: Callable[[], np.ndarray]) -> np.ndarray:
        """The windows of an earlier run, or else those of `make`, which are kept."""
        if not (path := self.path / "windows.npy").exists():
            windows = make()
            with replacing(path) as draft, draft.open("wb") as file:
                np.save(file, windows)
        return np.load(path)

    def states(self) -> tuple[int, States] | None:
        """The first layer that is still to be done, and its input. None if no run has got that far."""
        if not (path := self.path / "states.npz").exists():
            return None
        with np.load(path) as saved:
            return int(saved["layer"]), States(saved["exact"], saved.get("quantized"))

    def keep_states(self, layer: int, states: States) -> None:
        if time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_STATES or layer == self._model.layers:
            arrays = {name: x for name, x in states._asdict().items() if x is not None}
            with replacing(self.path / "states.npz") as draft, draft.open("wb") as file:
                np.savez(file, layer=layer, **arrays)
            self._saved_at = time.monotonic()

    def _shard(self, index: int) -> Path:
        return self.path / shard_name(index + 1, self._model.layers + 1)

    def add_shard(self, index: int, tensors: Mapping[str, Any]) -> None:
        """Write one layer. The tensors outside the layers have the index after the last."""
        tensors, rotated = rotations.taken_off({name: _storable(x) for name, x in tensors.items()})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            schemes = choose_schemes(tensors, self._config, self._inputs)
        for each in () if self._has_warned else caught:  # Every layer would give the same warnings.
            warnings.warn(each.message, stacklevel=2)
        self._has_warned |= bool(caught)
        with replacing(shard := self._shard(index)) as draft:
            sizes = write_shard(draft, tensors, schemes, "quantized", shard)
        with replacing(shard.with_suffix(".json")) as draft:
            write_json(draft, {"sizes": sizes, "schemes": schemes, "rotated": rotated})

    def complete(self) -> None:
        """Add the index and the config, which make the folder a checkpoint."""
        places, schemes, size = dict[str, str](), dict[str, Scheme](), 0
        rotated: dict[str, rotations.Group] = {}
        for shard in map(self._shard, range(self._model.layers + 1)):
            notes = json.loads(shard.with_suffix(".json").read_bytes())
            places |= dict.fromkeys(notes["sizes"], shard.name)
            schemes |= {layer: Scheme(*fields) for layer, fields in notes["schemes"].items()}
            rotated |= {layer: rotations.Group(*fields) for layer, fields in notes["rotated"].items()}
            size += sum(notes["sizes"].values())
        shapes = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in self._model.shapes().items()}
        write_index(self.path, places, size)
        write_json(self.path / CONFIG, saved_config(self._config, {}, shapes, schemes, self._inputs, rotated))

    def copy_to(self, target: Path, source: Folder) -> None:
        """The files are copied and not moved, so that the draft outlives a failure here."""
        own = [path for path in self.path.iterdir() if path.name in (CONFIG, INDEX) or SHARD.fullmatch(path.name)]
        files = {path.name: path for path in own} | {name: path for name in COMPANIONS if (path := source.find(name))}
        with replacing_files(target, lambda name: is_replaced(name) or name in COMPANIONS, (INDEX, SINGLE_FILE)) as new:
            for name, path in files.items():
                shutil.copyfile(path, new / name)


def _storable(x: Any) -> Any:
    """A draft has no type for IQ4_NL. It holds those codes as int4, which GGUF lays out in the same way."""
    if not (isinstance(x, QTensor) and x.dtype == iq4_nl):
        return x
    return assemble(codes_of(x).astype(np.int8) - 8, grid_of(x)._replace(dtype=qint4))
