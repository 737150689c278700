"""The layers of real models, whole and as tensor parallelism cuts them."""

import math
from operator import itemgetter

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._arrays import empty
from blockscale._reference import ELEMENTS, error_ratio
from blockscale.cli.places import Random, choose_device
from kinds import is_legal
from quantizing import assert_same_qtensor
from support import LAYOUTS, assert_same_bits, replace_arrays

MODELS = {
    "DeepSeek-V3": (
        7168,
        [2048, 256, 18432, 576],
        [(576, 7168), (1536, 7168), (2112, 7168), (24576, 1536), (32768, 512), (7168, 16384)],
    ),
    "DeepSeek-V2-Lite": (2048, [1408, 704, 176, 10944, 1368], [(576, 2048)]),
    "gpt-oss": (2880, [2880, 1440, 736, 672, 384, 192], [(5120, 2880), (2880, 4096)]),
    "Qwen3-30B-A3B": (2048, [768, 192, 96], [(5120, 2048), (2048, 4096)]),
    "Qwen3-235B-A22B": (4096, [1536, 192], [(9216, 4096), (4096, 8192)]),
    "Llama-3.3-70B": (8192, [28672, 3584], [(10240, 8192), (8192, 8192)]),
    "Qwen2.5-72B": (8192, [29568, 3696], [(10240, 8192), (8192, 8192)]),
}
"""The hidden size, the intermediate sizes of whole layers and of their shards, and (N, K) of the other layers."""

SHAPES = sorted(
    {
        (n, k)
        for hidden, sizes, others in MODELS.values()
        for n, k in [*((2 * size, hidden) for size in sizes), *((hidden, size) for size in sizes), *others]
        if is_legal(k)
    }
)
ACTIVATIONS = {"mxfp6_e2m3": "mxfp8", "mxfp8": "mxfp8", "fp8": "fp8", "fp8_block": "fp8_block"}
"""What each format is served with, if not BF16."""


def assert_right(place, kinds, tokens, n, k, layout, columns=None):
    """Multiplies one weight by a matrix of each height. They are stacked, so that the weight is decoded only once."""
    random = Random(choose_device(place.device))
    a, b = random.activations(kinds[0], sum(tokens), k), random.operand(kinds[1], n, k, layout)
    c = empty(b.data, (sum(tokens), n), "float32")
    c[...] = math.nan
    for end, m in zip(np.cumsum(tokens).tolist(), tokens, strict=True):
        rows = slice(end - m, end)
        bs.gemm(replace_arrays(a, itemgetter(rows)), b, c[rows], backend=place.backend)
    assert not math.isnan(c.sum())
    assert error_ratio(c, a, b, columns=columns) <= 1, kinds


@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_real_shapes(place, n, k):
    turn, columns = SHAPES.index((n, k)), None
    formats = [format for format in ELEMENTS if is_legal(k, format)]
    if place.device == "cpu":  # to save time the formats take turns, and a sample of the columns is checked
        formats = [formats[turn % len(formats)]]
        columns = np.r_[:8, n - 40 : n, np.random.default_rng(0).integers(0, n, 80)]
    for format in formats:
        kinds = ACTIVATIONS.get(format, "bfloat16"), format
        assert_right(place, kinds, (1, 17, 300), n, k, LAYOUTS[turn % 2], columns)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8"])
@pytest.mark.parametrize("m", [17, 300])
def test_weights_are_read_before_their_slot_is_filled_again(hopper, format, m):
    # Plain scales of long rows, and FP32 results, hold up a multiprocessor's reads of shared memory.
    random = Random(choose_device(hopper.device))
    a, b = random.activations("bfloat16", m, 7168), random.operand(format, 34000, 7168, "plain")
    first = hopper.verify(a, b)
    for _ in range(50):
        assert_same_bits(hopper.product(a, b), first)


@pytest.mark.parametrize("tiles", [8, 17, 20, 24, 30, 40, 60])
def test_k_is_cut_over_clusters_of_each_size(gpu, tiles):
    # The more tiles there are, the fewer blocks each can have.
    for kinds in [("bfloat16", "nvfp4"), ("mxfp8", "mxfp6_e3m2"), ("fp8_block", "fp8_block")]:
        assert_right(gpu, kinds, (24, 61), 128 * tiles - 3, 8192 + 32, "interleaved")


@pytest.mark.parametrize(
    ("kinds", "m"),
    [(("bfloat16", "nvfp4"), 130), (("nvfp4", "nvfp4"), 40), (("mxfp8", "mxfp8"), 11), (("fp8", "mxfp4"), 100)],
)
def test_a_second_launch_takes_the_last_round(hopper, kinds, m):
    tiles = torch.cuda.get_device_properties(hopper.device).multi_processor_count + 5
    random = Random(choose_device(hopper.device))
    a, b = random.activations(kinds[0], m, 7200), random.operand(kinds[1], 128 * tiles - 32, 7200)
    weights = bs.prepare(b)
    assert "then one of" in bs.explain_gemm(a, weights)
    for dtype in ("float32", "bfloat16"):
        c = hopper.product(a, weights, dtype)
        assert error_ratio(c, a, b) <= 1
    assert_same_qtensor(bs.gemm(a, weights, out_format="mxfp4"), bs.quantize(c, "mxfp4"))
