"""AOTInductor and torch.export."""

import contextvars
import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from torchqual._compat.probe import Feature, available, require
from torchqual._compat.tensors import pytree, storage_key

Call = Callable[..., Any]


def compile_package(program: Any, path: Path, options: dict[str, Any]) -> None:
    require(Feature.PACKAGES)
    torch._inductor.aoti_compile_and_package(program, package_path=str(path), inductor_configs=dict(options))


def load_package(path: Path, device_index: int = -1) -> Any:
    require(Feature.PACKAGES)
    # torch 2.11's loader uses this module without importing it.
    import torch._inductor.codecache

    return torch._inductor.aoti_load_package(str(path), device_index=device_index)


def load_package_directly(path: Path, device_index: int = -1) -> Any:
    """`load_package` first runs the C++ compiler for half a minute, only to warn about another kind of CPU."""
    if not available(Feature.DIRECT_LOADER):
        return load_package(path, device_index)
    from torch.export.pt2_archive._package import AOTICompiledModel

    return AOTICompiledModel(torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, device_index))


def x86_extensions() -> list[str]:
    """Those of this CPU, as Inductor names them."""
    names = [name for name, present in torch.cpu.get_capabilities().items() if present is True]
    return ["avx512" if name == "avx512_f" else name for name in names]


def result_layout(loaded: Any) -> Any:
    return pytree.treespec_loads(loaded.loader.get_call_spec()[1])


def run_package(loaded: Any, tensors: list[torch.Tensor], layout: Any) -> Any:
    """Like calling `loaded`, without parsing its call specification each time."""
    return pytree.tree_unflatten(loaded.loader.boxed_run(list(tensors)), layout)


def nodes_of(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those of its subgraphs too."""
    return [node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]


def written_storages(program: Any) -> set[int]:
    """The `storage_key` of everything that an exported program changes in place."""
    written = set()
    for node in nodes_of(program.graph_module):
        for index, parameter in enumerate(getattr(getattr(node.target, "_schema", None), "arguments", ())):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = node.args[index] if index < len(node.args) else node.kwargs.get(parameter.name)
                values = [source.meta.get("val") for source in pytree.tree_leaves(given) if source is not None]
                written |= {storage_key(value) for value in values if isinstance(value, torch.Tensor)}
    return written


@contextmanager
def watch_package_runs(around: Callable[[Call], Call]) -> Iterator[None]:
    """Wrap each entry into a package, whoever loaded it."""
    require(Feature.COMPILED_CODE)
    with ExitStack() as stack:
        for runner in vars(torch._C._aoti).values():
            for name in ("run", "boxed_run"):
                if isinstance(runner, type) and name in vars(runner):
                    stack.enter_context(patch.object(runner, name, around(getattr(runner, name))))
        yield


@contextmanager
def watch_package_builds(around: Callable[[Call], Call]) -> Iterator[None]:
    require(Feature.PACKAGES)
    from torch._inductor.codecache import AotCodeCompiler

    with patch.object(AotCodeCompiler, "compile", staticmethod(around(AotCodeCompiler.compile))):
        yield


@contextmanager
def compiler_probed_meanwhile() -> Iterator[None]:
    """torch tries each vector extension on the C++ compiler, in processes of their own, and only when it needs one."""
    if not available(Feature.BUILD_SPEEDUPS):
        yield
        return
    from torch._inductor import cpu_vec_isa

    with ThreadPoolExecutor(1) as thread:
        probe = thread.submit(contextvars.copy_context().run, cpu_vec_isa.valid_vec_isa_list)
        with patch.object(cpu_vec_isa, "valid_vec_isa_list", probe.result):
            yield


def compile_without_constants(program: Any, path: Path, options: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Write a package that holds no constants, and return by name those that it must be given."""
    require(Feature.BUCKETS)
    from torch._inductor.package import package_aoti

    outside = {
        "aot_inductor.package": True,
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
    }
    # torch writes into the metadata, which must not be the global one.
    settings = {"aot_inductor.metadata": {}} | copy.deepcopy(options) | outside
    files: Any = torch._inductor.aot_compile(
        program.module(check_guards=False), *program.example_inputs, options=settings
    )
    package_aoti(str(path), [file for file in files if isinstance(file, str)])
    (weights,) = (file for file in files if not isinstance(file, str))
    constants = {}
    for name, (tensor, compiled_for) in weights.items():
        # The value may be a clone, made before tracing wrote to the buffer; the code assumes the original's strides.
        if tensor.layout == torch.strided and compiled_for.stride not in (None, tensor.stride()):
            tensor = tensor.new_empty_strided(tensor.shape, compiled_for.stride).copy_(tensor)
        constants[name] = tensor.detach()
    return constants


def forget_traced_graphs() -> None:
    """torch keeps the nodes of the last trace in a global table, and through them every weight of the model."""
    from torch.fx.experimental import proxy_tensor

    getattr(proxy_tensor, "_FAKE_TENSOR_ID_TO_PROXY_MAP_FOR_EXPORT", {}).clear()
