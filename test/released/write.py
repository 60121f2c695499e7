"""How the folder `0.1.0` was written: `python write.py 0.1.0`, with that release installed.

`scores.json` holds what the release itself made of each run: its score, and its last training
return and score after it was resumed, to `longer`.
"""

import io
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from rlkit.cli import main
from rlkit.data import load_dataset
from rlkit.training import Run

ON = "--frames 64 --num-envs 2 --steps 16 --epochs 2 --minibatch-size 16"
OFF = "--frames 96 --num-envs 2 --steps 4 --init-random-frames 32 --batch-size 8 --buffer-size 200"
TEAM = "--frames 40 --num-envs 2 --steps 10 --epochs 1 --minibatch-size 10"
DATA = "--dataset dataset --updates 6 --batch-size 8 --curve-points 0"
RUNS = {
    "on-policy": f"ppo Pendulum-v1 --backend gymnasium {ON}",
    "mujoco": f"ppo Hopper-v5 --backend gymnasium {ON}",
    "envpool": f"ppo Pendulum-v1 --backend envpool {ON}",
    "native": f"ppo CartPole-v1 --backend native {ON}",
    "recurrent": f"ppo CartPole-v1 --backend gymnasium --recurrent lstm {ON}",
    "own-env": f"ppo released_envs:Depot-v0 {ON} --hidden-sizes 2",
    "six-values": f"ppo-lag released_envs:Risky-v0 {ON}",
    "off-policy": f"sac Pendulum-v1 --backend gymnasium {OFF}",
    "mask-in-info": f"dqn Taxi-v4 --backend gymnasium {OFF} --hidden-sizes 2",
    "unfinished": f"dqn CartPole-v1 --backend gymnasium --distribution c51 --num-atoms 5 {OFF}",
    "multi-agent": f"mappo mpe2/simple_spread_v4 {TEAM}",
    "offline": f"iql Pendulum-v1 --backend gymnasium {DATA}",
}
QUIET = "--hidden-sizes 4 --eval-episodes 3 --no-compile --no-progress"


def train(name, out):
    algorithm, env, *flags = RUNS[name].split()
    return main(["train", algorithm, env, *QUIET.split(), *flags, "--out", out])


def interrupted(name):
    log = Run.log

    def stop_midway(run, outputs):
        log(run, outputs)
        if run.remaining < 0.5:
            Run.log = log
            signal.raise_signal(signal.SIGINT)

    Run.log = stop_midway
    assert train(name, name) == 130


def scores(name):
    config = json.loads(Path(name, "config.json").read_text())
    unit = "frames" if "frames" in config else "updates"
    found = {"longer": [f"--{unit}", str(config[unit] * (1 if name == "unfinished" else 2))]}
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["eval", name]) == 0
    found["eval_return"] = float(printed.getvalue().split()[-1])
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(name, f"{scratch}/run")
        command = ["train", config["algorithm"], config["env"], "--out", copy, "--resume"]
        assert main([*command, *found["longer"]]) == 0
        found["resumed_return"] = json.loads(Path(copy, "summary.json").read_text())["eval_return"]
        header, *_, last = Path(copy, "metrics.csv").read_text().splitlines()
    row = dict(zip(header.split(","), last.split(","), strict=True))
    found["last_row"] = {k: float(v) for k, v in row.items() if v and k != "train_seconds"}
    return found


if __name__ == "__main__":
    os.mkdir(sys.argv[1])
    os.chdir(sys.argv[1])
    for name in RUNS:
        if name == "offline":
            collect = "collect off-policy --frames 260 --out dataset --no-progress"
            assert main(collect.split()) == 0
        interrupted(name) if name == "unfinished" else train(name, name)
    found = {name: scores(name) for name in RUNS}
    sums = load_dataset("dataset").flatten_keys().items()
    found["dataset"] = {key: value.double().sum().item() for key, value in sums}
    Path("scores.json").write_text(json.dumps(found, indent=1) + "\n")
    for file in [*Path().glob("*/curve.png"), *Path().glob("*/run.lock")]:
        file.unlink()
