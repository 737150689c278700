"""Cutting and joining changes no element's value."""

import itertools
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale._reference import decode
from kinds import KINDS
from support import LAYOUTS, assert_same_values, host, replace_arrays, six_dimensional


def weight(place, kind, shape, layout="plain", scale_shape=(), seed=0):
    rng = np.random.default_rng(seed)
    scale = None if scale_shape is None else np.asarray(rng.uniform(0.5, 2, scale_shape), np.float32)
    return place.operand(rng, kind, *shape, layout=layout, global_scale=scale)


def in_numpy(q):
    return replace(q, data=host(q.data), scales=q.scales if q.scales is None else host(q.scales), global_scale=0.75)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_parts_hold_the_values_of_the_whole(place, kind, layout):
    for scale_shape in (None, (), (300,), (3, 1), (1, 300), (3, 300)):
        q = weight(place, kind, (3, 300, 288), layout, scale_shape)
        whole = decode(q)
        for dim, parts in ((0, 2), (1, 4), (-1, 2), (-2, [128, 0, 172, 0]), (2, [0, 256, 32, 0])):
            pieces = bs.split(q, parts, dim)
            assert {(p.scale_layout, p.block, p.packed) for p in pieces} == {(q.scale_layout, q.block, q.packed)}
            assert_same_values(torch.cat([bs.dequantize(p) for p in pieces], dim), whole.float())
            assert isinstance(parts, int) or [p.shape[dim] for p in pieces] == parts


@pytest.mark.parametrize(
    ("kind", "shape", "dim", "sizes"),
    [
        ("mxfp4", (1, 2880), -1, [736, 736, 704, 704]),
        ("nvfp4", (1, 48), -1, [16, 16, 16, 0]),
        ("fp8", (10, 16), -2, [3, 3, 2, 2]),
        ("fp8_block", (576, 16), -2, [256, 128, 128, 64]),
    ],
)
def test_parts_are_as_equal_as_blocks_allow_and_are_views(place, kind, shape, dim, sizes):
    q = weight(place, kind, shape)
    parts = bs.split(q, 4, dim)
    assert [p.shape[dim] for p in parts] == sizes
    assert parts[0].data.data_ptr() == q.data.data_ptr()


@pytest.mark.parametrize("kind", KINDS)
def test_joined_shards_and_experts_keep_their_own_scales(place, kind):
    for layout, rows in itertools.product(LAYOUTS, ((128, 256, 70), (70, 0, 128))):
        scale_shapes = ((), None, (rows[2],))
        parts = [weight(place, kind, (n, 160), layout, s, n) for n, s in zip(rows, scale_shapes, strict=True)]
        joined = bs.concatenate(parts)
        assert joined.scale_layout == parts[0].scale_layout
        assert kind != "fp8_block" or joined.block == ((128, 128) if rows[0] == 128 else (1, 128))
        assert_same_values(decode(joined), torch.cat([decode(q) for q in parts]))

        for last, stored in (((1, 1), (3, 1)), ((130,), (3, 130))):
            parts = [weight(place, kind, (130, 160), layout, s, seed) for seed, s in enumerate(((), None, last))]
            experts = bs.stack(parts)
            assert experts.global_scale.shape == stored
            assert_same_values(bs.dequantize(experts), torch.stack([bs.dequantize(q) for q in parts]))
        assert_same_values(decode(bs.concatenate([experts, experts])), decode(experts).repeat(1, 2, 1))


@pytest.mark.parametrize("kinds", [("fp8_block", "fp8_rows"), ("e2m3_bytes", "mxfp6_e2m3"), ("nvfp4", "nvfp4")])
def test_parts_may_be_stored_in_different_ways(place, kinds):
    parts = [weight(place, kind, (128, 192), layout, None) for kind, layout in zip(kinds, LAYOUTS, strict=True)]
    if kinds[0] == "nvfp4":
        parts[0] = replace(parts[0], data=parts[0].data.view(torch.float4_e2m1fn_x2), scales=parts[0].scales[None])
        parts[1] = replace(parts[1], scales=six_dimensional(parts[1].scales, 128, 192))
    values = [bs.dequantize(q) for q in parts]
    assert_same_values(bs.dequantize(bs.concatenate(parts)), torch.cat(values))
    assert_same_values(bs.dequantize(bs.stack(parts)), torch.stack(values))
    assert bs.stack(parts).global_scale is None


