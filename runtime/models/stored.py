"""Finds the tensors that hold one weight in a checkpoint's files, and checks them. No torch."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from runtime.errors import BootError
from runtime.models.scheme import Encoding, unsupported
from runtime.models.source import CONFIG, Source

# safetensors' name for a dtype: torch's name
FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
ITEM_BYTES = {"BF16": 2, "F16": 2, "F32": 4, "I32": 4, "I8": 1, "F8_E4M3": 1}
FETCH_AGAIN = "download or copy the checkpoint again"

# Appended to a weight's name or key.
PACKED, SCALES, OFFSETS = "_packed", "_scale", "_zero_point"
_SCALE_NAMES = SCALES, "_scale_inv"  # despite its name, the second multiplies too
_PER_WORD = {"int4": 8, "int8": 4}
# A bias is a tensor in its own right. The others say how to round activations or the cache,
# which we keep as they are, or repeat a shape.
_HARMLESS = (
    ".bias",
    ".weight_shape",
    ".input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    ".k_scale",
    ".v_scale",
    "activation_scale",
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    name: str
    dtype: str  # as safetensors spells it
    shape: Shape


class Inventory:
    """Of a checkpoint's files. Each is fetched, and its header read, at most once."""

    def __init__(self, source: Source, files: Mapping[str, str]) -> None:
        self._source = source
        self._files = files  # by tensor
        self._headers: dict[str, dict[str, StoredTensor]] = {}
        self._children = defaultdict(list)
        for name in files:
            self._children[name.rpartition(".")[0]].append(name)

    def is_quantised(self, name: str) -> bool:
        return any(name + part in self._files for part in (PACKED, *_SCALE_NAMES))

    def fetch(self, names: Collection[str]) -> None:
        needed = sorted({self._files[each] for name in names for each in self._related(name)})
        self._source.fetch(needed)
        self._headers = {file: read_header(self._source.folder / file) for file in needed}

    def refuse_other_biases(self, names: Collection[str]) -> None:
        """`names` are all that will be read."""
        biases = {name.removesuffix("weight") + "bias" for name in names}
        if others := sorted((biases & self._files.keys()).difference(names)):
            raise BootError(
                f"{self._source.folder} holds the tensor {others[0]}, but {CONFIG} implies no such "
                "bias; use the config that came with these weights"
            )

    def plain(self, name: str, shape: Shape) -> StoredTensor:
        self._refuse_others(name, {name})
        return self._checked(name, FLOATS, shape)

    def quantised(self, name: str, shape: Shape, encoding: Encoding) -> dict[str, StoredTensor]:
        """The values under "", and the others under `SCALES` and `OFFSETS`."""
        packed = name + PACKED in self._files and encoding.element != "fp8"
        values = name + PACKED if packed else name
        scales = next((name + end for end in _SCALE_NAMES if name + end in self._files), None)
        self._refuse_others(name, {values, scales, name + OFFSETS})
        *experts, rows, columns = shape
        run = _PER_WORD[encoding.element] if packed and encoding.offsets else encoding.rows or 1
        if experts and "gate_up_proj" in name and (rows // 2) % run:
            raise unsupported(f"{name}, whose scales or zero points lie across gate and up,")
        blocks = _blocks(rows, encoding.rows), _blocks(columns, encoding.group)
        if packed:
            dtype, shape = "I32", (*experts, rows, _blocks(columns, _PER_WORD[encoding.element]))
        else:
            dtype = "F8_E4M3" if encoding.element == "fp8" else "I8"
        parts = {
            "": self._checked(values, [dtype], shape),
            SCALES: self._checked(scales or name + SCALES, FLOATS, (*experts, *blocks), loose=True),
        }
        if encoding.offsets:
            dtype = "I8"
            if packed and encoding.rows == 1:  # these are packed along the rows
                dtype, blocks = "I32", (_blocks(rows, _PER_WORD[encoding.element]), blocks[1])
            parts[OFFSETS] = self._checked(name + OFFSETS, [dtype], (*experts, *blocks), loose=True)
        elif name + OFFSETS in self._files:
            _check_zeros(self._find(name + OFFSETS))
        return parts

    def _related(self, name: str) -> list[str]:
        """The stored tensors that bear on the weight `name`: for `weight`, all of its module."""
        module, _, leaf = name.rpartition(".")
        return [
            each
            for each in self._children.get(module, ())
            if (leaf == "weight" or each == name or each.startswith(f"{name}_"))
            and (each == name or not each.endswith(_HARMLESS))
        ]

    def _refuse_others(self, name: str, read: set[str | None]) -> None:
        if others := [each for each in self._related(name) if each not in read]:
            raise unsupported(
                f"the tensor {others[0]} in {self._source.folder}, which would change a weight in "
                f"a way that {CONFIG} does not describe,"
            )

    def _find(self, name: str) -> StoredTensor:
        if (tensor := self._headers.get(self._files.get(name, ""), {}).get(name)) is None:
            raise BootError(
                f"{self._source.folder} lacks the tensor {name}, which its {CONFIG} calls for; "
                f"{FETCH_AGAIN}"
            )
        return tensor

    def _checked(
        self, name: str, dtypes: Mapping[str, str] | list[str], shape: Shape, loose: bool = False
    ) -> StoredTensor:
        """`loose` lets trailing axes of length 1 be left out."""
        tensor = self._find(name)
        if tensor.dtype not in dtypes:
            raise BootError(
                f"the tensor {name} in {tensor.file} is {tensor.dtype} but {CONFIG} implies "
                f"{' or '.join(dtypes)}; use the config that came with these weights"
            )
        cut_short = tensor.shape == shape[: len(tensor.shape)] and prod(tensor.shape) == prod(shape)
        if tensor.shape != shape and not (loose and cut_short):
            raise BootError(
                f"the tensor {name} in {tensor.file} has shape {list(tensor.shape)} but "
                f"{CONFIG} implies {list(shape)}; use the config that came with these weights"
            )
        return tensor


def described_parts(
    file: Path, key: str, shape: Shape, encoding: Encoding, dtype: str
) -> dict[str, StoredTensor]:
    """Like `Inventory.quantised`, in size at least, where there are no files to look at."""
    *experts, rows, columns = shape
    blocks = (*experts, _blocks(rows, encoding.rows), _blocks(columns, encoding.group))
    width = _blocks(columns, 2) if encoding.element == "int4" else columns
    parts = {"": ("I8", (*experts, rows, width)), SCALES: (dtype, blocks)}
    if encoding.offsets:
        parts[OFFSETS] = "I8", blocks
    return {end: StoredTensor(file, key + end, *part) for end, part in parts.items()}


def read_header(file: Path) -> dict[str, StoredTensor]:
    if not file.is_file():
        raise BootError(f"the shard {file} is missing; {FETCH_AGAIN}")
    try:
        with safe_open(file, framework="numpy") as opened:
            names = opened.keys()
            views = {name: opened.get_slice(name) for name in names}
            return {
                name: StoredTensor(file, name, view.get_dtype(), tuple(view.get_shape()))
                for name, view in views.items()
            }
    except SafetensorError as error:
        raise BootError(
            f"{file} is truncated, damaged or a Git LFS pointer ({error}); {FETCH_AGAIN}"
        ) from None
    except OSError as error:
        raise BootError(f"cannot read {file} ({error}); check its permissions") from None


def _blocks(length: int, block: int | None) -> int:
    return -(-length // (block or length))


def _check_zeros(offsets: StoredTensor) -> None:
    """Early releases of compressed-tensors saved zero points for symmetric weights too."""
    with safe_open(offsets.file, framework="numpy") as opened:
        if offsets.dtype != "I8" or opened.get_tensor(offsets.name).any():
            raise BootError(
                f"{offsets.file} holds zero points in {offsets.name}, but {CONFIG} calls the "
                "weights symmetric; use the config that came with these weights"
            )
