"""An Ollama Modelfile whose Go template renders what the model's Jinja template does.

Ollama would otherwise guess a similar template, which lacks the model's default system prompt. Rendering
conversations of markers gives the text before and after each kind of message.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steer.backend.chat_template import ChatTemplate
from steer.backend.tokenizer import Tokenizer
from steer.errors import SteerError, UnsupportedError

MODELFILE_FILENAME, MODEL_FILENAME = "Modelfile", "model.gguf"
_MARKER = re.compile(r"(Message\d+Marker)")


class Modelfile(NamedTuple):
    text: str
    notes: list[str]


def _render_separators(template: ChatTemplate, roles: Sequence[str]) -> list[str] | None:
    """The text around the messages. None if the template refuses, drops, repeats or reorders any."""
    messages = [{"role": role, "content": f"Message{index}Marker"} for index, role in enumerate(roles)]
    try:
        parts = _MARKER.split(template.render_prompt(messages))
    except SteerError:
        return None
    return parts[::2] if parts[1::2] == [message["content"] for message in messages] else None


def _escape_text(text: str) -> str:
    """Quote what would start a Go action or end the Modelfile's string, and what its parser would drop."""

    def quote_match(match: re.Match[str]) -> str:
        return '{{ "' + "".join(f"\\x{byte:02x}" for byte in match[0].encode()) + '" }}'

    return re.sub(r'\{(?=\{|\Z)|""+|\r', quote_match, text)


def build_modelfile(tokenizer: Tokenizer) -> Modelfile:
    source_line = f"FROM ./{MODEL_FILENAME}"
    if not (template := tokenizer.chat_template):
        note = "The model has no chat template, so Ollama will pass it each prompt as raw text."
        return Modelfile(f'{source_line}\nTEMPLATE """{{{{ .Prompt }}}}"""\n', [note])
    if not (separators := _render_separators(template, ["user", "assistant", "user"])):
        raise UnsupportedError(
            "the chat template does not print a conversation's messages in order, so it cannot be translated "
            "for Ollama; use the format gguf"
        )
    default_opening, after_user, after_assistant, reply_header = separators
    system_opening, after_system, _ = _render_separators(template, ["system", "user"]) or (
        default_opening, "\n\n", ""
    )  # fmt: skip
    notes = []
    expected = [system_opening, after_system, *[after_user, after_assistant] * 2, reply_header]
    if _render_separators(template, ["system", *["user", "assistant"] * 2, "user"]) != expected:
        notes.append(
            "The chat template has no fixed position for a system message. Ollama will put one before the "
            "first user message."
        )

    def escape_opening(text: str) -> str:
        """Ollama's tokenizer adds BOS itself."""
        return _escape_text(
            text.removeprefix(tokenizer.decode([tokenizer.bos]) if tokenizer.adds_bos else "")
        )

    go_template = "".join([
        "{{ if .System }}", escape_opening(system_opening), "{{ .System }}", _escape_text(after_system),
        "{{ else }}", escape_opening(default_opening), "{{ end }}",
        '{{ $previous := "" }}{{ range .Messages }}{{ if ne .Role "system" }}',
        '{{ if eq $previous "assistant" }}', _escape_text(after_assistant),
        '{{ else if eq .Role "assistant" }}', _escape_text(after_user),
        "{{ else if $previous }}\n\n{{ end }}",
        "{{ .Content }}{{ $previous = .Role }}{{ end }}{{ end }}",
        '{{ if ne $previous "assistant" }}', _escape_text(reply_header), "{{ end }}",
    ])  # fmt: skip
    lines = [source_line, f'TEMPLATE """{go_template}"""']
    # The template's else branch has it too. This shows it to `ollama show` and to clients.
    pattern = f'{re.escape(system_opening)}([^"\r]+){re.escape(after_system)}'
    if default_system := re.fullmatch(pattern, default_opening):
        lines.append(f'SYSTEM """{default_system[1]}"""')
    end_tokens = filter(tokenizer.is_end_token, tokenizer.tokenize(template.turn_format.terminator))
    lines += [f'PARAMETER stop "{tokenizer.decode([token])}"' for token in end_tokens]
    return Modelfile("\n".join(lines) + "\n", notes)
