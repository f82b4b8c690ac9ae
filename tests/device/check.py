"""Check every op and kernel against NumPy on a GPU or TPU, and time it beside bfloat16: make check-device"""

import sys
import traceback

import jax
import numpy as np

import jaxq
from benchmarks import accelerator
from benchmarks.timing import print_header, print_row
from jaxq.core.qtensor import grid_of
from tests.device.cases import GROUPS


def run_on(device, case):
    # By default an accelerator rounds the operands of a float32 product.
    with jax.default_device(device), jax.default_matmul_precision("highest"), jaxq.use_pallas(case.pallas):
        return jax.device_get(jax.jit(case.fn)(*jax.device_put(case.args, device)))


def count_wrong(result, case):
    """Values that miss NumPy's by more than float32 explains. Near a tie, either neighbouring code is right."""
    expected, slack = case.expected, case.tolerance * abs(case.expected).max()
    if isinstance(result, jaxq.QTensor):
        grid = grid_of(result).spread(result.shape)
        scale, zero_point = np.asarray(grid.step, float), np.asarray(grid.zero_point)
        expected = np.clip(expected / scale + zero_point, result.dtype.qmin, result.dtype.qmax)
        result, slack = result.int_repr, 0.5 + slack / scale
    assert result.shape == expected.shape
    return np.sum(~(abs(np.asarray(result, float) - expected) <= slack))


def check(name, case):
    """Print a row, and say whether the case passed. One that fails to compile does not stop the others."""
    try:
        result = run_on(jax.devices()[0], case)
    except Exception:
        traceback.print_exc(limit=0)
        print_row(name, "-", "FAILED TO RUN", "-")
        return False
    wrong, moved = count_wrong(result, case), "-"
    if isinstance(result, jaxq.QTensor):
        moved = np.sum(np.asarray(result.int_repr) != np.asarray(run_on(jax.devices("cpu")[0], case).int_repr))
    print_row(name, f"{case.expected.size:,}", f"{wrong:,} WRONG" if wrong else "0", str(moved))
    return not wrong


def main():
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    if jax.default_backend() == "cpu":
        print("JAX found no GPU or TPU, so this checks the CPU. If there is one, give make ACCELERATOR=cuda or tpu.")
    print()
    print_header("Op", "Values", "Wrong", "Codes that differ from the CPU's")
    with jax.default_device(jax.devices("cpu")[0]):  # so that the device compiles only what is checked
        failed = [name for group in GROUPS for name, case in group() if not check(name, case)]
    print()
    accelerator.run()
    sys.exit(f"\nFailed: {'; '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
