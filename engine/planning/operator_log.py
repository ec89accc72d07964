"""DTR's operator log: a trace as JSON lines, in the format of the paper's simulator, and the way back."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..residency.trace import Kind, Operator, Packing, Storage, Trace
from ..spec.errors import ConfigError

Line = dict[str, Any]


def write_log(trace: Trace, file: Path) -> None:
    """A storage has one name for all its views. Three fields are ours.

    ``REPLAYABLE`` is false for what the runtime never replays, ``REPLAY_ARGS`` is what a replay reads where that is
    less than ``ARGS``, and ``PACKING`` has the bytes and nanoseconds of keeping a mask as bits.
    """
    file.write_text("".join(json.dumps(line) + "\n" for line in _lines(trace)), encoding="utf-8")


def _lines(trace: Trace) -> Iterator[Line]:
    yield {"INSTRUCTION": "ANNOTATE", "ANNOTATION": "START"}
    for index in trace.persistent:
        yield {"INSTRUCTION": "CONSTANT", "NAME": f"x{index}"}
        yield _memory(trace, index)
    gradients = {index for index, storage in enumerate(trace.storages) if storage.kind is Kind.GRADIENT}
    in_backward = False
    for operator in trace.operators:
        if operator.backward and not in_backward:
            in_backward = True
            yield {"INSTRUCTION": "ANNOTATE", "ANNOTATION": "BACKWARD"}
        yield from _operator_lines(trace, operator)
        yield from ({"INSTRUCTION": "RELEASE", "NAME": f"x{i}"} for i in operator.frees if i not in gradients)


def _operator_lines(trace: Trace, operator: Operator) -> Iterator[Line]:
    common = {
        "NAME": operator.name,
        "ARGS": [f"x{index}" for index in operator.reads],
        "TIME": str(round(operator.seconds * 1e9)),
        "REPLAYABLE": operator.needs is not None,
    }
    if operator.needs is not None and set(operator.needs) != set(operator.reads):
        common["REPLAY_ARGS"] = [f"x{index}" for index in operator.needs]
    if operator.packing:
        common["PACKING"] = [str(operator.packing.nbytes), str(round(operator.packing.seconds * 1e9))]
    if operator.makes:
        yield {"INSTRUCTION": "CALL", **common, "RESULT": [f"x{index}" for index in operator.makes]}
        for index in operator.makes:
            yield _memory(trace, index)
            yield {"INSTRUCTION": "ALIAS", "NAME": f"x{index}", "ALIAS": "-1"}
    elif operator.writes:
        yield {"INSTRUCTION": "MUTATE", **common, "MUTATE": [operator.reads.index(i) for i in operator.writes]}


def _memory(trace: Trace, index: int) -> Line:
    return {"INSTRUCTION": "MEMORY", "NAME": f"x{index}", "MEMORY": str(trace.storages[index].nbytes)}


def read_log(file: Path) -> Trace:
    try:
        texts = file.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"{file} cannot be read ({error}). Name a log that strategy.save_log=true wrote.") from None
    reader = _Reader()
    for number, text in enumerate(texts, 1):
        try:
            if text.strip():
                reader.take(json.loads(text))
        except (ValueError, KeyError, IndexError, TypeError) as error:
            raise ConfigError(f"{file}, line {number}, is not a valid instruction ({error!r}).") from None
    if not reader.trace.operators:
        raise ConfigError(f"{file} has no operator after START. Name a log that strategy.save_log=true wrote.")
    return reader.trace


class _Reader:
    def __init__(self) -> None:
        self.trace = Trace([], [])
        self._names: dict[str, int] = {}
        self._references: dict[int, int] = {}
        self._arguments: list[int] = []
        self._started = self._backward = False

    def take(self, line: Line) -> None:
        kind = line["INSTRUCTION"]
        if kind == "ANNOTATE":
            self._started |= line["ANNOTATION"] == "START"
            self._backward |= line["ANNOTATION"] == "BACKWARD"
        elif not self._started:
            return
        elif kind == "CONSTANT":
            self._new(line["NAME"], Kind.INPUT)
        elif kind == "MEMORY":
            self.trace.storages[self._names[line["NAME"]]].nbytes = int(line["MEMORY"])
        elif kind in ("CALL", "MUTATE"):
            self._call(line)
        elif kind == "ALIAS":
            self._alias(line["NAME"], int(line["ALIAS"]))
        elif kind in ("COPY", "COPY_FROM"):
            self._bind(line["DST"], self._names[line["SRC"]])
        elif kind == "RELEASE":
            self._release(line["NAME"])
        else:
            raise ValueError(kind)

    def _call(self, line: Line) -> None:
        self._arguments = [self._names[name] for name in line["ARGS"]]
        reads = tuple(dict.fromkeys(self._arguments))
        operator = Operator(line["NAME"], reads, seconds=int(line["TIME"]) / 1e9, backward=self._backward)
        needs = tuple(self._names[name] for name in line["REPLAY_ARGS"]) if "REPLAY_ARGS" in line else reads
        operator.needs = needs if line.get("REPLAYABLE", True) else None
        if "PACKING" in line:
            operator.packing = Packing(int(line["PACKING"][0]), int(line["PACKING"][1]) / 1e9)
        operator.writes = tuple(dict.fromkeys(self._arguments[int(place)] for place in line.get("MUTATE", ())))
        self.trace.operators.append(operator)
        operator.makes = tuple(self._new(name, Kind.ACTIVATION) for name in line.get("RESULT", ()))

    def _alias(self, name: str, place: int) -> None:
        if place >= 0:
            operator, index = self.trace.operators[-1], self._names.pop(name)
            operator.makes = tuple(made for made in operator.makes if made != index)
            self.trace.storages[index].nbytes = 0
            self._bind(name, self._arguments[place])

    def _new(self, name: str, kind: Kind) -> int:
        self.trace.storages.append(Storage(0, kind))
        self._bind(name, len(self.trace.storages) - 1)
        return self._names[name]

    def _bind(self, name: str, index: int) -> None:
        self._references[index] = self._references.get(index, 0) + 1
        self._release(name)
        self._names[name] = index

    def _release(self, name: str) -> None:
        if (index := self._names.pop(name, None)) is not None:
            self._references[index] -= 1
            if not self._references[index] and self.trace.operators:
                self.trace.operators[-1].frees += (index,)
