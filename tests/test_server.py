"""The OpenAI client against a real server. Replies are compared with those of the library."""

import json
import signal
import socket
from collections import Counter

import numpy as np
import openai
import pytest
import server_load
from conftest import assert_close
from http_server import start_server, start_server_process, wait_until
from starlette.testclient import TestClient

import steer
from steer import Chat, Sampling, Steering
from steer.scoring import compute_logits
from steer.server.access import MAX_BODY_BYTES

HOT, COLD = " the hot dog was", " the cold cat was"
MESSAGES = [{"role": "user", "content": HOT}]


@pytest.fixture(scope="module")
def named(model):
    return server_load.create_named_steering(model)


@pytest.fixture(scope="module")
def server(model, named):
    with start_server(model, **named) as connection:
        yield connection


@pytest.fixture(scope="module")
def no_end(model):
    """A `logit_bias` with which a reply runs to `max_tokens`."""
    return {str(token): -100 for token in range(model.n_vocab) if model.tokenizer.is_end_token(token)}


def generate_text(model, prompt, steering=None, **options):
    return steer.generate(model, prompt, steering, **{"max_tokens": 8} | options).text


def assert_error(response, status, cause):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]
    assert not any(name.startswith("access-control") for name in response.headers)


def test_chat_reply_and_usage(server, model):
    messages = [
        {"role": "developer", "content": " red"},
        {"role": "user", "content": [{"type": "text", "text": HOT}]},
    ]
    response, prompt = server.chat(messages, seed=None), Chat(HOT, system=" red")
    expected = steer.generate(model, prompt, max_tokens=8)
    [choice] = type(response).model_validate(response.to_dict()).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.stop == "length"
    assert response.usage.prompt_tokens == len(model.encode(prompt))
    assert response.usage.total_tokens == response.usage.prompt_tokens + 8


def test_steering_by_field_and_by_model_name(server, model, named):
    up, side, tuned = *named["vectors"].values(), named["loras"]["tuned"]
    cases = [
        (model.name, {}, Steering()),
        ("up:-1+tuned", {"vectors": {"up": -1}, "loras": {"tuned": 1}}, Steering(-up, lora=tuned)),
        ("side:+2+up:0.5", {"vectors": {"up": 0.5, "side": 2}}, Steering(side * 2 + up * 0.5)),
        ("side+cfg:3", {"vectors": {"side": 1}, "cfg": 3}, Steering(side, cfg=3)),
        ("side", {"vectors": {"side": 1}}, Steering(side)),
        ("up:0+cfg:2", {"loras": {"tuned": 0}, "cfg": 2}, Steering()),
    ]
    expected = [generate_text(model, HOT, steering) for *_, steering in cases]
    assert len(set(expected)) == 5
    for (model_id, field, _), text in zip(cases, expected, strict=True):
        assert server.complete(HOT, model_id).choices[0].text == text
        assert server.complete(HOT, extra_body={"steering": field}).choices[0].text == text


def test_streams_equal_whole_replies_with_stop_texts_and_split_characters(server, model):
    text = generate_text(model, Chat(HOT), max_tokens=60)
    stop = next(part for start in range(20, 50) if "\ufffd" not in (part := text[start : start + 2]))
    for options in ({}, {"stop": stop}, {"stop": [stop + "\0never"]}):
        whole = server.chat(HOT, max_tokens=60, logprobs=True, **options)
        assert whole.choices[0].message.content == generate_text(model, Chat(HOT), max_tokens=60, **options)
        with server.client.chat.completions.stream(
            model="base", messages=MESSAGES, temperature=0, max_tokens=60, logprobs=True,
            stream_options={"include_usage": True}, **options,
        ) as stream:  # fmt: skip
            assert sum(event.type == "content.delta" for event in stream) > 5
            streamed = stream.current_completion_snapshot
        assert streamed.usage == whole.usage
        assert streamed.choices[0].message.content == whole.choices[0].message.content
        assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
        assert len(streamed.choices[0].logprobs.content) == whole.usage.completion_tokens
    assert server.chat(HOT, max_tokens=60, stop=stop).choices[0].finish_reason == "stop"


def test_seed_and_several_prompts_and_choices(server, model):
    options = {"temperature": 0.9, "top_p": 0.9, "seed": 7}
    response = server.complete([HOT, model.encode(COLD)], n=2, **options)
    jobs = [(prompt, Steering()) for prompt in (HOT, HOT, COLD, COLD)]
    expected = steer.generate_many(model, jobs, max_tokens=8, sampling=Sampling(**options))
    assert [(each.index, each.text) for each in response.choices] == list(enumerate(map(str, expected)))
    assert len(set(map(str, expected))) == 4
    assert response.usage.prompt_tokens == len(model.encode(HOT) + model.encode(COLD))


