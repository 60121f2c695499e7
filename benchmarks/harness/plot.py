"""Draw the README's plot from the table in the manual: `python -m benchmarks.harness.plot`."""

from matplotlib.figure import Figure

from benchmarks.harness.turns import ROOT

HEADLINES = {  # By the case and the peer in the table.
    ("Training: PPO, 100k frames of Gymnasium's CartPole", "Stable-Baselines3"): "PPO on CartPole",
    ("Process: PPO on Gymnasium's CartPole, cold", "Stable-Baselines3"): "The same, whole process",
    ("Training: PPO, the same on the native CartPole", "Rejax"): "PPO on the native CartPole",
    ("Process: PPO on the native CartPole, cold", "Rejax"): "The same, whole process",
    ("Training: PPO, a frame of HalfCheetah", "Stable-Baselines3"): "PPO on HalfCheetah",
    ("Training: SAC, a step of Pendulum, 2×64", "SBX"): "SAC on Pendulum, 2×64",
    ("Training: SAC, a step of Pendulum, 2×256", "SBX"): "SAC on Pendulum, 2×256",
    ("Update: SAC", "TorchRL, compiled"): "A compiled SAC update, 2×64",
    ("Collector frame: HalfCheetah, compiled, sync", "TorchRL"): "Collecting on HalfCheetah",
    ("Buffer: sample from 1M transitions", "TorchRL"): "Sampling from 1M transitions",
}
COLOURS = {"Stable-Baselines3": "C0", "Rejax": "C1", "SBX": "C3", "TorchRL": "C2"}


def ratios(page):
    """The ratios in the first table of a page, by their case and peer."""
    found, case = {}, ""
    for line in page[page.index("\n|") + 1 :].split("\n\n")[0].splitlines()[2:]:
        title, _, peer, _, ratio, *_ = (cell.strip() for cell in line.split("|")[1:-1])
        case = title or case
        if ratio:  # An absent peer has none.
            found[case, peer] = float(ratio)
    return found


def main():
    found = ratios((ROOT / "docs" / "performance.md").read_text("utf-8"))
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        rows = {row: found[key] for row, key in enumerate(HEADLINES) if key[1].startswith(peer)}
        bars = axes.barh(list(rows), list(rows.values()), color=colour, label=peer)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.set_yticks(range(len(HEADLINES)), HEADLINES.values())
    axes.set_xlabel("How many times faster rlkit is, on one torch thread")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right", bbox_to_anchor=(1.03, 0.72))
    figure.savefig(ROOT / "docs" / "img" / "speed.png", dpi=110)


if __name__ == "__main__":
    main()
