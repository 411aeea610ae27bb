"""ONNX Runtime: which files ran, and on which provider."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torchqual.declare.runtime import Artifact, Observer, Runtime
from torchqual.declare.target import Call
from torchqual.declare.variant import Example
from torchqual.findings import Caveat, CaveatKind, CheckId, Finding, Kind, Note, Remark
from torchqual.recipes.onnx.model import Feeds, OnnxModel, name_of
from torchqual.runtimes.contracts import ranges_of, space_of


class OnnxRuntime(Runtime):
    name = "onnx"
    own_memory = True

    def __init__(self) -> None:
        self.first_feeds: dict[OnnxModel, Feeds] = {}

    @contextmanager
    def watching(self, observer: Observer) -> Iterator[None]:
        run = OnnxModel.run

        def running(model: OnnxModel, feeds: Feeds) -> Any:
            if model not in self.first_feeds:
                self.first_feeds[model] = {name: array.copy() for name, array in feeds.items()}
            return run(model, feeds)

        with (
            patch.object(OnnxModel, "run", running),
            patch.object(OnnxModel, "__call__", observer.counted(self.name, OnnxModel.__call__)),
        ):
            yield

    def artifacts(self, target: Call, example: Example) -> list[Artifact]:
        return [
            Artifact(
                model.path,
                "ONNX file",
                True,
                ranges_of(model.contract),
                space_of(model.contract, example) if model is target else None,
            )
            for model in self.first_feeds
        ]

    def remarks(self, ran: set[str]) -> Iterator[Remark]:
        for model, feeds in self.first_feeds.items():
            nodes, wanted = model.nodes_by_provider(feeds), name_of(model.providers[0])
            text = "ONNX Runtime ran " + ", and ".join(
                f"{count} nodes on {name}" for name, count in nodes.most_common()
            )
            if nodes and not nodes[wanted]:
                yield Finding(CheckId.COMPILED_CODE_RAN, Kind.NOT_COMPILED, f"{text}, and none on {wanted}")
            elif 2 * nodes[wanted] < nodes.total():
                yield Caveat(CaveatKind.BARELY_COMPILED, text)
            elif nodes:
                yield Note(text)
