"""The commands."""

import json
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from typer.testing import CliRunner

import blockscale as bs
from blockscale.cli import app
from blockscale.cli.cases import Case

SMALL = Case("small", (3, 40), 130, 80)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(import_module("blockscale.cli.demo"), "GPUMODE", [SMALL])


def test_info_lists_back_ends_and_devices():
    result = run("info")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in [bs.__version__, *bs.built_backends(), "cpu, reference"])


def test_selftest_checks_each_back_end(target):
    result = run("selftest")
    assert result.exit_code == 0
    assert re.search(f"{target.backend} products +ok", result.stdout)


@pytest.mark.usefixtures("small_demo")
def test_demo(place):
    result = run("demo", "--device", place.device)
    assert result.exit_code == 0
    assert re.search(r"small +2 +43 +130 +80 .* ok", result.stdout)


def test_bench_writes_a_table_and_json(place, tmp_path):
    path = tmp_path / "times.json"
    result = run("bench", "3,40x1024x2048", "--device", place.device, "--json", path, "--explain")
    assert result.exit_code == 0
    (case,) = json.loads(path.read_text())["results"]
    assert case["case"] == {"name": "3,40x1024x2048", "ms": [3, 40], "n": 1024, "k": 2048}
    assert case["microseconds"].keys() >= {"blockscale", "numpy" if place.device == "cpu" else "bf16"}
    assert f"{case['microseconds']['blockscale']:,.1f}" in result.stdout
    assert f"{place.backend}: " in result.stdout


@pytest.mark.usefixtures("small_demo")
@pytest.mark.parametrize("command", [["selftest"], ["demo", "--device", "cpu"], ["bench", "4x8x16", "--device", "cpu"]])
def test_a_wrong_product_fails_the_command(monkeypatch, command):
    right = bs.grouped_gemm

    def wrong(*arguments, **options):
        results = right(*arguments, **options)
        results[-1][0, 0] += 1000
        return results

    monkeypatch.setattr(bs, "grouped_gemm", wrong)
    result = run(*command)
    assert result.exit_code == 1
    assert re.search("WRONG|FAILED", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["[red]G9"], "shape is '[red]G9'; expected one of G1"),
        (["4x8x24"], "K a multiple of 16"),
        (["--device", "tpu"], "device is 'tpu'; expected one of cpu"),
        (["--json", "/no/such/folder/out.json"], "expected a path in a folder that exists"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message):
    result = subprocess.run([sys.executable, "-m", "blockscale", "bench", *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_the_readmes_example_runs(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out == "[(40, 512), (3, 99)]\n"
