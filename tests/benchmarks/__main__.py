"""Runs sections, prints their ratios against the targets, and plots them.

A section is a module here with `run(folder) -> list[Ratio]`. The folder is its own, and is removed
afterwards; TMPDIR chooses its file system.
"""

import argparse
import importlib
import os
import pkgutil
import tempfile
from pathlib import Path
from statistics import median

from tests.benchmarks.measure import Ratio
from tests.support import LOCAL_MPI, ROOT

PLOT = ROOT / "runs" / "bench" / "ratios.png"


def find_sections() -> list[str]:
    """By their text, since a section's helper programs may start MPI when imported."""
    here = Path(__file__).parent
    names = [module.name for module in pkgutil.iter_modules([str(here)]) if not module.ispkg]
    return [name for name in names if "\ndef run(folder" in (here / f"{name}.py").read_text()]


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def spread(figures) -> str:
    low, high = min(figures), max(figures)
    return number(median(figures)) + (f" ({number(low)} to {number(high)})" if low < high else "")


def verdict(ratio: Ratio) -> str:
    if ratio.target is None:
        return f"{number(ratio.value)}x"
    bound = "at most" if ratio.at_least is None else "at least"
    outcome = "MISSED" if ratio.is_missed else "met"
    return f"{number(ratio.value)}x, target {bound} {ratio.target:g}: {outcome}"


def plot(ratios: list[Ratio]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for row, ratio in enumerate(ratios):
        colour = "gray" if ratio.target is None else "tab:red" if ratio.is_missed else "tab:blue"
        extremes = min(ratio.ours) / max(ratio.peer), max(ratio.ours) / min(ratio.peer)
        axes.plot(extremes, [row, row], color=colour)
        axes.plot(ratio.value, row, "o", color=colour)
        if ratio.target is not None:
            axes.plot(ratio.target, row, "k|", markersize=14)
    axes.set_yticks(range(len(ratios)), [ratio.name for ratio in ratios])
    axes.secondary_yaxis("right").set_yticks(range(len(ratios)), map(verdict, ratios))
    axes.set(xscale="log", xlabel="Ratio of medians (dot), spread (line) and target (bar)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    PLOT.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(PLOT, dpi=110)


def main() -> None:
    sections = find_sections()
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    chosen = parser.parse_args().sections or sections
    if unknown := set(chosen) - set(sections):
        parser.error(f"no section {', '.join(sorted(unknown))}; there are {', '.join(sections)}")
    os.environ.update(LOCAL_MPI)
    ratios = []
    for name in chosen:
        print(f"== {name}", flush=True)
        with tempfile.TemporaryDirectory(prefix=f"hpctrain-{name}-") as folder:
            found = importlib.import_module(f"tests.benchmarks.{name}").run(Path(folder))
        for ratio in found:
            figures = f"{spread(ratio.ours)} against {spread(ratio.peer)} {ratio.unit}"
            print(f"{ratio.name}: {verdict(ratio)}\n    {figures}", flush=True)
        ratios += found
    plot(ratios)
    targets = sum(ratio.target is not None for ratio in ratios)
    print(f"Met {targets - sum(r.is_missed for r in ratios)} of {targets} targets. Plot: {PLOT}")


if __name__ == "__main__":
    main()
