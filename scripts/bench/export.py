"""How closely exports of a vector, a projection and an adapter follow the steered model."""

import tempfile
import time
from pathlib import Path

import click
from common import GPT2, SMOLLM2, format_model_name, print_header, print_row

import steer

MOODS = {
    "happy": "sad",
    "joyful": "miserable",
    "cheerful": "gloomy",
    "great": "awful",
    "glad": "upset",
    "delighted": "depressed",
}
SPECS = [SMOLLM2, f"{SMOLLM2}:q8_0", f"{SMOLLM2}:q4_k_m", GPT2]


def build_steerings(model: steer.Model) -> dict[str, steer.Steering]:
    vector = steer.train_vector(
        model, [[f"I feel so {word} today" for word in pair] for pair in MOODS.items()]
    )
    steerings = {"Vector": steer.Steering(vector), "Projection": steer.Steering(project_out=vector)}
    if model.tokenizer.chat_template:
        steerings["Adapter"] = steer.Steering(lora=steer.train_lora(model, "Talk like a pirate."))
    return steerings


@click.command(help=__doc__)
@click.option("-m", "--model", "specs", multiple=True, default=SPECS, show_default=True)
@click.option("--format", "formats", multiple=True, default=["lora", "gguf"], show_default=True)
def main(specs: tuple[str, ...], formats: tuple[str, ...]) -> None:
    print_header("Model", "Steering", "Format", "kl", "noise", "effect", "Seconds")
    for spec in specs:
        with steer.load(spec) as model, tempfile.TemporaryDirectory() as directory:
            for name, steering in build_steerings(model).items():
                for format in formats:
                    path, start = Path(directory, f"{name}.{format}"), time.perf_counter()
                    try:
                        [row] = steer.export_steering(model, steering, path, format=format).rows
                        cells = [row["kl"], row["noise"], row["effect"]]
                    except steer.UnsupportedError as error:
                        cells = [error, "", ""]
                    print_row(format_model_name(spec), name, format, *cells, time.perf_counter() - start)


if __name__ == "__main__":
    main()
