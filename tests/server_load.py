"""Mixed requests from concurrent clients, each with the result that the library gives for it alone."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import tiny

import steer

MAX_TOKENS = 6
_MODEL_IDS = ("base", "up", "up:-1", "side", "side:2+up:0.5", "tuned", "tuned:-1+side", "up+cfg:1.5")
_KINDS = ("chat", "chat stream", "completion", "completion stream", "embedding", "disconnect", "invalid")
# Batches round differently, so a reference is usable only if each token leads by more than that.
_MIN_MARGIN = 0.05


class Case(NamedTuple):
    kind: str
    model_id: str
    prompt: str
    expected: object


def create_named_steering(model):
    """The `vectors` and `loras` arguments of `create_app`."""
    up = steer.ControlVector.create_for_model(model, tiny.generate_directions(model.n_layers, model.width))
    side = steer.ControlVector.create_for_model(model, {2: 9 * tiny.generate_weight("side", [model.width])})
    width = model.weights["blk.1.ffn_down.weight"].width
    factors = tiny.generate_weight("a", [4, width]), 10 * tiny.generate_weight("b", [model.width, 4])
    tuned = steer.LoraAdapter({"blk.1.ffn_down.weight": factors}, model.architecture)
    return {"vectors": {"up": up, "side": side}, "loras": {"tuned": tuned}}


def build_cases(model, case_count):
    named = create_named_steering(model)
    up, side, tuned = *named["vectors"].values(), named["loras"]["tuned"]
    steerings = [
        *map(steer.Steering, (None, up, -up, side, side * 2 + up * 0.5)),
        steer.Steering(lora=tuned),
        steer.Steering(side, lora=-tuned),
        steer.Steering(up, cfg=1.5),
    ]
    rng, cases = random.Random(0), []
    while len(cases) < case_count:
        kind = _KINDS[len(cases) % len(_KINDS)]
        model_id, steering = rng.choice(list(zip(_MODEL_IDS, steerings, strict=True)))
        # Few distinct openings, so that differently steered requests have equal prefixes.
        words = [rng.choice(tiny.WORDS[:2]), *rng.choices(tiny.WORDS, k=rng.randrange(1, 40))]
        text = "".join(f" {word}" for word in words)
        if kind == "embedding":
            [embedding] = model.embed([text], steering=steering).embedding
            cases.append(
                Case(kind, model_id.removesuffix("+cfg:1.5"), text, embedding / np.linalg.norm(embedding))
            )
        else:
            prompt = steer.Chat(text) if kind.startswith("chat") else text
            generation = steer.generate(model, prompt, steering, max_tokens=MAX_TOKENS)
            if generation.stop == "length":
                [score] = steer.score_continuations(model, [(prompt, generation.tokens, steering)])
                if score.margins.min() > _MIN_MARGIN:
                    cases.append(Case(kind, model_id, text, generation.text))
    return cases


def is_reply_correct(connection, case):
    kind, model_id, prompt, expected = case
    send = connection.chat if kind.startswith("chat") else connection.complete
    send = functools.partial(send, prompt, model_id, max_tokens=MAX_TOKENS)
    match kind:
        case "chat":
            return send().choices[0].message.content == expected
        case "chat stream":
            return "".join(chunk.choices[0].delta.content for chunk in send(stream=True)) == expected
        case "completion":
            return send().choices[0].text == expected
        case "completion stream":
            return "".join(chunk.choices[0].text for chunk in send(stream=True)) == expected
        case "embedding":
            [row] = connection.client.embeddings.create(model=model_id, input=prompt).data
            return np.allclose(row.embedding, expected, atol=1e-3)
        case "disconnect":
            with send(stream=True, max_tokens=500) as stream:
                text = next(stream).choices[0].text
            return expected.startswith(text) or text.startswith(expected.rstrip("\ufffd"))
    response = connection.http.post("/v1/completions", json={"model": model_id, "prompt": [tiny.VOCAB_SIZE]})
    return response.status_code == 400


def find_wrong_replies(connection, cases, client_count):
    with ThreadPoolExecutor(client_count) as pool:
        results = pool.map(functools.partial(is_reply_correct, connection), cases)
        return [case for case, is_correct in zip(cases, results, strict=True) if not is_correct]
