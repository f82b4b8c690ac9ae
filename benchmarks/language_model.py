"""How close quantized language models come to the float ones, beside llama.cpp and llm-compressor.

python -m benchmarks.language_model --python PYTHON [section ...] [--rows ROW ...]

PYTHON is that of an environment with llmcompressor. llama.cpp's programs must be on PATH. Everything is calibrated on
text that SmolLM2 wrote, and scored on four texts that chose none of jaxq's defaults.
"""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.command import LICENCES, megabytes, read, run
from benchmarks.timing import Work, print_header, print_row, race, sections
from examples import distilgpt2, smollm2
from jaxq.io.hf.folder import open_folder
from jaxq.llm import generation, gguf_file, scoring, texts
from jaxq.llm.checkpoint import Checkpoint, for_decoder, open_checkpoint
from jaxq.llm.scoring import last_states
from jaxq.llm.tokenizer import Tokenizer

QUOTATIONS = Path("/usr/share/games/fortunes/literature")  # Debian's fortunes-min has it.
GPT2 = "openai-community/gpt2"
WINDOWS, SCORED_WINDOWS, LENGTH = 64, 8, 256
Logits = Callable[[np.ndarray], Iterator[Any]]  # It takes all windows, and yields the logits of each.

# The arguments of llama-quantize. With --pure, a file has the very size of ours.
LLAMA_CPP = {
    "llama.cpp-Q4_0": (["--pure"], "Q4_0"),
    "llama.cpp-IQ4_NL": (["--pure"], "IQ4_NL"),
    "llama.cpp-Q4_K_M": ([], "Q4_K_M"),
}
COMMANDS: dict[str, tuple[str, dict[str, Any]]] = {
    "w4a16": ("", {}),
    "w4a16-rotated": ("", {"rotate": True}),
    "q4_0": (".gguf", {"scheme": "q4_0"}),
    "iq4_nl": (".gguf", {}),
    "iq4_nl-100MB": (".gguf", {"max_bytes": 100e6}),
}


def blocks(dtype: Any, activations: jaxq.Spec | None = None, **options: Any) -> jaxq.Recipe:
    return jaxq.Recipe(jaxq.Spec(dtype, block_size=32, scale_dtype=jnp.float16), activations, **options)


A4 = jaxq.Spec(jaxq.qint4, block_size=32, dynamic=True)
RECIPES = {
    "default": None,
    **{f"int{bits}" + "-rotated" * on: blocks(jaxq.QType(bits), rotate=on) for bits in (3, 2) for on in (False, True)},
    **{"w4a4" + "-rotated" * on: blocks(jaxq.qint4, A4, rotate=on) for on in (False, True)},
}
GPT2_RECIPES = {
    "int4-unsmoothed": blocks(jaxq.qint4, smooth=False),
    "int4": blocks(jaxq.qint4),
    "int4-rotated": blocks(jaxq.qint4, rotate=True),
    "default": None,
}


def windows_of(text: str, tokenizer: Tokenizer, count: int) -> np.ndarray:
    return np.int32(tokenizer.encode(text)[: count * LENGTH]).reshape(count, LENGTH)


class Table:
    """A row has each text's KL divergence and perplexity, and the means of the divergence and the agreement."""

    def __init__(self, tokenizer: Tokenizer, exact: Logits) -> None:
        scored = {
            "Law": (LICENCES / "GPL-2").read_text("utf-8"),
            "Literature": QUOTATIONS.read_text("utf-8"),
            "Code": inspect.getsource(argparse),
            "Manual": topics["compound"],
        }
        words = (" ".join(text.split()) for text in scored.values())
        self.windows = np.concatenate([windows_of(text, tokenizer, SCORED_WINDOWS) for text in words])
        self.exact = list(exact(self.windows))
        print_header("", "MB", "Mean KL", "Agreement", *(f"{name}: KL, perplexity" for name in scored))
        self.add("float", "", lambda _: iter(self.exact))

    def add(self, name: str, size: str, logits: Logits) -> None:
        rows = np.array(list(map(compared, self.exact, logits(self.windows), self.windows)))
        divergence, agreement, loss = rows.reshape(-1, SCORED_WINDOWS, 3).mean(1).T
        cells = (f"{kl:.3f}, {perplexity:.2f}" for kl, perplexity in zip(divergence, np.exp(loss)))
        print_row(name, size, f"{divergence.mean():.4f}", f"{agreement.mean():.1%}", *cells)


def compared(exact: jax.Array, found: jax.Array, tokens: jax.Array) -> jax.Array:
    return scoring.compared(exact[:-1], found[:-1], tokens[1:]) / (len(tokens) - 1)


def logits_of(checkpoint: Checkpoint, windows: np.ndarray) -> Iterator[Any]:
    outer = for_decoder(checkpoint.outer(), jnp.float32)
    for x in last_states(checkpoint, windows, "Scoring"):
        yield generation.logits(checkpoint.model, outer, x, checkpoint.linear)


