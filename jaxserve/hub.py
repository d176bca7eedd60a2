"""Downloads from the Hugging Face hub. Whatever goes wrong becomes one line that says what to do."""

import contextlib
import logging
import warnings
from pathlib import Path

from jaxserve.errors import StartupError, brief, did_you_mean, is_disk_full


def download_small_files(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> str:
    """The folder of one commit, which holds at least the files that match."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    _hush_warnings_of_a_full_disk()
    try:
        with disable_progress_bars():
            return str(snapshot_download(name, revision=revision, cache_dir=download_dir, allow_patterns=patterns))
    except Exception as error:
        raise StartupError(_explain(error, name, name, revision, download_dir)) from error


def download_file(name: str, filename: str, commit: str, download_dir: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    _hush_warnings_of_a_full_disk()
    try:
        return Path(hf_hub_download(name, filename, revision=commit, cache_dir=download_dir))
    except Exception as error:
        raise StartupError(_explain(error, name, f"{filename} of {name}", commit, download_dir)) from error


def _hush_warnings_of_a_full_disk() -> None:
    """Either the download fails and says why, or it works: some network file systems always report no room."""
    warnings.filterwarnings("ignore", "Not enough free disk space", module="huggingface_hub")
    for module in "_snapshot_download", "_tree_cache":
        logging.getLogger(f"huggingface_hub.{module}").addFilter(_is_not_about_a_full_disk)


def _is_not_about_a_full_disk(record: logging.LogRecord) -> bool:
    return not is_disk_full(OSError(record.getMessage()))


def _explain(error: Exception, name: str, subject: str, revision: str | None, download_dir: str | None) -> str:
    from huggingface_hub import constants, errors, get_token

    folder, cause = Path(download_dir or constants.HF_HUB_CACHE).expanduser(), error
    while isinstance(cause, errors.LocalEntryNotFoundError) and isinstance(cause.__cause__, Exception):
        cause = cause.__cause__  # The library says only that it has no copy to fall back on.
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(cause, errors.GatedRepoError):
        page = f"{constants.ENDPOINT}/{name}"
        if get_token():
            return f"{name} is gated, and your token has no access. Accept its terms at {page}, with the same account."
        return f"{name} is gated. Accept its terms at {page}, then {log_in}."
    if isinstance(cause, errors.RepositoryNotFoundError):
        advice = did_you_mean(name, _downloaded(folder)) or " Check the spelling."
        access = "your token has no access" if get_token() else log_in
        return f"{name} is neither a folder here nor a model on the hub.{advice} If it is private, {access}."
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"{name} has no branch, tag or commit {brief(revision)}. Check the revision."
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        return f"The hub has no {subject}. Weights must be in Hugging Face's safetensors format."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{subject} is not in {folder}, and HF_HUB_OFFLINE forbids a download. Unset it, or name a folder."
    if is_disk_full(cause):
        return f"The disk is full, so {subject} cannot be saved in {folder}. Make room, or pass --download-dir."
    if isinstance(cause, OSError) and cause.filename:
        return f"{subject} cannot be saved in {folder}: {cause.strerror}. Pass --download-dir to use another place."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        status = cause.response.status_code
        return f"The hub refuses {subject} (HTTP {status}). Check the name. If it is gated or private, {log_in}."
    summary = str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__
    return f"Cannot download {subject} from {constants.ENDPOINT}: {summary}. Check the name and the network."


def _downloaded(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        copies = folder.glob("models--*/snapshots/*/config.json")
        return [path.parents[2].name.removeprefix("models--").replace("--", "/") for path in copies]
    return []
