"""The tutorials run, their notebooks follow their scripts, and the install cell does no harm."""

import importlib.metadata
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import pytest
import torch

from rlkit.collectors import Collector
from rlkit.testing import assert_same

nbformat = pytest.importorskip("nbformat")
pytest.importorskip("jupytext")

ROOT = Path(__file__).parent.parent
build = SimpleNamespace(**runpy.run_path(str(ROOT / "tutorials/build.py")))
SCRIPTS = build.scripts()
each_script = pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)


def cells(script):
    return nbformat.read(script.with_suffix(".ipynb"), as_version=4).cells


def code_cells(script):
    return [cell for cell in cells(script) if cell.cell_type == "code"]


# Notebooks


def test_what_is_generated_is_up_to_date():
    assert [path.name for path in build.stale()] == [], "Run `make notebooks`."
    assert len(SCRIPTS) == 12
    notebooks = sorted((ROOT / "tutorials").glob("*.ipynb"))
    assert notebooks == [script.with_suffix(".ipynb") for script in SCRIPTS]


@each_script
def test_a_notebook_stands_alone_and_ends_on_a_check(script):
    code = code_cells(script)
    assert "install(SOURCE" in code[0].source
    assert code[-1].source.splitlines()[-1].startswith("assert ")
    assert not any(cell.outputs or cell.execution_count for cell in code)
    assert not re.search(r"__file__|coding[:=]|pip install rlkit", script.read_text("utf-8"))


@pytest.fixture
def clone(tmp_path):
    """What `build` reads, with one tutorial."""
    names = "pyproject.toml docs/tutorials.md tutorials/install_cell.py tutorials/02_ppo.py"
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    publish(tmp_path, None)
    return tmp_path


def publish(root, address):
    text = re.sub(r"\[project.urls\]\n(.+\n)*", "", (ROOT / "pyproject.toml").read_text())
    urls = f'\n[project.urls]\nRepository = "{address}"\n' if address else ""
    (root / "pyproject.toml").write_text(text + urls)
    build.write(root)
    assert build.stale(root) == {}
    return build.generated(root)


@pytest.mark.parametrize("suffix", [".py", ".ipynb"])
def test_an_edit_to_one_side_is_noticed(clone, suffix):
    path = clone / f"tutorials/02_ppo{suffix}"
    path.write_text(path.read_text("utf-8").replace("SEED = 0", "SEED = 1"), "utf-8")
    assert list(build.stale(clone)) == [path.with_suffix(".ipynb")]


def test_one_setting_gives_the_source_and_the_badges(clone):
    script, before = clone / "tutorials/02_ppo.py", build.generated(clone)
    assert not any("colab-badge" in text for text in before.values())
    assert 'SOURCE = ""' in code_cells(script)[0].source

    publish(clone, "https://github.com/OWNER/NAME.git")
    link = "(https://colab.research.google.com/github/OWNER/NAME/blob/main/tutorials/02_ppo.ipynb)"
    assert 'SOURCE = "https://github.com/OWNER/NAME"  # @param' in code_cells(script)[0].source
    assert link in cells(script)[0].source
    assert link in (clone / "docs/tutorials.md").read_text("utf-8")

    elsewhere = publish(clone, "https://git.invalid/name")
    assert 'SOURCE = "https://git.invalid/name"' in code_cells(script)[0].source
    assert not any("colab-badge" in text for text in elsewhere.values())
    assert publish(clone, None) == before


# The install cell


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Runs tutorial 2's install cell where only `add` has installed things, and pip is a mock."""
    site, calls, pip = tmp_path / "site", [], SimpleNamespace(returncode=0, stdout="", stderr="")
    distributions = importlib.metadata.distributions

    def add(name, version, *folders):
        (site / f"{name}-{version}.dist-info").mkdir(parents=True)
        (site / f"{name}-{version}.dist-info/METADATA").write_text(
            f"Name: {name}\nVersion: {version}\n"
        )
        for folder in folders:
            (site / folder).mkdir(exist_ok=True)
            (site / folder / "__init__.py").touch()

    def install(source):
        cell = build.with_source(code_cells(SCRIPTS[1])[0].source, str(source))
        importlib.invalidate_caches()
        with monkeypatch.context() as patch:
            path = [str(site)]
            patch.setattr(importlib.metadata, "distributions", lambda: distributions(path=path))
            patch.setattr(importlib.util, "find_spec", lambda n: PathFinder.find_spec(n, path))
            patch.setattr(subprocess, "run", lambda command, **_: calls.append(command) or pip)
            exec(cell, {})
        assert all(call[:4] == [sys.executable, "-m", "pip", "install"] for call in calls)
        return [word for call in calls for word in call[4:] if word != "--quiet"]

    monkeypatch.chdir(tmp_path)
    add("torch", "2.11.0+cu128")
    return SimpleNamespace(add=add, install=install, site=site, calls=calls, pip=pip)


