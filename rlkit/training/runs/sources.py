"""The user's own source files: importing one, finding it again, and telling whether it changed."""

import ast
import hashlib
import importlib
import importlib.util
import linecache
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from rlkit._errors import explain

_IMPORTED_AS: dict[Path, tuple[object, str]] = {}
"""For each file, the spec of its module and the digest of the code that this process runs."""


def is_ours(module: str) -> bool:
    """Whether the module of this name is rlkit's."""
    return module.partition(".")[0] == "rlkit"


def is_installed(file: Path) -> bool:
    """Whether a file is a library's, and not one that its user edits."""
    in_packages = bool({"site-packages", "dist-packages"} & {*file.parts})
    return in_packages or file.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def file_of(module: object) -> Path | None:
    """The source of a module. A notebook has none."""
    file = getattr(module, "__file__", None)
    return Path(file).resolve() if isinstance(file, str) and file.endswith(".py") else None


def shown(file: Path) -> str:
    """The path to type in the working folder."""
    here = Path.cwd().resolve()
    return (file.relative_to(here) if file.is_relative_to(here) else file).as_posix()


def locate(module: str) -> Path | None:
    """The file that importing `module` would run, found without importing anything."""
    if loaded := file_of(sys.modules.get(module)):
        return loaded
    top, *rest = parts = module.split(".")
    if not all(map(str.isidentifier, parts)) or "__main__" in parts:
        return None
    importlib.invalidate_caches()
    if top in sys.modules:
        spec = getattr(sys.modules[top], "__spec__", None)
    elif not ((spec := PathFinder.find_spec(top, [os.getcwd()])) and spec.has_location):
        # A bare folder yields to an installed package.
        spec = importlib.util.find_spec(top) or spec
    if spec is None:
        return None
    places = [Path(folder, *rest) for folder in spec.submodule_search_locations or ()]
    files = [file for place in places for file in _files_at(place)] if rest else [spec.origin]
    return next((Path(file).resolve() for file in files if str(file).endswith(".py")), None)


