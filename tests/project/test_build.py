"""setup.py builds every back end for the CPUs that the compiler targets, and says so when it cannot.

These tests run setup.py with mock tools, so they need no Mac and compile nothing. The mock compiler writes its
arguments as the object file, and the other tools join their inputs. So the module lists all that was linked into it.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("setuptools")
pytestmark = pytest.mark.skipif(os.name != "posix", reason="the mock tools are shell scripts")

ROOT = Path(__file__).parents[2]
X86 = {"scalar", "avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_vbmi", "avx512_bf16"}
ARM = {"scalar", "neon", "neon_dotprod", "neon_i8mm"}
UNIVERSAL = "macosx-10.9-universal2"
BOTH = "-arch arm64 -arch x86_64"

# As on a Mac, where setuptools lets an `-arch` after the source replace those before it and those in ARCHFLAGS.
COMPILER = r"""
arguments="$*"
while [ $# -gt 0 ]; do
  case $1 in
    -arch) [ "$MOCK_APPLE" ] || exit 1; if [ "$source" ]; then late="$late $2"; else early="$early $2"; fi ;;
    -o) output=$2 ;;
    *.c) source=$1 ;;
    "$MOCK_UNKNOWN_FLAG") exit 1 ;;
  esac
  shift
done
if [ "$MOCK_APPLE" ] && [ "$ARCHFLAGS" ]; then early=$(echo "$ARCHFLAGS" | sed 's/-arch//g'); fi
: >"$output"
for cpu in ${late:-${early:-$MOCK_CPU}}; do
  case $cpu in
    x86_64) foreign='ifndef __aarch64__|arm_neon' ;;
    arm64) foreign='ifndef __x86_64__|immintrin' ;;
    *) foreign='ifndef __|arm_neon|immintrin' ;;
  esac
  case $source in *probe.c) grep -Eq "$foreign" "$source" && exit 1 ;; esac
  echo "$cpu $source $arguments" >>"$output"
done
"""
ARCHIVER = """
output=$2
shift 2
cat "$@" >"$output"
"""
LINKER = """
while [ $# -gt 0 ]; do
  case $1 in
    -o | -output) output=$2; shift ;;
    *.a) libraries="$libraries $1" ;;
  esac
  shift
done
cat $libraries >"$output"
"""
TOOLS = {"cc": COMPILER, "ar": ARCHIVER, "ld": LINKER, "lipo": LINKER, "ranlib": ""}

# One empty module stands in for the Cython ones, which are slow to generate.
RUN_SETUP = """
import runpy, sys, types
from setuptools import Extension

