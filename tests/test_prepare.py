"""Prepared weights lose nothing, stand alone, and can be refilled in place."""

import copy
import math
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blockscale as bs
from blockscale._reference import error_ratio
from quantizing import FORMS, poisoned_allocations, random_qtensor
from support import assert_same_bits

pytestmark = pytest.mark.usefixtures(poisoned_allocations.__name__)


def activations(place, *shape):
    return place.put(np.random.default_rng(0).standard_normal(shape, np.float32)).bfloat16()


@given(
    shape=st.tuples(st.integers(0, 3), st.integers(0, 260), st.integers(0, 9)),
    form=st.sampled_from([*FORMS]),
    axes=st.sampled_from([None, (), (1,), (0, 2), (0, 1)]),
)
def test_nothing_is_lost_and_nothing_refers_to_the_source(place, shape, form, axes):
    q = random_qtensor(place, form, *shape[:2], shape[2] * (32 if form.startswith("mx") else 16))
    sizes = None if axes is None else [(*shape[:2], 1)[axis] for axis in axes]
    scale = 0.37 if sizes is None else place.put(np.array(np.random.default_rng(0).uniform(1, 2, sizes), np.float32))
    q = replace(q, global_scale=scale)
    expected, w = bs.dequantize(q), bs.prepare(q)
    for part in filter(torch.is_tensor, (q.data, q.scales, scale)):
        part.zero_()
    assert (w.format, w.shape, w.block, w.device) == (q.format, q.shape, q.block, q.data.device)
    assert_same_bits(bs.dequantize(w), expected)


@pytest.mark.parametrize("form", FORMS)
def test_products_take_them_and_their_padding_adds_nothing(target, form):
    q, a = random_qtensor(target, form, 2, 131, 160), activations(target, 2, 17, 160)
    c = bs.gemm(a, bs.prepare(q), target.poisoned(2, 17, 131), backend=target.backend)
    assert error_ratio(c, a, q) <= 1


@pytest.mark.parametrize("form", FORMS)
def test_whole_tiles_take_no_more_memory(place, form):
    q = random_qtensor(place, form, 256, 512)
    assert bs.prepare(q).nbytes <= q.data.nbytes + (0 if q.scales is None else q.scales.nbytes) + 4


def test_numpy_weights_stay_numpy():
    q = bs.quantize(np.arange(96, dtype=np.float32).reshape(3, 32), "mxfp6_e2m3", packed=False)
    values = bs.dequantize(bs.prepare(q))
    assert isinstance(values, np.ndarray)
    assert_same_bits(values, bs.dequantize(q))


@pytest.mark.parametrize("form", FORMS)
def test_a_refill_replaces_everything_in_place(place, form):
    first, second = (random_qtensor(place, form, 2, 131, 160, seed=seed) for seed in (0, 1))
    w = bs.prepare(first)
    address = w._buffer.data_ptr()
    assert bs.prepare(second, out=w) is w
    assert w._buffer.data_ptr() == address
    assert_same_bits(bs.dequantize(w), bs.dequantize(second))


def test_a_refill_may_come_in_another_layout_and_packing(place):
    w = bs.prepare(random_qtensor(place, "mxfp6_e2m3-interleaved", 131, 160))
    q = replace(random_qtensor(place, "mxfp6_e2m3-bytes", 131, 160, seed=1), global_scale=3.0)
    assert_same_bits(bs.dequantize(bs.prepare(q, out=w)), bs.dequantize(q))


@pytest.mark.parametrize("m", [1, 40])
@pytest.mark.parametrize("form", ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block"])
def test_pitfall_29_a_captured_graph_sees_reloaded_weights(gpu, form, m):
    q, a = replace(random_qtensor(gpu, form, 300, 256), global_scale=0.5), activations(gpu, m, 256)
    w, c = bs.prepare(q), gpu.poisoned(m, 300)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bs.gemm(a, w, c)
    graph.replay()
    before = c.clone()
    assert error_ratio(before, a, q) <= 1
    bs.prepare(replace(q, global_scale=1.0), out=w)
    graph.replay()
    assert_same_bits(c, 2 * before)
    other = random_qtensor(gpu, form, 300, 256, seed=1)
    bs.prepare(other, out=w)
    c.fill_(math.nan)
    graph.replay()
    assert error_ratio(c, a, other) <= 1


def test_pitfall_29_a_reloaded_global_scale_doubles_the_output(target):
    q, a = replace(random_qtensor(target, "nvfp4", 20, 64), global_scale=0.5), activations(target, 3, 64)
    w = bs.prepare(q)
    before = bs.gemm(a, w, backend=target.backend)
    assert_same_bits(bs.gemm(a, bs.prepare(replace(q, global_scale=1.0), out=w), backend=target.backend), 2 * before)


@pytest.mark.parametrize(
    ("form", "shape", "by_row", "message"),
    [
        ("mxfp8", (4, 64), False, "q is mxfp8 of shape (4, 64) with a global scale for all rows of all batches; expec"),
        ("fp8_block-1x128", (4, 64), False, "expected what out holds: fp8_block of shape (4, 64) in blocks of 128x128"),
        ("fp8_block", (8, 32), False, "q has shape (8, 32); expected (4, 64), as in out"),
        ("fp8_block", (4, 64), True, "with a global scale for each row of all batches; expected what out holds"),
    ],
)
def test_a_refill_that_does_not_fit_writes_nothing(place, form, shape, by_row, message):
    first, q = random_qtensor(place, "fp8_block", 4, 64), random_qtensor(place, form, *shape, seed=1)
    w = bs.prepare(first)
    with pytest.raises(ValueError, match=re.escape(message)):
        bs.prepare(replace(q, global_scale=torch.ones(4, device=place.device)) if by_row else q, out=w)
    assert_same_bits(bs.dequantize(w), bs.dequantize(first))


def test_a_refill_from_another_device_is_refused(gpu):
    w = bs.prepare(random_qtensor(gpu, "nvfp4", 4, 64))
    with pytest.raises(ValueError, match=f"out is on {gpu.device}; expected cpu, where q is"):
        bs.prepare(bs.quantize(torch.ones(4, 64), "nvfp4"), out=w)


def test_they_are_neither_stored_nor_taken_for_a_qtensor(place):
    q = random_qtensor(place, "nvfp4", 4, 64)
    w = bs.prepare(q)
    for store in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="prepared weights cannot be pickled"):
            store(w)
    for call in (bs.prepare, bs.convert):
        with pytest.raises(TypeError, match="q is of type Prepared; expected a QTensor"):
            call(w)
    with pytest.raises(TypeError, match="a is of type Prepared"):
        bs.gemm(w, q)
    with pytest.raises(TypeError, match="out is of type QTensor; expected what prepare returned"):
        bs.prepare(q, out=q)
