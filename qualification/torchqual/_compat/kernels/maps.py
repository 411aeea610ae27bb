"""A kernel map: a graph as Inductor was given it, and where its values turn up in the generated code.

The map travels inside that code, so that it survives every cache and ships in a package.
"""

import base64
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec
from msgspec import Struct

FORMAT = 2
"""A map of another format is not read."""
MARK = "torchqual stop"
"""The comment, with its number, that stands at each stop of the generated code."""


class Source(Struct, array_like=True, frozen=True):
    file: str
    line: int
    digest: int
    """Of that line's text, which a package must not give away."""


class Step(Struct, array_like=True):
    """One node of the graph, as Python source."""

    name: str
    operator: str
    """Empty for an input. "?" where the node cannot be written down."""
    arguments: str = ""
    reads: list[str] = []
    dtype: str | None = None
    shape: list[int] = []
    """With -1 for a dynamic size."""
    order: list[int] = []
    """The axes as eager lays them out in memory, the outermost first."""
    module: str = ""
    source: Source | None = None

    @property
    def expression(self) -> str:
        return f"{self.operator}({self.arguments})"


class Sighting(Struct, array_like=True):
    """A variable of the generated code that holds a step's value."""

    variable: str
    step: str
    stops: list[int] = []
    """The stops whose kernels it answers for."""
    read: list[tuple[int, str]] = []
    """Stop and step of the sightings that those kernels load as they were written."""
    recomputed: list[str] = []
    """The steps that were seen in 16 bits, but that those kernels may hold in fp32, having computed them."""


class Stop(Struct, array_like=True):
    """A place in the generated code, just after some kernels."""

    kernels: list[str]
    sightings: list[Sighting] = []


class KernelMap(Struct, eq=False):
    steps: list[Step]
    functions: dict[str, str]
    """The source of each subgraph, by the name that steps call it."""
    inputs: list[str]
    """The variables that the graph is called with, in order."""
    overwritten: list[str]
    """The inputs and constants that the kernels write to."""
    backward: bool
    stops: list[Stop]
    """The first sees the inputs and constants, before any kernel. The last sees the results, after all of them."""


class GraphObserver(Protocol):
    """Follows one run of one graph."""

    def see(self, stop: int, variables: Mapping[str, object]) -> None: ...

    def finish(self, results: Sequence[object]) -> None: ...

    def abandon(self, why: str) -> None: ...

    def compare_runs(self, observed: Sequence[object], unobserved: Sequence[object]) -> None:
        """Where the observed run was made beside the real one: the results of both."""


class KernelObserver(Protocol):
    wanted: bool
    """Whether `begin` may want to follow a run now."""

    def ran(self, graph: KernelMap | None) -> None:
        """None stands for compiled code that has no map."""

    def begin(self, graph: KernelMap, variables: Mapping[str, object]) -> GraphObserver | None:
        """`variables` are those of the first stop."""


def digest_of(line: str) -> int:
    return zlib.crc32(line.strip().encode(errors="replace"))


def result_variable(index: int) -> str:
    return f"result {index}"


def encode(graph: KernelMap) -> str:
    return f"{FORMAT}:{base64.b64encode(zlib.compress(msgspec.json.encode(graph), 1)).decode()}"


@functools.lru_cache(maxsize=256)
def decode(text: str) -> KernelMap | None:
    version, _, packed = text.partition(":")
    if version != str(FORMAT):
        return None
    return msgspec.json.decode(zlib.decompress(base64.b64decode(packed)), type=KernelMap)
