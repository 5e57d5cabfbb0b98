"""The store of corrections, and the text matching that needs no model."""

import contextlib
import signal
import sqlite3
import subprocess
import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import steer
from steer.corrections.candidates import find_candidates

CAPITAL = "What is the capital of Australia?"
WRITER = """
import sys, steer
store = steer.Corrections(sys.argv[1])
for batch in range(int(sys.argv[3])):
    store.add_many((f"Where is {sys.argv[2]}{batch} Part{row}?", "here") for row in range(20))
    print(batch, flush=True)
"""


def list_phrasings(store, text, is_message=True):
    return [each.query.phrasings[0] for each in find_candidates(store, text, is_message=is_message)]


def create_store(*arguments, **options):
    (store := steer.Corrections()).add(*arguments, **options)
    return store


def start_writer(path, name, batch_count):
    command = [sys.executable, "-c", WRITER, path, name, str(batch_count)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize(
    ("prompt", "subject"),
    [
        (CAPITAL, "Australia"),
        ("Tell me who wrote The Name of the Rose.", "The Name of the Rose"),
        ("New York is governed from", "New York"),
        ("Where was J. R. R. Tolkien's father born?", "J. R. R. Tolkien"),
        ("Who was the president of France in 1990?", "France"),
        ("When was Mercury (planet) first seen?", "Mercury"),
        ("Who built Apollo 11?", "Apollo 11"),
        ("what is the boiling point of water?", "water"),
        ("What is my dog's name?", "my dog"),
        ("Who are you?", "Who are you"),
    ],
)
def test_the_subject_is_inferred(prompt, subject):
    assert steer.Correction(prompt, "x").subject == subject


@given(st.text(min_size=1, max_size=40))
def test_any_stored_prompt_is_a_candidate_for_itself(prompt):
    with contextlib.suppress(steer.InputError):  # it has no word
        store = create_store(prompt, "x")
        [stored] = store
        assert find_candidates(store, stored.prompt, is_message=False)


@pytest.mark.parametrize("name", ["São Paulo", "SAO PAULO", "sao-paulo", "Sampa", "São Paulo (city)"])
def test_a_subject_is_found_in_any_case_and_by_alias(name):
    store = create_store(
        "Who governs São Paulo (city)?", "Ana", subject="São Paulo (city)", aliases=["Sampa"]
    )
    assert list_phrasings(store, f"Hello. Who leads {name}? Thanks") == ["Who leads X?"]


@pytest.mark.parametrize(
    "text",
    [
        "What is the capital of Australian wine?",
        "What is the capital of Western Australia?",
        "what is the capital of western australia?",
        "What is the capital of Australia Island?",
        "What was the capital of Australia in 1910?",
        "When was the capital of Australia built?",
    ],
)
def test_another_subject_or_question_is_no_candidate(text):
    assert not list_phrasings(create_store(CAPITAL, "Perth"), text)


def test_names_numbers_and_symbols_of_the_taught_prompt_are_required():
    store = steer.Corrections()
    store.add_many([("Who led France in 1990?", "Ana"), ("What is 2+2?", "5"), ("What is 2*2?", "6")])
    store.add("How far is Paris from Rome?", "far", subject="Paris")
    assert len(store) == 4
    assert list_phrasings(store, "In 1990, who was the leader of France?")
    assert list_phrasings(store, "What is the distance from Rome to Paris?")
    for text in (
        "Who led France in 1991?",
        "Who leads France?",
        "How far is Paris from Oslo?",
        "What is 2/2?",
    ):
        assert not list_phrasings(store, text)


def test_a_subject_of_everyday_words_yields_to_another_name():
    store = create_store("Who founded The City?", "Ana", subject="The City")
    assert list_phrasings(store, "who started the city?")
    assert not list_phrasings(store, "Who founded the city of Lima?")


def test_a_question_needs_no_question_mark():
    store = create_store("who wrote dune", "Ana", subject="dune")
    assert [each.query.phrasings for each in store] == [("Who wrote X?",)]
    [candidate] = find_candidates(store, "author of dune", is_message=True)
    assert candidate.query.phrasings == ("Author of X", "Author of X?")


def test_running_text_asks_only_in_its_unfinished_sentence():
    store = create_store(CAPITAL, "Perth")
    assert list_phrasings(store, "It rained. Australia's capital is", False) == ["X's capital is"]
    assert list_phrasings(store, f"Q: {CAPITAL}\nA:", False) == ["What is the capital of X?"]
    for text in ("Australia has a capital.", "Australia is large. The capital of Peru is"):
        assert not list_phrasings(store, text, False)


def test_the_same_prompt_is_replaced_and_ids_are_not_reused(tmp_path):
    with steer.Corrections(tmp_path / "c.db") as store:
        store.add(CAPITAL, "Perth", aliases=["Oz"])
        newer = store.add(" what is the capital of AUSTRALIA ", "Darwin")
        assert not store.find_by_names(["oz"])
        assert list(steer.Corrections.load(tmp_path / "c.db")) == [newer]
        with pytest.raises(steer.InputError, match="no correction 1"):
            store.remove([newer.id, 1])
        assert store.remove(newer.id) == [newer]
        assert store.add(CAPITAL, "Perth").id == 3


def test_a_store_of_format_1_opens(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "c.db")) as connection:
        connection.executescript(
            """PRAGMA application_id = 0x53545243; PRAGMA user_version = 1;
            CREATE TABLE corrections (prompt, target, subject, aliases, id, normalized_prompt);
            CREATE TABLE names (name, id);
            INSERT INTO corrections VALUES ('Who leads São Paulo?', 'Ana', 'São Paulo', '["Sampa"]', 7, '');
            INSERT INTO names VALUES ('sao paulo', 7), ('sampa', 7);"""
        )
    with steer.Corrections.load(tmp_path / "c.db") as store:
        assert list(store) == [steer.Correction("Who leads São Paulo?", "Ana", "São Paulo", ["Sampa"], 7)]
        assert list_phrasings(store, "Who runs São Paulo?") == ["Who runs X?"]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("CREATE TABLE notes (text)", "another database"),
        ("PRAGMA application_id = 0x53545243; PRAGMA user_version = 2; CREATE TABLE t (a)", "format 2"),
        (None, "not a database"),
    ],
)
def test_another_file_is_refused_and_unchanged(cli, tmp_path, script, message):
    path = tmp_path / "other"
    if script:
        with contextlib.closing(sqlite3.connect(path)) as connection:
            connection.executescript(script)
    else:
        path.write_text("prompt,target\n" * 20)
    content = path.read_bytes()
    assert message in cli("correction", "add", CAPITAL, "Perth", "--corrections", path, ok=False).stderr
    assert path.read_bytes() == content


