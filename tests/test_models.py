"""Quantized models of transformers match its own code on the dequantized weights."""

import copy
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import blockscale as bs
from blockscale import checkpoints, nn
from blockscale._reference import decode, error_ratio
from small_models import AS_WRITTEN, assert_near, open_dequantized, small_model, transformers
from support import each

TOKENS = torch.arange(40).view(2, 20) * 7 % 96
DOWN = "model.layers.0.mlp.down_proj"
EXPERT = "model.layers.1.mlp.experts.2"


@pytest.fixture(params=["float32", "bfloat16"])
def dtype(request, place):
    if request.param == "float32" and place.device != "cpu":
        pytest.skip("only the CPU multiplies float32 values")
    return getattr(torch, request.param)


@torch.no_grad()
def assert_same_model(model, reference):
    """The reference is given the model's routing, which rounding could otherwise change."""
    of_experts, of_logits = (2**-17, 2**-16) if model.dtype == torch.float32 else (2**-6, 2**-4)
    calls = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_hook(lambda _, inputs, y, name=name: calls.update({name: (*inputs, y)}))
    logits = model(TOKENS.to(model.device)).logits
    for name, (x, ids, weights, y) in calls.items():
        theirs, routing = reference.get_submodule(name), (ids.cpu(), weights.cpu().float())
        assert_near(y, theirs(x.cpu().float(), *routing), of_experts)
        theirs.register_forward_pre_hook(lambda _, inputs, routing=routing: (inputs[0], *routing))
    assert_near(logits, reference(TOKENS).logits, of_logits)


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


def saved(folder, family, format, **options):
    small_model(family).bfloat16().save_pretrained(folder / "original")
    checkpoints.quantize(folder / "original", folder / format, format, **options)
    return folder / format


def edit(checkpoint, change):
    """`change` maps the tensors to new values, with None for those to remove."""
    (file,) = checkpoint.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in (tensors | change(tensors)).items() if tensor is not None}, file)


@each(
    ("family", "format"),
    [("qwen3_moe", "nvfp4"), ("mixtral", "fp8"), ("gpt_oss", "mxfp4"), ("gpt_oss", "nvfp4"), ("gpt2", "mxfp8")],
)
def test_in_place(place, dtype, family, format):
    reference = small_model(family)
    model = copy.deepcopy(reference).to(place.device, dtype)
    names = nn.quantize_model(model, format)
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (8, 0 if family == "gpt2" else 2)
    for name in names:
        for part_name, part in reference.get_submodule(name).named_parameters():
            if not part_name.endswith("bias"):
                rows = part.mT if family == "gpt2" or (family == "gpt_oss" and part.ndim == 3) else part
                rows.copy_(decode(bs.quantize(rows.contiguous(), format)))
    assert_same_model(model, reference)


@each(
    ("family", "format"),
    [
        ("qwen3_moe", "nvfp4"),
        ("qwen3_moe", "fp8_block"),
        ("gpt_oss", "mxfp4"),
        ("llama", "mxfp6_e2m3"),
        ("llama", "fp8"),
    ],
)
def test_through_a_checkpoint(place, dtype, family, format, tmp_path):
    checkpoint = saved(tmp_path, family, format)
    model = nn.from_pretrained(checkpoint, place.device, dtype)
    expected = {"qwen3_moe": (8, 2), "gpt_oss": (0, 2), "llama": (14, 0)}[family]
    assert (count(model, nn.Linear), count(model, nn.Experts)) == expected
    assert_same_model(model, open_dequantized(checkpoint, tmp_path / "dense"))


@pytest.mark.parametrize(("family", "linears"), [("mixtral", 8), ("qwen2_moe", 14), ("olmoe", 8), ("deepseek_v3", 16)])
def test_other_models_with_experts(tmp_path, family, linears):
    checkpoint = saved(tmp_path, family, "nvfp4")
    model = nn.from_pretrained(checkpoint, dtype=torch.float32)
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (linears, 2)
    assert_same_model(model, open_dequantized(checkpoint, tmp_path / "dense"))


