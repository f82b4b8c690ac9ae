"""Check every op and kernel against NumPy on a GPU or TPU, and time it beside bfloat16: make check-device"""

import sys
import traceback

import jax
import numpy as np

import jaxq
from benchmarks import accelerator
from benchmarks.timing import kernel_in, print_header, print_row
from jaxq.core.qtensor import grid_of
from tests.device.cases import GROUPS

PRECISIONS = None, "highest"  # None is the default, which is what users get


def run_on(device, case, precision):
    """The result, and the kind of kernel that made it."""
    with jax.default_device(device), jax.default_matmul_precision(precision), jaxq.use_pallas(case.pallas):
        args = jax.device_put(case.args, device)
        program = jax.jit(case.fn).lower(*args)
        return jax.device_get(program.compile()(*args)), kernel_in(program.as_text())


def tolerance_of(case, platform, precision):
    """By default an accelerator may round the float32 operands of a product to bfloat16. Nothing else may change."""
    rounds = case.multiplies_float32 and platform != "cpu" and precision is None
    return max(case.tolerance, 2**-7) if rounds else case.tolerance


def count_wrong(result, expected, tolerance):
    """Values that miss NumPy's by more than the tolerance. Near a tie, either neighbouring code is right."""
    slack = tolerance * abs(expected).max()
    if isinstance(result, jaxq.QTensor):
        grid = grid_of(result).spread(result.shape)
        scale, zero_point = np.asarray(grid.step, float), np.asarray(grid.zero_point)
        expected = np.clip(expected / scale + zero_point, result.dtype.qmin, result.dtype.qmax)
        result, slack = result.int_repr, 0.5 + slack / scale
    assert result.shape == expected.shape
    return np.sum(~(abs(np.asarray(result, float) - expected) <= slack))


def check(name, case, precisions=PRECISIONS):
    """Print a row, and say whether the case passed. One that fails to compile does not stop the others."""
    device = jax.devices()[0]
    try:
        results, kernels = zip(*(run_on(device, case, precision) for precision in precisions))
    except Exception:
        traceback.print_exc(limit=0)
        print_row(name, "-", "-", *["FAILED TO RUN"] * len(precisions), "-")
        return False
    wrong = [
        count_wrong(result, case.expected, tolerance_of(case, device.platform, precision))
        for result, precision in zip(results, precisions)
    ]
    moved = "-"
    if isinstance(results[0], jaxq.QTensor) and device.platform != "cpu":
        on_cpu, _ = run_on(jax.devices("cpu")[0], case, precisions[0])
        moved = np.sum(np.asarray(results[0].int_repr) != np.asarray(on_cpu.int_repr))
    verdicts = [f"{count:,} WRONG" if count else "0" for count in wrong]
    print_row(name, kernels[0], f"{case.expected.size:,}", *verdicts, str(moved))
    return not any(wrong)


def main():
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    if jax.default_backend() == "cpu":
        print("JAX found no GPU or TPU, so this checks the CPU. If there is one, give make ACCELERATOR=cuda or tpu.")
    print()
    print_header(
        "Op",
        "Kernel",
        "Values",
        "Wrong by default",
        "Wrong at the highest precision",
        "Codes that differ from the CPU's",
    )
    with jax.default_device(jax.devices("cpu")[0]):  # so that the device compiles only what is checked
        failed = [name for group in GROUPS for name, case in group() if not check(name, case)]
    print()
    accelerator.run()
    sys.exit(f"\nFailed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
