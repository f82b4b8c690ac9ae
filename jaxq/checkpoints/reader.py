"""Loading a checkpoint. All but the codes is read and checked first, so that a refusal costs little time or memory."""

from collections.abc import Callable
from typing import Any, TypeAlias, cast

import jax
from jax.sharding import Mesh, NamedSharding

from jaxq.checkpoints import fp8_mxfp4, gptq_awq
from jaxq.checkpoints.compressed_tensors import compressed_tensors
from jaxq.checkpoints.folder import CONFIG, Folder, Stored
from jaxq.checkpoints.layer import Extras, Layer, Reader, as_qtensor, extras_of, read_scales
from jaxq.checkpoints.names import quantization_settings
from jaxq.core.granularity import Shape
from jaxq.core.progress import progress
from jaxq.formats.fields import field, naming, one_of
from jaxq.formats.safetensors_file import to_device
from jaxq.ops.sharding import partition_specs, shard

Placement: TypeAlias = NamedSharding | Callable[[str, Shape], NamedSharding | None] | None

_METHODS = {
    "compressed-tensors": compressed_tensors,
    "fp8": fp8_mxfp4.fp8,
    "mxfp4": fp8_mxfp4.mxfp4,
    "gptq": gptq_awq.gptq,
    "awq": gptq_awq.awq,
}
# Handed over as plain arrays, these would pass for a weight or leave one wrong.
_PARTS = ".qweight", ".qzeros", ".g_idx", "_proj_blocks", "_proj_scales", "_scale_inv"
_PARTS_OF_WEIGHT = "packed", "scale", "scale_2", "global_scale", "zero_point", "g_idx"


def read_checkpoint(folder: Folder, placement: Placement) -> dict[str, Any]:
    config_name, reader = _reader(folder)
    tensors = folder.tensors()
    layers = list(reader(tensors)) if reader else []
    _check_the_rest(tensors, layers, config_name if reader else None)

    needs = [extras_of(read_scales(layer)) for layer in progress(layers, "Checking the scales")]
    extras = Extras(*map(any, zip(*needs)))
    items: dict[str, Layer | Stored] = {**tensors, **{layer.name: layer for layer in layers}}
    places = {name: _place(placement, item, extras) for name, item in items.items()}

    def read(item: Layer | Stored, place: NamedSharding | None) -> Any:
        if isinstance(item, Stored):
            return to_device(item.read(), place)
        q = as_qtensor(item, read_scales(item), extras)
        return jax.device_put(q) if place is None else shard(q, cast(Mesh, place.mesh), place.spec)

    # Waiting for each tensor frees its host copy before the next is read.
    return {name: jax.block_until_ready(read(items[name], places[name])) for name in progress(sorted(items), "Loading")}


def _reader(folder: Folder) -> tuple[str, Reader | None]:
    """The file that has the settings, and the reader for them, if the checkpoint is quantized."""
    name, config = CONFIG, folder.json(CONFIG)
    if not (found := quantization_settings(config)):
        name = "quantize_config.json"  # of older GPTQ tools
        if not (settings := folder.json(name)):
            return name, None
        found = [({name: {"quant_method": "gptq"} | settings}, name)]
    with naming(f"{folder.name}/{name}"):
        settings = field(*found[0], dict)
        return name, one_of({"quant_method": field(settings, "quant_method", str).lower()}, "quant_method", _METHODS)(
            settings
        )


def _check_the_rest(tensors: dict[str, Stored], layers: list[Layer], config: str | None) -> None:
    cause = f"{config} does not describe it" if config else f"{CONFIG} has no quantization_config"
    parts, made = (*_PARTS, *(f"weight_{part}" for part in _PARTS_OF_WEIGHT)), {layer.name for layer in layers}
    for name, stored in tensors.items():
        holds_codes = name.endswith(("weight", "_proj")) and stored.dtype.itemsize == 1 and stored.dtype != bool
        if holds_codes or name in made or name.endswith(parts):
            raise stored.error(
                f"this is part of a quantized layer, but {cause}, or the layer's other tensors are missing. "
                "Fetch the whole checkpoint, with the config that was saved with it."
            )


def _place(placement: Placement, item: Layer | Stored, extras: Extras) -> NamedSharding | None:
    place = placement(item.name, item.shape) if callable(placement) else placement
    if place is None:
        return None
    if not isinstance(place, NamedSharding):
        raise TypeError(
            f"sharding must be a NamedSharding, or a function of a name and a shape that gives one, got {place!r}. "
            "Write jax.NamedSharding(mesh, jax.P(...))."
        )
    with naming(item.name):
        if isinstance(item, Layer):
            partition_specs(as_qtensor(item, read_scales(item), extras, with_codes=False), place.mesh, place.spec)
        elif len(place.spec) > len(item.shape):
            raise ValueError(f"the spec {place.spec} does not fit its shape {item.shape}.")
        else:
            place.shard_shape(item.shape)  # raises if it does not divide
    return place
