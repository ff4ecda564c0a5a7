"""Counts what a compiled program sends between devices, from its text."""

import collections
import math
import re

_COLLECTIVES = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute|collective-broadcast"
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_CALLEES = re.compile(r"(?:body|calls|to_apply|(?:true|false)_computation|branch_computations)=(\{[^}]*\}|\S+)")


def collective_bytes(text: str) -> collections.Counter[str]:
    """One device's bytes in one run, by kind of collective. Each counts the larger of its input and its output.

    A loop's collectives count for each round, or once if the compiler does not know how many there are.
    """
    computations: dict[str, list[re.Match]] = {}
    entry = current = ""
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) .*\{$", line):
            current = header[2]
            computations[current] = []
            entry = current if header[1] else entry
        elif current and (instruction := _INSTRUCTION.match(line)):
            computations[current].append(instruction)

    def total(computation: str) -> collections.Counter[str]:
        found: collections.Counter[str] = collections.Counter()
        types = {instruction[1]: instruction[2] for instruction in computations[computation]}
        for instruction in computations[computation]:
            _, result, operation, rest = instruction.groups()
            if collective := re.fullmatch(f"({_COLLECTIVES})(-start)?", operation):
                operands = re.findall(r"%([\w.-]+)", rest.partition(")")[0])
                inputs = sum(_bytes(types[name]) for name in operands)
                outputs = _bytes(result)
                if collective[2]:  # a start's result may repeat its inputs. Where it does not, it is no larger.
                    outputs -= inputs
                found[collective[1]] += max(inputs, outputs)
            elif not operation.endswith(("-done", "-update")):
                rounds = re.search(r"known_trip_count\W+n\W+(\d+)", rest)
                for callee in re.findall(r"[\w.-]+", " ".join(_CALLEES.findall(rest))):
                    for kind, size in total(callee).items():
                        found[kind] += size * (int(rounds[1]) if rounds else 1)
        return found

    return total(entry)


def _bytes(types: str) -> int:
    """Of an array such as `bf16[8,64]{1,0}`, or of a tuple of them."""
    total = 0
    for dtype, sizes in re.findall(r"(\w+)\[([\d,]*)\]", types):
        bits = re.search(r"\d+", dtype)
        total += math.prod(int(size) for size in sizes.split(",") if size) * (int(bits[0]) if bits else 8) // 8
    return total
