"""Counts what one device does in a compiled program, from its text."""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) .*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (\(.*?\)|\S+) ([a-z-]+)\((.*)")
_COLLECTIVE = re.compile(r"all-(gather|reduce|to-all)|collective-permute|reduce-scatter")


class Instruction(NamedTuple):
    name: str
    result: str
    kind: str
    rest: str

    @property
    def shapes(self) -> list[list[int]]:
        lists = re.findall(r"\[([\d,]*)\]", self.result)
        return [[int(n) for n in lengths.split(",") if n] for lengths in lists]


class Program:
    """Each instruction counts once for each turn of the loops around it. Every branch is taken."""

    def __init__(self, compiled: Any) -> None:
        text = compiled.as_text()
        self._entry = re.findall(r"^ENTRY %(\S+)", text, re.MULTILINE)[0]
        self._computations = {
            name: [Instruction(*parts) for parts in _INSTRUCTION.findall(body)]
            for name, body in _COMPUTATION.findall(text)
        }

    def _runs(self, computation: str, times: int = 1) -> Iterator[tuple[Instruction, int]]:
        for instruction in self._computations[computation]:
            yield instruction, times
            turns = re.findall(r'known_trip_count":\{"n":"(\d+)', instruction.rest) or [1]
            for name in re.findall(r"%([\w.-]+)", instruction.rest.partition(")")[2]):
                if name in self._computations:
                    yield from self._runs(name, times * int(turns[0]))

    @functools.cached_property
    def _all(self) -> list[tuple[Instruction, int]]:
        return list(self._runs(self._entry))

    def collectives(self) -> collections.Counter[str]:
        kinds = (i.kind for i, times in self._all for _ in range(times))
        return collections.Counter(filter(_COLLECTIVE.fullmatch, kinds))

    def received(self) -> int:
        """The numbers in the results of its collectives."""
        moves = (run for run in self._all if _COLLECTIVE.fullmatch(run[0].kind))
        return sum(times * sum(map(math.prod, i.shapes)) for i, times in moves)

    def calls(self, routine: str) -> int:
        """The matrices that go through a LAPACK routine, such as "syevd"."""
        found = (run for run in self._all if re.search(rf'target="lapack_.{routine}', run[0].rest))
        return sum(times * math.prod(i.shapes[0][:-2]) for i, times in found)

    def flops(self) -> int:
        """Those of its matrix products."""
        by_name = {instruction.name: instruction for instruction, _ in self._all}

        def of(dot: Instruction) -> int:
            left = by_name[re.findall(r"%([\w.-]+)", dot.rest)[0]].shapes[0]
            axes = re.findall(r"lhs_contracting_dims=\{([\d,]+)", dot.rest)[0].split(",")
            return 2 * math.prod(dot.shapes[0]) * math.prod(left[int(axis)] for axis in axes)

        return sum(times * of(i) for i, times in self._all if i.kind == "dot")
