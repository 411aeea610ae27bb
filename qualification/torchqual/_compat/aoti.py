"""AOTInductor and torch.export."""

import contextvars
import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from torchqual._compat.probe import Feature, available, require
from torchqual._compat.tensors import pytree, storage_key

Call = Callable[..., Any]


def compile_package(program: Any, path: Path, options: Mapping[str, object]) -> None:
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


def free_attached(tensors: list[torch.Tensor]) -> None:
    """torch never lets go of a tensor that a package was pointed at, so its memory is taken from it."""
    # The garbage collector may call this in the middle of a trace.
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for tensor in tensors:
            tensor.set_()  # type: ignore[call-overload]


def without_autocast() -> AbstractContextManager[None]:
    """For every device type at once, and far quicker than `torch.autocast(enabled=False)`."""
    return torch._C._DisableAutocast()


def nodes_of(graph: torch.fx.GraphModule) -> list[torch.fx.Node]:
    """Those of its subgraphs too."""
    return [node for each in graph.modules() if isinstance(each, torch.fx.GraphModule) for node in each.graph.nodes]


def written_storages(program: Any) -> set[int]:
    """The `storage_key` of everything that an exported program changes in place."""
    require(Feature.PACKAGES)
    written = set()
    for node in nodes_of(program.graph_module):
        if not isinstance(node.target, torch._ops.OpOverload):
            continue
        schema = node.target._schema
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | node.kwargs
        # The schema alone does not say that a batch norm in training writes to its statistics.
        facts = torch._C._SchemaInfo(schema)
        facts.add_argument_values({name: value for name, value in given.items() if isinstance(value, bool)})
        for name, argument in given.items():
            if facts.is_mutable(name):
                sources = [source for source in pytree.tree_leaves(argument) if isinstance(source, torch.fx.Node)]
                values = [source.meta.get("val") for source in sources]
                written |= {storage_key(value) for value in values if isinstance(value, torch.Tensor)}
    return written


def written_constants(program: Any) -> list[str]:
    """The names of the parameters, buffers and tensor attributes that an exported program changes in place."""
    written = written_storages(program)
    inputs = zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
    traced = {spec.target: node.meta.get("val") for node, spec in inputs if spec.target is not None}
    return [name for name, value in traced.items() if isinstance(value, torch.Tensor) and storage_key(value) in written]


def assumed_conditions(program: Any, symbols: Collection[str]) -> tuple[str, ...]:
    """What export assumed of the sizes named `symbols`, where their ranges do not imply it, as Python expressions.

    AOTInductor compiles without these.
    """
    require(Feature.PACKAGES)
    import sympy
    from torch.export.exported_program import _get_shape_env
    from torch.utils._sympy.printers import PythonPrinter
    from torch.utils._sympy.value_ranges import bound_sympy

    class Printer(PythonPrinter):
        def _helper_sqrt(self, expression: Any) -> str:
            return f"math.sqrt({self._print(expression)})"

    if not symbols:
        return ()
    shapes = _get_shape_env(program.graph_module)
    ranges = {symbol: span for symbol, span in program.range_constraints.items() if symbol.is_Symbol}
    conditions = []
    for guard in shapes.guards:
        condition = shapes.replace(guard.expr)
        # Any other symbol stands for something that a call cannot vary, such as a weight's size.
        fixed = [symbol for symbol in condition.free_symbols if symbol.name not in symbols]
        condition = condition.xreplace({symbol: shapes.backed_var_to_val.get(symbol, symbol) for symbol in fixed})
        try:
            implied = bound_sympy(condition, ranges).lower == sympy.true
        except (AssertionError, AttributeError, KeyError, TypeError):  # an operator that has no rule for ranges
            implied = False
        if not implied:
            conditions.append(Printer().doprint(condition))
    return tuple(dict.fromkeys(conditions))


@contextmanager
def rewriting_package_source(rewrite: Callable[[str], str]) -> Iterator[None]:
    """Pass the C++ of each package through `rewrite` on its way to the compiler."""

    def around(compile_source: Call) -> Call:
        def rewritten(graph: Any, wrapper_code: str, kernel_code: str, *args: Any, **kwargs: Any) -> Any:
            return compile_source(graph, rewrite(wrapper_code), rewrite(kernel_code), *args, **kwargs)

        return rewritten

    with watch_package_builds(around):
        yield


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


@contextmanager
def assuming_no_alignment(of: Callable[[torch.Tensor], bool]) -> Iterator[None]:
    """A GPU package checks each other input's address in every call, and copies the input if that is odd."""
    if not available(Feature.UNALIGNED_INPUTS):
        yield
        return
    from torch._inductor import compile_fx, graph, utils

    def aligned(example: torch.Tensor) -> bool:
        return not of(example) and utils.should_assume_input_aligned(example)

    with (
        patch.object(compile_fx, "should_assume_input_aligned", aligned),
        patch.object(graph, "should_assume_input_aligned", aligned),
    ):
        yield


def compile_without_constants(program: Any, path: Path, options: Mapping[str, object]) -> dict[str, torch.Tensor]:
    """Write a package that holds no constants, and return by name those that it must be given."""
    require(Feature.BUCKETS)
    from torch._inductor.package import package_aoti

    outside = {
        "aot_inductor.package": True,
        "aot_inductor.package_constants_in_so": False,
        "aot_inductor.package_constants_on_disk_format": "pickle_weights",
    }
    # torch writes into the metadata, which must not be the global one.
    settings = {"aot_inductor.metadata": {}} | copy.deepcopy(dict(options)) | outside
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
