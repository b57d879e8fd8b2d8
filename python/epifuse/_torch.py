"""Every private name of PyTorch's that we use. If a release lacks one, it is noted, and plain PyTorch runs."""

import contextlib
import functools
import operator
import pkgutil
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as _module

missing: list[str] = []  # of those that any of our kernels needs
_missing_for_capture: list[str] = []


def _absent(*args: Any, **kwargs: Any) -> None:
    """Stands in, so that everything still imports."""


def _find(path: str, otherwise: Any = _absent, noted_in: list[str] = missing) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        noted_in.append(path.replace(":", "."))
        return otherwise


def _attribute(owner: object, name: str) -> Callable[[Any], Any]:
    if hasattr(owner, name):
        return operator.attrgetter(name)
    missing.append(f"{type(owner).__name__}.{name}")
    return _absent


def _matching(pattern: str) -> dict[str, Callable[[], Any]]:
    """Settings go by their names, since releases add to them."""
    return {name: getattr(torch._C, name) for name in dir(torch._C) if re.fullmatch(pattern, name)}


tree_leaves = _find("torch.utils._pytree:tree_leaves")
tree_map = _find("torch.utils._pytree:tree_map")
FakeTensor = _find("torch._subclasses.fake_tensor:FakeTensor")
FunctionalTensor = _find("torch._subclasses.functional_tensor:FunctionalTensor")
outside_fake_mode = _find("torch._subclasses.fake_tensor:unset_fake_temporarily")

# The dispatcher
OpOverload = _find("torch._ops:OpOverload")
OpOverloadPacket = _find("torch._ops:OpOverloadPacket")
BelowAutograd = _find("torch._C:_AutoDispatchBelowAutograd")
call_boxed = _find("torch._C:_dispatch_call_boxed")
handle_of = _attribute(torch.ops.aten.add.Tensor, "_handle")
schema_of = _attribute(torch.ops.aten.add.Tensor, "_schema")
python_kernels: set[str] = _find("torch.library:_impls", set())  # each is "namespace/operator/dispatch key"
C_LIBRARIES = ("torch._C", "torch._C._nn", "torch._C._special", "torch._C._linalg")

# Modes
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
count_function_modes = _find("torch._C:_len_torch_function_stack")
DispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
dispatch_modes = _find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
function_modes = _find("torch.overrides:_get_current_function_mode_stack")
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes")
without_function_modes = _find("torch._C:DisableTorchFunction")
DeviceContext = _find("torch.utils._device:DeviceContext")
is_jit_tracing = _find("torch._C:_is_tracing")
is_fx_tracing = _find("torch.fx._symbolic_trace:is_fx_symbolic_tracing")
are_transforms_active = _find("torch._C:_are_functorch_transforms_active")
without_transforms = _find("torch._functorch.pyfunctorch:temporarily_clear_interpreter_stack")
is_batched = _find("torch._C._functorch:is_legacy_batchedtensor")
frame_hook = _find("torch._C:_dynamo.eval_frame.get_eval_frame_callback")
is_any_autocast_on = _find("torch._C:_is_any_autocast_enabled", lambda: True)
without_autocast = _find("torch._C:_DisableAutocast")
enter_autocast = _find("torch.amp.autocast_mode:_enter_autocast")
exit_autocast = _find("torch.amp.autocast_mode:_exit_autocast")
set_grad_enabled = _find("torch._C:_set_grad_enabled")
_find("torch.autograd.forward_ad:_current_level")


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


def is_compilers_mode(mode: object) -> bool:
    return hasattr(mode, "_mode_key")


# The profiler. Unlike `record_function`, this range is no operator, which a mode would see.
is_profiling = _find("torch._C._autograd:_profiler_enabled", noted_in=[])
ProfilerRange = _find("torch._C._profiler:_RecordFunctionFast", noted_in=[], otherwise=contextlib.nullcontext)

