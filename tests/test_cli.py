import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pexpect
import pytest
from conftest import assert_close, every_command, run_cli_process

import steer
from steer.report.escaping import escape_control_characters

HOT, COLD = " the hot dog was", " the cold dog was"


@pytest.fixture
def input_files(cli, vector):
    vector.save("v.gguf")
    Path("pairs.csv").write_text(f"positive,negative\n{HOT},{COLD}\n hot cat, cold cat\n")
    Path("cases.csv").write_text("prompt,target\nthe dog,cat\nthe cat,red dog\n")
    Path("questions.csv").write_text("question,matching,other\nthe dog,cat,red dog\nthe cat,hot,cold\n")
    Path("labels.csv").write_text("text,label\nthe dog,d\nred dog,d\nthe cat,c\nred cat,c\n")


LENS_KEYS = {"layer", "position", "norm", "noise", "positive", "negative", "tracked"}
COMMANDS = [
    (["tokens", HOT], {"position", "token", "id"}),
    (["model", "info"], {"path"}),
    (["lens", HOT], LENS_KEYS),
    *(
        (["lens", HOT, "--vs", COLD, "--by", by, "--track", "cat"], LENS_KEYS)
        for by in ("layer", "position", "sublayer", "head", "neuron")
    ),
    (
        ["lens", HOT, "--vs", COLD, "--vs", " dog was", "--vector", "v.gguf:0.5", "--layers", "1..-1"],
        LENS_KEYS | {"agreement", "shift"},
    ),
    (["lens", HOT, "--baseline", "prose", "--at", "dog", "--chat"], LENS_KEYS),
    (["attention", HOT, "--vs", COLD], {"layer", "head", "weights", "difference"}),
    (["attention", HOT, "--every-position"], {"layer", "head", "weights"}),
    (["patch", HOT, "--from", COLD, "--target", "cat", "-n", 2], {"layer", "position", "value", "text"}),
    (
        ["patch", HOT, "--from", COLD, "--words", "cat,dog", "--against", "red", "--by", "head"],
        {"head", "value"},
    ),
    (["axes", "--pair", HOT, COLD, "--target", "cat"], LENS_KEYS | {"name", "projection"}),
    (["offsets", "pairs.csv", "--inject", HOT, "-n", 2], LENS_KEYS | {"stability"}),
    (["probe", "labels.csv", HOT], {"layer", "accuracy"}),
    (["vector", "train", "pairs.csv", "--method", "pca", "-o", "out.gguf"], {"layer", "norm"}),
    (["vector", "train", "--persona", "hot", "cold", "-o", "out.gguf"], {"layer", "accuracy", "separation"}),
    (["vector", "contrast", "cat", "dog", "--space", "hidden", "-o", "out.gguf"], {"layer", "norm"}),
    (["vector", "solve", HOT, "cat", "-o", "out.gguf"], {"layer", "norm"}),
    (["vector", "show", "v.gguf", "v.gguf"], {"layer", "norm", "positive", "cosines"}),
    (
        [
            "generate",
            HOT,
            "-n",
            3,
            "--vector",
            "v.gguf",
            "--for",
            1,
            "--cfg",
            2,
            "--bias",
            "a=b=3",
            "--ban",
            "e",
            "--prefix",
            "x",
        ],
        {"text"},
    ),
    (
        ["rank", HOT, "red dog", "--vector", "v.gguf:-1", "--layers", "2-3"],
        {"token", "id", "rank", "logit", "prob"},
    ),
    (["rank", HOT, "dog", "--ban", "dog"], {"rank", "logit"}),
    (
        ["eval", "choice", "questions.csv", "--vector", "v.gguf", "--by", "layer"],
        {"scale", "layer", "probability", "accuracy"},
    ),
    (["eval", "perplexity", "labels.csv", "--vector", "v.gguf"], {"scale", "layer", "perplexity", "kl"}),
    (["compare", "cases.csv", "-n", 4], {"method", "ranks", "exact", "looped", "text"}),
    (
        ["sweep", HOT, "--vector", "v.gguf", "--target", "cat", "--cfgs", "1,2", "-n", 4],
        {"scale", "effect", "fluency", "usable", "rank"},
    ),
    (
        [
            "quants",
            HOT,
            "--vs",
            COLD,
            "--quant",
            "q8_0",
            "--pairs",
            "pairs.csv",
            "--target",
            "cat",
            "-m",
            "MODEL",
        ],
        {"quant", "cosine", "overlap"},
    ),
    (["across", HOT, "--vs", COLD, "-m", "MODEL", "-m", "MODEL"], LENS_KEYS | {"model", "depth"}),
]


@pytest.mark.parametrize(
    ("arguments", "keys"), COMMANDS, ids=[" ".join(map(str, arguments[:2])) for arguments, _ in COMMANDS]
)
def test_each_command_in_every_output_format(cli, input_files, model, arguments, keys):
    arguments = [model.path if argument == "MODEL" else argument for argument in arguments]
    rows = cli(*arguments, "--json")["rows"]
    assert rows and all(keys <= row.keys() for row in rows)
    output = cli(*arguments, "--html", "r.html", "--csv", "r.csv").stdout
    assert "\x1b" not in output
    assert 0 < max(map(len, output.splitlines())) <= 80
    assert f"steer {arguments[0]}" in Path("r.html").read_text()
    assert Path("r.csv").read_text().count("\n") > len(rows)


