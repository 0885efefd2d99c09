"""The study's figures, tables and plots, and their place in docs/study.md."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from matplotlib.figure import Figure
from study_runs import Result

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#777777")
HEADER = ("Area", "Final", "Depth 12", "Collapsed")


def area(result: Result) -> float:
    """The mean height of the learning curve, so 1 is a task that was solved from the start."""
    return float(np.trapezoid(result["score"], result["episodes"]) / result["episodes"][-1])


def final(result: Result) -> float:
    return result["score"][-1]


def unseen(result: Result) -> float:
    return result["unseen_score"][-1]


def estimate(seeds: Sequence[Result], figure: Callable[[Result], float]) -> str:
    """The mean and its standard error."""
    values = [figure(result) for result in seeds]
    return f"{fmean(values):.2f} ± {stdev(values) / len(values) ** 0.5:.2f}"


def scores(seeds: Sequence[Result]) -> list[str]:
    """The cells under `HEADER`."""
    collapsed = sum(final(result) < result["score"][0] for result in seeds)
    return [*(estimate(seeds, figure) for figure in (area, final, unseen)), str(collapsed)]


def clipped(seeds: Sequence[Result]) -> str:
    return format(fmean(fmean(result["clip_fraction"]) for result in seeds), ".1%")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def plot(name: str, panels: Mapping[str, Mapping[str, Sequence[Result]]]) -> str:
    """Each line is the mean of the seeds, in a band of one standard error."""
    figure = Figure(figsize=(max(7, 3.6 * len(panels)), 3.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    labels = dict.fromkeys(chain.from_iterable(panels.values()))
    colours = dict(zip(labels, COLOURS, strict=False))
    for axis, (title, lines) in zip(axes, panels.items(), strict=True):
        for label, seeds in lines.items():
            colour = colours[label]
            grid = seeds[0]["episodes"]
            heights = np.array([np.interp(grid, result["episodes"], result["score"]) for result in seeds])
            mean = heights.mean(0)
            error = heights.std(0, ddof=1) / len(seeds) ** 0.5
            axis.plot(grid, mean, color=colour, label=label)
            axis.fill_between(grid, mean - error, mean + error, color=colour, alpha=0.15, linewidth=0)
        axis.set(title=title, xlabel="Episodes", ylim=(0, 1), xlim=(0, None))
        axis.legend(frameon=False, loc="best", fontsize="x-small")
        axis.grid(alpha=0.25)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Score")
    figure.savefig(DOCS / "plots" / f"{name}.png", dpi=110)
    return f"![The score against episodes](plots/{name}.png)"


def write_part(name: str, blocks: Sequence[str]) -> None:
    """Replaces what is between the part's two comments."""
    page = DOCS / "study.md"
    before, after = re.split(rf"<!-- {name} -->.*<!-- end of {name} -->", page.read_text(), flags=re.DOTALL)
    body = "\n\n".join(blocks)
    page.write_text(f"{before}<!-- {name} -->\n{body}\n<!-- end of {name} -->{after}")
