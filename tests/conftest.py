"""One suite for every back end. A test that takes `target` or `place` runs on each; those that are absent skip."""

import os
from functools import partial
from pathlib import Path

import hypothesis
import pytest
import torch
from safetensors.numpy import load_file

import blockscale as bs
from kinds import KINDS, ROUTES
from support import DTYPES, Target

GPU_BACKENDS = ["sm90", "sm80", "sm100", "sm120"]

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--side-stream", action="store_true", help="run GPU tests on a stream other than the default")


def pytest_configure(config):
    if config.getoption("--side-stream"):
        torch.cuda.set_stream(torch.cuda.Stream())


def available(backend):
    for device in bs.devices():
        if backend in device.backends and (device.name == "cpu" or torch.cuda.is_available()):
            bs.init(device.name)
            assert not any(checked.doubt for checked in bs.devices()), "sm80 would take every test in its place"
            return Target(backend, device.name)
    return pytest.skip(f"{backend} needs a GPU that this machine lacks, or is not in this build")


@pytest.fixture(scope="session", params=["reference", "cpu", *GPU_BACKENDS])
def target(request):
    return available(request.param)


@pytest.fixture(scope="session", params=["cpu", *GPU_BACKENDS])
def place(request):
    """For quantizers, and for products too large for the reference back end."""
    return available(request.param)


@pytest.fixture(scope="session", params=GPU_BACKENDS)
def gpu(request):
    return available(request.param)


@pytest.fixture
def hopper(gpu):
    if gpu.backend != "sm90":
        pytest.skip("only sm90 has the wide kernel, and converts tokens inside its kernels")
    return gpu


@pytest.fixture
def on(target, monkeypatch):
    """`target`, with its back end forced on `gemm`: for calls that have no keyword for it."""
    monkeypatch.setattr(bs, "gemm", partial(bs.gemm, backend=target.backend))
    return target


@pytest.fixture(params=[*KINDS, *DTYPES])
def a_kind(request, target):
    """Each kind that a can have."""
    if request.param == "float32" and target.device != "cpu":
        pytest.skip("only the CPU multiplies float32 values")
    return request.param


@pytest.fixture(params=ROUTES)
def shape(request):
    """(M, N, K) for each path on a GPU."""
    return ROUTES[request.param]


@pytest.fixture(scope="session")
def golden():
    """Loads a file of outputs that other projects' code made."""
    folder = os.environ.get("BLOCKSCALE_GOLDEN")
    if not folder:
        pytest.skip("BLOCKSCALE_GOLDEN does not name a folder of golden files")
    return lambda name: load_file(Path(folder) / f"{name}.safetensors")
