"""Products hold their error bound at any shape, layout and stride."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import error_ratio
from support import DTYPES, LAYOUTS, NAN_SCALE, ONE_SCALE, SAFE_ALPHA, assert_same_bits, exact_product, host

RAGGED = [
    (1, 1, 16),
    (5, 131, 80),
    (0, 64, 64),
    (3, 0, 32),
    (2, 7, 0),
    (130, 258, 2880),
    (257, 129, 1440),
    (9, 384, 176),
]
TILES = [None, (128, 256), (256, 128)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tile", TILES)
def test_ragged_shapes(target, layout, dtype, tile):
    target.check(*target.groups(RAGGED, layout=layout), dtype, tile=tile)


@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 400), st.integers(0, 40).map(lambda j: 16 * j)), max_size=5
    ),
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(DTYPES),
    tile=st.sampled_from(TILES),
    seed=st.integers(0, 999),
)
def test_random_shapes(target, shapes, layout, dtype, tile, seed):
    target.check(*target.groups(shapes, seed, layout), dtype, tile=tile)


@pytest.mark.parametrize("count", [1, 8, 9, 16, 17, 100, 512])
def test_many_groups(target, count):
    rng = np.random.default_rng(count)
    shapes = [
        (int(rng.integers(0, 20)), int(rng.integers(1, 200)), 16 * int(rng.integers(1, 20))) for _ in range(count)
    ]
    target.check(*target.groups(shapes), "bfloat16")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("weight_rows", [128, 256])
def test_every_tile_width(place, weight_rows, dtype):
    widest = 256 * 128 // weight_rows
    shapes = [(m - m // 8 % 8, 300, 400) for m in range(8, widest + 1, 8)]
    place.check(*place.groups(shapes), dtype, tile=(weight_rows, widest))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_blocks_take_many_tiles_of_several_kinds(place, layout):
    shapes = [(600, 4100, 208), (20, 9000, 1296), (130, 7000, 64), (1, 30000, 16)]
    place.check(*place.groups(shapes, layout=layout), "float16")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_code_and_scale_is_decoded_exactly(target, layout):
    # Row (scale, code) has that code at one place along K. Its products with all rows are single terms, so exact.
    scale, code = np.divmod(np.arange(NAN_SCALE * 16), 16)
    codes = np.zeros((len(code), 8), np.uint8)
    codes[:, 3] = code << 4
    q = target.qtensor(codes, scale.astype(np.uint8)[:, None], layout)
    (c,) = target.multiply([q], [q])
    assert torch.equal(c.double(), exact_product(q, q))


@pytest.mark.parametrize("scale", [0x01, 0x07, 0x08, ONE_SCALE, 0x78])
def test_sums_that_fp32_can_hold_are_exact(target, scale):
    rng = np.random.default_rng(scale)
    codes = rng.integers(0, 256, (2, 150, 1024), np.uint8)
    a, b = (target.qtensor(part, np.full((150, 128), scale, np.uint8)) for part in codes)
    (c,) = target.multiply([a], [b])
    assert torch.equal(c.double(), exact_product(a, b))


@pytest.mark.parametrize("small_scale", [0x01, 0x08, ONE_SCALE])
@pytest.mark.parametrize("apart", [16, 128])
def test_a_sum_keeps_all_24_bits(target, small_scale, apart):
    # One product is 2^23 times another. Both are in one wgmma, or in different ones.
    codes = np.zeros((2, 1, 128), np.uint8)
    scales = np.full((2, 1, 16), small_scale, np.uint8)
    codes[:, 0, 0] = 0x01
    codes[:, 0, apart // 2] = 0x06
    raised = {0x01: (0x30, 0x38), 0x08: (0x48, 0x50), ONE_SCALE: (0x78, 0x78)}[small_scale]
    scales[:, 0, apart // 16] = raised
    a, b = (target.qtensor(*parts) for parts in zip(codes, scales, strict=True))
    (c,) = target.multiply([a], [b])
    assert c.double().item() == exact_product(a, b).item()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_nan_stays_in_its_row_and_column(target, layout):
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 256, (2, 140, 104), np.uint8)
    scales = rng.integers(0, NAN_SCALE, (2, 140, 13), np.uint8)
    (clean,) = target.multiply(*([target.qtensor(*parts, layout)] for parts in zip(codes, scales, strict=True)))
    scales[0, 5, 12] = scales[1, 133, 0] = NAN_SCALE
    (c,) = target.multiply(*([target.qtensor(*parts, layout)] for parts in zip(codes, scales, strict=True)))
    clean[5, :] = clean[:, 133] = torch.nan
    torch.testing.assert_close(c, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shapes", [((), ()), ("rows", ()), ((), "rows"), ("batches", "both"), ("both", "batches")])
def test_global_scales_and_batches(target, dtype, shapes):
    rng = np.random.default_rng(0)

    def operand(rows, kind):
        shape = {"rows": (rows,), "batches": (3, 1), "both": (3, rows)}.get(kind, ())
        return target.random(
            rng, 3, rows, 144, layout="interleaved", global_scale=np.array(rng.uniform(0.1, 2, shape), np.float32)
        )

    target.check([operand(37, shapes[0])], [operand(270, shapes[1])], dtype, alpha=0.3 * SAFE_ALPHA, tile=(256, 0))


def test_alpha_in_each_form(target):
    a = [target.ones(2, 64, global_scale=0.5), target.ones(3, 32)]
    values = target.put(np.array([3, -2], np.float32))
    forms = [(3, (3, 3)), (values[0], (3, 3)), (values[1:], (-2, -2)), (values, (3, -2)), ([4.0, values[1]], (4, -2))]
    for alpha, expected in forms:
        first, second = target.multiply(a, a, alpha=alpha)
        assert (first.unique().tolist(), second.unique().tolist()) == ([16 * expected[0]], [32 * expected[1]])


def test_the_sum_does_not_overflow_fp16_before_its_global_scale(target):
    b = target.qtensor(np.full((2, 32), 0x77, np.uint8), np.full((2, 4), 0x7E, np.uint8), global_scale=2.0**-10)
    assert target.multiply([target.ones(1, 64)], [b], "float16")[0].tolist() == [[168, 168]]
    assert target.multiply([target.ones(1, 64)], [b], "float16", alpha=-1024)[0].tolist() == [[-np.inf, -np.inf]]


def shifted(tensor, offset, gap):
    """The same rows in a buffer of NaN scales, `offset` items in and `gap` items apart."""
    rows, width = tensor.reshape(-1, tensor.shape[-1]).shape
    buffer = tensor.new_full((offset + rows * (width + gap) - gap,), NAN_SCALE)
    strides = (width + gap, 1)[-tensor.ndim :]
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("offset", "gap"), [(0, 16), (16, 48), (8, 0), (0, 8), (4, 4), (1, 0), (2, 3)])
def test_strided_and_unaligned_operands(target, layout, offset, gap):
    a, b = target.groups([(70, 300, 448), (3, 5, 272)], layout=layout)
    moved = [
        [bs.QTensor(shifted(q.data, offset, gap), shifted(q.scales, offset, gap), "nvfp4", None, layout) for q in side]
        for side in (a, b)
    ]
    for tile in TILES[1:]:
        for got, expected in zip(target.multiply(*moved, tile=tile), target.check(a, b, alpha=1), strict=True):
            assert_same_bits(got, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("left", "n", "right"), [(0, 130, 2), (1, 130, 1), (2, 129, 1), (2, 130, 1)])
def test_nothing_is_written_around_a_strided_output(target, dtype, left, n, right):
    a, b = target.groups([(21, n, 96)])
    frame = target.poisoned(23, left + n + right, dtype=dtype)
    out = frame[1:-1, left : left + n]
    assert bs.grouped_gemm(a, b, [out], alpha=SAFE_ALPHA, backend=target.backend)[0] is out
    assert error_ratio(out, a[0], b[0], SAFE_ALPHA) <= 1
    assert frame.isnan().sum() == frame.numel() - out.numel()


def test_rows_repeated_by_a_stride_of_zero(target):
    a, b = target.groups([(1, 1, 256)], layout="plain")
    a, b = ([bs.QTensor(q.data.expand(200, -1), q.scales.expand(200, -1), "nvfp4")] for (q,) in (a, b))
    target.check(a, b)


def test_offsets_are_64_bit(place):
    # Three rows that lie 2^31 + 16 items apart. The memory between them is never touched.
    stride = 2**31 + 16

    def spread(tensor):
        buffer = torch.empty(2 * stride + tensor.shape[1], dtype=tensor.dtype, device=place.device)
        return buffer.as_strided(tensor.shape, (stride, 1)).copy_(tensor)

    (a,), (b,) = place.groups([(3, 3, 256)], layout="plain")
    (expected,) = place.check([a], [b], "float16")
    for side in range(2):
        operands = [
            bs.QTensor(spread(q.data), spread(q.scales), "nvfp4") if i == side else q for i, q in enumerate((a, b))
        ]
        assert_same_bits(place.multiply(operands[:1], operands[1:], "float16", alpha=SAFE_ALPHA)[0], expected)
        del operands
    a, b = place.groups([(3, 4, 256)])
    out = spread(place.poisoned(3, 4, dtype="float16"))
    bs.grouped_gemm(a, b, [out], alpha=SAFE_ALPHA)
    assert error_ratio(out, a[0], b[0], SAFE_ALPHA) <= 1


def test_calls_whose_padding_needs_several_passes(place):
    rng = np.random.default_rng(0)
    tall = place.random(
        rng, 300_001, 16, layout="interleaved", global_scale=rng.uniform(1, 2, 300_001).astype(np.float32)
    )
    place.check([tall], [place.random(rng, 6, 16)])
    weights = place.random(rng, 10, 7168)
    place.check([place.random(rng, 1, 7168) for _ in range(400)], [weights] * 400)


def test_a_rows_bits_depend_on_neither_m_nor_the_tile(target):
    (a,), b = target.groups([(257, 200, 1040)], layout="plain")
    (whole,) = target.multiply([a], b)
    for m, tile in [(1, None), (2, (256, 8)), (17, (128, 16)), (257, (256, 40)), (257, None)]:
        (part,) = target.multiply([bs.QTensor(a.data[:m], a.scales[:m], "nvfp4")], b, tile=tile)
        assert_same_bits(part, whole[:m])


def test_empty_calls(target):
    assert bs.grouped_gemm([], [], backend=target.backend) == []
    results = target.multiply(*target.groups([(0, 5, 16), (4, 0, 16), (2, 3, 0)]))
    assert [host(c).tolist() for c in results] == [[], [[]] * 4, [[0, 0, 0]] * 2]
    assert target.multiply(*target.groups([(0, 5, 16)]))[0].shape == (0, 5)
