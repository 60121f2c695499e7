"""Finding an id in Gymnasium's registry, and making its env."""

import importlib
import re
from typing import Any

from rlkit._extras import installed, missing
from rlkit._keys import suggest
from rlkit.envs.names import import_module

# The module that registers ids of this form, and what to install for it.
_PACKAGES = {
    r"ALE/|\w+NoFrameskip-v": ("ale_py", "ale-py"),
    r"MiniGrid-|BabyAI-": ("minigrid", "minigrid"),
    r"Fetch|Hand(Reach|Manipulate)|AdroitHand|(Point|Ant)Maze_|FrankaKitchen": (
        "gymnasium_robotics",
        "gymnasium-robotics",
    ),
}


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
