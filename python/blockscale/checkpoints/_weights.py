"""Gathers the tensors of each quantized weight, and checks their types and shapes. Only headers are read."""

from dataclasses import dataclass

from blockscale.checkpoints._files import Checkpoint, Entry
from blockscale.checkpoints._schemes import FLOATS, FP8, FP8_BLOCK, NVFP4, Scheme, per_matrix_shapes

_SCALES = ("weight_scale", "weight_scale_inv")
_GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
_INPUT_SCALES = ("input_scale", "input_global_scale")

_UNSUPPORTED = {
    "qweight": "integer weights, as from GPTQ or AWQ",
    "weight_g_idx": "columns that are grouped out of order",
    "pre_quant_scale": "weights whose inputs must be rescaled first",
    "svdquant_lora_a": "weights with a low-rank correction",
    "input_rotation": "weights whose inputs must be rotated first",
}
_TRANSPOSED_MODELS = ("gpt_oss", "llama4", "llama4_text")


@dataclass(frozen=True)
class Weight:
    module: str
    codes: Entry
    scales: Entry
    global_scale: Entry | None = None
    input_scale: Entry | None = None
    zero_point: Entry | None = None
    transposed: bool = False
    """Model Optimizer keeps some experts as `[E, K, N]`."""

    @property
    def entries(self) -> list[Entry]:
        parts = self.codes, self.scales, self.global_scale, self.input_scale, self.zero_point
        return [part for part in parts if part is not None]

    @property
    def in_blocks(self) -> bool:
        """gpt-oss gives each block of codes an axis of its own."""
        return self.codes.name.endswith("blocks")

    def oriented(self, entry: Entry) -> tuple[int, ...]:
        """The shape of its codes or scales, with K last."""
        shape = entry.shape
        return (shape[0], shape[2], shape[1]) if self.transposed and len(shape) == 3 else shape

    @property
    def byte_shape(self) -> tuple[int, ...]:
        """Of its codes: `[N, row bytes]` or `[E, N, row bytes]`."""
        *rows, last = self.oriented(self.codes)
        last //= 2 if self.codes.dtype == "F4" else 1  # whose header counts elements
        return (*rows[:-1], rows[-1] * last) if self.in_blocks else (*rows, last)


def find_weights(checkpoint: Checkpoint) -> list[Weight]:
    """A weight is quantized if its type says so. No codes or weight scales may be left over."""
    entries = checkpoint.entries
    for name, entry in entries.items():
        for ending, what in _UNSUPPORTED.items():
            if name.endswith(ending):
                raise entry.refuse(f"belongs to {what}; expected a floating-point scheme that runs exactly")
    weights = [weight for entry in entries.values() if (weight := _weight_of(entry, checkpoint))]
    claimed = {entry.name for weight in weights for entry in weight.entries}
    for name, entry in entries.items():
        if name not in claimed and name.endswith((*_SCALES, *_GLOBAL_SCALES, "_proj_scales")):
            raise entry.refuse("is a scale that no quantized weight uses: its weight is missing, or is not codes")
        if name not in claimed and entry.dtype.startswith(("F4", "F6", "F8")) and len(entry.shape) > 1:
            raise entry.refuse(f"is {entry.describe()}, but is not part of a weight in a known layout")
    taken = set(entries) - claimed
    for weight in weights:
        if weight.module in taken:
            raise weight.codes.refuse(f"holds {weight.module!r}, and so does another tensor; expected one copy")
        taken.add(weight.module)
    return weights


def _weight_of(codes: Entry, checkpoint: Checkpoint) -> Weight | None:
    """The weight whose codes these are, if they are codes."""
    if codes.dtype in (*FLOATS, "F64"):
        return None
    name = codes.name
    if name.endswith(("_blocks", ".blocks")) and len(codes.shape) > 2:
        stem = name.removesuffix("blocks")
        return _gather(stem[:-1], codes, stem, ("scales",), checkpoint)
    if name.endswith((".weight", ".weight_packed")):
        module = name.rpartition(".")[0]
        return _gather(module, codes, f"{module}.", (*_SCALES, "scale"), checkpoint)
    if name.endswith("_proj") and len(codes.shape) == 3:
        return _gather(name, codes, f"{name}_", _SCALES[:1], checkpoint, transposed=True)
    return None


