"""Rewrites peft.npz: the logits of tiny checkpoints under adapters that transformers and PEFT load.

The adapters come from steer, whose Python is the argument. The file also records their hashes, so a test
fails if steer later writes other files:
`scripts/bench/peers python tests/reference/regenerate_peft.py .venv/bin/python`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from peft import PeftModel
from regenerate import REFERENCE_DIRECTORY


def main(steer_python):
    arrays = {}
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run([steer_python, REFERENCE_DIRECTORY.parent / "peft_adapters.py", directory], check=True)
        for family_directory in sorted(Path(directory).iterdir()):
            base = transformers.AutoModelForCausalLM.from_pretrained(
                family_directory / "base", dtype=torch.float32
            )
            model = PeftModel.from_pretrained(base, family_directory / "adapter").eval()
            tokens = torch.tensor([np.load(family_directory / "tokens.npy").tolist()])
            with torch.no_grad():
                arrays[f"{family_directory.name}.logits"] = model(tokens).logits[0, -1].numpy()
            arrays[f"{family_directory.name}.hash"] = (family_directory / "hash").read_text()
    np.savez_compressed(REFERENCE_DIRECTORY / "peft.npz", **arrays)


if __name__ == "__main__":
    main(sys.argv[1])
