"""Offloading to real llama.cpp RPC servers on loopback."""

import json
import os
import re
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from conftest import assert_cli_error, assert_close, run_cli_process
from llama_source import get_source_directory
from rpc_server import build_programs, find_free_port, requires_no_gpu, start_server

import steer
from steer.backend import bindings, rpc

pytestmark = requires_no_gpu


@pytest.fixture
def server():
    with start_server() as started:
        yield started


def run_workload(model):
    """States, steered states and generations that cover both context types and llama.cpp's own vector."""
    steering = steer.Steering(steer.ControlVector(tiny.generate_directions(model.n_layers, model.width)))
    states = [
        model.capture([tiny.TEXT, "the hot"], site=site, steering=each)[0].values
        for site in ("resid", "attn_out")
        for each in (steer.Steering(), steering)
    ]
    jobs = [("the dog", steering), ("the cat", steer.Steering())]
    generations = [
        steer.generate(model, *jobs[0], max_tokens=6),
        *steer.generate_many(model, jobs, max_tokens=6),
    ]
    return np.stack(states), [generation.tokens for generation in generations]


def assert_same_results(actual_model):
    with steer.load(actual_model.path, gpu_layers=0, threads=1) as cpu_model:
        assert (cpu_model.info()["gpu"], cpu_model.provenance["backend"][:3]) == (False, "CPU")
        expected_states, expected_tokens = run_workload(cpu_model)
    states, tokens = run_workload(actual_model)
    assert_close(states, expected_states, 1e-5)
    assert tokens == expected_tokens


@pytest.mark.parametrize("name", ["llama", "lfm2", "qwen3moe"])
def test_results_equal_those_of_the_cpu(family, server, name):
    with steer.load(family(name).path, rpc=server.address, threads=1) as remote:
        assert (remote.info()["gpu"], remote.provenance["backend"], remote.has_noise) == (True, "RPC", False)
        assert_same_results(remote)


def test_partial_offload_is_named(model, server):
    with steer.load(model.path, rpc=server.address, gpu_layers=3, threads=1) as remote:
        assert re.fullmatch(r"RPC\+CPU\S* \(3 of 5 layers offloaded\)", remote.provenance["backend"])
        assert_same_results(remote)


