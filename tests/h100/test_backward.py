"""The products of a training step, as XLA compiles them for an H100."""

import jax
import jax.numpy as jnp
import pytest

import jaxq
from benchmarks import hlo
from benchmarks.h100_compiler import compile_for_h100

ROWS, INPUTS, OUTPUTS = 2048, 1024, 4096


def compiled_passes(recipe, is_out_in):
    weight = (OUTPUTS, INPUTS) if is_out_in else (INPUTS, OUTPUTS)
    w, x, y = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in (weight, (ROWS, INPUTS), (ROWS, OUTPUTS)))
    plan = jaxq.prepare(lambda w, x: x @ (w.T if is_out_in else w), w, x, recipe=recipe)

    def both_passes(w, qstate, x, gradient):
        y, backward = jax.vjp(plan.apply, w, qstate, x)
        return y, backward(gradient)

    return compile_for_h100(both_passes, w, jax.eval_shape(plan.calibrate, w), x, y)


@pytest.mark.parametrize("is_out_in", [True, False], ids=["[out, in]", "[in, out]"])
@pytest.mark.parametrize(
    "forward, backward, expected",
    [
        (jaxq.qint8, jaxq.qint8, [["s8", "s8"]] * 3),
        (jnp.float8_e4m3fn, jnp.float8_e5m2, [["f8e4m3fn", "f8e4m3fn"], *[["f8e4m3fn", "f8e5m2"]] * 2]),
    ],
    ids=["int8", "FP8"],
)
def test_a_product_is_three_native_dots_with_no_float32_copy_of_an_operand(forward, backward, expected, is_out_in):
    recipe = jaxq.Recipe(jaxq.Spec(forward), jaxq.Spec(forward, dynamic=True), gradients=jaxq.Spec(backward))
    # The one branch runs the float model for an input that holds NaN, so a sound step never takes it.
    launches = hlo.launches(compiled_passes(recipe, is_out_in).text.replace(" conditional(", " custom-call("))
    dots, results = [], set()
    for launch in launches:
        inside = {part.name: part for part in launch.inside}
        own = [part for part in launch.inside if part.op == "dot"]
        dots += [sorted(hlo.arrays(inside[name].type)[0][0] for name in dot.operands) for dot in own]
        # A float32 array may be the result of a dot, or be made of one, such as the terms of a scale's gradient.
        if own or results.intersection(launch.instruction.operands):
            results.add(launch.instruction.name)
        else:
            wide = [size for element, size in hlo.arrays(launch.instruction.type) if element in ("f32", "s32")]
            assert max(wide, default=0) < ROWS * INPUTS, launch.instruction.name
    assert sorted(dots) == expected
