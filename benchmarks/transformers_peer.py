"""The other side of benchmarks/checkpoints.py. It needs no JAX, and an environment with llmcompressor:

python benchmarks/transformers_peer.py compress FOLDER     # SmolLM2 to int4 in groups of 64, by llm-compressor
python benchmarks/transformers_peer.py perplexity FOLDER   # in transformers, in float32
"""

import sys
from pathlib import Path

import torch
import transformers

MODEL, TEXT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path("/usr/share/common-licenses/GPL-3")


def compress(folder: str) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 64}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    oneshot(model=model, recipe=QuantizationModifier(config_groups=groups, ignore=["lm_head"]))
    model.save_pretrained(folder, save_compressed=True)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


@torch.no_grad()
def perplexity(folder: str) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL).encode(" ".join(TEXT.read_text("utf-8").split()))
    windows = torch.tensor(tokens[:4096]).reshape(16, 1, 256)
    print(torch.stack([model(window, labels=window).loss for window in windows]).mean().exp().item())


if __name__ == "__main__":
    {"compress": compress, "perplexity": perplexity}[sys.argv[1]](sys.argv[2])
