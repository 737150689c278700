"""A benchmark's results, as tables and as JSON."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from blockscale.cli.comparison import Comparison
from blockscale.cli.measurement import Result
from blockscale.cli.output import console, print_table
from blockscale.cli.suites import Suite


@dataclass(frozen=True)
class Table:
    suite: Suite
    columns: Sequence[str]
    results: Sequence[Result]

    def shares_of_aligned_rate(self) -> dict[str, float]:
        rates = {result.case: result.case.operations / result.microseconds["blockscale"] for result in self.results}
        return {case.name: rates[case] / rates[aligned] for case, aligned in self.suite.aligned.items()}

    def print(self, explain: bool) -> None:
        def cells(times: dict[str, float]) -> list[str]:
            return [f"{times[name]:,.1f}" if name in times else "-" for name in self.columns]

        def host(result: Result) -> str:
            return "-" if result.host_microseconds is None else f"{result.host_microseconds:.1f}"

        rows = [(r.case.name, *cells(r.microseconds), host(r), "ok" if r.error <= 1 else "WRONG") for r in self.results]
        rows.append(("geometric mean", *cells(geometric_means(self.results)), "", ""))
        console.print(f"\n{self.suite.title}")
        print_table(("µs a call", *self.columns, "host", "check"), rows)
        for name, share in self.shares_of_aligned_rate().items():
            console.print(f"{name} has {share:.0%} of the rate of the nearest multiples of 256")
        for result in self.results:
            for name, reason in result.peer_failures.items():
                console.print(f"{name} has no time for {result.case.name}: {reason.splitlines()[0]}")
        for result in self.results if explain else ():
            console.print(f"\n{result.case.name}: {result.plan}", end="")

    def labels(self) -> dict[str, Any]:
        suite = self.suite
        return {"suite": suite.name, "a_format": suite.a, "b_format": suite.b, "prepared": suite.prepared}


@dataclass(frozen=True)
class ComparisonTable:
    suite: str
    title: str
    rows: Sequence[Comparison]

    def print(self) -> None:
        def cells(row: Comparison) -> list[str]:
            ratios = {name: f" ({ratio:.2f})" for name, ratio in row.ratios.items()}
            times = [f"{time:,.1f}{ratios.get(name, '')}" for name, time in row.microseconds.items()]
            launches = ", ".join(map(str, row.launches.values())) or "-"
            return [row.name, *times, launches, f"WRONG: {', '.join(row.wrong)}" if row.wrong else "ok"]

        console.print(f"\n{self.suite}: {self.title}")
        print_table(("µs a call", *self.rows[0].microseconds, "launches", "check"), [*map(cells, self.rows)])

    def as_json(self) -> list[dict[str, Any]]:
        return [{"suite": self.suite, "table": self.title, **asdict(row), "ratios": row.ratios} for row in self.rows]


def geometric_means(results: Sequence[Result]) -> dict[str, float]:
    """Of each contender that has a time for every case."""
    complete = [name for name in results[0].microseconds if all(name in result.microseconds for result in results)]
    return {name: statistics.geometric_mean(result.microseconds[name] for result in results) for name in complete}


def as_json(tables: Sequence[Table]) -> dict[str, Any]:
    def summary(table: Table) -> dict[str, Any]:
        return table.labels() | {
            "geometric_mean_microseconds": geometric_means(table.results),
            "share_of_aligned_rate": table.shares_of_aligned_rate(),
        }

    return {
        "results": [asdict(result) | table.labels() for table in tables for result in table.results],
        "geometric_mean_microseconds": geometric_means([result for table in tables for result in table.results]),
        "suites": [summary(table) for table in tables],
    }
