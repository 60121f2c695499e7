"""Turn a trace into code that runs: with Inductor, whose CPU libraries are kept on disk."""

import hashlib
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from rlkit.graphs import rewrites
from rlkit.graphs.tracer import Trace

Code = Callable[[Sequence[Tensor]], Sequence[Tensor]]

_ENTRY = "inductor_entry_cpp"
_SUFFIX = ".pyd" if sys.platform == "win32" else ".so"
_OPTIONS = {
    "size_asserts": False,  # A program checks its arguments itself.
    "emulate_precision_casts": True,  # Round as eager code does under autocast.
}
_CPU_OPTIONS = {**_OPTIONS, "cpp_wrapper": True}
_CPU_PASS = {"_pre_fusion_custom_pass": rewrites.redirect_matmuls}


def chosen() -> str:
    """The backend that `RLKIT_BACKEND` names."""
    name = os.environ.get("RLKIT_BACKEND") or "inductor"
    if name not in ("inductor", "trace"):
        raise ValueError(f'RLKIT_BACKEND must be "inductor" or "trace", but it is {name!r}.')
    return name


def interpret(trace: Trace) -> Code:
    """Run the traced operators one by one."""
    forward = fx.GraphModule({}, trace.graph).forward
    return lambda arguments: forward(*arguments)


def inductor(trace: Trace) -> Code:
    """Compile `trace`, or load the library that an equal trace was compiled to."""
    if not any(node.op == "call_function" for node in trace.graph.nodes):
        return interpret(trace)
    on_cpu = all(example.device.type == "cpu" for example in trace.examples)
    library = _library_path(trace)
    if on_cpu and library.exists():
        with suppress(ImportError, AttributeError):  # A damaged file is compiled again.
            return _call_directly(_load(library))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Inductor's own
        return _compile(trace, on_cpu, library)


def _compile(trace: Trace, on_cpu: bool, library: Path) -> Code:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    inner: list[Any] = []

    def compile_inner(module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        compiled = compile_fx_inner(module, inputs, **options)
        results = [len(graph.output_node().args[0]) for graph in (module.graph, trace.graph)]  # type: ignore[arg-type]
        if len(inputs) == len(trace.examples) and results[0] == results[1]:
            inner.append(compiled)
        return compiled

    examples = [
        torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
        for t in trace.examples
    ]
    graph = fx.Graph()  # Inductor's passes edit the graph that they are given.
    graph.output(graph.graph_copy(trace.graph, {}))
    outer: Any = compile_fx(
        fx.GraphModule({}, graph),
        examples,
        inner_compile=compile_inner,
        config_patches=_CPU_OPTIONS | _CPU_PASS if on_cpu else dict(_OPTIONS),
        decompositions=rewrites.table() if on_cpu else None,
    )
    # Where torch's Python wrappers have nothing to add to the C++ entry point, go around them.
    with suppress(AttributeError, KeyError):
        if on_cpu and len(inner) == 1 and not inner[0].constants:
            entry = inner[0].current_callable.__globals__["inductor_entry"]
            _store(entry.__self__.__file__, library)
            return _call_directly(entry)
    return lambda arguments: outer(*arguments)


def unaliased(code: Code) -> Code:
    """Copy the results that share memory with an argument or with each other.

    Inductor drops copies that it finds needless. Which ones is fixed, so the first call shows it.
    """
    shared: list[int] | None = None

    def run(arguments: Sequence[Tensor]) -> Sequence[Tensor]:
        nonlocal shared
        results = list(code(arguments))
        if shared is None:
            memory = [tensor.untyped_storage().data_ptr() for tensor in (*arguments, *results)]
            first = len(arguments)
            shared = [i for i in range(len(results)) if memory.index(memory[first + i]) < first + i]
        for i in shared:
            results[i] = results[i].clone()
        return results

    return run


def _call_directly(entry: Callable[[Any], Any]) -> Code:
    pack: Any = torch._C._aoti.unsafe_alloc_void_ptrs_from_tensors
    unpack = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    return lambda arguments: unpack(entry(pack(arguments)))


def _library_path(trace: Trace) -> Path:
    """A name for all that the machine code depends on. The source is not part of it: a function
    is traced anew in each process, so edited code gives another fingerprint."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir()
    settings = sorted(
        (name, value)
        for name, value in os.environ.items()
        if name.startswith(("TORCHINDUCTOR_", "ATEN_")) and name != "TORCHINDUCTOR_CACHE_DIR"
    )
    torch_build = torch.__version__, torch.version.git_version, torch.__file__
    modes = torch.get_num_threads(), torch.get_default_dtype()
    modes += (torch.are_deterministic_algorithms_enabled(),)  # type: ignore[assignment]
    compiler = _CPU_OPTIONS, rewrites.version()
    key = trace.fingerprint(), compiler, settings, torch_build, modes, sys.version, _processor()
    return Path(folder, "rlkit", hashlib.sha256(repr(key).encode()).hexdigest() + _SUFFIX)


@cache
def _processor() -> str:
    """What tells this CPU from another that shares the cache folder."""
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return platform.node() + platform.machine()


def _store(source: str, library: Path) -> None:
    """Copy a library into the cache in one step, since other processes may be reading it."""
    with suppress(OSError):
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            os.replace(shutil.copy(source, folder), library)


def _load(library: Path) -> Callable[[Any], Any]:
    # Inductor's libraries look this address up as they load.
    address = torch._C._dynamo.guards._torchinductor_pyobject_tensor_data_ptr  # type: ignore[attr-defined]
    os.environ["_TORCHINDUCTOR_PYOBJECT_TENSOR_DATA_PTR"] = str(address)
    spec: Any = importlib.util.spec_from_file_location(f"{library.stem}.{_ENTRY}", library)
    return getattr(importlib.util.module_from_spec(spec), _ENTRY)
