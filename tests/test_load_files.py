"""Checkpoints as users have them: linked, renamed, half downloaded, or in a scheme that cannot be run."""

import codecs
import json
import math
import subprocess
import sys
import weakref

import pytest
import torch

import blockscale as bs
from blockscale import checkpoints
from blockscale.checkpoints import _files
from stored import E4M3, INDEX, compressed, deepseek, modelopt, module, nvfp4_ones, quark, store

CODES, SCALES = nvfp4_ones(8, 64)
FP8 = torch.ones(256, 256).to(E4M3)
NVFP4 = modelopt("NVFP4")
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def nvfp4(name="w", **changes):
    return module(name, **{"weight": CODES, "weight_scale": SCALES, "weight_scale_2": 2.0} | changes)


@pytest.fixture
def sharded(tmp_path):
    return store(tmp_path / "model", nvfp4(), NVFP4, shards=2)


def assert_loads(path):
    loaded = bs.load(path)
    assert list(loaded) == ["w"]
    assert bs.dequantize(loaded["w"]).unique().tolist() == [2]


def test_one_file(tmp_path):
    assert_loads(str(store(tmp_path, nvfp4()) / "model.safetensors"))


def test_folder_with_no_index(sharded):
    (sharded / INDEX).unlink()
    (sharded / f"._{FIRST}").write_bytes(b"macOS")
    (sharded / "consolidated.safetensors").write_bytes((sharded / FIRST).read_bytes())
    assert_loads(sharded)
    (sharded / "copy.safetensors").write_bytes((sharded / SECOND).read_bytes())
    with pytest.raises(ValueError, match=f"{SECOND}: tensor 'w.weight_scale' is also in copy"):
        bs.load(sharded)
    (sharded / SECOND).unlink()
    with pytest.raises(ValueError, match="is one of 2 shards, but the folder has 1"):
        bs.load(sharded)


def test_hub_cache_of_links(sharded, tmp_path, monkeypatch):
    for number, file in enumerate(list(sharded.iterdir())):
        file.rename(tmp_path / f"blob{number}")
        file.symlink_to(f"../blob{number}")
    monkeypatch.setattr(_files, "snapshot_download", lambda name, **_: {"owner/name": str(sharded)}[name])
    assert checkpoints.locate("owner/name") == sharded
    assert_loads("owner/name")


def test_hub_cannot_be_reached(monkeypatch):
    def fail(*_, **__):
        raise Exception("the proxy said\n403\x1b[2J")

    monkeypatch.setattr(_files, "snapshot_download", fail)
    with pytest.raises(OSError, match=r"'owner/name' is no folder here, .* hub: the proxy said 403\\x1b"):
        bs.load("owner/name")


def test_missing_path_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.delattr(_files, "snapshot_download")
    monkeypatch.chdir(tmp_path)
    for path in ("", "model", "./model", "a/b/c", "a/model.safetensors", tmp_path / "model"):
        with pytest.raises(FileNotFoundError, match="does not exist"):
            bs.load(path)
    with pytest.raises(ValueError, match=r"has no \.safetensors file"):
        bs.load(tmp_path)


@pytest.mark.parametrize("name", ["config.json", INDEX])
def test_json(sharded, name):
    file = sharded / name
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes())
    assert_loads(sharded)
    for content in (b"{", b"[]", b"\xff\xfe\xfd", b""):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=name):
            bs.load(sharded)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("gone.safetensors", "which is missing"),
        (f"../model/{SECOND}", "expected a file inside the folder"),
        (f"{{folder}}/{SECOND}", "expected a file inside the folder"),
        (FIRST, f"is missing, though {INDEX}"),
    ],
)
def test_index_is_wrong(sharded, file, message):
    index = json.loads((sharded / INDEX).read_text())
    index["weight_map"]["w.weight_scale"] = file.format(folder=sharded)
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(ValueError, match=f"tensor 'w.weight_scale' .*{message}"):
        bs.load(sharded)


@pytest.mark.parametrize("cut", [0, 5, 30, -1, "pointer"])
def test_file_is_incomplete(sharded, cut):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4096\n"
    (sharded / SECOND).write_bytes(pointer if cut == "pointer" else (sharded / SECOND).read_bytes()[:cut])
    with pytest.raises(ValueError, match=f"{SECOND}: .*truncated, or a Git LFS pointer.*'w.weight_scale'"):
        bs.load(sharded)


