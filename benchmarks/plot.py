"""Draws the README's plot from the first table of docs/performance.md. It needs matplotlib.

python -m benchmarks.plot
"""

import itertools
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {"single": "One stream", "prefill": "A long prompt", "chat": "16 chats", "prefix": "16 chats, shared prefix"}
OURS, THEIRS = "#0b6bcb", "#a9b2bb"


def first_table() -> list[list[str]]:
    lines = itertools.dropwhile(
        lambda line: not line.startswith("|"), (DOCS / "performance.md").read_text().split("\n")
    )
    return [[cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in itertools.takewhile(bool, lines)]


def main() -> None:
    (_, *workloads), _, *rows = first_table()
    names = [row[0] for row in rows]
    is_ours = [name.startswith("Outlast") for name in names]
    places = list(itertools.accumulate(1 + 0.6 * ours for ours in is_ours))  # a gap before each precision
    figure, panels = plt.subplots(1, len(workloads), sharey=True, figsize=(10, 3.8), layout="constrained")
    for column, (workload, panel) in enumerate(zip(workloads, panels, strict=True), 1):
        rates = [float(re.match(r"[\d.]*", row[column])[0] or 0) for row in rows]
        bars = panel.barh(places, rates, color=[OURS if ours else THEIRS for ours in is_ours])
        panel.bar_label(bars, [f"{rate:.0f}" if rate else "not run" for rate in rates], padding=3, fontsize=9)
        panel.set_title(TITLES[workload], loc="left", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.2 * max(rates)))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].set_yticks(places, names)
    panels[0].invert_yaxis()
    figure.supxlabel(
        "Tokens a second. Outlast's default stores each weight in 12 bits, with a scale for every 64", fontsize=10
    )
    figure.savefig(DOCS / "images/speed.png", dpi=130)


if __name__ == "__main__":
    main()
