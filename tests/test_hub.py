"""Names and files on the hub, against a local stand-in."""

import hashlib
import json
import re
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import ggufs
import numpy as np
import pytest
import tiny
from conftest import assert_cli_error, run_cli_process

import steer
from steer.store.selection import choose_gguf
from steer.store.spec import HubReference, parse_hub_spec


def capture_states(spec, **options):
    with steer.load(spec, **options) as loaded:
        return loaded.capture([tiny.TEXT])[0].values


def test_choose_gguf_selects_by_quant_or_filename():
    names = [
        "m-Q4_K_M.gguf",
        "m-Q4_K_S.gguf",
        "m.BF16.gguf",
        "m-fp16.gguf",
        "mmproj-Q8_0.gguf",
        "Q6_K/m-Q6_K-00001-of-00002.gguf",
        "Q6_K/m-Q6_K-00002-of-00002.gguf",
    ]
    selected = [choose_gguf(names, quant, "r") for quant in (None, "f16", "bf16", "q6_k", "m-q4_k_s.gguf")]
    assert selected == [names[0], names[3], names[2], names[5], names[1]]
    with pytest.raises(steer.ModelError, match="no q4_k model; name one after a colon: .*m-Q4_K_M"):
        choose_gguf(names, "q4_k", "r")


@pytest.mark.parametrize(
    "sidecar",
    [
        *(
            f"{prefix}X-Q8_0.gguf"
            for prefix in ("mtp-", "dflash-", "eagle3-", "dspark-", "._", "mmproj-", "MTP/")
        ),
        "X.mmproj-Q8_0.gguf",
        "X-MTP-Q8_0.gguf",
        "X-DFlash2-Q8_0.gguf",
        "X.imatrix.gguf",
    ],
)
def test_a_sidecar_is_selected_only_by_its_filename(sidecar):
    for name, selector in [("X-Q8_0.gguf", "q8_0"), ("X-Q8_0.gguf", None), ("X-UD-Q4_K_XL.gguf", None)]:
        assert choose_gguf([sidecar, name], selector, "r") == name
    assert choose_gguf([sidecar, "X-Q4_0.gguf"], sidecar, "r") == sidecar
    with pytest.raises(steer.ModelError, match="has no q8_0 model"):
        choose_gguf([sidecar, "X-Q4_0.gguf"], "q8_0", "r")


@pytest.mark.parametrize(
    ("selector", "expected", "other"),
    [
        ("q4_k_xl", "X-UD-Q4_K_XL.gguf", "X-Q4_K_M.gguf"),
        ("ud-q4_k_xl", "UD-Q4_K_XL/X-UD-Q4_K_XL-00001-of-00002.gguf", "X-Q4_K_M.gguf"),
        ("iq2_m", "X-IQ2_M.gguf", "X-UD-IQ2_M.gguf"),
        ("ud-iq2_m", "X-UD-IQ2_M.gguf", "X-IQ2_M.gguf"),
        ("q8_0", "x.Q8_0.GGUF", "x.Q4_0.GGUF"),
        ("q4_k_m", "X.i1-Q4_K_M.gguf", "X.i1-Q4_K_S.gguf"),
        ("q4_0", "X_q4_0-it.gguf", "X-Q4_0_4_8.gguf"),
        ("mxfp4", "gpt-oss-20b-MXFP4.gguf", "gpt-oss-20b-F16.gguf"),
        ("mxfp4", "X-MXFP4_MOE.gguf", "X-Q8_0.gguf"),
        ("f16", "X.f16.gguf", "X.f16.q6_k.gguf"),
        ("q4_k_m", "X-imatrix-Q4_K_M.gguf", "X-Q8_0.gguf"),
        (None, "X-MTP-Q4_K_M.gguf", "mtp-X-MTP-Q8_0.gguf"),
        (None, "X-IQ3_S-mtp.gguf", "X-DFlash2-Q8_0.gguf"),
        (None, "X-MTP-Q4_K_M.gguf", "old/X-Q8_0.gguf"),
        (None, "Q8_0/X-Q8_0.gguf", "X-MTP-Q8_0.gguf"),
    ],
)
def test_publishers_naming_conventions(selector, expected, other):
    assert choose_gguf([expected, other], selector, "r") == expected


