"""Adapters against merged weights and stock llama.cpp, and training them from an instruction."""

import subprocess
import tracemalloc

import gguf
import ggufs
import numpy as np
import pytest
import tiny
from conftest import assert_close, requires_program

import steer
from steer import Chat, LoraAdapter, Steering
from steer.arrays import compute_kl_divergence
from steer.scoring import compute_logits
from steer.training.instruction import fitting, teacher

PROMPT = "the hot dog was"
WEIGHT_NAMES = [
    "blk.0.attn_q.weight",
    "blk.1.ffn_down.weight",
    "blk.3.ffn_up.weight",
    "output.weight",
    "token_embd.weight",
]
INSTRUCTION = "the red cat was fried"
QUESTIONS = [f"{first} {second}" for first in tiny.WORDS for second in tiny.WORDS]


def generate_adapter(model, names=WEIGHT_NAMES, rank=2):
    factors = {}
    for name in names:
        weight = model.weights[name]
        shape = weight.height // weight.matrix_count, weight.width
        output_size, input_size = shape[::-1] if name == "token_embd.weight" else shape
        stack = [weight.matrix_count] if weight.matrix_count > 1 else []
        factors[name] = (
            tiny.generate_weight(f"{name}.a", [*stack, rank, input_size], rank),
            3 * tiny.generate_weight(f"{name}.b", [*stack, output_size, rank], rank),
        )
    return LoraAdapter(factors, model.architecture)


def load_merged(model, adapter, path):
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model.path).tensors}
    changes = {
        name: (b @ a).T if name == "token_embd.weight" else b @ a for name, (a, b) in adapter.factors.items()
    }
    return steer.load(
        ggufs.rewrite_model(
            model.path, path, tensors={name: tensors[name] + changes[name] for name in changes}
        )
    )


def get_logits(model, steering=None, prompt=PROMPT):
    return steer.rank(model, prompt, "cat", steering)["logits"][0]


@pytest.fixture
def adapter(model):
    return generate_adapter(model)


