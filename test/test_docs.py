"""Every code block of the manual runs, and its links, flags and quoted messages exist."""

import ast
import contextlib
import dataclasses
import io
import os
import re
import shlex
import socket
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
from torch.distributed.run import get_args_parser

from rlkit.cli import main
from rlkit.cli.entry import _COMMANDS
from rlkit.data import save_dataset
from rlkit.envs import GymEnv
from rlkit.experiments.slurm import check_options
from rlkit.recipes import ALGORITHMS
from rlkit.recipes.common.registry import find_recipe

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
TINY = {
    "frames": "32", "num_envs": "2", "steps": "8", "epochs": "1", "minibatch_size": "16",
    "init_random_frames": "16", "batch_size": "8", "buffer_size": "64", "updates": "2",
    "hidden_sizes": "8", "eval_episodes": "1", "curve_points": "0", "widths": "8",
    "sample_steps": "1", "max_episode_steps": "50", "estimate_updates": "2",
}  # fmt: skip
COSTLY = {"diffuser", "onnx", "wandb", "Pong-v5"}  # Each takes seconds, however small the run.
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)  # As for a script in that folder.
    monkeypatch.delitem(sys.modules, "my_env", raising=False)
    yield
    sys.modules.pop("my_env", None)


def blocks(page, *languages):
    found = FENCE.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in found if language in languages]


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def write_files(page):
    """A block that starts with a file's name is that file."""
    for _, code in blocks(page, "python", "toml"):
        if name := re.match(r"# (\w+\.(?:py|toml))\n", code):
            Path(name[1]).write_text(code, encoding="utf-8")


def run_python(page):
    write_files(page)
    namespace = {"__name__": "__main__"}
    for _, code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)
    return namespace


def commands(page):
    """The words of each shell command, and the output that a `console` block shows for it."""
    for language, code in blocks(page, "sh", "console"):
        if language == "console":
            for session in re.split(r"(?m)^\$ ", code)[1:]:
                line, _, shown = session.partition("\n")
                yield shlex.split(line), shown
            continue
        command = ""
        for line in code.replace("\\\n", " ").splitlines(keepends=True):
            command += line
            with contextlib.suppress(ValueError):  # A quotation goes on in the next line.
                words, command = shlex.split(command, comments=True), ""
                yield from [(words, None)] if words else ()
        assert not command


