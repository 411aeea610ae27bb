"""Whether this torch has the private names that each feature needs. No version number is ever consulted."""

import enum
import functools
import importlib
import importlib.util
import logging
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from torchqual._util.errors import UnsupportedTorchError

log = logging.getLogger(__name__)


class Feature(enum.Enum):
    # No verdict or recipe is right without these, so their functions call `require`.
    TENSORS = "looking into tensors and operators"
    DYNAMO = "resetting dynamo and seeing through its wrappers"
    COMPILED_CODE = "watching compiled code run"
    FALLBACKS = "hearing of fallbacks to eager"
    COMPILER_SETTINGS = "reading and changing the compiler's settings"
    SWITCHES = "copying the global switches to child processes"
    CACHE_COUNTERS = "counting cache hits"
    CACHE_KEYS = "keeping the compile caches fresh"
    KERNEL_TIMERS = "counting kernel timings"
    PROFILER = "reading the profiler's events"
    PACKAGES = "building packages"
    BUCKETS = "building packages that share their weights"
    REGIONS = "compiling checkpointed regions"
    # These only save time or add detail, so their functions ask `available`.
    AUTOTUNE_REUSE = "autotune reuse"
    BUILD_SPEEDUPS = "compiling ahead in Inductor's workers"
    DROPPED_CANDIDATES = "noting dropped autotune candidates"
    BISECTOR = "naming the faulty subsystem with torch's bisector"
    CPU_KERNELS = "raising an exception for an index out of range in torch.compile's CPU kernels"
    KERNEL_MAPS = "judging kernels"
    SLOWDOWNS = "explaining graph breaks, recompiles and refused CUDA graphs"
    HEADERS = "starting cold without precompiled headers"
    UNALIGNED_INPUTS = "calling a package on tiny inputs without aligning them"
    DIRECT_LOADER = "loading a package without a probe of the C++ compiler"


@dataclass(frozen=True)
class Need:
    """What is needed of one of torch's modules."""

    module: str
    names: str = ""
    """Its attributes, with dots for nested ones and spaces between them."""
    words: tuple[str, ...] = ()
    """What its source must mention: the attributes of instances, the keys of counters, and log messages."""

    def missing(self) -> Iterator[str]:
        yield from (f"{self.module}.{name}" for name in self.names.split() if not _exists(self.module, name))
        source = _source(self.module) if self.words else ""
        yield from (f"{word!r} in {self.module}" for word in self.words if word not in source)


_AUTOTUNER = "torch._inductor.runtime.triton_heuristics"
_AUTOGRAD_CACHE = "torch._functorch._aot_autograd.autograd_cache"
_CODE_CACHE = "torch._inductor.codecache"
_COUNTERS = Need("torch._dynamo.utils", "counters")
_TREES = Need("torch.utils._pytree", "SUPPORTED_NODES tree_leaves tree_map tree_unflatten treespec_loads")
_WRAPPERS = ("_torchdynamo_orig_callable", "_torchdynamo_disable", "_torchdynamo_wrapper_id", "_orig_mod")
NATIVE_OVERRIDES = Need(
    "torch._native.registry",
    "deregister_op_overrides reenable_op_overrides "
    "_filter_state._dsl_names _filter_state._op_symbols _filter_state._dispatch_keys",
)
"""Needed only of a torch that has `torch.backends.python_native`."""

