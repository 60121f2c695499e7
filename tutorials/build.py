"""Writes the tutorials' notebooks from their scripts, and executes them as a new user would.

`write` also refreshes what is generated elsewhere: each script's install cell and badge, and the
table in docs/tutorials.md. The one setting is `Repository` under `[project.urls]` in
pyproject.toml, which gives the default source and, on GitHub, the "Open in Colab" badges.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import tomllib
import venv
from pathlib import Path
from typing import Any

import jupytext
import nbformat

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = {"02_ppo": ["envpool"], "07_multi_agent": ["vmas"]}
"""The extras of pyproject.toml that a tutorial needs."""

_BADGE = "[![Open in Colab](https://colab.research.google.com/assets/colab-badge.svg)]"
_METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def scripts(root: Path = ROOT) -> list[Path]:
    """The tutorials' sources, in order."""
    return sorted((root / "tutorials").glob("[0-9]*.py"))


def with_source(cell: str, source: str) -> str:
    """The install cell with its form field filled in."""
    return _replace(r'^SOURCE = ".*?"', f"SOURCE = {json.dumps(source)}", cell, "SOURCE field")


def generated(root: Path = ROOT) -> dict[Path, str]:
    """What each file that is generated, in whole or in part, should hold."""
    repository = _project(root).get("urls", {}).get("Repository", "")
    repository = repository.rstrip("/").removesuffix(".git")
    cell = with_source(_read(root / "tutorials/install_cell.py"), repository)
    files, rows = {}, ["| Tutorial | Notebook |", "|---|---|"]
    for script in scripts(root):
        badge, text = _badge(repository, script), _read(script)
        own = cell.replace("extras=[]", f"extras={json.dumps(_extras(root, script))}")
        text = _replace(
            r"^# @title Install.*?(?=^# %%)", f"{own}\n", text, f"install cell in {script.name}"
        )
        heading = re.match(r"# %% \[markdown\]\n# # (.+)\n(#\n# \[!\[Open in Colab.*\n)?", text)
        if heading is None:
            raise ValueError(f"{script.name} must start with a Markdown cell that has a title.")
        top = f"# %% [markdown]\n# # {heading[1]}\n"
        top += f"#\n# {badge} <!-- # noqa: E501 -->\n" if badge else ""
        files[script] = top + text[heading.end() :]
        files[script.with_suffix(".ipynb")] = _notebook(files[script])
        rows.append(f"| {heading[1]} | {badge or f'`tutorials/{script.stem}.ipynb`'} |")
    page, table = root / "docs/tutorials.md", "\n".join(rows) + "\n"
    files[page] = _replace(r"^\| Tutorial \| Notebook \|.*?(?=^$)", table, _read(page), "table")
    return files


def stale(root: Path = ROOT) -> dict[Path, str]:
    """The part of `generated` that the files do not hold yet."""
    files = generated(root).items()
    return {path: text for path, text in files if not path.exists() or _read(path) != text}


def write(root: Path = ROOT) -> None:
    """Bring every generated file up to date."""
    for path, text in stale(root).items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print("Wrote", path.relative_to(root))


def run(prefixes: list[str], out: Path, constraints: Path) -> bool:
    """Execute notebooks from the built wheel, keep them in `out`, and say whether all passed."""
    if unknown := [p for p in prefixes if not any(s.name.startswith(p) for s in scripts())]:
        raise SystemExit(f"No tutorial starts with {unknown}. Name them by number, such as 02.")
    if outdated := [path.name for path in stale()]:
        raise SystemExit(f"{outdated} are out of date. Run `make notebooks`.")
    chosen = [s for prefix in prefixes or [""] for s in scripts() if s.name.startswith(prefix)]
    for name in "PYTHONPATH", "MPLBACKEND", "RLKIT_BACKEND", "RLKIT_TUTORIAL_QUICK":
        os.environ.pop(name, None)
    os.environ["PIP_CONSTRAINT"] = constraints.resolve().as_uri()
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        print("Building the wheel, and an environment with torch and a kernel", flush=True)
        _call(sys.executable, "-m", "build", "--outdir", scratch, ROOT)
        (wheel,) = scratch.glob("*.whl")
        venv.create(scratch / "venv", with_pip=True)
        python = scratch / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
        _call(python, "-m", "pip", "install", "--no-compile", "torch", "ipykernel")
        _call(python, "-m", "ipykernel", "install", "--prefix", scratch, "--name", "fresh")
        os.environ["JUPYTER_PATH"] = str(scratch / "share/jupyter")
        torch = _torch_install(scratch)

        passed = []
        for script in chosen:
            passed.append(_execute(script, wheel, Path(tempfile.mkdtemp(dir=scratch)), out))
            if _torch_install(scratch) != torch:
                raise SystemExit(f"{script.stem} replaced the installed torch.")
            # So that the next install cell has work to do, and cannot lean on these extras.
            _call(python, "-m", "pip", "uninstall", "--yes", "rlkit-torch", *_extras(ROOT, script))
    print(f"{sum(passed)} of {len(passed)} passed. The executed notebooks are in {out}.")
    return all(passed)


