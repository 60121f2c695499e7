"""Unused columns that show rows which do not follow each other, and those that show nothing."""

from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from rlkit.data import load_table
from rlkit.data.tables import joins, log

N = np.arange(96)
RANDOM = np.random.default_rng(0).permutation(96)
SHIFTS = N // 8 * 24 + N % 8


def _at(hours, spelling="%d.%m.%Y %H:%M"):
    return [(datetime(2026, 1, 5, 6) + timedelta(hours=float(h))).strftime(spelling) for h in hours]


def _load(columns, **options):
    table = {"x": RANDOM / 2, "hour": N % 12, "a": N / 2, "r": N} | columns
    roles = {"observation": ["x", "hour"], "action": "a", "reward": "r"}
    return load_table(table, **roles, episode_end="terminated", **options)


@pytest.mark.parametrize(
    ("columns", "message", "way_out", "episodes"),
    [
        ({"M": [f"TR-0{n % 4}" for n in N]}, "row 1: .* M .* take turns", {"episode": ["M"]}, 4),
        ({"tank id": N % 3}, "take turns", {"episode": ["tank id"]}, 3),
        ({"M": N % 2, "Zeit": _at(N // 2)}, "take turns", {"episode": ["M"]}, 2),
        ({"Charge": N // 12}, "row 12: .* hour starts again", {"episode": ["Charge"]}, 8),
        ({"Episode": N // 32}, "row 32: .* like an episode's id", {"episode": ["Episode"]}, 3),
        ({"Zeit": _at(SHIFTS)}, "row 8: .* usual step", {"time": ["Zeit"]}, 12),
        ({"Zeit": _at(-N)}, "row 1: .* usual step", {"time": ["Zeit"]}, 1),
        ({"Zeit": _at(RANDOM)}, "usual step", {"time": ["Zeit"]}, 1),
        ({"step": N + N // 48}, "row 48: .* from 47 to 49", {"time": ["step"]}, 2),
        (
            {"Datum": _at(SHIFTS, "%d.%m.%Y"), "Uhr": _at(SHIFTS, "%H:%M")},
            "row 8: .* from 13:00 to 06:00",
            {"time": ["Datum", "Uhr"]},
            12,
        ),
    ],
)
def test_rows_that_do_not_follow_each_other_are_refused(columns, message, way_out, episodes):
    with pytest.raises(ValueError, match=rf"{message}.*in_order=True") as refusal:
        _load(columns)
    ((option, names),) = way_out.items()
    assert f"{option}={names!r}" in str(refusal.value)
    gap = {"max_gap": 1 if "step" in columns else 3600} if option == "time" else {}
    assert _load(columns, **way_out, **gap)["next", "done"].sum() == episodes
    assert _load(columns, in_order=True)["next", "done"].sum() == 1


def test_ordinary_unused_columns_raise_no_alarm():
    columns = {
        "comment": [{7: "checked", 50: "1.5 bar"}.get(n) for n in N],
        "nothing": [None] * 96,
        "mode": [("eco", "boost")[n // 12 % 2] for n in N],
        "firmware": [f"v{n // 40}" for n in N],
        "alarm": [f"E{n % 3}" for n in RANDOM],
        "order_id": [f"A{n}" for n in N],
        "weekday": _at(24 * N, "%a"),
        "phase": N % 4,
        "day": N // 12,
        "noise": RANDOM / 7,
        "Zeit": _at(N),
        "time": _at(N, "%H:%M"),
        "date": _at(N, "%Y-%m-%d"),
        "due": _at(24 * (RANDOM % 20), "%Y-%m-%d"),
        "event": _at(RANDOM.cumsum() / 60),
        "details": [{"n": 1}] * 96,
        "took": pl.Series([timedelta(seconds=3)] * 96),
    }
    assert len(_load(columns)) == 96


@pytest.mark.usefixtures("_blocks")
def test_only_the_first_rows_are_judged_but_a_named_time_is_whole(read, monkeypatch):
    for module in (log, joins):
        monkeypatch.setattr(module, "SAMPLE", 20)
    rows = " / ".join(f"{n},0.5,1,K{n % 2},{n % 30}" for n in range(40))
    with pytest.raises(ValueError, match=r"row 3: the unused column M .* take turns"):
        read(f"x,a,r,M,n / {rows}")
    with pytest.raises(ValueError, match="row 32: step goes back"):
        read(f"x,a,r,M,step / {rows}", episode="M")
