import shutil
import subprocess
from pathlib import Path

from tests.programs import program_that_ci_has


def test_openais_sdk_for_node_streams_calls_tools_and_raises(server, tmp_path):
    script = shutil.copy(Path(__file__).with_name("node_client.mjs"), tmp_path)
    install = [
        program_that_ci_has("npm"),
        "install",
        "--prefix",
        tmp_path,
        "--no-audit",
        "--no-fund",
        "--ignore-scripts",
        "openai",
    ]
    subprocess.run(install, check=True)
    assert subprocess.check_output(["node", script, f"{server.url}/v1"], text=True).endswith("works\n")
