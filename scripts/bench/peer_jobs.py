"""The peers' side of each benchmark, run in their own environment. Times exclude model loading."""

import json
import sys
import time
from pathlib import Path

# Lazy, so that a whole-process timing includes only the peer that the job uses.
lazy import repeng
lazy import torch
lazy import transformers
lazy from transformer_lens import patching
lazy from transformer_lens.model_bridge import TransformerBridge

MAX_REPEATS = 3
BUDGET_SECONDS = 10  # a measurement is not repeated once its total time exceeds this


def time_function(function, repeats=MAX_REPEATS):
    durations = []
    while len(durations) < repeats and sum(durations) < BUDGET_SECONDS:
        start = time.perf_counter()
        value = function()
        durations.append(time.perf_counter() - start)
    return {"seconds": min(durations), "value": value}


def load_model(model, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=getattr(torch, dtype)
    ).eval()


def get_blocks(network):
    return next(module for module in network.modules() if isinstance(module, torch.nn.ModuleList))


def load_bridge(model, dtype):
    return TransformerBridge.boot_transformers(model, device="cpu", dtype=getattr(torch, dtype))


def train_with_repeng(model, dtype, pairs, repeats=MAX_REPEATS):
    """The value is the mean difference at each layer, from the states that repeng captured."""
    tokenizer, network = load_model(model, dtype)
    repeng.extract.model_layer_list = get_blocks  # it does not find GPT-NeoX's blocks by itself
    means = {}

    def record_means(hidden):
        means.update(
            {layer: (states[::2] - states[1::2]).mean(0).tolist() for layer, states in hidden.items()}
        )
        return hidden

    dataset = [repeng.DatasetEntry(*pair) for pair in pairs]
    return time_function(
        lambda: (
            repeng.ControlVector.train(network, tokenizer, dataset, transform_hiddens=record_means) and means
        ),
        repeats,
    )


def double_with_repeng(input_path, output_path):
    (repeng.ControlVector.import_gguf(input_path) * 2).export_gguf(output_path)


def get_pole_tokens(differences, unembedding):
    scores = differences @ unembedding
    return [scores.topk(10).indices.tolist(), (-scores).topk(10).indices.tolist()]


def project_with_transformers(model, dtype, prompts):
    tokenizer, network = load_model(model, dtype)
    states = []
    for block in get_blocks(network):
        block.register_forward_hook(
            lambda module, inputs, output: states.append(output[0, -1] - output[1, -1])
        )
    network.base_model(**tokenizer(prompts, return_tensors="pt"))
    return get_pole_tokens(torch.stack(states), network.get_output_embeddings().weight.T)


def project_with_transformerlens(model, dtype, prompts):
    network = load_bridge(model, dtype)
    names = [f"blocks.{layer}.hook_out" for layer in range(network.cfg.n_layers)]
    _, cache = network.run_with_cache(network.to_tokens(prompts, prepend_bos=False), names_filter=names)
    return get_pole_tokens(
        torch.stack([cache[name][0, -1] - cache[name][1, -1] for name in names]), network.W_U
    )


def patch_with_transformers(model, dtype, prompts, target):
    """The whole grid in one batch, with the LM head on the last position only."""
    tokenizer, network = load_model(model, dtype)
    tokens, layers = tokenizer(prompts, return_tensors="pt").input_ids, get_blocks(network)
    positions = torch.arange(length := tokens.shape[1])

    def make_hook(layer):
        def patch_output(module, inputs, output):
            output[1 + layer * length + positions, positions] = output[0].clone()  # row 0 is the other prompt

        return patch_output

    for layer, block in enumerate(layers):
        block.register_forward_hook(make_hook(layer))
    batch = torch.cat([tokens[1:], tokens[:1].expand(len(layers) * length, -1)])
    return time_function(
        lambda: (
            network(batch, logits_to_keep=1, use_cache=False)
            .logits[1:, -1]
            .float()
            .log_softmax(-1)[:, target]
            .tolist()
        )
    )


def patch_with_transformerlens(model, dtype, prompts, target):
    network = load_bridge(model, dtype)
    tokens = network.to_tokens(prompts, prepend_bos=False)

    def run_grid():
        _, cache = network.run_with_cache(tokens[1:])
        return (
            patching.generic_activation_patch(
                network,
                tokens[:1],
                cache,
                lambda logits: logits[0, -1].float().log_softmax(-1)[target],
                patching.layer_pos_patch_setter,
                "resid_post",
                ("layer", "pos"),
            )
            .ravel()
            .tolist()
        )

    return time_function(run_grid)


def classify_sentiment(texts):
    classifier = transformers.pipeline(
        "text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    return [prediction["label"] for prediction in classifier(texts)]


def rank_own_questions(questions, replies):
    """For each (question index, reply), the rank of that question by the cosine of sentence embeddings."""
    name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    tokenizer, model = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModel.from_pretrained(name),
    )

    def embed_texts(texts):
        inputs = tokenizer([text.lower() for text in texts], padding=True, return_tensors="pt")
        sums = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums, dim=-1)

    question_embeddings, ranks = embed_texts(questions), []
    for start in range(0, len(replies), 50):
        indices, texts = zip(*replies[start : start + 50], strict=True)
        for index, cosines in zip(indices, embed_texts(texts) @ question_embeddings.T, strict=True):
            ranks.append(int((cosines >= cosines[index]).sum()))
    return ranks


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    directory = Path(sys.argv[2])
    result = globals()[sys.argv[1]](**json.loads((directory / "request.json").read_text()))
    (directory / "response.json").write_text(json.dumps(result))
