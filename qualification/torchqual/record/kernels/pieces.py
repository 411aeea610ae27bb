"""A graph, cut into a piece for each buffer that its kernels write."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torchqual._compat.kernels.maps import KernelMap, Sighting, Step
from torchqual.record.kernels.operators import Role, is_product, leaves_scratch, name_of, role_of

Key = tuple[int, str]
"""A value that was seen: its stop and its step."""
MOST_PRODUCTS = 4
"""In a longer piece, one product's fault would drown in the others' rounding, as it does in the output."""


@dataclass
class Piece:
    sighting: Sighting
    steps: list[Step] = field(default_factory=list)
    """In the order in which they run. None at all where a kernel only copies what was seen before."""
    given: dict[str, Key] = field(default_factory=dict)
    """Where it starts: by step, the values that earlier kernels wrote, and the graph's inputs."""
    inexact: set[str] = field(default_factory=set)
    """Those of them that the kernel may hold unrounded, having computed them itself."""
    functions: dict[str, str] = field(default_factory=dict)
    obstacle: str | None = None
    """Why it cannot be run."""

    @property
    def computing(self) -> list[Step]:
        """Its steps that do more than move numbers: the products first, and otherwise the last first."""
        steps = [step for step in reversed(self.steps) if role_of(step) is not Role.MOVES]
        return sorted(steps, key=lambda step: not is_product(step))


class Pieces:
    def __init__(self, graph: KernelMap) -> None:
        self.graph, self.steps = graph, {step.name: step for step in graph.steps}
        self.latest: dict[str, Key] = {}
        self.at: list[list[Piece]] = []
        """By stop."""
        self.last_use: dict[Key, int] = {}
        for index, stop in enumerate(graph.stops):
            if index < len(graph.stops) - 1:
                self.latest |= {each.step: (index, each.step) for each in stop.sightings}
            pieces = [self._piece(each) for each in stop.sightings if index and not self._is_scratch(each.step)]
            self.at.append(pieces)
            self.last_use |= {key: index for piece in pieces for key in piece.given.values()}

    def _is_scratch(self, name: str) -> bool:
        step = self.steps[name]
        is_later_result = name_of(step) == "getitem" and not step.arguments.endswith(", 0")
        return is_later_result and leaves_scratch(self.steps[step.reads[0]])

    def _piece(self, sighting: Sighting) -> Piece:
        piece, read = Piece(sighting), {step: (stop, step) for stop, step in sighting.read}
        for name in self._ancestors(sighting.step, read):
            step = self.steps[name]
            if name in self.graph.functions:
                piece.functions[name] = self.graph.functions[name]
            elif key := self._cut(name, sighting.step, read):
                piece.given[name] = key
                if key[0] and name not in read:
                    piece.inexact.add(name)
            else:
                piece.steps.append(step)
        piece.obstacle = _obstacle(piece.steps)
        if piece.obstacle:
            piece.given = {}
        elif sighting.step in self.latest and not sighting.stops:
            return Piece(sighting)  # a result that has been judged
        elif not (piece.computing or sighting.stops):
            # A view of what has been judged. To compare it, every result would be held twice until the end.
            return Piece(sighting)
        return piece

    def _cut(self, name: str, target: str, read: Mapping[str, Key]) -> Key | None:
        key = read.get(name) or self.latest.get(name)
        return key if name != target or name in read or (key and not key[0]) else None

    def _ancestors(self, target: str, read: Mapping[str, Key]) -> Iterator[str]:
        """Each after those that it reads. A loop, since a graph may be deeper than Python's stack."""
        pending, seen = [(target, False)], set()
        while pending:
            name, ready = pending.pop()
            if ready:
                yield name
            elif name not in seen:
                seen.add(name)
                pending.append((name, True))
                if not self._cut(name, target, read):
                    pending += [(each, False) for each in reversed(self.steps[name].reads)]


def _obstacle(steps: list[Step]) -> str | None:
    if any(not step.operator for step in steps):
        return "a constant of the graph cannot be seen"
    if opaque := [step for step in steps if role_of(step) is Role.OPAQUE]:
        return f"{name_of(opaque[0]).replace('?', opaque[0].name)} cannot be run again"
    if sum(map(is_product, steps)) > MOST_PRODUCTS:
        return "a pass rewrote too much of the graph at once"
    return None
