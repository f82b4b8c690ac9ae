"""Choosing each layer's scheme so that both transformers and vLLM can read it, with a warning where one cannot."""

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from jaxq.core.qtensor import QTensor
from jaxq.core.warn import warn
from jaxq.io.fields import naming
from jaxq.io.hf import fused, transformers_limits, vllm_limits
from jaxq.io.hf.names import is_embedding, matrix_layers
from jaxq.io.hf.schemes import BYTES, Scheme, scheme_of
from jaxq.io.hf.vllm_limits import Inputs


def choose_schemes(tensors: Mapping[str, Any], config: dict[str, Any], inputs: Inputs) -> dict[str, Scheme]:
    """Each quantized layer's scheme. Experts come first, since transformers reads them by the config's first group."""
    matrices = matrix_layers(tensors)
    stacks = {stack for layer in matrices if (stack := fused.expert_stack(layer))}
    weights = {name.removesuffix(".weight"): x for name, x in tensors.items() if isinstance(x, QTensor)}
    schemes = {}
    for layer in sorted(weights, key=lambda layer: fused.expert_stack(layer) is None):
        with naming(f"{layer}.weight"):
            transformers_limits.check_layer(layer, weights[layer].dtype.bits, matrices, stacks, config)
            scheme = scheme_of(weights[layer])
            vllm_limits.check_layer(scheme, inputs_of(layer, inputs))
        schemes[layer] = vllm_limits.with_usual_scales(layer, scheme, weights[layer].shape[1], inputs_of(layer, inputs))

    for_vllm = dict.fromkeys(layer for layer in matrices if not transformers_limits.is_transformers_only(layer, config))
    groups = fused.groups_of_one_scheme(list(for_vllm))
    for group in (group for group in groups if all(layer in schemes for layer in group)):
        own, widths = {schemes[layer] for layer in group}, {weights[layer].shape[1] for layer in group}
        if common := vllm_limits.common_scheme(own, widths):
            schemes |= dict.fromkeys(group, common)
    for layer, scheme in schemes.items():
        if scheme.is_integer and (
            is_embedding(layer) or layer not in for_vllm or vllm_limits.wants_bytes(scheme, inputs)
        ):
            schemes[layer] = scheme._replace(format=BYTES)

    joined = [{layer: schemes.get(layer) for layer in group} for group in groups]
    for members in joined:
        vllm_limits.check_group(members)
    if unshared := fused.unshared_scales(tensors):
        raise ValueError(
            f"{', '.join(unshared[0])} are NVFP4, each under a tensor scale of its own. vLLM joins them and reads all "
            "with one of those scales. Save jaxq.hf.share_scales(tensors), which rounds them to share one."
        )
    served = {layer: scheme for layer, scheme in schemes.items() if layer in for_vllm}
    _warn("vLLM", vllm_limits.refusals(served, joined, inputs))
    _warn("transformers", transformers_limits.failures(schemes, matrices, config))
    return schemes


def inputs_of(layer: str, inputs: Inputs) -> Inputs:
    """The scheme of the layer's input. It is None for an embedding, whose input is a list of indices."""
    return None if is_embedding(layer) else inputs


def _warn(runtime: str, problems: Iterable[tuple[str, str]]) -> None:
    """Warn once for each cause, rather than once for each layer."""
    by_cause = collections.defaultdict(list)
    for layer, cause in problems:
        by_cause[cause].append(layer)
    for cause, (layer, *others) in by_cause.items():
        warn(f"{runtime} will not run {layer}{f' and {len(others)} more' * bool(others)} as saved: {cause}")
