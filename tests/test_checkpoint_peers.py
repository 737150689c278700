"""Other projects read our checkpoints, and we read theirs. The models are tiny, and built by transformers."""

import pytest
import torch
from safetensors.torch import load_file

import blockscale as bs
from blockscale import checkpoints

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 256,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
TOKENS = torch.arange(16).view(2, 8)


def tiny(model_type, dtype=torch.bfloat16, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.config.architectures = [type(model).__name__]
    return model


def weights_in(folder):
    return {name: bs.dequantize(q) for name, q in checkpoints.read(folder) if isinstance(q, bs.QTensor)}


def assert_same(ours, theirs, format):
    """Readers of NVFP4 apply its global scale in different orders, and so may round to a neighbouring value."""
    rtol = torch.finfo(theirs.dtype).eps * (2 if theirs.dtype == torch.float32 else 1) if format == "nvfp4" else 0
    torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=rtol, atol=0)


@pytest.fixture(scope="module")
def ct():
    return pytest.importorskip("compressed_tensors", reason="compressed-tensors is not installed")


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block"])
def test_compressed_tensors_reads_ours(ct, tmp_path, format):
    original = tiny("llama", torch.float32, tie_word_embeddings=True)
    original.save_pretrained(tmp_path / "model")
    checkpoints.quantize(tmp_path / "model", tmp_path / "out", format, ignore=["*.o_proj"], shard_bytes=10**5)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    ct.ModelCompressor.from_compression_config(model.config.quantization_config).decompress_model(model)
    ours = weights_in(tmp_path / "out")
    assert len(ours) == 6
    for name, weight in original.named_parameters():
        values = ours.get(name.removesuffix(".weight"), weight)
        assert_same(values, model.get_parameter(name).data, format)


def calibrate(ct, layer):
    """The package leaves this to its callers: scales from the largest magnitudes."""
    from compressed_tensors.quantization import utils

    arguments, global_scale = layer.quantization_scheme.weights, None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.copy_(utils.generate_gparam(layer.weight.min(), layer.weight.max()))
    n, k = layer.weight.shape
    block = arguments.block_structure or (n if arguments.strategy == "tensor" else 1, arguments.group_size or k)
    largest = torch.nn.functional.max_pool2d(layer.weight.abs()[None], block, ceil_mode=True)[0]
    scales, _ = utils.calculate_qparams(-largest, largest, arguments, global_scale)
    layer.weight_scale.copy_(scales.reshape(layer.weight_scale.shape))
    for name, value in {"input_scale": 0.25, "input_global_scale": 4}.items():
        if hasattr(layer, name):
            getattr(layer, name).fill_(value)


@pytest.mark.parametrize(
    ("preset", "format"),
    [
        ("NVFP4", "nvfp4"),
        ("NVFP4A16", "nvfp4"),
        ("MXFP4", "mxfp4"),
        ("MXFP6A16", "mxfp6_e2m3"),
        ("MXFP8", "mxfp8"),
        ("FP8", "fp8"),
        ("FP8_DYNAMIC", "fp8"),
        ("FP8_BLOCK", "fp8_block"),
    ],
)
@torch.no_grad()
def test_we_read_compressed_tensors(ct, tmp_path, preset, format):
    model = tiny("llama")
    config = ct.quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    ct.quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "quantization_scheme")}
    for layer in layers.values():
        calibrate(ct, layer)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    compressor.decompress_model(model)

    loaded = bs.load(tmp_path)
    assert len(layers) == 7
    for name, layer in layers.items():
        assert loaded[name].format == format
        assert_same(bs.dequantize(loaded[name]), layer.weight.data, format)
        assert loaded.get(f"{name}.input_scale") == (0.25 if preset in ("NVFP4", "FP8") else None)


def test_transformers_reads_our_gpt_oss(tmp_path):
    tiny("gpt_oss", num_local_experts=4, head_dim=64).save_pretrained(tmp_path / "model")
    checkpoints.quantize(tmp_path / "model", tmp_path / "out", "mxfp4")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", **options)
    ours = weights_in(tmp_path / "out")
    assert len(ours) == 2
    for name, values in ours.items():
        assert_same(values.mT, model.get_parameter(name).data, "mxfp4")


def decode_by_model_optimizer(format, shape, codes, scale, double_scale):
    from modelopt.torch.quantization import qtensor

    kind, blocks = {
        "nvfp4": (qtensor.NVFP4QTensor, {-1: 16}),
        "mxfp4": (qtensor.MXFP4QTensor, {-1: 32}),
        "mxfp8": (qtensor.MXFP8QTensor, {-1: 32}),
        "fp8": (qtensor.FP8QTensor, None),
        "fp8_block": (qtensor.FP8QTensor, {-1: 128, -2: 128}),
    }[format]
    if format.startswith("fp8"):
        scale = scale.squeeze((1, 3)) if blocks else scale.reshape(-1, 1)
    scale = scale.reshape(-1, 1) if format == "mxfp4" else scale
    return kind(shape, torch.float32, codes).dequantize(scale=scale, double_scale=double_scale, block_sizes=blocks)


@pytest.mark.parametrize(
    ("model_type", "recipe", "format"),
    [
        ("llama", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("llama", "W4A16_NVFP4_CFG", "nvfp4"),
        ("llama", "MXFP4_DEFAULT_CFG", "mxfp4"),
        ("llama", "MXFP8_DEFAULT_CFG", "mxfp8"),
        ("llama", "FP8_DEFAULT_CFG", "fp8"),
        ("llama", "FP8_PER_CHANNEL_PER_TOKEN_CFG", "fp8"),
        ("llama", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "fp8_block"),
        ("gpt_oss", "NVFP4_DEFAULT_CFG", "nvfp4"),
        ("gpt_oss", "FP8_DEFAULT_CFG", "fp8"),
    ],
)
def test_we_read_model_optimizer(tmp_path, model_type, recipe, format):
    reason = "nvidia-modelopt is not installed: it is slow to import, and is no part of the test extra"
    quantization = pytest.importorskip("modelopt.torch.quantization", reason=reason)
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny(model_type, intermediate_size=384, head_dim=64, num_local_experts=4)
    original = {name.removesuffix(".weight"): w.float() for name, w in model.state_dict().items()}
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=tmp_path)

    stored, loaded = load_file(tmp_path / "model.safetensors"), bs.load(tmp_path)
    weights = {name: q for name, q in loaded.items() if isinstance(q, bs.QTensor)}
    assert len(weights) == (7 if model_type == "llama" else 6)
    for name, q in weights.items():
        fused = len(q.shape) == 3
        stem = f"{name}_" if fused else f"{name}."
        parts = stored[name if fused else f"{name}.weight"], stored[f"{stem}weight_scale"], original[name]
        codes, scale, weight = (part.mT.contiguous() if part.ndim == 3 else part for part in parts)
        theirs = decode_by_model_optimizer(format, weight.shape, codes, scale, stored.get(f"{stem}weight_scale_2"))
        assert q.format == format
        assert_same(bs.dequantize(q), theirs, format)
        assert (theirs - weight).norm() < 0.13 * weight.norm()
        assert loaded.get(f"{name}.input_scale") == stored.get(f"{stem}input_scale")
