"""Turn functions into machine code in this process. It is freed with its last user."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from llvmlite import binding as llvm

from rlkit.graphs.cpu.ir import Function
from rlkit.graphs.cpu.target import Target


@dataclass
class Routine:
    """A function that can be called at `address` for as long as this object lives."""

    address: int
    engine: Any


# Kernels hold no address, so layers and graphs that need the same one share it.
_loaded: WeakValueDictionary[tuple[Target, str], Routine] = WeakValueDictionary()


def load(functions: Sequence[Function], target: Target) -> list[Routine]:
    """A routine for each function."""
    bodies = [function.body() for function in functions]
    found = {body: routine for body in bodies if (routine := _loaded.get((target, body)))}
    if new := {body: f for body, f in zip(bodies, functions, strict=True) if body not in found}:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        code = machine_code(list(new.values()), target)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        for number, body in enumerate(new):
            routine = Routine(engine.get_function_address(f"kernel{number}"), engine)
            found[body] = _loaded[target, body] = routine
    return [found[body] for body in bodies]


def machine_code(functions: Sequence[Function], target: Target) -> bytes:
    """An object file of `kernel0`, `kernel1` and so on.

    The functions are vectorised already, so LLVM's optimiser would cost time and gain nothing.
    """
    parts = sorted({line for function in functions for line in function.declarations})
    for number, function in enumerate(functions):
        parts.append(f"define i64 @kernel{number}(i64* %words) nounwind {{\n{function.body()}\n}}")
    with (
        llvm.create_context() as context,
        llvm.parse_assembly("\n".join(parts), context) as module,
        _machine(target) as machine,
    ):
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()  # On bad input, the code generator would end the process.
        return bytes(machine.emit_object(module))


def _machine(target: Target) -> Any:
    reloc = "static" if target.triple.startswith("x86") else "default"  # As MCJIT needs it.
    kind = llvm.Target.from_triple(target.triple)
    return kind.create_target_machine(target.cpu, target.features, opt=2, reloc=reloc, jit=True)