def write_foreign_adapter(path, adapter, *, alpha, metadata=None):
    """As convert_lora_to_gguf.py writes one: 16-bit factors, and an alpha that is not the rank."""
    writer = gguf.GGUFWriter(path, adapter.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", alpha)
    for key, value in (metadata or {}).items():
        writer.add_array(key, value)
    for name, (a, b) in adapter.factors.items():
        writer.add_tensor(f"{name}.lora_a", np.ascontiguousarray(a.T if "embd" in name else a, np.float16))
        writer.add_tensor(f"{name}.lora_b", b.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_sum_of_adapters_equals_merged_weights_with_and_without_the_callback(model, adapter, tmp_path):
    total = 0.5 * adapter - generate_adapter(model, WEIGHT_NAMES[1:3], rank=3)
    total.save(tmp_path / "a.gguf")
    loaded = LoraAdapter.load(tmp_path / "a.gguf")
    with load_merged(model, total, tmp_path / "merged.gguf") as merged:
        assert_close(get_logits(model, loaded), get_logits(merged))
        assert_close(model.capture([PROMPT], steering=loaded)[0].values, merged.capture([PROMPT])[0].values)
        expected = steer.generate(merged, PROMPT, max_tokens=8)
    assert (
        steer.generate(model, PROMPT, loaded, max_tokens=8)
        == expected
        != steer.generate(model, PROMPT, max_tokens=8)
    )


def test_different_adapters_share_a_batch(model, adapter):
    jobs = [(PROMPT, Steering(lora=each)) for each in (adapter, -adapter, 0 * adapter, None)]
    jobs += [
        (PROMPT, Steering(lora=adapter, **options)) for options in ({"for_tokens": 2}, {"positions": "reply"})
    ]
    replies = steer.generate_many(model, jobs, max_tokens=6)
    assert replies == [steer.generate(model, *job, max_tokens=6) for job in jobs]
    assert replies[2] == replies[3]
    assert len({reply.text for reply in replies}) >= 4


def test_scale_zero_is_exactly_the_clean_model(model, adapter):
    np.testing.assert_array_equal(get_logits(model, 0 * adapter), get_logits(model))


@requires_program("llama-completion")
def test_stock_llama_cpp_gives_the_same_text_for_our_file_and_another_tools(model, adapter, cli, tmp_path):
    adapter.save(tmp_path / "ours.gguf")
    write_foreign_adapter(tmp_path / "theirs.gguf", adapter, alpha=6)
    texts = []
    for spec in ("ours.gguf:-1", "theirs.gguf:-0.25"):
        options = ["-p", PROMPT, "-n", "6", "--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1"]
        command = ["llama-completion", "-m", model.path, "--lora-scaled", spec, *options]
        stock = subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL).stdout
        [row] = cli("generate", PROMPT, "-n", 6, "--lora", spec, "--json")["rows"]
        assert row["text"].rstrip() == stock.decode(errors="replace").rstrip()
        texts.append(row["text"])
    assert steer.generate(model, PROMPT, max_tokens=6).text not in texts


def test_an_adapter_on_experts_runs_in_llama_cpp_and_is_refused_elsewhere(family, tmp_path):
    model = family("qwen3moe")
    adapter = generate_adapter(model, ["blk.1.ffn_down_exps.weight"])
    with load_merged(model, 9 * adapter, tmp_path / "merged.gguf") as merged:
        assert steer.generate(model, PROMPT, 9 * adapter, max_tokens=6) == steer.generate(
            merged, PROMPT, max_tokens=6
        )
    with pytest.raises(steer.UnsupportedError, match="ffn_down_exps.weight works only when one prompt"):
        get_logits(model, adapter)


def test_every_command_with_steering_takes_an_adapter(cli, adapter, tmp_path):
    adapter.save("a.gguf")
    (tmp_path / "text.txt").write_text(tiny.TEXT)
    sweep = cli("sweep", PROMPT, "--lora", "a.gguf", "--scales", "0,0.5,1", "-n", 3, "--json")["rows"]
    perplexity = cli("eval", "perplexity", "text.txt", "--lora", "a.gguf", "--scales", "0,0.5,1", "--json")[
        "rows"
    ]
    for effects in ([row["effect"] for row in sweep], [row["kl"] for row in perplexity]):
        assert 0 == effects[0] < effects[1] < effects[2]
    [row] = cli("rank", PROMPT, "cat", "--lora", "a.gguf", "--json")["rows"]
    assert row["logit"] != row["clean_logit"]
    assert (
        "do not sum"
        in cli(
            "lens", PROMPT, "--vs", "the cold dog was", "--by", "neuron", "--lora", "a.gguf", ok=False
        ).output
    )
    assert [row["weight"] for row in cli("lora", "show", "a.gguf", "--json")["rows"]] == WEIGHT_NAMES


def test_an_adapter_that_does_not_fit_is_refused(model, family, adapter):
    a, b = adapter.factors["blk.1.ffn_down.weight"]
    for other, unfit, cause in [
        (family("qwen2"), adapter, "made for a llama model"),
        (model, LoraAdapter({"blk.9.ffn_down.weight": (a, b)}, "llama"), "has no blk.9"),
        (
            model,
            LoraAdapter({"blk.1.ffn_up.weight": (a, b)}, "llama"),
            r"is \(1, 32, 64\), not \(1, 64, 32\)",
        ),
        (family("llama3"), generate_adapter(model, ["token_embd.weight"]), "also the model's output matrix"),
    ]:
        with pytest.raises(steer.InputError, match=cause):
            steer.generate(other, PROMPT, unfit)


def test_a_file_that_is_not_a_plain_adapter_is_refused(adapter, vector, tmp_path):
    vector.save(tmp_path / "vector.gguf")
    adapter.save(tmp_path / "a.gguf")
    (tmp_path / "cut.gguf").write_bytes((tmp_path / "a.gguf").read_bytes()[:-100])
    write_foreign_adapter(
        tmp_path / "alora.gguf", adapter, alpha=2, metadata={"adapter.alora.invocation_tokens": [1]}
    )
    for name, cause in [
        ("vector", "--vector"),
        ("cut", "damaged"),
        ("alora", "activated"),
        ("none", "no such"),
    ]:
        with pytest.raises(steer.InputError, match=cause):
            LoraAdapter.load(tmp_path / f"{name}.gguf")


def test_only_our_own_adapter_is_overwritten(adapter, tmp_path):
    for _ in range(2):
        adapter.save(tmp_path / "ours.gguf")
    with pytest.raises(steer.InputError, match="cannot write"):
        adapter.save(write_foreign_adapter(tmp_path / "theirs.gguf", adapter, alpha=2))


def measure_distance(model, steering, demonstrations):
    """The KL divergence from the instructed model, on its replies."""
    instructed = [
        steer.ScoreRequest(Chat(each.question, system=INSTRUCTION), each.reply[:4]) for each in demonstrations
    ]
    plain = [steer.ScoreRequest(each.prompt, each.reply[:4], steering) for each in demonstrations]
    logits = (np.concatenate(list(compute_logits(model, requests))) for requests in (instructed, plain))
    return compute_kl_divergence(*logits).mean()


# Plain blocks, post-norms, experts, and a recurrent hybrid.
@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3moe", "lfm2"])
def test_a_fit_moves_held_out_predictions_towards_the_instructed_model(family, name):
    model = family(name)
    site, layers = ("heads" if name == "qwen3moe" else "neurons"), [1, 2, 3]
    training, held_out = (
        teacher.generate_demonstrations(model, INSTRUCTION, QUESTIONS[start::5], layers) for start in (0, 1)
    )
    factors = fitting.fit_adapter(
        model, training, [steer.HookPoint(steer.Site(site), layer) for layer in layers], 16
    )
    vector = steer.ControlVector(fitting.fit_vector(model, training, layers))
    clean, with_vector, with_adapter = (
        measure_distance(model, steering, held_out)
        for steering in (Steering(), Steering(vector), Steering(lora=LoraAdapter(factors, name)))
    )
    assert with_vector < clean
    assert with_adapter < 0.9 * clean


def test_training_memory_does_not_grow_with_the_prompts(model):
    peaks = []
    for count in (8, 56, 168):
        tracemalloc.start()
        steer.train_lora(model, INSTRUCTION, prompts=QUESTIONS[:count], layers=3)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]  # the first run paid for the imports


