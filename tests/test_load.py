"""Each producer's layout, against values that were decoded apart from the library."""

import json
import math

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import decode
from stored import E4M3, E8M0, FP4, compressed, deepseek, modelopt, module, nvfp4_ones, quark, random_weight, store

N, K = 200, 288
ROWS = torch.linspace(0.5, 2, N)
THIRD = float(np.float32(1) / np.float32(3))


def plain(codes, scales):
    return {"weight": codes, "weight_scale": scales}


LAYOUTS = {
    # kind, settings, the tensors for given codes and scales, and the factor that they add
    "modelopt-nvfp4": ("nvfp4", modelopt("NVFP4"), lambda c, s: plain(c, s) | {"weight_scale_2": 3.0}, 3),
    "modelopt-w4a16": (
        "nvfp4",
        modelopt("w4a16_nvfp4"),
        lambda c, s: plain(c.view(FP4), s) | {"weight_scale_2": 3.0},
        3,
    ),
    "modelopt-mxfp4": ("mxfp4", modelopt("mxfp4"), plain, 1),
    "modelopt-mxfp8": ("mxfp8", modelopt("MXFP8"), plain, 1),
    "modelopt-fp8": ("fp8", modelopt("FP8"), lambda c, _: plain(c, 0.75), 0.75),
    "modelopt-rows": ("fp8", modelopt("FP8_PER_CHANNEL_PER_TOKEN"), lambda c, _: plain(c, ROWS), ROWS[:, None].numpy()),
    "modelopt-block": ("fp8_block", modelopt("fp8_pb_wo"), lambda c, s: plain(c, s[:, None, :, None]), 1),
    "compressed-nvfp4": (
        "nvfp4",
        compressed(4, "tensor_group", group_size=16),
        lambda c, s: {"weight_packed": c, "weight_scale": s, "weight_global_scale": [3.0]},
        THIRD,
    ),
    "compressed-mxfp4": (
        "mxfp4",
        compressed(4, "group", group_size=32),
        lambda c, s: {"weight_packed": c, "weight_scale": s.view(E8M0)},
        1,
    ),
    "compressed-fp8": (
        "fp8",
        compressed(8, "tensor"),
        lambda c, _: plain(c, torch.tensor([0.75]).bfloat16()) | {"weight_zero_point": torch.zeros(1).to(E4M3)},
        0.75,
    ),
    "compressed-groups": ("fp8_rows", compressed(8, "group", group_size=128), plain, 1),
    "deepseek": ("fp8_block", deepseek(), lambda c, s: {"weight": c, "weight_scale_inv": s}, 1),
    "deepseek-experts": ("mxfp4", deepseek(), lambda c, s: {"weight": c.view(torch.int8), "scale": s.view(E8M0)}, 1),
    "quark-e2m3": ("mxfp6_e2m3", quark("fp6_e2m3"), plain, 1),
    "quark-e3m2": ("mxfp6_e3m2", quark("fp6_e3m2"), plain, 1),
    "quark-fp4": ("mxfp4", quark("fp4"), plain, 1),
    "b12x-e2m3": (
        "mxfp6_e2m3",
        modelopt("W6A6", weight_format="e2m3"),
        lambda c, s: plain(c, s) | {"weight_scale_2": 1.0},
        1,
    ),
    "b12x-e3m2": (
        "mxfp6_e3m2",
        modelopt("W6A6", weight_format="e3m2"),
        lambda c, s: plain(c, s) | {"weight_scale_2": 3.0},
        THIRD,
    ),
}


def assert_holds(q, values):
    assert q.shape == values.shape
    np.testing.assert_array_equal(decode(q).cpu().numpy(), values)


def store_layout(folder, layout, with_settings=True):
    kind, settings, tensors, factor = LAYOUTS[layout]
    codes, scales, values = random_weight(kind, N, K)
    stored = module("proj", **tensors(codes, scales), bias=ROWS.bfloat16()) | module("norm", scale=ROWS)
    return store(folder, stored, settings if with_settings else None, shards=2), values * factor


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(place, tmp_path, layout):
    folder, values = store_layout(tmp_path, layout)
    loaded = bs.load(folder, device=place.device)
    assert loaded.keys() == {"proj", "proj.bias", "norm.scale"}
    assert_holds(loaded["proj"], values)
    assert torch.equal(loaded["proj.bias"], ROWS.bfloat16().to(place.device))
    place.verify(place.operand(np.random.default_rng(0), "bfloat16", 3, K), loaded["proj"], bias=loaded["proj.bias"])


