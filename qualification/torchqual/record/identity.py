"""Whether two sides start from the same weights and inputs."""

from dataclasses import dataclass

from torchqual._util.errors import DeclarationError
from torchqual._util.hashing import hash_tensor, hash_tree
from torchqual._util.tree import has_storage
from torchqual.declare.subject import Side
from torchqual.declare.target import Arguments, weights_of
from torchqual.record.bits import checksums


@dataclass
class Identity:
    weights: dict[str, object]
    inputs: str

    @classmethod
    def of(cls, side: Side, calls: list[Arguments]) -> "Identity":
        weights = weights_of(side.model)
        sums = checksums({name: each for name, each in weights.items() if has_storage(each)})
        found: dict[str, object] = {
            name: (each.dtype, tuple(each.shape), sums[name]) if name in sums else hash_tensor(each)
            for name, each in weights.items()
        }
        return cls(found, hash_tree(calls))

    def require(self, other: "Identity", between: str) -> None:
        differing = [name for name in self.weights | other.weights if self.weights.get(name) != other.weights.get(name)]
        cure = "torch, NumPy and `random` are seeded first, so look for a generator, clock or shared object of its own"
        if differing:
            raise DeclarationError(
                f"`model` gave different weights {between} ({differing[0]}, {len(differing)} in all); "
                f"build a new model from the same weights each time: {cure}"
            )
        if self.inputs != other.inputs:
            raise DeclarationError(f"`inputs` gave different inputs {between}; make them the same each time: {cure}")