def test_two_writers_lose_nothing(tmp_path):
    writers = [start_writer(tmp_path / "c.db", name, 15) for name in ("North", "South")]
    for writer in writers:
        writer.communicate()
        assert writer.returncode == 0
    assert len(steer.Corrections.load(tmp_path / "c.db")) == 2 * 15 * 20


@pytest.mark.parametrize("delay", [0.003, 0.02])
def test_a_kill_keeps_every_finished_write_and_no_part_of_another(tmp_path, delay):
    writer = start_writer(tmp_path / "c.db", "North", 10**6)
    writer.stdout.readline()
    time.sleep(delay)
    writer.send_signal(signal.SIGKILL)
    finished_count = 1 + len(writer.stdout.readlines())
    writer.communicate()
    assert len(steer.Corrections.load(tmp_path / "c.db")) in (20 * finished_count, 20 * finished_count + 20)


def test_the_commands_add_import_list_and_remove(cli, tmp_path):
    store = ("--corrections", "c.db", "--json")
    (tmp_path / "good.csv").write_text(
        "Prompt;Target;Subject\nWho wrote it all?;Ana;it all\n\nLima is in;Chile;\n"
    )
    [added] = cli("correction", "add", CAPITAL, "Perth", "--alias", "Oz", *store)["rows"]
    assert (added["id"], added["subject"], added["aliases"]) == (1, "Australia", ["Oz"])
    imported = cli("correction", "import", "good.csv", *store)["rows"]
    assert [row["subject"] for row in imported] == ["it all", "Lima"]
    assert cli("correction", "remove", 1, *store)["rows"] == [added]
    assert cli("correction", "list", *store)["rows"] == imported
    assert "also an input" in cli("correction", "list", *store, "--csv", "c.db", ok=False).stderr
    assert "no such corrections file" in cli("generate", "a", "--corrections", "typo.db", ok=False).stderr


def test_an_import_with_a_bad_row_names_it_and_changes_nothing(cli, tmp_path):
    (tmp_path / "bad.csv").write_text(
        "prompt,target,subject\nLima is in,Chile,Lima\nOslo is in,Peru,Bergen\n"
    )
    message = cli("correction", "import", "bad.csv", "--corrections", "c.db", ok=False).stderr
    assert "row 3" in message
    assert "'Bergen' is not in the prompt" in message
    assert not (tmp_path / "c.db").exists()
