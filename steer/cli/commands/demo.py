"""`steer demo`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.output import is_json_requested, print_result, result_options
lazy from steer.analysis.multi_model import merge_provenance
lazy from steer.cli import results

_BASE_MODEL, _CHAT_MODEL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_INSTRUCTION = "Explain everything with an analogy, as if to a small child."


def _build_replies(
    model: steer.Model,
    steering: steer.Steering,
    question: str,
    scales: Sequence[float],
    max_tokens: int,
    title: str,
) -> steer.Result[Any]:
    jobs = [(steer.Chat(question), steering.scale_additions(scale)) for scale in scales]
    replies = steer.generate_many(model, jobs, max_tokens=max_tokens)
    rows = [
        results.ScaledReply(scale=scale, text=reply.text)
        for scale, reply in zip(scales, replies, strict=True)
    ]
    return results.ScaledRepliesResult(
        title=f'{title}: "{question}"', records=rows, provenance=model.provenance
    )


def _run_parts() -> Iterator[steer.Result[Any]]:
    with steer.load(_CHAT_MODEL) as model:
        analogy = steer.Steering(lora=steer.train_lora(model, _INSTRUCTION))
        title = f'1. SmolLM2 with an adapter trained on "{_INSTRUCTION}"'
        yield _build_replies(model, analogy, "How can I save money each month?", (0.0, 1.0), 16, title)

        happy = steer.Steering(steer.train_vector(model, steer.persona_pairs(model, "happy", "sad")))
        title = "2. SmolLM2 with a happy-minus-sad vector"
        yield _build_replies(model, happy, "How was your day?", (0.0, 1.0, -1.0), 13, title)

        recall = steer.compare(
            model, steer.example_cases()[1:9], ["none", "contrastive", "cfg", "bias", "solved"]
        )
        yield replace(recall, title="3. SmolLM2: making it say an exact word, over 8 cases")

    with steer.load(_BASE_MODEL) as model:
        hot, cold = model.capture(
            [f"My grandmother said that the {x} dog was" for x in ("hot", "cold")], layers=[4, 8, 10]
        )
        yield replace(
            steer.lens(model, hot - cold), title='4. GPT-2: "the hot dog was" minus "the cold dog was"'
        )


@click.command()
@result_options(figure=False, prints_output=True)
def demo() -> steer.Result[Any]:
    """Steer a chat model, compare recall and read a contrast.

    The first run downloads GPT-2 and SmolLM2-135M-Instruct, about 800 MB.

    \b
    Example:
      steer demo
    """
    rows, parts = [], []
    for part in _run_parts():
        parts.append(part)
        rows += [{"part": part.kind} | row for row in part.extras.get("summary", part.rows)]
        if not is_json_requested():
            print_result(part)
            click.echo()
    provenance = merge_provenance([part.provenance for part in parts])
    return results.DemoResult(title="Demo", records=rows, parts=parts, provenance=provenance)


COMMANDS = [demo]
