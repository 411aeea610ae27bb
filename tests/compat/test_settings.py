"""Every global switch that changes results is read, carried to another process, and set again."""

import inspect
import json
import pickle
import re
import warnings
from contextlib import suppress

import pytest
import torch
from torch import backends, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchqual import Example
from torchqual._compat.settings import apply_settings, read_settings, uses_tf32, without_tf32
from torchqual.recipes.packages.aoti import export_program, package_key

pytestmark = pytest.mark.internals


@pytest.fixture(autouse=True)
def defaults():
    before = read_settings()
    yield before
    apply_settings(before)
    assert read_settings() == before


TF32_CHANGES = [
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.matmul.allow_tf32 = False",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('high'); backends.cuda.matmul.fp32_precision = 'ieee'",
    "backends.cuda.matmul.allow_tf32 = True",
    "backends.cudnn.allow_tf32 = False",
    "backends.cudnn.allow_tf32 = False; backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'bf16'",
    "backends.fp32_precision = 'ieee'",
    "backends.cudnn.fp32_precision = 'tf32'",
    "backends.cuda.matmul.fp32_precision = 'tf32'",
    "backends.cudnn.conv.fp32_precision = 'ieee'",
    "backends.cudnn.rnn.fp32_precision = 'ieee'",
    "backends.mkldnn.conv.fp32_precision = 'bf16'",
    "backends.mkldnn.rnn.fp32_precision = 'bf16'",
]
OTHER_CHANGES = [
    "backends.cuda.matmul.allow_fp16_accumulation = True",
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)",
    "backends.cuda.enable_flash_sdp(False)",
    "backends.cuda.enable_mem_efficient_sdp(False)",
    "backends.cuda.enable_math_sdp(False)",
    "backends.cuda.enable_cudnn_sdp(False)",
    "backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)",
    "backends.cudnn.enabled = False",
    "backends.mkldnn.enabled = False",
    "backends.mha.set_fastpath_enabled(False)",
    "backends.nnpack.set_flags(False)",
    "backends.quantized.engine = 'qnnpack'",
    "torch.use_deterministic_algorithms(True, warn_only=True)",
    "torch.utils.deterministic.fill_uninitialized_memory = False",
    "torch.set_default_dtype(torch.float64)",
    "torch.set_flush_denormal(True)",
    "torch.set_num_threads(torch.get_num_threads() + 1)",
]
if hasattr(backends, "python_native"):
    OTHER_CHANGES.append("backends.python_native.disable_operations('bmm')")
if backends.cuda.is_built():
    OTHER_CHANGES.append("backends.cuda.preferred_blas_library('cublaslt')")


def as_torch_tells_it():
    """Without the code under test. A read that raises is a state too."""
    reads = [torch.get_float32_matmul_precision, torch._C._get_cublas_allow_tf32, torch._C._get_cudnn_allow_tf32]
    told = [scope.fp32_precision for scope in (backends, backends.cudnn, backends.mkldnn, *operator_scopes())]
    for read in reads:
        told.append("raises")
        with suppress(RuntimeError):
            told[-1] = read()
    return told


def operator_scopes():
    cpu = backends.mkldnn
    return backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, cpu.matmul, cpu.conv, cpu.rnn


@pytest.mark.parametrize("change", TF32_CHANGES + OTHER_CHANGES)
def test_a_change_is_seen_and_made_again_from_json(change, defaults):
    at_first = as_torch_tells_it()
    exec(change)
    changed, told = read_settings(), as_torch_tells_it()
    assert changed != defaults
    apply_settings(defaults)
    assert (read_settings(), as_torch_tells_it()) == (defaults, at_first)
    apply_settings(json.loads(json.dumps(changed)))
    assert (repr(read_settings()), as_torch_tells_it()) == (repr(pickle.loads(pickle.dumps(changed))), told)