@pytest.mark.parametrize("layout", [name for name, (kind, *_) in LAYOUTS.items() if kind != "fp8_rows"])
def test_layout_without_settings(tmp_path, layout):
    folder, values = store_layout(tmp_path, layout, with_settings=False)
    if "mxfp6" in LAYOUTS[layout][0]:
        with pytest.raises(ValueError, match="MXFP6 needs settings"):
            bs.load(folder)
    else:
        assert_holds(bs.load(folder)["proj"], values)


def test_block_scales_in_e8m0(tmp_path):
    codes, scales, values = random_weight("fp8_block", N, K, scales=np.array([[0, 127, 130], [120, 1, 200]], np.uint8))
    assert_holds(bs.load(store(tmp_path, module("w", weight=codes, scale=scales.view(E8M0)), deepseek()))["w"], values)


def test_scale_byte_0_is_zero_only_for_b12x(tmp_path):
    codes, scales, values = random_weight("mxfp6_e2m3", 2, 64, scales=np.array([[0, 127], [128, 0]], np.uint8))
    tensors = module("w", **plain(codes, scales))
    assert_holds(bs.load(store(tmp_path, tensors, quark("fp6_e2m3")))["w"], values)
    values[0, :32] = values[1, 32:] = 0
    assert_holds(bs.load(store(tmp_path, tensors, modelopt("W6A6", weight_format="e2m3")))["w"], values)


def test_mixed_schemes(tmp_path):
    (*a, a_values), (*b, b_values) = random_weight("mxfp6_e2m3", 4, 64), random_weight("mxfp6_e3m2", 4, 64)
    settings = quark("fp6_e2m3", layer_quant_config={"*.b": quark("fp6_e3m2")["global_quant_config"]})
    loaded = bs.load(store(tmp_path, module("x.a", **plain(*a)) | module("x.b", **plain(*b)), settings))
    assert_holds(loaded["x.a"], a_values)
    assert_holds(loaded["x.b"], b_values)

    (*a, a_values), (b, _, b_values) = random_weight("nvfp4", 4, 64), random_weight("fp8", 4, 64)
    settings = modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "NVFP4"}, "b": {"quant_algo": "FP8"}})
    loaded = bs.load(
        store(tmp_path, module("a", **plain(*a), weight_scale_2=2.0) | module("b", **plain(b, 4.0)), settings)
    )
    assert_holds(loaded["a"], a_values * 2)
    assert_holds(loaded["b"], b_values * 4)


@pytest.mark.parametrize("stem", ["model.layers.0.mlp.experts.gate_up_proj_", "block.0.mlp.mlp1_weight."])
def test_gpt_oss(place, tmp_path, stem):
    codes, scales, values = random_weight("mxfp4", 3, 20, 96)
    tensors = {f"{stem}blocks": codes.view(3, 20, 3, 16), f"{stem}scales": scales, f"{stem}bias": torch.ones(3, 20)}
    loaded = bs.load(store(tmp_path, tensors, {"quant_method": "mxfp4"}, shards=2), place.device)
    assert loaded.keys() == {stem[:-1], f"{stem}bias"}
    assert_holds(loaded[stem[:-1]], values)


@pytest.mark.parametrize("global_scale", [0.5, [0.5, 2.0, 3.0]])
@pytest.mark.parametrize("kind", ["nvfp4", "fp8"])
def test_transposed_experts(tmp_path, kind, global_scale):
    codes, scales, values = random_weight(kind, 3, 32, 32)
    parts = (
        {"weight_scale": scales.mT, "weight_scale_2": global_scale}
        if kind == "nvfp4"
        else {"weight_scale": global_scale}
    )
    tensors = {f"experts.down_proj_{name}": torch.as_tensor(part) for name, part in parts.items()}
    tensors |= {"experts.down_proj": codes.mT, "experts.down_proj_input_scale": torch.tensor(global_scale)}
    loaded = bs.load(store(tmp_path, tensors, modelopt(kind), model_type="llama4"))
    assert loaded.keys() == {"experts.down_proj", "experts.down_proj.input_scale"}
    assert_holds(loaded["experts.down_proj"], values * np.reshape(global_scale, (-1, 1, 1)))
    assert loaded["experts.down_proj.input_scale"].squeeze().tolist() == global_scale


def test_settings_are_found_wherever_producers_put_them(tmp_path):
    codes, scales, values = random_weight("mxfp6_e3m2", 4, 32)
    tensors, settings = module("w", **plain(codes, scales)), modelopt("W6A6", weight_format="e3m2")
    assert_holds(bs.load(store(tmp_path / "a", tensors, text_config={"quantization_config": settings}))["w"], values)
    folder = store(tmp_path / "b", tensors, model_type="llama")
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    assert_holds(bs.load(folder)["w"], values)


def test_unquantized_model(tmp_path):
    tensors = {
        "a.weight": torch.rand(3, 5).bfloat16(),
        "ids": torch.arange(4),
        "mask": torch.ones(2, 2, dtype=torch.uint8),
    }
    torch.testing.assert_close(
        bs.load(store(tmp_path, tensors | {"none": torch.ones(0, 2)})), tensors | {"none": torch.ones(0, 2)}
    )


