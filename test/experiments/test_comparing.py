import csv
import math
from pathlib import Path

import pytest

from rlkit.cli import main
from rlkit.experiments import compare

RELEASED = Path(__file__).parents[1] / "released/0.1.0"


@pytest.fixture
def write_runs(write_run):
    def write(algorithm, env, scores, **changes):
        return [write_run(algorithm, env, seed, x, **changes) for seed, x in enumerate(scores)]

    return write


def table(path="runs/compare.csv"):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_scores_by_task_and_overall(write_runs, capsys):
    write_runs("a2c", "A-v0", [0, 10, 20, 30, 40])
    write_runs("ppo", "A-v0", [50, 60, 70, 80, 100])
    write_runs("a2c", "B-v0", [-10, -8, -6, -4, -2])
    write_runs("ppo", "B-v0", [-9, -8, -5, -4, 0])
    found = compare("runs")
    assert (found.baseline, found.ranges) == ("a2c", {"A-v0": (0, 100), "B-v0": (-10, 0)})
    assert found["A-v0", "ppo"].iqm.value == pytest.approx(70)
    assert found["B-v0", "ppo"].improvement.value == pytest.approx((1 + 1.5 + 3 + 3.5 + 5) / 25)
    assert found["overall", "ppo"].improvement.value == pytest.approx((1 + 14 / 25) / 2)
    middle = [0.5, 0.5, 0.6, 0.6, 0.7, 0.8]
    assert found["overall", "ppo"].iqm.value == pytest.approx(sum(middle) / 6)
    verdicts = [row.verdict for row in found.results if row.variant == "ppo"]
    assert verdicts == ["higher", "no clear difference", "higher"]
    assert compare("runs", baseline="ppo")["A-v0", "a2c"].verdict == "lower"
    given = compare("runs", ranges={"A-v0": [0, 1000], "B-v0": [-100, 0]})["overall", "ppo"]
    assert given.iqm.value == pytest.approx((0.07 + 0.08 + 0.1 + 0.91 + 0.92 + 0.95) / 6)

    assert main(["compare", "runs"]) == 0
    assert "0 and 100 on A-v0; -10 and 0 on B-v0" in capsys.readouterr().out
    for row, result in zip(table(), found.results, strict=True):
        assert (row["task"], row["variant"], row["verdict"]) == (*result[:2], result.verdict)
        assert [float(row[n]) for n in ("iqm", "iqm_low", "iqm_high")] == pytest.approx(result.iqm)
    assert Path("runs/compare.png").read_bytes().startswith(b"\x89PNG")

    panels = {axes.get_title(): axes for axes in reversed(found.figure().axes)}
    assert [line.get_ydata()[-1] for line in panels["A-v0"].lines] == pytest.approx([20, 70])
    assert panels["overall"].lines[1].get_xydata()[-1] == pytest.approx([1, sum(middle) / 6])


def test_no_verdict_comes_from_too_few_seeds(write_runs):
    write_runs("a2c", "A-v0", [0, 1, 2, 3, 4])
    write_runs("ppo", "A-v0", [100, 101, 102, 103])
    found = compare("runs")
    assert found["A-v0", "ppo"].verdict == "too few seeds to tell"
    assert "A verdict needs 5" in str(found)


def test_runs_that_do_not_count_are_named_with_the_reason(write_runs, write_run):
    _, unfinished, diverged, damaged, _ = write_runs("ppo", "A-v0", [1, None, math.nan, 9, 3])
    (damaged / "summary.json").write_text("{")
    mended = {"starts": [{}, {"changed": {"lr": [1, 2]}}]}
    repeat = write_run("ppo", "A-v0", 0, 1000)
    write_run("ppo", "A-v0", 1, summary={"eval_return": 5, "stopped_early": True}, edit=mended)
    found = compare("runs")
    assert found["A-v0", "ppo"][3:5] == (3, 4)
    assert found["A-v0", "ppo"].iqm.value == pytest.approx(3)
    reasons = {unfinished: "not finished", diverged: "no finite", damaged: "damaged"}
    reasons[repeat] = f"repeats the seed of {Path('runs/000')}"
    assert found.left_out.keys() == reasons.keys()
    for folder, reason in reasons.items():
        assert reason in found.left_out[folder]
        assert f"Left out: {folder} " in str(found)
    assert "3 of 7" in str(found)
    for doubt in "stopped early", "began with other settings":
        assert f"These runs {doubt}, and count: {Path('runs/006')}." in found.notes


