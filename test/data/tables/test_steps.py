"""Which rows form an episode, in which order, and what ends it."""

import pytest

from rlkit.data import audit, episode_returns


def _episodes(data):
    """Each episode's observations with the final one, and "!" if it terminated."""
    found, seen = [], []
    for row in data.unbind(0):
        seen.append(f"{row['observation'][0]:g}")
        if row["next", "done"]:
            end = "!" if row["next", "terminated"] else ""
            found.append(f"{' '.join(seen)} {row['next', 'observation'][0]:g}{end}")
            seen = []
    return found


def _log(header, *rows):
    """A table whose x and r count from 1, with these further columns."""
    lines = (f"{number},0.5,{number},{row}" for number, row in enumerate(rows, 1))
    return " / ".join([f"x,a,r,{header}", *lines])


ID, CUT, ASK = {"episode": "id"}, {"episode_end": "truncated"}, {"episode_end": None}
TIMED, BERLIN = {"time": "t"}, {"time": "t", "time_zone": "Europe/Berlin"}
AUTUMN = [f"2024-10-27 {clock}" for clock in ("01:40", "02:15", "02:50", "02:25", "03:00")]
SPRING = [f"31.03.2024 {clock}" for clock in ("1:00", "1:30", "3:00", "3:30")]
MONTHS = ["01/02/2024", "02/02/2024", "03/02/2024", "04/02/2024", "01/03/2024"]
BACK = _log("id", *"aaabbbaaa")