# Failures that users of other loaders have met.


def ones_module(name, k=64, **scalars):
    return module(name, **plain(*nvfp4_ones(8, k)), **scalars)


def product_with_ones(target, q):
    return target.product(target.floats(np.ones((2, q.shape[-1])), "bfloat16"), q).unique().tolist()


@pytest.mark.parametrize("width", [352, 176, 160])
def test_padding_moves_the_boundary_of_gate_and_up(place, tmp_path, width):
    shapes = {"gate_up_proj": (2, 2 * width, 64), "down_proj": (2, 64, width)}
    weights, tensors = {name: random_weight("nvfp4", *shape) for name, shape in shapes.items()}, {}
    for name, (codes, scales, _) in weights.items():
        tensors |= {name: codes.mT, f"{name}_weight_scale": scales.mT, f"{name}_weight_scale_2": torch.tensor(0.5)}
    loaded = bs.load(store(tmp_path, tensors, modelopt("NVFP4")), place.device)
    for name, (*_, values) in weights.items():
        assert_holds(loaded[name], values / 2)
        place.verify(place.operand(np.random.default_rng(0), "bfloat16", 2, 3, values.shape[-1]), loaded[name])


def test_multipliers_and_divisors_are_mixed_up(target, tmp_path):
    codes, scales = nvfp4_ones(8, 64)
    divided = module("w", weight_packed=codes, weight_scale=scales, weight_global_scale=[4.0], input_global_scale=[8.0])
    for folder in (
        store(tmp_path / "a", ones_module("w", weight_scale_2=0.25, input_scale=0.125), modelopt("NVFP4")),
        store(tmp_path / "b", divided, compressed(4, "tensor_group", group_size=16)),
    ):
        loaded = bs.load(folder, target.device)
        assert product_with_ones(target, loaded["w"]) == [16]
        assert torch.equal(loaded["w.input_scale"], target.floats(0.125))


@pytest.mark.parametrize("name", ["input_scale", "input_global_scale"])
@pytest.mark.parametrize("value", [None, 0.0, 1e-40, math.inf])
def test_uncalibrated_expert(tmp_path, recwarn, name, value):
    tensors = {}
    for e in range(4):
        tensors |= ones_module(f"experts.{e}.up_proj", weight_scale_2=e + 1.0, **{name: value if e == 2 else 1.0})
    loaded = bs.load(store(tmp_path, tensors, modelopt("NVFP4")))
    assert [f"experts.{e}.up_proj.input_scale" in loaded for e in range(4)] == [True, True, False, True]
    assert [loaded[f"experts.{e}.up_proj"].global_scale for e in range(4)] == [1, 2, 3, 4]
    expected = f"model.safetensors: tensor 'experts.2.up_proj.{name}'"
    assert sum(expected in str(warning.message) for warning in recwarn) == (value is not None)


def test_weight_only_file_is_given_an_input_scale(target, tmp_path):
    loaded = bs.load(store(tmp_path, ones_module("w", weight_scale_2=1.0), modelopt("NVFP4")), target.device)
    assert list(loaded) == ["w"]
    assert product_with_ones(target, loaded["w"]) == [64]


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4", "mxfp8", "fp8_block"])
def test_exporter_wrote_a_nan_scale(tmp_path, kind):
    codes, scales, _ = random_weight(kind, N, K)
    scales.view(torch.uint8 if kind == "nvfp4" else scales.dtype)[1, 2] = {"nv": 0x7F, "mx": 0xFF, "fp": math.nan}[
        kind[:2]
    ]
    tensors = module("w", **plain(codes, scales), weight_scale_2=1.0 if kind == "nvfp4" else None)
    with pytest.raises(ValueError, match=r"00002-of-00002.safetensors: tensor 'w.weight_scale' is nan at \[1, 2\]"):
        bs.load(store(tmp_path, tensors, shards=2))


@pytest.mark.parametrize("ignore", [["*.q_proj", "*.k_proj", "*.v_proj"], ["*.qkv_proj"], [], ["*"]])
def test_ignore_list_disagrees_with_the_tensors(tmp_path, ignore):
    kept = {f"attn.{name}_proj.weight": torch.rand(8, 64).bfloat16() for name in "qkv"}
    loaded = bs.load(
        store(tmp_path, kept | ones_module("attn.o_proj", weight_scale_2=1.0), modelopt("NVFP4", ignore=ignore))
    )
    assert_holds(loaded.pop("attn.o_proj"), np.ones((8, 64)))
    torch.testing.assert_close(loaded, kept, rtol=0, atol=0)
