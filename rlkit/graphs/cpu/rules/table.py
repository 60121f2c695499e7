"""The table of rules, by the name of the ATen operator.

A rule gets the geometry of the result, then the operator's arguments in the order of its schema,
with views for tensors. None of them is empty. It returns a view, or one for each result, which is
then broadcast and cast. The rule of `add.Tensor` also serves `add_.Tensor`.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}


class LeftToTorch(Exception):
    """A rule does not cover these arguments."""


def rule(names: str) -> Callable[[Rule], Rule]:
    """Enter a rule under names such as `"sum sum.dim_IntList"`."""

    def enter(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return enter
