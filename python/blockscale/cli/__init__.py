"""The `blockscale` command."""

import sys

import typer

from blockscale.cli.bench import bench
from blockscale.cli.demo import demo
from blockscale.cli.info import info
from blockscale.cli.quantize import quantize
from blockscale.cli.selftest import selftest

app = typer.Typer(
    help="Exact, fast products of block-scaled matrices.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (info, demo, selftest, bench, quantize):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="blockscale")
    except (ValueError, OSError, MemoryError, RuntimeError, ModuleNotFoundError) as error:
        sys.exit(f"blockscale: {error}")
