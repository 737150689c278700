"""The FP64 reference is itself checked: against other projects' tables, and that it notices faults."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
from blockscale._reference import E2M1, E2M3, E3M2, E4M3, E8M0, decode, error_ratio, plain_scales
from kinds import KINDS
from support import Target, exact_product, interleave, six_dimensional

CPU = Target("cpu", "cpu")


@pytest.mark.parametrize(
    ("table", "name"),
    [
        (E2M1, "float4_e2m1fn"),
        (E2M3, "float6_e2m3fn"),
        (E3M2, "float6_e3m2fn"),
        (E4M3, "float8_e4m3fn"),
        (E8M0, "float8_e8m0fnu"),
    ],
)
def test_tables_match_ml_dtypes(table, name):
    codes = np.arange(2 ** int(name[5]), dtype=np.uint8)
    np.testing.assert_array_equal(table, codes.view(getattr(ml_dtypes, name)).astype(float))


@pytest.mark.parametrize(("name", "kind"), [("fp4", "mxfp4"), ("fp6", "mxfp6_e2m3")])
def test_packing_matches_golden(golden, name, kind):
    files = golden("layouts")
    np.testing.assert_array_equal(KINDS[kind].pack(files[f"{name}.codes"]), files[f"{name}.packed"])


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_gives_back_the_values(kind):
    rng, stored = np.random.default_rng(0), KINDS[kind]
    values = rng.integers(-4, 5, (2, 130, 160))
    powers = 2.0 ** rng.integers(-3, 4, stored.scale_shape(*values.shape)) if kind != "fp8" else np.ones((2, 130, 2))
    by_row = rng.uniform(1, 2, (2, 130)).astype(np.float32)
    q = CPU.holding(kind, values, powers, layout="interleaved", global_scale=by_row)
    expected = values * powers.repeat(stored.block_rows, 1).repeat(stored.block, 2)[:, :130, :160] * by_row[..., None]
    np.testing.assert_array_equal(decode(q), expected)
    np.testing.assert_array_equal(decode(q, [129, 3]), expected[:, [129, 3]])


@pytest.mark.parametrize("i", range(4))
def test_interleaving_matches_golden(golden, i):
    files = golden("layouts")
    plain, flat = files[f"interleave{i}.plain"], files[f"interleave{i}.bytes"]
    np.testing.assert_array_equal(interleave(plain, 0).ravel(), flat.ravel())
    rows, blocks = plain.shape[-2:]
    data = CPU.put(np.zeros((rows, blocks * 8), np.uint8))
    for scales in (CPU.put(flat), six_dimensional(CPU.put(flat), rows, blocks * 16)):
        q = bs.QTensor(data, scales, "nvfp4", scale_layout="interleaved")
        np.testing.assert_array_equal(plain_scales(q), plain.reshape(rows, blocks))


@pytest.mark.parametrize("wrong", [64.01, float("nan"), float("inf")])
def test_one_wrong_element_is_noticed(wrong):
    a = CPU.ones(9, 64)
    c = exact_product(a, a).float()
    assert error_ratio(c, a, a) == 0
    c[8, 3] = wrong
    assert error_ratio(c, a, a) > 1


def test_a_missing_term_is_noticed():
    a, term = CPU.ones(9, 64), CPU.floats(np.arange(9) / 100 + 1)
    c = exact_product(a, a).float()
    assert error_ratio((c + term) * term[:, None], a, a, 1, term, term) <= 1
    assert error_ratio(c * term[:, None], a, a, 1, term, term) > 1
    assert error_ratio(c + term, a, a, 1, term, term) > 1


def test_the_last_of_many_columns_is_checked():
    a, b = CPU.ones(2, 4096), CPU.ones(1100, 4096)
    c = CPU.floats(np.full((2, 1100), 4096))
    c[1, -1] = 4090
    assert error_ratio(c, a, b, columns=np.arange(1099)) == 0
    assert error_ratio(c, a, b) > 1
