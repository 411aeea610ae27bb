"""The choices that one run of a compiled graph makes, read from its kernels' buffers."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor

from torchqual._compat.kernels.maps import Step
from torchqual._util.tree import has_storage, host_copy
from torchqual.record.choices.hints import fingerprint
from torchqual.record.choices.kinds import Choice
from torchqual.record.choices.operators import CASTS, CHOOSING, JUMPING_DRAWS, REMAINDERS, THRESHOLDS, choice_of
from torchqual.record.choices.trace import Hint
from torchqual.record.kernels.evaluate import Evaluation
from torchqual.record.kernels.operators import Role, dtype_of, function_of, name_of, role_of
from torchqual.record.kernels.pieces import Piece, Pieces
from torchqual.trial.kernels.graph_run import Coverage, GraphRun

MOST_ELEMENTS = 2**20
"""Of a graph's input or result that is taken for a hint. A quantised weight is an input too."""


def is_whole(dtype: torch.dtype | None) -> bool:
    return dtype in (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def _drawn_from(pieces: Pieces) -> set[str]:
    """The steps that a draw which jumps reads, directly or through views."""
    found: set[str] = set()
    for step in reversed(pieces.graph.steps):
        name, is_read = name_of(step).removesuffix("_"), step.name in found and step.reads
        if name in JUMPING_DRAWS or (is_read and (name == "expand" or role_of(step) is Role.MOVES)):
            found.update(step.reads)
    return found


class ChoiceRun(GraphRun):
    """One run of one graph. Its hints are added to `hints`."""

    def __init__(self, pieces: Pieces, hints: list[Hint], *, draws: bool) -> None:
        """`draws` says whether to look for the parameters of draws too."""
        super().__init__(pieces, Coverage(), lambda _: True, is_tuned=False)
        self.hints, self.draws = hints, draws
        self.drawn_from = _drawn_from(pieces) if draws else set()
        self.places: dict[str, tuple[int, tuple[bool, ...]]] = {}
        """By step, where its hint is, and how sure."""

    def see(self, stop: int, variables: Mapping[str, object]) -> None:
        if stop in (0, len(self.graph.stops) - 1):  # an operator between two graphs runs eagerly, out of sight
            for each in variables.values():
                if isinstance(each, Tensor) and is_whole(each.dtype) and has_storage(each):
                    self.hints += [Hint(host_copy(each))] if each.numel() <= MOST_ELEMENTS else []
        if self.draws:
            self.hints += self._parameters(stop, variables)
        super().see(stop, variables)

    def _parameters(self, stop: int, variables: Mapping[str, object]) -> Iterator[Hint]:
        """What this graph draws from, and its results, from which eager code may draw."""
        is_last = stop == len(self.graph.stops) - 1
        for sighting in self.graph.stops[stop].sightings:
            value = variables.get(sighting.variable)
            if not (isinstance(value, Tensor) and value.is_floating_point() and has_storage(value)):
                continue
            if (drawn_from := sighting.step in self.drawn_from) or (is_last and value.numel() <= MOST_ELEMENTS):
                yield Hint(host_copy(value), drawn_from=drawn_from)

    def _judge(self, stop: int, piece: Piece, actual: object) -> None:
        steps = [step for step in piece.steps if self._may_choose(step)]
        given = {name: self.seen.get(key) for name, key in piece.given.items()}
        if (
            not steps
            or piece.obstacle
            or not isinstance(actual, Tensor)
            or any(each is None for each in given.values())
        ):
            return
        if is_whole(actual.dtype):
            self.hints.append(Hint(host_copy(actual)))
        with suppress(Exception):  # a graph may hold any operator, and a choice that is not read excuses nothing
            self._work_out(piece, steps, given, actual)

    def _may_choose(self, step: Step) -> bool:
        if not step.operator.startswith("torch.ops.") or name_of(step) not in CHOOSING:
            return False
        if name_of(step) in CASTS and not is_whole(dtype_of(step)):
            return False
        return any(
            dtype and dtype.is_floating_point for dtype in (dtype_of(self.pieces.steps[each]) for each in step.reads)
        )

    def _work_out(self, piece: Piece, steps: list[Step], given: Mapping[str, Any], actual: Tensor) -> None:
        """A kernel may round as the graph does or keep fp32, so the choice is taken from the run that is nearest."""
        names, runs, errors = {step.name for step in steps}, [], []
        for run, choices in self._runs(piece, given, names):
            errors.append((run.reshape(actual.shape).to(actual.dtype).double() - actual.double()).abs().nan_to_num(0))
            runs.append(choices)
        totals = [float(each.sum()) for each in errors]
        order, are_told_apart = sorted(range(len(runs)), key=totals.__getitem__), min(totals) < max(totals)
        last = self.pieces.steps[piece.sighting.step]
        for step in steps:
            found = [choice for index in order if (choice := runs[index].get(step.name))]
            if len(found) < len(runs):
                continue
            exact = last is step or (name_of(last) == "getitem" and last.arguments == f"{step.name}, 1")
            exact &= name_of(step) not in REMAINDERS
            chosen = actual if exact else found[0].chosen
            if not exact and chosen.shape == actual.shape:
                nearest = torch.stack([errors[index] for index in order]).argmin(0, keepdim=True)
                chosen = torch.stack([each.chosen for each in found]).gather(0, nearest)[0]
            surety = exact, are_told_apart, found[0].chosen.shape == actual.shape
            self._add(step, Hint(host_copy(chosen), fingerprint(found[0]), found[0].shape, exact), surety)

    def _runs(
        self, piece: Piece, given: Mapping[str, Any], names: set[str]
    ) -> Iterator[tuple[Tensor, dict[str, Choice | None]]]:
        """Each way in which the kernel may have rounded, with the choices of the named steps."""
        choices: dict[str, Choice | None] = {}

        def heard(step: Step, args: Any, kwargs: Any, result: Any) -> None:
            if step.name in names:
                choices[step.name] = choice_of(function_of(step.operator), args, kwargs, result)

        evaluation = Evaluation(piece, given)
        evaluation.heard = heard
        written = evaluation.written(), dict(choices)
        yield evaluation.wide(), dict(choices)
        yield written
        if (steps := [self._with_rounded_number(step) for step in piece.steps]) != piece.steps:
            evaluation.piece = replace(piece, steps=steps)
            yield evaluation.wide(), dict(choices)

    def _with_rounded_number(self, step: Step) -> Step:
        """A kernel compares a score that it has kept in fp32 with the threshold as 16 bits hold it."""
        if name_of(step) not in THRESHOLDS or len(step.reads) != 1:
            return step
        dtype, number = dtype_of(self.pieces.steps[step.reads[0]]), step.arguments.removeprefix(f"{step.reads[0]}, ")
        if dtype not in (torch.bfloat16, torch.float16) or not re.fullmatch(r"-?[\d.]+(e[-+]\d+)?", number):
            return step
        rounded = float(torch.tensor(float(number), dtype=dtype))
        return step if rounded == float(number) else structs.replace(step, arguments=f"{step.reads[0]}, {rounded}")

    def _add(self, step: Step, hint: Hint, surety: tuple[bool, ...]) -> None:
        """A step may be a part of several pieces, of which a maximum, say, shows nothing of it."""
        if step.name not in self.places:
            self.places[step.name] = len(self.hints), surety
            self.hints.append(hint)
        elif surety > (known := self.places[step.name])[1]:
            self.places[step.name], self.hints[known[0]] = (known[0], surety), hint
