"""The `ignore` argument of the calls that quantize a model."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

HEAD = "lm_head"
"""It may always be named: a model may lack it, and has no tensor for it when it is tied to the embedding."""


def ignored(layers: Collection[str], ignore: Iterable[str]) -> set[str]:
    """The layers that match a shell pattern, or lie inside a module that does."""
    if isinstance(ignore, str):
        raise TypeError(f"ignore is {ignore!r}; expected a list of patterns")
    found: set[str] = set()
    for pattern in ignore:
        matches = {name for name in (*layers, HEAD) if fnmatchcase(f"{name}.", f"{pattern}.*")}
        if not matches:
            raise ValueError(
                f"ignore has {pattern!r}, which matches no layer; expected a name or a pattern like '*.mlp'"
            )
        found |= matches
    return found.intersection(layers)
