"""The private names of torch that rlkit uses. A release that lacks one cannot compile, but imports.

Everything outside this file uses torch's public names.
"""

from contextlib import nullcontext
from functools import reduce
from importlib import import_module
from operator import attrgetter
from typing import Any

import torch

LACKING: list[str] = []
"""The names that compiling needs and that this torch does not have."""


def find(name: str, otherwise: Any = None) -> Any:
    """The object called `"module:attribute"`, or `otherwise` if there is none."""
    module, _, attributes = name.partition(":")
    try:
        return reduce(getattr, attributes.split("."), import_module(module))
    except (ImportError, AttributeError):
        return otherwise


def _needed(name: str, otherwise: Any = None) -> Any:
    if (found := find(name)) is None:
        LACKING.append(name.replace(":", "."))
    return otherwise if found is None else found


def _attribute(owner: str, name: str) -> Any:
    _needed(f"{owner}.{name}")
    return attrgetter(name)


# Tracing
DispatchMode = _needed("torch.utils._python_dispatch:TorchDispatchMode", nullcontext)
dispatch_modes = _needed("torch.utils._python_dispatch:_get_current_dispatch_mode_stack")
without_modes = _needed("torch.utils._python_dispatch:_disable_current_modes")
without_last_mode = _needed("torch.utils._python_dispatch:_pop_mode_temporarily")
FakeTensor = _needed("torch._subclasses.fake_tensor:FakeTensor")
FakeTensorMode = _needed("torch._subclasses.fake_tensor:FakeTensorMode")
tree_leaves = _needed("torch.utils._pytree:tree_leaves")
tree_map_only = _needed("torch.utils._pytree:tree_map_only")
OPERATORS = tuple(_needed(f"torch._ops:{n}", ()) for n in ("OperatorBase", "OpOverloadPacket"))
uses_mkldnn = _needed("torch._C:_get_mkldnn_enabled")
use_mkldnn = _needed("torch._C:_set_mkldnn_enabled")
schema_of = _attribute("torch:ops.aten.add.Tensor", "_schema")
validates = _attribute("torch.distributions:Distribution", "_validate_args")
identity = _attribute("torch:Generator", "_cdata")
"""A number that is the same for all Python objects of one generator, or of one storage."""
_needed("torch:UntypedStorage._cdata")

# Calling compiled code. The public forms of these cost microseconds on every call.
TensorGuards = _needed("torch._C:_dynamo.guards.TensorGuards")
count_modes = _needed("torch._C:_len_torch_dispatch_stack", int)
is_autocasting = _needed("torch._C:_is_any_autocast_enabled")
without_autocast = _needed("torch._C:_DisableAutocast")
set_grad_enabled = _needed("torch._C:_set_grad_enabled")
copy_each = _needed("torch:_foreach_copy_")

# On a GPU
INDUCTOR = "torch._inductor.compile_fx:compile_fx"  # Importing it takes seconds.
HAS_TRITON = "torch.utils._triton:has_triton"
drop_blas_workspaces = find("torch._C:_cuda_clearCublasWorkspaces", int)

_STEP_HOOKS = [
    find(f"torch.optim.optimizer:_global_optimizer_{when}_hooks", True) for when in ("pre", "post")
]


def steps_plainly(optimizer: torch.optim.Optimizer) -> bool:
    """Whether `optimizer.step()` is known to be its class's, with no hook around it."""
    fields = vars(optimizer)
    return not (
        ("step" in fields and not hasattr(fields["step"], "_wrapped_by_lr_sched"))
        or fields.get("_optimizer_step_pre_hooks", True)
        or fields.get("_optimizer_step_post_hooks", True)
        or any(_STEP_HOOKS)
    )


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Keep schedulers from warning that `optimizer.step()` was never called."""
    vars(optimizer)["_opt_called"] = True
