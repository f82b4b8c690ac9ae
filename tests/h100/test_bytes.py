"""Bytes that the programs for an H100 move, over bfloat16's. They are counts from the HLO, not timings."""

import jax
import pytest

from benchmarks import h100, hlo, workloads
from benchmarks.h100 import DOWN, SQUARE, UP, compile_both
from benchmarks.h100_compiler import compile_for_h100
from examples import smollm2
from jaxq import qint4, qint8, quint4, quint8

OUT_IN, IN_OUT = LAYOUTS = list(workloads.LAYOUTS)
needs_jax_0_12 = pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="older XLA fuses no such step into a dot")


def ratio(workload, pallas=False):
    ours, floats = compile_both(workload, pallas)
    return ours.bytes_moved / floats.bytes_moved


def fused_dot(program):
    (launch,) = [launch for launch in program.launches if any(part.op == "dot" for part in launch.inside)]
    return launch


@pytest.mark.parametrize(
    "bits, layout, rows, most",
    [
        *((8, layout, rows, 0.6) for layout in LAYOUTS for rows in (1, 16)),
        (4, OUT_IN, 1, 0.4),
        (4, OUT_IN, 2, 0.4),
        (4, IN_OUT, 1, 0.4),
        (4, IN_OUT, 2, 0.5),
    ],
)
def test_few_rows_read_little_but_the_codes(bits, layout, rows, most):
    for name, workload in h100.weight_only(bits, layout, rows).variants().items():
        assert ratio(workload) <= most, name


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype, block, most", [(quint8, None, 0.6), (quint4, 128, 0.4)], ids=str)
def test_zero_points_inside_scan(layout, dtype, block, most):
    assert ratio(workloads.in_scan(workloads.weight_only(1, *UP, dtype, layout, block))) <= most


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape, dtype", [(SQUARE, qint4), (UP, quint4)], ids=str)
def test_many_rows_get_a_half_precision_dot_and_no_float32_copy(layout, shape, dtype):
    ours, _ = compile_both(workloads.weight_only(512, *shape, dtype, layout, 128))
    written = {array for launch in ours.launches for array in hlo.arrays(launch.instruction.type)}
    assert {element for element, size in written if size >= shape[0] * shape[1] // 2} == {"bf16"}
    assert ours.scratch_bytes < 2.5 * shape[0] * shape[1]


@needs_jax_0_12
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape, dtype", [(SQUARE, qint8), (UP, quint8)], ids=str)
def test_an_integer_product_is_requantized_inside_its_dot(layout, shape, dtype):
    ours, floats = compile_both(workloads.integer_matmul(8192, *shape, dtype, layout))
    assert ours.bytes_moved <= 0.9 * floats.bytes_moved
    # A multiplication by the reciprocal would move codes.
    assert ("f32", 8192 * shape[1]) in [
        hlo.arrays(part.type)[0] for part in fused_dot(ours).inside if part.op == "divide"
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_integer_product_writes_its_sums_once_at_most(layout):
    assert ratio(workloads.integer_matmul(8192, *SQUARE, qint8, layout)) <= 2.2


@needs_jax_0_12
def test_an_integer_product_inside_scan():
    assert ratio(workloads.in_scan(workloads.integer_matmul(8192, *DOWN, qint8, OUT_IN))) <= 0.91


@pytest.mark.parametrize("dtype, most", [(qint8, 3), (quint8, 3.15)], ids=str)
def test_a_convolution_goes_through_cudnn(dtype, most):
    ours, floats = compile_both(workloads.convolution(64, 56, 64, dtype))
    assert "__cudnn$conv" in ours.text
    assert ours.bytes_moved <= most * floats.bytes_moved


def test_sums_that_float32_would_round_stay_out_of_cudnn():
    assert "__cudnn$conv" not in compile_both(workloads.convolution(2, 14, 128, qint8))[0].text


@pytest.mark.parametrize(
    "model, recipe, most",
    [
        pytest.param(workloads.SMOLLM2, smollm2.INT4, 0.45, id="SmolLM2 int4"),
        pytest.param(workloads.LLAMA_3_8B, workloads.INT4_BY_128, 0.35, id="Llama int4"),
        pytest.param(workloads.LLAMA_3_8B, smollm2.INT8, 0.55, id="Llama int8"),
    ],
)
def test_one_token_of_a_whole_model(model, recipe, most):
    ours, floats = compile_both(workloads.decode_step(model, recipe))
    assert ours.bytes_moved <= most * floats.bytes_moved
    assert ours.scratch_bytes < 100e6


@pytest.mark.parametrize("ragged", [False, True])
@pytest.mark.parametrize("tokens", [1, 128])
def test_no_float_copy_of_all_the_experts_is_made(tokens, ragged):
    call = workloads.experts(tokens, ragged).quantized
    assert compile_for_h100(call.fn, *call.args).scratch_bytes < 128 * 2048 * 768 * 2 / 16


@pytest.mark.parametrize(
    "rows, shape, dtype, most",
    [
        (16, UP, quint4, 0.3),
        (64, DOWN, quint4, 0.35),
        (256, SQUARE, qint4, 0.35),
        (256, UP, quint4, 0.4),
        (16, SQUARE, qint8, 0.55),
    ],
    ids=str,
)
def test_the_pallas_kernel(rows, shape, dtype, most):
    assert ratio(workloads.weight_only(rows, *shape, dtype, OUT_IN, 128), pallas=True) <= most


@pytest.mark.parametrize(
    "name, layout, rows, most",
    [
        ("FP8", OUT_IN, 1, 0.6),
        ("FP8", IN_OUT, 16, 0.6),
        ("MXFP4", OUT_IN, 1, 0.35),
        ("NVFP4", OUT_IN, 4, 0.4),
        ("NF4", OUT_IN, 4, 0.4),
        ("NF4", IN_OUT, 1, 0.45),
    ],
)
def test_few_rows_read_little_but_the_small_floats(name, layout, rows, most):
    for variant, workload in h100.float_weights(name, layout, rows).variants().items():
        assert ratio(workload) <= most, variant


@pytest.mark.parametrize("name", workloads.BLOCK_PRODUCTS)
def test_two_operands_in_blocks_meet_in_one_dot(name):
    """Before JAX 0.12, XLA scales a float16 dot's result in a pass of its own."""
    ours, floats = compile_both(workloads.block_matmul(4096, name))
    assert " while(" not in ours.text
    most = 0.7 if name == "MXFP8" else 3 if name == "NVFP4" or jax.__version_info__ >= (0, 12) else 3.4
    assert ours.bytes_moved <= most * floats.bytes_moved


def test_a_loop_counts_once_for_each_trip():
    few, many = (compile_both(workloads.in_scan(workloads.weight_only(1, *UP, qint8, OUT_IN), n))[0] for n in (2, 8))
    assert many.bytes_moved == pytest.approx(4 * few.bytes_moved, rel=0.01)


def test_two_float8_operands_meet_in_a_native_dot():
    ours, floats = compile_both(workloads.float8_matmul(8192, *SQUARE, jax.numpy.float8_e4m3fn, OUT_IN))
    inside = {part.name: part for part in fused_dot(ours).inside}
    (dot,) = [part for part in inside.values() if part.op == "dot"]
    assert [hlo.arrays(inside[name].type)[0][0] for name in dot.operands] == ["f8e4m3fn"] * 2
    assert ours.bytes_moved <= (0.7 if jax.__version_info__ >= (0, 12) else 2.1) * floats.bytes_moved
