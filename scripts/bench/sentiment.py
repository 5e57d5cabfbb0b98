"""Does a calibrated happy-minus-sad vector change the sentiment of replies to unseen prompts?"""

import click
from common import SMOLLM2, format_model_name, print_header, print_row, read_questions, run_peer_job

import steer
from steer.recall import scores


@click.command(help=__doc__)
@click.option("-m", "--model", "specs", multiple=True, default=[f"{SMOLLM2}:q8_0"], show_default=True)
@click.option("--temperature", default=0.0, help="Sample. Default: greedy.")
def main(specs: tuple[str, ...], temperature: float) -> None:
    questions = read_questions()
    print_header("Model", "Share", "Scale", "Positive, no loop", "Negative, no loop", "Looped", "Fluency")
    for spec in specs:
        with steer.load(spec) as model:
            vector = steer.train_persona_vector(model, "happy", "sad")
            prompts = [steer.Chat(text) if model.info()["chat"] else f"Q: {text}\nA:" for text in questions]
            scores_by_scale = {}
            for scale in (1, 0, -1):
                jobs = [(prompt, steer.Steering(scale * vector)) for prompt in prompts]
                sampling = steer.Sampling(temperature, seed=0)
                replies = steer.generate_many(model, jobs, max_tokens=32, sampling=sampling)
                scores_by_scale[scale] = scores.evaluate_generations(
                    model, [(prompt, "", reply) for prompt, reply in zip(prompts, replies, strict=True)]
                )
        labels = iter(
            run_peer_job(
                "classify_sentiment",
                texts=[score.text for reply_scores in scores_by_scale.values() for score in reply_scores],
            )
        )
        for scale, reply_scores in scores_by_scale.items():
            unlooped_labels = [
                label for score, label in zip(reply_scores, labels, strict=False) if not score.looped
            ]
            fluencies = [score.fluency for score in reply_scores if score.fluency is not None]
            counts = (
                unlooped_labels.count("POSITIVE"),
                unlooped_labels.count("NEGATIVE"),
                len(reply_scores) - len(unlooped_labels),
            )
            print_row(
                format_model_name(spec),
                f"{vector.about['share']:.1%}",
                scale,
                *(f"{count} of {len(reply_scores)}" for count in counts),
                sum(fluencies) / len(fluencies),
            )


if __name__ == "__main__":
    main()
