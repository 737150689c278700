"""Products read ordinary PyTorch tensors where they are, and export or refuse the rest."""

import mmap
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale import _experts, _products
from blockscale._reference import error_ratio
from blockscale.compat import gpumode
from support import assert_same_bits, six_dimensional


@pytest.fixture
def no_exports(monkeypatch):
    """Takes away the slower way into the library, which would give the same results."""
    for module in (_products, _experts, gpumode):
        monkeypatch.setattr(module, "library", None)


@pytest.mark.parametrize("a_kind", ["bfloat16", "mxfp8"])
def test_ordinary_arguments_are_not_exported(place, no_exports, a_kind):
    a, b = place.pair((a_kind, "nvfp4"), (5, 32, 64))
    bias = torch.nn.Parameter(place.floats(np.arange(32)))
    for w, alpha in [(b, 2), (bs.prepare(b), 0.5), (b, place.floats(4))]:
        c = place.product(a, w, alpha=alpha, bias=bias, expected_m=8, batch_invariant=True)
        assert error_ratio(c, a, b, alpha, bias.detach()) <= 1
    c = bs.gemm(a, b, backend=place.backend)
    q = bs.gemm(a, b, out_format="mxfp8", backend=place.backend)
    assert_same_bits(q.data, bs.quantize(c, "mxfp8").data)


def test_nor_are_groups_with_no_rows(place, no_exports):
    a, b = place.groups([(3, 20, 64), (0, 20, 64), (70, 9, 32)])
    assert [c.shape for c in place.check(a, b)] == [(3, 20), (0, 20), (70, 9)]


def test_nor_are_experts(place, no_exports):
    rng = np.random.default_rng(0)
    a, b = place.operand(rng, "bfloat16", 2, 5, 64), place.operand(rng, "mxfp4", 2, 20, 64)
    counts = place.put(np.int32([5, 5]))
    assert error_ratio(bs.moe_gemm(a, b, counts=counts, backend=place.backend), a, b) <= 1


def test_nor_are_the_tensors_of_the_gpu_mode_task(place, no_exports):
    q, c = place.ones(4, 64, layout="interleaved"), place.poisoned(4, 4, 1, dtype="float16")
    codes, scales = q.data[..., None], six_dimensional(q.scales.view(1, -1), 4, 64)
    gpumode.custom_kernel(([(codes, codes, c)], [()], [(scales, scales)], [(4, 4, 64, 1)]))
    assert c.unique().tolist() == [64]


@pytest.mark.skipif(not hasattr(mmap, "MAP_32BIT"), reason="this Python cannot ask for a low address")
def test_a_tensor_at_an_address_as_low_as_an_offset_is_not_taken_for_freed(no_exports):
    memory = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | mmap.MAP_32BIT)
    x = torch.frombuffer(memory, dtype=torch.float32).view(-1, 32).fill_(6)
    assert x.data_ptr() < 2**32
    assert bs.gemm(x, bs.quantize(x, "mxfp4")).unique().tolist() == [36 * 32]


def test_what_is_not_read_directly_gives_the_same_bits(place):
    a, b = place.pair(("bfloat16", "nvfp4"), (5, 32, 64))
    expected = place.product(a, b, alpha=2.0**70)
    assert_same_bits(place.product(a, b, alpha=2**70), expected)
    assert_same_bits(place.product(a, b, alpha=np.float32(2.0**70)), expected)
    old, b.data.data = b.data.data, b.data.clone()
    old.zero_()
    assert_same_bits(place.product(a, b, alpha=2.0**70), expected)


def test_a_result_has_the_shape_that_its_operands_have_now(place):
    for call in (bs.gemm, lambda a, b: bs.grouped_gemm([a], [b])[0]):
        a, b = place.ones(4, 32), place.ones(6, 32)
        for part in (a.data, a.scales, b.data, b.scales):
            part.data = part[1:]
        assert call(a, b).tolist() == [[32] * 5] * 3


@pytest.mark.filterwarnings("ignore:.*nested tensors.*:UserWarning")
def test_arguments_that_only_look_ordinary_are_refused(place):
    x, w, out = place.floats(np.ones((4, 32)), "bfloat16"), place.ones(6, 32), place.poisoned(4, 6)
    for call in (partial(bs.gemm, out=out), bs.gemm):
        with pytest.raises(TypeError, match="a is sparse, nested or lazily negated"):
            call(torch.nested.nested_tensor([x, x]), w)
        with pytest.raises(TypeError, match=r"a is of type \w*ProxyType"):
            call(weakref.proxy(x), w)
        with pytest.raises(TypeError, match="a is of type Prepared"):
            call(bs.prepare(w), w)
        with pytest.raises(TypeError, match="bias is sparse, nested or lazily negated"):
            call(x, w, bias=torch.complex(*[place.floats(np.ones(6))] * 2).conj().imag)
        with pytest.raises(ValueError, match="backend is 'auto"):
            call(x, w, backend="auto\0")
    with pytest.raises(TypeError, match="out is of type QTensor"):
        bs.gemm(x, w, out=bs.quantize(x, "mxfp8"))
    assert out.isnan().all()


def test_a_call_keeps_no_reference(place):
    a, b = place.pair(("bfloat16", "nvfp4"), (5, 32, 64))
    out = place.poisoned(5, 32)
    watched = a, b._view, out, type(b._view), torch.Tensor, torch.Tensor.__dlpack_c_exchange_api__

    def counts_after(calls):
        for _ in range(calls):
            bs.gemm(a, b, out)
            bs.gemm(a, b, out, alpha=np.float32(1))
        return [sys.getrefcount(item) for item in watched]

    assert counts_after(1) == counts_after(50)


def test_other_threads_run_during_a_product():
    x, out = torch.ones(256, 2048), torch.zeros(256, 256)
    worker = threading.Thread(target=partial(bs.gemm, x, bs.quantize(x, "mxfp8"), out, backend="reference"))
    written = set()
    worker.start()
    while worker.is_alive():
        written.add(out.numpy().diagonal().tolist().count(2048))
    assert written - {0, 256}, "the result was never seen half written"


def test_an_interrupt_while_a_tensor_is_examined_is_not_lost():
    interrupts = [KeyboardInterrupt]

    class Interrupting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if interrupts:
                raise interrupts.pop()
            return function(*args, **kwargs or {})

    x, out = torch.ones(4, 32), torch.zeros(4, 4)
    w = bs.quantize(x, "mxfp4")
    with pytest.raises(KeyboardInterrupt), Interrupting():
        bs.gemm(x, w, out)
    assert not out.any()


def test_a_workspace_that_cannot_be_had_is_an_error(hopper):
    a, b, out = hopper.ones(8192, 4096), hopper.ones(128, 4096), hopper.poisoned(8192, 128)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(MemoryError, match="out of memory"):
            bs.gemm(a, b, out)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert out.isnan().all()
    assert bs.gemm(a, b, out).unique().tolist() == [4096]