def is_found_again(module: str) -> bool:
    """Whether a command in the working folder would find a module that this process has loaded."""
    if module == "__main__" or (file := file_of(sys.modules.get(module))) is None:
        return False
    folders = [Path.cwd(), *map(Path, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    places = (folder.resolve().joinpath(*module.split(".")) for folder in folders)
    return is_installed(file) or is_ours(module) or any(file in _files_at(p) for p in places)


def loaded_from(file: Path) -> ModuleType | None:
    """The module that this process has made of a file."""
    for module in list(sys.modules.values()):
        name = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(name, str) and name.endswith(file.name) and file_of(module) == file:
            return module
    return None


def import_file(file: Path) -> ModuleType:
    """The module of a file as it is now. It finds its neighbours, as a script would."""
    file = file.resolve()
    try:
        sources, code = _sources(file), file_digest(file)
        if (module := loaded_from(file)) and digest_of(module) == code:
            return module
        for stale in filter(None, map(loaded_from, sources if module else ())):
            if stale.__name__ != "__main__":
                del sys.modules[stale.__name__]
        _check_neighbours(file, sources)
        module = _execute(file)
    except Exception as error:
        raise ImportError(f"Importing {shown(file)} failed: {explain(error)}") from error
    _IMPORTED_AS[file] = module.__spec__, code
    return module


def _check_neighbours(file: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        if source != file and source.parent == _root(file) and source.stem != "__init__":
            found = locate(source.stem) if source.stem in sys.modules else source
            if found != source:
                raise ImportError(
                    f"it needs {shown(source)}, but this process has taken {source.stem} from "
                    f"{found}. Give the two files different names."
                )


def _execute(file: Path) -> ModuleType:
    root = _root(file)
    # At the end of the path, a file of the user's hides no library. Workers get the path too.
    for folder in str(root), os.getcwd():
        if folder not in sys.path:
            sys.path.append(folder)
    importlib.invalidate_caches()
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    if name not in sys.modules and locate(name) == file:
        if package := name.rpartition(".")[0]:
            importlib.import_module(package)
    else:  # The name is taken, or is none. Workers then get the module's classes by value.
        stem = re.sub(r"\W", "_", file.stem)
        name = f"{stem}_{digest([str(file)])}"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:  # Not by the loader, whose cache misses an edit within the same second.
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def digest(texts: Iterable[str]) -> str:
    """A short name for these texts, in any order."""
    return hashlib.sha256(repr(sorted(texts)).encode()).hexdigest()[:12]


def file_digest(file: Path) -> str:
    """A name for the code of a file and of the user's files that it imports."""
    return digest(_sources(file).values())


def digest_of(module: ModuleType) -> str:
    """That of a module's file, as this process first saw it."""
    file: Any = file_of(module)
    spec, code = _IMPORTED_AS.get(file, (False, ""))
    if spec is not module.__spec__:
        code = file_digest(file)
        _IMPORTED_AS[file] = module.__spec__, code
    return code


def digest_of_envs(names: Iterable[str]) -> str:
    """That of the user's files behind an env and its wrappers, or "". It imports none of them."""
    import gymnasium

    digests = set()
    for name in names:
        maker = getattr(gymnasium.registry.get(name), "entry_point", name)
        is_name = isinstance(maker, str)
        module = maker.rpartition(":")[0] if is_name else getattr(maker, "__module__", "")
        file = locate(module) if module not in ("", "__main__") and not is_ours(module) else None
        if file and not is_installed(file):
            loaded = sys.modules.get(module)
            digests.add(digest_of(loaded) if file_of(loaded) and loaded else file_digest(file))
    return digest(digests) if digests else ""


def digest_behind(module: str, code: Iterable[CodeType]) -> str:
    """That of a module. For a script or a notebook, that of the file or cells which hold `code`."""
    if module != "__main__" and file_of(found := sys.modules.get(module)):
        return digest_of(found)  # type: ignore[arg-type]
    names = {each.co_filename for each in code}
    texts = {name: "".join(linecache.getlines(name)) for name in names}
    return digest(_script_digest(name, text) for name, text in texts.items() if text)


@cache
def _script_digest(name: str, text: str) -> str:
    """A script also holds each run's seed and folder, which make it no other code."""
    with suppress(SyntaxError):  # It is being edited.
        tree = ast.parse(text)
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            call.keywords = [k for k in call.keywords if k.arg not in ("seed", "out", "resume")]
        text = repr([_code(tree), *map(file_digest, _imported(Path(name).resolve(), tree))])
    return digest([text])


def has_main_guard(file: Path) -> bool:
    """Whether a script says that it may be imported."""
    return any(map(_is_main_guard, _parse(file).body))


def looks_like_recipe(file: Path) -> bool:
    """Whether a file's text gives it the names of a recipe, or all those of one of rlkit's."""
    names = set()
    for node in ast.walk(_parse(file)):
        if isinstance(node, ast.ImportFrom):
            names |= {alias.asname or alias.name for alias in node.names}
            if node.names[0].name == "*" and str(node.module).startswith("rlkit.recipes."):
                return True
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names >= {"Config", "defaults", "train"}


def has_subclass(file: Path, name: str) -> bool:
    """Whether a file's text defines a subclass of this name, and has to do with rlkit."""
    classes = (node for node in _parse(file).body if isinstance(node, ast.ClassDef))
    named = any(node.name == name and node.bases for node in classes)
    return named and any("rlkit" in text for text in _sources(file).values())


def _parse(file: Path) -> ast.Module:
    """A file that is being edited has no code here. Importing it says what is wrong."""
    with suppress(SyntaxError, OSError):
        return ast.parse(file.read_bytes())
    return ast.Module([], [])


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _sources(file: Path) -> dict[Path, str]:
    """The code that importing a file runs, by file, apart from that of libraries."""
    found, waiting = {}, [file]
    while waiting:
        if (file := waiting.pop()) not in found:
            tree = _parse(file)
            tree.body = [node for node in tree.body if not _is_main_guard(node)]
            waiting += _imported(file, tree)
            found[file] = _code(tree)
    return found


def _code(tree: ast.Module) -> str:
    """The text without its layout, comments and docstrings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [
                line
                for line in node.body
                if not (isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant))
            ]
    return ast.unparse(tree)


def _imported(file: Path, tree: ast.Module) -> Iterator[Path]:
    """The user's files that the import statements and Gymnasium's entry points in `tree` name."""
    roots = [] if is_installed(file) else [_root(file), Path.cwd().resolve()]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            folders, names = roots, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folders = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            names = [f"{node.module or ''}.{last}" for last in ("", *(a.name for a in node.names))]
        elif isinstance(node, ast.keyword) and node.arg == "entry_point":
            folders, names = roots, re.findall(r"([\w.]+):", ast.unparse(node.value))
        else:
            continue
        for name in names:
            if not is_ours(name) and name.partition(".")[0] not in sys.stdlib_module_names:
                places = (folder.joinpath(*name.split(".")) for folder in folders)
                yield from [found for place in places for found in _files_at(place)][:1]


def _root(file: Path) -> Path:
    """The folder from which a file is imported: its own, or the one above its package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def _files_at(place: Path) -> list[Path]:
    return [file for file in (place / "__init__.py", Path(f"{place}.py")) if file.is_file()]
