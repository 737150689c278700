"""Finds a checkpoint's files, and the tensors in them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, cast

import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from blockscale._text import printable

CONFIG = "config.json"
INDEX = "model.safetensors.index.json"
COMPANIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*", "NOTICE*")
"""What a model needs beside its weights: settings, a tokenizer, its own code and its licence."""

_SECOND_COPY = "consolidated*.safetensors"
"""Mistral publishes its weights twice, under two sets of names."""


def locate(path_or_name: str | os.PathLike[str]) -> Path:
    """Returns the file or folder if it exists. Otherwise fetches a string `"owner/name"` from the Hugging Face Hub."""
    path = Path(path_or_name).expanduser()
    if path_or_name and path.exists():
        return path
    if not (isinstance(path_or_name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", path_or_name)):
        raise FileNotFoundError(
            f"{os.fspath(path_or_name)!r} does not exist; expected a folder, a file, or a model's name as owner/name"
        )
    wanted = ["*.safetensors", *COMPANIONS]
    try:
        return Path(snapshot_download(path_or_name, allow_patterns=wanted, ignore_patterns=["*/*", _SECOND_COPY]))
    except Exception as error:  # the hub passes on those of its HTTP client, which are of no common kind
        reason = printable(" ".join(str(error).split()))
        raise OSError(f"{path_or_name!r} is no folder here, and cannot be fetched from the hub: {reason}") from error


def refuse(file: Path, problem: str) -> ValueError:
    return ValueError(printable(f"{file}: {problem}"))


def read_json(file: Path) -> dict[str, Any]:
    """An absent file reads as an empty one. A dangling link does not: it stands for settings that we cannot see."""
    if not os.path.lexists(file):
        return {}
    try:
        content = json.loads(file.read_bytes())  # from bytes, so that a byte order mark is understood
    except ValueError as error:
        raise refuse(file, f"is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise refuse(file, f"holds a {type(content).__name__}; expected a JSON object")
    return content


@dataclass(frozen=True)
class Entry:
    """What a file's header says about a tensor. Types have the names of safetensors, such as `F8_E4M3`."""

    file: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    reader: Any

    def read(self) -> torch.Tensor:
        try:
            if self.dtype != "F4":
                return cast(torch.Tensor, self.reader.get_tensor(self.name))
            with safe_open(self.file, "pt") as mapped:  # safetensors 0.8 gets F4's shape right only from a mapped file
                return cast(torch.Tensor, mapped.get_tensor(self.name).view(torch.uint8).clone())
        except SafetensorError as error:
            raise self.refuse(f"cannot be read ({error})") from None

    def refuse(self, problem: str) -> ValueError:
        return refuse(self.file, f"tensor {self.name!r} {problem}")

    def describe(self) -> str:
        return f"{self.dtype} {list(self.shape)}"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: dict[str, Any]
    entries: dict[str, Entry]


@contextmanager
def open_checkpoint(path_or_name: str | os.PathLike[str]) -> Iterator[Checkpoint]:
    """Reads the headers of all its files. A file that is given alone has the settings that lie beside it."""
    path = locate(path_or_name)
    folder = path if path.is_dir() else path.parent
    homes = _read_index(folder / INDEX) if path.is_dir() else {}
    files = sorted(set(homes.values())) or (_scan(folder) if path.is_dir() else [path])
    entries: dict[str, Entry] = {}
    with ExitStack() as stack:
        for file in files:
            for entry in _entries(file, homes, stack):
                if homes.get(entry.name, file) != file:
                    continue  # a stale copy
                if entry.name in entries:
                    raise entry.refuse(f"is also in {entries[entry.name].file.name}; expected one copy, or an index")
                entries[entry.name] = entry
        for name, file in homes.items():
            if name not in entries:
                raise refuse(file, f"tensor {name!r} is missing, though {INDEX} puts it in this file")
        yield Checkpoint(folder, read_json(folder / CONFIG), entries)


def _read_index(index: Path) -> dict[str, Path]:
    """The file of each tensor. Links are followed anywhere, since a hub cache is made of them."""
    if not os.path.lexists(index):
        return {}
    names = read_json(index).get("weight_map")
    if not names or not isinstance(names, dict):
        raise refuse(index, "has no weight_map; expected one that gives each tensor's file")
    for name, file in names.items():
        if not isinstance(file, str) or PurePath(file).is_absolute() or ".." in PurePath(file).parts:
            raise refuse(index, f"tensor {name!r} is said to be in {file!r}; expected a file inside the folder")
        if not (index.parent / file).is_file():
            raise refuse(index, f"tensor {name!r} is said to be in {file!r}, which is missing")
    return {name: index.parent / file for name, file in names.items()}


def _scan(folder: Path) -> list[Path]:
    found = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves a hidden twin beside each file that it copies
    files = [file for file in found if not file.match(_SECOND_COPY)] or found
    if not files:
        raise refuse(folder, "has no .safetensors file; expected a checkpoint in that format")
    for file in files:
        if (numbered := re.search(r"-\d+(-of-(\d+)\.safetensors)$", file.name)) is not None:
            count = sum(other.name.endswith(numbered[1]) for other in files)
            if count < int(numbered[2]):
                raise refuse(file, f"is one of {int(numbered[2])} shards, but the folder has {count}")
    return files


def _entries(file: Path, homes: dict[str, Path], stack: ExitStack) -> Iterator[Entry]:
    try:
        # Not mapped: a tensor then owns its memory, which is freed with it, and outlives changes to the file.
        reader = stack.enter_context(safe_open(file, "pt", backend="pread"))
    except SafetensorError as error:
        hint = f"at {file.stat().st_size} bytes, it may be truncated, or a Git LFS pointer"
        lost = next((f". Its tensors include {name!r}" for name, home in homes.items() if home == file), "")
        raise refuse(file, f"is not a whole safetensors file ({error}); {hint}{lost}") from None
    for name in reader.offset_keys():
        header = reader.get_slice(name)
        yield Entry(file, name, header.get_dtype(), tuple(header.get_shape()), reader)
