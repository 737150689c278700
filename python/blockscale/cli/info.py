"""`blockscale info`"""

import blockscale as bs
from blockscale._reference import ELEMENTS
from blockscale.cli.output import console, print_table
from blockscale.cli.places import obstacle

_TESTED_ON = {
    "cpu": "x86-64 processors with AVX2",
    "reference": "x86-64 processors",
    "sm90": "an NVIDIA H100 and an H200",
    "sm80": "an NVIDIA H100 and an H200; no Ampere, Ada or Blackwell GPU",
    "sm100": "a software model of its instructions, on an NVIDIA H100 and an H200; no Blackwell GPU",
    "sm120": "a software model of its instructions, on an NVIDIA H100 and an H200; no Blackwell GPU",
}


def info() -> None:
    """Show this build's back ends, and the devices that they can use."""
    console.print(f"blockscale {bs.__version__}; formats: {', '.join(ELEMENTS)}")
    built = bs.built_backends()
    rows = [(name, "yes" if name in built else "no", where) for name, where in _TESTED_ON.items()]
    print_table(("back end", "built", "the test suite has run on"), rows, labels=3)
    print_table(
        ("device", "product", "back ends", "note", "processors"),
        [(d.name, d.product, ", ".join(d.backends), obstacle(d) or "", str(d.processors)) for d in bs.devices()],
        labels=4,
    )
