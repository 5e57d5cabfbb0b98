"""LM Studio's store, read in place. It mirrors the hub: `PUBLISHER/REPO/FILE.gguf`."""

import re
from contextlib import suppress
from pathlib import Path

lazy import platformdirs

from steer import files
from steer.errors import ModelError
from steer.store import selection
from steer.store.checkpoint import read_json
from steer.store.spec import ModelSource, is_gguf_name, split_spec

LABEL = "LM Studio"
PREFIX = "lmstudio:"
_HOME_POINTER = "~/.lmstudio-home-pointer"
_DEFAULT_HOMES = ("~/.cache/lm-studio", "~/.lmstudio")  # LM Studio prefers the older one if it exists


def list_directories() -> list[Path]:
    """Return the configured model directory, then the default ones."""
    homes = [files.expand_home(name) for name in _DEFAULT_HOMES]
    with suppress(OSError, ValueError):
        if pointer := files.expand_home(_HOME_POINTER).read_text(encoding="utf-8").strip():
            homes.insert(0, Path(pointer))
    active_home = next(filter(Path.is_dir, homes), homes[-1])
    directories = []
    for directory in (active_home, platformdirs.user_config_path(LABEL, appauthor=False, roaming=True)):
        with suppress(ModelError):
            if isinstance(configured := read_json(directory / "settings.json").get("downloadsFolder"), str):
                directories.append(files.expand_home(configured))
    directories += [home / "models" for home in homes]
    return list(dict.fromkeys(filter(Path.is_absolute, directories)))


def _list_repositories() -> dict[str, Path]:
    """Map each `PUBLISHER/REPO` to its path in the first model directory that has it."""
    repositories: dict[str, Path] = {}
    for store in list_directories():
        for directory in sorted(store.glob("[!.]*/[!.]*/")):
            repositories.setdefault(directory.relative_to(store).as_posix(), directory)
    return repositories


def _list_aliases(repo: str) -> set[str]:
    name = repo.lower().partition("/")[2]
    return {repo.lower(), name, re.sub(r"[-_.]gguf$", "", name)}


def find_models(spec: str, quant: str | None) -> list[ModelSource[Path]]:
    """Return the matches of `[PUBLISHER/]REPO[:QUANT]` or `PUBLISHER/REPO/FILE.gguf[:QUANT]`."""
    name, selector = split_spec(spec)
    if (match := re.fullmatch(r"([^/]+/[^/]+)/(.+)", name)) and is_gguf_name(name):
        name, selector, quant = match[1], match[2], quant or selector
    elif not is_gguf_name(selector):
        selector, quant = quant or selector, None
    models = []
    for repo, directory in _list_repositories().items():
        if name.lower() not in _list_aliases(repo):
            continue
        filenames = list(filter(is_gguf_name, selection.list_local_names(directory)))
        try:
            filename = selection.choose_gguf(filenames, selector, PREFIX + repo)
        except ModelError:
            if selector:  # the hub may have that file
                continue
            raise
        if filename:
            models.append(ModelSource(f"{PREFIX}{repo}/{filename}", directory / filename, quant))
    return models


def list_models() -> list[ModelSource[Path]]:
    return [
        ModelSource(f"{PREFIX}{repo}/{filename}", directory / filename)
        for repo, directory in _list_repositories().items()
        for filename in selection.list_first_shards(selection.list_local_names(directory))
        if not selection.is_sidecar(filename)
    ]
