"""`blockscale quantize`"""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from blockscale._reference import ELEMENTS
from blockscale._text import printable
from blockscale.cli.output import console, print_table, with_progress

if TYPE_CHECKING:
    from blockscale.checkpoints import Outcome


def quantize(
    model: Annotated[str, typer.Argument(help="A folder, a .safetensors file, or owner/name on the Hugging Face Hub.")],
    out: Annotated[Path, typer.Argument(help="The folder to make. It must not exist.")],
    format: Annotated[str, typer.Option(help=f"One of {', '.join(ELEMENTS)}.")] = "nvfp4",
    ignore: Annotated[
        list[str] | None, typer.Option(help="A module to keep as it is, or a pattern like '*.mlp'. May be repeated.")
    ] = None,
) -> None:
    """Write a copy of a model with its linear layers and experts quantized, and show each layer's error."""
    from blockscale import checkpoints

    with _cleaning_up_when_stopped():
        progress = partial(with_progress, "Quantizing")
        outcomes = checkpoints.quantize(model, out, format, ignore=ignore or (), progress=progress)
    print_table(("layer", "shape", "error"), _rows(outcomes))
    console.print("error: the norm of the change to the weights, as a share of theirs. Of experts (*), the worst.")
    count = sum(outcome.kept is None for outcome in outcomes)
    size = sum(file.stat().st_size for file in out.expanduser().glob("*.safetensors"))
    summary = f"Wrote {out}: {count} layers in {format} and {len(outcomes) - count} kept, {size / 1e6:,.1f} MB."
    console.print(printable(summary), soft_wrap=True)


@contextmanager
def _cleaning_up_when_stopped() -> Iterator[None]:
    """Makes these signals unwind the stack, as Ctrl-C does. One that is ignored, as under nohup, stays so."""
    fatal = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _rows(outcomes: list["Outcome"]) -> list[tuple[str, str, str]]:
    """In the order of the layers' numbers, and with one row for experts that were treated alike."""
    worst: dict[tuple[str, tuple[int, ...], str | None], float] = {}
    for outcome in sorted(outcomes, key=lambda outcome: re.sub(r"\d+", lambda n: n[0].zfill(8), outcome.module)):
        key = re.sub(r"(experts(\.\w+_proj)?)\.\d+", r"\1.*", outcome.module), outcome.shape, outcome.kept
        worst[key] = max(worst.get(key, 0), outcome.error or 0)
    return [
        (printable(name), "x".join(map(str, shape)), f"kept: {kept}" if kept else f"{error:.2%}")
        for (name, shape, kept), error in worst.items()
    ]
