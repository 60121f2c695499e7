"""The public API is what `public_api.txt` lists. `make api` runs this file, to rewrite that.

Each line is one promise, so a line that is gone or changed is a break, and a new line is an
addition unless it is an argument that callers must pass.
"""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import pytest

import rlkit
from rlkit.cli import convert, sweep
from rlkit.cli.entry import _COMMANDS
from rlkit.recipes import ALGORITHMS
from rlkit.recipes.common.registry import find_recipe

PINNED = Path(__file__).with_name("public_api.txt")
HOOKS = ("_reset", "_step")  # Users' envs override them.
PROTOCOLS = (
    "__bool__", "__contains__", "__enter__", "__getitem__", "__iter__", "__len__",
)  # fmt: skip


def value(default):
    """A default, spelled the same on every machine."""
    return default.__name__ if callable(default) else re.sub(r" at 0x\w+", "", repr(default))


def choices(hint):
    """The values that a `Literal` allows, also within a union or a tuple."""
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for inner in typing.get_args(hint) for choice in choices(inner)]


def argument(name, default, hint, missing):
    yield f"{name} required" if default is missing else f"{name} = {value(default)}"
    yield from (f"{name} takes {choice!r}" for choice in choices(hint))


def signature(name, function):
    yield name
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            yield f"{name}({'*' if p.kind is p.VAR_POSITIONAL else '**'}) open"
        else:
            place = "" if p.kind is p.KEYWORD_ONLY else f"{position}: "
            yield from argument(f"{name}({place}{p.name})", p.default, p.annotation, p.empty)


def members(name, cls, exported):
    """What `cls` has beyond its exported bases and torch's classes."""
    bases = [base for base in cls.__mro__[1:] if base in exported]
    yield from (f"{name} extends {base.__name__}" for base in bases)
    ours = [base for base in cls.__mro__ if base.__module__.startswith("rlkit")]
    others = [*bases, *(base for base in cls.__mro__ if base not in ours)]
    seen = {member for base in others for member in (*dir(base), *inspect.get_annotations(base))}
    seen -= {"__init__", "default_keys"}
    for base in ours:
        for member in {*vars(base), *inspect.get_annotations(base)} - seen:
            seen.add(member)
            found = inspect.getattr_static(cls, member, None)
            if member in PROTOCOLS:
                yield f"{name}.{member}"
            elif member == "__init__" and not dataclasses.is_dataclass(cls):
                yield from signature(name, cls.__init__)
            elif member[0] == "_" and (member not in HOOKS or name != "envs.EnvBase"):
                continue
            elif inspect.isfunction(getattr(found, "__func__", found)):
                yield from signature(f"{name}.{member}", getattr(cls, member))
            elif member == "default_keys":
                yield from (f"{name} key {key} = {path!r}" for key, path in found.items())
            elif not dataclasses.is_dataclass(cls) or member not in cls.__dataclass_fields__:
                yield f"{name}.{member}"
    if dataclasses.is_dataclass(cls):
        yield from fields(cls, lambda field: f"{name}({field})")


def fields(cls, label):
    """The fields of a config. Their defaults are tuned from time to time, and are not pinned."""
    hints = typing.get_type_hints(cls)
    for field in dataclasses.fields(cls):
        if field.init:
            required = field.default is field.default_factory is dataclasses.MISSING
            yield f"{label(field.name)} {'required' if required else 'optional'}"
            yield from (f"{label(field.name)} takes {c!r}" for c in choices(hints[field.name]))


def flag(name):
    return f"--{name.replace('_', '-')}"


def spelled(parameter):
    """A flag such as --from has another name than its parameter."""
    notes = getattr(parameter.annotation, "__metadata__", ())
    return next((note.name for note in notes if getattr(note, "name", None)), parameter.name)


def public_api():
    folders = sorted(Path(rlkit.__file__).parent.glob("[a-z]*/__init__.py"))
    packages = {f.parent.name: importlib.import_module(f"rlkit.{f.parent.name}") for f in folders}
    named = {
        f"{p}.{n}": getattr(module, n) for p, module in packages.items() for n in module.__all__
    }
    exported = {each for each in named.values() if inspect.isclass(each)}
    for name, found in named.items():
        yield name
        if inspect.isclass(found):
            yield from members(name, found, exported)
        elif callable(found) and not typing.get_origin(found):
            yield from signature(name, found)
    for algorithm in ALGORITHMS:
        recipe = find_recipe(algorithm)
        for name in ("defaults", "make_collector", "make_policy", "train"):
            if hasattr(recipe, name):
                yield from signature(f"{recipe.__name__[6:]}.{name}", getattr(recipe, name))
        # Each field of a recipe's `Config` is a flag.
        yield from fields(recipe.Config, lambda name, a=algorithm: f"rlkit train {a} {flag(name)}")
    for action in sweep._parser()._actions[1:]:  # Its other flags are those of `train`.
        yield from (f"rlkit sweep {name} optional" for name in action.option_strings)
    yield from fields(convert._Convert, lambda name: f"rlkit convert {flag(name)}")
    for command in _COMMANDS.keys() - {"train", "sweep", "convert"}:
        function = getattr(importlib.import_module(f"rlkit.cli.{command}"), f"_{command}")
        for p in inspect.signature(function).parameters.values():
            word = p.name.upper() if p.kind is p.POSITIONAL_ONLY else flag(spelled(p))
            yield from argument(f"rlkit {command} {word}", p.default, p.annotation, p.empty)


def compare(old, new):
    """The differences that break users' code, and those that only add to the API."""

    def is_demand(line):
        """A required argument of a function or a command that was there before."""
        owner = re.split(r"\(| --| [A-Z]+ ", line)[0]
        return line.endswith(" required") and any(f"{o} ".startswith(f"{owner} ") for o in old)

    relaxed = {re.sub(r" (= .*|optional)$", " required", line) for line in new}
    breaks = [f"- {line}" for line in sorted(old - new - relaxed)]
    breaks += [f"+ {line}" for line in sorted(new - old) if is_demand(line)]
    return breaks, [f"+ {line}" for line in sorted(new - old) if not is_demand(line)]


def report(new):
    breaks, additions = compare({*PINNED.read_text(encoding="utf-8").splitlines()}, new)
    parts = {"This BREAKS users' code:": breaks, "This only adds:": additions}
    return "\n".join(line for title, lines in parts.items() if lines for line in (title, *lines))


def test_the_public_api_is_the_pinned_one():
    if differences := report({*public_api()}):
        pytest.fail(f"{differences}\nIf that is meant, run `make api`.", pytrace=False)


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        (lambda a, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2: None, False),
        (lambda a=0, b=1: None, False),
        (lambda a, b=2: None, True),
        (lambda a, b: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, b=1, *, c: None, True),
        (lambda a, *, b=1: None, True),
        (lambda x, b=1: None, True),
        (lambda a: None, True),
    ],
)
def test_a_break_is_told_from_an_addition(changed, breaks):
    old = {*signature("f", lambda a, b=1: None)}
    broken, added = compare(old, {*signature("f", changed), *signature("g", lambda z: None)})
    assert bool(broken) == breaks
    assert "+ g(0: z) required" in added


if __name__ == "__main__":
    lines = {*public_api()}
    print(report(lines) or "Nothing has changed.")
    PINNED.write_text("".join(f"{line}\n" for line in sorted(lines)), encoding="utf-8")