def test_tensors_are_read_one_at_a_time(tmp_path):
    entries = checkpoints.read(store(tmp_path, {name: torch.ones(4096) for name in "abc"}))
    first = weakref.ref(next(entries)[1])
    _, second = next(entries)
    assert first() is None
    (tmp_path / "model.safetensors").write_bytes(b"")
    assert second.sum() == 4096
    with pytest.raises(ValueError, match=r"model\.safetensors: tensor 'c' cannot be read"):
        next(entries)


INT32 = torch.ones(8, 8, dtype=torch.int32)
BYTES = torch.ones(8, 2, dtype=torch.uint8)
MXFP6 = module("w", weight=torch.ones(8, 48, dtype=torch.uint8), weight_scale=BYTES)
BLOCKS = torch.ones(2, 8, 2, 16, dtype=torch.uint8)
FP8_EXPERTS = {"down_proj": FP8[None], "down_proj_weight_scale": torch.tensor(1.0)}
REFUSED = {
    # the tensors, the settings, the tensor to blame, and a part of the reason
    "no-scale": (nvfp4(weight_scale=None), NVFP4, "w.weight", "'w.weight_scale' is missing"),
    "no-global-scale": (nvfp4(weight_scale_2=None), NVFP4, "w.weight", "'w.weight_scale_2' is missing"),
    "no-codes": (nvfp4(weight=None), NVFP4, "w.weight_scale", "no quantized weight"),
    "no-fp8-scale": (module("w", weight=FP8), deepseek(), "w.weight", "is missing"),
    "no-block-scales": ({"up_proj_blocks": BLOCKS}, None, "up_proj_blocks", "'up_proj_scales' is missing"),
    "no-blocks": ({"up_proj_scales": BYTES}, None, "up_proj_scales", "no quantized weight"),
    "fake-quantized": (nvfp4(weight=torch.ones(8, 64)), NVFP4, "w.weight_scale", "no quantized weight"),
    "two-copies": (nvfp4(weight_packed=CODES), NVFP4, "w.weight", "one copy"),
    "unknown-codes": ({"w.codes": FP8}, None, "w.codes", "known layout"),
    "scale-shape": (nvfp4(weight_scale=SCALES.T), NVFP4, "w.weight_scale", r"nvfp4 needs F8_E4M3 scales \[8, 4\]"),
    "scale-type": (nvfp4(weight_scale=SCALES.float()), NVFP4, "w.weight_scale", r"is F32 \[8, 4\]"),
    "odd-k": (nvfp4(weight=CODES[:, :-1]), NVFP4, "w.weight_scale", "multiple of 16"),
    "flat-codes": (nvfp4(weight=CODES.flatten()), NVFP4, "w.weight", "expected a matrix"),
    "other-format": (nvfp4(), modelopt("MXFP8"), "w.weight_scale", "mxfp8 needs"),
    "one-block-scale": (
        module("w", weight=FP8, weight_scale_inv=[[1.0]]),
        deepseek(),
        "w.weight_scale_inv",
        r"\[2, 2\]",
    ),
    "two-fp8-scales": (
        module("w", weight=FP8, weight_scale=1.0, weight_scale_2=1.0),
        None,
        "w.weight_scale_2",
        "second",
    ),
    "global-shape": (nvfp4(weight_scale_2=[1.0, 2.0]), NVFP4, "w.weight_scale_2", "expected one float"),
    "global-nan": (nvfp4(weight_scale_2=math.nan), NVFP4, "w.weight_scale_2", "is nan"),
    "global-zero": (nvfp4(weight_scale_2=0.0), NVFP4, "w.weight_scale_2", "is 0"),
    "divisor-zero": (nvfp4(weight_scale_2=None, weight_global_scale=0.0), NVFP4, "w.weight_global_scale", "is 0"),
    "divisor-inf": (nvfp4(weight_scale_2=None, weight_global_scale=math.inf), NVFP4, "w.weight_global_scale", "is inf"),
    "negative-scale": (nvfp4(weight_scale=(-SCALES.float()).to(E4M3)), NVFP4, "w.weight_scale", "is -1"),
    "input-nan": (nvfp4(input_scale=math.nan), NVFP4, "w.input_scale", "is nan"),
    "zero-point": (nvfp4(weight_zero_point=[1.0]), NVFP4, "w.weight_zero_point", "symmetric"),
    "e5m2": (module("w", weight=FP8.view(torch.float8_e5m2), weight_scale=1.0), None, "w.weight", "F8_E5M2"),
    "gptq": (module("w", qweight=INT32, scales=[1.0]), {"quant_method": "gptq"}, "w.qweight", "GPTQ or AWQ"),
    "int4": (
        module("w", weight_packed=INT32, weight_scale=[1.0]),
        compressed(4, "channel", "int"),
        "w.weight_packed",
        "I32",
    ),
    "int8": (
        module("w", weight=INT32.char(), weight_scale=[1.0]),
        compressed(8, "tensor", "int"),
        "w.weight",
        "8-bit int",
    ),
    "awq": (nvfp4(), modelopt("NVFP4_AWQ"), "w.weight", r"config\.json: quant_algo is 'NVFP4_AWQ'"),
    "pre-quant-scale": (nvfp4(pre_quant_scale=torch.ones(64)), NVFP4, "w.pre_quant_scale", "rescaled"),
    "transforms": (nvfp4(), compressed(8, "tensor") | {"transform_config": {"u": {}}}, "w.weight", "transform_config"),
    "sparse": (nvfp4(), compressed(8, "tensor") | {"sparsity_config": {"format": "marlin-24"}}, "w.weight", "marlin"),
    "rotation": (MXFP6, quark("fp6_e2m3", algo_config=[{"name": "rotation"}]), "w.weight", "'rotation'"),
    "quark-mx": (MXFP6, quark("mx"), "w.weight", "'mx per_group 32'"),
    "which-fp6": (MXFP6, modelopt("W6A6"), "w.weight", "weight_format is None"),
    "other-block": (
        module("w", weight=FP8, weight_scale_inv=torch.ones(2, 2)),
        deepseek([192, 192]),
        "w.weight",
        "192",
    ),
    "other-group": (nvfp4(), modelopt("NVFP4", group_size=32), "w.weight", "group_size is 32"),
    "other-method": (nvfp4(), {"quant_method": "bitsandbytes"}, "w.weight", "'bitsandbytes'"),
    "malformed": (nvfp4(), {"quant_method": "quark"}, "w.weight", "global_quant_config"),
    "said-unquantized": (nvfp4(), modelopt(None), "w.weight", "not quantized"),
    "which-way-round-in-blocks": (
        FP8_EXPERTS | {"down_proj_weight_scale": torch.ones(1, 2, 2)},
        modelopt("fp8_pb_wo"),
        "down_proj",
        r"\[E, K, N\] or \[E, N, K\]",
    ),
    "which-way-round": (FP8_EXPERTS, modelopt("FP8"), "down_proj", r"\[E, K, N\] or \[E, N, K\]"),
}


