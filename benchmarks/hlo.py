"""The memory traffic of a program, read from its optimized HLO."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_FREE = {"parameter", "constant", "bitcast", "get-tuple-element", "tuple", "opt-barrier"}
_READS_ITS_RESULT = {"slice", "dynamic-slice", "gather"}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(?:, (.*))?$")


class Instruction(NamedTuple):
    name: str
    type: str
    op: str
    operands: list[str]
    attributes: str

    def called(self, key: str) -> str:
        return re.findall(rf"\b{key}=(%[\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]  # in order, so that the last is the result


class Launch(NamedTuple):
    """One kernel. `inside` holds its own instruction and those that were fused into it."""

    instruction: Instruction
    inside: list[Instruction]
    bytes_moved: float  # read and written, in one run
    runs: int


def arrays(hlo_type: str) -> list[tuple[str, int]]:
    """The element type and size of each array in a type such as `(f32[2,3]{1,0}, s8[4]{0})`."""
    found = re.findall(r"\b([a-z]\w*)\[([\d,]*)\]", hlo_type)
    return [(dtype, math.prod(int(n) for n in shape.split(",") if n)) for dtype, shape in found]


def _nbytes(hlo_type: str) -> float:
    return sum(
        size * (1 if dtype == "pred" else int(re.findall(r"\d+", dtype)[0]) / 8) for dtype, size in arrays(hlo_type)
    )


def _parse(text: str) -> dict[str, Computation]:
    computations: dict[str, Computation] = {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if head := re.match(r"(ENTRY|%\S+) .*\{$", line):
            computation = computations[head[1]] = {}
        elif computations and (found := _INSTRUCTION.match(line)):
            name, type, op, operands, attributes = found.groups("")
            operands = [operands] if op == "parameter" else re.findall(r"%[\w.-]+", operands)
            computation[name] = Instruction(name, type, op, operands, attributes)
    return computations


def _bytes_read(name: str, fused: Computation) -> float:
    """Of a fusion's operand. A slice reads only its part, and an update in place nothing."""
    whole, total = _nbytes(fused[name].type), 0.0
    for user in (user for user in fused.values() if name in user.operands):
        if user.op == "bitcast" and user.name != list(fused)[-1]:
            total += _bytes_read(user.name, fused)
        elif user.operands[0] == name and user.op in _READS_ITS_RESULT:
            total += _nbytes(user.type)
        elif not (user.operands[0] == name and user.op == "dynamic-update-slice"):
            return whole
    return min(total, whole)


def _bytes_written(result: Instruction, computation: Computation) -> float:
    if result.op in ("bitcast", "tuple"):
        return sum(_bytes_written(computation[name], computation) for name in result.operands)
    return _nbytes((computation[result.operands[1]] if result.op == "dynamic-update-slice" else result).type)


def _launches(name: str, computations: dict[str, Computation], runs: int) -> Iterator[Launch]:
    computation = computations[name]
    for instruction in computation.values():
        if instruction.op == "while":
            (trips,) = re.findall(r'"known_trip_count":\{"n":"(\d+)"', instruction.attributes)
            yield from _launches(instruction.called("body"), computations, runs * int(trips))
        elif instruction.op == "call":
            yield from _launches(instruction.called("to_apply"), computations, runs)
        elif instruction.op == "conditional":
            raise ValueError(f"Cannot count the bytes of {instruction.name}: they depend on the branch taken.")
        elif instruction.op in ("fusion", "fusion-start"):
            fused = computations[instruction.called("calls")]
            read = sum(_bytes_read(part.name, fused) for part in fused.values() if part.op == "parameter")
            written = _bytes_written(list(fused.values())[-1], fused)
            yield Launch(instruction, [instruction, *fused.values()], read + written, runs)
        elif instruction.op not in _FREE and not instruction.op.endswith("-done"):
            read = sum(_nbytes(computation[operand].type) for operand in set(instruction.operands))
            written = _nbytes(instruction.type)
            if re.search("__cublas|__cudnn", instruction.attributes):  # the last result is a workspace
                written -= arrays(instruction.type)[-1][1]
            yield Launch(instruction, [instruction], read + written, runs)


def launches(text: str) -> list[Launch]:
    """The kernels of a module, as `compiled.as_text()` gives it. Each is taken to read its operands once."""
    return list(_launches("ENTRY", _parse(text), 1))
