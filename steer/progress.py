"""Progress reporting and logging. The library never prints: a front end installs a listener."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

ProgressCallback = Callable[[int], None]
Listener = Callable[[str, int | None], AbstractContextManager[ProgressCallback]]

logger = logging.getLogger("steer")
logger.addHandler(logging.NullHandler())

_listeners: list[Listener] = [lambda label, total: nullcontext(lambda step_count: None)]


def track_task(label: str, total: int | None = None) -> AbstractContextManager[ProgressCallback]:
    """Start a task of `total` steps. Call the yielded function with each increment of completed steps."""
    return _listeners[-1](label, total)


@contextmanager
def install_listener(listener: Listener) -> Iterator[None]:
    """Send the tasks that start inside the block to `listener`."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
