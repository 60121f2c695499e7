"""An error or a warning in one paragraph, for where no traceback is shown."""

import re
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parent


def explain(error: BaseException) -> str:
    """Its message and notes. One from a user's code also gets its kind, file and line."""
    message = error.args[0] if isinstance(error, KeyError) and error.args else error
    frames = traceback.extract_tb(error.__traceback__)
    files = [frame for frame in frames if not frame.filename.startswith("<")]
    libraries = {"site-packages", "dist-packages", Path(traceback.__file__).parent.name}
    own = [
        frame
        for frame in files
        if not (
            libraries & {*(path := Path(frame.filename)).parts} or path.is_relative_to(_PACKAGE)
        )
    ]
    if isinstance(error, SyntaxError):
        message = f"SyntaxError: {error}."
    elif own and own[-1] is not files[0] and not Path(files[-1].filename).is_relative_to(_PACKAGE):
        where = f"{own[-1].filename}, line {own[-1].lineno}"
        message = f"{type(error).__name__}: {error} ({where})."
    notes = getattr(error, "__notes__", ())
    if notes and not str(message).endswith((".", "?")):
        message = f"{message}."
    return " ".join(map(str, [message, *notes]))


def plain_warning(message: object) -> str:
    """The text of a warning, without the colours and the prefix that Gymnasium gives its own."""
    return re.sub(r"\x1b\[[\d;]*m(WARN: )?", "", str(message))
