"""Back ends, dispatch, settings and tracing."""

import contextvars
import inspect
import os
import pickle
import platform
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from support import assert_runs, run_python

import qkernels as qk
from qkernels.core._cores import usable_cores
from qkernels.core._runtime import backends_for, tuning_for

X86 = ["avx512_bf16", "avx512_vnni", "avx512", "avx2_vnni", "avx2", "scalar"]
ARM = ["neon_i8mm", "neon_dotprod", "neon", "scalar"]
ALL = {"x86_64": X86, "AMD64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), ["scalar"])
REGISTERS = ["leaf1_ecx", "leaf7_ebx", "leaf7_ecx", "leaf7_1_eax", "xcr0", "hwcap", "hwcap2"]
BUILT = backends_for(**dict.fromkeys(REGISTERS, 2**32 - 1))

HASWELL = {"leaf1_ecx": 0x7FFAFBFF, "leaf7_ebx": 0x27AB, "xcr0": 7}
SKYLAKE_X = HASWELL | {"leaf7_ebx": 0xD39FFFFB, "xcr0": 0xE7}
SAPPHIRE_RAPIDS = SKYLAKE_X | {"leaf7_ecx": 1 << 11, "leaf7_1_eax": 0x30, "xcr0": 0x600E7}
INTEL_MAC = SKYLAKE_X | {"xcr0": 7, "darwin_release": 2103, "darwin_avx512": 1}
CPUS = {
    "Nehalem": ({"leaf1_ecx": 0x0098E3BD}, []),
    "Ivy Bridge": (HASWELL | {"leaf1_ecx": 0x7FBAE3FF, "leaf7_ebx": 0x281}, []),
    "Haswell": (HASWELL, ["avx2"]),
    "Haswell with AVX state off": (HASWELL | {"xcr0": 3}, []),
    "Haswell with FMA hidden": (HASWELL | {"leaf1_ecx": 0x7FFAEBFF}, []),
    "Alder Lake": (HASWELL | {"leaf7_1_eax": 0x10}, ["avx2_vnni", "avx2"]),
    "Knights Landing": (SKYLAKE_X | {"leaf7_ebx": 0x1C0D23AB}, ["avx2"]),
    "Skylake-X": (SKYLAKE_X, ["avx512", "avx2"]),
    "Cascade Lake": (SKYLAKE_X | {"leaf7_ecx": 1 << 11}, ["avx512_vnni", "avx512", "avx2"]),
    "Sapphire Rapids": (SAPPHIRE_RAPIDS, X86[:-1]),
    "Sapphire Rapids with AVX-512 state off": (SAPPHIRE_RAPIDS | {"xcr0": 7}, ["avx2_vnni", "avx2"]),
    "a Mac that has not used AVX-512 yet": (INTEL_MAC, ["avx512", "avx2"]),
    "a Mac whose signals corrupt mask registers": (INTEL_MAC | {"darwin_release": 2102, "xcr0": 0xE7}, ["avx2"]),
    "a Mac that offers no AVX-512": (INTEL_MAC | {"darwin_avx512": 0}, ["avx2"]),
    "Cortex-A53": ({"hwcap": 0x8FF}, ["neon"]),
    "Neoverse N1": ({"hwcap": 0x10119FFF}, ["neon_dotprod", "neon"]),
    "Neoverse V1": ({"hwcap": 0xDFFFFFFF, "hwcap2": 0x1F201}, ARM[:-1]),
}


@pytest.mark.parametrize("cpu", CPUS)
def test_dispatch_from_feature_bits(cpu):
    registers, want = CPUS[cpu]
    assert backends_for(**registers) == [name for name in [*want, "scalar"] if name in BUILT]


def test_tuning_follows_the_cpu():
    zen_4, zen_5 = tuning_for(leaf1_eax=0xA10F11), tuning_for(leaf1_eax=0xB00F21, l2_bytes=2 << 20, l3_bytes=300 << 20)
    assert (zen_4["relay_bytes"] > 0, zen_4["l2_bytes"]) == (True, 1 << 20)
    assert (zen_5["relay_bytes"], zen_5["l2_bytes"], zen_5["l3_bytes"]) == (0, 2 << 20, 32 << 20)


@pytest.mark.skipif("QEMU_CPU" in os.environ or sys.platform != "linux", reason="compares with Linux, on a real CPU")
def test_detected_caches_agree_with_the_system():
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        level, kind, size = ((folder / name).read_text().strip() for name in ("level", "type", "size"))
        if kind != "Instruction" and level in "12":
            assert tuning_for()[f"l{level}_bytes"] == int(size.removesuffix("K")) << 10


def test_pickles_of_functions_and_records_from_0_1_0():
    assert pickle.loads(b"cqkernels._qmul\nele_qmul\n.") is qk.ele_qmul
    assert pickle.loads(b"cqkernels._records\nTraceRecord\n.") is qk.TraceRecord
    assert pickle.loads(b"cqkernels.formats._files\nload\n.") is qk.load
    assert all(b"qkernels." not in pickle.dumps(getattr(qk, name)) for name in qk.__all__)


def test_the_best_back_end_is_the_default():
    assert qk.backends() == [name for name in ALL if name in qk.backends()]
    assert assert_runs("print(qk.get_backend())", QKERNELS_BACKEND="").stdout.split() == qk.backends()[:1]


@pytest.mark.skipif("QKERNELS_TEST_BACKEND" not in os.environ, reason="for runs whose CPU is known")
def test_the_expected_back_end_runs():
    assert BUILT == ALL
    assert qk.backends()[0] == os.environ["QKERNELS_TEST_BACKEND"]


@pytest.mark.skipif("QEMU_CPU" in os.environ or ALL is not X86, reason="compares x86 flags of a real CPU")
def test_features_agree_with_py_cpuinfo():
    flags = {flag.replace("_", "") for flag in pytest.importorskip("cpuinfo").get_cpu_info()["flags"]}
    ours = {feature.replace("_", "") for feature in qk.cpuinfo().features}
    compared = {"avx2", "fma", "f16c", "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni"}
    assert ours & compared == flags & compared


def test_environment_variables():
    code = "qk.binary('add', 1, 2); print(qk.get_backend(), qk.get_num_threads())"
    done = assert_runs(code, QKERNELS_BACKEND="scalar", QKERNELS_NUM_THREADS="3", QKERNELS_VERBOSE="1")
    assert done.stdout == "scalar 3\n"
    assert "op=binary backend=scalar" in done.stderr


@pytest.mark.parametrize(
    ("ours", "openmp", "want"),
    [("", "1", 1), ("", " 5,2", 5), ("3", "1", 3), ("", "999", 256), ("", "0", None), ("", "many", None)],
)
def test_the_thread_count_of_process_pools(ours, openmp, want):
    done = assert_runs("print(qk.get_num_threads())", QKERNELS_NUM_THREADS=ours, OMP_NUM_THREADS=openmp)
    assert int(done.stdout) == (want or qk.cpuinfo().cores)


def test_only_public_names_are_exported():
    modules = {name for name, value in vars(qk).items() if inspect.ismodule(value) and "qkernels" in value.__name__}
    assert {name for name in vars(qk) if not name.startswith("_")} - modules == set(qk.__all__)


@pytest.mark.parametrize("name", ["QKERNELS_BACKEND", "QKERNELS_NUM_THREADS", "QKERNELS_VERBOSE"])
def test_a_bad_environment_variable_is_named(name):
    assert f"ValueError: {name} is 'lots'" in run_python("", **{name: "lots"}).stderr


@pytest.mark.parametrize(
    ("files", "want"),
    [
        ({}, 64),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "max 100000"}, 64),
        ({"a/b/cpu.max": "5000 100000"}, 1),
        ({"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ({"cpu/old/cpu.cfs_quota_us": "400000", "cpu/old/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_container_quotas(tmp_path, monkeypatch, files, want):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": "3:cpu,cpuacct:/old\n0::/a/b"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(str(tmp_path)) == want


def test_trace_records():
    qk.set_num_threads(2)
    small, large = np.ones(8, np.int8), np.ones(1 << 22, np.int8)
    with qk.trace() as outer:
        qk.ele_qmul(small, small, 1, 1, 1)
        with qk.trace() as inner:
            qk.binary("add", large[1:], 1.5, out=large[:-1])
        other = threading.Thread(target=contextvars.Context().run, args=(qk.reorder, small))
        other.start()
        other.join()
        qk.choose_qparams(small)
    qk.reorder(small)
    first, second, third = outer
    assert inner == [second]
    assert first[:7] == ("ele_qmul", qk.get_backend(), "qmul", ("int8",) * 3, ((8,),) * 3, 1, 0)
    assert (first.reason, first.seconds > 0) == ("", True)
    assert (second.dtypes, second.threads, second.copied_bytes) == (("int8", "float", "int8"), 2, large.size - 1)
    assert "overlaps" in second.reason
    assert third.op == "choose_qparams"


def test_threadpoolctl_limits_the_pool():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    qk.set_num_threads(3)
    assert [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "qkernels"] == [3]
    with threadpoolctl.threadpool_limits(1):
        assert qk.get_num_threads() == 1
    assert qk.get_num_threads() == 3
