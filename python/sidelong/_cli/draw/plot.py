"""Benchmarks' results as a plot."""

import io

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from sidelong._cli.bench.contest import PASSES, Result
from sidelong._cli.draw.results import Results, label_of, ms_of, result_of, title_of

MARKERS = "osD^vP*X"


def plot(results: Results) -> str:
    """An SVG with a row for each shape and a mark for each peer. The same results give the same text."""
    text = io.StringIO()
    with rc_context({"svg.hashsalt": "sidelong", "svg.fonttype": "none"}):
        make_figure(results).savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def make_figure(results: Results) -> Figure:
    rows = range(len(results.cases))
    figure = Figure(figsize=(9, 1.6 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    for panel, which, title in zip(panels, PASSES, ("Forward", "Forward + backward"), strict=True):
        panel.axvline(1, color="black", label="sidelong")
        for i, name in enumerate(results.contenders[1:]):
            ratios = [_ratio(case, name, which) for case in results.cases]
            panel.plot(ratios, rows, MARKERS[i % len(MARKERS)], alpha=0.85, label=title_of(name).strip("`"))
        panel.set(title=title, xscale="log", xlabel="Time over sidelong's (slower to the right)")
        panel.set_yticks(rows, [label_of(case) for case in results.cases])
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.xaxis.set(
            major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter=NullFormatter()
        )
        panel.grid(alpha=0.3)
    low, high = panels[0].get_xlim()
    panels[0].set_xlim(min(low, 0.5), max(high, 2))  # so that the axis always has a scale
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside upper center", ncols=6 if len(labels) <= 6 else 4, frameon=False)
    return figure


def _ratio(case: Result, name: str, which: str) -> float:
    return ms_of(result_of(case, name, which)) / ms_of(result_of(case, "sidelong", which))
