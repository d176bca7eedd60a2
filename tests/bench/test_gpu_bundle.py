import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.version import Version

from jaxserve.bench.gpu_check import bundle
from jaxserve.bench.gpu_check.driver.report import Report
from jaxserve.errors import StartupError

FREEZE = """\
# A comment
-e git+https://example.org/own.git#egg=own
PyYAML==6.0.3
torch==2.11.0+cu130
local @ file:///wheels/local.whl
jax, Absl_py
jax==0.11.2
"""


def test_a_freeze_and_a_list_of_names_are_read_alike():
    assert bundle.read_packages(FREEZE) == {
        "pyyaml": Version("6.0.3"),
        "torch": Version("2.11.0+cu130"),
        "local": None,
        "jax": Version("0.11.2"),
        "absl-py": None,
    }
    with pytest.raises(StartupError, match="is not a package"):
        bundle.read_packages("it has jax and flax")


def test_what_is_absent_or_too_old_is_carried_with_what_it_needs():
    present = bundle.read_packages("jinja2==2.0, pyyaml, psutil==7, pygments, markdown-it-py")
    carried = bundle.to_carry(["jinja2>=3", "pyyaml>=6", "psutil>=6", "rich", "fastapi"], present)
    assert carried == {name: version(name) for name in ("jinja2", "markupsafe", "rich")}


def test_flax_is_carried_unless_its_version_is_known_and_jax_never_is():
    others = "jax, numpy, msgpack, optax, rich, typing-extensions, pyyaml, treescope"
    assert list(bundle.to_carry(["flax>=0.12.10"], bundle.read_packages(f"{others}, flax"))) == ["flax"]
    assert not bundle.to_carry(["flax>=0.12.10"], bundle.read_packages(f"{others}, flax==0.12.10"))
    with pytest.raises(StartupError, match=r"needs jax>=0\.11\.2, and has 0\.6\.0"):
        bundle.to_carry(["jax>=0.11.2"], bundle.read_packages("jax==0.6.0"))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Its gpu_check prints its arguments, and needs a package that only the bundle has."""

    def download(wanted, folder, **_):
        with zipfile.ZipFile(folder / "carried.whl", "w") as wheel:
            wheel.writestr("carried.py", f"WANTED = {list(wanted)}")

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / "pyproject.toml").write_text('project = { dependencies = ["msgspec"] }')
    (tmp_path / "packages.txt").write_text("tokenizers")
    (tmp_path / "jaxserve/bench").mkdir(parents=True)
    (tmp_path / "jaxserve/__init__.py").touch()
    (tmp_path / "jaxserve/bench/gpu_check.py").write_text("import carried, sys; print(*carried.WANTED, *sys.argv[1:])")
    monkeypatch.setattr(bundle, "CHECKOUT", tmp_path)
    monkeypatch.setattr(bundle, "_download", download)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    return tmp_path


def test_the_printed_command_runs_on_the_wheels_and_goes_on_from_the_report(checkout, capsys):
    Report(rehearsal=False).write(checkout / "first.json")
    bundle.main([str(checkout / "packages.txt"), "--resume", str(checkout / "first.json")])
    printed = capsys.readouterr().out.splitlines()[-1]
    output = subprocess.check_output(printed, shell=True, cwd=checkout, text=True)
    assert output.split() == ["msgspec", "--resume", "gpu_bundle/earlier.json", "--output", "gpu_check.json"]
    assert "gpu_bundle" not in subprocess.check_output(["git", "status", "--short"], cwd=checkout, text=True)


def test_the_limit_counts_every_file_that_git_does_not_ignore(checkout, capsys):
    arguments = [str(checkout / "packages.txt"), "--limit", "1"]
    (checkout / "large").write_bytes(bytes(1 << 20))
    with pytest.raises(SystemExit):
        bundle.main(arguments)
    assert "--limit is 1" in capsys.readouterr().err
    assert not (checkout / "gpu_bundle/run.sh").exists()
    (checkout / ".gitignore").write_text("large")
    assert bundle.main(arguments) == 0
