"""Everything about two results but the elements of their tensors."""

from torch import Tensor

from torchqual._util.tree import Branch, Flat, Unopened
from torchqual.comparison.results import Mismatch
from torchqual.findings import Kind


def structure_mismatches(ours: Flat, theirs: Flat) -> list[Mismatch]:
    """Containers, plain values, and values that could not be opened."""
    found: list[Mismatch] = []
    differing: tuple[str, ...] = ()
    shared = ours.keys() & theirs.keys()
    for path, leaf in (ours | theirs).items():
        if path.startswith(differing):
            continue  # inside a container that already differs
        mismatch = None
        if path in shared:
            mismatch = _leaf_mismatch(path, ours[path], theirs[path])
        elif not path.startswith("type(") or path.removeprefix("type(").removesuffix(")") in shared:
            side = "missing from the candidate" if path in theirs else "only in the candidate"
            mismatch = Mismatch(Kind.STRUCTURE, path, f"{_describe(leaf)} is {side}")
        if mismatch:
            found.append(mismatch)
            if mismatch.kind is not Kind.UNSEEN:
                differing = (*differing, f"{path}[", f"{path}.")
    return found


def _leaf_mismatch(path: str, actual: object, expected: object) -> Mismatch | None:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        return None
    if isinstance(actual, Unopened) and isinstance(expected, Unopened):
        if actual == expected and actual.digest and actual.digest == expected.digest:
            return None
        detail = f"{_describe(expected)} {expected.reason}, so it was not compared; return what it holds instead"
        return Mismatch(Kind.UNSEEN, path, detail)
    same_type = type(actual) is type(expected)
    if same_type and actual == expected:
        return None
    kind = Kind.VALUES if same_type and not isinstance(actual, Branch) else Kind.STRUCTURE
    return Mismatch(kind, path, f"{_describe(actual)}, but eager gives {_describe(expected)}")


def _describe(leaf: object) -> str:
    if isinstance(leaf, Tensor):
        return "a tensor"
    text = f"a {leaf.kind}" if isinstance(leaf, Branch | Unopened) else repr(leaf)
    return text if len(text) <= 80 else f"{text[:77]}..."
