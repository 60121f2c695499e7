"""Finding an env or a wrapper by its id or `module:Name`, and what a run folder may name."""

import importlib
import pkgutil
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from rlkit._errors import explain
from rlkit._extras import installed, missing, require
from rlkit._keys import suggest
from rlkit.envs.adapters.vmas import VmasEnv, check_scenario
from rlkit.envs.base import EnvBase
from rlkit.envs.simulator import Simulator

# The module that registers ids of this form, and what to install for it.
_PACKAGES = {
    r"ALE/|\w+NoFrameskip-v": ("ale_py", "ale-py"),
    r"MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    r"Fetch|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaKitchen": (
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
}


class Name(str):
    """A name that knows the callable it stands for, or else the run folder that it came from."""

    target: Callable[..., Any] | None = None
    folder: Path | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self


def env_name(given: Any) -> str:
    """The name of a class or a function, which keeps hold of it. A string stays as it is."""
    if isinstance(given, str):
        return given
    if not callable(given) or hasattr(type(given), "step"):
        raise TypeError(
            "Expected an id, module:Name, a class or a function that makes an env, but got a "
            f"{type(given).__name__}. Every run needs several envs, so pass what makes one."
        )
    module, name = getattr(given, "__module__", None), getattr(given, "__qualname__", "")
    found = None
    with suppress(AttributeError, KeyError):
        found = attrgetter(name)(sys.modules[module or ""])
    # Angle brackets mark what no other process can find.
    text = f"{module}:{name}" if found is given else f"<{name or type(given).__name__}>"
    named = Name(text)
    named.target = given
    return named


def stored_in(folder: Path, text: str) -> Name:
    """A name that a run folder holds. Its author may be a stranger."""
    name = Name(text)
    name.folder = folder
    return name


def import_module(module: str, name: str) -> ModuleType:
    """Import the module of `name`, from the working folder if it is there."""
    if module.endswith(".py") or not all(map(str.isidentifier, module.split("."))):
        raise ValueError(
            f"{name} names a file. Name its module, without .py, as in my_env:Plant for "
            "my_env.py in the working folder, or envs.plant:Plant for envs/plant.py."
        )
    here, top = Path.cwd(), module.partition(".")[0]
    if (folder := getattr(name, "folder", None)) is not None and module != "__main__":
        place = here.joinpath(*module.split("."))
        inside = _is_local(top) and place.resolve().is_relative_to(folder.resolve())
        if inside or top in sys.stdlib_module_names or "__main__" in module.split("."):
            raise _refused(name)
    if _is_local(top) and top not in sys.modules:
        if str(here) not in sys.path:  # It stays, for the module's later imports and for workers.
            sys.path.insert(0, str(here))
        importlib.invalidate_caches()
    try:
        return importlib.import_module(module)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            files = (file.stem for file in here.glob("*.py"))
            raise ImportError(
                f"{name} needs the module {module}, which is neither installed nor in the working "
                f"folder, {here}.{suggest(module, files)} Run the command where that file is."
            ) from error
        raise ImportError(f"Importing {module} for {name} failed: {explain(error)}") from error


def _is_local(top: str) -> bool:
    return Path(f"{top}.py").is_file() or Path(top).is_dir()


def _env_classes() -> tuple[type, ...]:
    """Those of envs and of wrappers, which are envs too."""
    import gymnasium

    zoo = sys.modules.get("pettingzoo")  # A subclass of its classes would have imported it.
    return EnvBase, Simulator, gymnasium.Env, *([zoo.ParallelEnv] if zoo else [])


def find(name: str, kinds: Callable[[], tuple[type, ...]] = _env_classes) -> Callable[..., Any]:
    """What `name` stands for. From a run folder, that is a class among `kinds`, or local code."""
    if (target := getattr(name, "target", None)) is not None:
        return target
    module, _, attribute = name.partition(":")
    if name.startswith("<") or (module == "__main__" and not _has(module, attribute)):
        raise ValueError(
            f"{name} was defined in the script or notebook that trained this run. Put it into a "
            "module and name that: --env module:Name or --wrappers module:Name, or from Python "
            "env= or wrappers=."
        )
    if not attribute:
        raise ValueError(f"{name} must be module:Name, as in gymnasium.wrappers:ClipAction.")
    home = import_module(module, name)
    if not _has(module, attribute):
        near = suggest(attribute, [each for each in vars(home) if each[0] != "_"])
        raise ValueError(
            f"{getattr(home, '__file__', module)} defines no {attribute}, and registers no such "
            f"id with Gymnasium.{near}"
        )
    found = attrgetter(attribute)(home)
    if not callable(found) or hasattr(type(found), "step"):
        raise TypeError(f"{name} is a {type(found).__name__}. Name a class or a function.")
    if getattr(name, "folder", None) is not None:
        known = isinstance(found, type) and issubclass(found, kinds())
        if not (known or _is_defined_here(found)):
            raise _refused(name)
    return found


