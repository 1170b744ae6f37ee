"""Builds the C as one static library, each file with the flags that its name asks for, and the Cython over it."""

import os
import re
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class Isa(NamedTuple):
    flags: str
    probe: str  # a statement on `char *p` that needs the instruction set


AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
X86 = {
    "avx2": Isa(AVX2, "*(__m256 *)p = _mm256_cvtph_ps(*(__m128i *)p)"),
    "avx2_vnni": Isa(f"{AVX2} -mavxvnni", "__m256i *v = (void *)p; *v = _mm256_dpbusd_avx_epi32(v[0], v[1], v[2])"),
    "avx512": Isa(AVX512, "__m512i *v = (void *)p; *v = _mm512_adds_epi8(v[0], v[1])"),
    "avx512_vnni": Isa(f"{AVX512} -mavx512vnni", "__m512i *v = (void *)p; *v = _mm512_dpbusd_epi32(v[0], v[1], v[2])"),
    "avx512_vbmi": Isa(f"{AVX512} -mavx512vbmi", "__m512i *v = (void *)p; *v = _mm512_permutexvar_epi8(v[0], v[1])"),
    "avx512_bf16": Isa(
        f"{AVX512} -mavx512bf16", "__m512bh *v = (void *)p; *v = _mm512_cvtne2ps_pbh(*(__m512 *)p, *(__m512 *)p)"
    ),
}
ARM = {
    "neon": Isa("", "*(int32x4_t *)p = vcvtnq_s32_f32(*(float32x4_t *)p)"),
    "neon_dotprod": Isa(
        "-march=armv8.2-a+dotprod", "int8x16_t *v = (void *)p; *(int32x4_t *)p = vdotq_s32(*(int32x4_t *)p, v[1], v[2])"
    ),
    "neon_i8mm": Isa(
        "-march=armv8.2-a+dotprod+i8mm",
        "int8x16_t *v = (void *)p; *(int32x4_t *)p = vmmlaq_s32(*(int32x4_t *)p, v[1], v[2])",
    ),
}


class Family(NamedTuple):
    macro: str  # what a compiler for these CPUs defines
    header: str
    isas: dict[str, Isa]


FAMILIES = [Family("__x86_64__", "immintrin.h", X86), Family("__aarch64__", "arm_neon.h", ARM)]
PLATFORM = sysconfig.get_platform()
RELEASE = os.environ.get("QKERNELS_RELEASE") == "1"

# These follow the user's CFLAGS, because exact results depend on them. Link-time optimization would move
# one file's instructions into another.
FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-fwrapv", "-fno-lto"]
FLAGS += os.environ.get("QKERNELS_LAST_CFLAGS", "").split()  # such as -O1, for a quicker build with sanitizers
FLAGS += [] if PLATFORM.startswith("win") else ["-fvisibility=hidden", "-fno-plt"]

GCC_TUNING = {
    # With these passes, GCC spills the registers that the kernels have counted on.
    "matmul": [
        "-fno-tree-pre",
        "-fno-code-hoisting",
        "-fno-tree-scev-cprop",
        "-fno-tree-loop-im",
        "-fno-unswitch-loops",
        "-fno-schedule-insns",
    ],
    "fused": ["-fno-unswitch-loops"],  # which would copy each loop for every mix of constant operands
}

SOURCES = sorted(Path("qkernels/csrc").glob("*/*.c"))
HEADERS = [
    str(path)
    for pattern in ("include/**/*.h", "qkernels/csrc/*/*.h", "qkernels/csrc/*/*.inc")
    for path in Path().glob(pattern)
]


def isa_of(source: Path) -> str:
    """`avx512_vnni_matmul.c` is for avx512_vnni; most files are for none."""
    prefix = source.stem.rpartition("_")[0]
    return prefix if prefix in X86 or prefix in ARM else ""


