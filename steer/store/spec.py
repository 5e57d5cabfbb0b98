"""The syntax of a model spec: its `:QUANT` or `:FILE.gguf` suffix, and the spellings of a hub location."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

from steer import files
from steer.errors import ModelError
from steer.store import checkpoint

DEFAULT_REVISION = "main"
_REPO = r"(?P<repo>\w[\w.-]*/[\w.-]+)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)"
_ID_PATTERN = re.compile(rf"{_REPO}(?:@{_REVISION})?(?:/(?P<path>.+))?")
_PAGE_PATTERN = re.compile(
    rf"{_REPO}(?:/(?P<route>tree|blob|resolve|raw|commit)/{_REVISION}(?:/(?P<path>.+))?)?"
)
_HOST_PATTERN = r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)"
_OTHER_REPO_TYPES = ("datasets/", "spaces/", "buckets/", "collections/", "papers/")


class HubReference(NamedTuple):
    repo: str
    revision: str = DEFAULT_REVISION
    path: str = ""  # a GGUF file or a directory in the repository

    @property
    def is_file(self) -> bool:
        return is_gguf_name(self.path)

    def __str__(self) -> str:
        revision = "" if self.revision == DEFAULT_REVISION else "@" + self.revision.replace("/", "%2F")
        return f"{self.repo}{revision}/{self.path}".removesuffix("/")


@dataclass(frozen=True)
class ModelSource[Location: Path | HubReference]:
    """A model that has been located, but not yet downloaded, converted or quantised."""

    name: str  # a spec with no other meaning
    location: Location
    quant: str | None = None  # in lower case
    filename: str | None = None  # a GGUF in the directory `location`


type AnySource = ModelSource[Path | HubReference]


def is_gguf_name(name: str | None) -> bool:
    return (name or "").lower().endswith(".gguf")


def split_spec(spec: str) -> tuple[str, str | None]:
    """Split off `:FILE.gguf`, or `:QUANT` in lower case, unless all of `spec` is an existing path."""
    match = re.fullmatch(r"(..+):([\w.-]+|[\w.][^:]*\.gguf)", spec, re.IGNORECASE)
    if match and not files.expand_home(spec).exists():
        return match[1], match[2] if is_gguf_name(match[2]) else match[2].lower()
    return spec, None


def parse_hub_spec(spec: str) -> tuple[HubReference, str | None] | None:
    """Return the hub location and the quantisation in `spec`, or None if it is not a hub id or URL."""
    endpoint = re.escape(os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co")
    if url := re.fullmatch(rf"(?:{_HOST_PATTERN}|{endpoint})/(.*)", spec.strip(), re.IGNORECASE):
        location, suffix = split_spec(url[1])
        reference = _parse_page(location, spec)
        suffix = None if suffix == "latest" else suffix  # Ollama's tag for a repository's default file
    elif spec.startswith("hf://"):
        location, suffix = split_spec(spec.removeprefix("hf://").removeprefix("models/"))
        reference = _create_reference(_ID_PATTERN.fullmatch(location.rstrip("/")), spec)
    elif re.match(r"\w+://", spec):
        raise ModelError(f"{spec} is not a Hugging Face URL; download the file and pass its path")
    else:
        location, suffix = split_spec(spec)
        match = _ID_PATTERN.fullmatch(location)
        if not match or is_gguf_name(match["repo"]) or (match["path"] and not is_gguf_name(match["path"])):
            return None
        reference = _create_reference(match, spec)
    if suffix and is_gguf_name(suffix):
        reference, suffix = reference._replace(path=str(PurePosixPath(reference.path, suffix))), None
    for name in filter(None, (reference.revision, reference.path)):
        checkpoint.check_filename(name, spec)  # both become part of a path in the hub cache
    return reference, suffix


def _create_reference(match: re.Match[str] | None, spec: str) -> HubReference:
    if not match or match["repo"].startswith(_OTHER_REPO_TYPES):
        raise ModelError(f"{spec} does not name a model repository (org/repo), or a file or directory in one")
    return HubReference(match["repo"], unquote(match["revision"] or DEFAULT_REVISION), match["path"] or "")


def _parse_page(location: str, spec: str) -> HubReference:
    """Parse the part of a hub URL after its host."""
    page, _, query = location.partition("#")[0].partition("?")
    page = page.rstrip("/")
    match = _PAGE_PATTERN.fullmatch(page) or (_ID_PATTERN.fullmatch(page) if is_gguf_name(page) else None)
    reference = _create_reference(match, spec)
    [path, *_] = parse_qs(query).get("show_file_info", [unquote(reference.path)])
    if match and match.groupdict().get("route") in ("blob", "resolve", "raw") and not is_gguf_name(path):
        path, _, filename = path.rpartition("/")
        if not checkpoint.is_checkpoint_filename(filename):
            raise ModelError(f"{spec} is neither a GGUF file nor a file of a safetensors checkpoint")
    return reference._replace(path=path)