def _execute(script: Path, wheel: Path, folder: Path, out: Path) -> bool:
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError

    path = script.with_suffix(".ipynb")
    notebook = nbformat.read(path, as_version=4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    first.source = with_source(first.source, str(wheel))
    client = NotebookClient(notebook, kernel_name="fresh", timeout=1800)
    started, spent, fault = time.monotonic(), _children_seconds(), ""
    try:
        client.execute(cwd=str(folder))
    except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
        fault = str(error)
    nbformat.write(notebook, out / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    pictures = sum("image/png" in output.get("data", {}) for output in outputs)
    if not fault and not any("rlkit-torch @" in each.get("text", "") for each in first.outputs):
        fault = "The install cell did not install the wheel."
    if not fault and not pictures:
        fault = "It drew no picture."
    times = f"{time.monotonic() - started:.0f} s, {_children_seconds() - spent:.0f} s of CPU"
    outcome = f"FAILED\n{fault}" if fault else f"{pictures} pictures"
    print(f"{path.name}: {times}, {outcome}", flush=True)
    return not fault


def _notebook(script: str) -> str:
    notebook = jupytext.reads(script, fmt="py:percent")
    notebook.metadata = nbformat.from_dict(_METADATA)
    for number, cell in enumerate(notebook.cells):
        cell.id = f"cell-{number}"
        cell.metadata = {"cellView": "form"} if cell.source.startswith("# @title") else {}
    return nbformat.writes(notebook) + "\n"


def _badge(repository: str, script: Path) -> str:
    """Colab opens notebooks from GitHub only, so other hosts get none."""
    if not (match := re.fullmatch(r"https://github\.com/([^/]+/[^/]+)", repository)):
        return ""
    folder = f"https://colab.research.google.com/github/{match[1]}/blob/main/tutorials"
    return f"{_BADGE}({folder}/{script.stem}.ipynb)"


def _extras(root: Path, script: Path) -> list[str]:
    table = _project(root)["optional-dependencies"]
    return [requirement for extra in EXTRAS.get(script.stem, []) for requirement in table[extra]]


def _project(root: Path) -> dict[str, Any]:
    return tomllib.loads(_read(root / "pyproject.toml"))["project"]


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _replace(pattern: str, new: str, text: str, what: str) -> str:
    text, count = re.subn(pattern, lambda _: new, text, count=1, flags=re.MULTILINE | re.DOTALL)
    if not count:
        raise ValueError(f"There is no {what}. It is found by the pattern {pattern}.")
    return text


def _torch_install(scratch: Path) -> tuple[Path, int]:
    """What changes if torch is installed again, even in the same version."""
    (record,) = scratch.glob("venv/**/site-packages/torch-*.dist-info/RECORD")
    return record, record.stat().st_mtime_ns


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _call(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{result.stdout}{result.stderr}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("write", help="write the notebooks from the scripts")
    runner = commands.add_parser("run", help="execute the notebooks in a fresh environment")
    runner.add_argument("prefixes", nargs="*", help="tutorials by number, such as 02; or all")
    runner.add_argument("--out", type=Path, default=ROOT / "build/tutorials")
    runner.add_argument("--constraints", type=Path, default=ROOT / "constraints.txt")
    arguments = parser.parse_args()
    if arguments.command == "write":
        write()
    elif not run(arguments.prefixes, arguments.out, arguments.constraints):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
