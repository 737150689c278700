"""Prints a model's perplexity and memory in each format, beside those of its 16-bit weights. It runs on the CPU.

python examples/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt
"""

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from blockscale import checkpoints
from blockscale.nn import from_pretrained

FORMATS = ("fp8", "fp8_block", "mxfp8", "mxfp6_e2m3", "mxfp6_e3m2", "nvfp4", "mxfp4")


def megabytes(module: torch.nn.Module) -> float:
    return sum(part.nbytes for part in (*module.parameters(), *module.buffers())) / 1e6


@torch.inference_mode()
def measure(label: str, checkpoint: Path, tokens: torch.Tensor) -> None:
    model = from_pretrained(checkpoint, dtype=torch.bfloat16)
    memory = megabytes(model), megabytes(model) - megabytes(model.get_input_embeddings())
    del model
    loss = from_pretrained(checkpoint, dtype=torch.float32)(tokens, labels=tokens, use_cache=False).loss
    print(f"| {label} | {loss.exp():.2f} | {memory[0]:.0f} | {memory[1]:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("text", type=Path, help="a file, whose first tokens are read as one sequence")
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()

    original = checkpoints.locate(arguments.model)
    tokenizer, text = AutoTokenizer.from_pretrained(original), arguments.text.read_text(encoding="utf-8")
    tokens = tokenizer(text, truncation=True, max_length=arguments.tokens, return_tensors="pt").input_ids
    print("| Weights | Perplexity | Memory, MB | Without the embedding |\n|---|---|---|---|")
    measure("BF16", original, tokens)
    for format in FORMATS:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoints.quantize(original, Path(scratch) / format, format)
            measure(f"`{format}`", Path(scratch) / format, tokens)


if __name__ == "__main__":
    main()
