"""Memory checks and the noise estimate, on the host and on an RPC server that has a GPU's constraints."""

import contextlib
import re

import gguf
import ggufs
import llama_cpp
import numpy as np
import pytest
import random_models
import tiny
from conftest import assert_close
from rpc_server import requires_no_gpu, start_server

import steer
from steer import memory
from steer.backend import bindings
from steer.backend.context import Context, ContextCapacity, ContextType, estimate_memory_use
from steer.backend.devices import Device
from steer.backend.loaded_model import LoadedModel
from steer.backend.precision import measure_excess_error
from steer.backend.rpc import open_connection, parse_addresses
from steer.engine import quantization_noise

PAIR = ["the cat and the dog and the hot dog was", "the cat and the dog and the cold dog was"]
LONG_CONTEXT = {"llama.context_length": 2**20}


@pytest.fixture(scope="module")
def write_model(tmp_path_factory):
    return lambda name, **options: random_models.write_model(
        name, tmp_path_factory.mktemp("random") / f"{name}.gguf", **options
    )


@pytest.fixture(scope="module")
def llama_path(write_model):
    return write_model("llama", metadata=LONG_CONTEXT | {"llama.block_count": 12})


def get_suggested_layers(error):
    return int(re.search(r"try --gpu-layers (\d+)", str(error.value))[1])


