"""Each kernel that can take a product, with each of its tuning values in turn. `jaxq/kernels/table.py` holds them.

A row is WRONG if its result is further from the default's than the kernels' roundings explain.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks import workloads
from benchmarks.accelerator import CUBE, LAYERS, weight_only
from benchmarks.compiled import compile_ahead, random_like
from benchmarks.timing import ON_CPU, kernels_in, print_header, print_row, race
from benchmarks.workloads import Call, Workload
from jaxq.kernels import table

# Some kernels round their operands to bfloat16. The difference is measured over the result's first array.
TOLERANCE = 2**-7


def products() -> Iterator[tuple[str, int, Callable[[], Workload]]]:
    for rows, name in *((rows, "int4") for rows in (1, 2, 4, 16, 256)), (1, "int8"), (4, "NF4"):
        yield f"{rows} x {name}", rows, functools.partial(weight_only, rows, name)
    if ON_CPU:
        yield "1 x int4, `[in, out]`", 1, functools.partial(weight_only, 1, "int4", "[in, out]")
    else:
        yield f"{CUBE} cubed, MXFP8", CUBE, functools.partial(workloads.block_matmul, CUBE, "MXFP8")


def trials(call: Call, rows: int) -> Iterator[tuple[str, dict[str, int]]]:
    """The kernels of this platform that take the product, each with its defaults and then with one value changed."""
    platform = {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())
    is_quantized = isinstance(call.args[0], jaxq.QTensor)
    kernels = [k for k in (table.QUANTIZED_INPUT if is_quantized else table.FLOAT_INPUT) if platform in k.platforms]
    # Far past its limit, a kernel that is unrolled over the rows would take minutes to compile.
    for kernel in {k.name: k for k in kernels if k.most_rows is None or rows <= 2 * k.most_rows}.values():
        with jaxq.use_pallas(), table.trying(kernel.name):
            is_used = kernel.name in kernels_in(jax.jit(call.fn).lower(*call.args).as_text(debug_info=True))
        if is_used:
            yield kernel.name, {}
            yield from ((kernel.name, {key: value}) for key, values in kernel.tuning.items() for value in values[1:])


def as_one_array(result: object) -> np.ndarray:
    return np.concatenate([np.asarray(leaf.astype(jnp.float32)).ravel() for leaf in jax.tree.leaves(result)[:1]])


def main() -> None:
    print(__doc__)
    found = []
    for title, rows, make in products():
        call = make().quantized
        programs = {("the default", ""): compile_ahead(call)}
        for name, values in trials(call, rows):
            with jaxq.use_pallas(), table.trying(name, **values):
                programs[name, ", ".join(f"{key}={value}" for key, value in values.items())] = compile_ahead(call)
        found.append((title, call, programs))
    for program in (program for _, _, programs in found for program in programs.values()):
        program.wait()

    print_header("Product", "Kernel", "Changed value", "ms", "The default's time over it", "Difference")
    for title, call, programs in found:
        args, repeats = random_like(call.args), 1 if isinstance(call.args[0], jaxq.QTensor) else LAYERS
        default = programs["the default", ""].work(args)
        expected = as_one_array(default())
        for (name, change), program in programs.items():
            try:
                work = program.work(args)
                difference = np.linalg.norm(as_one_array(work()) - expected) / np.linalg.norm(expected)
            except Exception as error:
                print_row(title, name, change, f"FAILED TO RUN: {error!r:.200}")
                continue
            times = race({"default": default, "trial": work}, turns=3)
            print_row(
                title,
                f"the default, {program.kernels}" if name == "the default" else name,
                change,
                f"{times['trial'] * 1e3 / repeats:.4g}",
                f"{times['default'] / times['trial']:.2f}",
                f"{difference:.0e}" + ("" if difference <= TOLERANCE else " WRONG"),
            )


if __name__ == "__main__":
    main()
