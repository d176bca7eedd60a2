"""The secret that the hosts of a group share. It is never an option, since command lines are public."""

import os

from jaxserve.errors import StartupError

VARIABLE, FILE_VARIABLE = "JAXSERVE_HOST_SECRET", "JAXSERVE_HOST_SECRET_FILE"
_SHORTEST, _LONGEST = 16, 65536
_ADVICE = "Give every host the same one, such as the output of `openssl rand -hex 32`."


def read_secret() -> bytes:
    text, path = os.environ.get(VARIABLE), os.environ.get(FILE_VARIABLE)
    if text and path:
        raise StartupError(f"{VARIABLE} and {FILE_VARIABLE} are both set. Unset one.")
    if not (text or path):
        raise StartupError(f"With nnodes above 1, a secret must be in {VARIABLE}, or in {FILE_VARIABLE}. {_ADVICE}")
    secret = (_read_file(path) if path else os.fsencode(text or "")).strip()
    if len(secret) < _SHORTEST:
        raise StartupError(f"The hosts' secret must have at least {_SHORTEST} bytes, and has {len(secret)}. {_ADVICE}")
    return secret


def _read_file(path: str) -> bytes:
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            content = file.read(_LONGEST + 1)
    except OSError as error:
        raise StartupError(f"{FILE_VARIABLE} names {path}, which cannot be read: {error.strerror}.") from error
    if len(content) > _LONGEST:
        raise StartupError(f"{FILE_VARIABLE} names {path}, which is over {_LONGEST:,} bytes and so is no secret.")
    return content.encode(errors="surrogateescape")
