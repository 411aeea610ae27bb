"""The calls that eager's pipeline makes on the target."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from torchqual._util.devices import seed_everything
from torchqual._util.tree import clone, drained
from torchqual.declare.subject import Route, Side, Subject
from torchqual.declare.target import Arguments, Call, intercept, locate
from torchqual.record.golden import Boundary


def record_target_calls(side: Side, calls: list[Arguments], target: str) -> tuple[list[Arguments], torch.dtype | None]:
    """The calls as they were before the target ran, and the autocast around them."""
    made: list[Arguments] = []

    def note(method: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch.inference_mode(False):
            made.append(clone((args, kwargs)))
        return method(*args, **kwargs)

    boundary = Boundary()
    seed_everything()
    with (
        boundary.listening(side.model, [target], side.subject.device),
        intercept(*locate(side.model, target), note),
        torch.set_grad_enabled(side.declaration.gradients),
    ):
        for args, kwargs in calls:
            drained(side.call(args, kwargs))
    return made, boundary.autocast


def with_replay(subject: Subject, folder: Path) -> Subject:
    """For `replay = True`: the subject whose inputs are the calls that eager's pipeline made. Records them once."""
    if not subject.declared.replay:
        return subject
    path, dtype_file = folder / "replayed.pt", folder / "autocast.pt"
    if not dtype_file.exists():
        side = subject.side()
        made, autocast = record_target_calls(side, side.calls(), subject.targets[0])
        torch.save(made, path, pickle_module=cloudpickle, pickle_protocol=4)
        torch.save(autocast, dtype_file)
    return replace(subject, replayed=path, route=Route(direct=True, autocast=torch.load(dtype_file)))