@pytest.mark.parametrize(("tensors", "settings", "name", "reason"), REFUSED.values(), ids=REFUSED)
def test_refusal_names_the_file_and_tensor(tmp_path, tensors, settings, name, reason):
    with pytest.raises(ValueError, match=rf"model\.safetensors: tensor '{name}.*{reason}"):
        bs.load(store(tmp_path, tensors, settings))


def test_transposed_experts_with_scales_that_may_not_be(tmp_path):
    tensors = FP8_EXPERTS | {"down_proj_weight_scale": torch.ones(1, 2, 1, 2, 1)}
    with pytest.raises(ValueError, match=r"'down_proj_weight_scale' is F32 .* at most 3 dimensions"):
        bs.load(store(tmp_path, tensors, modelopt("fp8_pb_wo"), model_type="gpt_oss"))


def test_unknown_method_is_refused_even_if_no_tensor_looks_quantized(tmp_path):
    with pytest.raises(ValueError, match=r"config\.json: quant_method is 'aqlm'"):
        bs.load(store(tmp_path, {"w.codes": INT32}, {"quant_method": "aqlm"}))


def test_errors_hold_no_terminal_escapes(tmp_path):
    with pytest.raises(ValueError, match=r"a\\x1b\[2J.*w\\x1b\[31m\\n") as caught:
        bs.load(store(tmp_path / "a\x1b[2J", nvfp4("w\x1b[31m\n", weight_scale=None)))
    assert str(caught.value).isprintable()


def test_without_pytorch_the_error_says_what_to_install(sharded):
    script = "import sys; sys.modules['torch'] = None; from blockscale.cli import main; main()"
    result = subprocess.run(
        [sys.executable, "-c", script, "quantize", sharded, sharded / "out"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("blockscale: checkpoints need the package torch: install")
