"""Say why a function could not be compiled."""

import traceback

from rlkit.graphs.introspection import is_users


class Untraceable(RuntimeError):
    """The function does something that a graph cannot repeat. The message is a clause."""


def explain(error: Exception) -> str:
    """The cause of a failure as a clause, with the line of the user's code where it arose."""
    kind = type(error).__name__
    lines = str(error).strip().splitlines()
    if isinstance(error, Untraceable):
        cause = str(error)
    elif kind == "DataDependentOutputException":
        cause = "it reads the value of a tensor in Python, as `if` and `.item()` do"
    elif kind == "DynamicOutputShapeException":
        cause = "the shape of a tensor depends on data, as with a boolean index"
    else:
        cause = f"of {kind}: {lines[0].rstrip('.') if lines else 'no message'}"
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if is_users(frame.f_globals.get("__name__"))
    ]
    return cause + (" (at {}:{})".format(*frames[-1]) if frames else "")
