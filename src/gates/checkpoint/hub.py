"""Downloads from the Hugging Face hub: configs, tokenizers and weights, and never code or pickles."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors, utils
from huggingface_hub.utils import httpx  # whichever HTTP library this version of the hub client uses

from gates.checkpoint.files import first_line, read_json
from gates.checkpoint.safetensors.shards import INDEX, SINGLE, indexed_files
from gates.checkpoint.tokenizer import TOKENIZER_FILES
from gates.common.errors import InputError

SMALL_FILES = ["config.json", "generation_config.json", "hf_quant_config.json", INDEX, *TOKENIZER_FILES]
# transformers leaves these out of its cache where a repository also holds what replaces them.
_SPARE_FILES = (
    *("tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "hf_quant_config.json"),
)
_HUB_ERRORS = (httpx.HTTPError, ConnectionError, errors.LocalEntryNotFoundError, errors.HFValidationError)


def download(
    repo: str, revision: str | None, check_config: Callable[[dict[str, Any]], None] | None, bare: bool = False
) -> Path:
    """The snapshot's folder. Without a network, a complete copy in the hub's cache serves."""
    with _explained(repo, revision):
        names, cached = _listing(repo, revision, SMALL_FILES)
        if "config.json" not in names:
            raise InputError(
                f"{_where(repo, cached)} has no config.json. If it holds GGUF files, name one, as in "
                f"{repo}:Q8_0."
            )
        small = sorted(utils.filter_repo_objects(names, allow_patterns=SMALL_FILES))
        # config.json comes last, so that a download which was cut short never looks complete.
        folder = cached or _fetch(repo, revision, sorted(small, key="config.json".__eq__))
        if check_config:
            check_config(read_json(folder / "config.json"))
        weights = set(indexed_files(folder).values()) if (folder / INDEX).exists() else {SINGLE}
        if not bare and (wanted := weights if cached else {SINGLE, *weights}.intersection(names)):
            _fetch(repo, folder.name, sorted(wanted))
        return folder


def download_gguf(repo: str, quant: str, revision: str | None) -> Path:
    """The one GGUF file whose name ends in `quant`, or the first of its parts."""
    with _explained(repo, revision):
        names, cached = _listing(repo, revision, [])
        parts = _gguf_parts(names, quant, _where(repo, cached))
        return (cached or _fetch(repo, revision, parts)) / parts[0]


def _gguf_parts(names: list[str], quant: str, where: str) -> list[str]:
    from gates.checkpoint.gguf.header import SPLIT

    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and "mmproj" not in name.lower():  # a vision tower, beside the model
            models.setdefault(SPLIT.sub("", name).removesuffix(".gguf"), []).append(name)
    wanted = SPLIT.sub("", quant).removesuffix(".gguf")
    ending = re.compile(rf"(^|[-._/]){re.escape(wanted)}$", re.IGNORECASE)
    found = [wanted] if wanted in models else [model for model in models if ending.search(model)]
    if len(found) == 1:
        return models[found[0]]
    if not models:
        raise InputError(f"{where} holds no GGUF file. For safetensors, leave out :{quant}.")
    raise InputError(
        f"{where} has {'several GGUF files' if found else 'no GGUF file'} for {quant}. "
        f"After the colon, give the end or the whole of one of: {', '.join(found or models)}."
    )


def _listing(repo: str, revision: str | None, files: list[str]) -> tuple[list[str], Path | None]:
    """The repository's files. If the hub does not answer, those of its cached copy, with that folder."""
    try:
        return [
            each.rfilename for each in huggingface_hub.model_info(repo, revision=revision).siblings or ()
        ], None
    except _HUB_ERRORS:
        needed = [name for name in files if name not in _SPARE_FILES]
        folder = Path(huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=needed))
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*")], folder


def _where(repo: str, cached: Path | None) -> str:
    return f"The hub does not list {repo}, and its copy in the cache" if cached else repo


def _fetch(repo: str, revision: str | None, names: list[str]) -> Path:
    """Downloads by name, since a mirror may not list a commit's tree, which `snapshot_download` asks for."""
    for name in names:
        file = Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))
        folder = file.parents[name.count("/")]
        revision = folder.name  # The commit, so that a branch which moves meanwhile cannot mix two versions.
    return folder


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        with nullcontext() if sys.stderr.isatty() else utils.disable_progress_bars():
            yield
    except _HUB_ERRORS as error:
        raise InputError(_explain(error, repo, revision)) from error


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its licence on its hub page, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no revision '{revision}'. Set model.revision to a branch, tag or commit of it."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a path on this machine nor a model on the hub. Check the spelling; "
            f"for a private model, {log_in}."
        )
    if isinstance(error, errors.IncompleteSnapshotError):
        return f"Only a part of {repo} is in the cache: {first_line(error)}. Or give a local folder."
    cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        remedy = f"Check the id, and {log_in}" if status in (401, 403, 404) else "Try again later"
        return f"The hub answered HTTP {status} for {repo}. {remedy}, or give a local folder."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{repo} is not in the cache, and HF_HUB_OFFLINE is set. Unset it, or give a local folder."
    return (
        f"{repo} is not in the cache, and the hub cannot be reached ({first_line(cause or error)}). "
        "Check the network, or give a local folder."
    )
