"""Every private name of torch's that we use. Any release may drop one, so each is looked up once, beside a safe path.

The safe paths are slower, or see less, but give right results. Some are in `private_modules.py` and
`private_modes.py`, and Triton's are in its backend's `compat.py`.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel.core.discovery import resolved


def probe(name: str, safe: Any) -> Any:
    return safe if (found := resolved(name)) is None else found


def _lacks_memory(x: Tensor) -> bool:
    """What the private tests of special tensors come to, for a kernel."""
    try:
        return x.numel() > 0 and x.data_ptr() == 0
    except RuntimeError:
        return True


# Modes and transforms. Without a way to tell, one is assumed to be active, and torch's own operators get the call.

dispatch_modes: Callable[[], int] = probe("torch:_C._len_torch_dispatch_stack", lambda: 1)
function_modes: Callable[[], list[Any]] = probe("torch.overrides:_get_current_function_mode_stack", list)
count_of_function_modes: Callable[[], int] = probe("torch:_C._len_torch_function_stack", lambda: len(function_modes()))
in_functorch: Callable[[], bool] = probe("torch:_C._are_functorch_transforms_active", lambda: True)
# These two skip the Python around the public functions. The compiler cannot trace them.
is_deterministic: Any = probe("torch:_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
is_tracing: Any = probe("torch:_C._is_tracing", resolved("torch.jit:is_tracing"))
graph_task: Callable[[], int] = probe("torch:_C._current_graph_task_id", lambda: -1)  # from 0 up, in a backward
without_function_modes: Callable[[], Any] = probe("torch:_C.DisableTorchFunction", contextlib.nullcontext)
DefaultDeviceMode: Any = probe("torch.utils._device:DeviceContext", ())
_KNOWS_FORWARD_LEVEL = probe("torch.autograd.forward_ad:_current_level", None) is not None


# Without dispatch modes nothing is recorded, and a reference is refused because its results have no float64 run.
DispatchMode: Any = probe("torch.utils._python_dispatch:TorchDispatchMode", contextlib.nullcontext)
outside_dispatch_modes: Any = probe("torch.utils._python_dispatch:_disable_current_modes", contextlib.nullcontext)


def written_arguments(operator: Any) -> dict[int, str]:
    """The positions and names of the arguments that an aten operator's schema says it writes to."""
    arguments = getattr(getattr(operator, "_schema", None), "arguments", ())
    return {i: each.name for i, each in enumerate(arguments) if each.alias_info and each.alias_info.is_write}


def in_forward_mode() -> bool:
    return not _KNOWS_FORWARD_LEVEL or torch.autograd.forward_ad._current_level >= 0


active_dispatch_modes: Callable[[], list[Any]] = probe(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list
)
without_top_dispatch_mode: Any = probe("torch.utils._python_dispatch:_pop_mode_temporarily", contextlib.nullcontext)
autograd_node: Callable[[], Any] = probe("torch:_C._current_autograd_node", lambda: None)  # whose backward is running


def named_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call of an aten operator, with every argument under its name in the schema, and defaults filled in."""
    arguments = getattr(getattr(operator, "_schema", None), "arguments", ())
    defaults = {each.name: each.default_value for each in arguments}
    return defaults | dict(zip(defaults, args)) | kwargs


def split_arguments(operator: Any, named: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The reverse. Keywords at their defaults are left out."""
    arguments = getattr(getattr(operator, "_schema", None), "arguments", ())
    keywords = [each for each in arguments if each.kwarg_only]
    given = {
        x.name: named[x.name] for x in keywords if not (x.has_default_value() and named[x.name] is x.default_value)
    }
    return tuple(named[each.name] for each in arguments if not each.kwarg_only), given


_has_kernel: Any = probe("torch:_C._dispatch_has_kernel_for_dispatch_key", lambda name, key: False)


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """What computes an operator from others, if no device has a kernel of its own for it."""
    name = operator.name()
    if operator.namespace != "aten" or not _has_kernel(name, "CompositeImplicitAutograd"):
        return None
    if any(_has_kernel(name, key) for key in ("CPU", "CUDA", "CompositeExplicitAutograd")):
        return None
    return functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)


def call_on_device(operator: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Run an operator's kernel for a device. A dispatch mode does not see this call, but sees those inside it."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def overloads_of(name: str) -> tuple[Any, ...]:
    """All that `torch.ops` offers for calling the operator `namespace::name`."""
    namespace, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), rest.partition(".")[0])
    return packet, *(getattr(packet, each) for each in packet.overloads())


# Special tensors