@pytest.mark.parametrize("kind", KINDS)
def test_numpy(place, kind):
    q = in_numpy(weight(place, kind, (200, 256), "interleaved"))
    if kind == "fp8":
        q = replace_arrays(q, lambda array: array.view(ml_dtypes.float8_e4m3fn))
    top, bottom = bs.split(q, [128, 72])
    np.testing.assert_array_equal(decode(bs.concatenate([bottom, top])), np.roll(decode(q), 72, 0))
    np.testing.assert_array_equal(decode(bs.stack(bs.split(q, 2, -1))), np.split(decode(q), 2, -1))


def test_a_cut_inside_a_block_raises_and_legal_cuts_add_up(target):
    w = target.qtensor(np.full((4, 768), 0x38, np.uint8), np.arange(1, 7, dtype=np.float32)[None], kind="fp8_block")
    with pytest.raises(ValueError, match=r"cuts K at 192, inside a block of fp8_block.* \[256, 256, 128, 128\]"):
        bs.split(w, [192] * 4, -1)
    ranks = [target.product(target.floats(np.ones((1, p.shape[1])), "bfloat16"), p) for p in bs.split(w, 4, -1)]
    assert [c.unique().item() for c in ranks] == [384, 896, 640, 768]
    assert (sum(ranks) == 2688).all()


@pytest.mark.parametrize("rows", [352, 176, 160])
@pytest.mark.parametrize("kind", ["nvfp4", "fp8_block"])
def test_up_starts_where_gate_ends(target, kind, rows):
    gate, up = (weight(target, kind, (rows, 64), "interleaved", seed=seed) for seed in (1, 2))
    joined = bs.concatenate([gate, up])
    assert_same_values(decode(joined), torch.cat([decode(gate), decode(up)]))
    target.verify(target.operand(np.random.default_rng(0), "bfloat16", 3, 64), joined)


def test_reordered_rows_take_their_scales_along(target):
    scales = np.array([[1], [2], [3]], np.float32)
    first, last = bs.split(target.qtensor(np.full((384, 128), 0x38, np.uint8), scales, kind="fp8_block"), [256, 128])
    c = target.product(target.floats(np.ones((1, 128)), "bfloat16"), bs.concatenate([last, first]))
    assert c[0].tolist() == [384] * 128 + [128] * 128 + [256] * 128


def test_refusals(place):
    q, blocks = weight(place, "mxfp4", (8, 64)), weight(place, "fp8_block", (256, 64))
    for error, message, call in [
        (ValueError, "cuts K at 16, inside a block of mxfp4", lambda: bs.split(q, [16, 48], -1)),
        (ValueError, "cuts N at 64, .* multiples of 128", lambda: bs.split(blocks, [64, 192])),
        (ValueError, "add up to 8, the size of N", lambda: bs.split(q, [4, 3])),
        (ValueError, "add up to 8", lambda: bs.split(q, [9, -1])),
        (ValueError, "parts is 0", lambda: bs.split(q, 0)),
        (TypeError, "parts is 2.0", lambda: bs.split(q, 2.0)),
        (ValueError, "dim is -3", lambda: bs.split(q, 2, -3)),
        (TypeError, "q is of type Prepared", lambda: bs.split(bs.prepare(q), 2)),
        (ValueError, "parts is empty", lambda: bs.stack([])),
        (TypeError, "parts is of type QTensor", lambda: bs.stack(q)),
        (TypeError, r"parts\[1\] is of type Tensor", lambda: bs.stack([q, q.data])),
        (ValueError, r"parts\[1\] is fp8_block; expected mxfp4", lambda: bs.concatenate([q, blocks])),
        (ValueError, r"\(8, 32\); expected \(8, 64\)", lambda: bs.concatenate([q, bs.split(q, 2, -1)[0]])),
        (ValueError, r"\(4, 64\); expected \(8, 64\)", lambda: bs.stack([q, bs.split(q, 2)[0]])),
        (ValueError, r"expected \(rows, K\)", lambda: bs.stack([bs.stack([q])])),
        (ValueError, "held by numpy on cpu; expected torch", lambda: bs.stack([q, in_numpy(q)])),
    ]:
        with pytest.raises(error, match=message):
            call()
