"""The target's own results, each time that a pipeline calls it. Tokens, labels and pixels would hide their errors."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchqual._util.hashing import hash_tensor, hash_text
from torchqual._util.spill import page_out
from torchqual._util.tree import Flat, has_storage, host_copy, replace_tensors
from torchqual._util.tree.walk import walk
from torchqual.record.bits import same_leaves

MOST_BYTES = 2**31
"""Of one call of the pipeline."""


class Step(NamedTuple):
    target: str
    given: str
    """A hash of the arguments' shapes and integers. Two sides that made other choices differ in it."""
    results: dict[str, Tensor]


class StepRecorder:
    def __init__(self, instead: Sequence[Step] | None) -> None:
        """The pipeline is given the results of `instead`, so that it goes on as it did on that side."""
        self.steps: list[Step] | None = []
        self.instead, self.room = instead or (), MOST_BYTES

    def heard(self, target: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Any:
        if self.steps is None:
            return result
        tensors, number = _own_tensors(result, (*args, *kwargs.values())), len(self.steps)
        self.room -= sum(each.nbytes for each in tensors.values())
        if self.room < 0:
            self.steps = None
            return result
        plain = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and has_storage(each)]
        given = hash_text(repr([each.shape if each.is_floating_point() else hash_tensor(each) for each in plain]))
        self.steps.append(Step(target, given, {path: host_copy(each) for path, each in tensors.items()}))
        if number >= len(self.instead) or self.instead[number].target != target:
            return result
        theirs = self.instead[number].results
        swaps = {
            id(each): torch.empty_like(each).copy_(theirs[path])
            for path, each in tensors.items()
            if path in theirs and theirs[path].shape == each.shape
        }
        return replace_tensors(lambda each: swaps.get(id(each), each), result)


def _own_tensors(result: Any, arguments: Sequence[Any]) -> dict[str, Tensor]:
    """Without those of a cache that was passed in: all of it would be kept again at each step."""
    passed = {id(each) for each in arguments if hasattr(each, "__dict__") and not isinstance(each, Tensor | Mapping)}
    tensors: dict[str, Tensor] = {}
    inside: tuple[str, ...] = ()
    for path, node in walk(result):
        if id(node) in passed:
            inside = (*inside, f"{path}.", f"{path}[")
        elif isinstance(node, Tensor) and has_storage(node) and not path.startswith(inside):
            tensors[path] = node
    return tensors


def same_step(one: Step, other: Step) -> bool:
    return one[:2] == other[:2] and same_leaves(Flat(one.results), Flat(other.results))


def course_of(steps: Sequence[Step] | None) -> list[tuple[str, str]]:
    return [(step.target, step.given) for step in steps or ()]


def stacked(steps: Sequence[Step]) -> Flat:
    """Results of one shape are judged together, with the steps on a first axis: one step samples the noise poorly."""
    groups: dict[tuple[str, torch.Size, torch.dtype], list[Tensor]] = defaultdict(list)
    first: dict[tuple[str, torch.Size, torch.dtype], int] = {}
    for number, step in enumerate(steps, 1):
        for path, tensor in step.results.items():
            key = f"{step.target}(){path}", tensor.shape, tensor.dtype
            groups[key].append(tensor)
            first.setdefault(key, number)
    stacks = Flat({f"{key[0]} from step {first[key]}": torch.stack(tensors) for key, tensors in groups.items()})
    page_out(*(tensor for tensors in groups.values() for tensor in tensors))
    return stacks
