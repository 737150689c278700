"""`blockscale bench moe-gemm`"""

from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import blockscale as bs
from blockscale._arrays import Array, empty
from blockscale._reference import error_ratio
from blockscale.cli.buffers import batch_of
from blockscale.cli.cases import Case
from blockscale.cli.comparison import Comparison, Entrant, Setting, Tables, compare
from blockscale.cli.output import with_progress
from blockscale.cli.places import Random, beside
from blockscale.cli.suites import SUITES, Suite

LEGEND = "moe_gemm reads its offsets, which have no padding, on the device. grouped_gemm has the sizes on the host."


def tables(setting: Setting) -> Tables:
    for (suite,) in (SUITES[name] for name in ("grouped-nvfp4", "grouped-fp8-block", "moe-decode-nvfp4")):
        title, cases = f"{suite.a} x {suite.b}", [*map(setting.shrink_case, suite.cases)]
        yield title, [_run(suite, case, setting) for case in with_progress(title, cases)]


def _run(suite: Suite, case: Case, setting: Setting) -> Comparison:
    random, ends = Random(setting.device), list(accumulate(case.ms))
    groups = [slice(*bounds) for bounds in pairwise([0, *ends])]
    plain = random.activations(suite.a, ends[-1], case.k)
    a, *a_groups = (_rows(plain, rows, setting.layout) for rows in (slice(None), *groups))
    b = random.operand(suite.b, case.n, case.k, setting.layout, batches=(len(groups),))
    b_groups = [batch_of(b, i) for i in range(len(groups))]
    copies, dtype = range(setting.copies([b])), "float16" if suite.a == "nvfp4" else "bfloat16"

    def entrant(call: Any, weights: list[Any]) -> Entrant:
        outputs = [empty(b.data, (ends[-1], case.n), dtype) for _ in copies]
        return Entrant.on_copies(call, weights, outputs, error)

    def error(c: Array) -> float:
        return max(map(error_ratio, (c[rows] for rows in groups), a_groups, b_groups))

    def grouped(w: list[Any], out: Array) -> None:
        bs.grouped_gemm(a_groups, w, [out[rows] for rows in groups], backend=setting.backend)

    routed = partial(bs.moe_gemm, a, offsets=beside(b.data, ends, "int32"), backend=setting.backend)
    entrants = {
        "moe_gemm": entrant(lambda w, out: routed(w, out=out), [setting.weights(b, suite.prepared) for _ in copies]),
        "grouped_gemm": entrant(grouped, [[setting.weights(q, suite.prepared) for q in b_groups] for _ in copies]),
    }
    return compare(case.name, entrants, setting)


def _rows(a: bs.QTensor | Array, rows: slice, layout: str) -> bs.QTensor | Array:
    """Of activations whose scales are plain."""
    if not isinstance(a, bs.QTensor):
        return a[rows]
    scales: Array = a.scales
    part = replace(a, data=a.data[rows], scales=scales[rows])
    return part if a.format == "fp8_block" else bs.convert(part, scale_layout=layout)
