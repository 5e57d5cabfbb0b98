"""`steer chat`. Cached turns are keyed by their steering, so a new vector applies to all of them."""

import contextlib
import importlib
import inspect
from dataclasses import replace
from typing import Any

import click

import steer
from steer.cli.feedback import print_to_stderr
from steer.cli.options.generation import UNFINISHED_REASONING_NOTE, max_tokens_option, sampling_options
from steer.cli.options.model import ModelOptions, model_options
from steer.cli.options.prompts import TEMPLATE_OPTIONS
from steer.cli.options.steering import (
    SteeringResolver,
    describe_steering,
    load_scaled_sum,
    parse_bias,
    steering_options,
)
from steer.cli.output import print_result, print_stream
from steer.cli.parameters import group_options
from steer.errors import InputError, SteerError


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{text!r} is not a number") from None


class _ChatSession:
    """Each `do_` method is a slash command, and its docstring is its help."""

    def __init__(
        self, model: steer.Model, steering: steer.Steering, system: str | None, options: dict[str, Any]
    ) -> None:
        self._model, self._steering, self._options = model, steering, options
        self._unscaled, self._show_both = steering, False  # its vector and adapter are what /scale multiplies
        self._corrections = steering.corrections or steer.Corrections()  # /off does not close it
        self._initial_messages = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._initial_messages)

    def handle_line(self, line: str) -> None:
        if not line.startswith("/"):
            self._generate_reply([*self._messages, {"role": "user", "content": line}])
            return
        name, _, argument = line[1:].partition(" ")
        if not (handler := getattr(self, f"do_{name}", None)):
            raise InputError(f"there is no command /{name}; try /help")
        handler(argument.strip())

    def _generate_reply(self, messages: list[dict[str, str]]) -> None:
        """The conversation changes only if the reply finishes."""
        steerings = (
            {"clean": steer.Steering(), "steered": self._steering}
            if self._show_both
            else {"model": self._steering}
        )
        for name, steering in steerings.items():
            stream = steer.stream(self._model, steer.Chat(messages), steering, **self._options)
            for note in describe_steering(self._model, steering, [steer.Chat(messages)]):
                print_to_stderr(note)
            click.secho(f"{name}: ", bold=True, nl=False)
            print_stream(stream)
        text = stream.result.text
        # Without the separator, later turns would take unfinished reasoning for the answer.
        if separator := self._model.tokenizer.require_chat_template().get_missing_separator(text):
            print_to_stderr(UNFINISHED_REASONING_NOTE)
        self._messages = [*messages, {"role": "assistant", "content": text + separator}]

    def _get_prompt_messages(self) -> list[dict[str, str]]:
        if len(self._messages) == len(self._initial_messages):
            raise InputError("there is no reply yet")
        return self._messages[:-1]

    def _update_steering(self, **changes: Any) -> None:
        """Steering that cannot run is refused here, so that it does not block every later reply."""
        steering = replace(self._steering, **changes)
        self._model.build_run(steer.Chat("Hello"), steering)
        self._steering = steering

    def do_vector(self, spec: str) -> None:
        """FILE[:SCALE]  add a control vector"""
        added = load_scaled_sum(steer.ControlVector, [spec])
        self._update_steering(vector=self._steering.vector + added if self._steering.vector else added)
        self._unscaled = self._steering

    def do_lora(self, spec: str) -> None:
        """FILE[:SCALE]  add an adapter"""
        added = load_scaled_sum(steer.LoraAdapter, [spec])
        self._update_steering(lora=self._steering.lora + added if self._steering.lora else added)
        self._unscaled = self._steering

    def do_scale(self, scale: str) -> None:
        """X  scale the vectors and adapters, as they were when the last was added"""
        vector, lora, factor = self._unscaled.vector, self._unscaled.lora, _parse_number(scale)
        if not vector and not lora:
            raise InputError("add a /vector first, or a /lora")
        self._update_steering(vector=vector and vector * factor, lora=lora and lora * factor)

    def do_cfg(self, weight: str) -> None:
        """W  use clean + W * (steered - clean)"""
        self._update_steering(cfg=_parse_number(weight))

    def do_bias(self, spec: str) -> None:
        """TEXT=B  favour a text; 0 removes it"""
        biases = dict([*self._steering.bias.items(), parse_bias(spec)])
        self._update_steering(bias={text: amount for text, amount in biases.items() if amount})

    def do_ban(self, text: str) -> None:
        """TEXT  never write this"""
        self._update_steering(ban=[*self._steering.ban, text])

    def do_banword(self, word: str) -> None:
        """WORD  never write this whole word or phrase"""
        self._update_steering(ban_words=[*self._steering.ban_words, word])

    def do_correct(self, spec: str) -> None:
        """[PROMPT =>] ANSWER  correct the last reply, or any prompt"""
        prompt, arrow, target = spec.rpartition("=>")
        if not arrow and "? " in spec:
            raise InputError("separate the prompt from its answer: /correct PROMPT => ANSWER")
        added = self._corrections.add(prompt if arrow else self._get_prompt_messages()[-1]["content"], target)
        self._update_steering(corrections=self._corrections)
        location = self._corrections.path or "memory, until the chat ends; --corrections FILE would keep it"
        print_to_stderr(f"Correction {added.id}, about {added.subject!r}, is stored in {location}.")
        if not arrow:
            self.do_retry("")

    def do_off(self, _: str) -> None:
        """drop all steering"""
        self._steering = self._unscaled = steer.Steering()

    def do_both(self, _: str) -> None:
        """show the clean reply with the steered one, or stop doing so"""
        self._show_both = not self._show_both
        print_to_stderr(
            "Showing both replies; the steered one is kept." if self._show_both else "Showing one reply."
        )

    def do_retry(self, _: str) -> None:
        """write the last reply again"""
        self._generate_reply(self._get_prompt_messages())

    def do_lens(self, _: str) -> None:
        """read the end of the last reply: steered minus clean, or the logit lens"""
        model = self._model
        turn, layers = (
            [steer.Chat(self._get_prompt_messages(), reply=self._messages[-1]["content"])],
            range(model.n_layers - 1, 0, -max(1, model.n_layers // 8)),
        )
        [clean] = model.capture(turn, layers=layers)
        # The condition is a test of the prompt, without the reply.
        when, prompt = self._steering.when, steer.Chat(self._get_prompt_messages())
        if self._steering.changes_states and (not when or model.evaluate_condition(when, [prompt])[0].holds):
            [steered] = model.capture(turn, layers=layers, steering=replace(self._steering, when=None))
            print_result(replace(steer.lens(model, steered - clean), title="Steered minus clean"))
        else:
            print_result(steer.logit_lens(model, clean))

    def do_new(self, _: str) -> None:
        """start the conversation again"""
        self._messages = list(self._initial_messages)

    def do_help(self, _: str) -> None:
        """list these commands"""
        for name, method in vars(_ChatSession).items():
            if name.startswith("do_"):
                argument, _, description = (inspect.getdoc(method) or "").rpartition("  ")
                print_to_stderr(f"  {f'/{name[3:]} {argument}':30}{description}")

    def do_quit(self, _: str) -> None:
        """leave"""
        raise EOFError


@click.command()
@click.option("--system", help="A system message.")
@max_tokens_option(None, "The most tokens in a reply. Default: 200, or 2000 with --think.")
@steering_options()
@sampling_options
@group_options("think", lambda think, **_: think, **TEMPLATE_OPTIONS)
@model_options()
def chat(
    system: str | None,
    think: bool,
    resolve_steering: SteeringResolver,
    model_source: ModelOptions,
    **options: Any,
) -> None:
    """Chat with a model while changing its steering.

    \b
    Example:
      steer chat --vector happy.gguf -m HuggingFaceTB/SmolLM2-135M-Instruct
    """
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # gives `input` editing and history
    if options["max_tokens"] is None:
        options["max_tokens"] = 2000 if think else 200
    model = model_source.load_model()
    steering = resolve_steering(model)
    model.build_run(
        steer.Chat("Hello"), steering
    )  # fail now if there is no template, or the vector does not fit
    session = _ChatSession(model, steering, system, options)
    print_to_stderr(f"Chatting with {model.name}. /help lists the commands, and Ctrl-C stops a reply.")
    while True:
        try:
            if line := input("you: ").strip():
                session.handle_line(line)
        except BrokenPipeError:
            raise
        except (SteerError, OSError) as error:
            print_to_stderr(f"Error: {error}")
        except KeyboardInterrupt:
            print_to_stderr("\nStopped. /quit or Ctrl-D leaves.")
        except EOFError:
            return


COMMANDS = [chat]