@pytest.mark.parametrize(
    ("spec", "revision", "path", "quant"),
    [
        ("https://huggingface.co/org/repo/ ", "main", "", None),
        ("http://www.huggingface.co/org/repo?library=gguf#usage", "main", "", None),
        ("https://huggingface.co/org/repo:Q8_0", "main", "", "q8_0"),
        ("https://huggingface.co/org/repo?show_file_info=Q8_0%2Fm.gguf", "main", "Q8_0/m.gguf", None),
        ("https://huggingface.co/org/repo/tree/v1.0/Q8_0", "v1.0", "Q8_0", None),
        ("https://huggingface.co/org/repo/tree/refs%2Fpr%2F2", "refs/pr/2", "", None),
        ("https://huggingface.co/org/repo/commit/abc123", "abc123", "", None),
        ("https://huggingface.co/org/repo/blob/refs/pr/2/a%20b.gguf", "refs/pr/2", "a b.gguf", None),
        ("https://huggingface.co/org/repo/blob/main/final/model.safetensors", "main", "final", None),
        ("https://hf.co/org/repo/resolve/v1/d/m.gguf?download=true", "v1", "d/m.gguf", None),
        ("hf.co/org/repo:Q4_K_M", "main", "", "q4_k_m"),
        ("hf.co/org/repo:latest", "main", "", None),
        ("hf.co/org/repo:M-Q4_K_M.gguf", "main", "M-Q4_K_M.gguf", None),
        ("huggingface.co/org/repo/m.gguf", "main", "m.gguf", None),
        ("hf://org/repo@refs%2Fpr%2F2/d", "refs/pr/2", "d", None),
        ("hf://models/org/repo/m.gguf", "main", "m.gguf", None),
        ("org/repo@v1:f16", "v1", "", "f16"),
        ("org/repo/d/m.gguf:q8_0", "main", "d/m.gguf", "q8_0"),
    ],
)
def test_hub_spellings(spec, revision, path, quant):
    expected = HubReference("org/repo", revision, path)
    assert parse_hub_spec(spec) == (expected, quant)
    assert parse_hub_spec(f"hf://{expected}") == (expected, None)


@pytest.mark.parametrize(
    ("spec", "expected_message"),
    [
        ("https://huggingface.co.example/org/repo", "not a Hugging Face URL"),
        ("https://huggingface.co/datasets/org/repo", "does not name a model repository"),
        ("hf://datasets/org/repo", "does not name a model repository"),
        ("hf.co/org", "does not name a model repository"),
        ("hf.co/org/repo/discussions/1", "does not name a model repository"),
        ("hf.co/org/repo/blob/main/pytorch_model.bin", "neither a GGUF file nor"),
        ("hf.co/org/repo/tree/..%2F..%2Fother", "unsafe file name"),
        ("org/repo/../../m.gguf", "unsafe file name"),
    ],
)
def test_invalid_hub_spellings_are_rejected(spec, expected_message):
    with pytest.raises(steer.ModelError, match=expected_message):
        parse_hub_spec(spec)


def compute_commit(files):
    return hashlib.sha1(b"".join(files.values())).hexdigest()