def test_what_transformers_passes_over_may_be_quantized(tmp_path):
    """DeepSeek-V3 has a layer 61 that only speculative decoding uses."""
    checkpoint = saved(tmp_path, "deepseek_v3", "fp8_block")
    edit(checkpoint, copied("model.layers.1.", "model.layers.61."))
    assert nn.from_pretrained(checkpoint, dtype="auto")(TOKENS).logits.dtype == torch.bfloat16


def test_what_transformers_keeps_in_fp32_stays_so(tmp_path):
    model = nn.from_pretrained(saved(tmp_path, "gpt_oss", "mxfp4"), dtype=torch.float16)
    assert (model.model.norm.weight.dtype, model(TOKENS).logits.dtype) == (torch.float32, torch.float16)


def test_a_model_is_saved_by_its_state_and_not_by_transformers(tmp_path):
    opened, converted = nn.from_pretrained(saved(tmp_path, "llama", "nvfp4"), **AS_WRITTEN), small_model("llama")
    nn.quantize_model(converted, "nvfp4")
    for model in (copy.deepcopy(opened), converted):
        with pytest.raises(NotImplementedError, match="save the state_dict"):
            model.save_pretrained(tmp_path / "unreadable")
    converted.load_state_dict(opened.state_dict())
    assert torch.equal(converted(TOKENS).logits, opened.float()(TOKENS).logits)


