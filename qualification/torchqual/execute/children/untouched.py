"""Eager sides in a process of their own, where the variant's code has never run.

A user's variant may patch a function that eager calls too, and both sides of a sweep would then be wrong alike.
"""

import io
import multiprocessing
import os
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import cloudpickle
import torch

from torchqual._util import spill
from torchqual.declare.declaration import Declaration
from torchqual.declare.subject import Route
from torchqual.declare.target import Arguments
from torchqual.execute.children.context import with_declaration
from torchqual.execute.job import Job
from torchqual.execute.work import load_setup
from torchqual.record.recording import Recording
from torchqual.record.reference import Reference
from torchqual.trial.choices.following import Followed, Lead
from torchqual.trial.eager import Eager

TEARDOWN_S = 30
ANSWER = "answer"
"""A file, which is mapped: recordings may be larger than memory."""


class UntouchedEager(Eager):
    """The process starts when it is first needed, and the child's supervisor ends it."""

    def __init__(self, job: Job) -> None:
        self._environment = dict(os.environ)
        context = multiprocessing.get_context("spawn")
        self._ours, self._theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, self._theirs))
        self._has_fixtures, self._answer = job.host is not None, job.file(ANSWER)

    def reference(self, calls: list[Arguments], route: Route) -> Reference:
        return self._ask("reference", calls, route)

    def exact(self, calls: list[Arguments], route: Route) -> Recording:
        return self._ask("exact", calls, route)

    def following(self, calls: list[Arguments], route: Route, lead: Lead) -> Followed:
        return self._ask("following", calls, route, lead)

    def noise(
        self, calls: list[Arguments], route: Route, plan: Sequence[int], gradients: frozenset[str], ties: bool = False
    ) -> list[Reference]:
        return self._ask("noise", calls, route, plan, gradients, ties)

    def close(self) -> None:
        self._ours.close()
        if self._has_fixtures and self._process.pid:
            self._process.join(TEARDOWN_S)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if self._process.pid is None:
            with patch.dict(os.environ, self._environment, clear=True):  # a variant may switch code by a variable too
                self._process.start()
            self._theirs.close()
        try:
            self._ours.send_bytes(_packed((method, arguments)))
            error = _unpacked(self._ours.recv_bytes())
        except (EOFError, ConnectionError):
            raise RuntimeError("the process for further eager calls has ended; the log may say why") from None
        if error:
            raise error
        answer = spill.load(self._answer)
        self._answer.unlink()
        return answer


def _serve(job: Job, connection: Connection) -> None:
    def answer(declared: type[Declaration]) -> None:
        eager = load_setup(job, declared).eager
        with suppress(EOFError):
            while True:
                method, arguments = _unpacked(connection.recv_bytes())
                try:
                    spill.save(getattr(eager, method)(*arguments), job.file(ANSWER), cloudpickle)
                    connection.send_bytes(_packed(None))
                except Exception as error:
                    connection.send_bytes(_packed(error))

    with_declaration(job, answer, role="eager")


def _packed(value: Any) -> bytes:
    """By value: torch's own way between processes shares memory, and keeps a file open for each tensor."""
    buffer = io.BytesIO()
    torch.save(value, buffer, pickle_module=cloudpickle, pickle_protocol=4)
    return buffer.getvalue()


def _unpacked(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=False)