NEEDS: dict[Feature, tuple[Need, ...]] = {
    Feature.TENSORS: (
        Need("torch", "_C._current_graph_task_id"),
        _TREES,
        Need("torch", "Tensor._version UntypedStorage._cdata"),
        Need("torch._decomp", "decomposition_table"),
        Need("torch.nn.modules.conv", "_ConvNd"),
        Need("torch.nn", "Module._register_load_state_dict_pre_hook"),
        Need(
            "torch.nn.modules.module",
            words=("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"),
        ),
        Need("torch._ops", "OpOverload OpOverloadPacket", ("_schema",)),
        Need("torch.utils._python_dispatch", "TorchDispatchMode"),
    ),
    Feature.DYNAMO: (
        Need("torch._dynamo", "OptimizedModule maybe_mark_dynamic reset"),
        Need("torch._dynamo.config", "patch recompile_limit accumulated_recompile_limit"),
        Need("torch._dynamo.config", "fail_on_recompile_limit_hit suppress_errors"),
        Need("torch._dynamo.eval_frame", words=_WRAPPERS),
        Need("torch.nn", "Module._compiled_call_impl"),
    ),
    Feature.COMPILED_CODE: (
        Need("torch", "_C._aoti.AOTIModelPackageLoader.boxed_run"),
        Need("torch._dynamo.output_graph", "OutputGraph.call_user_compiler", ("co_fields",)),
        Need("torch._inductor.output_code", "CompiledFxGraph"),
    ),
    Feature.FALLBACKS: (
        _COUNTERS,
        Need("torch._dynamo.convert_frame", words=("hit config.", "format_error_msg")),
        Need("torch._dynamo.exc", words=("WON'T CONVERT",)),
        Need("torch._dynamo.symbolic_convert", words=('add_to_stats("graph_break")',)),
        Need("torch._dynamo.output_graph", words=('"unique_graphs"',)),
    ),
    Feature.COMPILER_SETTINGS: (
        Need("torch._inductor", "list_mode_options"),
        Need("torch._inductor.config", "_config _get_dict patch save_config_portable triton.cudagraphs"),
        Need("torch._inductor.comms", "decide_global_ordering_of_comms"),
        Need("torch._inductor.decomposition", "decompositions"),
        Need("torch._inductor.dependencies", "WeakDep"),
        Need("torch._inductor.fx_passes.post_grad", "reorder_for_locality"),
        Need("torch._inductor.graph", "make_fallback", ("warn=False",)),
        Need("torch._inductor.runtime.cache_dir_utils", "cache_dir"),
    ),
    Feature.SWITCHES: (
        Need("torch", "_C._get_fp32_precision_getter _C._set_fp32_precision_setter _C._set_cudnn_allow_tf32"),
        # One of each family that is found by its name.
        Need("torch", "_C._get_cudnn_enabled _C._set_cudnn_enabled _C._get_mkldnn_enabled _C._set_mkldnn_enabled"),
        Need("torch", "_C._get_cublas_allow_fp16_accumulation _C._set_cublas_allow_fp16_accumulation"),
        Need("torch", "_C._get_flash_sdp_enabled _C._set_sdp_use_flash"),
    ),
    Feature.CACHE_COUNTERS: (
        _COUNTERS,
        Need(_CODE_CACHE, words=("fxgraph_cache_hit", "fxgraph_cache_miss", "fxgraph_cache_bypass", "Bypassing")),
        Need(
            _AUTOGRAD_CACHE, words=("autograd_cache_hit", "autograd_cache_miss", "autograd_cache_bypass", "Bypassing")
        ),
    ),
    Feature.CACHE_KEYS: (
        Need(_CODE_CACHE, "BypassFxGraphCache FxGraphHashDetails torch_key"),
        Need(_AUTOGRAD_CACHE, words=("Details(FxGraphHashDetails)",)),
        Need("torch", "_C._dispatch_dump _C._dispatch_get_all_op_names _C._VariableFunctions library._impls"),
        Need("torch._decomp", "global_decomposition_table"),
        Need("torch._ops", "OpOverload OpOverloadPacket", ("py_kernels", "loaded_libraries")),
        Need("torch._inductor.codegen.common", words=("device_codegens",)),
        Need("torch._inductor.decomposition", "decompositions"),
        Need("torch._inductor.lowering", words=("\nlowerings",)),
        Need("torch._inductor.pattern_matcher", words=("PatternMatcherPass", "extra_check", "replace_fn")),
    ),
    Feature.KERNEL_TIMERS: (
        Need("torch._inductor.runtime.benchmarking", "Benchmarker.benchmark Benchmarker.benchmark_gpu"),
        Need(_AUTOTUNER, "CachingAutotuner.bench"),
    ),
    Feature.PROFILER: (
        Need("torch.autograd.profiler", words=("kineto_results", "start_ns()", "end_ns()", "nbytes()")),
        Need("torch._dynamo.utils", words=("(dynamo_timed)",)),
    ),
    Feature.PACKAGES: (
        Need("torch", "_C._aoti.AOTIModelPackageLoader.get_call_spec"),
        Need("torch._inductor", "aoti_compile_and_package aoti_load_package"),
        Need(_CODE_CACHE, "AotCodeCompiler.compile"),
        Need("torch", "_C._DisableAutocast _C._DisableTorchDispatch _C.DisableTorchFunction _C._SchemaInfo"),
        Need("torch.export.exported_program", "_get_shape_env"),
        Need("torch.fx.experimental.symbolic_shapes", words=("self.backed_var_to_val", "self.guards")),
        Need("torch.utils._sympy.printers", "PythonPrinter._helper_sqrt"),
        Need("torch.utils._sympy.value_ranges", "bound_sympy"),
    ),
    Feature.CPU_KERNELS: (Need(_CODE_CACHE, "CppCodeCache.load_async"),),
    Feature.BUCKETS: (
        Need("torch._inductor", "aot_compile"),
        Need("torch._inductor.config", "aot_inductor.package_constants_on_disk_format"),
        Need("torch._inductor.package", "package_aoti"),
    ),
    Feature.REGIONS: (
        Need("torch", "_C._autograd._top_saved_tensors_default_hooks _C._current_graph_task_id"),
        Need("torch._C._dynamo.guards", "set_is_in_mode_without_ignore_compile_internals"),
        Need("torch.utils._python_dispatch", "_get_current_dispatch_mode_stack TorchDispatchMode.is_infra_mode"),
        Need("torch.utils._python_dispatch", "TorchDispatchMode.ignore_compile_internals"),
        Need("torch._dynamo", "run eval_frame._debug_get_cache_entry_list eval_frame.reset_code"),
        Need("torch._dynamo.config", "skip_fsdp_guards specialize_float"),
        Need("torch.distributed.algorithms._checkpoint.checkpoint_wrapper", "CheckpointWrapper"),
        Need("torch.fx.experimental._config", "patch use_duck_shape"),
        Need("torch.nn.modules.module", words=("_modules",)),
        Need("torch.utils.checkpoint", "_StopRecomputationError", ("target_frame_ref", "recompute_fn")),
    ),
    Feature.AUTOTUNE_REUSE: (
        Need(_AUTOTUNER, "CachingAutotuner.autotune_to_one_config CachingAutotuner._coordinate_descent_tuning"),
        Need(_AUTOTUNER, "CachingAutotuner._precompile_config hash_configs"),
        Need(_AUTOTUNER, words=("self.launchers", "self.save_cache_hook", "self.inductor_meta", "self.filename")),
        Need(_AUTOTUNER, words=("self.custom_kernel", "self.lock", "_reload_kernel", "found_by_coordesc")),
        Need(_CODE_CACHE, "get_path"),
        Need("torch._inductor.runtime.autotune_cache", "AutotuneCache.create AutotuneCache.save AutotuneCache._read"),
        Need("torch._inductor.runtime.compile_tasks", "_set_triton_ptxas_path"),
    ),
    Feature.BUILD_SPEEDUPS: (
        Need(_AUTOTUNER, "CachingAutotuner.run CachingAutotuner._dynamic_scale_rblock"),
        Need(_AUTOTUNER, "CachingAutotuner._make_launchers", ("self.compile_results", "self.coordesc_tuner")),
        Need(_CODE_CACHE, "PyCodeCache.load_by_key_path"),
        Need("torch._inductor.async_compile", "AsyncCompile.process_pool AsyncCompile.use_process_pool"),
        Need("torch._inductor.async_compile", "shutdown_compile_workers"),
        Need("torch._inductor.codegen.wrapper", words=("PythonWrapperCodegen", "generate_and_run_autotune_block")),
        Need("torch._inductor.runtime.triton_helpers", "set_driver_to_gpu"),
        Need("torch._inductor.compile_worker.subproc_pool", "SubprocPool", ("self.process ",)),
        Need("torch._inductor.cpu_vec_isa", "valid_vec_isa_list"),
        Need("torch._inductor.runtime.coordinate_descent_tuner", "CoordescTuner.autotune CoordescTuner.compare_config"),
    ),
    Feature.KERNEL_MAPS: (
        Need("torch", "_C._aoti.alloc_tensor_by_stealing_from_void_ptr"),
        Need("torch._inductor.codegen.wrapper", "KernelCallLine", ("self.freed", "self.lines", "self.comment")),
        Need("torch._inductor.compile_fx", "_recursive_joint_graph_passes _recursive_post_grad_passes"),
        Need("torch._inductor.graph", "GraphLowering.codegen GraphLowering.run_node GraphLowering.try_get_buffer"),
        Need("torch._inductor.graph", words=("self.graph_input_names", "graph_inputs_original", "self.fx_wrapper")),
        Need("torch._inductor.ir", "ExternKernel.copy_input MutableBox MutationLayoutSHOULDREMOVE MultiOutput"),
        Need(
            "torch._inductor.ir",
            "DonatedBuffer AssertScalar DynamicScalar DynamicSelectStorageOffset Buffer.get_defining_op",
        ),
        Need("torch._inductor.output_code", "CompiledFxGraph.post_compile", ("self.source_code",)),
        Need(
            "torch._inductor.ir", "ComputedBuffer ConstantBuffer ExternKernelAlloc IRNode Layout Loops TemplateBuffer"
        ),
        Need("torch._inductor.config", "freezing aot_inductor.allow_stack_allocation"),
        Need("torch._inductor.virtualized", "V.graph"),
        Need("torch._inductor.scheduler", "Scheduler.enter_context Scheduler.free_buffers"),
        Need("torch._inductor.scheduler", words=("self.completed_operations", "self.current_node", "self.name_to_buf")),
        Need("torch._inductor.utils", "clone_preserve_strides"),
        Need("torch.fx.node", "_get_qualified_name"),
        Need("torch.utils._mode_utils", "no_dispatch"),
    ),
    Feature.SLOWDOWNS: (
        Need("torch._dynamo.symbolic_convert", "InstructionTranslatorBase.log_graph_break", ("exc.logged", "exc=exc")),
        Need("torch._dynamo.convert_frame", "get_and_maybe_log_recompilation_reasons"),
        Need("torch._inductor.config", "triton.cudagraphs"),
        Need("torch._inductor.cudagraph_utils", words=('(__name__, "cudagraphs")', "cudagraph_fail_reasons")),
        Need("torch._inductor.output_code", "CompiledFxGraph.post_compile", ("self.disabled_cudagraphs_reason",)),
        Need("torch._inductor.output_code", words=("self.cudagraph_info", "self.partition_maps", "self.device_types")),
        Need(_CODE_CACHE, "PyCodeCache.modules"),
    ),
    Feature.DROPPED_CANDIDATES: (Need("torch._inductor.select_algorithm", words=("as failed due to timeout",)),),
    Feature.BISECTOR: (Need("torch._inductor.compiler_bisector", "CompilerBisector.do_bisect"),),
    Feature.HEADERS: (Need(_CODE_CACHE, "_HEADER_DIR _HEADER_LOCK_DIR"),),
    Feature.UNALIGNED_INPUTS: (
        Need("torch._inductor.compile_fx", "should_assume_input_aligned"),
        Need("torch._inductor.graph", "should_assume_input_aligned"),
        Need("torch._inductor.utils", "should_assume_input_aligned"),
    ),
    Feature.DIRECT_LOADER: (
        Need("torch", "_C._aoti.AOTIModelPackageLoader"),
        Need("torch.export.pt2_archive._package", "AOTICompiledModel"),
    ),
}


def lacking() -> dict[Feature, tuple[str, ...]]:
    """Each feature that this torch cannot support, with the names that it lacks. It imports most of the compiler."""
    return {feature: names for feature in Feature if (names := missing(feature))}


@functools.cache
def missing(feature: Feature) -> tuple[str, ...]:
    return tuple(name for need in NEEDS[feature] for name in need.missing())


def require(feature: Feature) -> None:
    if missing(feature):
        raise UnsupportedTorchError(f"{shortfall(feature)}; upgrade torchqual, or use a torch that it supports")


@functools.cache
def available(feature: Feature) -> bool:
    """Warns, once in a process, if it is not."""
    if missing(feature):
        log.warning("%s, so torchqual does without it", shortfall(feature))
    return not missing(feature)


def shortfall(feature: Feature) -> str:
    return f"torch {torch.__version__} lacks {', '.join(missing(feature))}, which {feature.value} needs"


def _exists(module: str, name: str) -> bool:
    try:
        operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        return False
    return True


def _source(module: str) -> str:
    try:
        spec = importlib.util.find_spec(module)
    except ImportError:
        return ""
    return Path(spec.origin).read_text(encoding="utf-8") if spec and spec.origin else ""
