"""A trained model's weights have outliers and dead blocks that random ones lack."""

import os

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import blockscale as bs
from support import host

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture(scope="module")
def linear_layers():
    try:
        path = os.environ.get("BLOCKSCALE_MINILM") or hf_hub_download(MODEL, "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download {MODEL}, and BLOCKSCALE_MINILM names no copy of its weights: {error}")
    tensors = load_file(path)
    return [w.astype(np.float32) for name, w in tensors.items() if w.ndim == 2 and not name.startswith("embeddings")]


def test_every_linear_layer_as_one_group_list(place, linear_layers):
    assert len(linear_layers) == 37
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((1 + 7 * i, w.shape[1]), np.float32) for i, w in enumerate(linear_layers)]
    a = [bs.quantize(place.put(x), "nvfp4", "row") for x in inputs]
    b = [bs.quantize(place.put(w), "nvfp4") for w in linear_layers]
    for c, x, w in zip(place.check(a, b, alpha=1), inputs, linear_layers, strict=True):
        assert np.linalg.norm(host(c) - x @ w.T) < 0.2 * np.linalg.norm(x @ w.T)