@requires_no_gpu
def test_weights_that_do_not_fit_get_a_layer_count_that_does(llama_path):
    with start_server(DEVICE_BYTES=llama_path.stat().st_size // 2) as server:
        with pytest.raises(
            steer.LimitError, match=r"llama.gguf does not fit on RPC: \d+ MB of weights"
        ) as error:
            steer.load(llama_path, rpc=server.address)
        count = get_suggested_layers(error)
        with steer.load(llama_path, rpc=server.address, gpu_layers=count) as model:
            assert len(steer.generate(model, "the dog", max_tokens=2).tokens) == 2
        with pytest.raises(steer.LimitError):
            steer.load(llama_path, rpc=server.address, gpu_layers=count + 2)


@requires_no_gpu
def test_a_context_that_does_not_fit_gets_a_layer_count_that_does(llama_path):
    def generate_first_token(gpu_layers):
        with steer.load(llama_path, rpc=server.address, gpu_layers=gpu_layers) as model:
            model.capture(["the dog"])
            return next(iter(steer.stream(model, "the dog", max_tokens=8000)))

    with start_server(DEVICE_BYTES=2 * llama_path.stat().st_size) as server:
        with pytest.raises(steer.LimitError, match=r"MB for a context of 8,192 tokens") as error:
            generate_first_token(-1)
        assert get_suggested_layers(error) > 0
        generate_first_token(get_suggested_layers(error))


@requires_no_gpu
def test_a_failed_allocation_is_the_same_error(llama_path):
    byte_count = llama_path.stat().st_size
    with start_server(MAX_BUFFER_BYTES=byte_count // 2) as server:
        with pytest.raises(steer.LimitError, match="does not fit on RPC") as error:
            steer.load(llama_path, rpc=server.address)
        assert get_suggested_layers(error) < 13
    with (
        start_server(MAX_BUFFER_BYTES=byte_count) as server,
        steer.load(llama_path, rpc=server.address) as model,
    ):
        with pytest.raises(steer.LimitError, match="does not fit on RPC.*a context of"):
            steer.generate(model, "the dog", max_tokens=50_000)
        model.capture(["the dog"])


@requires_no_gpu
def test_host_memory_checks_count_only_what_stays_on_the_host(llama_path, monkeypatch):
    steer.load(llama_path, gpu_layers=0).close()
    for name in ("get_total_bytes", "get_available_bytes"):
        monkeypatch.setattr(memory, name, lambda: llama_path.stat().st_size // 4)
    with start_server() as server:
        for options in ({"gpu_layers": 0}, {"gpu_layers": 3, "rpc": server.address}):
            with pytest.raises(steer.LimitError, match="this process may use"):
                steer.load(llama_path, **options)
        with steer.load(llama_path, rpc=server.address) as model:
            next(iter(steer.stream(model, "the dog", max_tokens=8000)))


@pytest.mark.parametrize("name", ["llama", "qwen35", "mamba2", "deepseek2", "jamba", "gemma4"])
@pytest.mark.parametrize("is_exact", [False, True])
def test_the_context_estimate_equals_what_llama_cpp_allocates(write_model, name, is_exact):
    capacity = ContextCapacity(cell_count=1024, sequence_count=32)
    with contextlib.closing(LoadedModel(write_model(name), gpu_layers=0)) as model:
        estimate = estimate_memory_use(model, capacity, is_exact=is_exact)
        with bindings.capture_log() as log_lines:
            Context(model, ContextType(has_callback=False, is_exact=is_exact), capacity)
    totals = re.findall(rb"llama_(?:kv_cache|memory_recurrent): size = +([\d.]+) MiB", b"".join(log_lines))
    score_bytes = is_exact * 4 * model.config.n_heads * 512 * 1024
    assert estimate.host_bytes - score_bytes == pytest.approx(2**20 * sum(map(float, totals)), rel=0.1)
    assert estimate.host_bytes > score_bytes


def test_recurrent_state_is_in_the_memory_check(write_model, monkeypatch):
    with steer.load(write_model("qwen35"), gpu_layers=0) as model:
        model.capture(["the dog"])
        monkeypatch.setattr(memory, "get_available_bytes", lambda: 8 * 2**20)
        model.capture(["the cat"])
        with pytest.raises(steer.LimitError, match="32 recurrent states needs"):
            model.capture([[1, token] for token in range(40)])


def test_apply_to_skips_multi_token_prediction_layers(write_model):
    source_path = write_model("qwen35", metadata={"qwen35.block_count": 2})
    metadata = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    path = ggufs.rewrite_model(source_path, source_path.with_name("mtp.gguf"), metadata=metadata)
    with steer.load(path, gpu_layers=0) as model:
        assert model.n_layers == 2
        vector = 10 * steer.ControlVector.create_for_model(model, tiny.generate_directions(2, model.width))
        expected, unsteered = (
            steer.generate(model, [1, 2, 3], steer.Steering(scale * vector), max_tokens=1).tokens[0]
            for scale in (1, 0)
        )
    with contextlib.closing(llama_cpp.Llama(str(path), n_threads=1, verbose=False)) as llama:
        vector.apply_to(llama)
        assert next(llama.generate([1, 2, 3], temp=0)) == expected != unsteered


@pytest.mark.parametrize("mantissa_bits", [0, 7, 10])
def test_a_devices_precision_is_measured(mantissa_bits):
    with (
        start_server(MANTISSA_BITS=mantissa_bits) as server,
        open_connection(*parse_addresses(server.address)) as connection,
    ):
        device = Device(connection.device_pointers[0])
        f32_error, f16_error = (
            measure_excess_error(device, each, 256) for each in (bindings.F32, bindings.F16)
        )
    # Rounding one operand gives a relative RMS error of 0.21 ulp at 1, averaged over a binade.
    assert f32_error == pytest.approx(0.21 * 2**0.5 / 2**mantissa_bits if mantissa_bits else 0, rel=0.1)
    assert (f16_error > 0) == (mantissa_bits == 7)  # the CPU rounds F16 products to 10 bits too


@requires_no_gpu
@pytest.mark.parametrize("name", ["llama", "qwen35", "deepseek2"])
@pytest.mark.parametrize("mantissa_bits", [7, 10])
def test_noise_estimates_a_devices_error_on_a_float_model(write_model, name, mantissa_bits):
    path = write_model(name)
    with steer.load(path, gpu_layers=0) as model:
        expected = steer.States.__sub__(*model.capture(PAIR))
    with start_server(MANTISSA_BITS=mantissa_bits) as server, steer.load(path, rpc=server.address) as model:
        actual = steer.States.__sub__(*model.capture(PAIR))
    error = np.linalg.norm(actual.values - expected.values, axis=-1) / np.linalg.norm(
        expected.values, axis=-1
    )
    assert expected.noise is None
    assert 0.5 < np.median(actual.noise / error) < 2.5
    assert_close(actual.values, expected.values, 0.2)


@pytest.mark.parametrize(
    "type_name",
    [
        pytest.param(name, marks=[] if name.startswith("iq3") else pytest.mark.large)
        for name in quantization_noise.PRECOMPUTED_ERRORS
    ],
)
def test_a_precomputed_error_equals_the_measured_one(type_name):
    measured = quantization_noise.measure_relative_error(gguf.GGMLQuantizationType[type_name.upper()])
    assert quantization_noise.PRECOMPUTED_ERRORS[type_name] == pytest.approx(measured, rel=0.01)


@pytest.mark.parametrize("type_name", ["IQ1_S", "IQ2_XS"])
def test_noise_on_an_iq_file_runs_no_quantiser(write_model, type_name, monkeypatch):
    source_path = write_model("llama")
    key = "steer.original_type.blk.0.attn_q.weight"
    metadata = {key: gguf.GGMLQuantizationType[type_name].value}
    path = ggufs.rewrite_model(source_path, source_path.with_name("iq.gguf"), metadata=metadata)
    with steer.load(path, gpu_layers=0) as model:
        monkeypatch.setattr(bindings.ggml, "ggml_quantize_chunk", None)
        assert model.capture(PAIR)[0].noise.min() > 0.01
