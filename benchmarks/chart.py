"""The chart in docs/benchmarks.md: python -m benchmarks.chart TIMES.json docs/benchmark.svg."""

import json
import statistics
import sys
from pathlib import Path

from matplotlib import pyplot

PANELS = {
    "Save, with fsync": "1.2 GB of weights: save",
    "Load into a model, cold": "1.2 GB of weights: load into a model, cold",
    "Load into a model, warm": "1.2 GB of weights: load into a model, warm",
}
COLOURS = {"safeckpt": "#1f77b4", "the raw disk": "#dddddd"}


def draw(recorded: dict[str, dict[str, list[float]]], path: str) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "safeckpt", "font.size": 9})
    figure, panels = pyplot.subplots(len(PANELS), figsize=(7, 6), layout="constrained")
    for panel, (title, key) in zip(panels, PANELS.items(), strict=True):
        for name, times in sorted(recorded[key].items(), key=lambda item: -statistics.median(item[1])):
            median = statistics.median(times)
            spread = [[median - min(times)], [max(times) - median]]
            bar = panel.barh(name, median, xerr=spread, color=COLOURS.get(name, "#999999"), error_kw={"lw": 0.7})
            panel.bar_label(bar, [f"{median:.2f} s"], padding=3)
        panel.set_title(f"{title}: 1.2 GB, median and range", loc="left", fontweight="bold")
        panel.set_xticks([])
        panel.margins(x=0.12)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
