"""The package's promises about itself."""

import ast
import graphlib
import inspect
import re
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import jaxq

PACKAGE = Path(jaxq.__file__).parent
LAYERS = [
    *("core", "card", "kernels", "calibrate", "ops", "graph", "planning", "runtime", "collect", "methods"),
    *("plan", "language_model", "io", "llm", "plot", "aimet", "hf", "litert", "onnx", "qnn"),
]
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(path):
    """Those inside functions and those for types count too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_each_layer_imports_only_from_those_before_it():
    assert {path.stem for path in PACKAGE.glob("[a-z]*")} - {"py"} == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for path in [*PACKAGE.glob(f"{layer}/**/*.py"), *PACKAGE.glob(f"{layer}.py")]:
            used = {name.partition(".")[2].partition(".")[0] for name in imports(path) if name.split(".")[0] == "jaxq"}
            assert used <= set(LAYERS[: rank + 1]), path


def test_no_modules_import_each_other_in_a_circle():
    def module_of(name):
        return name if name in MODULES else name.rpartition(".")[0]

    graph = {name: set(map(module_of, imports(path))) & MODULES.keys() for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_shared_lowering_knows_no_back_end():
    used = [name for path in PACKAGE.glob("io/lowering/*.py") for name in imports(path)]
    assert [name for name in used if "onnx" in name or "io.litert" in name] == []


def public_callables():
    for module in jaxq, jaxq.aimet, jaxq.hf, jaxq.litert, jaxq.onnx, jaxq.plot, jaxq.qnn:
        for each in filter(callable, (getattr(module, name) for name in module.__all__)):
            members = vars(each).items() if inspect.isclass(each) else [("", each)]
            yield from (x for name, x in members if inspect.isfunction(x) and not name.startswith("_"))


def test_public_docstrings_describe_each_argument_and_the_result():
    incomplete = []
    for fn in public_callables():
        signature, text = inspect.signature(fn), inspect.getdoc(fn) or ""
        described = re.findall(r"^    \**(\w+):", text.partition("Args:\n")[2], re.MULTILINE)
        has_result = signature.return_annotation not in (None, NoReturn)
        if signature.parameters.keys() - {"self", *described} or (has_result and "Returns:" not in text):
            incomplete.append(fn.__qualname__)
    assert incomplete == []


def test_only_public_jax_is_imported():
    assert [name for path in PACKAGE.rglob("*.py") for name in imports(path) if name.startswith("jax._")] == []


def test_importing_touches_no_device_and_loads_no_extra():
    script = """
import sys, jax
jax.config.update("jax_platforms", "none-such")  # so that any use of a device raises
import jaxq
jaxq.plot.staircase
extras = "IPython equinox flax gguf huggingface_hub jinja2 matplotlib onnx onnx_ir optax psutil"
extras += " sklearn tokenizers torch"
assert not set(extras.split()) & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)
