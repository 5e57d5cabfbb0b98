"""How many fresh random directions pass the visibility gate, and where the hot dog read does."""

import click
import numpy as np
from common import COLD, GPT2, HOT, PYTHIA, SMOLLM2, format_model_name, print_header, print_row

import steer
from steer.arrays import normalize_rows

BATCH_COUNT, BATCH_SIZE = 16, 250


def sample_max_energies(model: steer.Model) -> np.ndarray:
    """For each random direction, its largest squared cosine with a row of W_U."""
    unembedding, rng = model.unembedding, np.random.default_rng(1)
    batches = (normalize_rows(rng.standard_normal((BATCH_SIZE, model.width))) for _ in range(BATCH_COUNT))
    return np.concatenate([(unembedding.project_unit_rows(batch) ** 2).max(1) for batch in batches])


@click.command(help=__doc__)
@click.option("-m", "--model", "specs", multiple=True, default=[GPT2, SMOLLM2, PYTHIA], show_default=True)
def main(specs: tuple[str, ...]) -> None:
    print_header(
        "Model", "f*", "Bar / f*", "Random directions past f*", "Past the bar", "Hot dog layers that pass"
    )
    for spec in specs:
        with steer.load(spec) as model:
            result = steer.contrast(model, HOT, COLD)
            max_energies = sample_max_energies(model)
            signal_layers = ", ".join(str(row["layer"]) for row in result.rows if row["signal"]) or "none"
            print_row(
                format_model_name(spec),
                f"{result['f_star']:.2%}",
                result["bar"] / result["f_star"],
                *(f"{np.mean(max_energies >= result[key]):.1%}" for key in ("f_star", "bar")),
                signal_layers,
            )


if __name__ == "__main__":
    main()
