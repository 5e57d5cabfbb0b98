"""The parts of ggml that llama-cpp-python does not bind, and the guard around each native call."""

import ctypes
import functools
import itertools
import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from steer.arrays import Array
from steer.errors import ModelError, UnsupportedError

llama: Any = llama_cpp.llama_cpp
VERSION = llama_cpp.__version__
LIBRARY_PATH = Path(llama._lib._name)
F32, F16, BF16 = 0, 1, 30  # ggml_type
LOG_LEVEL_ERROR = 4  # the bindings' table of levels is out of date


class GgmlTensor(ctypes.Structure):
    """`ggml_tensor`."""

    _fields_ = (
        ("type", ctypes.c_int),
        ("buffer", ctypes.c_void_p),
        ("ne", ctypes.c_int64 * 4),
        ("nb", ctypes.c_size_t * 4),
        ("op", ctypes.c_int),
        ("op_params", ctypes.c_int32 * 16),
        ("flags", ctypes.c_int32),
        ("src", ctypes.c_void_p * 10),
        ("view_src", ctypes.c_void_p),
        ("view_offs", ctypes.c_size_t),
        ("data", ctypes.c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", ctypes.c_void_p),
        ("padding", ctypes.c_char * 8),
    )


class TypeTraits(ctypes.Structure):
    """`ggml_type_traits`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class GgufParams(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class DeviceProperties(ctypes.Structure):
    """`ggml_backend_dev_props`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("memory_free", ctypes.c_size_t),
        ("memory_total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("device_id", ctypes.c_char_p),
        ("caps", ctypes.c_bool * 5),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


_POINTER, _INT64, _SIZE = ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # result, then arguments
    "ggml_add": (_POINTER, _POINTER, _POINTER, _POINTER),
    "ggml_backend_alloc_ctx_tensors": (_POINTER, _POINTER, _POINTER),
    "ggml_backend_buffer_free": (None, _POINTER),
    "ggml_backend_dev_backend_reg": (_POINTER, _POINTER),
    "ggml_backend_dev_count": (_SIZE,),
    "ggml_backend_dev_get": (_POINTER, _SIZE),
    "ggml_backend_dev_get_props": (None, _POINTER, ctypes.POINTER(DeviceProperties)),
    "ggml_backend_dev_init": (_POINTER, _POINTER, ctypes.c_char_p),
    "ggml_backend_dev_name": (ctypes.c_char_p, _POINTER),
    "ggml_backend_dev_supports_op": (ctypes.c_bool, _POINTER, _POINTER),
    "ggml_backend_dev_type": (ctypes.c_int, _POINTER),
    "ggml_backend_free": (None, _POINTER),
    "ggml_backend_graph_compute": (ctypes.c_int, _POINTER, _POINTER),
    "ggml_backend_load": (_POINTER, ctypes.c_char_p),
    "ggml_backend_reg_by_name": (_POINTER, ctypes.c_char_p),
    "ggml_backend_reg_dev_count": (_SIZE, _POINTER),
    "ggml_backend_reg_dev_get": (_POINTER, _POINTER, _SIZE),
    "ggml_backend_reg_get_proc_address": (_POINTER, _POINTER, ctypes.c_char_p),
    "ggml_backend_reg_name": (ctypes.c_char_p, _POINTER),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_backend_tensor_set": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_build_forward_expand": (None, _POINTER, _POINTER),
    "ggml_cpu_fp16_to_fp32": (None, _POINTER, _POINTER, _INT64),
    "ggml_free": (None, _POINTER),
    "ggml_get_type_traits": (ctypes.POINTER(TypeTraits), ctypes.c_int),
    "ggml_graph_compute_with_ctx": (ctypes.c_int, _POINTER, _POINTER, ctypes.c_int),
    "ggml_init": (_POINTER, InitParams),
    "ggml_is_contiguous": (ctypes.c_bool, _POINTER),
    "ggml_map_custom1": (_POINTER, _POINTER, _POINTER, _POINTER, ctypes.c_int, _POINTER),
    "ggml_mul_mat": (_POINTER, _POINTER, _POINTER, _POINTER),
    "ggml_new_graph": (_POINTER, _POINTER),
    "ggml_new_tensor_2d": (_POINTER, _POINTER, ctypes.c_int, _INT64, _INT64),
    "ggml_op_desc": (ctypes.c_char_p, _POINTER),
    "ggml_op_name": (ctypes.c_char_p, ctypes.c_int),
    "ggml_quantize_chunk": (_SIZE, ctypes.c_int, _POINTER, _POINTER, _INT64, _INT64, _INT64, _POINTER),
    "ggml_quantize_requires_imatrix": (ctypes.c_bool, ctypes.c_int),
    "ggml_set_abort_callback": (_POINTER, _POINTER),
    "ggml_set_name": (_POINTER, _POINTER, ctypes.c_char_p),
    "gguf_free": (None, _POINTER),
    "gguf_get_data_offset": (_SIZE, _POINTER),
    "gguf_get_key": (ctypes.c_char_p, _POINTER, _INT64),
    "gguf_get_kv_type": (ctypes.c_int, _POINTER, _INT64),
    "gguf_get_n_kv": (_INT64, _POINTER),
    "gguf_get_n_tensors": (_INT64, _POINTER),
    "gguf_get_tensor_name": (ctypes.c_char_p, _POINTER, _INT64),
    "gguf_get_tensor_ne": (ctypes.POINTER(_INT64), _POINTER, _INT64),
    "gguf_get_tensor_offset": (_SIZE, _POINTER, _INT64),
    "gguf_get_tensor_size": (_SIZE, _POINTER, _INT64),
    "gguf_get_tensor_type": (ctypes.c_int, _POINTER, _INT64),
    "gguf_get_val_data": (_POINTER, _POINTER, _INT64),
    "gguf_get_val_str": (ctypes.c_char_p, _POINTER, _INT64),
    "gguf_init_from_file": (_POINTER, ctypes.c_char_p, GgufParams),
}


class _GgmlLibrary:
    """Looks each function up in whichever of the libraries beside libllama exports it."""

    def __getattr__(self, name: str) -> Any:
        libraries = [llama._lib, *(ctypes.CDLL(str(dll)) for dll in Path(llama._base_path).glob("ggml*.dll"))]
        for library in libraries:
            if hasattr(library, name):
                function = ctypes.CFUNCTYPE(*_SIGNATURES[name])((name, library))
                setattr(self, name, function)
                return function
        raise AttributeError(name)


ggml = _GgmlLibrary()
_error_lines: deque[str] = deque(maxlen=8)
_captured_log: ContextVar[list[bytes] | None] = ContextVar("captured_log", default=None)


@llama.llama_log_callback  # type: ignore[untyped-decorator]
def _record_log_line(level: int, text: bytes, _: int) -> None:
    if level == LOG_LEVEL_ERROR:
        _error_lines.append(text.decode(errors="replace").strip())
    elif (lines := _captured_log.get()) is not None:
        lines.append(text)


@contextmanager
def capture_log() -> Iterator[list[bytes]]:
    """Yield a list that fills with what llama.cpp logs on this thread, other than errors."""
    lines: list[bytes] = []
    with _captured_log.set(lines):
        yield lines


def has_allocation_error() -> bool:
    """Whether the last guarded call logged that it could not allocate a buffer."""
    return any(" to allocate " in line for line in _error_lines)


def get_native_error() -> str:
    """What llama.cpp first logged as an error during the last guarded call."""
    return _error_lines[0].split(": ", 1)[-1] if _error_lines else "it gave no reason"


@functools.cache
def initialize_backend() -> None:
    """Take over llama.cpp's log, and check that its structures are laid out as declared above."""
    llama.llama_log_set(_record_log_line, None)
    llama.llama_backend_init()
    check_tensor_layout(GgmlTensor)


def check_tensor_layout(layout: type[ctypes.Structure]) -> None:
    context = ggml.ggml_init(InitParams(1 << 14, None, True))
    try:
        first, second = (ggml.ggml_new_tensor_2d(context, F16, 3, 5) for _ in range(2))
        node = layout.from_address(ggml.ggml_set_name(ggml.ggml_add(context, first, second), b"layout"))
        actual = (node.type, node.ne[:], node.nb[:2], node.src[:2], node.name)
    finally:
        ggml.ggml_free(context)
    f16_traits = get_type_traits(F16)
    has_expected_traits = (f16_traits.block, f16_traits.block_bytes, f16_traits.quantized) == (1, 2, False)
    if not has_expected_traits or actual != (F16, [3, 5, 1, 1], [2, 6], [first, second], b"layout"):
        raise ModelError("this llama.cpp lays out its tensors differently; install llama-cpp-python 0.3.38")


@contextmanager
def guard_native_call() -> Iterator[list[int]]:
    """Defer Ctrl-C until a native call returns, since ctypes swallows what a callback raises.

    The yielded list fills when SIGINT arrives, so that a callback can end the call early.
    """
    _error_lines.clear()
    pending_signals: list[int] = []
    if threading.current_thread() is not threading.main_thread() or not signal.getsignal(signal.SIGINT):
        yield pending_signals
        return
    previous = signal.signal(signal.SIGINT, lambda number, frame: pending_signals.append(number))
    try:
        yield pending_signals
    finally:
        signal.signal(signal.SIGINT, previous)
        if pending_signals and callable(previous):
            previous(signal.SIGINT, None)


@functools.cache
def find_op_code(name: str) -> int:
    """The `ggml_op` that is called `name`, which must exist. The codes change between versions."""
    return next(code for code in itertools.count() if ggml.ggml_op_name(code).decode() == name)


@functools.cache
def get_type_traits(ggml_type: int) -> TypeTraits:
    return ggml.ggml_get_type_traits(ggml_type).contents


def dequantize_rows(raw: Array, ggml_type: int, out: Array) -> Array:
    """Dequantise contiguous bytes into `out`."""
    convert = (
        ggml.ggml_cpu_fp16_to_fp32 if ggml_type == F16 else get_type_traits(ggml_type).to_float
    )  # the first is vectorised
    if not convert:
        raise UnsupportedError(f"cannot read weights of type {get_type_traits(ggml_type).name.decode()}")
    convert(raw.ctypes.data, out.ctypes.data, out.size)
    return out


def pack_rows(rows: Array, ggml_type: int) -> Array:
    """The bytes of (row, width) float32 numbers as `ggml_type`, quantised with no importance matrix."""
    packed, importance = np.empty(rows.nbytes, np.uint8), np.ones(rows.shape[1], np.float32)
    weighting = importance.ctypes.data if ggml.ggml_quantize_requires_imatrix(ggml_type) else None
    size = ggml.ggml_quantize_chunk(
        ggml_type, rows.ctypes.data, packed.ctypes.data, 0, *rows.shape, weighting
    )
    return packed[:size]


def round_to_type(rows: Array, ggml_type: int) -> Array:
    """(row, width) float32 numbers after they are stored as `ggml_type` and read back."""
    if ggml_type == F32:
        return rows
    return dequantize_rows(pack_rows(rows, ggml_type), ggml_type, np.empty_like(rows))
