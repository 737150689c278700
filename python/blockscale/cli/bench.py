"""`blockscale bench`"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import blockscale as bs
from blockscale.cli import bench_fused, bench_moe_gemm, bench_moe_layer
from blockscale.cli.bench_quantize import bench_quantize
from blockscale.cli.chart import check_chart, write_chart
from blockscale.cli.comparison import Setting
from blockscale.cli.measurement import BEST_TILE, FLOOR, Measurement
from blockscale.cli.output import console, with_progress
from blockscale.cli.peers import Peer, installed_peers
from blockscale.cli.places import choose_device
from blockscale.cli.report import ComparisonTable, Table, as_json
from blockscale.cli.suites import SUITES, choose_suites

_COMPARISONS = {"fused": bench_fused, "moe-gemm": bench_moe_gemm, "moe-layer": bench_moe_layer}
_OWN_TABLES = (*_COMPARISONS, "quantize")
_SHAPES_HELP = (
    f"Suites ({', '.join([*SUITES, *_OWN_TABLES])}), or shapes: G1 to G5, D1 to D15, MxNxK, or M1,M2,...xNxK for "
    "groups. By default, grouped-nvfp4."
)
_PREPARE_HELP = "Prepare the weights first. By default suites do, but for NVFP4 x NVFP4; shapes do not."


def _choose_peers(device: bs.Device, wanted: bool, names: Sequence[str]) -> dict[str, Peer]:
    if names and not wanted:
        raise ValueError("--peer and --no-peers are both given; expected at most one")
    installed = installed_peers(device) if wanted else {}
    for name in names:
        if name not in installed:
            raise ValueError(f"--peer is {name!r}; expected one that runs on {device.name}: {', '.join(installed)}")
    return {name: installed[name] for name in names or installed}


def _compare(suite: str, setting: Setting) -> list[ComparisonTable]:
    tables = []
    for title, rows in _COMPARISONS[suite].tables(setting):
        tables.append(table := ComparisonTable(suite, title, rows))
        table.print()
    console.print(_COMPARISONS[suite].LEGEND)
    console.print("In brackets: the first column's time as a share of that one's.")
    return tables


def bench(
    shapes: Annotated[list[str] | None, typer.Argument(help=_SHAPES_HELP)] = None,
    device: Annotated[str | None, typer.Option(help="cpu or cuda:N. By default, the best.")] = None,
    backend: Annotated[str | None, typer.Option(help="By default, the device's fastest.")] = None,
    scale_layout: Annotated[Literal["interleaved", "plain"], typer.Option()] = "interleaved",
    peers: Annotated[bool, typer.Option(help="Also time the peers that are installed.")] = True,
    explain: Annotated[bool, typer.Option(help="Print the plan of each shape.")] = False,
    json_path: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write JSON here.")] = None,
    a_format: Annotated[str | None, typer.Option(help="For shapes: a format or a float type. By default b's.")] = None,
    b_format: Annotated[str | None, typer.Option(help="For shapes. By default nvfp4.")] = None,
    prepare: Annotated[bool | None, typer.Option("--prepare/--no-prepare", help=_PREPARE_HELP)] = None,
    peer: Annotated[list[str] | None, typer.Option(help="Time only this peer. It may be repeated.")] = None,
    tiles: Annotated[bool, typer.Option(help="On a GPU, also time other tiles than the planner's.")] = False,
    chart: Annotated[Path | None, typer.Option(dir_okay=False, help="Also draw an SVG, PNG or PDF here.")] = None,
) -> None:
    """Time products beside their peers, and check the results of the timed calls."""
    products = [name for name in shapes or () if name not in _OWN_TABLES]
    compared = [name for name in shapes or () if name in _COMPARISONS]
    quantizers = "quantize" in (shapes or ())
    suites = choose_suites(products, a_format, b_format, prepare) if products or not shapes else []
    if compared and not suites and (explain or a_format or b_format):
        raise ValueError(f"--explain or a format is given with the {compared[0]} suite alone; expected a shape for it")
    if not suites and not compared and (backend or explain or a_format or b_format or peer or prepare is not None):
        raise ValueError("an option for products is given with the quantize suite alone; expected a product for it")
    if not suites and (tiles or chart):
        raise ValueError("--tiles or --chart is given with no suite of products; expected one, or a shape")
    for option, path in (("--json", json_path), ("--chart", chart)):
        if path is not None and not path.parent.is_dir():
            raise ValueError(f"{option} is {str(path)!r}; expected a path in a folder that exists")
    if chart is not None:
        check_chart(chart)
    needs_cpu = backend in bs.devices()[0].backends or any(suite.a == "float32" for suite in suites)
    chosen = choose_device(device or ("cpu" if needs_cpu else None))
    others = _choose_peers(chosen, peers, peer or ())
    floor = {} if chosen.name == "cpu" else {"floor": FLOOR}
    if tiles and chosen.name == "cpu":
        raise ValueError("--tiles is given with the CPU, which has no such hint; expected a GPU")
    best = {"best tile": BEST_TILE} if tiles else {}

    title = f"blockscale {bs.__version__} on {chosen.name} ({chosen.product}), {scale_layout} scales"
    console.print(title)
    tables = []
    legend: dict[str, str] = {}
    for suite in suites:
        rivals = {name: other for name, other in others.items() if other.takes(suite.a, suite.b)}
        results = [
            Measurement(suite, case, chosen, scale_layout).run(backend, rivals, tiles)
            for case in with_progress(suite.name, suite.cases)
        ]
        tables.append(table := Table(suite, ["blockscale", *best, *rivals, *floor], results))
        table.print(explain)
        legend |= {name: rival.description for name, rival in rivals.items()}
    legend |= best | floor
    for name, description in legend.items():
        console.print(f"{name}: {description}")
    report: dict[str, Any] = {"version": bs.__version__, "device": asdict(chosen), "scale_layout": scale_layout}
    if tables:
        report |= {"columns": legend} | as_json(tables)
    setting = Setting(chosen, scale_layout, backend, prepare, with_bf16=peers and "bf16" in (peer or ["bf16"]))
    comparisons = [table for suite in compared for table in _compare(suite, setting)]
    if comparisons:
        report["comparisons"] = [row for table in comparisons for row in table.as_json()]
    if quantizers:
        report["quantizers"] = bench_quantize(chosen, scale_layout)
    if json_path is not None:
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    if chart is not None:
        write_chart(chart, title, tables)
    wrong = any(result.error > 1 for table in tables for result in table.results)
    if wrong or any(row.wrong for table in comparisons for row in table.rows):
        raise typer.Exit(1)
