"""What vLLM 0.36 supports of compressed-tensors: the forms to prefer, what it refuses, and what it would misread."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from jaxq.io.hf.fused import expert_stack
from jaxq.io.hf.names import is_embedding
from jaxq.io.hf.schemes import BYTES, FP8, MXFP4, MXFP8, PACKED, Scheme

Inputs: TypeAlias = dict[str, Any] | None  # the scheme of the activations, as the config has it
_SAME_RULE = "Give them the same rule."


def with_usual_scales(layer: str, scheme: Scheme, width: int, inputs: Inputs) -> Scheme:
    """Switch to a scale per output where vLLM needs one.

    Such scales can express a single scale for the tensor, or groups that are as wide as the layer.
    """
    if scheme.strategy == "tensor":
        is_expert_by_token = expert_stack(layer) is not None and inputs is not None and inputs["strategy"] == "token"
        wants_channels = scheme.is_integer or is_expert_by_token
    else:
        is_w8a8 = scheme.format == PACKED and scheme.bits == 8 and inputs is not None
        wants_channels = scheme.strategy == "group" and scheme.group_size == width and (scheme.format == FP8 or is_w8a8)
    return scheme._replace(strategy="channel", group_size=0) if wants_channels else scheme


def common_scheme(schemes: set[Scheme], widths: set[int]) -> Scheme | None:
    """A scheme that can express all of `schemes` by repeating scales and adding zero points of 0, or None."""
    if len({(scheme.format, scheme.bits) for scheme in schemes}) > 1 or any(scheme.block_rows for scheme in schemes):
        return None
    sizes = {scheme.group_size for scheme in schemes} - {0}
    if sizes and any(size % min(sizes) for size in sizes | widths):
        return None
    finest = min(schemes, key=lambda scheme: (not scheme.group_size, scheme.group_size, scheme.strategy == "tensor"))
    return finest._replace(symmetric=all(scheme.symmetric for scheme in schemes))


def wants_bytes(scheme: Scheme, inputs: Inputs) -> bool:
    """Whether to store the codes unpacked, as vLLM's W8A8 kernels read them.

    Other integers are packed, even if the activations are quantized.
    """
    if inputs is None or not scheme.is_integer or scheme.bits != 8:
        return False
    return _is_plain_w8a8(scheme, inputs) or not _suits_packed_weights(inputs)


def check_layer(scheme: Scheme, inputs: Inputs) -> None:
    if inputs is not None and inputs["type"] == "float" and scheme.is_integer and scheme.bits == 8:
        raise ValueError(
            "vLLM would misread int8 weights with FP8 activations: it quantizes those to int8. "
            "Make both int8, or both FP8."
        )


def check_group(group: Mapping[str, Scheme | None]) -> None:
    """Raise a ValueError if vLLM would misread these layers when it fuses them.

    It uses the first layer's scheme for all of them, and silently casts codes of another type to that one. Among
    experts this applies to float layers too, since it inspects only the first expert.
    """
    is_stack = expert_stack(next(iter(group))) is not None
    by_type = {scheme.is_integer: layer for layer, scheme in group.items() if scheme}
    by_unpacked_format = {
        scheme.format if scheme else None: layer
        for layer, scheme in group.items()
        if (not scheme.is_packed if scheme else is_stack)
    }
    for layers in by_type.values(), by_unpacked_format.values():
        if len(layers) > 1:
            first, second, *_ = (f"{layer} ({group[layer] or 'float'})" for layer in layers)
            raise ValueError(f"vLLM joins {first} and {second}, and would misread one as the other. {_SAME_RULE}")


def refusals(
    schemes: Mapping[str, Scheme], groups: list[dict[str, Scheme | None]], inputs: Inputs
) -> Iterator[tuple[str, str]]:
    """Each layer that vLLM cannot run as it is described, with the cause and the fix."""
    for layer, scheme in schemes.items():
        if cause := _refusal(layer, scheme, inputs):
            yield layer, cause
    for group in groups:
        if len(set(group.values())) > 1:
            kinds = " and ".join(dict.fromkeys(str(scheme or "float") for scheme in group.values()))
            yield next(iter(group)), f"it joins this layer with those beside it, but they are {kinds}. {_SAME_RULE}"


def _refusal(layer: str, scheme: Scheme, inputs: Inputs) -> str | None:
    if is_embedding(layer):
        return "it takes a quantized embedding only in a form that transformers does not. Dequantize it."
    if scheme.format == FP8 and scheme.strategy == "group":
        return "it has no FP8 in groups. Use a scale per output, blocks on both axes, or MXFP8."
    is_expert = expert_stack(layer) is not None
    if inputs is None:
        if is_expert and scheme.format == FP8:
            return "it has no weight-only FP8 for experts. Pass dynamic FP8 activations, or use integers."
        return None
    if _runs_together(scheme, inputs, is_expert):
        return None
    kind = f"{'dynamic' if inputs['dynamic'] else 'static'} {'int8' if inputs['type'] == 'int' else 'FP8'}"
    activations = f"{'asymmetric ' * (not inputs['symmetric'])}{kind} activations per {inputs['strategy']}"
    return (
        f"it has no {'experts' if is_expert else 'weights'} of {scheme} with {activations}. Leave activations= out, "
        "or use symmetric 8-bit weights per channel, with dynamic activations of the same type per token."
    )


def _runs_together(scheme: Scheme, inputs: dict[str, Any], is_expert: bool) -> bool:
    strategy, is_dynamic = inputs["strategy"], inputs["dynamic"]
    if inputs["type"] == "int":
        if scheme.format == BYTES:
            return _is_plain_w8a8(scheme, inputs) and (is_dynamic or not is_expert)
        return scheme.format == PACKED and _suits_packed_weights(inputs) and not is_expert
    if scheme.format == FP8:
        if scheme.strategy == "block":
            return is_dynamic
        return not is_expert or (scheme.strategy, strategy) in (("tensor", "tensor"), ("channel", "token"))
    if scheme.format in (MXFP4, MXFP8):
        return strategy in ("token", "group")
    return scheme == Scheme(PACKED, 4, "group", 128) and strategy == "token"


def _is_plain_w8a8(scheme: Scheme, inputs: dict[str, Any]) -> bool:
    per_token_or_static = inputs["strategy"] == "token" or not inputs["dynamic"]
    return scheme.bits == 8 and scheme.symmetric and scheme.strategy == "channel" and per_token_or_static


def _suits_packed_weights(inputs: dict[str, Any]) -> bool:
    return inputs["type"] == "int" and inputs["symmetric"] and inputs["strategy"] in ("token", "group")
