"""From a float checkpoint to a quantized one, a layer at a time."""

import dataclasses
import filecmp
import glob
import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxq.core.progress import progress
from jaxq.core.warn import warn
from jaxq.io.atomic import check_can_write
from jaxq.io.hf.folder import CONFIG, SHARD, Folder, open_folder
from jaxq.io.hf.layer import FLOATS
from jaxq.io.hf.overwriting import check_nothing_is_lost
from jaxq.io.hf.reader import Unread, settings_of
from jaxq.llm import mixed_widths, texts
from jaxq.llm.architecture import EMBEDDING, Architecture, layer_prefix
from jaxq.llm.checkpoint import Checkpoint, open_checkpoint, read_architecture
from jaxq.llm.draft import Draft
from jaxq.llm.rounding import GROUPS, Rounder, States
from jaxq.llm.schemes import SCHEMES, Scheme, scheme_for
from jaxq.llm.scoring import embedded, score
from jaxq.llm.tokenizer import COMPANIONS, Tokenizer


@dataclasses.dataclass(frozen=True)
class Quantized:
    """What `hf.quantize` wrote, as measured after reading it back. `print` shows all of it.

    Attributes:
        path: The folder or the file.
        nbytes: The size of its weights' files.
        float_nbytes: The size of the float model's.
        divergence: The mean KL divergence from the float model's predictions, in nats for each token.
        agreement: The share of positions at which its likeliest token is the float model's.
        tokens: The number of positions that were scored. Calibration saw none of them.
    """

    path: Path
    nbytes: int
    float_nbytes: int
    divergence: float
    agreement: float
    tokens: int

    def __str__(self) -> str:
        return (
            f"Wrote {self.path}: {self.nbytes / 1e6:,.1f} MB, from {self.float_nbytes / 1e6:,.1f} MB in float.\n"
            f"On {self.tokens:,} tokens that calibration did not see, its KL divergence from the float model is "
            f"{self.divergence:.4f}, and its likeliest token is the same for {self.agreement:.1%}."
        )


class Request(NamedTuple):
    """The options of `hf.quantize` that decide its result."""

    scheme: str | None
    windows: int
    length: int
    rotate: bool
    max_bytes: float | None