is_legacy_batched: Callable[[Tensor], bool] = probe("torch:_C._functorch.is_legacy_batchedtensor", _lacks_memory)
is_functorch_wrapped: Callable[[Tensor], bool] = probe("torch:_C._functorch.is_functorch_wrapped_tensor", _lacks_memory)
is_zero_tensor: Callable[[Tensor], bool] = probe("torch:Tensor._is_zerotensor", lambda x: False)
is_fake: Callable[[Tensor], bool] = probe("torch._subclasses.fake_tensor:is_fake", _lacks_memory)
lazily_negated: Callable[[Tensor], Tensor] = probe("torch:Tensor._neg_view", torch.neg)
_top_saved_hooks: Any = probe("torch:_C._autograd._top_saved_tensors_default_hooks", lambda ignoring: True)
ignoring_subclasses: Callable[[], Any] = probe("torch:_C.DisableTorchFunctionSubclass", contextlib.nullcontext)
# Takes a subclass, a shape, and a dtype and a device by keyword. Without it, logits are always made.
tensor_without_memory: Any = probe("torch:Tensor._make_wrapper_subclass", None)


def has_saved_tensor_hooks() -> bool:
    """As checkpointing and offloading set. Further ones would take their place."""
    return _top_saved_hooks(False) is not None


def version_of(x: Tensor) -> int | None:
    """How many writes autograd knows of."""
    return getattr(x, "_version", None)


def base_of(x: Tensor) -> Tensor:
    """What it is a view of, or else itself."""
    base = getattr(x, "_base", None)
    return x if base is None else base


# The compiler

guard: Callable[[Any], Any] = probe("torch:_check", bool)  # either makes the compiler guard on a symbolic condition
_TensorGuards: Any = probe("torch:_C._dynamo.guards.TensorGuards", None)
_RootGuardManager: Any = probe("torch:_C._dynamo.guards.RootGuardManager", None)
_dispatch_keys: Any = probe("torch:_C._dispatch_keys", None)