def test_a_variant_that_lacks_a_task_has_no_overall_score(write_runs):
    write_runs("a2c", "A-v0", [9, 9], frames=10)
    write_runs("ppo", "A-v0", [1, 2], frames=20)
    write_runs("ppo", "B-v0", [4, 4], frames=20)
    found = compare("runs")
    assert [row.variant for row in found.results if row.task == "overall"] == [found.baseline]
    assert found["overall", "ppo, frames=20"].iqm.value == pytest.approx((1 / 8 + 0.5) / 2)
    assert "a2c, frames=10 has no overall score, since it has no run on B-v0." in found.notes
    assert "On A-v0, variants trained for 10 to 20 steps." in found.notes
    assert compare("runs", baseline="a2c, frames=10")["B-v0", "ppo, frames=20"].verdict == ""


def test_another_metric_and_a_run_without_curves(write_run):
    folder = write_run("ppo", "A-v0", 0, summary={"eval_return": 1, "eval_success": 0.25})
    (folder / "metrics.csv").unlink()
    assert main(["compare", "runs", "--metric", "eval_success", "--out", "elsewhere"]) == 0
    (row,) = table("elsewhere/compare.csv")
    assert (row["metric"], row["iqm"], row["iqm_low"]) == ("eval_success", "0.25", "")


def test_names_stay_text_in_the_table_and_the_picture(write_run):
    for name in "=1+1", "_$x_$":
        write_run("ppo", "A-v0", 0, -5, edit={"algorithm": name, "env": "@$a_$"})
    assert main(["compare", "runs"]) == 0
    cells = [(row["task"], row["variant"], row["iqm"]) for row in table()]
    assert cells == [("'@$a_$", "'=1+1", "-5"), ("'@$a_$", "_$x_$", "-5")]
    (legend,) = compare("runs").figure().legends
    assert [text.get_text() for text in legend.texts] == ["=1+1 (baseline)", "_$x_$"]


def test_the_picture_keeps_to_the_baseline_and_the_highest_variants(write_run):
    for number in range(1, 13):
        write_run("ppo", "A-v0", 0, number, lr=number + 10)
    (legend,) = compare("runs").figure().legends
    names = ["ppo, lr=11.0 (baseline)", *(f"ppo, lr={n}.0" for n in range(14, 23))]
    assert [text.get_text() for text in legend.texts] == names


def test_all_runs_of_the_release_are_scored_or_named():
    found = compare(RELEASED)
    folders = list(RELEASED.glob("*/config.json"))
    counted = sum(row.runs for row in found.results if row.task != "overall")
    assert counted + len(found.left_out) == len(folders)
    assert found.left_out[RELEASED / "unfinished"] == "has not finished"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "rlkit compare DIR"),
        ("nowhere", "nowhere is not a run folder"),
        ("runs/001", "001 has not finished"),
        ("runs --metric eval_retrun", "Did you mean eval_return"),
        ("runs --baseline pop", "There are: ppo"),
        ('runs --ranges {"A":[0,1]}', "no task 'A'"),
        ('runs --ranges {"A-v0":[1,1]}', "a score and a higher one"),
    ],
)
def test_bad_input_is_explained(write_runs, capsys, arguments, message):
    write_runs("ppo", "A-v0", [1, None])
    assert main(["compare", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
