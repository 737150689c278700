"""What each process of test_parallel.py runs. It checks split layers against whole ones, and prints what it checked."""

import datetime
import os
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import blockscale as bs
from blockscale import nn
from blockscale._reference import error_ratio
from kinds import KINDS
from support import Target, assert_same_bits

CPU = Target("cpu", "cpu")
rng = np.random.default_rng(0)  # so every rank makes the same operands


def weight(kind, *shape):
    return CPU.operand(rng, kind, *shape, global_scale=rng.uniform(0.05, 0.2, shape[:-1]).astype(np.float32))


def columns_and_rows():
    """Both sizes make unequal parts in every format. The bound allows one rounding to BF16, not one for each rank."""
    for kind in KINDS:
        q, bias, x = weight(kind, 330, 352), CPU.operand(rng, "float32", 330), CPU.operand(rng, "bfloat16", 2, 3, 352)
        whole = nn.Linear(q, bias)(x)
        for layer in (nn.ColumnParallelLinear(q, bias), nn.RowParallelLinear(q, bias)):
            assert max(layer.sizes) < 330
            assert error_ratio(layer(x), x, q, bias=bias) <= 1
            torch.testing.assert_close(layer(x), whole)


def a_column_layer_feeds_a_row_layer():
    up, down, x = weight("mxfp4", 96, 64), weight("mxfp4", 40, 96), CPU.operand(rng, "float32", 5, 64)
    whole = torch.nn.Sequential(nn.Linear(up), torch.nn.ReLU(), nn.Linear(down))
    for sizes in (None, [0, 96]):
        first = nn.ColumnParallelLinear(up, sizes=sizes, gather_output=False)
        second = nn.RowParallelLinear(down, sizes=sizes, split_input=False)
        assert first(x).shape == (5, (sizes or [64, 32])[dist.get_rank()])
        torch.testing.assert_close(second(first(x).relu()), whole(x))


def experts():
    ids = torch.tensor(rng.integers(-1, 6, (9, 3)))  # -1 and 5 are no expert's
    for activation, dtype, sizes in (("swiglu", "float32", None), ("gpt_oss", "bfloat16", [0, 5])):
        biases = CPU.operand(rng, dtype, 5, 64), CPU.operand(rng, dtype, 5, 96)
        layer = weight("nvfp4", 5, 64, 96), weight("mxfp4", 5, 96, 32), activation, *biases
        x, weights = CPU.operand(rng, dtype, 9, 96), CPU.operand(rng, dtype, 9, 3)
        part = nn.ParallelExperts(*layer, sizes=sizes)
        assert part.num_experts == (sizes or [3, 2])[dist.get_rank()]
        torch.testing.assert_close(part(x, ids, weights), nn.Experts(*layer)(x, ids, weights))


def partial_sums_are_not_rounded():
    x = CPU.floats([[256, 1, *[0] * 14, -256, *[0] * 15]], "bfloat16")  # BF16 has no 257
    assert nn.RowParallelLinear(CPU.ones(1, 32))(x).item() == 1

    ones = bs.stack([CPU.ones(32, 16)] * 2), bs.stack([CPU.ones(16, 16)] * 2)
    routing = torch.tensor([[0, 0, 1]]), torch.tensor([[256.0, 1, -256]])
    x = CPU.floats(np.full((1, 16), 2), "bfloat16")
    assert_same_bits(nn.ParallelExperts(*ones)(x, *routing), torch.full((1, 16), 2.0**14, dtype=x.dtype))


def refusals():
    q = weight("mxfp4", 8, 96)
    with pytest.raises(ValueError, match="cuts K at 48, inside a block"):
        nn.RowParallelLinear(q, sizes=[48, 48])
    with pytest.raises(ValueError, match="sizes has 3 items; expected 2"):
        nn.RowParallelLinear(q, sizes=[32, 32, 32])
    with pytest.raises(ValueError, match=r"bias has shape \(9,\)"):
        nn.ColumnParallelLinear(q, torch.ones(9))
    with pytest.raises(ValueError, match="x has K = 128; expected 96"):
        nn.RowParallelLinear(q)(torch.ones(1, 128))


CHECKS = (columns_and_rows, a_column_layer_feeds_a_row_layer, experts, partial_sums_are_not_rounded, refusals)

if __name__ == "__main__":
    dist.init_process_group("gloo", sys.argv[1], datetime.timedelta(seconds=120), 2, int(os.environ["RANK"]))
    for check in CHECKS:
        check()
        print(f"rank {dist.get_rank()} passed {check.__name__}", flush=True)
    dist.destroy_process_group()
