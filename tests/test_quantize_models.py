"""`blockscale quantize`, and the function behind it."""

import json
import math
import re
import resource
import signal
import stat
from importlib import import_module

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

import blockscale as bs
from blockscale import checkpoints
from blockscale._reference import ELEMENTS, decode
from blockscale.cli import app
from stored import INDEX, modelopt, module, nvfp4_ones, store

LINEAR = {
    "layers.0.attn.q_proj": (40, 160),
    "layers.0.attn.k_proj": (8, 160),
    "layers.0.attn.o_proj": (160, 32),
    "layers.0.mlp.experts.0.gate_proj": (32, 160),
    "layers.0.mlp.experts.1.gate_proj": (32, 160),
}
KEPT = {
    "model.embed_tokens": "embedding",
    "layers.0.mlp.gate": "router",
    "layers.0.mlp.router": "router",
    "lm_head": "output head",
}


def normal(*shape, scale=1.0):
    return (torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * scale).bfloat16()


@pytest.fixture
def tensors():
    weights = {name: normal(*shape, scale=i + 1) for i, (name, shape) in enumerate(LINEAR.items())}
    weights |= {name: normal(4, 160) for name in KEPT} | {"odd": normal(8, 24), "norm": normal(160)}
    return {f"{name}.weight": w for name, w in weights.items()} | {"layers.0.attn.q_proj.bias": normal(40)}


@pytest.fixture
def model(tmp_path, tensors):
    return store(tmp_path / "model", tensors, shards=2, model_type="tiny")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def run(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "200"})


@pytest.mark.parametrize("format", ELEMENTS)
def test_round_trip(model, tensors, out, format):
    outcomes = {outcome.module: outcome for outcome in checkpoints.quantize(model, out, format)}
    loaded = bs.load(out)
    for name in LINEAR:
        q, w = loaded.pop(name), tensors.pop(f"{name}.weight")
        divisor = load_file(out / "model.safetensors").get(f"{name}.weight_global_scale")
        assert q.format == format
        assert torch.equal(decode(q), decode(bs.quantize(w, format, inverse_global_scale=divisor and divisor.item())))
        assert outcomes[name].error == pytest.approx(float((decode(q) - w).norm() / w.double().norm()), rel=1e-5)
        assert 0 < outcomes[name].error < (0.13 if "fp4" in format else 0.06)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    kept = KEPT | {"odd": f"K is not a multiple of {32 if 'mx' in format else 16}"}
    assert {name: outcome.kept for name, outcome in outcomes.items() if outcome.kept} == kept
    assert settings_of(out)["exclude" if "mxfp6" in format else "ignore"] == sorted(kept)


def test_layers_that_servers_fuse_share_a_global_scale(model, tensors, out):
    checkpoints.quantize(model, out, "nvfp4")
    q, k, o, *experts = (bs.load(out)[name].global_scale.item() for name in LINEAR)
    largest = [tensors[f"{name}.weight"].abs().max().item() for name in LINEAR]
    assert q == k == pytest.approx(max(largest[:2]) / 2688)
    assert [o, *experts] == pytest.approx([amax / 2688 for amax in largest[2:]])


@pytest.mark.parametrize("scale", [0, 1e-38, 1e37])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8", "fp8_block"])
def test_extreme_weights(tmp_path, out, format, scale):
    (outcome,) = checkpoints.quantize(store(tmp_path / "model", {"w.weight": normal(4, 32, scale=scale)}), out, format)
    assert decode(bs.load(out)["w"]).isfinite().all()
    assert outcome.error <= {0: 0, 1e-38: 1, 1e37: 0.15}[scale]


def test_shards_and_companions(model, out):
    for name in ("tokenizer.json", "chat_template.jinja", "pytorch_model.bin", "pytorch_model.bin.index.json"):
        (model / name).write_text(name)
    checkpoints.quantize(model, out, "mxfp8", shard_bytes=7000)
    shards = {file.name: load_file(file) for file in out.glob("*.safetensors")}
    index = json.loads((out / INDEX).read_text())
    assert index["weight_map"] == {name: file for file, held in shards.items() for name in held}
    sizes = [sum(tensor.nbytes for tensor in held.values()) for held in shards.values()]
    assert max(sizes) <= 7000 < sum(sizes) == index["metadata"]["total_size"]
    assert {file.name for file in out.iterdir()} == {
        *shards,
        INDEX,
        "config.json",
        "tokenizer.json",
        "chat_template.jinja",
    }
    assert json.loads((out / "config.json").read_text())["model_type"] == "tiny"
    assert {stat.S_IMODE(file.stat().st_mode) for file in out.iterdir()} == {
        stat.S_IMODE((model / INDEX).stat().st_mode)
    }
    assert out.stat().st_mode == model.stat().st_mode
    assert LINEAR.keys() <= bs.load(out).keys()


def test_lone_file_takes_no_neighbours_along(tmp_path, tensors, out):
    (store(tmp_path, tensors) / "notes.txt").write_text("private")
    checkpoints.quantize(tmp_path / "model.safetensors", out, "fp8")
    assert {file.name for file in out.iterdir()} == {"config.json", "model.safetensors"}


def test_fused_experts_become_linear_layers(tmp_path, out):
    gate_up, down = normal(2, 64, 96), normal(2, 96, 32)
    model = store(tmp_path / "model", module("experts", gate_up_proj=gate_up, down_proj=down))
    checkpoints.quantize(model, out, "mxfp4")
    loaded = bs.load(out)
    assert len(loaded) == 6
    for e in range(2):
        for name, w in {"gate": gate_up[e, :32], "up": gate_up[e, 32:], "down": down[e]}.items():
            assert torch.equal(decode(loaded[f"experts.{e}.{name}_proj"]), decode(bs.quantize(w, "mxfp4")))


