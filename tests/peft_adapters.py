"""For each family, an adapter on every matrix that PEFT can adapt. As a script, it writes them all."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import tiny
from test_lora import generate_adapter

import steer
from steer.export import peft

FAMILIES = ("llama", "qwen2", "qwen3", "qwen3moe", "gemma3", "gpt2", "gptneox", "phi2", "lfm2")
_EXCLUDED = ("_exps", "ffn_gate_inp", "position_embd", "shortconv.conv")


def write_adapter(model, output_directory):
    """Return the adapter, whose ranks differ, and the hash of its files."""
    excluded = _EXCLUDED if "output.weight" in model.weights else (*_EXCLUDED, "token_embd")
    names = sorted(
        name
        for name, weight in model.weights.items()
        if weight.height > 1
        and not any(part in name for part in excluded)
        and (model.architecture, name) != ("gptneox", "output.weight")
    )
    adapter = generate_adapter(model, names[::2], rank=1) + generate_adapter(model, names[1::2], rank=2)
    output_directory.mkdir()
    paths = output_directory / peft.WEIGHTS_FILENAME, output_directory / peft.CONFIG_FILENAME
    peft.PeftFormat(model.weights).write_adapter(*paths, adapter)
    return adapter, hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["STEER_CACHE"] = cache_directory
        for family in FAMILIES:
            directory = Path(sys.argv[1], family)
            with steer.load(tiny.write_checkpoint(directory / "base", family)) as model:
                (directory / "hash").write_text(write_adapter(model, directory / "adapter")[1])
                np.save(directory / "tokens.npy", model.encode(tiny.TEXT))