@pytest.mark.parametrize(
    ("source", "url"),
    [
        ("https://git.invalid/name.git@v1 ", "git+https://git.invalid/name.git@v1"),
        ("git+file:///clone", "git+file://localhost/clone"),
        ("https://files.invalid/a.whl", "https://files.invalid/a.whl"),
        ("a.whl", "{here}/a.whl"),
        ("my clone", "{here}/my%20clone"),
        ("rlkit", "{here}/rlkit"),
    ],
)
def test_a_source_is_installed_by_address_with_torch_held_fixed(machine, tmp_path, source, url):
    for folder in tmp_path / "my clone", tmp_path / "rlkit", machine.site / "rlkit":
        folder.mkdir()  # Python would import the last as an empty package, as it would a clone.
    (tmp_path / "a.whl").touch()
    ours = f"rlkit-torch @ {url.format(here=tmp_path.resolve().as_uri())}"
    assert machine.install(source) == ["envpool>=1.2,<2", ours, "torch==2.11.0+cu128"]


@pytest.mark.parametrize("source", ["", "rlkit", "rlkit-torch", "missing.whl"])
def test_a_name_is_never_looked_up(machine, source):
    with pytest.raises(ValueError, match="Set SOURCE to its git URL"):
        machine.install(source)
    assert machine.calls == []


def test_only_what_is_missing_is_installed(machine):
    machine.add("rlkit-torch", "0.1.0", "rlkit", "rlkit/graphs")
    machine.add("numpy", "2.0.2")
    assert machine.install("") == ["envpool>=1.2,<2", "torch==2.11.0+cu128", "numpy==2.0.2"]
    machine.calls.clear()
    machine.add("envpool", "1.2.5", "envpool")
    assert machine.install("") == []


@pytest.mark.parametrize(
    "package",
    [("rlkit", "0.2", "rlkit"), ("fork", "1", "rlkit"), ("rlkit", "0.2", "rlkit", "rlkit/graphs")],
    ids=["from PyPI", "under another name", "on top of ours"],
)
def test_another_rlkit_is_not_mistaken_for_ours(machine, package):
    machine.add(*package)
    with pytest.raises(RuntimeError, match="unrelated package"):
        machine.install("git+file:///clone")
    assert machine.calls == []


def test_a_failure_of_pip_stops_the_notebook_with_its_message(machine):
    machine.pip.returncode, machine.pip.stderr = 1, "ResolutionImpossible"
    with pytest.raises(RuntimeError, match=r"(?s)torch==2\.11\.0.*ResolutionImpossible"):
        machine.install("git+file:///clone")


# The tutorials themselves


def needs_extras(script):
    for extra in build.EXTRAS.get(script.stem, []):
        pytest.importorskip(extra)  # Or the install cell would fetch it.


