"""The whole layer of experts."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs
from experts import Layer
from kinds import KINDS
from support import DTYPES, LAYOUTS, assert_same_bits, assert_same_values, replace_arrays

ACTIVATIONS = {"swiglu": {}, "clamped": {"limit": 3.0}, "gpt_oss": {"activation": "gpt_oss"}}


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("inner", [128, 160])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_in_every_format(place, kind, inner, activation):
    turn = [*ACTIVATIONS].index(activation)
    layer = Layer.random(place, kind, 5, 288, inner, LAYOUTS[turn % 2], **ACTIVATIONS[activation])
    for i, tokens in enumerate([3, 25, 90]):  # the narrow kernel's two variants, and the wide kernel
        for prepare in (False, True):
            dtype = "float16" if (i + turn + prepare) % 3 == 0 else "bfloat16"
            layer.verify(*layer.tokens(tokens, 2, dtype), prepare=prepare)


@pytest.mark.parametrize("inner", [352, 176, 160, 16])
def test_pitfall_12_intermediate_sizes_are_not_padded(target, inner):
    layer = Layer.random(target, "nvfp4", 3, 64, inner, "interleaved")
    for tokens in (2, 40):
        layer.verify(*layer.tokens(tokens, 2), prepare=True)


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        (1, 1, 1),
        (1, 8, 128),
        (32, 8, 40),
        (33, 5, 7),
        (128, 8, 3),
        (205, 5, 300),
        (600, 4, 4),
        (7, 12, 9),
        (5, 37, 6),
        (2100, 8, 5),
    ],
)
def test_any_number_of_tokens_and_slots(place, tokens, top_k, experts):
    layer = Layer.random(place, "mxfp4", experts, 64, 32)
    x, ids, weights = layer.tokens(tokens, top_k)
    ids.view(-1)[5::7] = -1
    assert_same_bits(layer(x, ids.int(), weights), layer.verify(x, ids, weights))


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
def test_a_few_tokens_for_many_experts(gpu, activation):
    layer = Layer.random(gpu, "nvfp4", 300, 1568, 96, "interleaved", activation=activation)
    layer.verify(*layer.tokens(60, 6), prepare=True)


def test_one_expert_takes_every_slot(place):
    layer = Layer.random(place, "nvfp4", 24, 1168, 16)
    x, ids, weights = layer.tokens(100, 3)
    layer.verify(x, ids.fill_(23), weights)


@pytest.mark.parametrize("dtype", DTYPES)
def test_types_and_strides_of_a_layer(target, dtype):
    def spread(array, gap):
        return array.new_zeros(len(array), array.shape[1] + gap)[:, gap:].copy_(array)

    layer = Layer.random(target, "nvfp4", 4, 48, 32, gate_up_bias=None, down_bias=None)
    for tokens, gap in [(6, 1), (6, 8), (60, 1), (60, 8)]:
        x, ids, weights = layer.tokens(tokens, 3, dtype if target.device == "cpu" or dtype != "float32" else "bfloat16")
        inputs = [spread(array, gap) for array in (x, ids, weights.to(getattr(torch, dtype)))]
        y = layer.verify(*inputs, out=spread(target.poisoned(tokens, 48, dtype=dtype), gap))
        assert not y._base[:, :gap].any()
        nested = layer(*(array.unflatten(0, (2, -1)) for array in inputs), out=None, out_dtype=dtype)
        assert_same_bits(nested, y.unflatten(0, (2, -1)))
    one = layer(x[0], ids[0], weights[0], out=None)
    assert (one.shape, one.dtype) == ((48,), x.dtype)
    layer.check(one[None], x[:1], ids[:1], weights[:1])


def test_pitfall_6_ids_that_name_no_expert(target):
    layer = Layer.random(target, "nvfp4", 4, 64, 32)
    x, _, weights = layer.tokens(5, 2)
    ids = target.put(np.array([[0, -1], [4, 1], [-1, -1], [2**32, 2**32 + 1], [-(2**63), 2**31]]))
    weights[(ids < 0) | (ids > 3)] = math.nan
    x[2:] = math.nan
    y = layer.verify(x, ids, weights)
    assert y[:2].any(1).all()
    assert not y[2:].any()
    assert not layer(x, ids.fill_(4), weights).any()


@pytest.mark.parametrize(
    ("activation", "limit", "expected"),
    [("swiglu", None, 400), ("swiglu", 10, 99.995), ("gpt_oss", None, 56), ("gpt_oss", math.inf, 420)],
)
def test_pitfall_21_each_activation_is_its_own(target, activation, limit, expected):
    gate_up, down = (target.holding("nvfp4", np.eye(1, 16).repeat(rows, 0)[None]) for rows in (32, 16))
    dtype = "float32" if target.device == "cpu" else "float16"
    x, one = target.floats(np.full((1, 16), 20), dtype), target.floats([[1]])
    y = Layer(target, gate_up, down, activation, limit=limit)(x, target.put(np.zeros((1, 1), np.int32)), one)
    torch.testing.assert_close(y, target.floats(np.full((1, 16), expected), dtype), rtol=0, atol=5e-4)


def test_slots_are_summed_in_their_order(target):
    # The experts give 2^24, 1 and -2^24. FP32 loses the 1 unless it is added last.
    layer = Layer.random(target, "nvfp4", 3, 16, 16)
    bias = target.floats(np.repeat([[2**24], [1], [-(2**24)]], 16, 1))
    layer = replace(layer, down=replace(layer.down, global_scale=0.0), down_bias=bias)
    x, _, weights = layer.tokens(3, 3)
    y = layer(x, target.put(np.array([[0, 1, 2], [0, 2, 1], [2, 0, 1]])), weights.fill_(1))
    assert y.tolist() == [[0] * 16, [1] * 16, [1] * 16]


@pytest.mark.parametrize("tokens", [6, 70])
def test_a_nan_token_stays_alone(place, tokens):
    layer = Layer.random(place, "mxfp4", 3, 64, 96, limit=5.0)
    x, ids, weights = layer.tokens(tokens, 2)
    expected = layer.verify(x, ids, weights)
    x[3, 5] = expected[3] = math.nan
    assert_same_values(layer(x, ids, weights), expected)


@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize("kind", ["mxfp4", "mxfp6_e3m2", "mxfp8"])
def test_extreme_scales_in_a_layer(place, kind, activation):
    # Some rows' block scales are tiny, and their global scales make up for it.
    layer = Layer.random(place, kind, 3, 96, 96, activation=activation)

    def shifted(q):
        q.scales[:, 5::9] -= 124
        q.global_scale[:, 5::9] *= 2.0**124
        return q

    layer = replace(layer, gate_up=shifted(layer.gate_up), down=shifted(layer.down))
    for tokens in (4, 60):
        layer.verify(*layer.tokens(tokens, 2), prepare=activation == "gpt_oss")


def test_a_batch_invariant_token_keeps_its_bits(place):
    layer = Layer.random(place, "nvfp4", 4, 288, 160)
    inputs = layer.tokens(150, 2)
    whole = layer.verify(*inputs, batch_invariant=True)
    for count in (1, 17):
        assert_same_bits(layer(*(array[:count] for array in inputs), batch_invariant=True), whole[:count])


@pytest.mark.parametrize("empty", ["tokens", "top_k", "experts", "hidden", "inner"])
def test_layers_with_a_size_of_0(target, empty):
    sizes = {"tokens": 3, "top_k": 2, "experts": 2, "hidden": 32, "inner": 16} | {empty: 0}
    layer = Layer.random(target, "nvfp4", sizes["experts"], sizes["hidden"], sizes["inner"])
    y = layer.verify(*layer.tokens(sizes["tokens"], sizes["top_k"]))
    assert y.shape == (sizes["tokens"], sizes["hidden"])


@pytest.mark.parametrize("tokens", [4, 200])
def test_one_graph_of_layers_serves_any_routing(gpu, tokens):
    layer = Layer.random(gpu, "mxfp4", 8, 256, 128, activation="gpt_oss")
    inputs = layer.tokens(tokens, 4)

    def chain(x, ids, weights, between=lambda: None):
        # Each layer reads what the one before has just written, and reuses its workspace for another routing.
        for routing in (ids % 3, ids // 2 + 4, ids):
            before, x = x, layer(x, routing, weights, out=None)
            between()
        return before, x

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, captured = chain(*inputs)
    for seed in range(1, 6):
        for array, new in zip(inputs, layer.tokens(tokens, 4, seed=seed), strict=True):
            array.copy_(new)
        inputs[1].sub_(seed - 1)
        graph.replay()
        before, expected = chain(*inputs, torch.cuda.synchronize)
        layer.check(expected, before, *inputs[1:])
        assert_same_bits(captured, expected)
        assert_same_bits(chain(*inputs)[1], expected)


def test_a_layer_of_numpy_arrays():
    rng = np.random.default_rng(0)
    x, gate_up, down = (rng.standard_normal(shape, np.float32) for shape in [(3, 32), (2, 64, 32), (2, 32, 32)])
    gate_up, down = bs.quantize(gate_up, "mxfp8"), bs.quantize(down, "nvfp4")
    y = bs.moe(x, gate_up, down, np.ones((3, 1), np.int64), np.full((3, 1), 0.5, np.float32))
    g, u = np.split(x.astype(np.float64) @ bs.dequantize(gate_up)[1].T, 2, 1)
    np.testing.assert_allclose(y, 0.5 * (g / (1 + np.exp(-g)) * u) @ bs.dequantize(down)[1].T, atol=1e-3)


def rows_of(q, count):
    return replace_arrays(replace(q, global_scale=None), lambda array: array[:, :count])


# Each case changes a call with 5 tokens of 2 slots, and three experts with H = 48 and I = 16.
BAD_CALLS = [
    (lambda c: {"x": c["x"][:, :32]}, ValueError, "gate_up has K = 48; expected 32, as in x"),
    (lambda c: {"x": c["x"].double()}, TypeError, "x has dtype float64"),
    (lambda c: {"x": c["x"][0, 0]}, ValueError, "x has shape (); expected a row for each token"),
    (lambda c: {"x": c["down"]}, TypeError, "x is of type QTensor"),
    (lambda c: {"down": c["x"]}, TypeError, "down is of type Tensor; expected a QTensor or prepared weights"),
    (lambda c: {"gate_up": rows_of(c["gate_up"], 31)}, ValueError, "gate_up has 31 rows; expected an even number"),
    (lambda c: {"down": rows_of(c["down"], 32)}, ValueError, "down has shape (3, 32, 16); expected (3, 48, 16)"),
    (lambda c: {"topk_ids": c["topk_ids"].short()}, TypeError, "topk_ids has dtype int16; expected int32 or int64"),
    (lambda c: {"topk_ids": c["topk_ids"][:4]}, ValueError, "topk_ids has shape (4, 2); expected (5, 2)"),
    (lambda c: {"topk_ids": c["topk_ids"][:, 0]}, ValueError, "topk_ids has shape (5,); expected (5,) and then"),
    (lambda c: {"topk_ids": c["topk_ids"].T.contiguous().T}, ValueError, "topk_ids has a stride of 5 along its rows"),
    (lambda c: {"topk_ids": c["topk_ids"].as_strided((5, 2), (1, 1))}, ValueError, "a stride of 1 between tokens"),
    (lambda c: {"topk_weights": c["topk_ids"]}, TypeError, "topk_weights has dtype int64"),
    (
        lambda c: {key: c[key][:4] for key in ("topk_ids", "topk_weights")},
        ValueError,
        "topk_weights has shape (4, 2); expected (5, 2)",
    ),
    (lambda c: {"out": c["out"][:4]}, ValueError, "out has shape (4, 48); expected (5, 48)"),
    (lambda c: {"out_dtype": "float16"}, TypeError, "out has dtype float32; expected float16"),
    (lambda c: {"activation": "gelu"}, ValueError, "activation is 'gelu'; expected one of 'swiglu', 'gpt_oss'"),
    (lambda c: {"limit": 0}, ValueError, "limit is 0; expected a positive number"),
    (lambda c: {"limit": math.nan}, ValueError, "limit is nan; expected a positive number"),
    (lambda c: {"limit": "7"}, TypeError, "limit is of type str"),
    (lambda c: {"gate_up_bias": c["out"][:3]}, ValueError, "gate_up_bias has shape (3, 48); expected (32,) or (3, 32)"),
    (lambda c: {"down_bias": c["out"][:2]}, ValueError, "down_bias has shape (2, 48); expected (48,) or (3, 48)"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS, ids=[case[2] for case in BAD_CALLS])
def test_refusals_of_moe(place, change, error, message):
    layer, out = Layer.random(place, "nvfp4", 3, 48, 16), place.poisoned(5, 48)
    call = dict(zip(("x", "topk_ids", "topk_weights"), layer.tokens(5, 2), strict=True))
    call |= {"gate_up": layer.gate_up, "down": layer.down, "out": out}
    with pytest.raises(error, match=re.escape(message)):
        bs.moe(**call | change(call))
    assert out.isnan().all()


def test_a_gpu_refuses_float32_tokens(gpu):
    layer = Layer.random(gpu, "nvfp4", 3, 48, 16)
    with pytest.raises(ValueError, match="x is float32 on cuda"):
        layer(*layer.tokens(5, 2, "float32"))
