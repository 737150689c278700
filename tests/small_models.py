"""Small random models of transformers, and copies with the values that quantized weights stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import blockscale as bs

transformers = pytest.importorskip("transformers")

_SIZES = {"vocab_size": 96, "hidden_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 96}
_EXPERTS = {**_DECODER, "moe_intermediate_size": 96, "num_experts": 5, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
_ROUTED = {"n_routed_experts": 5, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_SETTINGS = {
    "llama": {**_DECODER, "tie_word_embeddings": True, "attention_bias": True},
    "gpt2": {**_SIZES, "n_positions": 32, "bos_token_id": 0, "eos_token_id": 0},
    "qwen3_moe": _EXPERTS,
    "qwen2_moe": {**_EXPERTS, "shared_expert_intermediate_size": 64},
    "olmoe": {**_EXPERTS, "head_dim": 40, "eos_token_id": 0},
    "mixtral": {**_DECODER, "num_local_experts": 5},
    "deepseek_v3": {**_SIZES, **_LATENT, **_ROUTED, "num_key_value_heads": 4, "moe_intermediate_size": 96},
    "gpt_oss": {**_DECODER, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 8},
}
AS_WRITTEN = {"attn_implementation": "eager", "experts_implementation": "eager"}


def small_model(family, **changes):
    """In FP32, with values that BF16 holds. Each expert has its own magnitude, and some reach gpt-oss's limit."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SETTINGS[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, **AS_WRITTEN).eval().requires_grad_(False)
    for name, part in model.named_parameters():
        if name.endswith("bias"):
            part.normal_(0, 0.5)
        elif part.ndim > 1:
            part.normal_(0, 0.06)
        if part.ndim == 3:
            part *= torch.arange(1, len(part) + 1).view(-1, 1, 1) * (1 if "gate_up" in name else 0.05)
        part.copy_(part.bfloat16())
    return model


def open_dequantized(checkpoint, scratch):
    """By transformers' own loader, in FP32."""
    config = json.loads((checkpoint / "config.json").read_text())
    del config["quantization_config"]
    tensors = {}
    for name, tensor in bs.load(checkpoint).items():
        if not isinstance(tensor, bs.QTensor):
            tensors[name] = tensor
        elif config["model_type"] == "gpt_oss" and len(tensor.shape) == 3:
            tensors[name] = bs.dequantize(tensor).mT.contiguous()
        else:
            tensors[f"{name}.weight"] = bs.dequantize(tensor)
    scratch.mkdir()
    (scratch / "config.json").write_text(json.dumps(config))
    save_file(tensors, scratch / "model.safetensors")
    model = transformers.AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32, **AS_WRITTEN)
    shutil.rmtree(scratch)
    return model


def assert_near(got, expected, share):
    """Each element is within a share of the largest."""
    torch.testing.assert_close(got.cpu().float(), expected, rtol=0, atol=share * expected.abs().max().item())
