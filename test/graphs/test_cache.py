"""Inductor, its libraries on disk, and what it needs of the machine."""

import json
import os
import subprocess
import sys

import pytest
import torch

from rlkit.graphs import Graph, backends

X, Y = ("x",), ("y",)

SCRIPT = """
import json, sys, warnings, torch
from rlkit.graphs import Graph
torch.set_num_threads(1)
graph = Graph(lambda leaves: {{("y",): leaves["x",] * {factor}}})
with warnings.catch_warnings(record=True) as caught:
    y = graph({{("x",): torch.ones(3)}})["y",]
compiler = "torch._inductor.compile_fx" in sys.modules
print(json.dumps([y[0].item(), graph.compiled, compiler, [str(w.message) for w in caught]]))
"""


def run_script(folder, factor, **environment):
    environment |= {"RLKIT_BACKEND": "inductor", "TORCHINDUCTOR_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", SCRIPT.format(factor=factor)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return json.loads(done.stdout)


def test_inductor_code_is_stored_reloaded_and_changes_no_setting(monkeypatch, tmp_path):
    from torch._inductor import compile_fx, config

    monkeypatch.setenv("RLKIT_BACKEND", "inductor")
    path = backends._library_path
    monkeypatch.setattr(backends, "_library_path", lambda trace: tmp_path / path(trace).name)
    settings, net = config.get_config_copy(), torch.nn.Linear(3, 2)
    x = torch.randn(4, 3)

    def result():
        graph = Graph(lambda leaves: {Y: net(leaves[X]).tanh()}, watch=[net], compile="strict")
        return graph({X: x})[Y]

    torch.testing.assert_close(result(), net(x).tanh())
    assert config.get_config_copy() == settings
    assert len(list(tmp_path.glob("*.so"))) == 1

    monkeypatch.setattr(compile_fx, "compile_fx", None)
    net.reset_parameters()
    torch.testing.assert_close(result(), net(x).tanh())


@pytest.mark.slow
def test_a_second_process_loads_no_compiler_and_never_runs_stale_code(tmp_path):
    assert run_script(tmp_path, 2)[:3] == [2, True, True]
    assert run_script(tmp_path, 2)[:3] == [2, True, False]
    assert run_script(tmp_path, 3)[:3] == [3, True, True]
    for library in (tmp_path / "rlkit").glob("*.so"):
        library.write_bytes(b"damaged")
    assert run_script(tmp_path, 2)[:3] == [2, True, True]


@pytest.mark.slow
def test_a_missing_compiler_is_named(tmp_path):
    y, compiled, _, warnings = run_script(tmp_path, 2, CXX=str(tmp_path / "no-such-compiler"))
    assert (y, compiled) == (2, False)
    assert sum("no working C++ compiler" in message for message in warnings) == 1
