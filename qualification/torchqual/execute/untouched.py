"""Eager sides in a process of their own, where the variant's code has never run.

A user's variant may patch a function that eager calls too, and both sides of a sweep would then be wrong alike.
"""

import io
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

from torchqual.declare.subject import Route
from torchqual.declare.target import Arguments
from torchqual.execute.job import Job
from torchqual.execute.work import load_setup
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.trial.choices.following import Followed, Lead
from torchqual.trial.eager import Eager

_served: list[Eager] = []
"""In that process only."""


class UntouchedEager(Eager):
    """The process starts when it is first needed, and the child's supervisor ends it."""

    def __init__(self, job: Job) -> None:
        self._environment = dict(os.environ)
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (job,))

    def reference(self, calls: list[Arguments], route: Route) -> Reference:
        return self._ask("reference", calls, route)

    def exact(self, calls: list[Arguments], route: Route) -> Recording:
        return self._ask("exact", calls, route)

    def following(self, calls: list[Arguments], route: Route, lead: Lead) -> Followed:
        return self._ask("following", calls, route, lead)

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str]
    ) -> list[Reference]:
        return self._ask("noise", calls, route, plan, gradients)

    def _ask(self, method: str, *arguments: Any) -> Any:
        with patch.dict(os.environ, self._environment, clear=True):  # a variant may switch code by a variable too
            answer = self._pool.submit(_answer, method, _packed(arguments))
        return _unpacked(answer.result())


def _load(job: Job) -> None:
    _served.append(load_setup(job).eager)


def _answer(method: str, arguments: bytes) -> bytes:
    return _packed(getattr(_served[0], method)(*_unpacked(arguments)))


def _packed(value: Any) -> bytes:
    """By value: torch's own way between processes shares memory, and keeps a file open for each tensor."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle, pickle_protocol=4)
    return buffer.getvalue()


def _unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)
