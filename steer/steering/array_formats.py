"""Vectors that other tools save as `.npy` or `.safetensors`. Neither format records a layer numbering."""

import os
import pickletools
import re
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
lazy import ml_dtypes
lazy import safetensors

from steer import files, model_files
from steer.arrays import Array
from steer.errors import InputError
from steer.files import PathLike

EMBEDDING_LAYER = -1  # the input to block 0
ASSUMED_NUMBERING = "assumed_numbering"  # a key of `about`: only a model's depth can confirm the layers
_TENSOR_NAME = re.compile(
    r"(?:(?:model\.|transformer\.)?(?P<prefix>layers?|blocks?|blk|h|l|directions?|vectors?|hidden_states?)[._-]?)?"
    r"(?P<index>[0-9]{1,4})(?P<suffix>\.hook_resid_pre|\.hook_resid_post)?",
    re.IGNORECASE,
)

type VectorFields = tuple[dict[int, Array], dict[str, Any]]  # directions, and other fields of the vector


def split_first_layer(spec: PathLike) -> tuple[PathLike, int | None]:
    """Parse `FILE[@LAYER]` or `FILE@embed`. A file's own name may end in the same way."""
    match = re.fullmatch(r"(?s)(.+)@(embed|[0-9]{1,4})", os.fspath(spec))
    if not match or files.expand_home(spec).exists():
        return spec, None
    return match[1], EMBEDDING_LAYER if match[2] == "embed" else int(match[2])


def is_array_path(spec: PathLike) -> bool:
    """Test the name only, since the file need not exist."""
    return Path(split_first_layer(spec)[0]).suffix.lower() in (".npy", ".safetensors")


def read_array_vector(path: Path, first_layer: int | None) -> VectorFields | None:
    """The vector in `path`, or None if it is in neither format. A pickle raises `InputError`."""
    try:
        with path.open("rb") as file:
            magic = file.read(6)
        if magic.startswith(b"GGUF"):
            return None
        if magic == np.lib.format.MAGIC_PREFIX:
            return _number_rows(path, _read_npy(path), first_layer)
        if model_files.is_safetensors(path):
            return _number_tensors(path, _read_safetensors(path), first_layer)
        if _is_pickle(path):
            raise _build_pickle_error(path)
    except InputError:
        raise
    except (OSError, ValueError, EOFError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is a damaged or truncated array file ({error})") from None
    return None


def _is_pickle(path: Path) -> bool:
    """Test for `torch.save`'s zip archive or a complete opcode stream. Nothing is unpickled."""
    with suppress(ValueError, zipfile.BadZipFile), path.open("rb") as file:
        if file.read(2) == b"PK":
            with zipfile.ZipFile(file) as archive:
                return any(name.endswith(".pkl") for name in archive.namelist())
        file.seek(0)
        if re.match(rb"\x80[\x02-\x05]", file.read(2)):
            return True
        file.seek(0)
        return sum(1 for _ in pickletools.genops(file)) > 1
    return False


def _build_pickle_error(path: Path) -> InputError:
    return InputError(
        f"{path} is a pickle, which can run arbitrary code when it is loaded. Convert it where PyTorch is "
        "installed: numpy.save('v.npy', torch.load(FILE, map_location='cpu', weights_only=True).float()"
        ".numpy()), or save a tensor per layer, named layer.K, with safetensors"
    )


def _read_npy(path: Path) -> Array:
    with path.open("rb") as file:
        is_version_1 = np.lib.format.read_magic(file) == (1, 0)
        read_header = (
            np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        )
        *_, dtype = read_header(file)
    if dtype.hasobject:
        raise _build_pickle_error(path)
    if dtype.kind != "f":
        raise InputError(f"{path} holds {dtype} values, not floats")
    return np.load(path, mmap_mode="r")  # mapping checks the declared shape against the file's size


def _read_safetensors(path: Path) -> dict[str, Array]:
    dtypes = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
    tensors = {}
    for name, tensor in safetensors.deserialize(path.read_bytes()):
        if tensor["dtype"] not in dtypes:
            raise InputError(f"{path} holds {name} as {tensor['dtype']}, not as floats")
        tensors[name] = (
            np.frombuffer(tensor["data"], dtypes[tensor["dtype"]]).reshape(tensor["shape"]).astype(float)
        )
    return tensors


def _number_rows(path: Path, array: Array, first_layer: int | None) -> VectorFields:
    rows = np.atleast_2d(array.squeeze())
    if rows.ndim > 2 or not rows.size:
        raise InputError(f"{path} has shape {array.shape}, and a vector is (width) or (layer, width)")
    if first_layer is None and len(rows) == 1:
        raise InputError(
            f"{path} holds one direction and no layer; write {path}@LAYER, with the zero-based block to "
            "whose output it is added"
        )
    directions = {layer: row for layer, row in enumerate(rows, first_layer or 0) if layer != EMBEDDING_LAYER}
    if first_layer is None:
        return directions, {"n_layers": len(rows), "about": {ASSUMED_NUMBERING: True}}
    return directions, {"n_layers": len(rows) - 1 or None} if first_layer == EMBEDDING_LAYER else {}


def _number_tensors(path: Path, tensors: Mapping[str, Array], first_layer: int | None) -> VectorFields:
    if len(tensors) == 1:
        [(name, tensor)] = tensors.items()
        if not _TENSOR_NAME.fullmatch(name):
            return _number_rows(path, tensor, first_layer)
    if first_layer not in (None, EMBEDDING_LAYER):
        raise InputError(
            f"{path} names the layer of each tensor, so it takes no first layer; remove @{first_layer}"
        )
    directions = {}
    for name, tensor in sorted(tensors.items()):
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise InputError(
                f"{path} holds the tensor {name!r:.80}, which names no residual layer; "
                "save one matrix, or a tensor per layer named layer.K"
            )
        is_block_input = (
            first_layer == EMBEDDING_LAYER
            or match["suffix"] == ".hook_resid_pre"
            or (match["prefix"] or "").lower().startswith("hidden")
        )
        if (layer := int(match["index"]) - is_block_input) in directions:
            raise InputError(f"{path} holds two tensors for layer {layer}; the second is {name}")
        if layer != EMBEDDING_LAYER:
            directions[layer] = tensor.squeeze()
    return directions, {}
