"""Layers that are split over two processes match those of one."""

import os
import subprocess
import sys

import ranks


def test_two_processes_under_torchrun(tmp_path):
    # They meet through files, since torchrun's own store would listen on every network interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'agent'}"]
    loopback = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = subprocess.run(
        [*torchrun, ranks.__file__, (tmp_path / "ranks").as_uri()],
        env={**os.environ, **loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    for check in ranks.CHECKS:
        assert all(f"rank {rank} passed {check.__name__}" in result.stdout for rank in (0, 1))