def tensors_guard(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """The compiler's check, in one C++ call, that other tensors have these ones' types, shapes, strides and flags.

    It ends the process if it is shown a nested tensor.
    """
    if _TensorGuards is None or not all(x.layout == torch.strided and not x.is_nested for x in tensors):
        return None
    shapes, strides = [list(x.shape) for x in tensors], [list(x.stride()) for x in tensors]
    check: Callable[..., bool] = _TensorGuards(*tensors, dynamic_dims_sizes=shapes, dynamic_dims_strides=strides).check
    return check if check(*tensors) else None  # it refuses one tensor in two places


def list_guard(tensors: list[Tensor]) -> Callable[[list[Any]], bool] | None:
    """The same for a list of this length, which may hold anything."""
    try:
        root = _RootGuardManager()
        for i, x in enumerate(tensors):
            keys, member = _dispatch_keys(x), root.list_getitem_manager(i, "", None, None)
            member.add_tensor_match_guard(x, list(x.shape), list(x.stride()), "", [""], None, type(x), keys)
    except (AttributeError, TypeError):
        return None

    def passes(others: list[Any]) -> bool:
        # The check raises at a nested tensor, and then leaves `__torch_function__` off. This block restores it.
        with without_function_modes():
            return root.check(others)  # type: ignore[no-any-return]

    return passes if passes(tensors) else None


def keeping_saved_buffers() -> Any:
    """A block in which a compiled backward does not overwrite what its forward saved, and so can be run twice."""
    patch = probe("torch._functorch.config:patch", None)
    return patch(donated_buffer=False) if patch else contextlib.nullcontext()


COMPILER_CONFIGS = {"dynamo": "torch._dynamo.config", "inductor": "torch._inductor.config"}


def changed_options(config: Any) -> dict[str, Any]:
    """The plain options of such a module that no longer have the value that its import gave them."""
    plain = bool | int | float | str

    def as_imported(entry: Any) -> Any:
        from_environment = getattr(entry, "env_value_default", None)
        return from_environment if isinstance(from_environment, plain) else entry.default

    assigned = ((key, x) for key, x in config._get_dict(skip_default=True).items() if key[0] != "_")
    return {key: x for key, x in assigned if isinstance(x, plain) and x != as_imported(config._config[key])}


# Operators. A caller whose operator is None has a formula for it.

fused_adam: Any = probe("torch:_fused_adam_", None)
fused_adamw: Any = probe("torch:_fused_adamw_", None)
sparse_tile: Any = probe("torch:_sparse_semi_structured_tile", None)
sparse_apply_dense: Any = probe("torch:_sparse_semi_structured_apply_dense", None)
int4_packers = {"cpu": probe("torch:_convert_weight_to_int4pack_for_cpu", None)}
int4_packers["cuda"] = probe("torch:_convert_weight_to_int4pack", None)
int4_products = {
    "cpu": probe("torch:_weight_int4pack_mm_for_cpu", None),
    "cuda": probe("torch:_weight_int4pack_mm", None),
}
zero_each: Any = probe("torch:_foreach_zero_", lambda xs: [x.zero_() for x in xs])
add_to_each: Any = probe("torch:_foreach_add_", lambda xs, number: [x.add_(number) for x in xs])
subtract_from_each: Any = probe("torch:_foreach_sub_", lambda xs, ys: [x.sub_(y) for x, y in zip(xs, ys)])
get_attention_order: Any = probe("torch:_C._get_sdp_priority_order", list)
set_attention_order: Any = probe("torch:_C._set_sdp_priority_order", id)

_set_cudnn: Any = probe("torch:_C._set_cudnn_enabled", lambda on: setattr(torch.backends.cudnn, "enabled", on))
_set_mkldnn: Any = probe("torch:_C._set_mkldnn_enabled", lambda on: setattr(torch.backends.mkldnn, "enabled", on))


def enable_libraries(cudnn: bool, mkldnn: bool) -> None:
    """Whether torch may use them. Its public switches refuse to be set once its own test helpers are imported."""
    _set_cudnn(cudnn)
    _set_mkldnn(mkldnn)


def narrow_sums_switch(dtype: torch.dtype) -> tuple[Callable[[], Any], Callable[..., None]]:
    """What reads and sets whether cuBLAS may add up split sums in a 16-bit type. The public way takes microseconds.

    In later releases the setting is a tuple that begins with that flag.
    """
    name = f"allow_{'fp16' if dtype == torch.float16 else 'bf16'}_reduced_precision_reduction"
    read = probe(f"torch:_C._get_cublas_{name}", functools.partial(getattr, torch.backends.cuda.matmul, name))
    return read, probe(f"torch:_C._set_cublas_{name}", functools.partial(setattr, torch.backends.cuda.matmul, name))


# CUDA's state, without the Python objects around it

current_gpu: Callable[[], int] = probe("torch:_C._cuda_getDevice", torch.cuda.current_device)
raw_stream: Any = probe("torch:_C._cuda_getCurrentRawStream", lambda gpu: torch.cuda.current_stream(gpu).cuda_stream)

# Nested tensors

nested_sizes: Callable[[Tensor], Tensor] = probe(
    "torch:Tensor._nested_tensor_size", lambda x: torch.tensor([each.shape for each in x.unbind()], device="cpu")
)
_nested_view: Any = probe("torch:_nested_view_from_buffer", None)
_nested_geometry: Any = probe("torch:_nested_compute_contiguous_strides_offsets", None)
_nested_strides: Any = probe("torch:Tensor._nested_tensor_strides", None)
_nested_offsets: Any = probe("torch:Tensor._nested_tensor_storage_offsets", None)


def strided_nested(values: Tensor, sizes: Tensor, like: Tensor | None) -> Tensor:
    """Sequences that lie end to end, as one tensor. `like` is a contiguous one of the same sizes, if there is one."""
    if not (_nested_view and _nested_geometry and _nested_strides and _nested_offsets):
        return torch.nested.as_nested_tensor(list(values.split(sizes[:, 0].tolist())))
    geometry = _nested_geometry(sizes) if like is None else (_nested_strides(like), _nested_offsets(like))
    return _nested_view(values.reshape(-1), sizes, *geometry)  # type: ignore[no-any-return]


def longest_sequence(jagged: Any) -> int:
    """torch remembers it. To compute it waits for the device."""
    return int(jagged._get_max_seqlen() if hasattr(jagged, "_get_max_seqlen") else jagged.offsets().diff().max())


# What has been added to torch

OPERATOR_TYPES: Any = tuple(filter(None, (probe(f"torch._ops:OpOverload{each}", None) for each in ("", "Packet"))))
python_kernels: Any = probe("torch.library:_impls", ())  # each as "namespace/operator/dispatch key"
_CUSTOM_OPERATORS: Any = probe("torch._library.custom_ops:OPDEFS", {})


class CustomOperator(NamedTuple):
    name: str
    schema: str
    function: Any
    fake: Any
    backward: Any
    save: Any


def custom_operator(value: Any) -> CustomOperator | None:
    """The parts of what `torch.library.custom_op` made, if that is what it is."""
    if not isinstance(value, torch.library.CustomOpDef):  # type: ignore[attr-defined]
        return None
    names = ("_qualname", "_schema", "_init_fn", "_abstract_fn", "_backward_fn", "_setup_context_fn")
    return CustomOperator(*(getattr(value, name) for name in names)) if hasattr(value, "_init_fn") else None


def custom_operators() -> dict[str, Any]:
    return dict(_CUSTOM_OPERATORS)


def native_names() -> dict[str, Any]:
    """What torch's C++ extension holds."""
    return vars(importlib.import_module("torch._C"))