def _has(module: str, attribute: str) -> bool:
    try:
        attrgetter(attribute)(sys.modules[module])
    except AttributeError:
        return False
    return True


def _is_defined_here(found: Any) -> bool:
    """Whether a module of the working folder defines it, as opposed to importing it."""
    module = str(getattr(found, "__module__", ""))
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "/").resolve()
    place = Path.cwd().resolve().joinpath(*module.split("."))
    return file in (place.with_suffix(".py"), place / "__init__.py")


def _refused(name: Any) -> PermissionError:
    return PermissionError(
        f"The run in {name.folder} names {name}. A run folder may come from anyone, so by itself "
        "it builds only registered ids, env and wrapper classes, and code in the working folder. "
        f"If you trust this, name it again: --env {name} or --wrappers {name}, or from Python "
        "env= or wrappers=."
    )


def find_env(name: str) -> str | Callable[..., Any]:
    """The class or function that `name` stands for, or else the name, which is an id."""
    import gymnasium

    if name.startswith("mpe2/"):
        package = require("mpe2", name, "marl")
        known = [f"mpe2/{m.name}" for m in pkgutil.iter_modules(package.__path__) if "_v" in m.name]
        if name not in known:
            raise ValueError(f"There is no env {name}. There are {', '.join(known)}.")
        return import_module(name.replace("/", "."), name).parallel_env
    if name.startswith("vmas/"):
        check_scenario(scenario := name.removeprefix("vmas/"))
        return partial(VmasEnv, scenario)
    module, _, rest = name.rpartition(":")
    if getattr(name, "target", None) is None and not name.startswith("<"):
        if not module:
            return name
        registered = registered_id(name)
        # Gymnasium takes "module:Plant" for "Plant-v0", but a class called CartPole is no id.
        entry = gymnasium.registry[registered].entry_point if registered else None
        home = getattr(entry, "__module__", None) or str(entry).partition(":")[0]
        if registered and (not hasattr(sys.modules[module], rest) or home == module):
            return name
    return find(name)


def registered_id(env_id: str) -> str | None:
    """The id under which Gymnasium has this env, once the module that registers it is imported."""
    import gymnasium

    module, _, name = env_id.rpartition(":")
    if module and module != "__main__":
        import_module(module, env_id)
    for pattern, (package, _) in _PACKAGES.items() if name not in gymnasium.registry else ():
        if re.match(pattern, name) and installed(package):
            importlib.import_module(package)
    versions = [spec for spec in gymnasium.registry.values() if module and _stem(spec) == name]
    if name not in gymnasium.registry and versions:
        return str(max(versions, key=lambda spec: spec.version or 0).id)
    return name if name in gymnasium.registry else None


def _stem(spec: Any) -> str:
    return f"{spec.namespace}/{spec.name}" if spec.namespace else spec.name


def make_registered(env_id: str, /, **options: Any) -> Any:
    """`gymnasium.make`, with errors that name the way out."""
    import gymnasium

    name = registered_id(env_id) or env_id.rpartition(":")[2]
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        raise unknown_id(name, "Gymnasium", list(gymnasium.registry)) from error
    except (gymnasium.error.DependencyNotInstalled, ModuleNotFoundError) as error:
        entry_point = str(getattr(gymnasium.registry.get(name), "entry_point", ""))
        for extra in ("mujoco", "box2d"):
            if entry_point.startswith(f"gymnasium.envs.{extra}"):
                raise missing(env_id, f"gymnasium[{extra}]", extra) from error
        raise ImportError(f"{env_id} needs a package that is not installed: {error}") from error
    except gymnasium.error.Error as error:
        raise ValueError(f"Gymnasium cannot make {env_id!r}: {error}") from error
    except Exception as error:
        error.add_note(
            f"It happened while {env_id} was made with the keywords {options}, which --env-kwargs "
            "or env_kwargs= sets."
        )
        raise


def unknown_id(env_id: str, where: str, known: list[str]) -> ValueError:
    """The error for an env id that nobody has."""
    message = f"There is no env {env_id!r} in {where}.{suggest(env_id, known)}"
    for pattern, (module, package) in _PACKAGES.items():
        if re.match(pattern, env_id) and not installed(module):
            return ValueError(f"{message} Such ids come with `pip install {package}`.")
    if not installed("envpool"):
        message += " Atari and dm_control tasks come with EnvPool: `pip install envpool`."
    return ValueError(f"{message} Name an env of your own as module:Name.")
