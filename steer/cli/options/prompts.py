"""Prompts, and the position at which they are read."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import click

import steer
from steer.cli.parameters import FILE, Decorator, group_options
lazy from steer.inputs import read_text
lazy from steer.prompts import Prompt

type PromptFactory = Callable[[str], Prompt]


class _PromptType(click.ParamType[str]):
    """A prompt on the command line, where `-` reads standard input. In a file, `-` is text like any other."""

    name = "text"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        is_completing = ctx and ctx.resilient_parsing
        return read_text("-").removesuffix("\n") if value == "-" and not is_completing else value


PROMPT = _PromptType()


def at_option(default: str | None = "-1", help_text: str = "Default: the last token.") -> Decorator:
    def parse_position(text: str) -> int | str:
        return int(text) if re.fullmatch(r"-?[0-9]+", text) else text

    return click.option(
        "--at", type=parse_position, default=default, metavar="INDEX|WORD", help=f"Where to read. {help_text}"
    )


versus_option = click.option(
    "--vs",
    "versus",
    type=PROMPT,
    multiple=True,
    metavar="PROMPT",
    help="A prompt to subtract. Several are averaged.",
)


def _parse_json_object(text: str) -> dict[str, Any]:
    try:
        if isinstance(value := json.loads(text), dict):
            return value
    except ValueError, RecursionError:
        pass
    raise click.BadParameter("""it must be a JSON object, such as '{"reasoning_effort": "low"}'""")


# Each is an argument of `steer.load`, to which `ModelOptions` passes it.
TEMPLATE_OPTIONS = frozendict(
    think=click.option("--think", is_flag=True, help="Chat with the model's reasoning on. Default: off."),
    chat_template_file=click.option(
        "--chat-template-file", type=FILE, metavar="FILE", help="Chat with this Jinja template."
    ),
    chat_template_kwargs=click.option(
        "--chat-template-kwargs",
        type=_parse_json_object,
        metavar="JSON",
        help="Chat with these template variables.",
    ),
    chat_template_date=click.option(
        "--chat-template-date", metavar="YYYY-MM-DD", help="Chat with this date. Default: 2024-07-26."
    ),
)


def _is_chat_requested(chat: bool, think: bool, **template_values: Any) -> bool:
    return chat or think or any(value is not None for value in template_values.values())


def _select_prompt_factory(system: str | None, **values: Any) -> PromptFactory:
    if system is not None:
        return functools.partial(steer.Chat, system=system)
    return steer.Chat if _is_chat_requested(**values) else str


_CHAT_OPTIONS = {
    "chat": click.option(
        "--chat", is_flag=True, help="Apply the chat template. --think and --chat-template-* imply it."
    ),
    **TEMPLATE_OPTIONS,
}
chat_flag = group_options("chat", _is_chat_requested, **_CHAT_OPTIONS)
chat_option = group_options(
    "build_prompt",
    _select_prompt_factory,
    **_CHAT_OPTIONS,
    system=click.option("--system", metavar="TEXT", help="Chat with this system message."),
)

prompts_file_option = click.option(
    "--prompts",
    "prompts_file",
    type=FILE,
    metavar="FILE",
    help="User messages to train the instruction on, one to a line or row. Default: built-in questions.",
)


def read_prompts_option(path: str | None) -> list[str] | None:
    return None if path is None else list(steer.read_prompts(path).values())
