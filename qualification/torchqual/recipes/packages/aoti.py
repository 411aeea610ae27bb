"""The `aoti` and `package` recipes: AOTInductor packages."""

import copy
import dataclasses
import functools
import importlib
import inspect
import os
import platform
import tempfile
import uuid
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.export import ExportedProgram

from torchqual._compat.aoti import compile_package, forget_traced_graphs, nodes_of, without_autocast, written_constants
from torchqual._compat.caches import library_of, overriding_libraries, tensor_libraries
from torchqual._compat.inductor import inductor_fingerprint
from torchqual._compat.kernels import maps
from torchqual._compat.settings import read_settings
from torchqual._compat.tensors import children_of, pytree
from torchqual._util.devices import triton_version
from torchqual._util.errors import PackageError
from torchqual._util.hashing import hash_file, hash_text, hash_tree
from torchqual._util.version import __version__
from torchqual.declare.target import Call, as_model, locate, modules_of, shallow_copy, stand_in
from torchqual.declare.variant import Example, Variant
from torchqual.recipes.packages import archive
from torchqual.recipes.packages.archive import Description
from torchqual.recipes.packages.contract import Contract, laid_out, memory_order
from torchqual.recipes.packages.dispatcher import Dispatcher
from torchqual.recipes.packages.handle import Package, register_result_type
from torchqual.recipes.packages.package_build import building_packages, package_folder
from torchqual.recipes.packages.shipping import StrPath, delivered, require_one_target
from torchqual.recipes.stand_ins.weights import hollow_copy, refuse_new_weights, release_weights

CPU_INFO = Path("/proc/cpuinfo")

TUNED: Mapping[str, Any] = MappingProxyType(
    {
        "max_autotune": True,
        "coordinate_descent_tuning": True,
        "coordinate_descent_check_all_directions": True,
        "conv_1x1_as_mm": True,
        "epilogue_fusion": False,
    }
)
"""Inductor `options` that trade build time for speed."""


def aoti(
    dynamic_shapes: Any = None, options: Mapping[str, Any] | None = None, *, path: StrPath | None = None
) -> Variant:
    """Export the target on the example call, and compile it to one `.pt2` with every constant inside.

    `dynamic_shapes` is as for `torch.export.export`, and `options` are Inductor settings. The package is kept in the
    compile cache; `path` names a file to copy it to.
    """

    def build(model: Any, example: Example) -> Any:
        built = delivered(example, lambda: build_package(model, example, dynamic_shapes, options), path)
        return packaged(model, example.target, Package(built))

    settings = {"recipe": "aoti", "dynamic_shapes": dynamic_shapes, **(options or {})}
    return Variant(build, settings=settings, dynamic=dynamic_shapes is not None)


def package(path: StrPath) -> Variant:
    """The very `.pt2`, or folder of buckets, at `path`, in place of the target."""

    def build(model: Any, example: Example) -> Any:
        require_one_target(example, path)
        if Path(path).is_dir():
            return bucketed(model, example.target, Dispatcher(path))
        return packaged(model, example.target, Package(path))

    return Variant(build, settings={"recipe": "package", "path": os.fspath(path)}, dynamic=True)


def packaged(model: Any, target: str, handle: Call) -> Any:
    """A stand-in whose target is `handle`. Where that is all of `forward`, it pickles without the eager weights."""
    twin = stand_in(model, target, lambda method: signed_as(handle, method))
    refuse_new_weights(*locate(twin, target))
    return _pickling_hollow(twin) if target == "forward" else twin


def bucketed(model: Any, target: str, handle: Dispatcher) -> Any:
    """Like `packaged`, but a module that is replaced whole holds no eager weights: the packages have the one copy."""
    twin = packaged(model, target, handle)
    (original, name), (owner, _) = locate(as_model(model, target), target), locate(twin, target)
    if name != "forward" or not isinstance(original, nn.Module):
        return twin  # the owner's other methods still need them
    children_of(owner).update(children_of(hollow_copy(original)))
    release_weights(owner)
    # A pipeline may have left something behind that points back at the original, as diffusers' hook registry does.
    for key, value in list(vars(owner).items()):
        if pointers := [field for field, held in getattr(value, "__dict__", {}).items() if held is original]:
            vars(owner)[key] = copy.copy(value)
            vars(vars(owner)[key]).update(dict.fromkeys(pointers, owner))
    return twin


