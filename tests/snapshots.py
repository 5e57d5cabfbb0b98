"""The output of every result kind on the tiny F32 llama. Run this file to rewrite the stored snapshots."""

import contextlib
import html
import json
import os
import re
import shlex
import tempfile
from pathlib import Path

import tiny
from click.testing import CliRunner

import steer
from steer.cli import command

DIRECTORY = tiny.REFERENCE_DIRECTORY / "snapshots"
HOT, COLD = "' the hot dog was'", "' the cold dog was'"
CONTRAST = f"{HOT} --vs {COLD} --top 1"
COMMAND_LINES = frozendict(
    tokens=f"tokens {HOT}",
    info="model info",
    saved="model get llama.gguf",
    models="model list",
    embed=f"embed {HOT} -o states.npz",
    replies=f"generate {HOT} -n 2 --bias 'red dog=50'",
    logit_lens=f"lens {HOT} --top 2 --layers 2-3",
    lens=f"lens {CONTRAST} --vs ' dog was' --track cat --layers 2-3",
    lens_by_position=f"lens {CONTRAST} --by position --layers 3",
    sublayer=f"lens {CONTRAST} --by sublayer --layers 2",
    head=f"lens {CONTRAST} --by head --layers 2",
    neuron=f"lens {CONTRAST} --by neuron --layers 2",
    attention=f"attention {HOT} --layers 2",
    attention_pair=f"attention {HOT} --vs {COLD} --layers 2",
    patch=f"patch {HOT} --from {COLD} --target cat --layers 2-3 -n 1",
    patch_heads=f"patch {HOT} --from {COLD} --words cat,dog --against red --by head --at -1 --layers 2",
    axes=f"axes axes.csv --pair {HOT} {COLD} --target cat --layers 2 --top 1",
    offsets=f"offsets pairs.csv --inject {HOT} --target cat --layers 2 --top 1",
    probe=f"probe labels.csv {HOT} --layers 0",
    across=f"across {CONTRAST} --track cat -m llama.gguf -m llama.gguf",
    quants=f"quants {CONTRAST} --pairs pairs.csv --target cat -m llama.gguf -m llama.gguf",
    rank=f"rank {HOT} 'red dog' --vector v.gguf --layers 2-3 --top 2",
    vector="vector show v.gguf v.gguf --top 1",
    vector_trained="vector train pairs.csv --layers 2 --no-calibrate -o trained.gguf",
    sweep=f"sweep {HOT} --vector v.gguf --scales 0,1 --biases 0,50 --target cat -n 1",
    compare="compare cases.csv --methods none,contrastive --share 0.1 -n 2",
)
INPUT_FILES = frozendict(
    {
        "pairs.csv": "positive,negative\nthe hot dog,the cold dog\nthe hot cat,the cold cat\na hot,a cold\n",
        "cases.csv": "prompt,target\nthe dog,cat\nthe cat,red\n",
        "labels.csv": "text,label\nthe dog,d\nred dog,d\nthe cat,c\nred cat,c\n",
        "axes.csv": "axis,positive,negative\nheat,hot,cold\ncolour,red,blue\n",
    }
)
MACHINE_DEPENDENT_KEYS = ("threads", "gpu", "backend", "bytes", "steer", "llama-cpp-python")


def write_inputs(model):
    Path("llama.gguf").write_bytes(model.path.read_bytes())
    steer.ControlVector.create_for_model(model, tiny.generate_directions(model.n_layers, model.width)).save(
        "v.gguf"
    )
    for name, content in INPUT_FILES.items():
        Path(name).write_text(content)


def remove_directory(text):
    return text.replace(f"{Path.cwd()}/", "")


def run_command(command_line):
    environment = {"STEER_MODEL": "llama.gguf", "STEER_CACHE": "cache", "COLUMNS": "200"}
    environment |= {"HOME": "home", "OLLAMA_MODELS": "ollama"}  # hides the user's own models
    process = CliRunner().invoke(command, shlex.split(command_line), env=environment, catch_exceptions=False)
    assert process.exit_code == 0, process.output
    return remove_directory(process.stdout)


def mask_object(items):
    return {key: "masked" if key in MACHINE_DEPENDENT_KEYS else value for key, value in items}


def normalize_lines(text):
    """Drop padding and rules, whose widths depend on the digits, and the machine-dependent fields."""
    lines = (" ".join(line.replace("─", "").split()) for line in text.splitlines())
    return [line for line in lines if line and not re.match("(threads|gpu|backend) ", line)]


def extract_tables(page):
    """The text of an HTML report's detailed tables, a row to a line."""
    tables = re.findall(
        r'<h2>([^<]*)</h2>\n<div class="scroll"><table class="rows">(.*?)</table>', page, re.S
    )
    markup = "\n".join(f"{heading}\n{' '.join(rows.split())}" for heading, rows in tables)
    return html.unescape(re.sub("<[^>]*>", "", re.sub("</t[dh]>", " ", markup.replace("</tr>", "\n"))))


def record_snapshot(name):
    """Run one command in the current directory, which `write_inputs` has filled."""
    command_line = COMMAND_LINES[name]
    terminal_text = run_command(f"{command_line} --html report.html --csv rows.csv")
    page = remove_directory(Path("report.html").read_text(encoding="utf-8"))
    return {
        "terminal": normalize_lines(terminal_text),
        "detailed_tables": normalize_lines(extract_tables(page)),
        "csv_header": Path("rows.csv").read_text(encoding="utf-8-sig").partition("\n")[0].replace('"', ""),
        "json": json.loads(
            run_command(f"{command_line} --json"),
            object_pairs_hook=mask_object,
            parse_float=lambda digits: float(f"{float(digits):.6g}"),
        ),
    }


def update_snapshots():
    DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        os.environ["STEER_CACHE"] = str(Path("conversions").resolve())
        with steer.load(tiny.write_checkpoint(Path("llama").resolve(), "llama")) as model:
            write_inputs(model)
        for name in COMMAND_LINES:
            content = json.dumps(record_snapshot(name), indent=1, ensure_ascii=False)
            (DIRECTORY / f"{name}.json").write_text(f"{content}\n", encoding="utf-8")


if __name__ == "__main__":
    update_snapshots()