# Autograd
top_saved_hooks = _find("torch._C._autograd:_top_saved_tensors_default_hooks")
is_graph_kept = _find("torch._C._autograd:_get_current_graph_task_keep_graph")
clear_saved_tensors = _find("torch._C:_FunctionBase.maybe_clear_saved_tensors")
CheckpointFrame = _find("torch.utils.checkpoint:_CheckpointFrame")
CHECKPOINT_MODES = tuple(_find(f"torch.utils.checkpoint:_{each}TorchDispatchMode") for each in ("Caching", "Cached"))
batch_norm_with_statistics = _find("torch:_batch_norm_impl_index")
is_view = _find("torch:Tensor._is_view")
base_of = _attribute(Tensor, "_base")
_version_of = _attribute(Tensor, "_version")
address_of = _attribute(torch.UntypedStorage, "_cdata")
# Whatever a tensor may be asked that no guard watches.
UNGUARDED_FACTS = ("storage_offset", "is_leaf", "grad_fn", "retains_grad", "_base", "_is_view", "_version")


def version_of(x: Tensor) -> int:
    return 0 if x.is_inference() else _version_of(x)


def saved_by(node: Any) -> Iterator[Any]:
    """What one of autograd's nodes holds for backward, and could still use."""
    for name in dir(node):
        if name.startswith("_saved_") or name == "saved_tensors":
            with contextlib.suppress(RuntimeError):  # it has been edited since
                yield from tree_leaves(getattr(node, name))


# CUDA
sums_in_half = _find("torch._C:_get_cublas_allow_fp16_accumulation")
copy_each = _find("torch:_foreach_copy_")
select_convolution = _find("torch._C:_select_conv_backend")
CUDNN = int(_find("torch._C:_ConvBackend.Cudnn", -1))
NATIVE_DEPTHWISE = int(_find("torch._C:_ConvBackend.CudaDepthwise2d", -1))
CUBLAS = _find("torch._C:_BlasBackend.Cublas")
BLAS_SETTINGS = _matching(
    "_get_cublas_allow_.*_reduction|_get_blas_preferred_backend|_get_sm_carveout.*|_cuda_getCublas.*WorkspaceSize"
    "|_cuda_tunableop_is_enabled"
)
_precision_of = _find("torch._C:_get_fp32_precision_getter")
# Whatever may choose another kernel for the same product or convolution.
KERNEL_SETTINGS: list[Callable[[], object]] = [
    *BLAS_SETTINGS.values(),
    sums_in_half,
    *(functools.partial(_precision_of, "cuda", each) for each in ("matmul", "conv")),
    *(
        getter
        for name, getter in _matching("_get_cudnn_(?!.*tf32).*|_get_deterministic_algorithms").items()
        if hasattr(torch._C, name.replace("_get", "_set", 1))
    ),
]
_sdp_priorities = _find("torch._C:_get_sdp_priority_order")
ATTENTION_SETTINGS = [*_matching("_get_.*_sdp_.*").values(), lambda: tuple(_sdp_priorities())]
# The nodes that Dynamo writes for `sdpa_kernel`.
SET_ATTENTION = [_find(f"torch.nn.attention:{name}", noted_in=[]) for name in ("_sdpa_kernel", "_backend_from_string")]
choose_attention = _find("torch:_fused_sdp_choice")
dropout_from = _find("torch:_fused_dropout")  # a generator of the caller's
raw_stream = _find("torch._C:_cuda_getCurrentRawStream", noted_in=missing if torch.version.cuda else [])
is_stream_capturing = _find("torch._C:_cuda_isCurrentStreamCapturing", noted_in=missing if torch.version.cuda else [])
gpu_sleep = _find("torch.cuda:_sleep", noted_in=[])  # for the benchmark alone

_is_cudnn_on = _find("torch._C:_get_cudnn_enabled")
_attends_in_half = _find("torch._C:_get_math_sdp_allow_fp16_bf16_reduction")


def attention_backends() -> tuple[bool, bool, bool]:
    """Whether each that has a kernel is on."""
    cuda = torch.backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


def spelt_out_settings() -> tuple[bool, bool]:
    """They choose the arithmetic of operators that we spell out, and Dynamo guards neither."""
    return _is_cudnn_on(), _attends_in_half()


# Replay
missing_for_replay: list[str] = []
_for_replay = functools.partial(_find, noted_in=missing_for_replay)
begin_pool = _for_replay("torch._C:_cuda_beginAllocateCurrentThreadToPool")
end_pool = _for_replay("torch._C:_cuda_endAllocateToPool")
release_pool = _for_replay("torch._C:_cuda_releasePool")
on_out_of_memory = _for_replay("torch._C:_cuda_attach_out_of_memory_observer")
extension = torch._C
DEVICE_SYNCS = list(_matching("_(cuda|accelerator)_(synchronize|synchronizeDevice|emptyCache)"))