@pytest.fixture
def miniature(tmp_path, monkeypatch):
    """Runs a tutorial at reduced size, with its own asserts, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RLKIT_TUTORIAL_QUICK", "1")
    plt.switch_backend("agg")
    drawn = []

    def show():
        drawn.append(all(axis.has_data() for axis in plt.gcf().axes) and plt.gcf().axes)
        plt.close()

    def run(number):
        script, namespace = SCRIPTS[number - 1], {"__name__": "__main__"}
        needs_extras(script)
        exec(compile(script.read_text("utf-8"), str(script), "exec"), namespace)
        assert drawn
        assert all(drawn), "A picture is empty."
        assert plt.get_fignums() == [], "A picture is never shown."
        assert list(tmp_path.iterdir()) == [], "It left files in the working folder."
        return SimpleNamespace(**namespace)

    monkeypatch.setattr(plt, "show", show)
    plt.close("all")
    return run


def test_getting_started(miniature):
    assert miniature(1).returns["controller"] == 500


def test_ppo_reloads_the_statistics_of_all_that_it_saw(miniature):
    result = miniature(2)
    counts = [v for k, v in result.reloaded.state_dict().items() if k.endswith("count")]
    assert min(counts) >= result.FRAMES
    assert not torch.allclose(result.returns["reloaded"], result.returns["weights alone"])


def test_replay_buffers_hold_a_frame_a_transition(miniature):
    assert miniature(3).kilobytes["stored once"] == pytest.approx(64 * 64 / 1000, rel=0.15)


def test_dqn_carries_the_sign_to_the_junction(miniature):
    result = miniature(4)
    left, right = (result.walks[result.sign == side][0, -1] for side in (-1, 1))
    assert left["observation"].equal(right["observation"])
    assert not torch.allclose(left["action_value"], right["action_value"])


def test_sac_trains_on_the_graph_that_it_compared(miniature):
    result = miniature(5)
    assert result.compiled.compiled
    assert result.compiled.updates > 50
    assert result.calls.total() > 10 * result.products > 0


def test_the_river_compiles_with_its_transforms_as_promised(miniature):
    result = miniature(6)
    assert "unsqueeze(-1)" in result.complaint
    compiled, eager = (
        Collector(result.make_river(2), result.head_for_dock, frames_per_batch=100, compile=mode)
        for mode in ("strict", False)
    )
    batch = next(iter(compiled))
    assert batch["next", "terminated"].any()
    assert_same(batch, next(iter(eager)), tolerance=1e-3)


@pytest.mark.filterwarnings("ignore:Fog keeps")
def test_both_groups_learn_from_workers(miniature):
    result = miniature(7)
    assert result.scores["returns", "boats", "reward"].shape == (32, 3)
    stepped = result.learner.optimizer.state
    assert all(stepped[weight]["exp_avg"].any() for weight in result.policy.parameters())


def test_a_loss_from_scratch_compiles_and_moves_its_targets(miniature):
    result = miniature(8)
    assert result.learner.compiled
    assert "cannot be compiled" in result.complaint
    torch.manual_seed(result.SEED)
    first = result.MLP(3, 1, [64, 64]).to(result.device)
    assert not next(result.loss.target_actor.parameters()).equal(next(first.parameters()))


def test_the_exported_offline_policy_is_the_trained_one(miniature):
    result = miniature(9)
    rows = result.data[:200].select("observation")
    exported = result.exported(observation=rows["observation"])["action"]
    assert exported.equal(result.policy(rows)["action"])
    assert result.data["source"].bincount().tolist() == [300] * 3
    result.scratch.cleanup()


def test_only_a_limit_that_binds_gets_a_price(miniature):
    result = miniature(10)
    prices = {label: history[-1, 3] for label, (_, history) in result.agents.items()}
    assert prices["PPO"] == 0 < prices["PPO-Lagrangian"]
    assert result.played["next", "plan"][:, 0, 0].equal(result.played["observation"][:, 0])


def test_a_changed_loss_is_swept_beside_the_original(miniature, monkeypatch):
    # Other tests may have used Polars, but these runs do not, and a new interpreter takes seconds.
    monkeypatch.setattr("rlkit.experiments.processes._can_fork", lambda _: sys.platform == "linux")
    result = miniature(11)
    logs = [(each.folder / "metrics.csv").read_text() for each in result.outcomes]
    assert ["clip_fraction" in text for text in logs] == [True, False] * 2
    assert (result.comparison.baseline, result.ours.runs) == ("ppo", 2)
    result.scratch.cleanup()


def test_the_file_from_a_table_gives_what_predict_does(miniature):
    result = miniature(12)
    flow = result.exported(observation=torch.tensor([[45.0, 3.0]]))["action"].item()
    assert flow == pytest.approx(result.policy.predict({"demand": 3, "level": 45})[0])
    result.scratch.cleanup()


@pytest.mark.slow
@each_script
def test_a_script_reaches_its_result_as_plain_python(script, tmp_path):
    needs_extras(script)
    env = {**os.environ, "MPLBACKEND": "agg", "RLKIT_TUTORIAL_QUICK": ""}
    subprocess.run([sys.executable, script], cwd=tmp_path, env=env, check=True)
