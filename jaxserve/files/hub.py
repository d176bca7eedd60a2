"""Downloads from the Hugging Face hub. Whatever goes wrong becomes one line that says what to do."""

import contextlib
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from jaxserve.errors import StartupError, brief, did_you_mean, is_disk_full


def download_small_files(
    name: str, required: str, optional: list[str], revision: str | None, download_dir: str | None
) -> str:
    """The folder of one commit, with the required file and those of the others that exist.

    Files are asked for by name, since a mirror may not serve listings. The required one comes last, so that a folder
    which has it is whole, and can serve when the hub does not answer.
    """
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    _hush_warnings_of_a_full_disk()
    download = partial(hf_hub_download, name, cache_dir=download_dir)
    commit = None
    try:
        url = hf_hub_url(name, required, revision=revision)
        commit = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT).commit_hash
        with disable_progress_bars(), ThreadPoolExecutor(len(optional) or 1) as pool:
            list(pool.map(partial(_download_if_it_exists, partial(download, revision=commit)), optional))
            path = download(required, revision=commit)
            download(required, revision=revision)  # This records which commit the revision stands for.
        return str(Path(path).parent)
    except Exception as error:
        if commit is None:
            with contextlib.suppress(ValueError):  # The library refuses the name.
                earlier = try_to_load_from_cache(name, required, cache_dir=download_dir, revision=revision)
                if isinstance(earlier, str):
                    return str(Path(earlier).parent)
        subject = name if commit else f"{required} of {name}"
        raise StartupError(_explain(error, name, subject, revision, download_dir)) from error


def _download_if_it_exists(download: Callable[[str], object], filename: str) -> None:
    from huggingface_hub import errors

    try:
        download(filename)
    except errors.EntryNotFoundError as error:
        cause = _root_cause(error)  # A mirror's 404 may lack the header that says what was not found.
        if not (isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404):
            raise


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


def _root_cause(error: Exception) -> Exception:
    """The library says only that it has no copy to fall back on."""
    from huggingface_hub import errors

    while isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    return error


def _explain(error: Exception, name: str, subject: str, revision: str | None, download_dir: str | None) -> str:
    from huggingface_hub import constants, errors, get_token

    folder = Path(download_dir or constants.HF_HUB_CACHE).expanduser()
    cause = _root_cause(error)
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
        return f"The hub has no {subject}. Models must be in transformers' layout, with safetensors weights."
    if isinstance(cause, errors.OfflineModeIsEnabled):
        return f"{subject} is not in {folder}, and HF_HUB_OFFLINE forbids a download. Unset it, or name a folder."
    if is_disk_full(cause):
        return f"The disk is full, so {subject} cannot be saved in {folder}. Make room, or pass --download-dir."
    if isinstance(cause, OSError) and cause.filename:
        return f"{subject} cannot be saved in {folder}: {cause.strerror}. Pass --download-dir to use another place."
    if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code in (401, 403, 404):
        status = cause.response.status_code
        return f"The hub refuses {subject} (HTTP {status}). Check the name. If it is gated or private, {log_in}."
    summary = str(cause).strip().partition("\n")[0].rstrip(".:") or type(cause).__name__
    return f"Cannot download {subject} from {constants.ENDPOINT}: {summary}. Check the name and the network."


def _downloaded(folder: Path) -> list[str]:
    with contextlib.suppress(OSError):
        copies = folder.glob("models--*/snapshots/*/config.json")
        return [path.parents[2].name.removeprefix("models--").replace("--", "/") for path in copies]
    return []
