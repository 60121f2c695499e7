"""A torch that lacks its private names costs compiling, and nothing else."""

import re
import subprocess
import sys
from pathlib import Path

import rlkit

PROGRAM = """
import importlib, types, warnings
import torch
from tensordict import TensorDict

import_module = importlib.import_module
importlib.import_module = lambda name: types.ModuleType(name)  # Every name is missing.
import rlkit._torch
importlib.import_module = import_module
import rlkit.recipes, rlkit.testing
from rlkit.training import Learner

class Fit(torch.nn.Linear):
    def forward(self, td):
        return TensorDict(loss=(super().forward(td["x"]) - 1).square().mean())

for compile in (False, True):
    with warnings.catch_warnings(record=True) as caught:
        adam = torch.optim.Adam((loss := Fit(2, 1)).parameters(), 0.1)
        learner = Learner(loss, adam, compile=compile)
        out = learner.steps(TensorDict(x=torch.randn(100, 8, 2), batch_size=[100, 8]))
    assert out["loss"] < 0.01 and not learner.compiled
    print([str(each.message) for each in caught])
"""


def test_training_goes_on_eagerly_after_one_warning_that_names_what_is_missing():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    eager, compiled = done.stdout.splitlines()
    assert eager == "[]"
    assert compiled.count("cannot be compiled") == compiled.count("_pop_mode_temporarily") == 1


def test_no_file_reaches_for_them_but_through_that_list():
    private = re.compile(r'(?<!")\btorch(\.\w+)*\._[^_]|^from torch\S* import .*\b_[^_]', re.M)
    assert all(map(private.search, ["x = torch._C.name", "from torch.a import b, _c"]))
    files = Path(rlkit.__file__).parent.rglob("*.py")
    assert [file.name for file in files if private.search(file.read_text())] == []
