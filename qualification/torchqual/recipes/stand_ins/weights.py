"""The eager weights that a package has its own copy of."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from torchqual._compat.tensors import before_loading_into, children_of, weight_tables
from torchqual._util.errors import PackageError
from torchqual.declare.target import shallow_copy


def release_weights(root: nn.Module, keep: Iterable[str] = ()) -> int:
    """Replace the parameters, buffers and tensor attributes under `root` by empty ones, and return their bytes.

    The empty ones keep dtype and device, which pipelines ask a model for. A tensor that is also used outside `root`
    is only unlinked, so it stays whole there. `keep` names weights or submodules to leave alone.
    """
    kept, sizes = tuple(f"{name}." for name in keep), {}
    slots = [
        (module, holder, name, f"{prefix}.{name}.".lstrip("."), tensor)
        for prefix, module in root.named_modules(remove_duplicate=False)
        for holder in weight_tables(module)
        for name, tensor in holder.items()
        if isinstance(tensor, Tensor)
    ]
    spared = {id(tensor) for *_, path, tensor in slots if path.startswith(kept)}
    for _, holder, name, _, tensor in slots:
        if id(tensor) not in spared:
            sizes[id(tensor)] = tensor.numel() * tensor.itemsize
            empty: Any = Tensor().to(tensor.device, tensor.dtype)
            holder[name] = nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty
    for module in {module for module, *_, tensor in slots if id(tensor) not in spared}:
        module.register_state_dict_pre_hook(_refuse_saving)
    return sum(sizes.values())


def refuse_new_weights(owner: object, method: str) -> None:
    """Where a package replaces all of a module, `load_state_dict` would report success and change no result."""
    if method == "forward" and isinstance(owner, nn.Module):
        before_loading_into(owner, _refuse_loading)


def _refuse_saving(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    raise PackageError(
        f"the weights of {prefix.rstrip('.') or type(module).__name__} were released when a package took its place, "
        "so a checkpoint would be empty; save the eager model"
    )


def _refuse_loading(state: Mapping[str, object], prefix: str, *rest: object) -> None:
    if name := next((name for name in state if name.startswith(prefix)), None):
        raise PackageError(
            f"{name} is compiled into a package; load it into the eager model, and build the package again"
        )


def hollow_copy(root: nn.Module) -> nn.Module:
    """The same modules and settings without the weights. `root` stays as it was."""

    def copy(module: nn.Module) -> nn.Module:
        twin = shallow_copy(module)
        children_of(twin).update(
            {name: copy(child) for name, child in children_of(module).items() if child is not None}
        )
        return twin

    twin = copy(root)
    release_weights(twin)
    return twin