def quantize_checkpoint(
    folder: Folder, target: Path, files: Sequence[Path], request: Request, overwrite: bool
) -> Quantized:
    # Everything that can be refused without the weights is refused before they are fetched.
    scheme = scheme_for(request.scheme, target.suffix.lower() == ".gguf")
    model, tokenizer, header = read_architecture(folder), Tokenizer(folder), 0
    _check_source(folder, model, scheme)
    _check_target(folder, target, scheme, overwrite)
    rotation = _rotation_block(model, scheme) if request.rotate else 0
    if request.max_bytes is not None and not scheme.wider:
        names = ", ".join(name for name, each in SCHEMES.items() if each.wider)
        raise ValueError(f"{request.scheme} has no wider scheme to spend a size on. Use one of {names}.")
    if scheme.gguf_type:
        from jaxq.llm import gguf_file

        header = gguf_file.header_bytes(model, tokenizer)
    length, total = min(request.length, model.context), request.windows + texts.HELD_OUT
    given = texts.read_windows(files, tokenizer, total, length) if files else None
    if given is not None and given.max() >= model.vocabulary:
        raise ValueError(f"{folder.name}: its tokenizer gave the token {given.max()}, which the model does not have.")

    source, config = open_checkpoint(folder), folder.json(CONFIG)
    shards = sorted({stored.path for stored in folder.tensors().values()})
    float_type = _checked(EMBEDDING, source.tensors[EMBEDDING]).dtype
    least = header + mixed_widths.least_bytes(source.model, scheme, float_type)
    if request.max_bytes is not None and request.max_bytes < least:
        raise ValueError(
            f"This scheme takes {least:,} bytes, more than the {request.max_bytes:,.0f} that were asked for."
        )
    inputs = config, [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in shards], scheme, request
    digest = hashlib.sha256(repr(inputs).encode() + (b"" if given is None else given.tobytes())).hexdigest()
    config |= {"tie_word_embeddings": source.model.is_tied}
    draft = Draft(_draft_path(target, digest), source.model, config, scheme.activations, is_final=not scheme.gguf_type)

    windows = draft.windows(lambda: texts.write_windows(source, tokenizer, total, length) if given is None else given)
    held_out = max(len(windows) - request.windows, min(texts.HELD_OUT, len(windows) // 5), 1)
    wider: list[dict[str, str]] = [{}] * model.layers
    if request.max_bytes is not None:
        wider = mixed_widths.widened(source, scheme, windows[held_out:], request.max_bytes - least, float_type)
    rounder = Rounder(source.model, float_type, scheme.has_activations, rotation, len(windows) - held_out)
    of_groups = dict.fromkeys((first for first, *_ in GROUPS), scheme)  # A group goes by its first matrix.
    schemes = [of_groups | {first: SCHEMES[name] for first, name in own.items()} for own in wider]
    _round_layers(source, rounder, schemes, windows[held_out:], draft, is_sequential=scheme.dtype.bits < 8)
    draft.add_shard(model.layers, {name: _checked(name, x) for name, x in source.outer().items()})
    draft.complete()
    if scheme.gguf_type:
        gguf_file.write(target, open_checkpoint(open_folder(draft.path)), tokenizer, scheme.gguf_type)
        result, written = gguf_file.read(target, source.model), [target]
    else:
        draft.copy_to(target, folder)
        result, written = open_checkpoint(open_folder(target)), _shards_in(target)
    found = score(source, result, windows[:held_out])
    shutil.rmtree(draft.path)
    nbytes, float_nbytes = (sum(path.stat().st_size for path in paths) for paths in (written, shards))
    return Quantized(target, nbytes, float_nbytes, found.divergence, found.agreement, windows[:held_out, 1:].size)


def _draft_path(target: Path, digest: str) -> Path:
    """The folder of this run's unfinished work. Another run's may be worth resuming, so it is not deleted."""
    target = target.resolve()
    own = target.with_name(f"{target.name}.unfinished-{digest[:10]}")
    for other in sorted(set(target.parent.glob(f"{glob.escape(target.name)}.unfinished-*")) - {own}):
        warn(f"{other} is left from a run with another model or other options. Delete it, unless you will resume that.")
    return own


def _round_layers(
    source: Checkpoint,
    rounder: Rounder,
    schemes: list[dict[str, Scheme]],
    windows: np.ndarray,
    draft: Draft,
    is_sequential: bool,
) -> None:
    first, states = draft.states() or (0, States(embedded(source, windows), None))
    if first == 0 and is_sequential:
        states = states._replace(quantized=states.exact)
    for index in progress(range(first, len(schemes)), "Quantizing the layers" + f" from {first} on" * bool(first)):
        prefix = layer_prefix(index)
        floats = {name: _checked(prefix + name, x) for name, x in source.layer(index).items()}
        specs = {name: scheme.weights(rounder.float_type) for name, scheme in schemes[index].items()}
        tensors, states = rounder.round_layer(floats, specs, states)
        draft.add_shard(index, {prefix + name: x for name, x in tensors.items()})
        draft.keep_states(index + 1, states)


def _checked(name: str, tensor: Any) -> Any:
    if tensor.dtype.name not in FLOATS:
        raise ValueError(f"{name} is {tensor.dtype}. Save the model in one of {', '.join(FLOATS)}.")
    if not isinstance(tensor, Unread) and not jnp.isfinite(tensor).all():
        raise ValueError(f"{name} holds NaN or infinity, so the model is damaged. Fetch another copy.")
    return tensor


def _check_source(folder: Folder, model: Architecture, scheme: Scheme) -> None:
    if settings_of(folder)[1]:
        raise ValueError(f"{folder.name} is quantized already. Pass the float model that it was made from.")
    for layer in {0, model.layers - 1}:
        for name, shape in model.layer_shapes(layer).items():
            if name.endswith("_proj.weight") and shape[1] % (scheme.block or 1):
                raise ValueError(
                    f"{folder.name}: {name} has {shape[1]} inputs, which are no whole blocks of {scheme.block}. "
                    "Use w8a16, w8a8 or fp8, which have no blocks."
                )


def _rotation_block(model: Architecture, scheme: Scheme) -> int:
    if scheme.gguf_type:
        raise ValueError("llama.cpp cannot rotate a layer's input as it runs. Leave rotate out, or name a folder.")
    if not (sizes := [size for size in (64, 32, 16) if model.width % size == model.hidden % size == 0]):
        raise ValueError(f"The widths {model.width} and {model.hidden} are no whole blocks of 16. Leave rotate out.")
    return sizes[0]


def _shards_in(folder: Path) -> list[Path]:
    return [path for path in folder.glob("*") if SHARD.fullmatch(path.name)]


def _check_target(folder: Folder, target: Path, scheme: Scheme, overwrite: bool) -> None:
    if target.exists() and Path(folder.name).exists() and target.samefile(folder.name):
        raise ValueError(f"{target} is the float model itself. Name another folder for the result.")
    check_can_write(target, is_folder=not scheme.gguf_type)
    if overwrite:
        return
    if not scheme.gguf_type:
        check_nothing_is_lost(target, "quantized")

    def is_a_copy(name: str) -> bool:
        return (own := folder.find(name)) is not None and filecmp.cmp(own, target / name, shallow=False)

    if scheme.gguf_type:
        lost = [target] if target.exists() else []
    else:
        lost = [target / name for name in COMPANIONS if (target / name).exists() and not is_a_copy(name)]
    if lost:
        raise FileExistsError(f"{lost[0]} exists, and would be replaced. Name another target, or pass overwrite=True.")
