"""Bad fusions and bad quantized outputs are refused by name, before anything is written."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import blockscale as bs

Q = bs.Quant


class Arguments:
    """Those of a good product, [2, 4, 64] by [32, 64], and the parts of bad ones."""

    def __init__(self, place):
        self.place = place
        self.x, self.b = self.ones(2, 4, 64), bs.quantize(self.ones(32, 64), "mxfp8")

    def ones(self, *shape, dtype=torch.bfloat16):
        return torch.ones(shape, dtype=dtype, device=self.place.device)

    def scales(self, *shape):
        return self.ones(*shape, dtype=torch.float32)

    def rope(self, **changes):
        return {
            "inverse_rope": replace(bs.InverseRope(self.ones(4, dtype=torch.int32), self.ones(9, 16), 32), **changes)
        }

    def result(self, format, *shape, **options):
        return bs.quantize(self.ones(*(shape or (2, 4, 32))), format, **options)


INPUTS = {
    "quantize_a is of type int; expected a format's name or a Quant": lambda g: {"quantize_a": 8},
    "format is 'int8'; expected one of": lambda g: {"quantize_a": "int8"},
    "rule is 'floor'; expected one of 'auto', 'b12x'": lambda g: {"quantize_a": Q("nvfp4", rule="floor")},
    "rule is 'rows'; expected 'global'": lambda g: {"quantize_a": Q("mxfp8", "row", rule="rows")},
    "global_scale is set; expected none for fp8_block": lambda g: {"quantize_a": Q("fp8_block", "row")},
    "global_scale is 0; expected a positive": lambda g: {"quantize_a": Q("nvfp4", 0)},
    "are both given": lambda g: {"quantize_a": Q("nvfp4", 1, 1)},
    "inverse_global_scale has shape (3,)": lambda g: {"quantize_a": Q("fp8", None, g.scales(3))},
    "a has K = 48; expected a multiple of 32": lambda g: {
        "a": g.ones(2, 4, 48),
        "b": g.result("nvfp4", 32, 48),
        "quantize_a": "mxfp4",
    },
    "a is quantized; expected unquantized values with quantize_a": lambda g: {
        "a": g.result("mxfp8", 2, 4, 64),
        "quantize_a": "mxfp8",
    },
    "a is quantized; expected unquantized values with inverse_rope": lambda g: {
        "a": g.result("mxfp8", 2, 4, 64),
        **g.rope(),
    },
    "global_scale 'tensor'; expected 'row' or a value": lambda g: {
        "quantize_a": Q("fp8", "tensor"),
        "batch_invariant": True,
    },
    "blocks of 128x128; expected 1x128": lambda g: {
        "quantize_a": Q("fp8_block", block=(128, 128)),
        "batch_invariant": True,
    },
    "quantize_a has a scale that spans rows": lambda g: {
        "a": g.ones(2, 1, 5, 64)[:, :, :4],
        "out": g.ones(2, 1, 4, 32),
        "quantize_a": Q("fp8", "tensor"),
    },
    "spans is 1; expected True or False": lambda g: {"spans": 1},
    "span is 8; expected a multiple of 16": lambda g: {"a": g.ones(2, 4, 8, 8), "spans": True},
    "a has a stride of 2 along its rows": lambda g: {"a": g.ones(2, 4, 2, 64)[..., ::2], "spans": True},
    "inverse_rope is of type tuple": lambda g: {"inverse_rope": ()},
    "positions has shape (3,); expected (4,)": lambda g: g.rope(positions=g.ones(3, dtype=torch.int64)),
    "positions has dtype float32; expected int32 or int64": lambda g: g.rope(positions=g.scales(4)),
    "cos_sin_cache has 8 columns": lambda g: g.rope(cos_sin_cache=g.ones(9, 8)),
    "cos_sin_cache has 48 columns": lambda g: g.rope(cos_sin_cache=g.ones(9, 48)),
    "cos_sin_cache has shape (2, 9, 16)": lambda g: g.rope(cos_sin_cache=g.ones(2, 9, 16)),
    "head_dim is 48; expected a multiple of 16 that divides K = 64": lambda g: g.rope(head_dim=48),
    "head_dim is 0": lambda g: g.rope(head_dim=0),
    "head_dim is 32.0": lambda g: g.rope(head_dim=32.0),
    "side_by_side is True; expected an out_format": lambda g: {"side_by_side": True},
    "out is of type Tensor; expected a QTensor": lambda g: {"out_format": "mxfp8"},
}

RESULTS = {
    "out_format is 'mxfp6_e2m3'; expected 'mxfp8', 'mxfp4' or 'nvfp4'": lambda g: {"out_format": "mxfp6_e2m3"},
    "out_format has the global_scale 'tensor'; expected a given value": lambda g: {"out_format": "nvfp4"},
    "out_format has the global_scale 'row'": lambda g: {"out_format": Q("nvfp4", "row")},
    "out_format has a global_scale; expected none": lambda g: {"out_format": Q("mxfp8", 1.0)},
    "rule is 'pow2'": lambda g: {"out_format": Q("mxfp8", rule="pow2")},
    "global_scale is -1": lambda g: {"out_format": Q("nvfp4", -1)},
    "out_dtype is 'float16'; expected bfloat16": lambda g: {"out_format": "mxfp8", "out_dtype": "float16"},
    "the result has K = 16; expected a multiple of 32": lambda g: {"out_format": "mxfp8", "b": g.result("fp8", 16, 64)},
    "b has N = 16; expected a multiple of 32": lambda g: {
        "out_format": "mxfp8",
        "b": g.result("fp8", 16, 64),
        "side_by_side": True,
    },
    "the result has shape (32,)": lambda g: {"out_format": "mxfp8", "a": g.ones(64)},
    "out is of type QTensor": lambda g: {"out": g.result("mxfp8")},
    "out is mxfp4 with plain scales; expected mxfp8": lambda g: {"out_format": "mxfp8", "out": g.result("mxfp4")},
    "out is mxfp8 with interleaved scales; expected mxfp8 with plain": lambda g: {
        "out_format": "mxfp8",
        "out": g.result("mxfp8", scale_layout="interleaved"),
    },
    "out has shape (4, 64); expected (2, 4, 32)": lambda g: {"out_format": "mxfp8", "out": g.result("mxfp8", 4, 64)},
    "out.global_scale is set; expected None": lambda g: {
        "out_format": "mxfp8",
        "out": replace(g.result("mxfp8"), global_scale=2.0),
    },
    "out.global_scale is 2.0; expected a float32 array": lambda g: {
        "out_format": Q("nvfp4", 2.0),
        "out": replace(g.result("nvfp4"), global_scale=2.0),
    },
    "out.global_scale has a row stride of 0": lambda g: {
        "out_format": Q("nvfp4", g.scales(4)),
        "out": g.result("nvfp4"),
    },
}


@pytest.mark.parametrize("message", INPUTS)
def test_bad_inputs(place, message):
    given = Arguments(place)
    arguments = {"a": given.x, "b": given.b, "out": given.ones(2, 4, 32), **INPUTS[message](given)}
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        bs.gemm(**arguments)
    assert (arguments["out"] == 1).all()


@pytest.mark.parametrize("message", RESULTS)
def test_bad_results(place, message):
    given = Arguments(place)
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        bs.gemm(**{"a": given.x, "b": given.b, **RESULTS[message](given)})


def test_bad_outputs_of_quantizers(place):
    given = Arguments(place)
    x, q = given.ones(2, 4, 32), given.result("mxfp8")
    for call, message in [
        (lambda: bs.quantize(x[0], "mxfp8", out=q), "out has shape (2, 4, 32); expected (4, 32)"),
        (lambda: bs.quantize(x, "fp8_block", block=(1, 128), out=given.result("fp8_block")), "in blocks of 128x128"),
        (lambda: bs.quantize(x, "mxfp8", "row", out=q), "out.global_scale is None; expected a float32 array"),
        (lambda: bs.dequantize(q, "float32", out=x), "out has dtype torch.bfloat16; expected float32"),
        (lambda: bs.convert(q, scale_layout="interleaved", out=q), "out.scale_layout is 'plain'"),
        (lambda: bs.convert(replace(q, global_scale=2.0), out=q), "out.global_scale is None; expected that of q"),
    ]:
        with pytest.raises((TypeError, ValueError), match=re.escape(message)):
            call()


def test_a_read_only_output():
    x = np.ones((32, 32), np.float32)
    out = bs.quantize(x, "mxfp8")
    out.scales.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        bs.gemm(x, bs.quantize(x, "mxfp8"), out, out_format="mxfp8")
