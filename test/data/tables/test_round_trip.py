"""Random episodes, written as tables in random ways, are read back equal."""

import csv
import random
from datetime import datetime, timedelta

import polars as pl
import pytest
import torch

from rlkit.data import dataset_info, episode_returns, from_episodes, load_table
from rlkit.data.buffers import memory
from rlkit.data.datasets import rows as dataset_rows
from rlkit.data.tables import sheets

MODES = ("boost", "café", "eco")
DATES = ("%Y-%m-%dT%H:%M:%S", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M %p", "%d %b %Y %H:%M:%S")


def _episodes(rng, mixed_ends):
    """Each has one more state than steps. The first passes through all the modes."""
    ended = rng.random() < 0.5
    for number in range(rng.randint(2, 5)):
        steps = rng.randint(2 if number else 4, 6)
        yield {
            "level": [rng.randrange(-(10**6), 10**6) / 16 + 1 / 32 for _ in range(steps + 1)],
            "mode": [rng.randrange(3) if number else step % 3 for step in range(steps + 1)],
            "flow": [rng.randrange(64) / 32 + 1 / 64 for _ in range(steps)],
            "profit": [rng.randrange(-40, 40) / 4 for _ in range(steps)],
            "terminated": rng.random() < 0.5 if mixed_ends else ended,
        }


def _rows(episode, number, finals):
    """An episode's rows. `finals` is where its final observation stands, if anywhere."""
    steps, start = len(episode["flow"]), datetime(2024, 1, 28, 22) + timedelta(number)
    for step in range(steps + (finals == "row")):
        row = {"day": 8 + number, "at": start + timedelta(hours=step)}
        row |= {"level": episode["level"][step], "mode": MODES[episode["mode"][step]]}
        row |= {name: [*episode[name], None][step] for name in ("flow", "profit")}
        if finals == "columns":
            row["next level"] = episode["level"][step + 1]
            row["next mode"] = MODES[episode["mode"][step + 1]]
        last = step == steps - 1
        yield row | {"won": last and episode["terminated"], "over": last}


def _write_text(rng, rows, file):
    delimiter = rng.choice(",;\t")
    signs = str.maketrans(*rng.choice([(",.", ",."), (",.", ".,"), (",.", "\xa0,")]))
    number, date = rng.choice(["{}", "{:,}", "{:.12E}"]), rng.choice(DATES)
    names = rng.sample(list(rows[0]), len(rows[0]))

    def spell(value):
        if isinstance(value, float):
            return number.format(value).translate(signs)
        if isinstance(value, bool):
            return rng.choice([str(value), str(value).upper(), str(int(value))])
        return value.strftime(date) if isinstance(value, datetime) else value

    with file.open("w", encoding=rng.choice(["utf-8", "utf-8-sig"]), newline="") as stream:
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        ending = rng.choice(["\n", "\r\n", "\r"])
        writer = csv.writer(stream, delimiter=delimiter, quoting=quoting, lineterminator=ending)
        writer.writerows([["Plant 3, level and flow"], ["day", "all"], []] * rng.randint(0, 1))
        writer.writerow(map(rng.choice([str, str.upper, str.title, " {} ".format]), names))
        for row in rows:
            writer.writerows([[""] * rng.choice([0, len(names)])] * (rng.random() < 0.1))
            writer.writerow(spell(row[name]) for name in names)
    return file


@pytest.mark.parametrize("seed", range(60))
def test_random_episodes_are_read_back_equal(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    if rng.random() < 0.3:
        monkeypatch.setattr(sheets, "FIRST_BLOCK", 300)
        monkeypatch.setattr(sheets, "BLOCK", 200)
        monkeypatch.setattr(dataset_rows, "CHUNK_BYTES", 200)
        monkeypatch.setattr(memory, "free_memory", lambda: 200)
    sign, finals = rng.choice(["ids", "flags", "gaps"]), rng.choice([None, "row", "columns"])
    flagged = sign == "flags" or rng.random() < 0.5
    episodes = list(_episodes(rng, flagged))
    parts = [list(_rows(episode, number, finals)) for number, episode in enumerate(episodes)]
    rows = [row for part in parts for row in part]

    options = {"observation": ["level", "mode"], "action": "flow", "reward": "profit"}
    options["next_observation"] = ["next_level", "next_mode"] * (finals == "columns")
    if flagged:
        options |= {"terminated": "won", "done": "over"}
    else:
        options["episode_end"] = "terminated" if episodes[0]["terminated"] else "truncated"
    if sign == "ids":
        options["episode"] = "day"
    if sign == "gaps" or (sign == "ids" and rng.random() < 0.5):
        options |= {"time": "at", "max_gap": 3600}
        rng.shuffle(rows)
    elif sign == "ids":
        rows = [part[step] for step in range(7) for part in parts if step < len(part)]
        options["episode_scope"] = "table"

    source = pl.DataFrame(rows)
    if (form := rng.choice(["text"] * 4 + ["parquet", "frame"])) == "text":
        source = _write_text(rng, rows, tmp_path / "log.csv")
    elif form == "parquet":
        source.write_parquet(tmp_path / "log.parquet")
        source = tmp_path / "log.parquet"
    data = load_table(source, **options)

    seen = slice(None) if finals else slice(-1)
    expected = from_episodes(
        {
            "observations": {"observation": each["level"][seen], "mode": each["mode"][seen]},
            "actions": each["flow"],
            "rewards": each["profit"],
            "terminated": each["terminated"],
            "truncated": not each["terminated"],
        }
        for each in episodes
    )
    torch.testing.assert_close(data.to_dict(), expected.to_dict(), rtol=0, atol=0)
    assert episode_returns(data).tolist() == [sum(each["profit"]) for each in episodes]
    assert dataset_info(data).observation_columns[1].labels == MODES
