"""The commands."""

import json
import re
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

import blockscale as bs
from blockscale._reference import ELEMENTS
from blockscale.cli import app, bench_fused, bench_moe_layer, bench_quantize, buffers, chart, comparison, timing
from blockscale.cli.cases import LAYERS, Case, parse_case
from blockscale.cli.suites import SUITES

SMALL = Case("small", (3, 40), 130, 80)


def run(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "TURN_SECONDS", 0)
    monkeypatch.setattr(buffers, "MOST_COPIES", 3)


def bench(place, tmp_path, *arguments):
    path = tmp_path / "times.json"
    result = run("bench", *arguments, "--device", place.device, "--json", path)
    assert result.exit_code == 0, result.stdout
    return result.stdout, json.loads(path.read_text())


@pytest.fixture
def small_demo(monkeypatch):
    monkeypatch.setattr(import_module("blockscale.cli.demo"), "GPUMODE", [SMALL])


def test_info_lists_back_ends_and_devices():
    result = run("info")
    assert result.exit_code == 0
    assert all(word in result.stdout for word in [bs.__version__, *bs.built_backends(), *ELEMENTS, "cpu, reference"])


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
    text, report = bench(place, tmp_path, "3,40x1024x2048", "--explain", "--backend", place.backend)
    assert report.keys() >= {"version", "device", "scale_layout", "columns", "results", "geometric_mean_microseconds"}
    (case,) = report["results"]
    assert case.keys() >= {"case", "microseconds", "host_microseconds", "error", "peer_failures", "plan"}
    assert (case["a_format"], case["b_format"], case["prepared"]) == ("nvfp4", "nvfp4", False)
    assert case["case"] == {"name": "3,40x1024x2048", "ms": [3, 40], "n": 1024, "k": 2048}
    assert case["microseconds"].keys() >= {"blockscale", "numpy" if place.device == "cpu" else "bf16"}
    assert f"{case['microseconds']['blockscale']:,.1f}" in text
    assert f"{place.backend}: " in text


@pytest.mark.parametrize("name", [name for name in SUITES if name != "all"])
def test_each_suite_at_a_small_size(place, tmp_path, monkeypatch, name):
    if name == "cpu" and place.device != "cpu":
        pytest.skip("this suite is for the CPU")
    ragged, aligned = parse_case("8,20x224x288"), parse_case("32x256x512")
    suites = [replace(suite, cases=[ragged, aligned], aligned={ragged: aligned}) for suite in SUITES[name]]
    monkeypatch.setitem(SUITES, name, suites)
    peer = "fp32" if place.device == "cpu" else "bf16"
    text, report = bench(place, tmp_path, name, "--peer", peer)
    assert [summary["prepared"] for summary in report["suites"]] == [name not in ("grouped-nvfp4", "scaling")] * len(
        suites
    )
    assert all(result["microseconds"].keys() - {"floor"} == {"blockscale", peer} for result in report["results"])
    first, second = (result["microseconds"]["blockscale"] for result in report["results"][:2])
    share = report["suites"][0]["share_of_aligned_rate"][ragged.name]
    assert share == pytest.approx(ragged.operations / first / (aligned.operations / second))
    assert f"has {share:.0%} of the rate" in text


def test_bench_times_the_quantizers_beside_a_copy(place, tmp_path, monkeypatch):
    monkeypatch.setattr(bench_quantize, "CPU_ROWS", 4)
    monkeypatch.setattr(bench_quantize, "GPU_ROWS", 4)
    text, report = bench(place, tmp_path, "quantize")
    copy, *quantizers = report["quantizers"]
    assert (copy["share_of_copy"], [result["name"] for result in quantizers]) == (1, [*bench_quantize.CASES])
    assert all(format in text for format in ELEMENTS)


@pytest.fixture
def small_comparisons(monkeypatch):
    monkeypatch.setattr(timing, "CPU_REPEATS", 1)
    monkeypatch.setattr(comparison, "GPU_DIVISOR", 32)
    monkeypatch.setattr(comparison, "CPU_DIVISOR", 32)
    forms = [replace(form, cases=[form.cases[0], form.cases[-1]]) for form in bench_fused.FORMS]
    monkeypatch.setattr(bench_fused, "FORMS", forms)
    monkeypatch.setattr(bench_moe_layer, "MODELS", [replace(model, experts=16) for model in bench_moe_layer.MODELS])
    monkeypatch.setattr(bench_moe_layer, "TOKENS", (1, 1024))


@pytest.mark.usefixtures("small_comparisons")
@pytest.mark.parametrize(
    ("suite", "count", "entrants"),
    [
        ("fused", 2 * len(bench_fused.FORMS), ["fused", "two steps"]),
        ("moe-gemm", 9, ["moe_gemm", "grouped_gemm"]),
        ("moe-layer", 4, ["blockscale", "bf16"]),
    ],
)
def test_each_comparison_at_a_small_size(place, tmp_path, suite, count, entrants):
    text, report = bench(place, tmp_path, suite)
    assert [row["suite"] for row in report["comparisons"]] == [suite] * count
    for row in report["comparisons"]:
        ours, other = (row["microseconds"][name] for name in entrants)
        assert row["ratios"][entrants[1]] == ours / other
        assert f"({ours / other:.2f})" in text
        assert all(0 < row["errors"][name] <= 1 for name in entrants)
        assert all(row["launches"][name] > 0 for name in entrants) if place.device != "cpu" else not row["launches"]