@pytest.mark.parametrize(
    ("text", "options", "episodes"),
    [
        (_log("id", 1, 1, 2, 2), ID, ["1 2 2!", "3 4 4!"]),
        (_log("id", 10, 9, 10, 9), ID | CUT, ["2 4", "1 3"]),
        (_log("id", "007", "007", 7, 7), ID | CUT, ["1 2", "3 4"]),
        (_log("id", *[2**60 + n // 2 for n in range(4)]), ID | CUT, ["1 2", "3 4"]),
        (
            _log("id,k", "a,1", "a,1", "a,2", "b,2"),
            {"episode": ["id", "k"]},
            ["1 2 2!", "3 3!", "4 4!"],
        ),
        (_log("id", *"aaAA"), ID | CUT | {"categories": "id"}, ["1 2", "3 4"]),
        (_log("t,f", "0,0", "1,1", "9,0", "10,1"), TIMED | {"done": "f"}, ["1 2 2!", "3 4 4!"]),
        (BACK, ID | CUT | {"episode_scope": "run"}, ["1 2 3", "4 5 6", "7 8 9"]),
        (BACK, ID | CUT | {"episode_scope": "table"}, ["1 2 3 7 8 9", "4 5 6"]),
        (
            _log("id,f", "a,", "a,yes", "b,no", "b,", "a,0"),
            ID | ASK | {"terminated": "f"},
            ["1 2 2!", "3 4"],
        ),
        (_log("f", 0, 1, 0, 0), {"done": "f"}, ["1 2 2!", "3 4"]),
        (
            _log("f,g", "0,0", "1,1", "0,0", "1,0"),
            ASK | {"done": "f", "truncated": "g"},
            ["1 2", "3 4 4!"],
        ),
        (_log("f", "TRUE", "FALSE", "TRUE"), {"is_init": "f"}, ["1 2 2!", "3 3!"]),
        (_log("n", *"nnnn"), ASK | {"max_episode_steps": 2}, ["1 2", "3 4"]),
        (_log("t", 0, 1, 5, 6), TIMED | {"max_gap": 2}, ["1 2 2!", "3 4 4!"]),
        (_log("id,t", "a,0", "a,1", "a,5", "a,6"), ID | TIMED | {"max_gap": 2}, ["1 2", "3 4 4!"]),
        (_log("t", 0, 1, 2, 9), TIMED | {"max_gap": float("inf")}, ["1 2 3 4 4!"]),
        (
            _log("t", *[1700000000 + n / 10 for n in range(4)]),
            TIMED | {"max_gap": 0.1},
            ["1 2 3 4 4!"],
        ),
        (_log("t", *[17 * 10**17 + n for n in (2, 0, 1)]), TIMED, ["2 3 1 1!"]),
        (_log("t", "3/1/24 12:00 AM", "2/29/24 11:00 PM", "3/1/24 1:00 AM"), TIMED, ["2 1 3 3!"]),
        (_log("t", "1 Mar 2024", "29 Feb 2024 23:00", "1 Mar 2024 01:00:00"), TIMED, ["2 1 3 3!"]),
        (_log("t", "2024-10-27T02:00+01:00", "2024-10-27T02:30+02:00"), TIMED, ["2 1 1!"]),
        (_log("d,t", "14.1.24,00:00", "13.1.24,23:59"), {"time": ["d", "t"]}, ["2 1 1!"]),
        (
            _log("t", *MONTHS),
            TIMED | {"date_format": "%d/%m/%Y", "max_gap": 86400},
            ["1 2 3 4 4!", "5 5!"],
        ),
        (_log("t", '"6:30:00,25"', '"6:30:00,125"'), TIMED, ["2 1 1!"]),
        (_log("t", 20240201, 20240131, 20240202), TIMED | {"date_format": "%Y%m%d"}, ["2 1 3 3!"]),
        (_log("t", *AUTUMN), BERLIN, ["1 2 3 4 5 5!"]),
        (_log("t", *SPRING), BERLIN, ["1 2 3 4 4!"]),
        (_log("step", 2, 1), {"in_order": True}, ["1 2 2!"]),
        (_log("y", 2.001, 2.5, 4, 9), CUT | {"next_observation": "y"}, ["1 2 2.5", "3 4 9"]),
        (
            _log("id,y", "a,2", "a,7", "a,4", "a,"),
            ID | {"next_observation": "y"},
            ["1 2 7", "3 4 4!"],
        ),
    ],
)
def test_episodes_follow_ids_flags_and_time(read, text, options, episodes):
    assert _episodes(read(text, **options)) == episodes


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (_log("id", 1, 1), ID | ASK, "single episode with no end.*last row, 3.*episode_end="),
        (_log("f", 0, 0), ASK | {"terminated": "f"}, "single episode with no end"),
        (_log("id", 1, 1, 2), ID | ASK, "explains the end at row 3. Pass episode_end="),
        (_log("f", 0, 1, 0), ASK | {"done": "f"}, "'f' does not say.*episode_end="),
        (_log("f", 0, 2), {"done": "f"}, "row 3: f is '2', but a flag is"),
        (_log("id", 1, ""), ID, "row 3: id is empty"),
        (_log("id", "1.23457E+15"), ID, "row 2: id is .*a spreadsheet has rounded"),
        (_log("id", 1, 1, "Total"), ID, "row 4: id is 'Total', as in a row of totals"),
        (_log("id", "mon", "Mon"), ID, "row 3: id is 'Mon', another id in another.*categories="),
        (_log("id", *"11221122"), ID, "row 6: the id of .*row 3 comes back"),
        (BACK, ID, "row 8: the id of .*row 4 comes back.*episode_scope="),
        (_log("t", 0, 1, 2, 1), TIMED, "row 5: t is 1, a duplicate of the time stamp in .*row 3"),
        (
            _log("t", 0, 1, 2, 4),
            TIMED,
            "row 5: t moves on by 2, but usually by at most 1.*max_gap=",
        ),
        (_log("t", 0, ""), TIMED, "row 3: t is empty"),
        (_log("t", *MONTHS), TIMED, "row 2: t is '01/02/2024', which may start.*date_format="),
        (_log("t", "2024-01-01", "soon"), TIMED, "row 3: t is 'soon', which is not a date"),
        (_log("t", *AUTUMN[1:3], "2024-10-27 02:05"), TIMED, "row 4: t goes back.*time_zone="),
        (_log("t", *SPRING), TIMED, "row 4: t moves on by 5400 seconds.*time_zone="),
        (_log("t", *SPRING), TIMED | {"time_zone": "Berlin"}, "not a zone"),
        (_log("Step", 2, 1), {}, "row 3: Step goes back within an episode.*time='Step'"),
        (_log("y", *[0] * 12), {"next_observation": "y"}, "row 2: the next observation is not"),
        (_log("y", "", 3), {"next_observation": "y"}, "row 2: y is empty"),
        (_log("id", 1, 2), ID | CUT, "no transitions"),
    ],
)
def test_what_the_rows_cannot_tell_is_asked(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


def test_an_id_in_several_files_is_one_episode_only_if_time_or_the_user_says_so(read):
    files = _log("id,t", "a,0", "a,1"), _log("id,t", "a,2", "a,3")
    with pytest.raises(
        ValueError, match=r"log1\.csv, row 2: the id of .*log\.csv, row 3 comes back"
    ):
        read(*files, **ID)
    assert _episodes(read(*files, episode_scope="file", **ID)) == ["1 2 2!"] * 2
    assert _episodes(read(*files[::-1], **ID | TIMED)) == ["1 2 1 2 2!"]


def test_a_reward_on_the_last_row_counts_however_the_episode_ends(read):
    text = "id,x,a,r / 1,1,0.5,1 / 1,2,0.5,0 / 1,3,0.5,8 / 2,4,0.5,0 / 2,5,0.5,4"
    ended, cut = read(text, **ID), read(text, **ID | CUT)
    assert (len(ended), len(cut)) == (5, 3)
    for data in (ended, cut):
        assert episode_returns(data, gamma=0.5).tolist() == [3, 2]
        assert audit(data) == []
    with pytest.raises(ValueError, match=r"would have a reward.*episode_end='terminated'"):
        read(text.replace("0.5,1", "0.5,0"), **ID | CUT)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("1,1,0.5, / 1,2,0.5, / 1,3,0.5,8 / 2,4,0.5, / 2,5,0.5,", {}),
        ("1,1,0.5, / 1,2,0.5, / 1,3,0.5,8 / 1,4,, / 2,4,0.5, / 2,5,0.5, / 2,6,,", {}),
        ("1,1,1, / 1,2,1, / 1,3,1, / 1,4,1,8 / 2,4,1, / 2,5,1, / 2,6,1,", {"reward_row": "next"}),
    ],
)
def test_an_empty_reward_is_zero_only_if_the_user_says_so(read, rows, options):
    with pytest.raises(ValueError, match=r"r is empty.*pass empty_reward='zero'\.$"):
        read(f"id,x,a,r / {rows}", **ID | options)
    data = read(f"id,x,a,r / {rows}", empty_reward="zero", **ID | options)
    assert data["next", "reward"].flatten().tolist() == [0, 0, 8, 0, 0]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        ("1,1,0.5,5,0 / 1,2,0.5,6,0 / 1,3,,,1 / 2,4,0.5,7,0 / 2,5,nan,nan,0 / 3,9,,,0", ID),
        ("1,1,0.5,5,0 / 1,2,0.5,6,1 / 1,3,,0,0 / 2,4,0.5,7,0 / 2,5,,0,0", ID),
        ("1,1,0.5,5,0 / 1,2,0.5,6,1 / 1,3,,, / 2,4,0.5,7,0 / 2,5,,,", {}),
        ("1,1,0.5,5,0 / 1,2,0.5,6,0 / 1,3,0.5,,1 / 2,4,0.5,7,0 / 2,5,0.5,,0", ID),
        ("1,1,0.5,5,0 / 1,2,0.5,4,0 / 1,3,,2,1 / 2,4,0.5,0,0 / 2,5,,7,0", {"reward_row": "same"}),
        ("1,1,0.5,,0 / 1,2,0.5,5,0 / 1,3,,6,1 / 2,4,0.5,,0 / 2,5,0.5,7,0", {"reward_row": "next"}),
    ],
)
def test_a_last_row_without_an_action_holds_the_final_observation(read, rows, options):
    data = read(f"id,x,a,r,f / {rows}", terminated="f", **options)
    assert _episodes(data) == ["1 2 3!", "4 5"]
    assert data["next", "reward"].flatten().tolist() == [5, 6, 7]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,1,0.5,5 / 1,2,,3", "row 3: r is 3 in a row without an action.*reward_row="),
        ("1,1,0.5, / 1,2,,3", "row 2: r is empty.*reward_row='next'"),
        ("1,1,0.5,5 / 1,2,0.5, / 2,1,0.5,5 / 2,2,0.5,5", "row 3: r is empty"),
        ("1,1,0.5,5 / 1,2,, / 1,3,0.5,5", "row 3: a is empty"),
    ],
)
def test_other_empty_actions_and_rewards_are_refused(read, rows, message):
    with pytest.raises(ValueError, match=message):
        read(f"id,x,a,r / {rows}", **ID)