cython = types.SimpleNamespace(cythonize=lambda *_, **__: [Extension("qkernels.core._runtime", ["module.c"])])
sys.modules["Cython.Build"] = cython
sys.modules["Cython.Distutils.build_ext"] = None  # or setuptools would use an installed Cython
runpy.run_path("setup.py", run_name="__main__")
"""


@pytest.fixture
def build(tmp_path):
    """Runs setup.py for a platform's name and a compiler's default CPU, and returns the finished process."""
    for name in ("setup.py", "include", "qkernels"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "module.c").touch()
    tools = tmp_path / "tools"
    tools.mkdir()
    for name, script in TOOLS.items():
        (tools / name).write_text(f"#!/bin/sh\n{script}")
        (tools / name).chmod(0o755)

    def run(platform, cpu, **settings):
        environment = {
            "PATH": f"{tools}{os.pathsep}{os.defpath}",
            "CC": "cc",
            "CFLAGS": "",
            "AR": "ar",
            "RANLIB": "ranlib",
            "LDSHARED": "ld",
            "_PYTHON_HOST_PLATFORM": platform,
            "MOCK_CPU": cpu,
            "MOCK_APPLE": "1" if platform.startswith("macosx") else "",
        }
        command = [sys.executable, "-c", RUN_SETUP, "build_ext", "--build-lib", "out"]
        return subprocess.run(command, cwd=tmp_path, env=environment | settings, capture_output=True, text=True)

    return run


def linked_back_ends(folder):
    """For each CPU, the back ends whose kernels reached the module. The table of back ends must name the same ones."""
    (module,) = folder.glob("out/**/_runtime*")
    kernels = {}
    tables = {}
    for line in module.read_text().splitlines():
        cpu, source, arguments = line.split(maxsplit=2)
        name = Path(source).stem
        isa = name.rpartition("_")[0]
        if isa in X86 | ARM:
            kernels.setdefault(cpu, set()).add(isa)
        if name == "backends":
            tables[cpu] = {"scalar", *re.findall(r"-DQK_BUILT_(\w+)", arguments)}
    assert tables == kernels
    return kernels


@pytest.mark.parametrize(
    ("platform", "cpu", "settings", "want"),
    [
        ("linux-x86_64", "x86_64", {}, {"x86_64": X86}),
        ("linux-aarch64", "arm64", {}, {"arm64": ARM}),
        (UNIVERSAL, "arm64", {"CFLAGS": BOTH}, {"x86_64": X86, "arm64": ARM}),
        (UNIVERSAL, "arm64", {"CFLAGS": BOTH, "ARCHFLAGS": "-arch x86_64"}, {"x86_64": X86}),
        (UNIVERSAL, "arm64", {}, {"arm64": ARM}),  # the user's CFLAGS have replaced Python's `-arch` flags
        ("macosx-11.0-arm64", "arm64", {"ARCHFLAGS": BOTH}, {"x86_64": X86, "arm64": ARM}),
        ("linux-x86_64", "x86_64", {"ARCHFLAGS": BOTH}, {"x86_64": X86}),  # which only a Mac obeys
        ("mingw_aarch64_ucrt_llvm", "arm64", {}, {"arm64": ARM}),
        ("solaris-2.11-i86pc.64bit", "x86_64", {}, {"x86_64": X86}),
    ],
)
def test_every_back_end_is_built(build, tmp_path, platform, cpu, settings, want):
    done = build(platform, cpu, QKERNELS_RELEASE="1", **settings)
    assert done.returncode == 0, done.stderr
    assert linked_back_ends(tmp_path) == want


@pytest.mark.parametrize(
    ("platform", "cpu", "settings", "message", "want"),
    [
        ("linux-riscv64", "riscv64", {}, "linux-riscv64 targets neither x86-64 nor aarch64", {"scalar"}),
        ("linux-x86_64", "x86_64", {"MOCK_UNKNOWN_FLAG": "-mavxvnni"}, "['avx2_vnni']", X86 - {"avx2_vnni"}),
    ],
)
def test_a_missing_back_end_is_a_warning_and_stops_a_release(build, tmp_path, platform, cpu, settings, message, want):
    release = build(platform, cpu, QKERNELS_RELEASE="1", **settings)
    assert release.returncode != 0
    assert message in release.stderr

    done = build(platform, cpu, **settings)
    assert done.returncode == 0, done.stderr
    assert message in done.stderr
    assert linked_back_ends(tmp_path) == {cpu: want}


def test_the_highest_isa_limits_only_its_own_cpu(build, tmp_path):
    done = build(UNIVERSAL, "arm64", CFLAGS=BOTH, QKERNELS_HIGHEST_ISA="avx2")
    assert done.returncode == 0, done.stderr
    assert linked_back_ends(tmp_path) == {"x86_64": {"scalar", "avx2"}, "arm64": ARM}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"QKERNELS_HIGHEST_ISA": "avx3"}, "it must be one of"),
        ({"QKERNELS_HIGHEST_ISA": "avx2", "QKERNELS_RELEASE": "1"}, "a release needs every back end"),
    ],
)
def test_a_wrong_highest_isa_is_refused(build, settings, message):
    done = build("linux-x86_64", "x86_64", **settings)
    assert done.returncode != 0
    assert message in done.stderr
