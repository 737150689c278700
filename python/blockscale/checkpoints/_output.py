"""Writes a checkpoint's folder whole, or not at all."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from blockscale._text import printable
from blockscale.checkpoints._files import COMPANIONS, CONFIG, INDEX, Checkpoint


def refuse_existing(out: Path) -> None:
    if os.path.lexists(out):
        raise FileExistsError(printable(f"{out} exists; expected the name of a new folder, as nothing is overwritten"))


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` if the block ends well, and is otherwise removed."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".blockscale-partial-", dir=out.parent) as hidden:
        folder = Path(hidden, "model")  # unlike its parent, it has the user's usual permissions
        folder.mkdir()
        yield folder
        for file in folder.iterdir():
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        refuse_existing(out)
        folder.rename(out)


def write_json(file: Path, content: dict[str, Any]) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n")


def copy_companions(checkpoint: Checkpoint, folder: Path) -> None:
    """With no config, the source's folder is not a model's, and what else it holds is not ours to copy."""
    for file in checkpoint.folder.glob("[!.]*") if checkpoint.config else ():
        is_rewritten = file.name == CONFIG or file.name.endswith(".index.json")
        if any(map(file.match, COMPANIONS)) and file.is_file() and not is_rewritten:
            shutil.copyfile(file, folder / file.name)


class Shards:
    """Holds tensors until they fill a file."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._held: dict[str, torch.Tensor] = {}
        self._held_bytes = self._total_bytes = 0
        self._written: dict[Path, list[str]] = {}

    def add(self, tensors: dict[str, torch.Tensor]) -> None:
        """They go in the same file."""
        size = sum(tensor.nbytes for tensor in tensors.values())
        if self._held and self._held_bytes + size > self._most_bytes:
            self._flush()
        self._held |= tensors
        self._held_bytes += size
        self._total_bytes += size

    def finish(self) -> None:
        """Names the files, which takes knowing how many there are."""
        self._flush()
        count = len(self._written)
        homes: dict[str, str] = {}
        for number, (file, names) in enumerate(self._written.items(), 1):
            name = "model.safetensors" if count == 1 else f"model-{number:05}-of-{count:05}.safetensors"
            file.rename(self._folder / name)
            homes |= dict.fromkeys(names, name)
        if count > 1:
            write_json(self._folder / INDEX, {"metadata": {"total_size": self._total_bytes}, "weight_map": homes})

    def _flush(self) -> None:
        file = self._folder / f"{len(self._written)}.shard"
        try:
            save_file(self._held, file, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(printable(f"cannot write the weights to {self._folder.parents[1]}: {error}")) from None
        file.chmod(self._folder.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
        self._written[file] = list(self._held)
        self._held, self._held_bytes = {}, 0