def test_gpt_oss_keeps_its_own_layout(tmp_path, out):
    experts = module("experts", gate_up_proj=normal(2, 96, 64), down_proj=normal(2, 32, 96))
    others = module("experts", down_proj_bias=normal(2, 96)) | module("q_proj", weight=normal(8, 96))
    model = store(tmp_path / "model", experts | others, model_type="gpt_oss")
    with pytest.raises(ValueError, match="only in mxfp4"):
        checkpoints.quantize(model, out, "nvfp4")
    checkpoints.quantize(model, out, "mxfp4")
    loaded = bs.load(out)
    for name, w in experts.items():
        assert torch.equal(decode(loaded.pop(name)), decode(bs.quantize(w.mT.contiguous(), "mxfp4")))
    torch.testing.assert_close(loaded, others, rtol=0, atol=0)
    assert settings_of(out) == {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head", "q_proj"]}

    checkpoints.quantize(model, tmp_path / "rest", "nvfp4", ignore=["*.down_proj"])
    assert bs.load(tmp_path / "rest").keys() == {*experts, "experts.down_proj_bias", "q_proj"}
    assert settings_of(tmp_path / "rest")["ignore"] == ["experts", "lm_head"]


CODES, SCALES = nvfp4_ones(8, 64)
GOOD = module("w", weight=normal(8, 64))
REFUSED = {
    "settings": (GOOD, {"quantization_config": modelopt("FP8")}, r"config\.json: .* already quantized"),
    "codes": (module("w", weight=CODES, weight_scale=SCALES), {}, "'w.weight' is already quantized"),
    "gpt2": (module("h.0.attn.c_proj", weight=normal(64, 64)), {"model_type": "gpt2"}, "c_proj.weight' .* Conv1D"),
    "conv1d": (module("c_fc", weight=normal(32, 64), bias=normal(64)), {}, "c_fc.weight' .* Conv1D"),
    "transposed": (module("experts", gate_up_proj=normal(2, 96, 64), down_proj=normal(2, 32, 96)), {}, "fused experts"),
    "nothing": (module("wte", weight=normal(8, 64)), {}, "no linear layer"),
    "nan": (GOOD | module("x", weight=normal(8, 64, scale=math.nan)), {}, "'x.weight' has NaN or infinity"),
    "infinity": (GOOD | module("x", weight=normal(8, 64, scale=math.inf)), {}, "'x.weight' has NaN or infinity"),
}


@pytest.mark.parametrize(("stored", "config", "message"), REFUSED.values(), ids=REFUSED)
def test_refused_model(tmp_path, out, stored, config, message):
    model = store(tmp_path / "model", stored, **config)
    with pytest.raises(ValueError, match=message):
        checkpoints.quantize(model, out, "nvfp4", shard_bytes=1)
    assert list(tmp_path.iterdir()) == [model]


def test_refused_arguments(model, out):
    with pytest.raises(ValueError, match="format is 'int4'; expected one of nvfp4"):
        checkpoints.quantize(model, out, "int4")
    with pytest.raises(ValueError, match="ignore has 'q_proj', which matches no layer"):
        checkpoints.quantize(model, out, "fp8", ignore=["q_proj"])
    with pytest.raises(TypeError, match="expected a list"):
        checkpoints.quantize(model, out, "fp8", ignore="*")
    with pytest.raises(ValueError, match="shard_bytes is 0"):
        checkpoints.quantize(model, out, "fp8", shard_bytes=0)
    assert not out.exists()


def test_nothing_is_overwritten(model, tmp_path, out):
    (tmp_path / "link").symlink_to("nowhere")
    for taken in (model, model / INDEX, tmp_path / "link"):
        with pytest.raises(FileExistsError, match="nothing is overwritten"):
            checkpoints.quantize(model, taken, "fp8")

    def take_it_meanwhile(names):
        out.mkdir()
        return names

    with pytest.raises(FileExistsError):
        checkpoints.quantize(model, out, "fp8", progress=take_it_meanwhile)
    assert not list(out.iterdir())
    assert {path.name for path in tmp_path.iterdir()} == {"model", "link", "out"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_leaves_nothing(model, tmp_path, out, monkeypatch, request, number):
    def stop_near_the_end(_, names):
        yield from names[:-1]
        assert list(tmp_path.glob(".blockscale-partial-*"))
        signal.raise_signal(number)

    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)  # a test run in the background may have inherited another
    request.addfinalizer(lambda: signal.signal(number, before))
    monkeypatch.setattr(import_module("blockscale.cli.quantize"), "with_progress", stop_near_the_end)
    assert run(model, out).exit_code == 128 + number
    assert list(tmp_path.iterdir()) == [model]
    assert signal.getsignal(number) == usual


def test_failed_write_leaves_nothing(model, tmp_path, out):
    """A limit on the size of files makes writing fail as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write the weights"):
            checkpoints.quantize(model, out, "fp8")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [model]


def test_command(tmp_path, tensors, out):
    model = store(tmp_path / "model", tensors | module("[bold]:smile:\x1b[2J", weight=normal(8, 32)))
    result = run(model, out, "--format", "mxfp4", "--ignore", "*.k_proj", "--ignore", "odd")
    assert result.exit_code == 0
    for row in (
        r"attn\.q_proj +40x160 +1\d\.\d\d%",
        r"attn\.k_proj +8x160 +kept: ignored",
        r"experts\.\*\.gate_proj +32x160 +1\d\.\d\d%",
        r"\[bold\]:smile:\\x1b\[2J +8x32",
        "5 layers in mxfp4 and 6 kept",
    ):
        assert re.search(row, result.stdout), result.stdout
    assert bs.load(out)["layers.0.attn.k_proj.weight"].dtype == torch.bfloat16
