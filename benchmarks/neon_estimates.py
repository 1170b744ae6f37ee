"""Estimates the cycles of the NEON inner loops with llvm-mca, from the objects that .ci/test-arm builds."""

import argparse
import re
import subprocess
from pathlib import Path

CPUS = ("neoverse-n1", "neoverse-v2")
FUSED_LIST = Path(__file__).parent.parent / "qkernels/csrc/binary/fused_list.h"


def fused(text: str) -> str:
    """The function of a fused loop, which is named after its line in the list."""
    return f"loop_{1 + FUSED_LIST.read_text().splitlines().index(f'LOOP({text})')}"


SCALE = fused("AS_FLOAT(S8), S8, FLOAT(mul, F32), ROUND")
QUANTIZE = fused("LOAD(F32), S8, QUANTIZE")
GELU = fused("LOAD(F32), F32, FUNCTION(gelu)")

# What it is, its object and function, the instruction that does its work, and how often its loop has that. Without a
# count, it is the loop that has the largest share of them.
LOOPS = [
    ("ele_qmul, int8; 32 elements", "neon_qmul", "multiply", r"smull2?\s+v\d+\.8h", 4),
    ("ele_qadd; 32 elements", "neon_qmul", "add", "usubl", 8),
    ("chain: int8 by a scale to int8; 16 elements", "neon_fused", SCALE, "fmul", 4),
    ("chain: quantize; 16 elements", "neon_fused", QUANTIZE, "fmla", 4),
    ("chain: gelu; 16 elements", "neon_fused", GELU, "fmla", 48),
    ("lookup table; 16 elements", "neon_lookup", "run", "tb[lx]", 4),
    ("softmax's exponentials; 16 elements", "neon_rows", "sum_exponentials", "fmla", 20),
    ("matmul f32, 1 row", "neon_matmul", "FLOATS_from_8_BITS_by_1", "fmla", None),
    ("matmul f32, FP8, 1 row", "neon_matmul", "FLOATS_from_E4M3_by_1", "fmla", None),
    ("matmul f32, 6 rows", "neon_matmul", "FLOATS_from_EXPANDED_by_6", "fmla", None),
    ("matmul dotprod, 4 bits, 1 row", "neon_dotprod_matmul", "BYTES_from_4_BITS_by_1", "sdot", None),
    ("matmul dotprod, 6 bits, 1 row", "neon_dotprod_matmul", "BYTES_from_6_BITS_by_1", "sdot", None),
    ("matmul dotprod, 6 rows", "neon_dotprod_matmul", "BYTES_from_8_BITS_by_6", "sdot", None),
    ("matmul i8mm, 6 rows", "neon_i8mm_matmul", "BYTES_from_8_BITS_by_6", "usmmla", None),
    ("conv dotprod, dense", "neon_dotprod_conv", "BYTES_dense_4", "sdot", None),
    ("conv dotprod, depthwise", "neon_dotprod_conv", "BYTES_depthwise", "sdot", None),
    ("conv f32, dense", "neon_conv", "FLOATS_dense_4", "fmla", None),
    ("attention, many rows", "neon_attention", "multiply_floats", "fmla", None),
    ("attention, few rows", "neon_attention", "attend_few", "fmla", None),
]


def output_of(*command: object, text: str | None = None) -> str:
    return subprocess.run(list(map(str, command)), input=text, capture_output=True, text=True, check=True).stdout


def newest_object(folder: Path, name: str) -> Path:
    """Each command line that has built a file has left an object, in a folder of its own."""
    return max(folder.rglob(f"{name}.o"), key=lambda path: path.stat().st_mtime)


def count_of(marker: str, loop: list[str]) -> int:
    return sum(bool(re.match(marker, line)) for line in loop)


def inner_loop(file: Path, function: str, marker: str, count: int | None) -> list[str]:
    symbols = output_of("aarch64-linux-gnu-nm", file)
    symbol = re.findall(rf" ({function}(?:\.\S+)?)$", symbols, re.M)[0]  # the compiler may have added a suffix
    listing = output_of("aarch64-linux-gnu-objdump", f"--disassemble={symbol}", "--no-show-raw-insn", file)
    code = {int(at, 16): text.split("//")[0].strip() for at, text in re.findall(r"^ *(\w+):\t(.*)$", listing, re.M)}
    loops = []
    for end, text in code.items():
        if branch := re.match(r"(?:b\.\w+|b|cbn?z|tbn?z)\s.*?(\w+) <", text):
            body = [code[at] for at in range(int(branch[1], 16), end + 4, 4) if at in code]
            if body and count in (None, count_of(marker, body)):
                loops.append(body)
    densest = max(loops, key=lambda loop: count_of(marker, loop) / len(loop))
    return [re.sub(r"\w+ <.*>", "start", line) for line in densest]


def cycles(loop: list[str], cpu: str) -> str:
    if cpu == "neoverse-n1" and any("mmla" in line for line in loop):
        return "n/a"
    report = output_of(
        "llvm-mca-19", "-mtriple=aarch64", f"-mcpu={cpu}", "-iterations=200", text="\n".join(["start:", *loop])
    )
    return f"{int(re.findall(r'Total Cycles: +([0-9]+)', report)[0]) / 200:.1f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("objects", type=Path, help="such as $QKERNELS_TOOLS/arm-3.14/package/objects")
    folder = parser.parse_args().objects
    print("| loop, per iteration | instructions | multiplications | N1 cycles | V2 cycles |\n|---|--:|--:|--:|--:|")
    for title, name, function, marker, count in LOOPS:
        loop = inner_loop(newest_object(folder, name), function, marker, count)
        products = "" if count else count_of(marker, loop)
        print(f"| {title} | {len(loop)} | {products} | {' | '.join(cycles(loop, cpu) for cpu in CPUS)} |")
