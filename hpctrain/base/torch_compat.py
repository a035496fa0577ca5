"""The only module that uses private names of torch and Horovod.

Where the name is only a faster way, a release that lacks it gets the public way.
"""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from inspect import unwrap
from types import GeneratorType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
Hooks = dict[int, Callable[[Tensor], Tensor | None]]
BatchNorm = nn.modules.batchnorm._BatchNorm  # of any number of axes
RunningNorm = nn.modules.batchnorm._NormBase  # BatchNorm or InstanceNorm

# By this attribute, a fused optimizer offers GradScaler to unscale the gradients itself.
OFFER_TO_UNSCALE = "_step_supports_amp_scaling"
_COMPILED_MODULE = "_orig_mod"
_SUM = 2  # as a loss's reduction


class LeanOptimizer(Optimizer):
    """A base for optimizers that start fast.

    The methods of torch's Optimizer import its compiler on first use, which takes as long again
    as importing torch, and wrap each step in profiler hooks. These are the same, unwrapped.
    """

    add_param_group = unwrap(Optimizer.add_param_group)
    state_dict = unwrap(Optimizer.state_dict)
    load_state_dict = unwrap(Optimizer.load_state_dict)

    def _patch_step_function(self) -> None:
        self._zero_grad_profile_name = type(self).__name__


def native_library() -> str:
    """Return the file through which the symbols of torch and of its own libraries are found."""
    return torch._C.__file__


def fused_adam_kernel(decoupled: bool) -> Callable[..., None] | None:
    """Return the fused kernel of AdamW or Adam, or None if this torch lacks it."""
    return getattr(torch, "_fused_adamw_" if decoupled else "_fused_adam_", None)


def onednn_linear() -> Callable[[Tensor, Tensor, Tensor | None], Tensor] | None:
    """Return a `functional.linear` that runs on oneDNN, or None if this torch lacks it."""
    if (kernel := getattr(torch.ops.mkldnn, "_linear_pointwise", None)) is None:
        return None
    return lambda values, weight, bias: kernel.default(values, weight, bias, "none", [], "")


def activation_slopes() -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
    """Return each activation's backward function, which takes the gradient and the output."""
    aten = torch.ops.aten
    # Each operator's `_op` is its kernel, without the Python call around it.
    threshold, tanh, sigmoid = (
        getattr(operator.default, "_op", operator.default)
        for operator in (aten.threshold_backward, aten.tanh_backward, aten.sigmoid_backward)
    )
    return {
        "relu": lambda slope, value: threshold(slope, value, 0),
        "tanh": tanh,
        "sigmoid": sigmoid,
    }


def summed_squared_error(output: Tensor, target: Tensor) -> Tensor:
    """Compute a summed `mse_loss` of equal shapes, without the Python that doubles its cost."""
    return torch.ops.aten.mse_loss.default(output, target, _SUM)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    with torch.no_grad():
        if targets and hasattr(torch, "_foreach_copy_"):
            torch._foreach_copy_(targets, sources)
        else:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)


def add_each(targets: list[Tensor], sources: list[Tensor], factor: float) -> None:
    if targets and hasattr(torch, "_foreach_add_"):
        torch._foreach_add_(targets, sources, alpha=factor)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.add_(source, alpha=factor)


def map_tensors(change: Callable[[Tensor], Tensor], structure: T) -> T:
    """Apply `change` to each tensor in nested tuples, lists and dicts."""
    return tree_map_only(Tensor, change, structure)


def leaves_of(structure: object) -> list[object]:
    """Return all that nested tuples, lists and dicts hold."""
    return tree_leaves(structure)


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def own_buffers(module: nn.Module) -> Mapping[str, Tensor]:
    """Return a module's own buffers, faster than its attributes give them."""
    return module.__dict__.get("_buffers") or dict(module.named_buffers(recurse=False))


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the dict in which the module registers its buffers, and not a copy."""
    return module._buffers


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Return a module's own persistent buffers, including those that are None."""
    passing = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in passing}


def module_behind(named_parameters: object) -> nn.Module | None:
    """Return the module that made this `named_parameters()` generator, if it is unstarted."""
    if not (isinstance(named_parameters, GeneratorType) and named_parameters.gi_frame):
        return None
    if named_parameters.gi_code.co_name != "named_parameters":
        return None
    module = named_parameters.gi_frame.f_locals.get("self")
    return module if isinstance(module, nn.Module) else None


def gradient_hooks(parameter: Tensor) -> tuple[Hooks, Hooks]:
    """Return the live dicts of the hooks that run before and after `.grad` is set."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}


def with_gradient_hooks(parameters: Iterable[Tensor]) -> list[Tensor]:
    with past_subclasses():
        return [p for p in parameters if p._backward_hooks or p._post_accumulate_grad_hooks]


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def has_own_step(optimizer: Optimizer) -> bool:
    """Return whether anything but one of torch's schedulers has replaced the `step` method."""
    if (step := vars(optimizer).get("step")) is None:
        return False
    is_of_a_scheduler = getattr(step, "_wrapped_by_lr_sched", False)
    return not (is_of_a_scheduler and step.__wrapped__ is type(optimizer).step)


