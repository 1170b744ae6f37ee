"""Builds the C as one static library, each file with the flags that its name asks for, and the Cython over it."""

import os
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

PLATFORM = sysconfig.get_platform()
MACHINE = (os.environ.get("ARCHFLAGS") or PLATFORM).split("-")[-1].split()[-1]
ISAS = {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(MACHINE, {})

HEADER = "#include <immintrin.h>" if ISAS is X86 else "#include <arm_neon.h>"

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

    def build_library(self) -> str:
        wanted = list(ISAS)
        if highest := os.environ.get("QKERNELS_HIGHEST_ISA"):  # for a quicker build
            if highest not in wanted:
                raise CompileError(f"QKERNELS_HIGHEST_ISA is {highest!r}; it must be one of {wanted}")
            if os.environ.get("QKERNELS_RELEASE") == "1":
                raise CompileError("a release needs every back end, but QKERNELS_HIGHEST_ISA is set")
            del wanted[wanted.index(highest) + 1 :]
        built = [
            name
            for name in wanted
            if self.compiles(f"{HEADER}\nvoid probe(char *p) {{ {ISAS[name].probe}; }}", *ISAS[name].flags.split())
        ]
        if missing := [name for name in wanted if name not in built]:
            if os.environ.get("QKERNELS_RELEASE") == "1":
                raise CompileError(f"a release needs every back end, but the compiler cannot build {missing}")
            self.warn(f"the compiler cannot build the back ends {missing}")
        common = [f"-DQK_BUILT_{name}" for name in built]
        tuning = GCC_TUNING if self.compiles("", "-Werror", *GCC_TUNING["matmul"]) else {}

        def compile_one(source: Path) -> str:
            isa_flags = ISAS[isa_of(source)].flags.split() if isa_of(source) else []
            isa_flags += tuning.get(source.stem.rpartition("_")[2], [])
            flags = self.flags("-Iinclude", "-Wno-parentheses", *common, *isa_flags)
            return str(self.compiler.compile([str(source)], self.build_temp, extra_postargs=flags)[0])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, [source for source in SOURCES if isa_of(source) in ("", *built)]))
        library = Path(self.compiler.library_filename("qkernels", output_dir=self.build_temp))
        library.unlink(missing_ok=True)
        self.compiler.create_static_lib(objects, "qkernels", self.build_temp)
        return str(library)

    def build_extensions(self) -> None:
        if self.compiler.compiler_type == "msvc":  # the kernels use the vector operators of GCC and Clang
            self.compiler.initialize()
            self.compiler.cc = "clang-cl"
            self.compiler.compile_options.remove("/GL")
        library = self.build_library()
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
