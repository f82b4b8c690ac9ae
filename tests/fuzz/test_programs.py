"""Fixed seeds of the generator. `make fuzz` runs fresh ones."""

import pytest

from jaxq.graph import derivatives
from tests.fuzz import shrink
from tests.fuzz.checks import check
from tests.fuzz.programs import Program, Step, generate, walk

SLOW_SEEDS = *range(2, 8), 20026


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_a_random_program_holds(seed):
    check(generate(seed))


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["jitted", "checkpointed"])
def test_apply_ends_on_the_same_bits_as_infer(wrapper):
    """The last ops are `h + (tanh(h) - h)`, whose bits depend on what XLA fuses them with."""
    check(Program((Step("dense", 0), Step(wrapper, 0, (Step("own_derivative", 536442),))), style="weight_only"))


@pytest.mark.slow
def test_a_norm_sums_in_the_same_order_in_apply_and_infer():
    """The order changes if the ops that compute a weight's scale join the norm's loop."""
    steps = Step("gated", 318129), Step("activation", 53974), Step("norm", 578018), Step("norm", 569257)
    check(Program(steps, "float32", "full_integer", 913057))


@pytest.mark.slow
def test_the_checks_find_a_layer_that_loses_its_own_derivative(monkeypatch):
    program = Program((Step("dense", 0), Step("own_derivative", 5)))
    check(program)
    monkeypatch.setattr(derivatives, "_matches_finite_differences", lambda layer: True)
    with pytest.raises(AssertionError, match=r"the gradient of .* is off"):
        check(program)


def test_a_failure_shrinks_to_its_cause(monkeypatch):
    def fails_with_a_clamp(program):
        assert all(step.layer != "clamp" for step in walk(program.steps))

    monkeypatch.setattr(shrink, "check", fails_with_a_clamp)
    steps = Step("dense", 1), Step("residual", 2, (Step("norm", 3), Step("clamp", 4))), Step("softmax", 5)
    program = Program(steps, "float16", "static", 6)
    simplest, _ = shrink.shrunk(program, shrink.failure_of(program))
    assert simplest == Program((Step("dense", 1), Step("clamp", 4)), style="static")