class BuildExtensions(build_ext):
    def flags(self, *more: str) -> list[str]:
        return [f"/clang:{flag}" if self.compiler.compiler_type == "msvc" else flag for flag in (*FLAGS, *more)]

    def compiles(self, code: str, *flags: str) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(code)
            try:
                self.compiler.compile([str(source)], folder, extra_postargs=self.flags(*flags))
            except CompileError:
                return False
        return True

    def report_missing(self, problem: str) -> None:
        if RELEASE:
            raise CompileError(f"a release needs every back end, but {problem}")
        self.warn(problem)

    def buildable_isas(self, target: list[str]) -> dict[str, Isa]:
        # We ask the compiler, because a platform's name may not give the CPU, as in macosx-10.9-universal2.
        for family in FAMILIES:
            if self.compiles(f"#ifndef {family.macro}\n#error this probe is for another CPU\n#endif\n", *target):
                break
        else:
            self.report_missing(f"the compiler for {PLATFORM} targets neither x86-64 nor aarch64: only scalar is built")
            return {}
        wanted = list(family.isas)
        if highest := os.environ.get("QKERNELS_HIGHEST_ISA"):  # for a quicker build
            if highest not in X86 | ARM:
                raise CompileError(f"QKERNELS_HIGHEST_ISA is {highest!r}; it must be one of {list(X86 | ARM)}")
            if RELEASE:
                raise CompileError("a release needs every back end, but QKERNELS_HIGHEST_ISA is set")
            if highest in wanted:
                del wanted[wanted.index(highest) + 1 :]
        built = {}
        for name in wanted:
            isa = family.isas[name]
            probe = f"#include <{family.header}>\nvoid probe(char *p) {{ {isa.probe}; }}"
            if self.compiles(probe, *target, *isa.flags.split()):
                built[name] = isa
        if missing := [name for name in wanted if name not in built]:
            self.report_missing(f"the compiler cannot build the back ends {missing}")
        return built

    def build_library(self, folder: str, target: list[str]) -> str:
        built = self.buildable_isas(target)
        common = [f"-DQK_BUILT_{name}" for name in built]
        tuning = GCC_TUNING if self.compiles("", "-Werror", *GCC_TUNING["matmul"]) else {}

        def compile_one(source: Path) -> str:
            isa_flags = built[isa_of(source)].flags.split() if isa_of(source) else []
            isa_flags += tuning.get(source.stem.rpartition("_")[2], [])
            flags = self.flags("-Iinclude", "-Wno-parentheses", *target, *common, *isa_flags)
            return str(self.compiler.compile([str(source)], folder, extra_postargs=flags)[0])

        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            objects = list(pool.map(compile_one, [source for source in SOURCES if isa_of(source) in ("", *built)]))
        library = Path(self.compiler.library_filename("qkernels", output_dir=folder))
        library.unlink(missing_ok=True)
        self.compiler.create_static_lib(objects, "qkernels", folder)
        return str(library)

    def apple_architectures(self) -> list[str]:
        """The CPUs that `-arch` flags ask for. Python's own flags name two in a universal2 build."""
        flags = os.environ.get("ARCHFLAGS", " ".join(getattr(self.compiler, "compiler_so", [])))
        names = sorted(set(re.findall(r"-arch\s+(\S+)", flags)))
        return [name for name in names if self.compiles("", "-arch", name)]  # other systems ignore ARCHFLAGS

    def build_universal_library(self, architectures: list[str]) -> str:
        """Each CPU needs its own files and flags. Our `-arch` makes setuptools drop the others from a command."""
        parts = [self.build_library(f"{self.build_temp}/{name}", ["-arch", name]) for name in architectures]
        library = str(self.compiler.library_filename("qkernels", output_dir=self.build_temp))
        subprocess.run(["lipo", "-create", *parts, "-output", library], check=True)
        return library

    def build_extensions(self) -> None:
        if self.compiler.compiler_type == "msvc":  # the kernels use the vector operators of GCC and Clang
            self.compiler.initialize()
            self.compiler.cc = "clang-cl"
            self.compiler.compile_options.remove("/GL")
        architectures = self.apple_architectures()
        if len(architectures) > 1:
            library = self.build_universal_library(architectures)
        else:
            library = self.build_library(self.build_temp, [])
        for extension in self.extensions:
            extension.extra_objects.append(library)
            extension.extra_compile_args += self.flags(
                "-O2", "-fno-builtin-memset"
            )  # `rep stos` is slow for small objects
        self.parallel = True
        super().build_extensions()


# The linker takes from the library only what a module calls, so the pool and the kernels are in _runtime alone.
MODULES = Extension(
    "qkernels.*",
    ["qkernels/*.pyx"],
    include_dirs=["include", numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")],
    libraries=[] if PLATFORM.startswith("win") else ["m", "pthread"],
    depends=[*HEADERS, *map(str, SOURCES)],
)
GENERATED = f"build/cython/numpy-{numpy.__version__}"  # C that one NumPy led to may not compile with another
DIRECTIVES = {
    "language_level": 3,
    "cdivision": True,
    "auto_pickle": False,
    "annotation_typing": False,
    "freethreading_compatible": True,
}

setup(
    ext_modules=cythonize([MODULES], build_dir=GENERATED, compiler_directives=DIRECTIVES),
    cmdclass={"build_ext": BuildExtensions},
)