def rlkit(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(arguments) == 0, arguments
    return output.getvalue()


def parse_training(arguments):
    """The config that `rlkit train` makes of these arguments."""

    class Parsed(Exception):
        pass

    def stop(config):
        raise Parsed(config)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(find_recipe(arguments[1]), "train", stop)
        with pytest.raises(Parsed) as caught:
            main(arguments)
    return caught.value.args[0]


def flag(name):
    return f"--{name.replace('_', '-')}"


def shrunk(arguments):
    """The same command at a tiny size. Of two equal flags, the later counts."""
    if arguments[0] == "collect":
        return [*arguments, "--frames", "450", "--no-progress"]
    if arguments[0] == "eval" and "--dataset" in arguments:
        return [*arguments, "--estimate-updates", TINY["estimate_updates"]]
    if arguments[0] == "sweep":
        sizes = shrunk(["train", arguments[1].split(",")[0], arguments[2].split(",")[0]])[3:]
        return [*arguments, *sizes, "--seeds", "0", "--no-check"]
    if arguments[0] != "train" or "--help" in arguments:
        return arguments
    known = {field.name for field in dataclasses.fields(parse_training(arguments))}
    sizes = [(flag(name), TINY[name]) for name in TINY if name in known]
    return [*arguments, *(word for pair in sizes for word in pair), "--no-progress"]


def check_tool(words):
    """A command that builds, installs or tests may name only what exists."""
    match words:
        case ["make", *rest]:
            phony = re.search(r"(?m)^\.PHONY:((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())
            targets = [word for word in rest if "=" not in word]
            assert {*targets} <= {*phony[1].split()}
            if sys.platform != "win32":
                planned = subprocess.run(["make", "-n", *rest], cwd=ROOT, capture_output=True)
                assert (planned.returncode, b"Nothing to be done" in planned.stdout) == (0, False)
        case ["pip", "install", requirement]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            source, *extras = re.findall(r"[^][,]+", requirement)
            assert source == "."  # By its name, pip would find a stranger's package.
            assert {*extras} <= project["optional-dependencies"].keys()
        case ["pytest", *rest]:
            paths = [word.partition("::")[0] for word in rest if re.match("test|bench", word)]
            assert [path for path in paths if not (ROOT / path).exists()] == []
        case ["python", script, *_] if script.startswith("benchmarks/"):
            assert (ROOT / script).is_file()
        case _:
            pytest.fail(f"Nothing runs or checks {words}.")


def torchrun(words, *, launch):
    """Parse both halves of the command, and perhaps run it with two ranks on this machine."""
    nodes = int(words[words.index("--nnodes") + 1]) if "--nnodes" in words else 1
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    launchers = []
    for node in range(nodes):
        values = {"$NODE": str(node), "$ADDRESS_OF_NODE_0": "127.0.0.1", "cuda": "cpu"}
        filled = [values.get(word, word) for word in words[1:]]
        options = get_args_parser().parse_args(filled)
        assert (options.module, options.training_script) == (True, "rlkit")
        assert parse_training(options.training_script_args).data_parallel
        if launch:
            command = [sys.executable, "-m", "torch.distributed.run", *filled[: filled.index("-m")]]
            command += ["--nproc-per-node", str(2 // nodes), "--master-port", port]
            command += ["--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "-m", "rlkit"]
            command += [*shrunk(options.training_script_args), "--no-compile"]
            launchers.append(command)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(subprocess.Popen(each, env=loopback)) for each in launchers]
        for job in jobs:
            stack.callback(job.terminate)
        assert [job.wait(600) for job in jobs] == [0] * len(jobs)


def run_shell(page, *, fully):
    """Unless `fully`, training is eager, and a page with a costly command is only parsed."""
    write_files(page)
    listed = list(commands(page))
    only_parse = not fully and any(COSTLY & {*words} for words, _ in listed)
    for words, shown in listed:
        match words:
            case ["rlkit", "sweep", *rest] if "--slurm" in rest:  # This machine may be a cluster's.
                with mock.patch("rlkit.cli.sweep.sweep", return_value=[]) as sweep:
                    rlkit(words[1:])
                check_options(sweep.call_args.kwargs["slurm"])
            case ["rlkit", "train", *_] if only_parse:
                parse_training(words[1:])
            case ["rlkit", *arguments] if only_parse:
                usage = rlkit([arguments[0], "--help"])
                assert [w for w in arguments if w.startswith("--") and w not in usage] == []
            case ["rlkit", *arguments]:
                if "PATH" in arguments and not Path("PATH").exists():
                    save_dataset(GymEnv(arguments[2]).rollout(200), "PATH")
                eager = ["--no-compile"] * (arguments[0] in ("train", "sweep") and not fully)
                output = rlkit([*shrunk(arguments), *eager])
                assert shown in (None, output.replace(os.sep, "/"))
            case ["torchrun", *_]:
                torchrun(words, launch=fully and sys.platform == "linux")
            case ["python", "-c", code]:
                exec(code, {})
            case _:
                check_tool(words)


@every_page
def test_links_lead_to_files_and_every_block_is_of_a_kind_that_runs(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", prose(page))
    assert [link for link in links if not (page.parent / link).exists()] == []
    languages = {language for language, _ in FENCE.findall(page.read_text(encoding="utf-8"))}
    assert languages <= {"python", "sh", "console", "text", "toml"}


@pytest.mark.parametrize(
    "page", [page for page in PAGES[1:] if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_blocks_run(page):
    run_python(page)


def test_the_readmes_loop_learns_cartpole(capsys):
    namespace = run_python(ROOT / "README.md")
    assert namespace["collector"].compiled
    assert namespace["learner"].compiled
    assert float(capsys.readouterr().out.split()[-1]) > 400


@pytest.mark.parametrize("fully", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "sh", "console")], ids=lambda page: page.name
)
def test_shell_blocks_run_at_a_tiny_size(page, fully):
    run_shell(page, fully=fully)


@pytest.mark.parametrize(
    "line",
    [
        "rlkit train ppo CartPole-v1 --frame 10",
        "rlkit train ppo CartPole-v1 --frames 0",
        "rlkit train td3 CartPole-v1",
        "rlkit eval runs/never-trained",
        "rlkit export run --formats onnx",
        "torchrun --nproc-per-node 2 -m rlkit train bc Pendulum-v1 --dataset data",
        "make tests",
        "pip install '.[gpu]'",
        "pip install rlkit-torch",
        "pytest test/test_nothing.py",
        "ls",
    ],
)
def test_a_wrong_command_in_a_page_fails(line, tmp_path):
    (tmp_path / "page.md").write_text(f"```sh\n{line}\n```\n")
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_shell(tmp_path / "page.md", fully=False)


def test_commands_and_flags_in_the_prose_exist():
    spans = {span for page in PAGES for span in re.findall(r"`([^`]+)`", prose(page))}
    for span in spans:
        if re.match("make |pip install |pytest ", span):
            check_tool(shlex.split(span))
    configs = [find_recipe(algorithm).Config for algorithm in ALGORITHMS]
    known = {flag(field.name) for config in configs for field in dataclasses.fields(config)}
    usages = " ".join(rlkit([command, "--help"]) for command in _COMMANDS)
    known |= {"--shm-size", *re.findall(r"--[\w-]+", usages)}
    ours = (span for span in spans if re.match(r"--|rlkit |[\w-]+ --", span))
    flags = {f for span in ours if "torchrun" not in span for f in re.findall(r"--[\w-]+", span)}
    assert {each.replace("--no-", "--") for each in flags} - known == set()


def test_the_messages_under_troubleshooting_are_the_packages_own():
    texts = []
    for file in (ROOT / "rlkit").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            parts = node.values if isinstance(node, ast.JoinedStr) else [node]
            constants = [part.value if isinstance(part, ast.Constant) else None for part in parts]
            texts.append("".join(each if isinstance(each, str) else "…" for each in constants))
    source = "\n".join(filter("…".__ne__, texts))
    tables = prose(ROOT / "docs" / "troubleshooting.md").partition("## Without a message")[0]
    quoted = re.findall(r"(?m)^\| `([^`]+)` \|", tables)
    assert len(quoted) > 20
    pieces = [piece.strip() for message in quoted for piece in message.split("…")]
    assert [piece for piece in pieces if piece not in source] == []
