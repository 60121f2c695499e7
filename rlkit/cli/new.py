"""`rlkit new NAME --from ALGO`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Annotated

import tyro

from rlkit.recipes import ALGORITHMS
from rlkit.recipes.common.registry import find_recipe
from rlkit.training.runs import sources
from rlkit.training.runs.origin import recipe_name


def run(arguments: list[str]) -> None:
    """Parse the flags and copy."""
    tyro.cli(_new, args=arguments, prog="rlkit new")


def _new(name: Path, /, source: Annotated[str, tyro.conf.arg(name="from", metavar="ALGO")]) -> None:
    """Write a copy of a recipe, to edit and to train with `rlkit train NAME.py ENV`.

    Args:
        name: The new file, with or without .py.
        source: The recipe to copy: a built-in one, or the file or module of your own.
    """
    recipe = find_recipe(source)
    file = Path(f"{str(name).removesuffix('.py')}.py")
    if file.exists():
        raise FileExistsError(f"{file} exists, and is left as it is. Choose another name.")
    if not file.stem.replace("-", "_").isidentifier():
        raise ValueError(f"{file.stem!r} is no name for a recipe. Use letters, digits and _.")
    other = sources.locate(file.stem)
    is_library = file.stem in ("rlkit", *sys.stdlib_module_names) or (
        other and sources.is_installed(other)
    )
    if file.stem in ALGORITHMS or is_library:
        raise ValueError(
            f"{file.stem} is the name of a built-in recipe or of a library. Choose another, such "
            f"as my_{file.stem}."
        )
    command = f"rlkit train {shlex.quote(file.as_posix())}"
    text = Path(str(recipe.__file__)).read_text("utf-8")
    text = re.sub(r'(?m)^(    algorithm = )"[^"]*"', rf'\1"{file.stem}"', text)
    text = text.replace(f"rlkit train {recipe_name(recipe)} ", f"rlkit train {file.name} ")
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("x", encoding="utf-8") as copy:
        copy.write(text)
    task = "--dataset PATH" if hasattr(recipe.Config, "dataset") else "ENV"
    print(f"Wrote {file}. Edit it, and train it with: {command} {task}")