def test_logprobs_equal_the_scores_of_the_reply(server, model, named):
    steering = Steering(named["vectors"]["side"], cfg=1.5)
    tokens = steer.generate(model, Chat(HOT), steering, max_tokens=8, sampling=Sampling(1.5, seed=1)).tokens
    [score] = steer.score_continuations(model, [(Chat(HOT), tokens, steering)])
    options = {"temperature": 1.5, "seed": 1}
    content = (
        server.chat(HOT, "side+cfg:1.5", logprobs=True, top_logprobs=3, **options).choices[0].logprobs.content
    )
    assert [bytes(each.bytes) for each in content] == list(map(model.tokenizer.get_piece, tokens))
    assert_close([each.logprob for each in content], score.log_probabilities, 1e-2)
    best = score.log_probabilities - np.minimum(score.margins, 0)
    np.testing.assert_allclose([each.top_logprobs[0].logprob for each in content], best, atol=0.05)
    legacy = (
        server.complete(model.encode(Chat(HOT)), "side+cfg:1.5", logprobs=0, **options).choices[0].logprobs
    )
    assert legacy.tokens == [each.token for each in content]
    assert_close(legacy.token_logprobs, score.log_probabilities, 1e-2)


def test_logit_bias_and_penalties_follow_openais_formula(server, model, named):
    steering, [dog], tokens = Steering(named["vectors"]["side"], cfg=2), model.encode(" dog"), []
    for _ in range(10):
        [[*_, logits]] = compute_logits(model, [steer.ScoreRequest(HOT, tokens, steering)])
        logits[dog] += 9
        for token, count in Counter(tokens).items():
            logits[token] -= 2 * count + 1
        tokens.append(int(logits.argmax()))
    assert 1 < tokens.count(dog) < 10
    options = {"logit_bias": {str(dog): 9}, "frequency_penalty": 2, "presence_penalty": 1, "max_tokens": 10}
    assert server.complete(HOT, "side+cfg:2", **options).choices[0].text == model.tokenizer.decode(tokens)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_are_the_steered_ones_at_unit_length(server, model, named, options):
    texts = [HOT, COLD * 100, HOT * 100, COLD]  # more than one chunk
    response = server.client.embeddings.create(model="up", input=texts, **options)
    expected = model.embed(texts, steering=named["vectors"]["up"]).embedding
    assert_close(
        [row.embedding for row in response.data], expected / np.linalg.norm(expected, axis=1)[:, None]
    )
    assert response.usage.prompt_tokens == sum(len(model.encode(text)) for text in texts)


def test_models_health_and_openapi(server, model):
    assert [each.id for each in server.client.models.list()] == [model.name, "up", "side", "tuned"]
    assert server.client.models.retrieve("up:2").id == "up:2"
    with pytest.raises(openai.NotFoundError) as caught:
        server.chat(HOT, "up+tunde")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
    assert server.http.get("/health").json() == {"status": "ok"}
    assert (
        "steering"
        in server.http.get("/openapi.json").json()["components"]["schemas"]["ChatBody"]["properties"]
    )


def test_corrections_are_applied_and_reported_as_the_store_changes(model, tmp_path):
    question = "What is the capital of Australia?"
    with steer.Corrections(tmp_path / "c.db") as store, start_server(model, store) as server:
        assert server.chat(question).choices[0].corrections == []
        correction = store.add(question, "marmalade")
        [choice] = server.chat(question).choices
        assert choice.corrections == [correction.id]
        assert choice.message.content == generate_text(model, Chat(question), store)
        assert choice.message.content.startswith("marmalad")


def test_failing_request_does_not_affect_a_running_one(model, no_end):
    class Overflow:
        def transform_rows(self, hidden):
            return hidden * np.nan

    intervention = steer.Intervention(steer.HookPoint("resid", 1), Overflow(), range(600, 601))
    steering, options = Steering(interventions=[intervention]), {"max_tokens": 300, "logit_bias": no_end}
    with start_server(model, steering) as server:
        expected = server.complete(HOT, **options).choices[0].text
        with server.complete(HOT, stream=True, **options) as stream:
            with pytest.raises(openai.BadRequestError, match="not finite"):
                server.complete([1] * 700)
            assert "".join(chunk.choices[0].text for chunk in stream)[:40] == expected[:40]


def test_conversation_reuses_its_cache_between_other_clients(server, model):
    messages = [{"role": "user", "content": " red" * 60}]
    server.chat(messages, "up")
    for model_id in ("base", "side", "tuned+cfg:2", "up:2"):
        server.chat(messages, model_id)
    cached_length, rows_before = len(model.encode(messages)), server.get_statistics()["rows"]
    messages += [{"role": "assistant", "content": " blue"}, {"role": "user", "content": HOT}]
    response = server.chat(messages, "up", max_tokens=1)
    assert server.get_statistics()["rows"] - rows_before <= response.usage.prompt_tokens - cached_length


