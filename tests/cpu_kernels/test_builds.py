"""The kernels as other processors run them, and under the address sanitiser."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jaxserve.cpu_kernels.build import build
from jaxserve.cpu_kernels.targets import TARGETS, runnable_targets

HERE = Path(__file__).parent
BY_NAME = {target.name: target for target in TARGETS}
ELF_MACHINES = {"x86_64": 62, "aarch64": 183}


def run_kernel_tests(libraries, *selection, **environment):
    environment = os.environ | {"TESTED_CPU_LIBRARIES": " ".join(map(str, libraries))} | environment
    command = [sys.executable, "-m", "pytest", "-n0", "-qxs", "-p", "no:cacheprovider", HERE / "test_kernels.py"]
    done = subprocess.run([*command, *selection], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[:5000]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF")
def test_the_kernels_compile_for_every_processor_that_this_is_not(tmp_path):
    others = [target for target in TARGETS if target not in runnable_targets()]
    machines = [
        int.from_bytes(path.read_bytes()[18:20], "little") for path in build(others, tmp_path, ["-Werror", "-O0"])
    ]
    assert machines == [ELF_MACHINES[target.machine] for target in others]


@pytest.mark.skipif(BY_NAME["avx2"] not in runnable_targets(), reason="needs AVX2")
def test_the_code_for_avx512_and_amx_passes_on_a_model_of_their_instructions(tmp_path):
    def modelled(target):
        return target and target._replace(features=BY_NAME["avx2"].features, base=modelled(target.base))

    names = "avx512", "avx512_vnni", "avx512_bf16", "amx"
    targets = [modelled(BY_NAME[name]) for name in names if BY_NAME[name] not in runnable_targets()]
    if not targets:
        pytest.skip("this processor runs them all")
    libraries = build(targets, tmp_path, ["-include", str(HERE / "modelled_x86.h"), "-Wno-psabi", "-O1"])
    if targets[0].name == "avx512":  # The others differ from it only in their matmuls.
        run_kernel_tests([libraries.pop(0)])
    run_kernel_tests(libraries, "-k", "(bfloat16 or int8 or fp8) and not attention and not pool")


def test_the_kernels_pass_under_the_address_sanitiser(tmp_path):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc, for its libasan")
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs gcc's libasan")
    libraries = build(runnable_targets()[-1:], tmp_path, ["-O1", "-Xclang", "-fsanitize=address"])
    assert b"__asan_report_load" in libraries[0].read_bytes()
    # The sanitiser must find the C++ runtime at once, or jaxlib's first exception aborts.
    run_kernel_tests(libraries, LD_PRELOAD=f"{runtime} libstdc++.so.6", ASAN_OPTIONS="detect_leaks=0")
