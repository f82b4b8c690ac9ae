"""What transformers 5.21 supports of compressed-tensors. It quantizes only `nn.Linear` and `nn.Embedding`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from jaxq.io.hf.fused import expert_stack
from jaxq.io.hf.names import is_embedding, is_token_embedding
from jaxq.io.hf.schemes import FP8, MXFP4, PACKED, Scheme

_CONV1D_MODELS = "gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp_decoder"
_CONV1D_LAYERS = "c_attn", "q_attn", "c_proj", "c_fc"
# These are the prefixes of model types that read a layer's `weight` during initialization, and so fail on
# `weight_packed`. vLLM runs those in the first list, and needs their integers packed.
_PACKED_FOR_VLLM = "gpt_bigcode", "mamba2", "siglip", "phi4_multimodal_vision"
_FAIL_IF_PACKED = (
    *_PACKED_FOR_VLLM,
    *("t5", "mt5", "umt5", "longt5", "switch_transformers", "udop", "pop2piano", "pix2struct", "seamless_m4t"),
    *("mamba", "falcon_mamba", "recurrent_gemma", "nanochat", "neomme", "kosmos-2", "kosmos_2_vision"),
    *("align", "altclip", "chinese_clip", "clipseg", "groupvit", "mlcd", "owlv", "xclip", "sam3_lite_text"),
    *("wav2vec2", "wavlm", "unispeech", "data2vec-audio", "clvp"),
    *("detr", "conditional_detr", "dab-detr", "deformable_detr", "lw_detr", "rf_detr", "rt_detr", "d_fine", "deimv2"),
    *("grounding-dino", "mm-grounding-dino", "mask2former", "oneformer", "pp_doclayout"),
)


def check_layer(layer: str, bits: int, matrices: Collection[str], stacks: Collection[str], config: dict) -> None:
    """Raise a ValueError if transformers cannot load this layer quantized.

    `matrices` are all the layers whose weight is a matrix, and `stacks` are the names of the stacks of experts.
    """
    parent, _, own = layer.rpartition(".")
    if own in _CONV1D_LAYERS and _model_type(layer, config) in _CONV1D_MODELS:
        raise ValueError(
            "this model's layer is a Conv1D, which transformers cannot quantize: it would load random weights in its "
            "place, transposed or not. Dequantize it, or keep the quantized model with jaxq.save."
        )
    if own in ("gate", "router") and f"{parent}.experts".lstrip(".") in stacks:
        raise ValueError(
            "transformers and vLLM keep the router of a mixture of experts in float, and would not load its "
            "quantized weight. Leave it in float with a rule of None, or dequantize it."
        )
    if is_token_embedding(layer) or own == "lm_head":
        has_head = any(name.endswith("lm_head") for name in matrices)
        if own == "shared" or config.get("tie_word_embeddings", not has_head):
            raise ValueError("transformers cannot tie a quantized embedding to another layer. Dequantize it.")
    if is_embedding(layer) and bits != 8:
        raise ValueError(f"transformers reads a quantized embedding of 8 bits alone, got {bits}. Use int8 or FP8.")


def is_transformers_only(layer: str, config: dict[str, Any]) -> bool:
    """Whether the layer belongs to a model that transformers needs unpacked, and that vLLM does not run."""
    return _fails_if_packed(layer, config) and not _model_type(layer, config).startswith(_PACKED_FOR_VLLM)


def failures(
    schemes: Mapping[str, Scheme], matrices: Collection[str], config: dict[str, Any]
) -> Iterator[tuple[str, str]]:
    """Each layer that transformers fails on or misreads, with the cause and the fix."""
    for layer, scheme in schemes.items():
        if scheme.is_packed and _fails_if_packed(layer, config):
            yield layer, f"its {_model_type(layer, config)} fails to load packed weights. Use FP8, or W8A8."
    experts = {layer: schemes.get(layer) for layer in matrices if expert_stack(layer)}
    if schemes and experts and not _reads_experts(set(experts.values()), next(iter(schemes.values()))):
        yield (
            next(iter(experts)),
            "it fails on these experts, or loads wrong values for them. It needs one scheme for all experts: "
            "symmetric weight-only integers, FP8 per channel, or MXFP4.",
        )


def _reads_experts(kinds: set[Scheme | None], first: Scheme) -> bool:
    """Whether transformers reads experts of these schemes correctly.

    It reads all experts by the config's first group, and ignores zero points and NVFP4's tensor scale.
    """
    if first.format == FP8:
        return all(kind is None or (kind.format == FP8 and not kind.group_size) for kind in kinds)
    return kinds == {first} and first.format in (PACKED, MXFP4) and first.symmetric


def _fails_if_packed(layer: str, config: dict[str, Any]) -> bool:
    return (model_type := _model_type(layer, config)).startswith(_FAIL_IF_PACKED) and "t5gemma" not in model_type


def _model_type(layer: str, config: dict[str, Any]) -> str:
    """The model's type or, in a composite model, the type of the part that the layer belongs to."""
    first = layer.partition(".")[0]
    part = config.get("vision_config" if "vision" in layer else first) or config.get(f"{first}_config")
    return str((part if isinstance(part, dict) and part.get("model_type") else config).get("model_type"))
