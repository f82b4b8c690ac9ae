"""From a failing seed to the simplest program that still fails."""

import traceback

from tests.fuzz.checks import check
from tests.fuzz.programs import generate


def failure_of(program):
    try:
        check(program)
    except Exception as error:  # A crash is a finding too.
        return error
    return None


def shrunk(program, error):
    """The simplest program within reach that raises the same kind of error in the same place."""

    def kind(error):
        return type(error), traceback.extract_tb(error.__traceback__)[-1][:2]

    for simpler in program.simpler():
        if (other := failure_of(simpler)) is not None and kind(other) == kind(error):
            return shrunk(simpler, other)
    return program, error


def report(seed, shrink):
    """Empty if the program holds."""
    if (error := failure_of(program := generate(seed))) is None:
        return ""
    program, error = shrunk(program, error) if shrink else (program, error)
    return f"Seed {seed} fails: check({program})\n{''.join(traceback.format_exception(error, limit=-4))}"
