"""The inputs that an exported program accepts, as a sweep and the report need them."""

from collections.abc import Iterator, Mapping

from torchqual._util.errors import ContractError
from torchqual._util.tree import map_tensors
from torchqual.declare.runtime import InputSpace
from torchqual.declare.space import resized
from torchqual.declare.target import Arguments
from torchqual.declare.variant import Example
from torchqual.recipes.packages.contract import Contract, Size, TensorSpec
from torchqual.report.measured import Span


def ranges_of(contract: Contract) -> dict[str, Span]:
    return {axis: span for axis, _, span in _dynamic_axes(contract)}


def _dynamic_axes(contract: Contract) -> Iterator[tuple[str, Size, Span]]:
    """Every dynamic axis, by name, with the sizes that it takes."""
    for path, spec in contract.inputs.items():
        for axis, size in enumerate(spec.shape if isinstance(spec, TensorSpec) else ()):
            if isinstance(size, Size):
                low, high = contract.ranges[size.symbol]
                greatest = None if high is None else high * size.scale + size.offset
                span = Span(least=low * size.scale + size.offset, greatest=greatest, step=size.scale)
                yield f"{path}.shape[{axis}]", size, span


def space_of(contract: Contract, example: Example) -> InputSpace:
    """Each of the symbols is named after the first axis that has it."""
    leaves = contract.leaves(example.args, example.kwargs)
    specs = {path: spec for path, spec in contract.inputs.items() if isinstance(spec, TensorSpec) and path in leaves}
    lengths = {f"{path}.shape[{axis}]": size for path in specs for axis, size in enumerate(leaves[path].shape)}
    first_axes: dict[str, tuple[str, Size]] = {}
    sizes: dict[str, range] = {}
    for axis, size, span in _dynamic_axes(contract):
        if size.symbol not in first_axes and axis in lengths:
            first_axes[size.symbol] = axis, size
            greatest = max(2 * lengths[axis], span.least + 8 * span.step) if span.greatest is None else span.greatest
            sizes[axis] = range(int(span.least) or span.step, int(greatest) + 1, span.step)

    def call(chosen: Mapping[str, int]) -> Arguments:
        def length(size: int | Size) -> int:
            if isinstance(size, int):
                return size
            axis, first = first_axes[size.symbol]
            return (chosen[axis] - first.offset) // first.scale * size.scale + size.offset

        fitted = {
            id(leaves[path]): resized(leaves[path], dict(enumerate(map(length, spec.shape))))
            for path, spec in specs.items()
        }
        return map_tensors(lambda tensor: fitted.get(id(tensor), tensor), (example.args, example.kwargs))

    def accepts(arguments: Arguments) -> bool:
        try:
            contract.admit(*arguments)
        except ContractError:
            return False
        return True

    return InputSpace(sizes, call, accepts)
