"""What `blockscale bench` times: cases, each with a kind of activations and a format of weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from blockscale._arrays import FLOAT_TYPES
from blockscale._reference import ELEMENTS
from blockscale._shards import k_multiple
from blockscale.cli.cases import DENSE, GPUMODE, MOE_DECODE, Case, draw_layers, parse_case, tenfold


@dataclass(frozen=True)
class Suite:
    """One table of results. Several may share a name."""

    name: str
    a: str
    b: str
    cases: Sequence[Case]
    prepared: bool = True
    aligned: dict[Case, Case] = field(default_factory=dict)
    """For a ragged case, the one whose rate it is compared with."""

    @property
    def title(self) -> str:
        return f"{self.name}: {self.a} x {self.b}, weights {'prepared' if self.prepared else 'as they are stored'}"


def _ragged(a: str, b: str) -> Suite:
    sizes = [(2880, 2880), (2048, 1408), (5760, 2880)]
    aligned = {
        parse_case(f"4096x{n}x{k}"): parse_case(f"4096x{(n + 128) // 256 * 256}x{(k + 128) // 256 * 256}")
        for n, k in sizes
    }
    return Suite("ragged", a, b, [case for pair in aligned.items() for case in pair], aligned=aligned)


_FOR_GPUS = [
    Suite("grouped-nvfp4", "nvfp4", "nvfp4", GPUMODE, prepared=False),
    Suite("moe-decode-nvfp4", "bfloat16", "nvfp4", [MOE_DECODE]),
    Suite("dense-nvfp4", "bfloat16", "nvfp4", DENSE),
    Suite("dense-mxfp4", "bfloat16", "mxfp4", DENSE),
    Suite("dense-fp8-block", "fp8_block", "fp8_block", DENSE),
    Suite("grouped-fp8-block", "fp8_block", "fp8_block", GPUMODE),
    Suite("dense-fp8", "fp8", "fp8", DENSE),
    Suite("grouped-fp8-mxfp4", "fp8", "mxfp4", GPUMODE),
    Suite("dense-fp8-mxfp4", "fp8", "mxfp4", DENSE),
    Suite("dense-mxfp6", "mxfp8", "mxfp6_e2m3", DENSE),
    Suite("dense-mxfp8", "mxfp8", "mxfp8", DENSE),
    _ragged("bfloat16", "nvfp4"),
    _ragged("bfloat16", "mxfp4"),
    _ragged("fp8_block", "fp8_block"),
]
_LONG = [
    Suite("layers", "bfloat16", "nvfp4", draw_layers(30)),
    Suite("scaling", "nvfp4", "nvfp4", tenfold(GPUMODE[0]), prepared=False),
]
_FOR_CPUS = [Suite("cpu", "float32", b, [parse_case(name) for name in ("D1", "D11", "D4")]) for b in ("nvfp4", "mxfp4")]

SUITES: dict[str, list[Suite]] = {}
for _suite in (*_FOR_GPUS, *_LONG, *_FOR_CPUS):
    SUITES.setdefault(_suite.name, []).append(_suite)
SUITES["all"] = _FOR_GPUS


def choose_suites(names: Sequence[str], a: str | None, b: str | None, prepared: bool | None) -> list[Suite]:
    """The suites that are named, and then one of all the shapes, which alone take the formats `a` and `b`."""
    for option, value, known in (("--a-format", a, [*ELEMENTS, *FLOAT_TYPES]), ("--b-format", b, [*ELEMENTS])):
        if value is not None and value not in known:
            raise ValueError(f"{option} is {value!r}; expected one of {', '.join(known)}")
    names = names or ([case.name for case in GPUMODE] if a or b else ["grouped-nvfp4"])
    suites = [suite for name in names for suite in SUITES.get(name, ())]
    if shapes := [name for name in names if name not in SUITES]:
        a, b = a or b or "nvfp4", b or "nvfp4"
        cases = [parse_case(text, max(k_multiple(a), k_multiple(b))) for text in shapes]
        suites.append(Suite("shapes", a, b, cases, prepared=False))
    elif a or b:
        raise ValueError("a format is given with suites alone, which have their own; expected a shape for it")
    return suites if prepared is None else [replace(suite, prepared=prepared) for suite in suites]