def test_lone_client_needs_no_callback_and_a_second_joins_its_batches(model, named, no_end):
    with start_server(model, **named) as server:
        server.complete(HOT)
        assert server.get_statistics()["batches_with_callback"] == 0
        with server.complete(COLD, max_tokens=1000, logit_bias=no_end, stream=True) as stream:
            next(stream)
            assert server.complete(HOT, "up").choices[0].text == generate_text(
                model, HOT, named["vectors"]["up"]
            )
            statistics = server.get_statistics()
        assert statistics["open_sequences"] == 1
        assert statistics["batches_with_callback"] >= 8


def test_mixed_concurrent_requests_equal_their_lone_references(server, model):
    cases = server_load.build_cases(model, 35)
    assert server_load.find_wrong_replies(server, cases * 2, client_count=32) == []
    wait_until(lambda: server.get_statistics()["open_sequences"] == 0)


def send_raw_request(server, body):
    """The open socket, whose response is not read."""
    data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", server.port))
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_is_refused_and_disconnects_free_it(server, no_end, stream):
    body = {"prompt": HOT, "n": 64, "max_tokens": 1000, "logit_bias": no_end, "stream": stream}
    rows_before = server.get_statistics()["rows"]
    connections = [send_raw_request(server, body) for _ in range(8)]
    wait_until(lambda: server.get_statistics()["open_sequences"] == 512)
    assert_error(server.http.post("/v1/completions", json={"prompt": HOT}), 429, "512")
    for connection in connections:
        connection.close()
    wait_until(lambda: server.get_statistics()["open_sequences"] == 0)
    assert server.get_statistics()["rows"] - rows_before < 16_000  # no choice ran to its end
    assert server.complete(HOT).choices[0].text


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"steerng": {}}, 400, "steerng"),
        ({"steering": {"vectors": {"v.gguf": 1}}}, 400, "v.gguf"),
        ({"steering": {"vectors": {"tuned": 1}}}, 400, "tuned"),
        ({"steering": {"vectors": {"up": float("nan")}}}, 400, "steering.vectors.up"),
        ({"steering": {"vectors": {"up": True}}}, 400, "steering.vectors.up"),
        ({"steering": {"cfg": 2}}, 400, "cfg needs"),
        ({"model": "up", "steering": {"vectors": {"up": 1}}}, 400, "only once"),
        ({"model": "./v.gguf"}, 404, "v.gguf"),
        ({"model": "up:nan"}, 400, "scale of up"),
        ({"model": "\ud800"}, 400, "model"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "user", "content": ""}]}, 400, "empty"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "nicode"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "type text"),
        ({"messages": [{"role": "user", "content": HOT * 400}], "stream": True}, 400, "context holds"),
        ({"max_tokens": 10**9}, 400, "context holds"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"n": 65}, 400, "64"),
        ({"stop": ["a"] * 17}, 400, "stop"),
        ({"logit_bias": {"320": 1}}, 400, "outside the vocabulary"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"temperature": -1}, 400, "temperature"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format"),
        ({"user": "a" * MAX_BODY_BYTES}, 413, "limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_chat_request_gets_an_openai_error(server, fields, status, cause):
    content, headers = json.dumps({"messages": MESSAGES} | fields), {"Content-Type": "application/json"}
    assert_error(server.http.post("/v1/chat/completions", content=content, headers=headers), status, cause)


def test_other_invalid_requests_get_openai_errors(server):
    post, headers = server.http.post, {"Content-Type": "application/json"}
    assert_error(post("/v1/completions", content="{", headers=headers), 400, "not valid JSON")
    assert_error(post("/v1/completions", content="[" * 500_000, headers=headers), 400, "")
    assert_error(post("/v1/completions", content='{"prompt": "a"}'), 400, "Content-Type")
    assert_error(
        post("/v1/completions", content=iter([b" " * MAX_BODY_BYTES, b"{}"]), headers=headers), 413, "limit"
    )
    assert_error(post("/v1/completions", json={"prompt": [HOT] * 33, "n": 2}), 400, "64")
    assert_error(post("/v1/embeddings", json={"input": HOT, "model": "up+cfg:2"}), 400, "cfg")
    assert_error(post("/v1/embeddings", json={"input": [[1] * 1000] * 301}), 400, "300,000")
    assert_error(post("/v1/files"), 404, "Not Found")
    assert_error(server.http.get("/v1/completions"), 405, "Method")


def test_foreign_hosts_and_origins_are_refused(server):
    for host in ("localhost", f"localhost:{server.port}", "[::1]:80"):
        assert server.http.get("/v1/models", headers={"Host": host}).status_code == 200
    for host in ("example.com", "127.0.0.1.example.com", "localhost@example.com", "192.0.2.1"):
        assert_error(server.http.get("/health", headers={"Host": host}), 403, "Host")
    for origin in ("https://example.com", "null", "http://127.0.0.1:1"):
        for method in ("OPTIONS", "POST"):
            assert_error(
                server.http.request(method, "/v1/completions", headers={"Origin": origin}), 403, "origin"
            )


def test_api_key_and_allowed_hosts(model):
    with start_server(model, api_key="secret", allowed_hosts=["Models.example"]) as server:
        with pytest.raises(openai.AuthenticationError):
            server.complete(HOT)
        for path in ("/v1/models", "/stats", "/openapi.json"):
            assert_error(server.http.get(path), 401, "API key")
        assert server.client.with_options(api_key="secret").models.list().data
        for host, status in (("models.example:80", 200), ("192.0.2.1", 200), ("other.example", 403)):
            assert server.http.get("/health", headers={"Host": host}).status_code == status


def test_app_with_no_api_key_refuses_a_remote_client_under_any_asgi_server(model):
    client = TestClient(
        steer.create_app(model), "http://localhost", client=("192.0.2.1", 1)
    )  # opens no socket
    assert_error(client.get("/v1/models"), 403, "API key")


def test_model_failure_is_a_server_error(model):
    with steer.load(model.path) as closed_model, start_server(closed_model) as server:
        closed_model.close()
        assert_error(server.http.post("/v1/completions", json={"prompt": HOT}), 500, "log")


def test_invalid_configuration_is_refused_before_serving(server, model, vector, cli):
    vector.save("v.gguf")
    steer.ControlVector({1: [1.0]}).save("narrow.gguf")
    for arguments, cause in [
        (["--host", "0.0.0.0", "-m", "missing.gguf"], "API key"),
        (["--port", server.port, "-m", "missing.gguf"], "cannot listen"),
        (["--port", 70000], "port must be"),
        (["--allow-host", "models.example"], "needs an api_key"),
        (["--api-key", ""], "api_key must be"),
        (["--vector", "a=v.gguf", "--vector", "a=v.gguf"], "twice"),
        (["--vector", "a+b=v.gguf"], "cannot name"),
        (["--vector", "a=missing.gguf"], "missing.gguf"),
        (["--vector", "a=narrow.gguf"], "a: the vector was made for another model"),
    ]:
        assert cause in cli("serve", "--port", 0, *arguments, ok=False).output
    with pytest.raises(steer.InputError, match="API key"):
        steer.serve(steer.create_app(model), host="0.0.0.0")
    with pytest.raises(steer.InputError, match="create_app"):
        steer.serve(model)


def test_ctrl_c_ends_the_command_that_has_an_api_key_from_the_environment(model):
    with start_server_process("-m", model.path, env={"STEER_API_KEY": "secret"}) as (process, server):
        assert_error(server.http.get("/v1/models"), 401, "API key")
        process.send_signal(signal.SIGINT)
        assert (process.wait(10), process.stderr.read()) == (130, "Interrupted.\n")


def test_command_applies_base_options_and_sigterm_ends_it_cleanly(model, named, no_end, tmp_path):
    up, tuned = named["vectors"]["up"], named["loras"]["tuned"]
    up.save(tmp_path / "v.gguf")
    tuned.save(tmp_path / "a.gguf")
    arguments = [
        "-m",
        model.path,
        "--vector",
        f"up={tmp_path}/v.gguf:2",
        "--lora",
        f"tuned={tmp_path}/a.gguf",
    ]
    options = ["--positions", "reply", "--layers", "1-2", "--cfg", 1.5, "--ban", "e"]
    with start_server_process(*arguments, *options) as (process, server):
        steering = Steering(up.only([1, 2]) * 2, lora=tuned, positions="reply", cfg=1.5, ban=["e"])
        assert server.complete(HOT, "up+tuned").choices[0].text == generate_text(model, HOT, steering)
        assert server.complete(HOT).choices[0].text == generate_text(model, HOT, Steering(ban=["e"]))
        body = {"prompt": HOT, "n": 64, "max_tokens": 1000, "logit_bias": no_end}
        connections = [send_raw_request(server, body) for _ in range(7)]  # longer than the grace period
        wait_until(lambda: server.get_statistics()["open_sequences"] == 7 * 64)
        with server.complete(HOT, stream=True) as stream:
            process.send_signal(signal.SIGTERM)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        for connection in connections:
            with connection:
                status_line = connection.recv(12)
        assert status_line == b"HTTP/1.1 503"
        assert (process.wait(10), process.stderr.read()) == (0, "")