def test_rules_of_transformers_are_followed_or_refused(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

    checkpoint = saved(tmp_path, "llama", "nvfp4")
    edit(checkpoint, lambda _: {f"{DOWN}.input_global_scale": torch.tensor([64.0])})
    edit(checkpoint, lambda tensors: copied(DOWN, "model.old")(tensors) | without(DOWN)(tensors))
    rules = [WeightRenaming("model.old.weight", f"{DOWN}.weight")]
    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", lambda _: rules)
    assert nn.from_pretrained(checkpoint, quantize_a="nvfp4").get_submodule(DOWN).input_scale == 1 / 64
    rules.append(WeightConverter("o_proj.weight", "o_proj.weight", [Transpose(0, 1)]))
    with pytest.raises(ValueError, match=r"0\.self_attn\.o_proj is reordered by transformers"):
        nn.from_pretrained(checkpoint)


def test_experts_are_kept_together(tmp_path):
    model = nn.from_pretrained(saved(tmp_path, "qwen3_moe", "nvfp4", ignore=[f"{EXPERT}.down_proj"]))
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (8, 1)


def test_layers_that_are_stored_in_bf16_stay_so(place, tmp_path):
    checkpoint = saved(tmp_path, "qwen3_moe", "nvfp4", ignore=["*.[qkv]_proj", "model.layers.0.mlp"])
    model = nn.from_pretrained(checkpoint, place.device, experts_implementation="eager")
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.weight.dtype == torch.bfloat16
    assert isinstance(attention.o_proj, nn.Linear)
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (2, 1)
    assert_same_model(model, open_dequantized(checkpoint, tmp_path / "dense"))


def test_ties_and_settings_are_kept_and_the_model_generates(place, tmp_path):
    checkpoint = saved(tmp_path, "llama", "nvfp4")
    (checkpoint / "generation_config.json").write_text(json.dumps({"max_new_tokens": 3, "suppress_tokens": [2]}))
    model = nn.from_pretrained(checkpoint).to(place.device)
    assert not model.training
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generate(TOKENS.to(place.device)).shape == (2, 23)


def test_quantized_weights_are_never_widened(tmp_path):
    checkpoint, floats = saved(tmp_path, "qwen3_moe", "nvfp4"), set()

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not result.is_meta and result.itemsize > 1:
                floats.add(tuple(result.shape))
            return result

    with Watch():
        nn.from_pretrained(checkpoint)
    assert {shape for shape in floats if math.prod(shape) > 1000} == {(96, 160)}  # the embedding, and the head
    assert (5, 192) in floats  # the experts' global scales


def test_a_checkpoint_with_no_head_or_prefix(tmp_path):
    reference = small_model("gpt2")
    reference.transformer.save_pretrained(tmp_path)
    assert_same_model(nn.from_pretrained(tmp_path), reference)


@pytest.mark.parametrize("divisor", [None, 64.0])
def test_the_input_scale_is_used_only_on_request(place, tmp_path, divisor):
    checkpoint = saved(tmp_path, "llama", "nvfp4")
    edit(checkpoint, lambda _: {f"{DOWN}.input_global_scale": divisor and torch.tensor([divisor])})
    q = bs.load(checkpoint, device=place.device)[DOWN]
    x = torch.linspace(-3, 5, 4 * 96, device=place.device).view(4, 96).bfloat16()
    for format, a in (
        (None, x),
        ("nvfp4", bs.quantize(x, "nvfp4", 1 / divisor if divisor else "row")),
        ("fp8", bs.quantize(x, "fp8", "row")),
    ):
        layer = nn.from_pretrained(checkpoint, place.device, quantize_a=format).get_submodule(DOWN)
        assert error_ratio(layer(x), a, q) <= 1


@pytest.mark.parametrize("divisor", [0.0, 1e-40, math.inf])
def test_an_uncalibrated_input_scale_is_as_none(tmp_path, divisor):
    checkpoint = saved(tmp_path, "qwen3_moe", "nvfp4")
    expected = nn.from_pretrained(checkpoint, quantize_a="nvfp4")(TOKENS).logits
    modules = f"{EXPERT}.up_proj", "model.layers.0.self_attn.o_proj"
    edit(checkpoint, lambda _: {f"{module}.input_global_scale": torch.tensor([divisor]) for module in modules})
    with pytest.warns(UserWarning, match=r"(up|o)_proj\.input_global_scale"):
        model = nn.from_pretrained(checkpoint, quantize_a="nvfp4")
    assert torch.equal(model(TOKENS).logits, expected)


def without(module):
    return lambda tensors: {name: None for name in tensors if name.startswith(module)}


def copied(source, target):
    def change(tensors):
        parts = {name: part.clone() for name, part in tensors.items() if name.startswith(source)}
        return without(target)(tensors) | {name.replace(source, target): part for name, part in parts.items()}

    return change


def test_a_checkpoint_that_does_not_fit_its_model_is_refused(tmp_path):
    checkpoint = saved(tmp_path, "qwen3_moe", "mxfp4")
    (file,) = checkpoint.glob("*.safetensors")
    whole, attention, up = file.read_bytes(), "model.layers.0.self_attn", f"{EXPERT}.up_proj"
    for message, change in [
        (r"model\.norm\.weight is missing", without("model.norm")),
        (r"o_proj\.weight is missing", without(f"{attention}.o_proj")),
        (r"experts\.2\.up_proj\.weight is missing", without(up)),
        (r"no place for 1 of its tensors.*extra\.weight", copied("model.norm", "model.extra")),
        (r"experts\.5\.up_proj is quantized", copied(up, up.replace(".2.", ".5."))),
        (r"k_proj has shape \(64, 160\); expected \(32, 160\)", copied(f"{attention}.q_proj", f"{attention}.k_proj")),
        (r"\['mxfp4', 'unquantized'\]", lambda t: without(up)(t) | {f"{up}.weight": torch.ones(96, 160)}),
    ]:
        edit(checkpoint, change)
        with pytest.raises(ValueError, match=message):
            nn.from_pretrained(checkpoint)
        file.write_bytes(whole)
    with pytest.raises(ValueError, match=r"expected a folder that has a config\.json"):
        nn.from_pretrained(file)


def test_experts_with_another_activation_are_left():
    from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

    model = small_model("qwen3_moe", hidden_act="gelu")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 32, "n_routed_experts": 2}
    model.clamped = DeepseekV4Experts(transformers.AutoConfig.for_model("deepseek_v4", **sizes))
    nn.quantize_model(model, "nvfp4")
    assert (count(model, nn.Linear), count(model, nn.Experts)) == (8, 0)
