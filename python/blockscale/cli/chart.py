"""A benchmark's results as a picture."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from blockscale.cli.peers import REFERENCES
from blockscale.cli.report import Table

SUFFIXES = (".svg", ".png", ".pdf")
_NO_PEERS = ("blockscale", "best tile", "floor", *REFERENCES)


def check_chart(path: Path) -> None:
    """Before any time is spent on measuring."""
    if path.suffix not in SUFFIXES:
        raise ValueError(f"--chart is {str(path)!r}; expected a name that ends in {', '.join(SUFFIXES)}")
    if find_spec("matplotlib") is None:
        raise ValueError("--chart needs matplotlib, which is not installed; install blockscale[chart]")


def ratios(times: dict[str, float]) -> dict[str, float]:
    """blockscale's time as a share of the best peer's and of the floor, where a case has those."""
    peers = [time for name, time in times.items() if name not in _NO_PEERS]
    others = {"best peer": min(peers, default=None), "floor": times.get("floor")}
    return {name: times["blockscale"] / time for name, time in others.items() if time is not None}


def _draw(axes: Any, table: Table) -> None:
    shares = [ratios(result.microseconds) for result in table.results]
    for name, offset, color in (("best peer", -0.2, "tab:blue"), ("floor", 0.2, "darkgray")):
        if bars := {i + offset: share[name] for i, share in enumerate(shares) if name in share}:
            axes.bar([*bars], [*bars.values()], 0.4, color=color, label=f"time over the {name}")
    names = [result.case.name for result in table.results]
    axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 4 else 0)
    axes.set_xlim(-0.6, max(len(names), 15) - 0.4)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_title(table.suite.title, loc="left")


def write_chart(path: Path, title: str, tables: Sequence[Table]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "font.size": 8}):
        figure: Any = Figure(figsize=(9, 0.6 + 1.5 * len(tables)), layout="constrained")
        bars: dict[str, Any] = {}
        for axes, table in zip(figure.subplots(len(tables), squeeze=False).flat, tables, strict=True):
            _draw(axes, table)
            bars |= {container.get_label(): container for container in axes.containers}
        figure.suptitle(f"{title}. Lower is quicker.")
        if bars:
            figure.legend(handles=[*bars.values()], loc="outside lower center", ncols=len(bars))
        figure.savefig(path)
