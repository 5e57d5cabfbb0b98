"""Models on the Hugging Face hub, kept in the hub client's own cache.

A model that has been fetched is reused at its cached revision, without a network request.
"""

import hashlib
import io
import json
import re
from http import HTTPStatus
from pathlib import Path, PurePosixPath

lazy from huggingface_hub import HfApi, RepoFile, constants, errors, hf_hub_download
lazy from tqdm import tqdm

from steer import files, progress
from steer.backend.weights import list_shard_names
from steer.errors import ModelError
from steer.store import checkpoint, selection
from steer.store.spec import HubReference
lazy from steer.store.config import read_config


def find_download(reference: HubReference, quant: str | None) -> Path | None:
    """Return the GGUF file or checkpoint directory for `reference` if it is completely downloaded."""
    if not (snapshot := _find_snapshot(reference)):
        return None
    shards = [snapshot / name for name in list_shard_names(reference.path)]
    if reference.is_file and all(map(Path.is_file, shards)):
        return shards[0]
    if (record_path := _get_record_path(reference, quant)).is_file():
        directory, model_name, names = json.loads(record_path.read_text())
        is_complete = directory == str(snapshot) and all((snapshot / name).is_file() for name in names)
        # An earlier release may have recorded a draft model as the repository's default.
        if is_complete and not selection.is_sidecar(model_name.removeprefix(reference.path)):
            return snapshot / model_name
    return None


def fetch_model(reference: HubReference, quant: str | None, *, refresh: bool) -> Path:
    """Return the local GGUF file or checkpoint directory. `refresh` fetches the revision's latest commit."""
    download = find_download(reference, quant)
    if download and not refresh:
        return download
    directory, selector = ("", reference.path) if reference.is_file else (reference.path, quant)
    source = reference._replace(path=directory)
    try:
        listing = HfApi().list_repo_tree(reference.repo, revision=reference.revision, recursive=True)
        sizes = {item.path: item.size for item in listing if isinstance(item, RepoFile)}
    except (OSError, errors.HTTPError, errors.HFValidationError) as error:
        if snapshot := _find_snapshot(reference):
            download = download or selection.find_local_model(snapshot / directory, selector)
            progress.logger.warning(f"the hub request failed, so the cached copy of {reference} is used")
            return download
        raise ModelError(
            f"{reference} is not a file or directory, and the hub request failed: {_format_error(error)}"
        ) from None

    prefix = f"{directory}/" if directory else ""
    sizes = {name.removeprefix(prefix): size for name, size in sizes.items() if name.startswith(prefix)}
    first = selection.choose_gguf(sizes, selector, source)
    if not first and not {checkpoint.WEIGHTS_FILENAME, checkpoint.INDEX_FILENAME} & sizes.keys():
        raise ModelError(f"{source} has no GGUF or safetensors weights; pickled weights are never loaded")
    names = (
        list_shard_names(first)
        if first
        else [name for name in (*checkpoint.METADATA_FILENAMES, checkpoint.INDEX_FILENAME) if name in sizes]
    )
    snapshot = _download_files(source, names, sizes)
    if not first:
        read_config(snapshot / directory)  # reject an unsupported family before its weights are downloaded
        names += (
            [checkpoint.WEIGHTS_FILENAME]
            if checkpoint.WEIGHTS_FILENAME in sizes
            else checkpoint.list_weight_filenames(snapshot / directory)
        )
        snapshot = _download_files(source, names, sizes)
    model_name = prefix + (first or "")
    (record_path := _get_record_path(reference, quant)).parent.mkdir(parents=True, exist_ok=True)
    with files.write_atomically(record_path) as partial_path:
        partial_path.write_text(json.dumps([str(snapshot), model_name, [prefix + name for name in names]]))
    return snapshot / model_name


def list_downloaded_ggufs() -> dict[Path, HubReference]:
    """Return the GGUF files that were downloaded from the hub rather than converted, with their locations."""
    downloads = {}
    for record_path in files.get_cache_directory().glob("hub/[!.]*"):
        directory, model_name, _ = json.loads(record_path.read_text())
        snapshot = Path(directory)
        if (snapshot / model_name).is_file():
            repo = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
            reference = HubReference(repo, path=model_name)
            if _find_snapshot(reference) != snapshot:
                reference = reference._replace(revision=snapshot.name)
            downloads[snapshot / model_name] = reference
    return downloads


def _get_record_path(reference: HubReference, quant: str | None) -> Path:
    key = hashlib.sha256(f"{reference}:{quant}".encode()).hexdigest()[:16]
    return files.get_cache_directory() / "hub" / key


def _find_snapshot(reference: HubReference) -> Path | None:
    """Return the cached snapshot of the revision. This avoids the hub client, which is slow to import."""
    repo_directory = Path(constants.HF_HUB_CACHE) / f"models--{reference.repo.replace('/', '--')}"
    commit = reference.revision
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        ref_path = repo_directory / "refs" / reference.revision
        if not ref_path.is_file():
            return None
        commit = ref_path.read_text().strip()
    snapshot = repo_directory / "snapshots" / commit
    return snapshot if snapshot.is_dir() else None


def _download_files(source: HubReference, names: list[str], sizes: dict[str, int]) -> Path:
    """Download `names` from the directory `source`, and return the snapshot that contains them all."""
    repo = source.repo
    snapshots = set()
    with progress.track_task(f"downloading {repo}", sum(sizes.get(name, 0) for name in names)) as advance:

        class ProgressAdapter(tqdm):  # type: ignore[misc]
            def __init__(self, *args: object, **options: object) -> None:
                super().__init__(file=io.StringIO(), total=options.get("total"))

            def update(self, n: int = 1) -> None:
                advance(n)

        for name in names:
            filename = str(PurePosixPath(source.path, checkpoint.check_filename(name, repo)))
            try:
                path = Path(
                    hf_hub_download(repo, filename, revision=source.revision, tqdm_class=ProgressAdapter)
                )
            except (OSError, errors.HTTPError, errors.EntryNotFoundError) as error:
                raise ModelError(f"could not download {name} from {repo}: {_format_error(error)}") from None
            snapshots.add(path.parents[filename.count("/")])
    if not snapshots:
        raise ModelError(f"{source} has no config")
    if len(snapshots) > 1:
        raise ModelError(f"{repo} changed while it was downloading; try again")
    return snapshots.pop()


def _format_error(error: Exception) -> str:
    status_code = getattr(getattr(error, "response", None), "status_code", None)
    if status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
        return f"it does not exist, or needs `hf auth login` (HTTP {status_code})"
    return str(error).strip().split("\n")[0] or type(error).__name__
