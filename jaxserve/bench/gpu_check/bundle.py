"""Gather what a GPU machine with no network needs beside this checkout, and print the command to run there."""

import argparse
import importlib.metadata
import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from jaxserve.bench.gpu_check.driver.command import read_resumable
from jaxserve.errors import StartupError, brief

type Packages = dict[str, Version | None]
"""By name. A version may be unknown."""

CHECKOUT = Path(__file__).parents[3]
FOLDER = "gpu_bundle"
_MIB = 1 << 20
# These serve HTTP and read models, which the check does not do.
_NOT_NEEDED = {
    *("fastapi", "uvicorn", "uvloop", "httptools", "aiohttp"),
    *("transformers", "mistral-common", "huggingface-hub", "orbax-checkpoint", "tensorstore"),
}
_ALSO_NEEDED = ["tokenizers"]
"""It otherwise comes with transformers."""
_NEVER_CARRIED = {"jax", "jaxlib"}
"""They must match the machine's CUDA plugin."""
_CARRIED_IF_IN_DOUBT = {"flax"}
_ENTRY = re.compile(r"(?P<name>[A-Za-z0-9][\w.-]*)(?:(?:\s*===?\s*|\s+)(?P<version>\d\S*)|\s*@.*)?")
_SCRIPT = """\
#!/bin/sh
# Runs gpu_check from the root of the checkout, with these arguments and any others. It installs nothing for good.
set -e
cd "$(dirname "$0")/.."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
for wheel in {folder}/*.whl; do
    [ ! -e "$wheel" ] || python3 -m zipfile --extract "$wheel" "$site"
done
PYTHONPATH="$site${{PYTHONPATH:+:$PYTHONPATH}}" python3 -m jaxserve.bench.gpu_check {arguments}
"""


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxserve.bench.gpu_check.bundle", description=__doc__)
    add = parser.add_argument
    add("packages", type=Path, help="That machine's `pip freeze`, or just the names of its packages.")
    add("--resume", type=Path, metavar="REPORT", help="Carry this report too, and go on from it.")
    add("--python-version", default="3.12", help="That machine's. Default: %(default)s.")
    add("--processor", choices=["x86_64", "aarch64"], default="x86_64", help="That machine's. Default: %(default)s.")
    add("--limit", type=float, default=64, metavar="MIB", help="For the checkout and the bundle. Default: %(default)s.")
    try:
        _bundle(parser.parse_args(arguments))
    except (StartupError, OSError, UnicodeError) as error:
        parser.error(str(error))
    return 0


def _bundle(parsed: argparse.Namespace) -> None:
    checkout_bytes = _checkout_bytes()
    wanted = to_carry(_requirements(), read_packages(parsed.packages.read_text()))
    report = read_resumable(parsed.resume) if parsed.resume else None
    folder = CHECKOUT / FOLDER
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / ".gitignore").write_text("*\n")
    arguments = '"$@"'
    if report:
        report.write(folder / "earlier.json")
        arguments = f"--resume {FOLDER}/earlier.json {arguments}"
    if wanted:
        _download(wanted, folder, python_version=parsed.python_version, processor=parsed.processor)

    sizes = {"the checkout": checkout_bytes} | {path.name: path.stat().st_size for path in sorted(folder.glob("[!.]*"))}
    for name, size in sizes.items():
        print(f"{size / _MIB:7.1f} MiB  {name}")
    total = sum(sizes.values()) / _MIB
    if not total <= parsed.limit:
        raise StartupError(f"That is {total:.1f} MiB, and --limit is {parsed.limit:g}.")
    (folder / "run.sh").write_text(_SCRIPT.format(folder=FOLDER, arguments=arguments))
    print(f"{total:7.1f} MiB of {parsed.limit:g}\n")
    print(f"Carry the checkout with {FOLDER}/, which git ignores. In the checkout's root there, run:\n")
    print(f"    sh {FOLDER}/run.sh --output gpu_check.json")


def read_packages(text: str) -> Packages:
    """Each entry is a name, with or without a version, and ends at a comma or with its line."""
    packages: Packages = {}
    for line in text.splitlines():
        if line.lstrip().startswith(("#", "-")):  # Comments, and what `pip freeze` says of an editable install.
            continue
        for entry in filter(None, map(str.strip, line.split(","))):
            match = _ENTRY.fullmatch(entry)
            if not match:
                raise StartupError(f"{brief(entry)} is not a package. Write name, or name==version.")
            name = canonicalize_name(match["name"])
            try:
                packages[name] = Version(match["version"] or "")
            except InvalidVersion:
                packages.setdefault(name, None)
    return packages


def to_carry(requirements: list[str], present: Packages) -> dict[str, str]:
    """What is absent or unsuitable there, and whatever that needs in turn, at the versions that are installed here."""
    carried: dict[str, str] = {}
    pending = list(requirements)
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if not applies or name in _NOT_NEEDED or name in carried or _is_met(requirement, name, present):
            continue
        if name in _NEVER_CARRIED:
            raise StartupError(f"That machine needs {requirement}, and has {present.get(name) or 'none'}.")
        carried[name] = importlib.metadata.version(name)
        pending += importlib.metadata.requires(name) or []
    return carried


def _is_met(requirement: Requirement, name: str, present: Packages) -> bool:
    version = present.get(name)
    if version is None:
        return name in present and name not in _CARRIED_IF_IN_DOUBT
    return requirement.specifier.contains(version, prereleases=True)


def _requirements() -> list[str]:
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["dependencies"] + _ALSO_NEEDED


def _checkout_bytes() -> int:
    """Of the files that git does not ignore."""
    command = ["git", "-C", str(CHECKOUT), "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    listed = subprocess.run(command, capture_output=True, text=True)
    if listed.returncode or not (CHECKOUT / "pyproject.toml").exists():
        raise StartupError(f"A bundle is made in a git checkout of jaxserve, which {CHECKOUT} is not.")
    paths = [CHECKOUT / name for name in listed.stdout.split("\0")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _download(wanted: dict[str, str], folder: Path, *, python_version: str, processor: str) -> None:
    if importlib.util.find_spec("pip"):
        pip = [sys.executable, "-m", "pip"]
    elif shutil.which("uv"):
        pip = ["uv", "tool", "run", "pip"]
    elif shutil.which("pip"):
        pip = ["pip"]
    else:
        raise StartupError("Wheels are downloaded with pip or uv, and this machine has neither.")
    # pip takes only the very tags that it is given. These reach glibc 2.34, which Ubuntu 22.04 and RHEL 9 have.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 35))]
    command = [*pip, "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    command += [f"--python-version={python_version}", *(f"--platform={tag}_{processor}" for tag in tags)]
    pins = [f"{name}=={version}" for name, version in wanted.items()]
    done = subprocess.run(command + pins, capture_output=True, text=True)
    if done.returncode:
        raise StartupError(f"pip could not download {shlex.join(pins)}:\n{done.stderr[-2000:]}")


if __name__ == "__main__":
    sys.exit(main())
