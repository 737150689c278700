"""The FP64 reference is itself checked: against other projects' tables, and that it notices faults."""

import ml_dtypes
import numpy as np
import pytest

import blockscale as bs
from blockscale._reference import E2M1, E4M3, error_ratio, plain_scales
from support import Target, exact_product, interleave, six_dimensional

CPU = Target("cpu", "cpu")


def test_tables_match_ml_dtypes():
    every_byte = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(E2M1, every_byte[:16].view(ml_dtypes.float4_e2m1fn).astype(float))
    np.testing.assert_array_equal(E4M3, every_byte.view(ml_dtypes.float8_e4m3fn).astype(float))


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