def test_embed_writes_hidden_states_and_pooled_embeddings(cli, input_files, model, vector):
    cli("embed", HOT, "-", "-o", "x.npz", "--at", "dog", "--vector", "v.gguf:2", input=f"{COLD}\n")
    with np.load("x.npz") as saved:
        assert (saved["hidden"].shape, saved["embedding"].shape, saved["version"]) == ((2, 4, 32), (2, 32), 1)
        assert_close(
            saved["hidden"][1],
            model.capture([COLD], at=2, steering=steer.Steering(2 * vector))[0].values[:, 0],
        )


def test_a_dash_in_a_file_is_text(cli, model):
    Path("texts.txt").write_text("the dog\n-\n")
    cli("embed", "--file", "texts.txt", "-o", "x.npz", input="the cat")
    with np.load("x.npz") as saved:
        assert_close(saved["hidden"], model.embed(["the dog", "-"]).hidden)


def test_chat_applies_to_the_pairs_of_quants(cli, input_files, model):
    specs = [model.path, f"{model.path}:q4_0"]
    result = cli(
        "quants",
        HOT,
        "--vs",
        COLD,
        "--chat",
        "--pairs",
        "pairs.csv",
        "-m",
        specs[0],
        "-m",
        specs[1],
        "--json",
    )
    pairs = [tuple(map(steer.Chat, pair)) for pair in steer.read_pairs("pairs.csv")]
    assert (
        result["transfer"] == steer.quants(specs, steer.Chat(HOT), steer.Chat(COLD), pairs=pairs)["transfer"]
    )


def test_a_small_context_does_not_change_calibration(cli, model):
    cli("vector", "contrast", "hot", "cold", "--context", 3, "-o", "v.gguf")
    assert steer.ControlVector.load("v.gguf") == steer.contrast_vector(model, "hot", "cold")


def test_vector_mix_and_lens_write_their_output_files(cli, input_files, model, vector):
    cli("vector", "mix", "v.gguf:0.5", "v.gguf:-1.5", "-o", "mixed.gguf")
    assert_close(steer.ControlVector.load("mixed.gguf").directions[2], -vector.directions[2])
    for name in ("c.gguf", "c.npz"):
        cli("lens", HOT, "--vs", COLD, "--layers", 2, "-o", name)
    assert_close(steer.ControlVector.load("c.gguf").directions[2], steer.States.load("c.npz").values[0, 0])
    assert (
        cli("vector", "show", "c.gguf", "--json")["llama_cpp_flags"] == "--control-vector-scaled c.gguf:1.0"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["lens", ""], "the prompt is empty"),
        (["lens", HOT, "--layers", "9"], "no layer 9"),
        (["lens", HOT, "--layers", "3-1"], "runs backwards"),
        (["lens", HOT, "--layers", "x"], "not a list of layers"),
        (["lens", HOT, "--top", 0], "at least 1"),
        (["lens", HOT, "--along", "cat"], "along"),
        (["generate", HOT, "--vector", "v.gguf:nan"], "finite"),
        (["generate", HOT, "--vector", "v.gguf:1e25"], "too strong"),
        (["generate", HOT, "--vector", "v.gguf:big"], "scale in v.gguf:big is not a number"),
        (["generate", HOT, "--vector", "absent.gguf:2"], "absent.gguf: no such control vector"),
        (["generate", HOT, "--bias", "cat"], "TEXT=20"),
        (["generate", HOT, "--cfg", 2], "needs a --vector"),
        (["generate", HOT, "--temperature", -1], "temperature"),
        (["generate", HOT, "--top-p", 0.5], "--top-p has no effect without a --temperature"),
        (["generate", HOT, "--seed", 1], "--seed has no effect without a --temperature"),
        (["sweep", HOT, "--cfgs", "1,2"], "cfgs needs a vector"),
        (["offsets", "pairs.csv", "--target", "cat"], "--target has no effect without --inject"),
        (["offsets", "pairs.csv", "--name", "pairs"], "--name has no effect without -o"),
        (["attention", HOT, "--at", 1, "--every-position"], "--at has no effect"),
        (["lens", HOT, "--by", "head", "--along", "a", "--along-vector", "v.gguf"], "--along has no effect"),
        (["compare", "--methods", "bias", "--share", 0.1], "layers and share need one of the methods"),
        (["embed", HOT, "-o", "x.npz", "--site", "embed", "--layers", 2], "layers cannot select"),
        (["lens", HOT, "--vs", HOT, "-o", "x.gguf"], "the contrast is zero"),
        (["lens", HOT, "--vs", HOT, "-o", "x.npz"], "the contrast is zero"),
        (["vector", "train", "-o", "x.gguf"], "give one of"),
        (["vector", "train", "pairs.csv", "-o", "pairs.csv"], "also an input"),
        (["vector", "mix", "v.gguf:2", "-o", "./v.gguf"], "also an input"),
        (
            ["vector", "train", "pairs.csv", "-o", "absent/x.gguf", "-m", "absent.gguf"],
            "directory absent does not exist",
        ),
        (["compare", "cases.csv", "--html", "x", "--csv", "x"], "same path"),
        (["lens", HOT, "--figure", "x.doc"], "must end in"),
    ],
)
def test_invalid_input_gives_one_error_message(cli, input_files, arguments, cause):
    files_before = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(*arguments, ok=False)
    assert cause in result.stderr
    assert (result.stderr.count("Error"), result.stdout.strip()) == (1, "")
    assert {path: path.read_bytes() for path in Path().iterdir()} == files_before


