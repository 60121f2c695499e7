"""Choosing a command, and turning its errors into messages."""

import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from types import ModuleType

from rlkit import __version__
from rlkit._errors import explain, plain_warning
from rlkit._keys import suggest

_COMMANDS = {
    "check": "check ENV [flags]        Play an env, and say what would stop or spoil training",
    "train": "train ALGO ENV [flags]   Train, and fill a run folder",
    "new": "new NAME --from ALGO     Write a copy of a recipe, to edit",
    "sweep": "sweep ALGO ENV [flags]   Train over algorithms, envs, seeds and a grid",
    "compare": "compare DIR [flags]      Say which of the runs in a folder did better",
    "eval": "eval DIR [flags]         Score the policy of a run",
    "export": "export DIR [flags]       Write the policy of a run to one file",
    "plot": "plot RUN... [flags]      Draw the curves of several runs",
    "collect": "collect RUN... [flags]   Gather a dataset with the policies of runs",
    "convert": "convert FILE [flags]     Make a dataset of a table or another library's file",
    "audit": "audit PATH [flags]       Look for faults in a dataset",
}
_USAGE = "\n".join(
    ["usage:", *(f"  rlkit {line}" for line in _COMMANDS.values()), "Add --help to list the flags."]
)
# What the package raises for bad input. Any other kind of error is a fault, and keeps its trace.
_EXPECTED = (ValueError, KeyError, TypeError, ImportError, OSError, RuntimeError, ArithmeticError)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line and return its exit status. `RLKIT_TRACEBACK=1` shows tracebacks."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="replace")  # A pipe on Windows cannot take the help's λ.
    command, *rest = list(sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help", "--version"):
        print(f"rlkit {__version__}" if command == "--version" else _USAGE)
        return 0
    if command not in _COMMANDS:
        problem = f"rlkit: there is no command {command!r}.{suggest(command, _COMMANDS)}\n"
        print(f"{problem if command else ''}{_USAGE}", file=sys.stderr)
        return 2
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            # A command is imported only now, so that the usage and typos need no torch.
            # A program that passes `argv` goes on afterwards, so its garbage is left collectable.
            load = _import_without_gc if argv is None else importlib.import_module
            load(f"rlkit.cli.{command}").run(rest)
    except SystemExit as stop:  # The parser has printed its help or its own error.
        return int(stop.code or 0)
    except KeyboardInterrupt:
        print("rlkit: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        # An env's own error has a note that says where it happened.
        expected = isinstance(error, (*_EXPECTED, MemoryError)) or hasattr(error, "__notes__")
        if os.environ.get("RLKIT_TRACEBACK") or not expected:
            raise
        print("rlkit: error:", explain(error), file=sys.stderr)
        return 1
    return 0


def _import_without_gc(name: str) -> ModuleType:
    """Hide torch's many objects from the garbage collector, whose walks cost a command seconds."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _show_warning(shown: set[str], message: object, *where: object, **more: object) -> None:
    plain = plain_warning(message)
    if plain not in shown:  # Training and evaluation each build the env.
        shown.add(plain)
        print(f"rlkit: warning: {plain}", file=sys.stderr)
