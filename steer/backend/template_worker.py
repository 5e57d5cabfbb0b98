"""The child process that runs chat templates: one JSON request on each line, and one JSON response.

It runs as a script and imports nothing from this package, so that it starts quickly.
"""

import contextlib
import datetime
import functools
import json
import resource
import signal
import sys
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MAX_MEMORY_BYTES = 2**30


class _GenerationTag(Extension):
    """transformers' `{% generation %}` marks the text to train on, and does not change the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


# The settings of transformers, for which templates are written, without Jinja's two sources of randomness.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
del _ENVIRONMENT.filters["random"], _ENVIRONMENT.globals["lipsum"]


@functools.lru_cache(8)
def _compile_template(source: str) -> Template:
    return _ENVIRONMENT.from_string(source)


def list_variables(source: str) -> list[str]:
    return sorted(
        {node.name for node in _ENVIRONMENT.parse(source).find_all(nodes.Name) if node.ctx == "load"}
    )


def render_template(source: str, variables: dict[str, Any], date: str, max_characters: int) -> str:
    now = datetime.datetime.fromisoformat(date)
    # llama.cpp passes the date in these two variables too.
    dates = {"date_string": now.strftime("%d %b %Y"), "datetime": now.strftime("%b %d %Y")}
    text = _compile_template(source).render(dates | variables, strftime_now=now.strftime)
    if len(text) > max_characters:
        raise OverflowError(f"its output has {len(text):,} characters, and the limit is {max_characters:,}")
    return text


def serve_requests() -> None:
    with contextlib.suppress(ValueError, OSError):  # a lower limit is in force, or macOS refuses it
        resource.setrlimit(resource.RLIMIT_AS, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # ends the process, even inside one long native operation
    for line in sys.stdin.buffer:
        timeout_seconds, function_name, *arguments = json.loads(line)
        signal.alarm(timeout_seconds)
        try:
            response = {"value": globals()[function_name](*arguments)}
        except MemoryError:
            response = {"limit": f"it needs more than {_MAX_MEMORY_BYTES:,} bytes of memory"}
        except OverflowError as error:
            response = {"limit": str(error)}
        except Exception as error:  # a template can raise anything
            response = {"error": str(error)[:500]}
        signal.alarm(0)
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    serve_requests()
