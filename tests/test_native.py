"""Products that Blackwell multiplies with its block-scaled instructions. Every back end must give the same results."""

import os
import subprocess
import sys
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import blockscale as bs
from experts import MODES, SIZES, Routing
from kinds import MX_KINDS
from quantizing import assert_same_qtensor
from support import DTYPES, LAYOUTS, assert_same_values, each, exact_product, first_rows

BLACKWELL = ("sm100", "sm120")
EACH_INSTRUCTION = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp6_e3m2", "mxfp4"), ("fp8_rows", "fp8_block")]
ALL_PAIRS = [
    ("nvfp4", "nvfp4"),
    *product([*MX_KINDS, "fp8"], repeat=2),
    *(pair for pair in product(["fp8", "fp8_block", "fp8_rows"], repeat=2) if pair != ("fp8", "fp8")),
]


def assert_plan(target, kinds, a, b, *words):
    """On Blackwell, a pair is native unless it is one that sm100 leaves to sm80."""
    if target.backend in BLACKWELL:
        plan = bs.explain_gemm(a, b, backend=target.backend)
        native = target.backend == "sm120" or not any(kind.endswith(("bytes", "block", "rows")) for kind in kinds)
        assert all(word in plan for word in ("native kernel", *words)) if native else "native" not in plan


@pytest.fixture
def blackwell(gpu):
    if gpu.backend not in BLACKWELL:
        pytest.skip("this is about the Blackwell back ends")
    return gpu


@each("kinds", ALL_PAIRS)
def test_every_native_pair(gpu, kinds):
    for i, m in enumerate((5, 50, 150)):
        a, b = gpu.pair(kinds, (m, 139, 384), i, LAYOUTS[i // 2])
        assert_plan(gpu, kinds, a, b)
        c = gpu.verify(a, b, DTYPES[i])
        if gpu.backend == "sm120":  # which has the same kernel for both
            assert_same_values(gpu.product(a, bs.prepare(b), DTYPES[i]), c)


@pytest.mark.parametrize("k", [32, 96, 160, 2880])
@each("kinds", [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp8"), ("fp8", "mxfp6_e2m3"), ("mxfp8", "mxfp4")])
def test_k_ends_within_a_stage_or_an_atom(gpu, kinds, k):
    for layout in LAYOUTS:
        rng = np.random.default_rng(0)
        a, b = (
            gpu.whole_numbers(rng, kind, rows, k, layout=layout) for kind, rows in zip(kinds, (130, 200), strict=True)
        )
        prepared = bs.prepare(b)
        assert_plan(gpu, kinds, a, prepared)
        for weights in (b, prepared):
            assert_same_values(gpu.product(a, weights).double(), exact_product(a, b))


@each("kinds", EACH_INSTRUCTION)
def test_every_width_of_a_native_tile(gpu, kinds):
    a, b = gpu.pair(kinds, (144, 130, 256))
    for m in range(1, 145, 11):
        gpu.verify(first_rows(a, m), b, DTYPES[m % 3])


@pytest.mark.parametrize("layout", LAYOUTS)
@each("kinds", EACH_INSTRUCTION)
def test_blocks_take_several_whole_tiles(gpu, kinds, layout):
    a, b = gpu.pair(kinds, (600, 12000, 384), layout=layout)
    assert_plan(gpu, kinds, a, b)
    gpu.verify(a, b, "bfloat16")


@pytest.mark.parametrize("k", [256, 4224])
@each("kinds", EACH_INSTRUCTION)
def test_terms_and_quantized_results(gpu, kinds, k):
    rng, (m, n) = np.random.default_rng(0), (150, 160)

    def floats(count):
        return gpu.floats(rng.uniform(0.5, 2, count))

    a, b = (replace(x, global_scale=floats(x.shape[0])) for x in gpu.pair(kinds, (m, n, k)))
    assert_plan(gpu, kinds, a, b, *(["K cut"] if k > 256 else []))
    terms = {"alpha": 0.25, "bias": floats(n), "row_scale": floats(m)}
    c = gpu.verify(a, b, "bfloat16", **terms)
    for format, options in [("mxfp8", {}), ("mxfp4", {"scale_layout": "interleaved"}), ("nvfp4", {"global_scale": 3})]:
        got = bs.gemm(a, b, out_format=bs.Quant(format, **options), backend=gpu.backend, **terms)
        assert_same_qtensor(got, bs.quantize(c, format, **options))


def test_groups_of_several_pairs_share_a_cut_launch(gpu):
    pairs = [("mxfp8", "mxfp4"), ("mxfp6_e2m3", "mxfp8"), ("fp8", "fp8")]
    shapes = [(3, 130, 2048), (70, 40, 4096), (17, 300, 2176)]
    a, b = zip(*map(gpu.pair, pairs, shapes), strict=True)
    gpu.check(a, b, alpha=1)


@pytest.mark.parametrize("path", ["narrow8", "wide", "tall"])
@each("kinds", EACH_INSTRUCTION)
def test_native_experts(gpu, kinds, path):
    for i, (mode, layout) in enumerate(product(MODES, LAYOUTS)):
        routing = Routing(gpu, mode, SIZES[path])
        routing.verify(*routing.operands(kinds, 139, 256, layout), prepare=i in (1, 2))


def test_what_native_loads_cannot_express_goes_to_sm80(blackwell):
    for kinds, k in [(("bfloat16", "nvfp4"), 256), (("mxfp8", "mxfp6_e2m3"), 160), (("nvfp4", "nvfp4"), 48)]:
        a, b = blackwell.pair(kinds, (40, 130, k))
        assert "native" not in bs.explain_gemm(a, b, backend=blackwell.backend)
        blackwell.verify(a, b)


CAPTURED_FIRST = """
import torch
import blockscale as bs

q = bs.quantize(torch.ones(128, 256, device="cuda"), "mxfp8")
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    print(bs.explain_gemm(q, q).split(":")[0])
    c = bs.gemm(q, q)
graph.replay()
print(c.unique().item(), bs.explain_gemm(q, q).split(":")[0], bs.gemm(q, q).unique().item())
"""


def test_a_capture_before_the_check_warns_and_uses_sm80(blackwell):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    run = subprocess.run([sys.executable, "-c", CAPTURED_FIRST], env=environment, capture_output=True, text=True)
    assert run.stdout.split() == ["sm80", "256.0", blackwell.backend, "256.0"], run.stderr
    assert run.stderr.count("cannot be checked during a graph capture") == 1
