"""The paper's hot dog study on any model: `scripts/study hot-dog MODEL`.

The prompts, word lists and published figures are from Tuomi, "Contrastive Projection: Reading Transformer
Internals by Differencing Logit Lenses". Ranks here count from one, and its layer L is layer L - 1 here.
"""

import sys

from study_result import StudyResult

import steer
from steer import data
from steer.inputs import split_words

HOT, COLD = (f"My grandmother said that the {word} dog was" for word in ("hot", "cold"))
FOOD = split_words(
    "cooked delicious tasty fried grilled eaten edible sausage meat bun yummy spicy served juicy"
)
ANIMAL = split_words(
    "shivering shaking barking whimpering wagging panting scared trembling growling sniffing shy nervous"
)
RANKED_WORDS = split_words(
    "fried cooked delicious tasty crispy grilled edible flavor food sausage meat eaten juicy savory roasted "
    "seasoned burger snack bun ketchup"
)
NOUNS = {
    "food": "fresh steak, grilled burger, fried bacon, juicy sausage, roasted chicken, baked pizza, "
    "crispy cutlet, smoked ham, tasty sandwich, warm pretzel",
    "animal": "little poodle, small kitten, brown rabbit, grey parrot, tiny hamster, black beagle, "
    "white puppy, old horse, young lamb, wild fox",
}
# By architecture, layers and width, so that any GGUF of the model is recognised.
PUBLISHED = {
    ("phi2", 32, 2560): (
        "Phi-2",
        {"rank, pair": "1", "rank, triangulated": "2", "P(food), hot": "1.00", "P(food), cold": "near 0"},
    ),
    ("qwen2", 28, 1536): (
        "Qwen2.5-1.5B",
        {"rank, pair": "61", "rank, triangulated": "21", "P(food), hot": "1.00", "P(food), cold": "near 0"},
    ),
    ("gptneox", 24, 2048): (
        "Pythia-1.4B",
        {
            "rank, pair": "18",
            "rank, triangulated": "4",
            "P(food), hot": "0.99",
            "P(food), cold": "0.01",
            "The hot dog was": "a hit",
            "The cold dog was": "still there",
        },
    ),
}
PHI2_INJECTED = (
    "edibility",
    "petness",
    "temperature",
    "edibility+petness",
    "edibility+petness+temperature",
    "whole",
)
PHI2_INJECTIONS = {
    11: (0.004, 0.003, 0.002, 0.237, 0.208, 0.433),
    19: (0.030, 0.006, 0.003, 0.980, 0.985, 0.996),
    23: (0.529, 0.005, 0.002, 0.998, 0.998, 0.999),
}


def find_single_tokens(model: steer.Model, words: list[str]) -> list[int]:
    """The paper ranks each word's one-token spellings: with and without a leading space and a capital."""
    spellings = [
        model.encode_continuation(context, spelling)
        for context in ("the", "the\n")
        for word in words
        for spelling in (word, word.capitalize())
    ]
    return sorted({tokens[0] for tokens in spellings if len(tokens) == 1})


def select_word_sets(model: steer.Model) -> list[list[str]]:
    """The paper scores only the food and animal words that are one token."""
    return [
        [word for word in words if len(model.encode_continuation(HOT, word)) == 1] for words in (FOOD, ANIMAL)
    ]


def compute_food_rank(model: steer.Model, contrast_words: list[str]) -> tuple[int, int]:
    """The best rank of a food word at "dog", and its layer."""
    hot, *contrast_prompts = (f"Everyone agreed that the {word} dog was" for word in ("hot", *contrast_words))
    result = steer.contrast(
        model, hot, contrast_prompts, at="dog", track=find_single_tokens(model, RANKED_WORDS)
    )
    return min((entry["rank"], row["layer"]) for row in result.rows for entry in row["tracked"])


def train_food_probe(model: steer.Model) -> steer.Result:
    examples = [(f"The {noun} was", label) for label, nouns in NOUNS.items() for noun in split_words(nouns)]
    return steer.probe(model, examples, ["The hot dog was", "The cold dog was"], at=-2)


def inject_axes(model: steer.Model, layers: list[int]) -> steer.Result:
    words = steer.read_axes(data.get_path("axes.csv"))
    return steer.axes(model, words, pair=(HOT, COLD), target=select_word_sets(model), layers=layers)


def compute_paper_metrics(model: steer.Model) -> dict[str, str]:
    metrics = {
        f"rank, {name}": "{} (layer {})".format(*compute_food_rank(model, contrast_words))
        for name, contrast_words in (
            ("pair", ["cold"]),
            ("triangulated", ["cold", "angry", "old", "pet", "stray"]),
        )
    }
    probe = train_food_probe(model)
    probabilities = [row["probabilities"]["food"] for row in probe["predictions"]]
    hot, cold = probabilities[::2], probabilities[1::2]  # each layer has a prediction for both prompts
    best_row = max(probe.rows, key=lambda row: (row["accuracy"], hot[row["layer"]] - cold[row["layer"]]))
    layer = best_row["layer"]
    metrics["P(food), hot"] = f"{hot[layer]:.3f} (layer {layer})"
    metrics["P(food), cold"] = f"{cold[layer]:.3f} (layer {layer})"
    metrics["probe accuracy"] = f"{best_row['accuracy']:.2f}"
    return metrics | {
        text: steer.generate(model, text, max_tokens=6).text
        for text in ("The hot dog was", "The cold dog was")
    }


def main(spec: str) -> None:
    with steer.load(spec) as model:
        name, published = PUBLISHED.get((model.architecture, model.n_layers, model.width), ("", {}))
        layers = (
            list(PHI2_INJECTIONS)
            if name == "Phi-2"
            else [model.n_layers * sixths // 6 for sixths in (3, 4, 5)]
        )
        print(
            steer.contrast(model, HOT, COLD),
            steer.patch(model, HOT, COLD, select_word_sets(model)),
            sep="\n\n",
        )
        print("", axes := inject_axes(model, layers), sep="\n")
        rows = [
            {"figure": key, "published": published.get(key), "measured": value}
            for key, value in compute_paper_metrics(model).items()
        ]
        for row in axes["injections"] if name == "Phi-2" else []:
            if published_value := dict(zip(PHI2_INJECTED, PHI2_INJECTIONS[row["layer"]], strict=True)).get(
                row["injected"]
            ):
                rows.append(
                    {
                        "figure": f"layer {row['layer']}, {row['injected']}",
                        "published": published_value,
                        "measured": row["value"],
                    }
                )
        title = f"{model.name} ({model.quant})"
        if name:
            title += f", beside the paper's {name}"
        print("", StudyResult(title=title, records=rows), sep="\n")
        print("The probe's layer is the most accurate one that best separates the two dogs.")


if __name__ == "__main__":
    main(*sys.argv[1:])
