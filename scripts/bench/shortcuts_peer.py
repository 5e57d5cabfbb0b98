"""The transformers side of `shortcuts.py choice`. It runs in the peers' environment."""

import json
import sys
from pathlib import Path

from peer_jobs import get_blocks, load_model, time_function
lazy import torch


def score_choices(network, prompts, answers, settings, positions):
    """A batch of all the questions for each setting, with the LM head on the last position only."""
    length = max(map(len, prompts))
    tokens = torch.tensor([[0] * (length - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    position_ids, start = (mask.cumsum(1) - 1).clamp(min=0), -1 if positions == "reply" else 0

    def score_setting(layer, direction):
        def add_direction(module, inputs, output):
            output[:, start:] += torch.tensor(direction, dtype=output.dtype)

        with get_blocks(network)[layer].register_forward_hook(add_direction):
            output = network(
                tokens, attention_mask=mask, position_ids=position_ids, logits_to_keep=1, use_cache=False
            )
        return output.logits[:, -1].float().gather(1, torch.tensor(answers)).softmax(-1)[:, 0].tolist()

    return time_function(lambda: [score_setting(*setting) for setting in settings])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    request = json.loads(Path(sys.argv[1]).read_text())
    _, network = load_model(request.pop("model"), request.pop("dtype"))
    print(json.dumps(score_choices(network, **request)))