def past_subclasses() -> AbstractContextManager[object]:
    """Return a context in which no tensor's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def outside_transforms() -> AbstractContextManager[object]:
    """Return a context that allows in-place changes even under torch.func's grad or vmap."""
    return torch._C._DisableFuncTorch()


def has_compiled() -> bool:
    """Return whether torch.compile has been run on anything in this process."""
    compiler = sys.modules.get("torch._dynamo.convert_frame")
    return compiler is not None and bool(getattr(compiler, "FRAME_COUNTER", True))


def compile_graph(
    graph: torch.fx.GraphModule, examples: list[Any], options: dict[str, Any]
) -> Callable[..., Any]:
    """Do what torch.compile's default backend does."""
    from torch._inductor import compile as by_inductor

    return by_inductor(graph, examples, options)


def is_of_the_compiler(error: Exception) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


@contextmanager
def widening_under_autocast(prefixes: tuple[str, ...], device: torch.device) -> Iterator[None]:
    """Make the device's autocast run in float32 those operators of the CPU's list that it lacks.

    Only names that begin with one of `prefixes` count. A `TorchFunctionMode` would slow all other
    operators, and miss the calls that activation checkpointing repeats.
    """
    keys = str(torch._C._dispatch_keys(torch.empty(0, device=device)))
    (key,) = re.findall(r"Autocast\w+", keys)
    autocast = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

    def widened(values: Tensor) -> Tensor:
        return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values

    def in_float32(operator: Any, *arguments: object, **keywords: object) -> object:
        with torch._C._ExcludeDispatchKeyGuard(autocast):
            return operator(*map_tensors(widened, arguments), **map_tensors(widened, keywords))

    listed = torch._C._dispatch_get_registrations_for_dispatch_key
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in set(listed("AutocastCPU")) - set(listed(key)):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            if packet.startswith(prefixes):
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(operator, partial(in_float32, operator), key)
        yield


def uncompiled_calls() -> AbstractContextManager[object]:
    """Return a context in which compiled code runs eagerly, so new shapes compile nothing."""
    if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
        return torch.compiler.set_stance("force_eager")
    return nullcontext()


def call_hooks(modules: Iterable[nn.Module]) -> list[Mapping[int, object]]:
    """Return the live dicts of all hooks, global ones too, that these modules' calls run."""
    names = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    tables = [getattr(torch.nn.modules.module, f"_global_{name}") for name in names]
    return tables + [getattr(module, f"_{name}") for module in modules for name in names]


def backward_hooks(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [hooks for one in modules for hooks in (one._backward_hooks, one._backward_pre_hooks)]


def changes_of(tensor: Tensor) -> int:
    """Return a count of the tensor's in-place changes, except those made through `.data`."""
    return tensor._version


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, _COMPILED_MODULE, module)


def uncompiled_name(name: str) -> str:
    """Return a state dict's key as it would be without torch.compile."""
    return name.replace(f"{_COMPILED_MODULE}.", "")


def count_as_stepped(optimizer: Optimizer) -> None:
    """Keep schedulers from warning that they step before the optimizer has."""
    vars(optimizer)["_opt_called"] = True


def new_process_group(library: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """Return a process group of the class that `library` names in torch.distributed."""
    kind = getattr(torch.distributed, library)
    if not hasattr(kind, "Options"):  # as in the first releases of XCCL's
        return kind(store, rank, size)
    options = kind.Options()
    options._timeout = timeout
    return kind(store, rank, size, options)


def all_gather_into(process_group: Any, whole: Tensor, share: Tensor) -> Any:
    """Start to gather every rank's share into one tensor, of which the share may be a part."""
    return process_group._allgather_base(whole, share)


def has_reduce_scatter(process_group: Any) -> bool:
    return hasattr(type(process_group), "_reduce_scatter_base")


def reduce_scatter_into(process_group: Any, share: Tensor, whole: Tensor) -> Any:
    """Start to sum this rank's share of one tensor over the ranks. The share may be part of it."""
    return process_group._reduce_scatter_base(share, whole)


def start_horovod_sum(optimizer: Any, parameter: Tensor) -> int | None:
    """Do what Horovod's hook does, and give the handle. With None, `synchronize` starts it."""
    if not hasattr(optimizer, "_allreduce_grad_async"):
        return None
    handle, _ = optimizer._handles[parameter] = optimizer._allreduce_grad_async(parameter)
    return handle


def is_sharded(value: object) -> bool:
    """Return whether a value is a DTensor, without the slow import of that class."""
    return isinstance(value, Tensor) and hasattr(value, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def change_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Replace each parameter and buffer as `Module.to` does, which FSDP2 knows how to follow."""
    module._apply(change)
