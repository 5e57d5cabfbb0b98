"""Native work that could abort, or that cannot be interrupted, done in a child process.

llama.cpp answers inconsistent metadata with `abort()`, in more places than can be listed. So a file
first runs once in a child, and only a file that survives is loaded here.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from steer import errors, files, progress
from steer.backend.bindings import LIBRARY_PATH
from steer.backend.loaded_model import LoadedModel
from steer.backend.quantizer import write_quantized
from steer.backend.weights import find_shards
from steer.engine.self_check import SELF_CHECK_VERSION, run_self_check
from steer.graph.layout import GraphLayout
from steer.progress import ProgressCallback

_SAMPLE_TEXT = "It's 42, naïve\n 世界!"
_MIN_REPORTED_BYTES = 2**30  # a smaller file is checked in a few seconds
_MESSAGE_PREFIX = "steer-message "  # distinguishes the child's JSON lines from native output


def validate_model_file(path: Path, *, threads: int | None = None) -> GraphLayout:
    """Raise unless the file loads and runs. The self-check's result is kept until the file changes."""
    key = files.compute_fingerprint([*find_shards(path), LIBRARY_PATH], SELF_CHECK_VERSION)
    record_path = files.get_cache_directory() / "layouts" / f"{key}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):  # a missing or damaged record
        return GraphLayout.from_json(record_path.read_text())
    is_large = sum(shard.stat().st_size for shard in find_shards(path)) > _MIN_REPORTED_BYTES
    with progress.track_task(f"checking {path.name}") if is_large else contextlib.nullcontext():
        try:
            record = run_in_subprocess(check_file, f"loading {path}", str(path), threads, True)
        except errors.ModelError:  # some graphs abort, or are wrong, only when sequences share a batch
            record = run_in_subprocess(check_file, f"loading {path}", str(path), threads, False)
    files.write_cache_record(record_path, record.encode())
    return GraphLayout.from_json(record)


def run_in_subprocess(
    task: Callable[..., Any],
    description: str,
    *arguments: Any,
    advance: ProgressCallback = lambda steps: None,
) -> Any:
    """Run `task`, a function of this module, in a child process, and return or raise what it does."""
    command = [sys.executable, "-P", "-m", __name__, task.__name__]
    search_path = os.pathsep.join([str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": search_path.rstrip(os.pathsep), "GGML_NO_BACKTRACE": "1"}
    message, last_line = {}, ""
    with subprocess.Popen(
        command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdin and process.stdout
        try:
            with contextlib.suppress(BrokenPipeError):  # the exit status reports a child that failed to start
                process.stdin.write(json.dumps(arguments).encode() + b"\n")
                process.stdin.flush()
            for data in process.stdout:
                line = data.decode(errors="replace").strip()
                if line.startswith(_MESSAGE_PREFIX):
                    message = json.loads(line.removeprefix(_MESSAGE_PREFIX))
                    advance(message.get("steps", 0))
                elif line:
                    last_line = line
            process.wait()
        finally:
            process.kill()
            process.wait()
    if process.returncode == 0:
        if "error" in message:
            raise getattr(errors, message["error"])(message["message"])
        return message["value"]
    reason = re.sub(r"^\S+:\d+: |^what\(\):\s*", "", last_line) or f"status {process.returncode}"
    raise errors.ModelError(
        f"llama.cpp died while {description}; the file is inconsistent or too large ({reason})"
    )


def check_file(path: str, threads: int | None, share_batches: bool) -> str:
    model = LoadedModel(Path(path), threads=threads, gpu_layers=0, repack=False, check_memory=False)
    tokenizer = model.tokenizer
    with contextlib.suppress(errors.InputError):
        tokenizer.encode(_SAMPLE_TEXT)
    for token in (tokenizer.bos, tokenizer.eos):
        if token >= 0:
            tokenizer.get_piece(token)
    return run_self_check(model, share_batches=share_batches).to_json()


def encode_texts(path: str, texts: list[str]) -> list[list[int]]:
    model = LoadedModel(Path(path), gpu_layers=0, repack=False)
    return [model.tokenizer.encode(text) for text in texts]


def quantize_file(source: str, target: str, file_type: int | None, metadata: dict[str, int | str]) -> None:
    write_quantized(source, target, file_type, metadata, lambda steps: _send_message(steps=steps))


def _send_message(**fields: Any) -> None:
    print(f"\n{_MESSAGE_PREFIX}{json.dumps(fields)}", flush=True)


def _exit_with_parent() -> None:
    """The parent holds standard input open, so it closes when the parent ends, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    task_arguments = json.loads(sys.stdin.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _send_message(value=globals()[sys.argv[1]](*task_arguments))
    except errors.SteerError as error:
        _send_message(error=type(error).__name__, message=str(error))
