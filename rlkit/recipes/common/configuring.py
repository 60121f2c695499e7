"""From a recipe, an env, flags and a file of settings to a config."""

import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from rlkit._keys import suggest
from rlkit.recipes.common.registry import ALGORITHMS, find_recipe, recipe_of
from rlkit.training import RunConfig, SavedRun
from rlkit.training.runs.origin import Origin, recipe_name
from rlkit.training.runs.saved import CONFIG
from rlkit.training.runs.values import check_names, conform, from_words, hints, takes_several


def configure(
    recipe: ModuleType, env: Any, flags: Sequence[str] = (), /, **given: Any
) -> RunConfig:
    """The checked settings of one run: the recipe's defaults, `--config`, `flags` and `given`.

    Each overrides the one before. If they ask to resume a run that has been started, its settings
    take the place of the defaults. Nothing is written.
    """
    given = read_flags(recipe, flags, env) | given
    check_names(recipe.Config, given, recipe_name(recipe))
    if given.get("resume") and given.get("out") and Path(given["out"], CONFIG).exists():
        config = _resumed(recipe, SavedRun(given["out"]), given)
    elif not (given.get("env") or hasattr(recipe.Config, "dataset")):
        name = recipe_name(recipe)
        raise ValueError(f"Name an env after the algorithm: rlkit train {name} CartPole-v1.")
    else:
        # Defaults may follow from what the user has chosen, so they get to see it.
        config = recipe.defaults(given.pop("env", ""), **given)
        if not isinstance(config, recipe.Config):
            raise TypeError(
                f"defaults() of {recipe_name(recipe)} does not return the Config of that file. "
                "Write `def defaults(env, **changes): return Config.tuned(env, {}, **changes)`."
            )
    config.recipe_module = recipe.__name__
    config.check_fits()
    return config


def _resumed(recipe: ModuleType, saved: SavedRun, given: dict[str, Any]) -> RunConfig:
    env = saved.settings.get("env", "")
    _, kind = recipe_of(saved, recipe)
    if saved.starts or any(saved.origin):
        origin = Origin.of_recipe(recipe, kind)
        origin.check_resumes(saved.origin, saved.folder, given.get("accept_edits", False))
    if (saved.algorithm, env) != (kind.algorithm, given.get("env", env)):
        raise ValueError(
            f"The run in {saved.folder} has the algorithm {saved.algorithm} and the env "
            f"{env or None}, not {kind.algorithm} and {given.get('env', env)}. Name "
            "those, or choose another --out."
        )
    return saved.config(kind, **given)


def read_flags(recipe: ModuleType, flags: Sequence[str], env: Any = "") -> dict[str, Any]:
    """The settings that the words of a command give, over those of any `--config` among them."""
    words: dict[str, list[str]] = {}
    known, last = hints(recipe.Config), None
    for word in flags:
        if word.startswith("--"):
            flag, *values = word[2:].split("=", 1)
            last = flag.replace("-", "_")
            if last not in known and known.get(last.removeprefix("no_")) in (bool, bool | None):
                last, values = last.removeprefix("no_"), ["False", *values]
            words[last] = values  # Of two equal flags, the later counts.
        elif last is None:
            raise ValueError(f"{word} is no flag. The env comes first, and flags start with --.")
        else:
            words[last].append(word)
    settings = {}
    if "config" in words and "config" not in known:
        settings = _read_file(recipe, from_words("--config", words.pop("config"), Path))
    settings |= {"env": env} if env else {}
    for name, values in words.items():
        if name not in known:
            raise ValueError(
                f"{recipe_name(recipe)} has no flag {_flag(name)}.{_hint(name, known)}"
            )
        is_switch = not values and known[name] in (bool, bool | None)
        settings[name] = is_switch or from_words(_flag(name), values, known[name])
    return settings


def _hint(name: str, known: Collection[str]) -> str:
    """The recipes that have a setting which this one lacks, or else what it may stand for."""
    if having := [each for each in ALGORITHMS if name in hints(find_recipe(each).Config)]:
        return f" It belongs to {', '.join(having)}."
    initials = "".join(part[:1] for part in name.split("_"))
    return suggest(_flag(initials if initials in known else name), map(_flag, [*known, "config"]))


def read_text(recipe: ModuleType, name: str, text: str) -> Any:
    """The value that `text` stands for as the setting `name`. Spaces part a list's elements."""
    check_names(recipe.Config, [name], recipe_name(recipe))
    hint = hints(recipe.Config)[name]
    return from_words(name, text.split() if takes_several(hint) else [text], hint)


def _read_file(recipe: ModuleType, path: Path) -> dict[str, Any]:
    try:
        content: Mapping[str, Any] = tomllib.loads(path.read_text("utf-8-sig"))
    except (ValueError, OSError) as error:
        raise ValueError(f"--config {path} cannot be read as TOML in UTF-8: {error}.") from None
    settings = {}
    for key, value in content.items():
        name = key.replace("-", "_")
        check_names(recipe.Config, [name], f"{path} is refused: {recipe_name(recipe)}")
        if name in settings:
            raise ValueError(f"{path} sets {name} twice.")
        value = None if value == "None" else value  # TOML has no word for it.
        settings[name] = conform(f"In {path}, {name}", value, hints(recipe.Config)[name])
    return settings


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
