"""A Hugging Face checkpoint. Only JSON, templates and safetensors are read, so no code is executed."""

import json
import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from typing import Any

from steer.errors import ModelError

METADATA_FILENAMES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
WEIGHTS_FILENAME = "model.safetensors"
INDEX_FILENAME = "model.safetensors.index.json"


def contains_checkpoint(filenames: Collection[str]) -> bool:
    """Test whether the `filenames` of a directory or repository include a checkpoint."""
    return "config.json" in filenames and (WEIGHTS_FILENAME in filenames or INDEX_FILENAME in filenames)


def is_checkpoint_filename(filename: str) -> bool:
    is_shard = re.fullmatch(r"model-\d+-of-\d+\.safetensors", filename)
    return bool(is_shard) or filename in (*METADATA_FILENAMES, WEIGHTS_FILENAME, INDEX_FILENAME)


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise ModelError(f"{path} does not contain a JSON object")
    return data


def check_filename(name: object, source: object) -> str:
    """Return `name`, which `source` lists. Raises ModelError if it could resolve outside its directory."""
    if (
        not isinstance(name, str)
        or name[:1] in ("", "/")
        or ".." in PurePosixPath(name).parts
        or any(character in name for character in "\\:\0")
    ):
        raise ModelError(f"{source} lists an unsafe file name: {name!r}")
    return name


def list_weight_filenames(directory: Path) -> list[str]:
    """Return the name of the single safetensors file, or else of each shard in the index."""
    index_path = directory / INDEX_FILENAME
    if (directory / WEIGHTS_FILENAME).is_file() or not index_path.is_file():
        return [WEIGHTS_FILENAME]
    weight_map = read_json(index_path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ModelError(f"{index_path} has no weight_map")
    return sorted({check_filename(name, index_path) for name in weight_map.values()})


def list_source_files(directory: Path) -> list[Path]:
    """Return every file that the converted model depends on."""
    weight_paths = [directory / name for name in list_weight_filenames(directory)]
    for path in (*weight_paths, directory / "tokenizer.json"):
        if not path.is_file():
            hint = (
                "; pickled weights are never loaded, since they can run code"
                if path.name == WEIGHTS_FILENAME
                else ""
            )
            raise ModelError(f"{directory} has no {path.name}{hint}")
    return [*weight_paths, *(directory / name for name in METADATA_FILENAMES if (directory / name).is_file())]
