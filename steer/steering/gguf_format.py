"""llama.cpp's control vector file: one float32 tensor `direction.k` for each layer k from 1 up."""

import json
import re
from collections.abc import Mapping
from contextlib import closing
from typing import Any

lazy import gguf

from steer import files
from steer.arrays import Array, CheckedWriteArray
from steer.errors import InputError
from steer.files import PathLike

FORMAT = 1  # of the `steer.about` key, which other readers ignore


def write_vector(
    path: PathLike, directions: Mapping[int, Array], model_hint: str, metadata: dict[str, Any]
) -> None:
    with (
        files.write_atomically(path) as temporary_path,
        closing(gguf.GGUFWriter(temporary_path, "controlvector")) as writer,
    ):
        writer.add_string("controlvector.model_hint", model_hint)
        writer.add_uint32("controlvector.layer_count", len(directions))
        writer.add_uint32("steer.format", FORMAT)
        writer.add_string("steer.about", json.dumps(metadata))
        for layer, direction in directions.items():
            writer.add_tensor(f"direction.{layer}", direction.view(CheckedWriteArray))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_vector(path: PathLike) -> tuple[dict[int, Array], str, dict[str, Any]]:
    """What `write_vector` takes. ggml's own parser is not used, because a damaged file can abort it."""
    path = files.check_input_path(path, "control vector")
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise InputError(
                    f"{path} is {'not a GGUF file or a float array' if file.tell() else 'empty'}"
                )
        reader = gguf.GGUFReader(path)
        keys = ("general.architecture", "controlvector.model_hint", "steer.format", "steer.about")
        file_kind, model_hint, version, metadata = (
            field and field.contents() for field in map(reader.get_field, keys)
        )
        if (version or 0) > FORMAT:
            raise InputError(f"{path} has format {version}, from a newer release of steer")
        directions = {}
        for tensor in reader.tensors:
            if not (match := re.fullmatch(r"direction\.(\d+)", tensor.name)):
                raise InputError(
                    f"{path} is not a control vector: it is a {file_kind} file that holds {tensor.name}"
                )
            if tensor.data.dtype.kind != "f":
                raise InputError(f"{path} does not hold {tensor.name} as floats")
            directions[int(match[1])] = tensor.data
        stored = json.loads(metadata or "{}")
        return (
            directions,
            str(model_hint or "unknown"),
            {key: stored[key] for key in ("n_layers", "about") if stored},
        )
    except InputError:
        raise
    except (OSError, ValueError, TypeError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is a damaged or truncated control vector ({error})") from None