def test_a_model_too_large_for_one_server_runs_on_two(family):
    path = family("llama").path
    capacity = {"DEVICE_BYTES": path.stat().st_size * 2 // 3}
    with start_server(**capacity) as first, start_server(**capacity) as second:
        with pytest.raises(steer.LimitError, match="does not fit on RPC:"):
            steer.load(path, rpc=first.address)
        steer.load(path, rpc=[first.address, second.address]).close()


def test_a_model_larger_than_the_hosts_memory_runs_on_a_server(model, server, tmp_path):
    total_bytes = model.path.stat().st_size // 2
    (tmp_path / "sitecustomize.py").write_text(
        "import psutil\n"
        f"report = psutil.virtual_memory()._replace(total={total_bytes})\n"
        "psutil.virtual_memory = lambda: report\n"
    )
    search_path = os.pathsep.join([str(tmp_path), str(Path(steer.__file__).parents[1])])
    environment = {"PYTHONPATH": search_path, "STEER_CACHE": str(tmp_path)}
    arguments = "generate", "the", "-n", 1, "-m", model.path, "--threads", 1
    assert_cli_error(run_cli_process(*arguments, env=environment), "this process may use")
    process = run_cli_process(*arguments, "--rpc", server.address, env=environment)
    assert process.returncode == 0, process.stderr


def test_two_servers_share_the_layers(model, server):
    alias = server.address.replace("127.0.0.1", "localhost")
    with (
        start_server() as second,
        steer.load(model.path, rpc=[f"{server.address},{second.address}", alias]) as remote,
    ):
        assert remote.provenance["backend"] == "RPC+RPC"
        assert_same_results(remote)


def test_a_server_does_not_reach_later_loads(model, server):
    with (
        steer.load(model.path, rpc=server.address),
        steer.load(model.path) as local,
        start_server() as second,
    ):
        assert local.provenance == model.provenance
        assert local.config.can_stop_early == model.config.can_stop_early
        with steer.load(model.path, rpc=second.address) as other:
            server.kill()
            assert_same_results(other)
        assert_same_results(local)


def test_a_server_is_shared_in_a_process_and_released_on_close(model, server, monkeypatch):
    monkeypatch.setattr(rpc, "TIMEOUT_SECONDS", 1)
    address = rpc.parse_addresses(server.address)[0]
    with steer.load(model.path, rpc=server.address) as first:
        with steer.load(model.path, rpc=server.address) as second, ThreadPoolExecutor(2) as pool:
            (first_states, _), (second_states, _) = pool.map(run_workload, [first, second])
            np.testing.assert_array_equal(first_states, second_states)
        with pytest.raises(steer.ModelError, match="one client at a time"):
            rpc._check_server(address, address)
        assert_same_results(first)
    rpc._check_server(address, address)


def test_a_stream_continues_after_other_buffers_are_freed(model, server):
    expected = steer.generate(model, "the dog", max_tokens=8)
    with steer.load(model.path, rpc=server.address) as remote:
        stream = steer.stream(remote, "the dog", max_tokens=8)
        for _ in stream:
            steer.load(model.path, rpc=server.address).close()
        assert stream.result.tokens == expected.tokens


def test_stored_results_name_the_backend_but_not_the_host(cli, server, tmp_path):
    for option in (["--rpc", server.address], [f"--rpc={server.address}"]):
        result = cli("lens", "the dog", *option, "--json", "--html", "page.html")
        assert result["provenance"]["backend"] == "RPC"
        assert "HOST:PORT" in result["provenance"]["command"]
        assert "127.0.0.1" not in json.dumps(result) + (tmp_path / "page.html").read_text()
    cli("vector", "contrast", "hot", "cold", "--rpc", server.address, "-o", "v.gguf")
    assert steer.ControlVector.load("v.gguf").about["backend"] == "RPC"


@pytest.mark.parametrize(
    "address",
    [
        "",
        "localhost",
        "localhost:",
        ":1",
        "localhost:0",
        "localhost:65536",
        "localhost:1,",
        "[::1]:1",
        "a\0:1",
    ],
)
def test_an_invalid_address_is_rejected(model, address):
    with pytest.raises(steer.InputError, match="rpc must be HOST:PORT"):
        steer.load(model.path, rpc=address)


def test_rpc_with_no_offloaded_layers_is_rejected(model, server):
    with pytest.raises(steer.InputError, match="--gpu-layers 0 offloads none"):
        steer.load(model.path, rpc=server.address, gpu_layers=0)


def test_a_build_without_rpc_says_how_to_get_it(model, server, monkeypatch):
    monkeypatch.setattr(bindings.ggml, "ggml_backend_reg_by_name", lambda name: None)
    monkeypatch.delenv("GGML_BACKEND_PATH", raising=False)
    with pytest.raises(steer.ModelError, match="no RPC backend.*-DGGML_RPC=ON .*llama-cpp-python==0.3.38"):
        steer.load(model.path, rpc=server.address)


def test_a_server_that_is_down_is_an_error_and_releases_the_others(model, server):
    address = f"127.0.0.1:{find_free_port()}"
    with pytest.raises(steer.ModelError, match=f"cannot connect to the RPC server {address}"):
        steer.load(model.path, rpc=[server.address, address])
    assert run_cli_process("model", "info", "-m", model.path, "--rpc", server.address).returncode == 0


def test_the_protocol_version_is_that_of_the_pinned_source():
    header = (get_source_directory() / "ggml/include/ggml-rpc.h").read_text()
    assert tuple(map(int, re.findall(r"define RPC_PROTO_\w+ +(\d+)", header))) == rpc.PROTOCOL_VERSION


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (struct.pack("<Q3B25x", 28, 9, 0, 0), "has protocol version 9.0.0, not 10.0.2"),
        (struct.pack("<Q3B25x", 28, 10, 0, 1), "has protocol version 10.0.1"),  # llama.cpp accepts this one
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "is not a llama.cpp RPC server"),
        (b"", "is not a llama.cpp RPC server"),
    ],
)
def test_another_protocol_is_rejected(model, reply, cause):
    build_programs()

    def send_reply():
        with listener.accept()[0] as client:
            client.recv(64)
            client.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.settimeout(30)
        pool.submit(send_reply)
        with pytest.raises(steer.ModelError, match=cause):
            steer.load(model.path, rpc=f"127.0.0.1:{listener.getsockname()[1]}")


def test_a_server_lost_between_calls_is_an_error_and_can_be_restarted(model, server):
    with start_server() as second:
        addresses = [server.address, second.address]
        with steer.load(model.path, rpc=addresses) as remote:
            run_workload(remote)
            server.kill()
            for run_call in (run_workload, lambda each: steer.generate(each, [1, 2])):
                with pytest.raises(steer.ModelError, match=f"lost the RPC server {server.address}"):
                    run_call(remote)
        with start_server(int(server.address.split(":")[1])), steer.load(model.path, rpc=addresses) as remote:
            assert_same_results(remote)


def test_a_server_lost_during_a_call_ends_the_process_with_one_message(model, server):
    script = f"""
import os, steer
from steer.backend.graph_node import GraphNode
read_rows = GraphNode.read_rows
GraphNode.read_rows = lambda node: os.kill({server.process.pid}, 9) or read_rows(node)
steer.load({str(model.path)!r}, rpc={server.address!r}).capture(["the dog"])
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert_cli_error(process, f"lost the RPC server {server.address} during a call")