# Modules and graphs
_example = nn.Module()
children_in = _attribute(_example, "_modules")
parameters_in = _attribute(_example, "_parameters")
buffers_in = _attribute(_example, "_buffers")
TENSOR_TABLES = ("_parameters", "_buffers")
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILED_CALL, PLAIN_CALL = "_compiled_call_impl", "_call_impl"  # a module is called through the first, if it is set
for _name in (*HOOK_TABLES, COMPILED_CALL, PLAIN_CALL):
    _attribute(_example, _name)
for _name in HOOK_TABLES:
    _find(f"torch.nn.modules.module:_global{_name}")
is_erased = _attribute(torch.fx.Graph().placeholder("x"), "_erased")
CONSTANT_MARK = "_dynamo_marked_constant"


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def validates_distributions() -> bool:
    return torch.distributions.Distribution._validate_args


# These take two seconds to import, so each is found when it is first asked for.
_FOR_CAPTURE = {
    "dynamo_config": "torch._dynamo:config",
    "dynamo_utils": "torch._dynamo:utils",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "entries_of": "torch._C:_dynamo.eval_frame._debug_get_cache_entry_list",
    "single_node_ids": "torch._dynamo.trace_rules:_allowed_callable_ids",
    "guard_helpers": "torch._dynamo.guards:_get_closure_vars",
    "guard_absence": "torch._dynamo.guards:GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT",
    "GuardManager": "torch._C:_dynamo.guards.GuardManager",
    "RootGuardManager": "torch._C:_dynamo.guards.RootGuardManager",
    "TensorGuards": "torch._C:_dynamo.guards.TensorGuards",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "RootTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "Translator": "torch._dynamo.symbolic_convert:InstructionTranslatorBase",
    "CleanupManager": "torch._dynamo.utils:CleanupManager",
    "torch_variables": "torch._dynamo.variables:torch",
    "dynamos_tracing_state": "torch._dynamo.variables.torch:tracing_state_functions",
    "Variable": "torch._dynamo.variables:VariableTracker",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "DictVariable": "torch._dynamo.variables:ConstDictVariable",
    "TupleVariable": "torch._dynamo.variables:TupleVariable",
    "TensorVariable": "torch._dynamo.variables:TensorVariable",
    "ObjectVariable": "torch._dynamo.variables:UserDefinedObjectVariable",
    "ExitVariable": "torch._dynamo.variables.ctx_manager:WithExitFunctionVariable",
    "UsersContextVariable": "torch._dynamo.variables.ctx_manager:GenericContextWrappingVariable",
    "RandomVariable": "torch._dynamo.variables.misc:RandomVariable",
    "SourcelessBuilder": "torch._dynamo.variables.builder:SourcelessBuilder",
    "variable_builder": "torch._dynamo.variables:builder",
    "choose_free_sizes": "torch._dynamo.variables.builder:_automatic_dynamic",
    "mark_static_address": "torch._dynamo:mark_static_address",
    "check_with": "torch:_check_with",
    "comptime": "torch._dynamo.comptime:comptime",
    "translator_of": "torch._dynamo.comptime:ComptimeContext._i_will_not_complain_if_bc_breaks_InstructionTranslator",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
}
# What Dynamo works out only for its logs, each with an answer that will do. A release may lack any.
FOR_DYNAMOS_LOGS = [
    ("torch._dynamo.guards", "profile_guard_manager", 0.0),
    ("torch._dynamo.symbolic_convert", "get_funcname", None),
]
_FOR_INDUCTOR = {
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "InductorBackend": "torch:_TorchCompileInductorWrapper",
}


def __getattr__(name: str) -> Any:
    if name in _FOR_INDUCTOR:
        return pkgutil.resolve_name(_FOR_INDUCTOR[name])
    if name not in _FOR_CAPTURE:
        raise AttributeError(name)
    return globals().setdefault(name, _find(_FOR_CAPTURE[name], noted_in=_missing_for_capture))


@functools.cache
def lacking_for_capture() -> str | None:
    """The names without which nothing can be captured, if this PyTorch lacks any."""
    for name in () if missing else _FOR_CAPTURE:
        __getattr__(name)
    return ", ".join(dict.fromkeys(missing + _missing_for_capture)) or None