def signed_as(handle: Any, method: Call) -> Any:
    """Pipelines such as `generate` read the target's signature to decide what to pass."""
    handle.__signature__ = inspect.signature(method)
    return handle


def _pickling_hollow(twin: Any) -> Any:
    """A deep copy goes through pickle's protocol unless it is told otherwise, and must keep the weights."""
    vars(twin)["__reduce_ex__"] = functools.partial(_reduce_hollow, weakref.ref(twin))
    vars(twin)["__deepcopy__"] = functools.partial(_copy_whole, weakref.ref(twin))
    return twin


def _reduce_hollow(twin: "weakref.ref[Any]", protocol: int) -> Any:
    hollow = hollow_copy(twin())  # type: ignore[arg-type]
    del vars(hollow)["__reduce_ex__"], vars(hollow)["__deepcopy__"]
    return hollow.__reduce_ex__(protocol)


def _copy_whole(twin: "weakref.ref[Any]", memo: dict[int, Any]) -> Any:
    original = twin()
    copied = memo[id(original)] = shallow_copy(original)
    vars(copied).update(copy.deepcopy(vars(original), memo))
    return _pickling_hollow(copied)


def build_package(
    model: Any,
    example: Example,
    dynamic_shapes: Any = None,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """The path of the package for this graph, these weights and options, this torch and this device.

    It is compiled only if the cache does not hold it yet.
    """
    program, description = export_program(model, example, dynamic_shapes)
    options = options_for(program) | dict(options or {})
    folder = package_folder()
    path = folder / f"{package_key(program, description, options, example.device)[:32]}.pt2"
    with FileLock(path.with_suffix(".lock")):
        if not _is_whole(path):
            with tempfile.TemporaryDirectory(dir=folder) as scratch, building_packages(options):
                raw, finished = Path(scratch, "model.pt2"), Path(scratch, "finished.pt2")
                constants = _constants_of(program)
                state = {name: _exact_copy(constants[name]) for name in description.written or ()}
                # torch writes into this setting, which must not be the global one.
                compile_package(program, raw, {"aot_inductor.metadata": {}} | copy.deepcopy(options))
                archive.finish(raw, finished, description, state)
                finished.replace(path)
    forget_traced_graphs()
    return path


def options_for(program: ExportedProgram) -> dict[str, bool]:
    """Inductor folds a buffer of one element into a constant, even one that the program writes to."""
    constants = _constants_of(program)
    folded = any(constants[name].numel() == 1 for name in written_constants(program))
    return {"joint_graph_constant_folding": False} if folded else {}


def _constants_of(program: ExportedProgram) -> Mapping[str, Any]:
    return {**program.state_dict, **program.constants}


def _exact_copy(tensor: Tensor) -> Tensor:
    """The compiled code assumes the original's strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor).detach()


def export_program(model: Any, example: Example, dynamic_shapes: Any) -> tuple[ExportedProgram, Description]:
    """The target's graph for the example call, and the description that goes into its package."""
    call = _Exported(as_model(model, example.target), example)
    # Each tensor gets memory of its own: export would take one tensor passed twice for one input.
    args, kwargs = pytree.tree_map_only(
        Tensor, lambda tensor: laid_out(tensor, memory_order(tensor)).detach().clone(), (example.args, example.kwargs)
    )
    with torch.no_grad(), without_autocast():
        program = torch.export.export(call, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    written = {name: call.own_name(name) for name in written_constants(program)}
    return program, Description(Contract.of(program, call.forward), call.result_types(), written=written)


class _Exported(nn.Module):
    """Presents any method as the `forward` that export wants."""

    def __init__(self, model: Any, example: Example) -> None:
        super().__init__()
        owner, name = locate(model, example.target)
        for prefix, module in modules_of(owner).items():
            self.add_module(prefix.rstrip(".") or "model", module)
        method, kinds = getattr(owner, name), set()
        self._whole_model = "" in modules_of(owner)
        device, autocast = example.device.type, example.autocast
        if autocast is None and torch.is_autocast_enabled(device):
            autocast = torch.get_autocast_dtype(device)

        @functools.wraps(method, updated=())
        def forward(*args: Any, **kwargs: Any) -> Any:
            with torch.autocast(device, autocast) if autocast else nullcontext():
                result = method(*args, **kwargs)
            if held := [type(leaf).__name__ for leaf in pytree.tree_leaves(result) if hasattr(leaf, "get_seq_length")]:
                raise TypeError(f"a package cannot return a {held[0]}; call the model with use_cache=False")
            kinds.update(_register_dataclasses(result))
            return result

        self.forward = forward
        self.result_types = lambda: tuple(sorted(name for name in kinds if "<locals>" not in name))

    def own_name(self, name: str) -> str:
        """What the target's owner calls a constant of the package."""
        return name.removeprefix("model.") if self._whole_model else name


def _register_dataclasses(result: Any) -> list[str]:
    """Make the dataclasses in a result known to torch, and name them so that a loading process can do the same."""
    names = []
    for leaf in pytree.tree_leaves(result, is_leaf=dataclasses.is_dataclass):
        if dataclasses.is_dataclass(leaf):
            register_result_type(type(leaf))
            names.append(f"{type(leaf).__module__}:{type(leaf).__qualname__}")
            names += _register_dataclasses([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return names


def package_key(
    program: ExportedProgram, description: Description, options: Mapping[str, Any], device: torch.device
) -> str:
    graphs = [module for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    operators = [node.target for node in nodes_of(program.graph_module)]
    # Not in the graph, so that a change to it could not be seen: the source of a user's own kernel, of a tensor
    # subclass, and of what was added to Inductor.
    libraries = {library for operator in operators if (library := library_of(operator))}
    libraries |= tensor_libraries([program.state_dict, program.constants, program.example_inputs])
    libraries |= overriding_libraries()
    opaque = libraries - {"torchao"} or any("triton" in str(operator) for operator in operators)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    facts = [
        [graph.code for graph in graphs],
        str(program.call_spec.out_spec),
        hash_tree(_constants_of(program)),
        [tensor.stride() for tensor in program.state_dict.values()],
        # How a quantised weight is multiplied is in neither its values nor the graph.
        [each.__tensor_flatten__()[1] for each in program.state_dict.values() if hasattr(each, "__tensor_flatten__")],
        description,
        inductor_fingerprint(dict(options)),
        read_settings(),
        (card, platform.machine(), platform.libc_ver(), torch.backends.cpu.get_cpu_capability(), cpu_features()),
        triton_version(),
        (__version__, maps.FORMAT),
        uuid.uuid4() if opaque else _torchao_source() if libraries else None,
    ]
    return hash_text(repr(facts))


def cpu_features() -> list[str]:
    """The code is compiled with `-march=native`, so it may use any of these. So may the host code of a GPU package."""
    lines = (line.partition(":") for line in CPU_INFO.read_text().splitlines())
    listed = (value for name, _, value in lines if name.strip().lower() in ("flags", "features", "isa", "cpu"))
    return sorted({feature for value in listed for feature in value.split()})


@functools.cache
def _torchao_source() -> list[str]:
    folder = Path(importlib.import_module("torchao").__path__[0])
    return [hash_file(file) for file in sorted(folder.rglob("*")) if file.suffix in (".py", ".so")]


def _is_whole(path: Path) -> bool:
    try:
        return archive.inspect_package(path)[1] is not None
    except PackageError:
        return False