def test_the_order_of_attention_backends_is_carried(defaults):
    order = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION]
    with sdpa_kernel(order, set_priority=True):
        inside = read_settings()
    apply_settings(inside)
    assert torch._C._get_sdp_priority_order()[:2] == [int(backend) for backend in order]
    assert not backends.cuda.cudnn_sdp_enabled()


# Setters in torch._C that are no global choice of arithmetic.
PER_OBJECT = "conj|neg|tensor_metadata|storage_.*|.*mutable_data_ptr|generator_metaclass"
PER_THREAD_STATE = (
    "(fwd_)?grad_enabled|dispatch_mode|.*torch_function.*|meta_in_tls_.*|only_lift_cpu_tensors|tracing_state|"
    "value_trace|view_replay_enabled|multithreading_enabled|graph_exec_group|cached_tensors_enabled|dtensor_.*"
)
CHECKS_AND_PLUMBING = (
    "autograd_fallback_mode|backcompat_.*|check_sparse_.*|warn.*|print_stack_.*|thread_name|worker_.*|"
    "should_use_format_.*|default_mobile_cpu_allocator|graph_executor_optimize|grad_layout_enforcement_enabled|"
    "override_stale_capture_stream"
)
UNDER_ANOTHER_NAME = {
    "cublas_allow_tf32": "float32_matmul_precision",
    "default_tensor_type": "default_dtype",
    "deterministic_algorithms": "deterministic",
    "fp32_precision_setter": "fp32_precision.cuda.conv",
}


def test_each_of_torchs_setters_is_carried_or_known_not_to_matter(defaults):
    setters = [name.removeprefix("_set_") for name in dir(torch._C) if name.startswith("_set_")]
    harmless = re.compile(f"{PER_OBJECT}|{PER_THREAD_STATE}|{CHECKS_AND_PLUMBING}")
    wanted = {UNDER_ANOTHER_NAME.get(name, name) for name in setters if not harmless.fullmatch(name)}
    assert len(wanted) > 25
    assert wanted - defaults.keys() == set()


def public_flags():
    """The settable attributes of torch.backends' modules, and of cuBLAS, whose names are only in its code."""
    for module in vars(backends.m).values():
        if inspect.ismodule(module):
            kinds = vars(type(module)).items()
            yield from ((module, name) for name, kind in kinds if isinstance(kind, backends.ContextProp))
    names = re.findall(r'name == "(\w+)"', inspect.getsource(type(backends.cuda.matmul).__setattr__))
    yield from ((backends.cuda.matmul, name) for name in names)


def test_each_public_flag_of_torch_backends_is_carried(defaults):
    flags = [(owner, name) for owner, name in public_flags() if isinstance(getattr(owner, name), bool)]
    assert len(flags) > 10
    for owner, name in flags:
        flipped = not getattr(owner, name)
        with warnings.catch_warnings(action="ignore"):
            setattr(owner, name, flipped)
        changed = read_settings()
        apply_settings(defaults)
        assert getattr(owner, name) != flipped, name
        apply_settings(changed)
        assert getattr(owner, name) == flipped, name
        apply_settings(defaults)


@pytest.mark.parametrize("change", ["pass", *TF32_CHANGES])
def test_without_tf32_both_interfaces_can_be_read_and_say_so(change):
    exec(change)
    before = as_torch_tells_it()
    with without_tf32():
        with backends.cudnn.flags(enabled=False), backends.mkldnn.flags(enabled=True, allow_tf32=None):
            pass
        assert as_torch_tells_it()[-3:] == ["highest", False, False]
        assert {scope.fp32_precision for scope in operator_scopes()} <= {"ieee", "none"}
        assert not uses_tf32(torch.device("cuda"), convolutions=True)
    assert as_torch_tells_it() == before


def test_a_packages_key_holds_the_switches():
    program, description = export_program(nn.Linear(4, 4), Example((torch.ones(2, 4),)), None)
    keys = [package_key(program, description, {}, torch.device("cpu"))]
    for change in OTHER_CHANGES[:10]:
        exec(change)
        keys.append(package_key(program, description, {}, torch.device("cpu")))
    assert len(set(keys)) == len(keys)
