"""A graph, cut into a piece for each buffer that its kernels write."""

from collections.abc import Callable, Iterator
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
    """Those of them that the kernel is not known to load, and so may hold unrounded."""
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
        piece = self._cut_out(sighting, sighting.recomputed)
        if piece.obstacle and sighting.recomputed:
            piece = self._cut_out(sighting, [])
        # A result that has been judged, or a view of one. To compare it, each would be held twice until the end.
        is_judged = not sighting.stops and (sighting.step in self.latest or not piece.computing)
        return Piece(sighting) if is_judged else piece

    def _cut_out(self, sighting: Sighting, recomputed: list[str]) -> Piece:
        piece, read = Piece(sighting), {step: (stop, step) for stop, step in sighting.read}

        def start_of(name: str) -> Key | None:
            key = read.get(name) or self.latest.get(name)
            is_computed = name in recomputed or (name == sighting.step and name not in read)
            return None if key and key[0] and is_computed else key

        for name in self._ancestors(sighting.step, start_of):
            if name in self.graph.functions:
                piece.functions[name] = self.graph.functions[name]
            elif key := start_of(name):
                piece.given[name] = key
                if key[0] and name not in read:
                    piece.inexact.add(name)
            else:
                piece.steps.append(self.steps[name])
        obstacle = _obstacle(piece.steps)
        return Piece(sighting, piece.steps, obstacle=obstacle) if obstacle else piece

    def _ancestors(self, target: str, start_of: Callable[[str], Key | None]) -> Iterator[str]:
        """Each after those that it reads. A loop, since a graph may be deeper than Python's stack."""
        pending, seen = [(target, False)], set()
        while pending:
            name, ready = pending.pop()
            if ready:
                yield name
            elif name not in seen:
                seen.add(name)
                pending.append((name, True))
                if not start_of(name):
                    pending += [(each, False) for each in reversed(self.steps[name].reads)]


def _obstacle(steps: list[Step]) -> str | None:
    if any(not step.operator for step in steps):
        return "a constant of the graph cannot be seen"
    if opaque := [step for step in steps if role_of(step) is Role.OPAQUE]:
        return f"{name_of(opaque[0]).replace('?', opaque[0].name)} cannot be run again"
    if sum(map(is_product, steps)) > MOST_PRODUCTS:
        return "a pass rewrote too much of the graph at once"
    return None
