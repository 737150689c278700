"""Linear and Experts behave as PyTorch's modules do."""

import copy
import gc
import io
import math
import weakref
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch

import blockscale as bs
from blockscale._reference import decode, error_ratio
from blockscale.nn import Experts, Linear, quantize_model
from kinds import KINDS
from support import assert_same_bits, assert_same_values, host

N, K = 200, 160


def weight(place, kind="nvfp4", shape=(N, K), seed=0):
    rng = np.random.default_rng(seed)
    scale = rng.uniform(0.5, 2, shape[:-1]).astype(np.float32)
    return place.operand(rng, kind, *shape, layout="interleaved", global_scale=scale)


def values(place, *shape, dtype="bfloat16", seed=0):
    return place.operand(np.random.default_rng(seed), dtype, *shape)


def linear(place, seed=0):
    return Linear(weight(place, seed=seed), values(place, N, seed=seed), "nvfp4", 0.0123 + seed / 1000)


def experts(place, seed=0):
    weights = weight(place, "mxfp4", (3, 128, K), seed), weight(place, "fp8_block", (3, K, 64), seed)
    return Experts(*weights, "gpt_oss", values(place, 3, 128, seed=seed), values(place, 3, K, seed=seed), 5.0)


def inputs(place, make, tokens=5):
    x = values(place, tokens, K)
    if make is linear:
        return (x,)
    return x, torch.arange(2 * tokens, device=place.device).view(tokens, 2) % 3, values(place, tokens, 2)


both_modules = pytest.mark.parametrize("make", [linear, experts])


@pytest.mark.parametrize("kind", KINDS)
def test_linear_multiplies_and_gives_back_its_weight(place, kind):
    q, bias = weight(place, kind), values(place, N)
    layer = Linear(q, bias)
    for x in (values(place, 3, K), values(place, 2, K, 20).mT):
        y = layer(x)
        assert (y.dtype, y.shape) == (x.dtype, (*x.shape[:-1], N))
        assert error_ratio(y, x, q, bias=bias) <= 1
    assert layer(values(place, 0, K)).shape == (0, N)

    state, plain = layer.weight.state_dict(), bs.convert(q, scale_layout="plain", packed=True)
    for name, part in ((q.format, plain.data), ("scales", plain.scales), ("global_scale", q.global_scale)):
        if part is not None:
            assert_same_bits(state.pop(name), part)
    assert not state
    assert_same_values(decode(layer.weight.qtensor()), decode(q))


def test_experts_are_moe(place):
    layer, arguments = experts(place), inputs(place, experts)
    weights = layer.gate_up.qtensor(), layer.down.qtensor()
    expected = bs.moe(arguments[0], *map(bs.prepare, weights), *arguments[1:], "gpt_oss", *layer.parameters(), 5.0)
    assert_same_bits(layer(*arguments), expected)


def test_there_is_one_copy_of_the_weight(place):
    q = weight(place, shape=(256, 1024))
    layer, data = Linear(q), weakref.ref(q.data)
    del q
    gc.collect()
    assert data() is None
    assert sum(buffer.nbytes for buffer in layer.buffers()) == 256 * (512 + 64 + 4)


@both_modules
def test_a_cast_changes_only_the_biases(place, make):
    layer = make(place)
    before = {name: part.clone() for name, part in layer.state_dict().items()}
    for cast in (torch.nn.Module.half, lambda m: m.type(torch.float64), lambda m: m.to(place.device, torch.bfloat16)):
        for name, part in cast(layer).state_dict().items():
            if "bias" not in name:
                assert_same_bits(part, before[name])
    assert {part.dtype for part in layer.half().parameters()} == {torch.float16}


@both_modules
def test_moves_and_copies(place, make):
    layer, arguments = make(place), inputs(place, make)
    expected = layer(*arguments)
    file = io.BytesIO()
    torch.save(layer, file)
    copies = [copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    layer.load_state_dict(make(place, seed=1).state_dict())  # which the copies must not see
    for other in copies:
        assert_same_bits(other(*arguments), expected)
        assert {part.device.type for part in other.cpu().share_memory().state_dict().values()} == {"cpu"}
        assert_same_bits(other.to(place.device, torch.bfloat16)(*arguments), expected)


@both_modules
@pytest.mark.parametrize("way", ["in place", "assign", "to_empty"])
def test_state_goes_through_a_file(place, make, way):
    source, layer, arguments = make(place, seed=1), make(place), inputs(place, make)
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    if way != "in place":
        assert all(part.is_meta for part in layer.to("meta").state_dict().values())
    if way == "to_empty":
        layer.to_empty(device=place.device)
    layer.load_state_dict(state, assign=way == "assign")
    assert_same_bits(layer.to(place.device)(*arguments), source(*arguments))
    assert way != "in place" or addresses == [buffer.data_ptr() for buffer in layer.buffers()]


def test_the_state_of_another_weight_is_refused(place):
    layer = Linear(weight(place, "mxfp6_e2m3"))
    before, state = decode(layer.weight.qtensor()), Linear(weight(place, "mxfp6_e2m3", seed=1)).state_dict()
    for wrong in (
        Linear(weight(place, "mxfp6_e3m2")).state_dict(),
        Linear(weight(place, "mxfp6_e2m3", (N, 2 * K))).state_dict(),
        {**state, "weight.global_scale": state["weight.global_scale"].bfloat16()},
        {"weight.scales": state["weight.scales"]},
    ):
        with pytest.raises(RuntimeError, match=r"weight\.\* is .*; expected mxfp6_e2m3 \(200, 120\)"):
            layer.load_state_dict(wrong, strict=False)
    assert len(layer.load_state_dict({}, strict=False).missing_keys) == 3
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"weight"'):
        layer.load_state_dict({**layer.state_dict(), "weight": before})
    assert_same_values(decode(layer.weight.qtensor()), before)


@both_modules
def test_compiles_whole_for_any_number_of_tokens(place, make):
    layer = make(place)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, 40):
        arguments = inputs(place, make, tokens)
        assert_same_bits(compiled(*arguments), layer(*arguments))
        layer.load_state_dict(make(place, seed=1).state_dict())


