"""The PyTorch operators: compiled code and captured graphs give the eager bits."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import blockscale as bs
from blockscale import ops
from experts import Layer
from quantizing import assert_same_qtensor
from support import assert_same_bits

N, K = 96, 128


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def values(place, *shape, seed=0, dtype="bfloat16"):
    return place.floats(np.random.default_rng(seed).standard_normal(shape), dtype)


def weight(place, format="nvfp4", *batches, **options):
    return bs.quantize(values(place, *batches, N, K, seed=1), format, **options)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, (list, tuple)):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, bs.QTensor):
        assert_same_qtensor(got, expected)
        assert_same_bits(bs.dequantize(got), bs.dequantize(expected))
    else:
        assert_same_bits(got, expected)


def check_compiled(function, inputs_of, backend="aot_eager", sizes=(5, 17, 131)):
    """One graph serves every M."""
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for m in sizes:
        assert_same(compiled(*inputs_of(m)), function(*inputs_of(m)))
    assert counter.frame_count == 1


def calls(place):
    """For each operator, a call's keywords without `out`."""
    x, w = values(place, 5, K), weight(place)
    rope = bs.InverseRope(place.put(np.arange(5)), values(place, 8, 16), 64)
    layer = Layer.random(place, "mxfp4", 3, K, 32)
    slots = dict(zip(("x", "topk_ids", "topk_weights"), layer.tokens(5, 2), strict=True))
    return {
        "gemm": (bs.gemm, {"a": x, "b": bs.prepare(w), "out_dtype": torch.float32, "alpha": 0.5}),
        "fused": (
            bs.gemm,
            {
                "a": x,
                "b": w,
                "quantize_a": "mxfp8",
                "inverse_rope": rope,
                "out_format": bs.Quant("nvfp4", 0.25, scale_layout="interleaved"),
            },
        ),
        "grouped_gemm": (bs.grouped_gemm, {"a": [x, w], "b": [w, w]}),
        "moe_gemm": (bs.moe_gemm, {"a": x, "b": layer.gate_up, "offsets": place.put(np.array([1, 1, 4], np.int32))}),
        "moe": (bs.moe, {**slots, "gate_up": bs.prepare(layer.gate_up), "down": layer.down, "limit": 5.0}),
        "quantize": (bs.quantize, {"x": x, "format": "fp8", "global_scale": "row"}),
        "dequantize": (bs.dequantize, {"q": w, "dtype": "float16"}),
        "convert": (bs.convert, {"q": w, "scale_layout": "interleaved"}),
    }


@pytest.mark.parametrize(
    "case", ["gemm", "fused", "grouped_gemm", "moe_gemm", "moe", "quantize", "dequantize", "convert"]
)
def test_opcheck(place, case):
    function, arguments = calls(place)[case]
    name = function.__name__
    torch.library.opcheck(getattr(torch.ops.blockscale, name), ops.flatten(**arguments))
    out = function(**arguments)
    torch.library.opcheck(getattr(torch.ops.blockscale, name + "_out"), ops.flatten(**arguments) + ops.flatten(out=out))


def test_weights_held_by_a_module(place):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = bs.prepare(weight(place, global_scale="row"))
            self.second = bs.quantize(values(place, 40, N), "mxfp6_e2m3")
            self.bias = torch.nn.Parameter(values(place, N))

        def forward(self, x):
            hidden = bs.gemm(x, self.first, bias=self.bias, alpha=0.3, quantize_a="nvfp4", out_format="mxfp8")
            return bs.gemm(hidden, self.second, out_dtype=torch.float16) * 2

    layers = Layers()
    check_compiled(layers.forward, lambda m: [values(place, m, K, seed=m)])
    assert not torch.compile(layers, backend="aot_eager", fullgraph=True)(values(place, 3, K)).requires_grad


def test_quantizers_and_their_results_leave_the_graph(place):
    def function(x):
        q = bs.quantize(x, "nvfp4", "row", scale_layout="interleaved")
        blocks = bs.quantize(x, "fp8_block", rule="pow2")
        return q, bs.convert(q, scale_layout="plain"), bs.convert(blocks, "mxfp8"), bs.dequantize(q, torch.bfloat16)

    check_compiled(function, lambda m: [values(place, 3, m, K, seed=m)], sizes=(5, 17, 100))


def test_groups_of_quantized_arguments(place):
    weights = [weight(place), bs.prepare(weight(place, "fp8_block"))]
    check_compiled(
        lambda q, x, alpha: bs.grouped_gemm([q, x], weights, alpha=[alpha, 2.0]),
        lambda m: [bs.quantize(values(place, m, K), "nvfp4"), values(place, m + 2, K), place.floats(m)],
    )


