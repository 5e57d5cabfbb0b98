"""Rewrites interventions.npz: the logits of the tiny checkpoints under edits made with transformers' hooks.

Run it as regenerate.py is run.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from regenerate import POST_NORM_MODULES, REFERENCE_DIRECTORY, SITE_MODULES, load_model, tiny, unwrap_tuple

FAMILIES = ("llama", "gpt2", "gemma3")
PROMPT, REPLY = " the hot dog was fried and the", " cold cat was"
PATCH_PAIRS = [
    (" the hot dog was", " the cold dog was", " fried", " blue"),
    (" the red cat and", " the blue cat and", " dog", " marmalade"),
    (" and the dog was red", " and the cat was red", " hot", " cold"),
]
PROSE = (REFERENCE_DIRECTORY.parent.parent / "steer/data/prose.txt").read_text().splitlines()


def register_edit(model, site, layer, transform):
    """Replace the (position, width) states at a site with `transform` of them."""
    block = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))[layer]
    modules = SITE_MODULES | (POST_NORM_MODULES if model.config.model_type == "gemma3_text" else {})
    names, side = modules.get(site, ([""], "output"))
    submodules = dict(block.named_modules())
    module = next(submodules[name] for name in names if name in submodules)

    def edit_value(value):
        edited = transform(unwrap_tuple(value)[0].clone())[None]
        return (edited, *value[1:]) if isinstance(value, tuple) else edited

    if side == "input":
        return module.register_forward_pre_hook(lambda _, inputs: edit_value(inputs))
    return module.register_forward_hook(lambda _, inputs, output: edit_value(output))


def compute_logits(model, tokens, edits=(), positions=slice(None)):
    def restrict(transform):
        def edit_positions(hidden):
            hidden[positions] = transform(hidden.clone())[positions]
            return hidden

        return edit_positions

    handles = [register_edit(model, site, layer, restrict(transform)) for site, layer, transform in edits]
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    for handle in handles:
        handle.remove()
    return logits


def capture_states(model, tokens, site, layer):
    captured = []
    compute_logits(model, tokens, [(site, layer, lambda hidden: captured.append(hidden) or hidden)])
    return captured[0]


def build_clamp(directions, values):
    """The smallest change that gives each component its value, from the normal equations."""
    matrix = torch.stack(directions)
    gram = matrix @ matrix.T
    targets = torch.tensor(values) * gram.diagonal()
    return lambda hidden: hidden + (targets - hidden @ matrix.T) @ torch.linalg.solve(gram, matrix)


def build_replacement(values, head=None):
    """Overwrite every column, or those of one of the four heads."""

    def replace_columns(hidden):
        head_width = hidden.shape[1] // 4
        columns = slice(None) if head is None else slice(head * head_width, (head + 1) * head_width)
        hidden[:, columns] = torch.as_tensor(values).expand_as(hidden)[:, columns]
        return hidden

    return replace_columns


def record_steering(model, encode):
    first = {layer: torch.from_numpy(row) for layer, row in tiny.generate_directions(4, 32).items()}
    second = {layer: row + row.flip(0) for layer, row in first.items()}
    components = [("heads", 1, 3), ("heads", 1, 0), ("mlp_out", 2, None), ("attn_out", 3, None)]

    def compute_mean(site, layer):
        return torch.cat([capture_states(model, encode(line), site, layer)[1:] for line in PROSE]).mean(0)

    addition = [("resid", layer, row.add) for layer, row in first.items()]
    zeroing = [(site, layer, build_replacement(0.0, head)) for site, layer, head in components]
    joint = [("resid", layer, build_clamp([first[layer], second[layer]], [0, 0.5])) for layer in first]
    mixture = zeroing + addition + joint
    length = len(encode(PROMPT))
    cases = {
        "clean": ([],),
        "project_out": ([("resid", layer, build_clamp([row], [0])) for layer, row in first.items()],),
        "clamp": ([("resid", layer, build_clamp([row], [-1.5])) for layer, row in first.items()],),
        "zero": (zeroing,),
        "mean": (
            [
                (site, layer, build_replacement(compute_mean(site, layer), head))
                for site, layer, head in components
            ],
        ),
        "all": (mixture,),
        "prompt": (mixture, slice(length)),
        "reply": (mixture, slice(length - 1, None)),
        "reply_for_2": (mixture, slice(length - 1, length + 1)),
    }
    values = {
        name: compute_logits(model, encode(PROMPT + REPLY), *case)[length - 1 :]
        for name, case in cases.items()
    }
    state = capture_states(model, encode(PROMPT), "resid", 2)[-1]
    return values | {"projection": state @ first[2] / first[2].norm()}


def record_patching(model, encode):
    """Logit differences as (pair, layer, position, head), at the last three positions."""

    def compute_difference(prompt, answers, *patch):
        totals = []
        for answer in map(encode, answers):
            rows = compute_logits(model, prompt + answer, *patch).log_softmax(-1)[len(prompt) - 1 :]
            totals.append(rows[range(len(answer)), answer].sum())
        return totals[0] - totals[1]

    values = {}
    for site, heads in (("resid", [None]), ("heads", range(4))):
        values[f"patch_{site}"] = grid = torch.empty(len(PATCH_PAIRS), 4, 3, len(heads))
        for pair, layer, offset, head in np.ndindex(grid.shape):
            prompt, source, *answers = PATCH_PAIRS[pair]
            position = len(encode(prompt)) - 3 + offset
            state = capture_states(model, encode(source), site, layer)[position]
            edits = [(site, layer, build_replacement(state, heads[head]))]
            grid[pair, layer, offset, head] = compute_difference(encode(prompt), answers, edits, position)
    return values


if __name__ == "__main__":
    arrays = {}
    for family in FAMILIES:
        with tempfile.TemporaryDirectory() as directory:
            model = load_model(tiny.write_checkpoint(Path(directory), family))
            encode = transformers.PreTrainedTokenizerFast(tokenizer_file=f"{directory}/tokenizer.json").encode
            values = record_steering(model, encode) | (
                record_patching(model, encode) if family == "llama" else {}
            )
            arrays |= {f"{family}.{name}": value.numpy() for name, value in values.items()}
    np.savez_compressed(REFERENCE_DIRECTORY / "interventions.npz", **arrays)
