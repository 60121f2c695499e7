"""Optional dependencies, with errors that say what to install."""

import importlib
import importlib.util
from types import ModuleType


def installed(module: str) -> bool:
    """Whether a top-level module can be imported, without importing it."""
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def missing(what: str, package: str, extra: str) -> ImportError:
    """The error for a feature whose optional dependency is absent."""
    return ImportError(
        f"{what} needs {package}, which is not installed. Run `pip install '{package}'`, "
        f"or `pip install '.[{extra}]'` in a clone of rlkit."
    )


def require(module: str, what: str, extra: str) -> ModuleType:
    """Import an optional dependency that `what` needs and the extra `extra` brings."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise missing(what, module.partition(".")[0], extra) from error
