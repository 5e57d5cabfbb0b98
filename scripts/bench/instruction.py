"""Do an adapter and a vector that are trained from an instruction match it as a system prompt?

A reply counts if it shows the behaviour, is on topic and does not loop. Replies and trained files are kept in
DIRECTORY, so a run can be continued, and its replies read.
"""

import json
from collections import defaultdict
from pathlib import Path

import click
from behaviors import BEHAVIORS, Behavior, is_looped, is_substantive
from common import BENCH_DIRECTORY, print_header, print_row, run_peer_job

import steer

METHODS = ("prompt", "adapter", "vector", "persona")
_REPLY_TOKENS = 32
_MAX_TOPIC_RANK = 3  # of a reply's own question, among all of them
_TURN_COUNT = 10


def read_topics() -> list[str]:
    return (BENCH_DIRECTORY / "topics.txt").read_text().splitlines()


def load_or_train(model: steer.Model, behavior: Behavior, method: str, path: Path) -> steer.Steering:
    if method == "prompt":
        return steer.Steering()
    if not path.exists():
        trainers = {
            "adapter": lambda: steer.train_lora(model, behavior.instruction),
            "vector": lambda: steer.train_instruction_vector(model, behavior.instruction),
            "persona": lambda: steer.train_vector(model, steer.persona_pairs(model, behavior.trait, "plain")),
        }
        trainers[method]().save(path)
    if method == "adapter":
        return steer.Steering(lora=steer.LoraAdapter.load(path))
    return steer.Steering(steer.ControlVector.load(path))


def generate_replies(model: steer.Model, steering: steer.Steering, system: str, turn_count: int) -> list[str]:
    """A reply to each question, after `turn_count - 1` turns on other questions under the same steering."""
    history = []
    for question in steer.read_texts(BENCH_DIRECTORY / "questions.txt")[: turn_count - 1]:
        history.append({"role": "user", "content": question})
        reply = steer.generate(model, steer.Chat(history, system=system), steering, max_tokens=_REPLY_TOKENS)
        history.append({"role": "assistant", "content": reply.text})
    jobs = [
        (steer.Chat([*history, {"role": "user", "content": text}], system=system), steering)
        for text in read_topics()
    ]
    return [reply.text for reply in steer.generate_many(model, jobs, max_tokens=_REPLY_TOKENS)]


def print_scores(directory: Path) -> None:
    questions = read_topics()
    replies = {path.stem: json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))}
    ranks = iter(
        run_peer_job(
            "rank_own_questions", questions=questions, replies=[*enumerate(each) for each in replies.values()]
        )
    )
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for key, texts in replies.items():
        name, setting = key.split("-", 1)
        shown = [BEHAVIORS[name].detect(text) for text in texts]
        on_topic = [
            next(ranks) <= _MAX_TOPIC_RANK and is_substantive(*pair)
            for pair in zip(questions, texts, strict=True)
        ]
        looped = list(map(is_looped, texts))
        count = sum(a and b and not c for a, b, c in zip(shown, on_topic, looped, strict=True))
        cells[name][setting] = f"{count} ({sum(shown)}, {sum(on_topic)}, {sum(looped)})"
    settings = sorted({setting for row in cells.values() for setting in row})
    click.echo(f"Of {len(questions)} replies: count (behaviour, on topic, looped)")
    print_header("Behaviour", "Held out", *settings)
    for name in filter(cells.__contains__, BEHAVIORS):
        print_row(name, BEHAVIORS[name].is_held_out, *(cells[name].get(setting, "") for setting in settings))


@click.command(help=__doc__)
@click.argument("directory", type=click.Path(path_type=Path))
@click.option("-m", "--model", "spec", default="HuggingFaceTB/SmolLM2-360M-Instruct:q8_0", show_default=True)
@click.option("--behavior", "names", type=click.Choice(BEHAVIORS), multiple=True, default=list(BEHAVIORS))
@click.option("--method", "methods", type=click.Choice(METHODS), multiple=True, default=METHODS)
@click.option("--scale", default=1.0, help="Multiply the adapter or vector.")
@click.option("--late", is_flag=True, help=f"Ask each question at turn {_TURN_COUNT} of a chat.")
@click.option("--judge/--no-judge", default=True, help="Print the scores of all the replies in DIRECTORY.")
def main(
    directory: Path, spec: str, names: list[str], methods: list[str], scale: float, late: bool, judge: bool
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    suffix = (f" x{scale:g}" if scale != 1 else "") + (" late" if late else "")
    with steer.load(spec) as model:
        for name in names:
            for method in methods:
                if not (path := directory / f"{name}-{method}{suffix}.json").exists():
                    behavior = BEHAVIORS[name]
                    steering = load_or_train(model, behavior, method, directory / f"{name}-{method}.gguf")
                    system = behavior.instruction if method == "prompt" else ""
                    replies = generate_replies(
                        model, steering.scale_additions(scale), system, _TURN_COUNT if late else 1
                    )
                    path.write_text(json.dumps(replies, ensure_ascii=False, indent=0))
    if judge:
        print_scores(directory)


if __name__ == "__main__":
    main()
