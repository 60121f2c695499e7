"""Flags that several commands share."""

import json
from typing import Annotated, Any

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo


def _parse(words: list[str]) -> dict[str, Any]:
    example = """Quote it as a whole, and its keys within, as in '{"size": 3}'."""
    try:
        found = json.loads(words[0])
    except ValueError as error:
        raise ValueError(f"{words[0]} is not JSON: {error}. {example}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{words[0]} is not a JSON object. {example}")
    return found


_JSON: Any = PrimitiveConstructorSpec(
    nargs=1,
    metavar="JSON",
    instance_from_str=_parse,
    is_instance=lambda value: isinstance(value, dict | None),
    str_from_instance=lambda value: [json.dumps(value)],
)
Keywords = Annotated[dict[str, Any] | None, _JSON]


def parse(target: Any, arguments: list[str], prog: str, **options: Any) -> Any:
    """`tyro.cli`, for which a dict is one JSON object."""
    registry = ConstructorRegistry()

    @registry.primitive_rule
    def _(info: PrimitiveTypeInfo) -> Any:
        return _JSON if info.type_origin is dict else None

    return tyro.cli(target, args=arguments, prog=prog, registry=registry, **options)


def given(**flags: Any) -> dict[str, Any]:
    """The flags that were passed, as changes to a run's settings."""
    return {name: value for name, value in flags.items() if value is not None}
