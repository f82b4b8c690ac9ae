"""The Hadamard rotations of compressed-tensors, which a server applies to a layer's input as it runs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxq.core.qtensor import QTensor, transforms_of, with_transforms, without_transforms
from jaxq.core.transforms import Carried
from jaxq.io.fields import brief, field, naming, one_of, pattern
from jaxq.io.hf.folder import Stored
from jaxq.io.hf.layer import FLOATS
from jaxq.io.hf.names import is_embedding, target, without_wrappers
from jaxq.io.layouts import on_host
from jaxq.methods.rotation import ROTATIONS, hadamard

_SIZES = {name: size for size, name in ROTATIONS.items()}
_PLAIN, _SIGNED = "hadamard", "random-hadamard"  # The matrix of the second is stored, and has some rows negated.
_FOLDED = "weight_input", "weight_output"  # A transform in one of these places is part of the stored weights already.


class Group(NamedTuple):
    """The layers of a group have the same kind of matrix."""

    kind: str
    size: int

    @property
    def name(self) -> str:
        return f"{self.kind.replace('-', '_')}_{self.size}"


def with_rotation(q: QTensor, signs: np.ndarray) -> QTensor:
    """Attach a rotation to the codes of a rotated `[out, in]` weight. `signs` are those of one block."""
    return with_transforms(q, [(Carried(ROTATIONS[len(signs)], -1), np.resize(np.float32(signs), (1, q.shape[-1])))])  # type: ignore[list-item]


def taken_off(tensors: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Group]]:
    """Return the tensors as they are stored, with any matrices that must be, and each rotated layer's group."""
    stored, groups = dict(tensors), {}
    for name, q in tensors.items():
        transforms = transforms_of(q) if isinstance(q, QTensor) else []
        if len(transforms) != 1 or (size := _SIZES.get(transforms[0][0].name)) is None:
            continue
        signs, layer = on_host(transforms[0][1]).ravel(), name.removesuffix(".weight")
        in_blocks = transforms[0][0].axis == -1 and len(signs) == q.shape[-1] and len(signs) % size == 0
        if not in_blocks or (signs != np.resize(signs[:size], len(signs))).any():
            raise ValueError(
                f"{name}: the format rotates the inputs of an [out, in] matrix in whole blocks, here of {size}, but "
                f"its shape is {q.shape}. Store it in that layout, or quantize it with a rule that has no rotate."
            )
        if ".experts." in name:
            raise ValueError(f"{name}: no server rotates the input of an expert. Give it a rule that has no rotate.")
        stored[name], groups[layer] = without_transforms(q), Group(_SIGNED if (signs < 0).any() else _PLAIN, size)
        if groups[layer].kind == _SIGNED:
            stored[f"{layer}.{groups[layer].name}_input.weight"] = signs[:size, None] * hadamard(size)
    return stored, groups


def as_settings(groups: Mapping[str, Group], config: dict[str, Any]) -> dict[str, Any]:
    """The entry for the quantization settings, or none."""
    schemes = {}
    for group in dict.fromkeys(groups.values()):
        targets = [target(layer, config) for layer, own in groups.items() if own == group]
        places = [{"location": "input", "inverse": False}, {"location": "weight_input", "inverse": True}]
        schemes[group.name] = {"type": group.kind, "head_dim": group.size}
        schemes[group.name]["apply"] = [{"targets": targets, "ignore": [], **place} for place in places]
    return {"transform_config": {"config_groups": schemes}} if schemes else {}


class AtRunTime(NamedTuple):
    name: str
    group: Group
    targets: list[str]
    ignored: list[str]

    def has(self, layer: str) -> bool:
        def matches(name: str) -> bool:
            if name.startswith("re:"):
                return bool(re.match(pattern(name[3:]), layer))
            return without_wrappers(name) == without_wrappers(layer) or (name == "Linear" and not is_embedding(layer))

        return any(map(matches, self.targets)) and not any(map(matches, self.ignored))


def from_settings(settings: dict[str, Any]) -> list[AtRunTime]:
    """The rotations that are left for run time. Any other transform that is left is refused."""
    config = field(settings, "transform_config", dict) if settings.get("transform_config") else {}
    schemes, found = field(config, "config_groups", dict) if config else {}, []
    for name in schemes:
        with naming(f"transform_config: {name}"):
            scheme = field(schemes, name, dict)
            for place in (field({"apply": each}, "apply", dict) for each in field(scheme, "apply", list)):
                if (location := field(place, "location", str)) in _FOLDED:
                    continue
                kind = one_of(scheme, "type", {_PLAIN: _PLAIN, _SIGNED: _SIGNED})
                if location != "input" or scheme.get("randomize") or (place.get("inverse") and kind == _SIGNED):
                    raise ValueError(
                        f"jaxq can rotate only a layer's input, with no permutation, got {brief.repr(place)}. "
                        "Use a checkpoint whose other transforms are folded into its weights."
                    )
                size = one_of(scheme, "head_dim", {size: size for size in ROTATIONS})
                targets, ignored = (
                    [field({key: x}, key, str) for x in field({key: place.get(key) or []}, key, list)]
                    for key in ("targets", "ignore")
                )
                found.append(AtRunTime(name, Group(kind, size), targets, ignored))
    return found


def take_signs(
    rotations: list[AtRunTime], tensors: dict[str, Stored], quantized: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    """Remove the rotations' matrices from `tensors`, and return a block's signs by each rotated weight's name."""
    found: dict[str, np.ndarray] = {}
    for rotation in rotations:
        ending, size = f".{rotation.name}_input.weight", rotation.group.size
        matrices = {name: tensors.pop(name) for name in list(tensors) if name.endswith(ending)}
        floats = {name: x for name, x in tensors.items() if name.endswith(".weight") and len(x.shape) == 2}
        for name, weight in (floats | dict(quantized)).items():
            if not rotation.has(layer := name.removesuffix(".weight")):
                continue
            if name in floats or name in found or weight.shape[-1] % size or quantized[name].groups is not None:
                raise ValueError(
                    f"{name} is rotated at run time. jaxq can represent that only once, in whole blocks of {size}, "
                    "for a quantized weight with no act-order. Use a checkpoint with a plain scheme."
                )
            # A matrix that layers share is stored only once.
            matrix = matrices.get(layer + ending) or next(iter(matrices.values()), None)
            found[name] = _signs(matrix, size, name) if rotation.group.kind == _SIGNED else np.ones(size, np.float32)
    return found


def _signs(stored: Stored | None, size: int, name: str) -> np.ndarray:
    if stored is None:
        raise ValueError(f"{name} is rotated at run time, but the checkpoint has no matrix for it. Is a shard missing?")
    matrix = stored.expect((*FLOATS, "float64"), (size, size)).read().astype(np.float32)
    if (matrix != np.sign(matrix[:, :1]) * hadamard(size)).any() or not matrix.all():
        raise stored.error("it is not Sylvester's Hadamard matrix, up to its rows' signs. Use the type 'hadamard'.")
    return matrix[:, 0]