@both_modules
def test_a_captured_graph_sees_loaded_state(gpu, make):
    layer, other, arguments = make(gpu), make(gpu, seed=1), inputs(gpu, make)
    expected, graph = other(*arguments), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*arguments)
    layer.load_state_dict(other.state_dict())
    graph.replay()
    assert_same_bits(y, expected)


def test_a_move_that_does_not_block_waits_for_the_weight(gpu):
    q = weight(gpu)
    layer, expected = Linear(q), decode(q).cpu()
    torch.cuda._sleep(10**8)
    assert_same_values(decode(layer.to("cpu", non_blocking=True).weight.qtensor()), expected)


def test_loading_state_leaves_the_callers_bias(place):
    bias = values(place, N)
    Linear(weight(place), bias).load_state_dict({"bias": torch.zeros(N)}, strict=False)
    assert_same_bits(bias, values(place, N))


def test_a_gpu_refuses_float32(gpu):
    with pytest.raises(ValueError, match=r"float32 on .*; expected bfloat16"):
        Linear(weight(gpu))(values(gpu, 2, K, dtype="float32"))


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("scale", [None, 0.0123])
def test_activations_get_the_input_scale_or_one_for_each_row(place, format, scale):
    q, x = weight(place), values(place, 5, K)
    assert error_ratio(Linear(q, None, format, scale)(x), bs.quantize(x, format, scale or "row"), q) <= 1


@pytest.mark.parametrize("scale", [0.0, 1e-40, -1.0, math.inf, math.nan])
def test_an_uncalibrated_input_scale_is_refused(place, scale):
    with pytest.raises(ValueError, match=r"input_scale is .*; expected a positive"):
        Linear(weight(place), None, "nvfp4", scale)
    model = torch.nn.Sequential(linear(place))
    with pytest.raises(ValueError, match=r"0\.input_scale is"):
        model.load_state_dict({**model.state_dict(), "0.input_scale": torch.tensor(scale)})


def test_weights_alone_need_no_input_scale(place):
    x = place.floats(np.ones((1, 64)), "bfloat16")
    assert Linear(place.ones(8, 64))(x).tolist() == [[64] * 8]


def test_refusals(place):
    q, stacked = weight(place), weight(place, shape=(2, 64, 32))
    for error, message, call in [
        (TypeError, "weight is of type Tensor", lambda: Linear(q.data)),
        (
            TypeError,
            "holds NumPy",
            lambda: Linear(replace(q, data=host(q.data), scales=host(q.scales), global_scale=1)),
        ),
        (ValueError, r"expected \(N, K\)", lambda: Linear(stacked)),
        (ValueError, r"bias has shape \(3,\); expected \(200,\)", lambda: Linear(q, values(place, 3))),
        (ValueError, "quantize_a is None", lambda: Linear(q, input_scale=1.0)),
        (ValueError, "quantize_a is 'mxfp8'", lambda: Linear(q, None, "mxfp8", 1.0)),
        (ValueError, "'int4'", lambda: Linear(q, None, "int4")),
        (ValueError, "K = 48; expected a multiple of 32", lambda: Linear(place.ones(8, 48), None, "mxfp8")),
        (ValueError, "expected one value", lambda: Linear(q, None, "fp8", torch.ones(2))),
        (ValueError, "down has shape", lambda: Experts(stacked, q)),
        (ValueError, r"gate_up has shape .*expected \(2, 64, 64\)", lambda: Experts(stacked, stacked)),
        (TypeError, "lone Linear", lambda: quantize_model(torch.nn.Linear(32, 32), "nvfp4")),
        (TypeError, "ignore is 'head'", lambda: quantize_model(torch.nn.Sequential(), "nvfp4", "head")),
        (ValueError, "'head', which matches no", lambda: quantize_model(torch.nn.Sequential(), "nvfp4", ["head"])),
        (ValueError, "'int8'", lambda: quantize_model(torch.nn.Sequential(), "nvfp4", quantize_a="int8")),
        (ValueError, "format is 'int4'", lambda: quantize_model(torch.nn.Sequential(), "int4")),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_layer_is_left_if_its_activations_cannot_be_quantized():
    model = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.Linear(48, 8))
    assert quantize_model(model, "nvfp4", quantize_a="mxfp8") == ["0"]
    assert model(torch.ones(2, 32)).shape == (2, 8)


def test_a_model_is_quantized_in_place(place):
    shared, embedding = torch.nn.Linear(64, 64), torch.nn.Embedding(10, 64)
    layers = {"first": shared, "again": shared, "odd": torch.nn.Linear(48, 8), "router": torch.nn.Linear(64, 8)}
    layers |= {"embedding": embedding, "head": torch.nn.Linear(64, 10), "attention": torch.nn.MultiheadAttention(64, 2)}
    layers["head"].weight = embedding.weight
    model = torch.nn.ModuleDict(layers).to(place.device, torch.bfloat16).eval()
    assert quantize_model(model, "mxfp4", ["rout*"], rule="floor") == ["first", "again"]
    assert model["first"] is model["again"]
    assert not model["first"].training
    x, q = values(place, 3, 64), bs.quantize(shared.weight.detach(), "mxfp4", rule="floor")
    assert error_ratio(model["first"](x.requires_grad_()), x.detach(), q, bias=shared.bias.detach()) <= 1