class MockHubHandler(BaseHTTPRequestHandler):
    """Mocks the hub's tree and resolve routes for one repository."""

    def do_HEAD(self):
        path = urlparse(self.path).path
        self.server.requests.append(unquote(path))
        route = re.fullmatch(r"(?:/api/models/org/repo/tree|/org/repo/resolve)/([^/]+)/?(.*)", path)
        revisions = self.server.revisions | {
            compute_commit(files): files for files in self.server.revisions.values()
        }
        files = revisions.get(route and unquote(route[1]), {})
        commit = compute_commit(files)
        if files and path.startswith("/api/"):
            body = json.dumps(
                [
                    {"type": "file", "path": name, "size": len(data), "oid": "0" * 40}
                    for name, data in files.items()
                ]
            ).encode()
        else:
            body = files.get(route and unquote(route[2]))
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
        self.send_header("Content-Length", len(body or b""))
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        server.files, server.requests = {}, []
        server.revisions = {"main": server.files}
        server.url = f"http://127.0.0.1:{server.server_port}"
        env = {
            "HF_ENDPOINT": server.url,
            "HOME": str(tmp_path),
            "OLLAMA_MODELS": str(tmp_path / "ollama"),
            "HF_HUB_CACHE": str(tmp_path / "hf"),
            "STEER_CACHE": str(tmp_path / "cache"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
        }
        server.run = lambda *arguments, caps=None, **extra_env: run_cli_process(
            *arguments, env=env | extra_env, caps=caps
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_gguf_repository_downloads_once_and_then_loads_offline(hub, model, tmp_path):
    ggufs.rewrite_model(model.path, tmp_path / "tiny-F32.gguf", split=15)
    hub.files |= {path.name: path.read_bytes() for path in tmp_path.glob("tiny*")}
    hub.files["tiny-Q4_0.gguf"] = b"not requested"
    assert_cli_error(
        hub.run("model", "get", "org/repo:f32", caps={resource.RLIMIT_FSIZE: 20_000}), "could not download"
    )
    assert hub.run("tokens", "the", "-m", "org/repo:F32").returncode == 0
    assert not any("Q4_0" in request for request in hub.requests)
    hub.requests.clear()
    assert hub.run("tokens", "the", "-m", "org/repo:F32").returncode == 0
    assert hub.run("model", "get", "org/repo:f32", HF_HUB_OFFLINE="1").stdout.endswith(
        "tiny-F32-00001-of-00003.gguf\n"
    )
    assert "tiny-F32" in hub.run("model", "list", "--json").stdout
    assert hub.requests == []
    assert_cli_error(hub.run("tokens", "the", "-m", "org/absent"), "it does not exist")


def test_concurrent_fetches_share_an_entry_that_a_new_revision_evicts(hub, tmp_path):
    def publish_revision(seed):
        hub.files |= {
            path.name: path.read_bytes()
            for path in tiny.write_checkpoint(tmp_path / "source", "llama", seed=seed).iterdir()
        }

    publish_revision(0)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: hub.run("model", "get", "org/repo"), range(2))
    assert first.stdout == second.stdout != ""
    old_states = capture_states(first.stdout.strip())
    publish_revision(1)
    new_path = hub.run("model", "get", "org/repo").stdout
    assert not np.allclose(capture_states(new_path.strip()), old_states)
    assert list((tmp_path / "cache").glob("*.gguf")) == [Path(new_path.strip())]
    assert new_path.strip() in hub.run("model", "info", "org/repo", "--json").stdout


def get_printed_path(process):
    assert process.returncode == 0, process.stderr
    return Path(process.stdout.strip())


def test_hub_file_is_fetched_at_its_revision_and_listed_by_a_name_that_loads_offline(hub, model, tmp_path):
    ggufs.rewrite_model(model.path, tmp_path / "m.gguf", split=15)
    shards = {f"F32/{path.name}": path.read_bytes() for path in tmp_path.glob("m-*")}
    hub.revisions["refs/pr/1"] = shards
    hub.files |= dict.fromkeys([*shards, "mtp-m-Q8_0.gguf"], b"not requested")
    hub.files["m-Q8_0.gguf"] = model.path.read_bytes()
    url = f"{hub.url}/org/repo/resolve/refs%2Fpr%2F1/F32/m-00002-of-00003.gguf?download=true"
    shard_path = get_printed_path(hub.run("model", "get", url))
    np.testing.assert_array_equal(capture_states(shard_path), capture_states(model.path))
    main_path = get_printed_path(hub.run("model", "get", "hf.co/org/repo:Q8_0"))
    assert main_path.name == "m-Q8_0.gguf"
    assert_cli_error(hub.run("model", "get", "org/repo/absent.gguf"), "has no file absent.gguf")
    assert_cli_error(hub.run("model", "get", "hf.co/org/repo/tree/absent"), "org/repo@absent")
    assert_cli_error(hub.run("model", "remove", "org/repo:q8_0"), "hf cache rm model/org/repo")

    hub.requests.clear()
    rows = json.loads(hub.run("model", "list", "--json").stdout)["rows"]
    assert {Path(row["path"]) for row in rows} == {shard_path, main_path}
    for row in rows:
        assert row["path"] in hub.run("model", "info", "--json", STEER_MODEL=row["name"]).stdout
    quantized_path = get_printed_path(hub.run("model", "get", main_path, "--quant", "q4_0"))
    assert hub.run("model", "remove", "org/repo").returncode == 0
    assert (main_path.exists(), quantized_path.exists(), hub.requests) == (True, False, [])

    (store_path := tmp_path / ".lmstudio/models/org/repo/m-Q8_0.gguf").parent.mkdir(parents=True)
    store_path.write_bytes(main_path.read_bytes())
    assert get_printed_path(hub.run("model", "get", "org/repo:q8_0")) == main_path
    store_path.write_bytes(b"another model")
    assert_cli_error(hub.run("model", "get", "org/repo:q8_0"), "hf://org/repo:q8_0, lmstudio:org/repo/m-Q8_0")


def test_conversions_of_two_revisions_coexist_and_are_removed_separately(hub, model, tmp_path):
    def read_checkpoint(prefix, seed):
        directory = tiny.write_checkpoint(tmp_path / f"source{seed}", "llama", seed=seed)
        return {prefix + path.name: path.read_bytes() for path in directory.iterdir()}

    hub.files |= read_checkpoint("", 1)
    hub.revisions["step1"] = hub.files | read_checkpoint("final/", 0)
    main_path = get_printed_path(hub.run("model", "get", "org/repo"))
    branch_path = get_printed_path(
        hub.run("model", "get", "https://huggingface.co/org/repo/tree/step1/final")
    )
    np.testing.assert_array_equal(capture_states(branch_path), capture_states(model.path))
    downloads = set((tmp_path / "hf").rglob("*"))
    hub.requests.clear()
    assert hub.run("model", "remove", "hf://org/repo@step1/final").returncode == 0
    assert (main_path.exists(), branch_path.exists()) == (True, False)
    assert (set((tmp_path / "hf").rglob("*")), hub.requests) == (downloads, [])


def test_hub_listing_rejects_path_traversal(hub, model, tmp_path):
    hub.files["../../../../escaped.gguf"] = model.path.read_bytes()
    assert_cli_error(hub.run("model", "get", "org/repo"), "unsafe file name")
    assert not list(tmp_path.rglob("escaped*"))