def _gather(
    module: str, codes: Entry, stem: str, scale_names: tuple[str, ...], checkpoint: Checkpoint, transposed: bool = False
) -> Weight:
    def sibling(*names: str) -> Entry | None:
        return next(filter(None, (checkpoint.entries.get(stem + name) for name in names)), None)

    if codes.dtype not in ("U8", "I8", "F4", "F8_E4M3") or (transposed and codes.dtype == "F4"):
        raise codes.refuse(f"is {codes.describe()}; expected E4M3, or FP4 or FP6 codes packed in bytes")
    if (scales := sibling(*scale_names)) is None:
        raise codes.refuse(f"is {codes.describe()}, but its scale {stem + scale_names[0]!r} is missing")
    others = sibling(*_GLOBAL_SCALES), sibling(*_INPUT_SCALES), sibling("weight_zero_point")
    weight = Weight(module, codes, scales, *others, transposed)
    if len(codes.shape) < 2 or len(weight.byte_shape) > 3:
        raise codes.refuse(f"is {codes.describe()}; expected a matrix, or one for each expert")
    return weight


def choose_scheme(weight: Weight, allowed: tuple[Scheme, ...], model_type: object) -> Scheme:
    """The first of `allowed` that the weight's tensors fit."""
    codes, scales = weight.codes, weight.scales
    if not allowed:
        raise codes.refuse(f"is {codes.describe()}, but the settings say that it is not quantized")
    misfits = {scheme: _misfit(weight, scheme) for scheme in allowed}
    scheme = next((scheme for scheme, misfit in misfits.items() if misfit is None), None)
    if scheme is None:
        expected = "; ".join(f"{scheme.format} needs {misfit}" for scheme, misfit in misfits.items())
        hint = "; MXFP6 needs settings that name its kind" if codes.dtype == "U8" and len(allowed) > 2 else ""
        problem = f"is {scales.describe()}, which disagrees with {codes.name!r}, {codes.describe()}"
        raise scales.refuse(f"{problem}: {expected}{hint}")
    if weight.transposed and scheme in (FP8, FP8_BLOCK) and model_type not in _TRANSPOSED_MODELS:  # no block shows K
        raise codes.refuse(f"may be [E, K, N] or [E, N, K] in a model of type {model_type!r}")
    if weight.transposed and len(scales.shape) > 3:
        raise scales.refuse(f"is {scales.describe()}; expected at most 3 dimensions, transposed like its codes")
    if scheme is NVFP4 and weight.global_scale is None:
        name = "weight_global_scale" if codes.name.endswith("packed") else "weight_scale_2"
        raise codes.refuse(f"is nvfp4, but its global scale {scales.name.replace('weight_scale', name)!r} is missing")
    if scheme.format.startswith("fp8") and weight.global_scale is not None:
        raise weight.global_scale.refuse(f"is a second scale; expected none in {scheme.format}")
    for factor in filter(None, (weight.global_scale, weight.input_scale)):
        if factor.dtype not in FLOATS or factor.shape not in per_matrix_shapes(weight.byte_shape):
            raise factor.refuse(f"is {factor.describe()}; expected one float, or one for each expert")
    return scheme


def _misfit(weight: Weight, scheme: Scheme) -> str | None:
    """What the scheme needs that the weight lacks."""
    *rows, row_bytes = weight.byte_shape
    k, spare_bits = divmod(row_bytes * 8, scheme.bits)
    if weight.codes.dtype not in scheme.code_types:
        return f"{scheme.code_types[0]} codes"
    if spare_bits or k % scheme.k_multiple:
        return f"a K that is a multiple of {scheme.k_multiple}"
    shapes = scheme.scale_shapes((*rows, k))
    if weight.scales.dtype not in scheme.scale_types or weight.oriented(weight.scales) not in shapes:
        shape = (
            f"{list(shapes[0])}{', transposed' * weight.transposed}" if scheme.block else "for the tensor or each row"
        )
        return f"{scheme.scale_types[0]} scales {shape}"
    return None