@pytest.mark.usefixtures("small_comparisons")
@pytest.mark.parametrize("suite", ["fused", "moe-gemm", "moe-layer"])
def test_a_comparison_checks_the_timed_calls(monkeypatch, suite):
    time = comparison.time_in_turns

    def idle_when_timed(contenders, before_timing):
        for warm_up in contenders[0]:
            warm_up()
        return time([[lambda: None], *contenders[1:]], before_timing)

    monkeypatch.setattr(comparison, "time_in_turns", idle_when_timed)
    result = run("bench", suite, "--device", "cpu", "--no-peers", "--no-prepare")
    assert result.exit_code == 1
    assert "WRONG" in result.stdout
    assert " ok" not in result.stdout


def test_bench_takes_formats_for_shapes(place, tmp_path):
    options = "--a-format", "float16", "--b-format", "mxfp6_e3m2", "--prepare", "--no-peers"
    (case,) = bench(place, tmp_path, "5x130x96", *options)[1]["results"]
    assert (case["a_format"], case["b_format"], case["prepared"]) == ("float16", "mxfp6_e3m2", True)


@pytest.mark.parametrize("format", ["fp8", "fp8_block"])
def test_scaled_mm_is_a_peer_for_fp8(gpu, tmp_path, format):
    (case,) = bench(gpu, tmp_path, "128x512x1024", "--b-format", format, "--peer", "scaled_mm")[1]["results"]
    assert case["peer_failures"] == {}
    assert "scaled_mm" in case["microseconds"]


def test_bench_draws_a_chart(place, tmp_path):
    bench(place, tmp_path, "3x64x64", "5x32x64", "--chart", tmp_path / "times.svg")
    texts = {*ElementTree.parse(tmp_path / "times.svg").getroot().itertext()}
    assert texts >= {"3x64x64", "5x32x64", f"time over the {'best peer' if place.device == 'cpu' else 'floor'}"}


def test_a_chart_compares_with_real_peers_alone():
    times = {"blockscale": 6, "best tile": 1, "bf16": 2, "humming": 12, "scaled_mm": 8, "floor": 3}
    assert chart.ratios(times) == {"best peer": 0.75, "floor": 2}


@pytest.mark.parametrize("case", [["20x256x256"], ["4x20x256", "--b-format", "fp8"]])
def test_bench_times_other_tiles(gpu, tmp_path, monkeypatch, case):
    tiles, gemm = set(), bs.gemm

    def noted(*arguments, tile=None, **options):
        tiles.add(tile)
        return gemm(*arguments, tile=tile, **options)

    monkeypatch.setattr(bs, "gemm", noted)
    _, report = bench(gpu, tmp_path, *case, "--tiles", "--no-peers")
    assert tiles == {None, (0, 32), (0, 16)}
    assert "best tile" in report["results"][0]["microseconds"]


def test_layers_are_drawn_from_real_models():
    cases = SUITES["layers"][0].cases
    assert len({(case.n, case.k) for case in cases}) == 30
    assert all(f"{case.n}x{case.k}" in " ".join(LAYERS.values()).split() for case in cases)
    assert min(case.ms for case in cases) <= (4,) < (2048,) <= max(case.ms for case in cases) <= (8192,)


def test_named_shapes():
    assert parse_case("d1") == Case("D1", (1,), 4096, 4096)
    assert parse_case("D9") == Case("D9", (512,), 16384, 1024)
    assert parse_case("D15") == Case("D15", (4096,), 7168, 16384)
    assert [case.name for case in SUITES["ragged"][0].cases[1::2]] == [
        "4096x2816x2816",
        "4096x2048x1536",
        "4096x5888x2816",
    ]


@pytest.mark.usefixtures("small_demo")
@pytest.mark.parametrize(
    "command", [["selftest"], ["demo", "--device", "cpu"], ["bench", "4,4x8x16", "--device", "cpu"]]
)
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
        (["4x8x48", "--a-format", "mxfp8"], "K a multiple of 32"),
        (["--b-format", "bfloat16"], "--b-format is 'bfloat16'; expected one of nvfp4"),
        (["dense-fp8", "--b-format", "fp8"], "a format is given with suites alone"),
        (["quantize", "--b-format", "fp8"], "an option for products is given with the quantize suite alone"),
        (["fused", "--explain"], "--explain or a format is given with the fused suite alone"),
        (["--peer", "marlin"], "--peer is 'marlin'; expected one that runs on"),
        (["--peer", "bf16", "--no-peers"], "--peer and --no-peers are both given"),
        (["--chart", "times.txt"], "--chart is 'times.txt'; expected a name that ends in .svg"),
        (["--chart", "/no/such/folder/out.svg"], "expected a path in a folder that exists"),
        (["quantize", "--tiles"], "--tiles or --chart is given with no suite of products"),
        (["--tiles", "--device", "cpu"], "--tiles is given with the CPU"),
        (["--device", "tpu"], "device is 'tpu'; expected one of cpu"),
        (["--json", "/no/such/folder/out.json"], "expected a path in a folder that exists"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        run("bench", *arguments)


def test_a_refusal_is_one_line():
    result = subprocess.run([sys.executable, "-m", "blockscale", "bench", "[red]G9"], capture_output=True, text=True)
    assert result.returncode == 1
    assert "shape is '[red]G9'" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_readmes_example_runs(capsys):
    example, _ = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)
    exec(example, {})
    assert capsys.readouterr().out == "(40, 512) [(40, 512), (3, 99)]\n"
