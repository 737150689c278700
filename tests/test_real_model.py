"""The README's example, from a model's name to generated text."""

import re
import shlex
from pathlib import Path

import huggingface_hub
import pytest
import torch
from typer.testing import CliRunner

from blockscale import checkpoints, nn
from blockscale.cli import app
from small_models import assert_near, open_dequantized

README = (Path(__file__).parents[1] / "README.md").read_text()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    (command,) = re.findall(r"^blockscale quantize .*", README, re.MULTILINE)
    _, verb, model, out, *options = shlex.split(command)
    if huggingface_hub.is_offline_mode():
        pytest.skip(f"{model} comes from the hub, and HF_HUB_OFFLINE is set")
    try:
        checkpoints.locate(model)
    except OSError as error:
        pytest.skip(str(error))
    folder = tmp_path_factory.mktemp("readme") / out
    result = CliRunner().invoke(app, [verb, model, str(folder), *options], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return folder


def test_the_readmes_model_answers(checkpoint, monkeypatch, capsys):
    (example,) = (code for code in re.findall(r"```python\n(.*?)```", README, re.DOTALL) if "from_pretrained" in code)
    monkeypatch.chdir(checkpoint.parent)
    exec(example, {})
    assert capsys.readouterr().out == example.rpartition("# ")[2]


@torch.no_grad()
def test_its_logits_are_those_of_the_dequantized_weights(checkpoint, tmp_path):
    model, tokens = nn.from_pretrained(checkpoint, dtype="float32"), torch.arange(1000, 1024)[None]
    assert sum(isinstance(module, nn.Linear) for module in model.modules()) == 7 * 30
    assert_near(model(tokens).logits, open_dequantized(checkpoint, tmp_path / "dense")(tokens).logits, 2**-14)