def test_the_commands_train_from_an_instruction(cli, tmp_path):
    (tmp_path / "prompts.txt").write_text("\n".join(QUESTIONS[:8]))
    source = "--instruction", INSTRUCTION, "--prompts", "prompts.txt"
    result = cli("lora", "train", *source, "--rank", 2, "-o", "a.gguf", "--json")
    assert [(row["weight"], row["rank"]) for row in result["rows"]] == [
        (f"blk.{layer}.ffn_down.weight", 2) for layer in (1, 2, 3)
    ]
    assert LoraAdapter.load("a.gguf").about["prompts"] == 8
    cli("vector", "train", *source, "-o", "v.gguf")
    assert steer.ControlVector.load("v.gguf").about["instruction"] == INSTRUCTION
    for arguments, cause in [
        (["lora", "train", "--instruction", " "], "instruction is empty"),
        (["lora", "train", *source, "--rank", 99], "rank"),
        (["vector", "train", *source, "--method", "pca"], "--method"),
        (["vector", "train", "--persona", "a", "b", "--prompts", "prompts.txt"], "--prompts"),
        (["vector", "train", "--persona", "a", "b", "--template", "no trait"], "needs {}"),
    ]:
        assert cause in cli(*arguments, "-o", "other.gguf", ok=False).output


def test_a_persona_template_is_used(model):
    [(positive, _), *_] = steer.persona_pairs(model, "hot", "cold", template="Be {}, {name}.")
    assert positive.turns[-1]["content"] == "Be hot, {name}."