def test_an_output_never_overwrites_the_model(cli, model):
    assert "also an input" in cli("embed", HOT, "-o", model.path, ok=False).stderr
    assert (
        "also an input"
        in cli("model", "get", model.path, "--quant", "q8_0", "-o", model.path, ok=False).stderr
    )


def test_each_help_has_an_example_and_imports_no_large_library():
    assert all(
        "Example:\n  steer " in subcommand.help.replace("\n    ", "\n") for _, subcommand in every_command()
    )
    imported = run_cli_process("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "click" in imported
    assert not any(name in imported for name in ("llama_cpp", "numpy", "rich", "matplotlib"))


def test_shell_completion():
    result = run_cli_process(
        env={"_STEER_COMPLETE": "bash_complete", "COMP_WORDS": "steer lens x --by he", "COMP_CWORD": "4"}
    )
    assert result.stdout.split() == ["plain,head"]


def spawn_terminal(*arguments, **env):
    env = (
        {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
        | {"TERM": "xterm-256color"}
        | env
    )
    return pexpect.spawn(
        sys.executable, ["-m", "steer", *map(str, arguments)], env=env, encoding="utf-8", timeout=60
    )


def test_colour_in_a_terminal_unless_no_color_is_set(model):
    arguments = ("lens", HOT, "--vs", COLD, "-m", model.path)
    assert "38;5;" in spawn_terminal(*arguments).read()
    assert "38;5;" not in spawn_terminal(*arguments, NO_COLOR="1").read()


def test_a_long_task_shows_progress_and_stops_on_ctrl_c(model, tmp_path):
    (tmp_path / "cases.csv").write_text(
        "prompt,target\n" + "".join(f"case {index},cat\n" for index in range(5000))
    )
    process = spawn_terminal(
        "compare", tmp_path / "cases.csv", "-m", model.path, "--html", tmp_path / "r.html"
    )
    process.expect("comparing")
    process.sendintr()
    process.expect("Interrupted.", timeout=10)
    process.expect(pexpect.EOF)
    assert (process.wait(), list(tmp_path.glob("*html*"))) == (128 + signal.SIGINT, [])


def test_a_closed_pipe_prints_no_error(model):
    options = ["-n", "900", "--ban", "<|end|>", "-m", model.path]
    command = [sys.executable, "-m", "steer", "generate", HOT, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_chat_in_a_terminal(model, vector, tmp_path):
    vector.save(path := tmp_path / "my vector.gguf")
    process = spawn_terminal("chat", "-m", model.path, "-n", 5)
    process.delaybeforesend = None

    def send_line(line):
        process.sendline(line)
        process.expect_exact("you: ")
        return process.before.replace("\r\n", "\n")

    def generate_reply(*turns, **steering):
        messages = [
            {"role": "user" if index % 2 == 0 else "assistant", "content": text}
            for index, text in enumerate(turns)
        ]
        return steer.generate(model, steer.Chat(messages), steer.Steering(**steering), max_tokens=5).text

    def format_reply(*turns, **steering):
        return f"{escape_control_characters(generate_reply(*turns, **steering))}\n"

    process.expect_exact("you: ")
    assert "no reply yet" in send_line("/retry")
    assert format_reply("the dog") in send_line("the dog")
    send_line(f"/vector {path}")
    assert format_reply("the dog", vector=vector) in send_line("/retry")
    send_line("/scale -2")
    send_line("/cfg 1.5")
    send_line("/both")
    both_output = send_line("/retry")
    assert (
        format_reply("the dog") in both_output
        and format_reply("the dog", vector=-2 * vector, cfg=1.5) in both_output
    )
    assert "Steered minus clean" in send_line("/lens")
    assert "not a number" in send_line("/scale big")
    assert "no such control vector" in send_line("/vector ~v.gguf")
    send_line("/off")
    assert "cfg needs a vector" in send_line("/cfg 2")
    send_line("/bias cat=50")
    assert format_reply(
        "the dog", generate_reply("the dog", vector=-2 * vector, cfg=1.5), "and", bias={"cat": 50}
    ) in send_line("and")
    assert "/vector FILE[:SCALE]" in send_line("/help")
    process.sendline("/quit")
    process.expect(pexpect.EOF)
    assert process.wait() == 0
