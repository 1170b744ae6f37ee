"""Builds the C core, each file with the flags that its name asks for, and the Cython modules over it."""

import hashlib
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
# one file's instructions into another. Debugging information would make a wheel ten times as large.
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"]
FLAGS += ["-fno-strict-aliasing", "-fwrapv", "-fno-lto"]
FLAGS += [] if PLATFORM.startswith("win") else ["-fvisibility=hidden", "-fno-plt"]
LAST_FLAGS = os.environ.get("QKERNELS_LAST_CFLAGS", "").split()  # such as -O1, for a quicker build with sanitizers

NO_INLINE_MEMSET = "-fno-builtin-memset"  # `rep stos` is slow for small objects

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
    "reduce": ["-O2"],  # its loops are unrolled by hand, and -O3 only makes copies of them
    "codec": ["-O2"],  # likewise
    "attention": ["-O2"],
    "conv": ["-O2", "-fno-schedule-insns"],
    "fused": ["-fno-unswitch-loops"],  # which would copy each loop for every mix of constant operands
}

CORE_MODULE = "qkernels.core._runtime"  # the only one that the C core is linked into
SOURCES = sorted(Path("qkernels/csrc").glob("*/*.c"))
SLOW_FAMILIES = ("matmul", "fused", "binary")  # these compile first, so that no core is left waiting for one at the end


def family_of(source: Path) -> str:
    return source.stem.rpartition("_")[2]


def is_up_to_date(built: Path, dependency_file: Path) -> bool:
    """Whether an object is newer than all the files that the compiler listed when it made it."""
    if not built.exists() or not dependency_file.exists():
        return False
    listed = dependency_file.read_text().replace("\\\n", " ").partition(": ")[2]
    inputs = [Path(name) for name in listed.split()]
    return all(path.exists() and path.stat().st_mtime_ns < built.stat().st_mtime_ns for path in inputs)


def isa_of(source: Path) -> str:
    """`avx512_vnni_matmul.c` is for avx512_vnni; most files are for none."""
    prefix = source.stem.rpartition("_")[0]
    return prefix if prefix in X86 or prefix in ARM else ""


class BuildExtensions(build_ext):
    def spelled(self, *flags: str) -> list[str]:
        return [f"/clang:{flag}" if self.compiler.compiler_type == "msvc" else flag for flag in flags]

    def flags(self, *more: str) -> list[str]:
        return self.spelled(*FLAGS, *more, *LAST_FLAGS)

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
            names = ["scalar", *X86, *ARM]
            if highest not in names:
                raise CompileError(f"QKERNELS_HIGHEST_ISA is {highest!r}; it must be one of {names}")
            if RELEASE:
                raise CompileError("a release needs every back end, but QKERNELS_HIGHEST_ISA is set")
            if highest in ["scalar", *wanted]:
                del wanted[["scalar", *wanted].index(highest) :]
        built = {}
        for name in wanted:
            isa = family.isas[name]
            probe = f"#include <{family.header}>\nvoid probe(char *p) {{ {isa.probe}; }}"
            if self.compiles(probe, *target, *isa.flags.split()):
                built[name] = isa
        if missing := [name for name in wanted if name not in built]:
            self.report_missing(f"the compiler cannot build the back ends {missing}")
        return built

    def compile_if_changed(self, source: Path, folder: str, flags: list[str]) -> str:
        """Each command line has a folder of its own, so that an object is never reused under other flags."""
        command = repr([getattr(self.compiler, "compiler_so", None), flags])
        own_folder = Path(folder, hashlib.sha256(command.encode()).hexdigest()[:12])
        (built,) = map(Path, self.compiler.object_filenames([str(source)], output_dir=str(own_folder)))
        dependency_file = built.with_suffix(".d")
        if self.force or not is_up_to_date(built, dependency_file):
            listing = self.spelled("-MMD", f"-MF{dependency_file}")
            self.compiler.compile([str(source)], str(own_folder), extra_postargs=[*flags, *listing])
        return str(built)

    def build_library(self, folder: str, target: list[str]) -> str:
        built = self.buildable_isas(target)
        common = [f"-DQK_BUILT_{name}" for name in built]
        tuning = GCC_TUNING if self.compiles("", "-Werror", *GCC_TUNING["matmul"]) else {}

        def compile_one(source: Path) -> str:
            isa = isa_of(source)
            own_flags = [*(built[isa].flags.split() if isa else common), *tuning.get(family_of(source), [])]
            flags = self.flags("-Iinclude", "-Wno-parentheses", *target, *own_flags)
            return self.compile_if_changed(source, folder, flags)

        sources = [source for source in SOURCES if isa_of(source) in ("", *built)]
        sources.sort(key=lambda source: family_of(source) not in SLOW_FAMILIES)
        with ThreadPoolExecutor(os.process_cpu_count()) as pool:
            objects = list(pool.map(compile_one, sources))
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
            extension.extra_compile_args += self.flags("-O2", NO_INLINE_MEMSET)
            if extension.name == CORE_MODULE:
                extension.extra_objects.append(library)
                extension.depends.append(library)
        self.parallel = True
        super().build_extensions()


MODULES = Extension(
    "*",
    ["qkernels/**/*.pyx"],
    include_dirs=["include", numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION"), ("NPY_TARGET_VERSION", "NPY_2_0_API_VERSION")],
    libraries=[] if PLATFORM.startswith("win") else ["m", "pthread"],
    depends=[str(header) for header in Path("include/qkernels").glob("*.h")],
)
# Cython's own support code, such as that for memoryviews, which each module would otherwise repeat.
SHARED_CODE = Extension("qkernels.core._cython_support", [])
GENERATED = f"build/cython/numpy-{numpy.__version__}"  # C that one NumPy led to may not compile with another
DIRECTIVES = {
    "language_level": 3,
    "cdivision": True,
    "auto_pickle": False,
    "annotation_typing": False,
    "freethreading_compatible": True,
}

if __name__ == "__main__":  # Cython's worker processes import this file
    extensions = cythonize(
        [MODULES, SHARED_CODE],
        build_dir=GENERATED,
        compiler_directives=DIRECTIVES,
        shared_utility_qualified_name=SHARED_CODE.name,
        nthreads=os.process_cpu_count() or 1,
    )
    setup(ext_modules=extensions, cmdclass={"build_ext": BuildExtensions})
