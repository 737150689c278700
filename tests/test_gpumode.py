"""GPU MODE's grouped NVFP4 task, through its own entry point, and the faults of the kernel that won it."""

import math

import numpy as np
import pytest
import torch

import blockscale as bs
from blockscale.cli.cases import GPUMODE
from blockscale.compat.gpumode import custom_kernel
from support import assert_same_bits, exact_product, six_dimensional

TASK_TESTS = [
    ([96, 128], [128, 256], [256, 512]),
    ([256, 72], [512, 384], [256, 256]),
    ([128, 128], [128, 256], [512, 256]),
    ([80, 128, 256], [384, 256, 128], [256, 512, 256]),
    ([64, 72, 96], [128, 384, 512], [512, 512, 256]),
    ([64, 256, 128], [768, 128, 256], [512, 256, 512]),
    ([128, 128, 64], [256, 512, 512], [768, 256, 768]),
    ([128] * 4, [128] * 4, [512, 256, 512, 256]),
    ([40, 56, 384, 512], [512, 384, 256, 128], [256] * 4),
    ([512, 384, 256, 128], [256] * 4, [512, 768, 512, 768]),
]
FAULTS = {
    "three column tiles and two row tiles": [(256, 384, 256)] * 2,
    "group 0 has a benchmark's K": [(8, 128, 4096), (8, 128, 256), (8, 128, 1536)],
    "group 0 of 8 has a benchmark's N and K": [(8, 7168, 2048)] + [(8, 128, 512)] * 7,
    "more than 8 groups": [(16, 128, 256)] * 9,
    "more than 768 tiles": [(520, 2560, 256)] * 8,
    "K off the tile grid": [(40, 128, 256 + 16), (40, 128, 384)],
    "N off the tile grid": [(40, 130, 256), (40, 77, 256)],
}


def task_input(place, shapes, batches=1):
    """As the task makes it: bytes masked to 0, 0.5, 1 and 1.5, scales of 1 or 2, junk in `c` and in scale padding."""
    generator = torch.Generator(place.device).manual_seed(1111)

    def random(low, high, *shape):
        return torch.randint(low, high, shape, dtype=torch.uint8, device=place.device, generator=generator)

    def operand(rows, k):
        codes = (random(0, 256, batches, rows, k // 2) & 0xBB).view(torch.float4_e2m1fn_x2).permute(1, 2, 0)
        flat = random(1, 3, batches, math.ceil(rows / 128) * math.ceil(k / 64) * 512).to(torch.float8_e4m3fn)
        return codes, six_dimensional(flat, rows, k)

    tensors, scales = [], []
    for m, n, k in shapes:
        (a, sfa), (b, sfb) = operand(m, k), operand(n, k)
        tensors.append((a, b, place.poisoned(batches, m, n, dtype="float16").permute(1, 2, 0)))
        scales.append((sfa, sfb))
    return tensors, [(None, None)] * len(shapes), scales, [(*shape, batches) for shape in shapes]


def assert_task_passes(data):
    results = custom_kernel(data)
    for result, (a, b, c), (sfa, sfb) in zip(results, data[0], data[2], strict=True):
        assert result is c
        x, w = (bs.QTensor(q.permute(2, 0, 1), s, "nvfp4", None, "interleaved") for q, s in ((a, sfa), (b, sfb)))
        assert_same_bits(c.permute(2, 0, 1), (exact_product(x, w).float() + 0.0).half())


@pytest.mark.parametrize("sizes", TASK_TESTS)
def test_the_tasks_tests(place, sizes):
    assert_task_passes(task_input(place, list(zip(*sizes, strict=True))))


@pytest.mark.parametrize("case", GPUMODE, ids=lambda case: case.name)
def test_the_tasks_benchmarks(place, case):
    assert_task_passes(task_input(place, [(m, case.n, case.k) for m in case.ms]))


@pytest.mark.parametrize("fault", FAULTS)
def test_shapes_that_the_winning_kernel_gets_wrong(place, fault):
    assert_task_passes(task_input(place, FAULTS[fault]))


def test_every_batch_is_computed(place):
    assert_task_passes(task_input(place, [(40, 130, 256), (130, 8, 80)], batches=3))


def test_bad_input_is_refused_before_anything_is_written(place):
    tensors, plain, scales, sizes = task_input(place, [(8, 128, 256), (200, 128, 256)])
    a, b, c = tensors[1]
    for data, error, message in [
        ((tensors, scales, sizes), ValueError, "data has 3 items; expected 4"),
        ((tensors, plain, scales, [sizes[0], (200, 128)]), ValueError, "sizes for group 1; expected"),
        ((tensors, plain, scales[:1], sizes), ValueError, "2 groups of tensors, 1 of scales"),
        ((tensors, plain, scales, [sizes[0], (200, 128, 512, 1)]), ValueError, r"problem_sizes\[1\] has K = 512"),
        (
            (tensors, plain, [scales[0], [s.contiguous() for s in scales[1]]], sizes),
            ValueError,
            r"sfa\[1\] has strides",
        ),
        (([tensors[0], (a, b, c.double())], plain, scales, sizes), TypeError, r"c\[1\] has dtype float64"),
        (([tensors[0], (a[..., 0], b, c)], plain, scales, sizes), ValueError, r"a\[1\] has shape \(200, 128\)"),
    ]:
        with pytest.raises(error, match=message):
            custom_kernel(data)
        assert tensors[0][2].isnan().all()


@pytest.mark.parametrize("layout", ["plain", "interleaved"])
@pytest.mark.parametrize("case", ["task", "oddn", "wide"])
def test_golden_products(target, golden, case, layout):
    files = golden("gemm_grouped")

    def operand(i, side):
        scales = files[f"{case}.{i}.sf{side}" + ("" if layout == "plain" else "_sf")]
        return bs.QTensor(target.put(files[f"{case}.{i}.{side}"]), target.put(scales), "nvfp4", None, layout)

    groups = range(len(files[f"{case}.sizes"]))
    results = target.check(*([operand(i, side) for i in groups] for side in "ab"), "float16", alpha=1)
    for i, c in enumerate(results):
        expected = files[f"{case}.{i}.c"]
        if case == "wide":  # its sums are not exact, so the last place may differ
            np.testing.assert_allclose(c.cpu(), expected, rtol=1e-3, atol=1e-3)
        else:
            assert_same_bits(c, expected)
