"""b12x's products that quantize A themselves, and what its three calls do with streams and graphs."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import blockscale as bs
from b12x_calls import (
    MODES,
    assert_is_golden_sum,
    batches_last,
    multiply,
    operand,
    operands,
    poisoned_out,
    quantized_c,
)
from blockscale._reference import decode, error_ratio
from blockscale.compat.b12x import dense_gemm, dense_gemm_fused_quant_a, dense_gemm_fused_quant_a_grouped
from quantizing import spread_values
from support import Target, assert_same_bits, assert_same_values

MS = [1, 8, 16, 70]
DIMS = {"head_dim": 128, "nope_dim": 96, "rope_dim": 32}
BUSY_CYCLES = 50_000_000


def values(target, *shape):
    return target.floats(spread_values(np.random.default_rng(0), *shape), "bfloat16")


def rope(target, m, positions_dtype=np.int64, cache_dtype="bfloat16"):
    rng = np.random.default_rng(1)
    angles = rng.uniform(-3, 3, (50, 16))
    cache = target.floats(np.hstack([np.cos(angles), np.sin(angles)]), cache_dtype)
    return {"positions": target.put(rng.integers(0, 50, m).astype(positions_dtype)), "cos_sin_cache": cache, **DIMS}


def rotated(source, positions, cos_sin_cache, head_dim, nope_dim, rope_dim):
    heads = source.float().unflatten(-1, (-1, head_dim))
    cos, sin = cos_sin_cache.float()[positions.long(), None, None].split(rope_dim // 2, -1)
    even, odd = heads[..., nope_dim::2], heads[..., nope_dim + 1 :: 2]
    pairs = torch.stack([even * cos + odd * sin, odd * cos - even * sin], -1)
    return torch.cat([heads[..., :nope_dim], pairs.flatten(-2)], -1).flatten(-2)


def assert_is_product(c, x, b):
    """`x` is (M, groups, K)."""
    assert c.dtype == torch.bfloat16
    assert error_ratio(c.permute(2, 0, 1), bs.quantize(x.transpose(0, 1), "mxfp8", rule="rows"), b) <= 1


@pytest.mark.parametrize("m", MS)
@pytest.mark.parametrize("span", [0, 32, 96])
def test_fused_quant_a(on, span, m):
    x, b = values(on, m, 288), operand(on, "mxfp8", 1, 77, 288)
    source = x.view(m, -1, span).transpose(0, 1).contiguous().permute(1, 2, 0) if span else x
    c = dense_gemm_fused_quant_a(source, *batches_last(b), a_inner_span=span)
    assert (c.shape, c.stride()[:2]) == ((m, 77, 1), (77, 1))
    assert_is_product(c, x[:, None], b)
    out = poisoned_out(on, m, 77, 1)
    assert dense_gemm_fused_quant_a(source, *batches_last(b), a_inner_span=span, out=out) is out
    assert_same_bits(out, c)


@pytest.mark.parametrize("m", MS)
@pytest.mark.parametrize("groups", [1, 3])
def test_grouped_with_strided_rows(on, groups, m):
    source, b = values(on, m, groups + 1, 160)[:, :groups], operand(on, "mxfp8", groups, 77, 160)
    c = dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=groups)
    assert (c.shape, c.stride()) == ((m, 77, groups), (77, 1, m * 77))
    assert_is_product(c, source, b)
    out = poisoned_out(on, m, 77, groups)
    assert dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=groups, out=out, **DIMS) is out
    assert_same_bits(out, c)


@pytest.mark.parametrize("m", MS)
@pytest.mark.parametrize("types", [(np.int32, "float32"), (np.int64, "bfloat16")], ids=["int32-fp32", "int64-bf16"])
def test_inverse_rope(on, types, m):
    source, b, keywords = values(on, m, 2, 256), operand(on, "mxfp8", 2, 40, 256), rope(on, m, *types)
    c = dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=2, out=poisoned_out(on, m, 40, 2), **keywords)
    assert_is_product(c, rotated(source, **keywords), b)


def test_a_position_outside_the_cache_makes_its_row_nan(on):
    source, b, keywords = values(on, 5, 2, 256), operand(on, "mxfp8", 2, 40, 256), rope(on, 5)
    expected = dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=2, **keywords)
    keywords["positions"][1:4] = torch.tensor([-1, 50, 2**32 + 3])
    expected[1:4] = torch.nan
    assert_same_values(dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=2, **keywords), expected)


def test_offsets_into_the_source_and_the_cache_are_64_bit(place):
    # The memory between the rows that are used is never touched.
    near, b, keywords = values(place, 2, 1, 128), operand(place, "mxfp8", 1, 40, 128), rope(place, 2)
    expected = rotated(near, **keywords)
    memory = near.new_empty(2**31 + 2**12)
    source, cache = memory.as_strided(near.shape, (2**31 + 16, 128, 1)).copy_(near), memory.view(-1, 32)
    cache[-2:] = keywords["cos_sin_cache"][keywords["positions"]]
    keywords |= {"positions": place.put(np.arange(-2, 0) + len(cache)), "cos_sin_cache": cache}
    assert_is_product(dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=1, **keywords), expected, b)


def test_hints_never_raise(on):
    x, b = values(on, 3, 256), operand(on, "mxfp8", 1, 128, 256)
    shared = [{"expected_m": 4096, "mma_tiler_mn": (16, 64)}, {"expected_m": -1}, {"sfb_k_replicated": True}]
    tile_major = b.data.view(1, 1, 128, 2, 128).transpose(2, 3).contiguous()
    precleared = [{"_atomic_output_precleared": True, "out": out} for out in (None, x.new_zeros(3, 128, 1))]
    for hint in [*shared, *precleared, {"rhs_values_tiled": tile_major}]:
        assert_is_product(dense_gemm_fused_quant_a(x, *batches_last(b), **hint), x[:, None], b)
    for hint in shared:
        c = dense_gemm_fused_quant_a_grouped(x[:, None], *batches_last(b), groups=1, **hint)
        assert_is_product(c, x[:, None], b)


def test_one_group_on_a_shape_on_which_b12x_splits_k(place):
    source, b = values(place, 8, 1, 4096), operand(place, "mxfp8", 1, 4096, 4096)
    c = dense_gemm_fused_quant_a_grouped(source, *batches_last(b), groups=1, expected_m=8, mma_tiler_mn=(16, 128))
    assert_is_product(c, source, b)


@pytest.mark.parametrize("m", [3, 40])
def test_each_kind_of_result_is_the_next_products_input(on, m):
    a, b = operands(on, "mxfp8", m, 64, 128, 4)
    second, c = operand(on, "mxfp8", 1, 40, 256), multiply(on, a, b)
    y = c.transpose(0, 1).reshape(m, 1, 256)
    assert_is_product(dense_gemm_fused_quant_a(c.permute(1, 2, 0), *batches_last(second), a_inner_span=64), y, second)
    codes, plain, interleaved = quantized_c(on, m, 256)
    multiply(on, a, b, _quantized_c=(codes, plain, interleaved))
    z = dense_gemm((codes[..., None], interleaved), batches_last(second), c_dtype="bfloat16", **MODES["mxfp8"])
    assert error_ratio(z.permute(2, 0, 1), bs.QTensor(codes[None], plain[None], "mxfp8"), second) <= 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": 3}, "b has shape (40, 256, 2); expected (rows, row bytes, 3)"),
        ({"positions": None}, "cos_sin_cache is given alone"),
        ({"nope_dim": 64}, "head_dim is 128; expected nope_dim + rope_dim, which is 96"),
        ({"nope_dim": 64, "rope_dim": 64}, "cos_sin_cache has shape (50, 32); expected (P, 64)"),
        ({"head_dim": 96, "nope_dim": 64}, "head_dim is 96"),
    ],
)
def test_bad_grouped_calls_are_refused(place, change, message):
    source, b, out = values(place, 5, 2, 256), operand(place, "mxfp8", 2, 40, 256), poisoned_out(place, 5, 40, 2)
    with pytest.raises(ValueError, match=re.escape(message)):
        dense_gemm_fused_quant_a_grouped(source, *batches_last(b), out=out, **{"groups": 2} | rope(place, 5) | change)
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("shape", "span", "message"),
    [
        ((5, 128), 0, "source has shape (5, 128); expected (M, 256)"),
        ((5, 256), 64, "source has shape (5, 256); expected (M, 64, 4)"),
        ((5, 96, 2), 96, "a_inner_span is 96; expected 0, or a divisor of K = 256"),
    ],
)
def test_bad_sources_are_refused(place, shape, span, message):
    b, sfb = batches_last(operand(place, "mxfp8", 1, 40, 256))
    with pytest.raises(ValueError, match=re.escape(message)):
        dense_gemm_fused_quant_a(place.poisoned(*shape, dtype="bfloat16"), b, sfb, a_inner_span=span)


@pytest.mark.parametrize("case", ["span", "rope_bf16", "rope_f32"])
def test_golden_products(on, golden, case):
    files = {key.removeprefix(f"{case}."): array for key, array in golden("fused").items() if key.startswith(case)}
    x, b = on.put(files["x"]), bs.QTensor(on.put(files["b"]), on.put(files["sfb"]), "mxfp8", None, "interleaved")
    if case == "span":
        c = dense_gemm_fused_quant_a(x.permute(1, 2, 0), *batches_last(b), a_inner_span=x.shape[-1])
    else:
        keywords = dict(zip(DIMS, files["dims"].tolist(), strict=True))
        keywords |= {"positions": on.put(files["positions"]), "cos_sin_cache": on.put(files["cache"])}
        c = dense_gemm_fused_quant_a_grouped(x, *batches_last(b), groups=x.shape[1], **keywords)
    a = bs.QTensor(on.put(files["a"]), on.put(files["a_scales"]), "mxfp8")
    assert_is_golden_sum(c.permute(2, 0, 1), a, b, files["acc"])


def test_golden_rows_rule(on, golden):
    # Weights of the identity return the quantized values.
    files = golden("quant_mx_b12x")
    identity = on.holding("mxfp8", np.eye(128)[None], layout="interleaved")
    c = dense_gemm_fused_quant_a(on.put(files["rows8.x"]), *batches_last(identity))
    a = bs.QTensor(on.put(files["rows8.data"]), on.put(files["rows8.scales"]), "mxfp8")
    assert_same_values(c[..., 0], decode(a).bfloat16())


def every_step(target):
    """Inputs, and a function that makes each call with all that adds work to it, and returns what they wrote."""
    source, alpha, keywords = values(target, 5, 2, 256), target.floats([0.375], "float16"), rope(target, 5)
    fp6, mxfp8 = (map(batches_last, operands(target, format, n=64)) for format in ("mxfp6_e2m3", "mxfp8"))
    (lhs, rhs), (_, weights), single = fp6, mxfp8, batches_last(operand(target, "mxfp8", 1, 40, 256))
    quantized = quantized_c(target, 5, 128)
    fused = {"x_bf16": source[:, 0], "w_gscale": target.floats([1]), "c_dtype": "bfloat16", **MODES["mxfp6_e2m3"]}

    def run(**stream):
        dense_gemm(lhs, rhs, alpha=alpha, _quantized_c=quantized, **fused, **stream)
        return [
            *(part.view(torch.uint8) for part in quantized[:2]),
            dense_gemm_fused_quant_a(source[:, 1], *single, **stream),
            dense_gemm_fused_quant_a_grouped(source, *weights, groups=2, **keywords, **stream),
        ]

    return (source, alpha), run


@pytest.mark.parametrize("form", ["stream", "handle", "object with a handle", "default"])
def test_stream_covers_all_the_work(gpu, form):
    inputs, run = every_step(gpu)
    expected, saved = [result.clone() for result in run()], [x.clone() for x in inputs]
    stream = torch.cuda.default_stream() if form == "default" else torch.cuda.Stream()
    handle = stream.cuda_stream
    given = {"stream": stream, "object with a handle": SimpleNamespace(cuda_stream=handle)}.get(form, handle)
    for x in inputs:
        x.zero_()
    torch.cuda.synchronize()
    run(stream=given)  # so that the outputs are stale, and PyTorch has this stream's memory at hand
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        for x, content in zip(inputs, saved, strict=True):
            x.copy_(content)
    with torch.cuda.stream(torch.cuda.Stream()):
        results = run(stream=given)
    torch.cuda.synchronize()
    for got, wanted in zip(results, expected, strict=True):
        assert_same_bits(got, wanted)


def test_a_graph_replays_on_new_inputs_and_a_new_alpha(gpu):
    inputs, run = every_step(gpu)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = run()
    for x in inputs:
        x.normal_()
    graph.replay()
    for got, wanted in zip([result.clone() for result in captured], run(), strict=True):
        assert_same_bits(got, wanted)


def test_a_stream_is_refused_on_the_cpu():
    _, run = every_step(Target("cpu", "cpu"))
    assert all(result.float().isfinite().all() for result in run(stream=None))
    with pytest.raises(ValueError, match="stream is 0; expected None, since the tensors are on cpu"):
        run(stream=0)


def test_torch_compile_gives_the_eager_bits(place):
    inputs, run = every_step(place)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        for x in inputs:
            x.normal_()
        for got, wanted in zip([result.clone() for result in compiled()], run(), strict=True):
            assert_same_bits(got, wanted)
