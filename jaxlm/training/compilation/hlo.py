"""Reads a compiled program's text (HLO): the kernels that it launches, and what each moves."""

import collections
import dataclasses
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"(\w+)\[([\d,]*)\]")
_CALLEES = re.compile(r"(?:body|calls|to_apply|(?:true|false)_computation|branch_computations)=(\{[^}]*\}|[^\s,]+)")
_COLLECTIVE = re.compile(r"(all-(?:gather|reduce|to-all)|reduce-scatter|collective-[a-z]+)(-start)?")
_SUMMED_AXES = re.compile(r"lhs_contracting_dim([^]}]*)")  # of a product, by XLA or by cuBLAS
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_CONTROL = {"while", "call", "conditional", "async-start"}
_READS_A_PART = {"slice", "dynamic-slice", "gather"}
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": -1}  # the operand that holds the part


class Kernel(NamedTuple):
    launches: int  # in one run of the program
    bytes: int  # read and written, in each launch
    flops: int = 0  # of its matrix products. Those in a hand-written kernel cannot be seen.
    is_float32: bool = False  # whether those products are
    collective: str | None = None  # its kind, if it is one. Its bytes are then those that travel.


@dataclasses.dataclass(eq=False, repr=False)
class _Instruction:
    type: str  # of its result, such as "bf16[8,64]{1,0}" or a tuple of those
    opcode: str
    operands: list["_Instruction"]
    attributes: str
    users: list["_Instruction"] = dataclasses.field(default_factory=list)

    @property
    def arrays(self) -> list[tuple[str, list[int]]]:
        found = _ARRAY.findall(self.type)
        return [(dtype, [int(n) for n in sizes.split(",") if n]) for dtype, sizes in found]

    @property
    def size(self) -> int:
        return sum(_bytes(*array) for array in self.arrays)

    @property
    def callees(self) -> list[str]:
        return re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(self.attributes)))


def kernels_of(text: str) -> list[Kernel]:
    """A loop of unknown length counts once, and a conditional counts all its branches."""
    computations, entry = _parsed(text)

    def launched(name: str, launches: int) -> Iterator[Kernel]:
        for instruction in computations[name]:
            opcode = instruction.opcode
            if opcode in _CONTROL:
                rounds = re.search(r"known_trip_count\W+n\W+(\d+)", instruction.attributes)
                for callee in instruction.callees:
                    yield from launched(callee, launches * (int(rounds[1]) if rounds else 1))
            elif collective := _COLLECTIVE.fullmatch(opcode):
                sent = _sent(instruction, is_start=bool(collective[2]))
                yield Kernel(launches, sent, collective=collective[1])
            elif opcode in ("fusion", "fusion-start"):
                body = computations[instruction.callees[0]]
                read = sum(_read(x) for x in body if x.opcode == "parameter")
                yield Kernel(launches, read + _written(body[-1]), *_products(body))
            elif not _is_free(instruction):
                yield Kernel(launches, _moved(instruction), *_products([instruction]))

    return list(launched(entry, 1))


def collective_bytes(text: str) -> collections.Counter[str]:
    """One device's bytes in one run, by kind of collective."""
    found: collections.Counter[str] = collections.Counter()
    for kernel in kernels_of(text):
        if kernel.collective is not None:
            found[kernel.collective] += kernel.launches * kernel.bytes
    return found


def _parsed(text: str) -> tuple[dict[str, list[_Instruction]], str]:
    """Each computation's instructions, its result last, and the name of the one that is run."""
    computations: dict[str, dict[str, _Instruction]] = {}
    current: dict[str, _Instruction] = {}
    entry = ""
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = {}
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            name, result, opcode, arguments, attributes = found.groups()
            operands = [_operand(current, x) for x in re.findall(r"%([\w.#-]+)", arguments)]
            current[name] = _Instruction(result, opcode, operands, attributes)
            for operand in operands:
                operand.users.append(current[name])
    return {name: list(body.values()) for name, body in computations.items()}, entry


def _operand(earlier: dict[str, _Instruction], reference: str) -> _Instruction:
    """`name#2` is the third element of the tuple `name`."""
    name, *path = reference.split("#")
    if not path:
        return earlier[name]
    bare = re.sub(r"/\*.*?\*/|\{.*?\}", "", earlier[name].type)  # without comments and layouts
    quoted = re.sub(r"\w+\[.*?\]", r'"\g<0>"', bare)
    element = json.loads(quoted.replace("(", "[").replace(")", "]"))
    for index in path:
        element = element[int(index)]
    return _Instruction(str(element), "get-tuple-element", [], "")


def _bytes(dtype: str, shape: list[int]) -> int:
    bits = re.search(r"\d+", dtype)
    return math.prod(shape) * (int(bits[0]) if bits else 8) // 8


def _is_free(instruction: _Instruction) -> bool:
    only_waits = instruction.opcode.endswith(("-done", "-update"))
    return instruction.opcode in _BOOKKEEPING or only_waits or "AllocateBuffer" in instruction.attributes


def _sent(collective: _Instruction, is_start: bool) -> int:
    """The larger of its input and its output."""
    inputs = sum(x.size for x in collective.operands)
    # A start's result may repeat its inputs. Where it does not, it is no larger than they are.
    outputs = collective.size - inputs if is_start else collective.size
    return max(inputs, outputs)


def _moved(unfused: _Instruction) -> int:
    read = sum(x.size for x in unfused.operands)
    # Any result after a product's first is cuBLAS's workspace.
    is_product = _SUMMED_AXES.search(unfused.attributes)
    return read + (_bytes(*unfused.arrays[0]) if is_product else unfused.size)


def _read(array: _Instruction) -> int:
    """A fusion that only slices an array, or updates it in place, does not read all of it."""

    def read_by(user: _Instruction) -> int:
        is_subject = user.operands[0] is array
        if user.opcode == "bitcast":
            return _read(user)
        if is_subject and user.opcode in _READS_A_PART:
            return user.size
        return 0 if is_subject and user.opcode in _WRITES_A_PART else array.size

    return min(array.size, sum(map(read_by, array.users)))


def _written(result: _Instruction) -> int:
    if result.opcode in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.opcode in _WRITES_A_PART:
        return result.operands[_WRITES_A_PART[result.opcode]].size
    return result.size


def _products(instructions: list[_Instruction]) -> tuple[int, bool]:
    """The FLOPs of the matrix products among them, and whether any is in float32."""
    flops, is_float32 = 0, False
    for instruction in instructions:
        if found := _SUMMED_AXES.search(instruction.attributes):
            (dtype, left), (_, result) = instruction.operands[0].arrays[0], instruction.arrays[0]
            summed = math.prod(left[int(axis)] for axis in re.findall(r"\d+", found[1]))
            flops += 2 * math.prod(result) * summed
            is_float32 |= dtype == "f32"
    return flops, is_float32
