"""`llama_model_quantize`, with progress in source bytes. It replaces llama.cpp's log: run it in a child."""

import ctypes
import os
import re
from pathlib import Path
from typing import Any

from steer import errors
from steer.backend import bindings
from steer.backend.bindings import llama
from steer.backend.loaded_model import count_physical_cores
from steer.backend.weights import Weights
from steer.progress import ProgressCallback

_TENSOR_LOG_LINE = re.compile(r"\[ *\d+/ *\d+\] (\S+)")


def write_quantized(
    source: str, target: str, file_type: int | None, metadata: dict[str, int | str], advance: ProgressCallback
) -> None:
    """Add `metadata` to the copy. With no `file_type`, only copy, which joins a split model into one file."""
    weights = Weights(Path(source))
    current_tensor_bytes, error_lines = 0, []

    @llama.llama_log_callback  # type: ignore[untyped-decorator]
    def handle_log(level: int, data: bytes, _: int) -> None:
        nonlocal current_tensor_bytes
        line = data.decode(errors="replace").strip()
        if level == bindings.LOG_LEVEL_ERROR:
            error_lines.append(line.split(": ", 1)[-1])
        elif (match := _TENSOR_LOG_LINE.match(line)) and match[1] in weights:  # the previous tensor is done
            advance(current_tensor_bytes)
            current_tensor_bytes = weights[match[1]].n_bytes

    params = llama.llama_model_quantize_default_params()
    params.only_copy, params.ftype = file_type is None, file_type or 0
    params.nthread, params.allow_requantize, params.max_buf_size = count_physical_cores(), True, 2**28
    params.kv_overrides = _build_overrides(metadata)
    llama.llama_log_set(handle_log, None)
    status = llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), params)
    llama.llama_log_set(ctypes.cast(0, llama.llama_log_callback), None)  # `handle_log` is about to be freed
    if status:
        _check_writable(Path(target), source)
        reason = error_lines[0] if error_lines else "it gave no reason"
        raise errors.ModelError(f"llama.cpp could not quantise {source}: {reason}")
    advance(current_tensor_bytes)


def _build_overrides(metadata: dict[str, int | str]) -> Any:
    overrides = (llama.llama_model_kv_override * (len(metadata) + 1))()  # an empty key ends the array
    for override, (key, value) in zip(overrides, metadata.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, str):
            override.tag, override.value.val_str = llama.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        else:
            override.tag, override.value.val_i64 = llama.LLAMA_KV_OVERRIDE_TYPE_INT, value
    return overrides


def _check_writable(target: Path, source: str) -> None:
    """C++ streams discard errno, so repeat a write to find out whether the disk caused a failure."""
    try:
        with target.open("ab") as file:
            file.write(bytes(2**20))
    except OSError as error:
        raise errors.LimitError(
            f"cannot write to {target.parent} while quantising {source}: {error.strerror}"
        ) from None


def get_file_type(quant: str) -> int:
    """llama.cpp's `llama_ftype` for a name such as `q4_k_m`."""
    return (
        llama.LLAMA_FTYPE_ALL_F32 if quant == "f32" else getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
    )
