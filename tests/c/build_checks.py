"""Builds check_kernels beside a libqkernels.a that setup.py made. Set CC and CFLAGS as they were for that."""

import argparse
import os
import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
SETUP = runpy.run_path(str(ROOT / "setup.py"))  # for the flags, so that an op is compiled as it is in a kernel
COMPILER = shlex.split(os.environ.get("CC", "cc")) + shlex.split(os.environ.get("CFLAGS", ""))
WARNINGS = ["-Wall", "-Wno-parentheses"]


def isas_in(library: Path) -> list[str]:
    members = subprocess.run(["ar", "t", library], check=True, capture_output=True, text=True).stdout.split()
    return sorted({SETUP["isa_of"](Path(member)) for member in members} - {""})


def flags_for(source: Path, built_isas: list[str]) -> list[str]:
    flags = [*SETUP["FLAGS"], *WARNINGS, f"-I{ROOT / 'include'}", f"-I{HERE}"]
    if isa := SETUP["isa_of"](source):
        flags += (SETUP["X86"] | SETUP["ARM"])[isa].flags.split()
    if SETUP["family_of"](source) != "vocabulary":
        flags += ["-O1", *(f"-DQK_BUILT_{name}" for name in built_isas)]  # plain C gains nothing from a longer build
    return [*flags, *SETUP["LAST_FLAGS"]]


def build(library: Path) -> Path:
    built_isas = isas_in(library)
    folder = library.parent / "checks"
    folder.mkdir(exist_ok=True)

    def compile_one(source: Path) -> Path:
        built = folder / f"{source.parent.name}_{source.stem}.o"
        subprocess.run([*COMPILER, *flags_for(source, built_isas), "-c", source, "-o", built], check=True)
        return built

    sources = [source for source in sorted(HERE.glob("*/*.c")) if SETUP["isa_of"](source) in ("", *built_isas)]
    with ThreadPoolExecutor(os.process_cpu_count()) as pool:
        objects = list(pool.map(compile_one, sources))
    program = folder / "check_kernels"
    subprocess.run([*COMPILER, *objects, library, "-lm", "-lpthread", "-o", program], check=True)
    return program


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Prints the program's path.")
    parser.add_argument("library", type=Path, help="such as build/temp.linux-x86_64-cpython-314/libqkernels.a")
    print(build(parser.parse_args().library))
