"""The package's promises about itself."""

import ast
import subprocess
import sys
from pathlib import Path

import jaxq

PACKAGE = Path(jaxq.__file__).parent
LAYERS = ["core", "card", "kernels", "calibrate", "ops", "formats", "model", "export", "checkpoints", "plot"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_each_layer_imports_only_from_those_before_it():
    assert {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py", "aimet", "hf", "onnx", "qnn"} == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for path in [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]:
            used = {name.partition(".")[2].partition(".")[0] for name in imports(path) if name.split(".")[0] == "jaxq"}
            assert used <= set(LAYERS[: rank + 1]), path


def test_only_public_jax_is_imported():
    assert [name for path in PACKAGE.rglob("*.py") for name in imports(path) if name.startswith("jax._")] == []


def test_importing_touches_no_device_and_loads_no_extra():
    script = """
import sys, jax
jax.config.update("jax_platforms", "none-such")  # so that any use of a device raises
import jaxq
jaxq.plot.staircase
extras = "IPython equinox flax huggingface_hub matplotlib onnx onnx_ir optax sklearn tokenizers torch".split()
assert not set(extras) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)