def test_experts_with_any_number_of_tokens(place):
    layer = Layer.random(place, "nvfp4", 3, K, 32)
    gate_up, down = bs.prepare(layer.gate_up), layer.down

    def function(x, ids, weights, offsets):
        y = bs.moe(x, gate_up, down, ids, weights, "gpt_oss", layer.gate_up_bias, layer.down_bias)
        bs.moe(y, gate_up, down, ids, weights, limit=3, out=x)
        bs.moe_gemm(x, gate_up, offsets, out=y[:, :64])
        return y, bs.moe_gemm(x, gate_up, offsets, quantize_a="mxfp8", out_format="mxfp8")

    check_compiled(function, lambda m: [*layer.tokens(m, 2), place.put(np.array([2, 2, m - 1], np.int32))])


def test_inductor_with_outputs_and_typed_scales(place):
    w, cache = weight(place, "mxfp4", 2), values(place, 200, 16)

    def function(x, positions, data, scales, out):
        b = bs.QTensor(data, scales, "mxfp4")
        rope = bs.InverseRope(positions, cache, 32)
        spans = x.unflatten(2, (-1, 32)).transpose(0, 1)
        bs.gemm(spans, b, out[:, :, :N], quantize_a=bs.Quant("mxfp8", rule="rows"), inverse_rope=rope, spans=True)
        q = bs.gemm(x.transpose(0, 1), b, out_format="mxfp8", side_by_side=True)
        return out, q, bs.quantize(out[0, :, :N], "mxfp4", out=bs.quantize(x[:, 0, :N], "mxfp4"))

    def inputs_of(m):
        typed = w.data.view(torch.float4_e2m1fn_x2), w.scales.view(torch.float8_e8m0fnu)
        return values(place, m, 2, K, seed=m), place.put(np.arange(m)), *typed, values(place, 2, m, N + 8)

    with torch._inductor.config.patch({"cpp.vec_isa_ok": True}):  # trying each instruction set takes many seconds
        check_compiled(function, inputs_of, backend="inductor")


def test_compiled_code_refuses_what_eager_code_does(place):
    w = weight(place)
    with pytest.raises(ValueError, match="b has K = 128; expected 64"):
        torch.compile(lambda x: bs.gemm(x, w), backend="aot_eager", fullgraph=True)(values(place, 4, 64))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_calls_that_have_no_operator_break_the_graph_and_work(place):
    def function(x):
        q = bs.quantize(x, "mxfp4")
        return bs.gemm(q, bs.prepare(q))

    x = values(place, 5, K)
    assert_same(torch.compile(function, backend="eager")(x), function(x))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("kind", [np.asarray, torch.as_tensor])
def test_numpy_arguments_break_the_graph_and_work(kind):
    x = kind(np.random.default_rng(0).standard_normal((5, K), np.float32))
    w, alpha = bs.quantize(x, "nvfp4"), np.float32(0.5)

    def function(x):
        return bs.gemm(x, w, alpha=alpha)

    assert_same(torch.compile(function, backend="eager")(x), function(x))


def test_a_module_is_exported(place):
    w = weight(place)

    class Product(torch.nn.Module):
        def forward(self, x):
            return bs.gemm(x, w, quantize_a="mxfp8")

    exported = torch.export.export(Product(), (values(place, 5, K),), strict=True).module()
    x = values(place, 5, K, seed=2)
    assert_same(exported(x), Product()(x))


def test_pytorch_may_be_imported_later():
    script = """
import sys
sys.modules["torch"] = None  # as if it were not installed: tvm_ffi would otherwise import it
import blockscale as bs
del sys.modules["torch"]
import torch
assert "blockscale.ops" not in sys.modules
x = torch.ones(4, 32)
c = torch.compile(lambda x: bs.gemm(x, bs.quantize(x, "mxfp8")), backend="eager", fullgraph=True)(x)
assert (c == 32).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("m", [8, 70])
def test_replay_with_changed_inputs_and_alpha(gpu, m, compiles):
    first, second = bs.prepare(weight(gpu, "mxfp8")), bs.quantize(values(gpu, 40, N), "nvfp4")

    def function(x, alpha):
        hidden = bs.gemm(x, first, alpha=alpha, quantize_a="mxfp8", out_format="mxfp8")
        return bs.gemm(bs.dequantize(hidden), second, alpha=alpha, quantize_a=bs.Quant("nvfp4", "tensor"))

    captured = torch.compile(function, backend="aot_eager", fullgraph=True) if compiles else function
    x, alpha = values(gpu, m, K), gpu.floats(1)
    captured(x, alpha)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        c = captured(x, alpha)
    for seed in (2, 3):
        x.copy_(values(gpu, m, K, seed=seed))
        alpha.fill_(1 / seed)
        graph.replay()
        assert_same_bits(c, function(x, alpha))