def own_text(scratch: Path) -> Path:
    """A few more windows than calibration reads, since the text is tokenized again."""
    if not (path := scratch / "own.txt").exists():
        tokenizer = Tokenizer(folder := open_folder(smollm2.MODEL))
        windows = texts.write_windows(open_checkpoint(folder), tokenizer, WINDOWS + 2 * texts.HELD_OUT, LENGTH)
        path.write_text("\n\n".join(map(tokenizer.decode, windows.tolist())).replace("\0", ""), "utf-8")
    return path


def files(scratch: Path, rows: Collection[str], python: str) -> None:
    """Every file is read back, and scored by the same code."""
    source, tokenizer, text = (
        open_checkpoint(folder := open_folder(smollm2.MODEL)),
        Tokenizer(folder),
        own_text(scratch),
    )
    table = Table(tokenizer, functools.partial(logits_of, source))
    whole, importance, given = (scratch / name for name in ("float.gguf", "importance.gguf", "given.npy"))
    for name in (name for name in (*LLAMA_CPP, "llm-compressor", *COMMANDS) if not rows or name in rows):
        if name in LLAMA_CPP:
            if not importance.exists():
                gguf_file.write(whole, source, tokenizer, "BF16")
                run("llama-imatrix", "-m", whole, "-f", text, "-c", LENGTH, "--chunks", WINDOWS, "-o", importance)
            options = (
                "--imatrix",
                importance,
                "--allow-requantize",
                "--token-embedding-type",
                "q8_0",
                *LLAMA_CPP[name][0],
            )
            run("llama-quantize", *options, whole, target := scratch / f"{name}.gguf", LLAMA_CPP[name][1])
        elif name in COMMANDS:
            target = scratch / (name + COMMANDS[name][0])
            jaxq.hf.quantize(smollm2.MODEL, target, text=text, windows=WINDOWS, overwrite=True, **COMMANDS[name][1])
        else:
            np.save(given, texts.read_windows([text], tokenizer, WINDOWS + texts.HELD_OUT, LENGTH)[-WINDOWS:])
            peer = Path(__file__).with_name("transformers_peer.py")
            run(python, peer, "gptq", smollm2.MODEL, given, target := scratch / name)
        table.add(name, megabytes(target), functools.partial(logits_of, read(target, source)))


def one_call(scratch: Path, rows: Collection[str], name: str, model: Any, params: Any, recipes: dict[str, Any]) -> None:
    tokenizer = Tokenizer(open_folder(name))
    batches = list(windows_of(own_text(scratch).read_text("utf-8"), tokenizer, WINDOWS))
    table = Table(tokenizer, functools.partial(map, functools.partial(jax.jit(model), params)))
    for row in (row for row in recipes if not rows or row in rows):
        plan, qmodel = jaxq.quantize_language_model(model, params, batches, recipes[row])
        size = sum(x.nbytes for x in jax.tree.leaves(qmodel)) / 1e6
        table.add(row, f"{size:.1f}", functools.partial(map, functools.partial(plan.infer, qmodel)))
        jax.clear_caches()


def gpt2_logits(params: Any, tokens: jax.Array) -> jax.Array:
    return distilgpt2.gpt2(params, tokens[None])[0]


def rotation() -> None:
    """The time of one token of SmolLM2, at position 128."""
    params = smollm2.load_params(jnp.float32)

    def stepping(dtype: Any, rotate: bool) -> Work:
        forward, model = smollm2.quantize(params, blocks(dtype, rotate=rotate, rules=smollm2.INT4.rules))
        model, state = jaxq.prepack(model), [smollm2.empty_cache(LENGTH, jnp.float32)]

        def work() -> Any:
            token, _, state[0] = smollm2.step(forward, model, np.int32([1]), np.int32(128), state[0])
            return token

        return work

    print_header("Weights", "Rotated, over not rotated")
    for dtype in jaxq.qint4, jaxq.iq4_nl:
        times = race({"plain": stepping(dtype, False), "rotated": stepping(dtype, True)}, 41)
        print_row(str(dtype), f"{times['rotated'] / times['plain']:.3f}")


def main() -> None:
    known = "files", "recipes", "gpt2", "rotation"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="section", help=f"any of {', '.join(known)}; all by default")
    parser.add_argument("--rows", nargs="+", choices=[*LLAMA_CPP, "llm-compressor", *COMMANDS, *RECIPES | GPT2_RECIPES])
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--scratch", type=Path, default=Path("build/language_model"), help="keeps the text and files")
    options = parser.parse_args()
    options.scratch.mkdir(parents=True, exist_ok=True)
    shared = options.scratch, options.rows or ()
    for name in sections(parser, options.sections, known, "section"):
        if name == "files":
            files(*shared, options.python)
        elif name == "recipes":
            one_call(*shared, smollm2.MODEL, smollm2.logits, smollm2.load_params(jnp.float32), RECIPES)
        elif name == "gpt2":
            one_call(*shared, GPT2, gpt2_logits, distilgpt2.load_params(GPT2), GPT2_RECIPES)
        else:
            rotation()


if __name__ == "__main__":
    main()
