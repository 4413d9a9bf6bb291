"""Builds fpsloss._cpu and fpsloss._cuda with ninja. The package's metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

SOURCES = Path("csrc").resolve()
# Only the formats that bindings.cpp finds on the CPU use the bf16 and VNNI instructions.
AVX512 = "-O3 -mavx2 -mfma -mavx512f -mavx512dq -mavx512bw -mavx512vl -mavx512bf16"

# name: (bytes in a vector, flags). kernel.cpp is compiled once for each; bindings.cpp picks one.
# "wide" is AVX-512's lane count on baseline instructions, to test that logic on any machine.
INSTRUCTION_SETS = {"baseline": (16, "-O3"), "wide": (64, "-O1")}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS |= {"avx2": (32, "-O3 -mavx2 -mfma"), "avx512": (64, AVX512)}

COMMON = (
    "-std=c++17 -fPIC -fvisibility=hidden -ffp-contract=fast -fno-math-errno "
    "-Wall -Wextra -Wno-psabi"
)
# The OpenMP runtime is the one torch has already loaded, so both share a thread pool. On Linux that
# is GCC's, so g++ is preferred: a Clang build works, but starts a second pool.
if sys.platform == "darwin":
    OPENMP, LINK = "-Xpreprocessor -fopenmp", "-bundle -undefined dynamic_lookup"
else:
    OPENMP, LINK = "-fopenmp", "-shared -fopenmp"

# The first card of each generation, whose code its later cards run too. Anything newer gets PTX.
CUDA_GENERATIONS = (80, 90, 100, 120)
CUDA_NAMES = {"Ampere": "8.0", "Ada": "8.9", "Hopper": "9.0", "Blackwell": "10.0 12.0"}
CUDA_NAMES |= dict.fromkeys(("Kepler", "Maxwell", "Pascal", "Volta", "Turing"), "")
NVCC_FLAGS = (
    "-std=c++17 -O3 --expt-relaxed-constexpr --threads 0 -Xfatbin -compress-all "
    "-Xcompiler -fPIC,-fvisibility=hidden"
)

CXX = os.environ.get("CXX") or shutil.which("g++") or "c++"
BINDINGS = shlex.join(
    ["-O2", "-isystem", pybind11.get_include(), "-I", sysconfig.get_path("include")]
)


def escape(text: object) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def compile_step(output: str, source: str, command: str) -> str:
    return f"build {output}: compile {escape(SOURCES / source)}\n  compiler = {escape(command)}"


def link_step(target: Path, objects: list[str], linker: str, flags: str) -> str:
    return (
        f"build {escape(target)}: link {' '.join(objects)}\n"
        f"  linker = {escape(linker)}\n  flags = {escape(flags)}"
    )


def host_compiler(flags: str) -> str:
    return f"{CXX} {COMMON} {flags} {os.environ.get('CXXFLAGS', '')}"


def cpu_steps(target: Path) -> list[str]:
    steps = [compile_step("bindings.o", "cpu/bindings.cpp", host_compiler(BINDINGS))]
    for name, (width, flags) in INSTRUCTION_SETS.items():
        flags = f"{flags} {OPENMP} -DFPS_ISA={name} -DFPS_VECTOR_BYTES={width}"
        steps.append(compile_step(f"{name}.o", "cpu/kernel.cpp", host_compiler(flags)))
    objects = [f"{name}.o" for name in ("bindings", *INSTRUCTION_SETS)]
    return [*steps, link_step(target, objects, CXX, f"{LINK} {os.environ.get('LDFLAGS', '')}")]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def cuda_architectures(nvcc: str) -> list[int]:
    """Those of TORCH_CUDA_ARCH_LIST that the kernels run on, or else each that nvcc knows."""
    if not (wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()):
        known = subprocess.run([nvcc, "--list-gpu-code"], capture_output=True, text=True).stdout
        return [arch for arch in CUDA_GENERATIONS if f"sm_{arch}" in known.split()]
    for name, numbers in CUDA_NAMES.items():
        wanted = re.sub(rf"{name}(\+Te\w+)?(\+PTX)?", numbers, wanted)
    found = set()
    for entry in wanted.replace(";", " ").split():
        if not (match := re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)):
            raise CompileError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; give entries such as 8.6")
        found.add(int(match[1] + match[2]))
    return sorted(arch for arch in found if arch >= 80)


def cuda_steps(target: Path) -> list[str]:
    if not (nvcc := find_nvcc()):
        raise CompileError("nvcc was not found; put it on the PATH, or set CUDA_HOME")
    if not (architectures := cuda_architectures(nvcc)):
        raise CompileError("neither TORCH_CUDA_ARCH_LIST nor nvcc names a card of 8.0 or newer")
    # The kernels use nothing past sm_80, so its PTX is made once and serves every card.
    code = ",".join([*(f"sm_{arch}" for arch in architectures), "compute_80"])
    flags = shlex.join([f"-gencode=arch=compute_80,code=[{code}]", f"-I{SOURCES / 'cuda'}"])
    host = shutil.which(os.environ.get("CXX", ""))  # nvcc takes a plain program, with no wrapper
    nvcc = shlex.join([nvcc, "-ccbin", host] if host else [nvcc])
    # The CUDA runtime is linked statically and kept private, whichever one torch has loaded.
    private = "-shared -cudart static -Xlinker --exclude-libs,ALL --no-device-link"
    return [
        compile_step("run.o", "cuda/run.cu", f"{nvcc} {NVCC_FLAGS} {flags}"),
        compile_step("bindings.o", "cuda/bindings.cpp", host_compiler(BINDINGS)),
        link_step(target, ["run.o", "bindings.o"], nvcc, private),
    ]


RULES = """rule compile
  command = $compiler -MMD -MF $out.d -c $in -o $out
  depfile = $out.d
rule link
  command = $linker $in $flags -o $out"""

STEPS = {"fpsloss._cpu": cpu_steps, "fpsloss._cuda": cuda_steps}
ADVICE = {
    "fpsloss._cpu": "It needs C++17 and OpenMP, as in GCC 12 or Clang 14 (set CXX to pick one). "
    "FPSLOSS_BUILD_CPU=0 installs without it, and CPU tensors then take the slower torch backend.",
    "fpsloss._cuda": "It needs CUDA 12.4 or newer. FPSLOSS_BUILD_CUDA=0 installs without it.",
}


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp, ext.name)
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "build.ninja").write_text("\n".join([RULES, *STEPS[ext.name](target), ""]))
        if subprocess.call([Path(ninja.BIN_DIR) / "ninja", "-C", folder]):
            target.unlink(missing_ok=True)
            raise CompileError(
                f"{ext.name} did not build; the compiler's message is above. {ADVICE[ext.name]}"
            )


def extensions() -> list[Extension]:
    """FPSLOSS_BUILD_CPU and FPSLOSS_BUILD_CUDA: 0 skips one, and 1 requires it."""
    wanted = []
    for name in "cpu", "cuda":
        switch = os.environ.get(f"FPSLOSS_BUILD_{name.upper()}", "")
        if switch not in ("", "0", "1"):
            raise SystemExit(f"FPSLOSS_BUILD_{name.upper()} must be 0 or 1; got {switch!r}")
        # A toolkit that happens to be installed, and is too old, must not stop a CPU user.
        optional = name == "cuda" and not switch
        if switch != "0" and not (optional and (sys.platform != "linux" or not find_nvcc())):
            sources = [f"csrc/{name}/bindings.cpp"]  # MANIFEST.in ships the rest
            wanted.append(Extension(f"fpsloss._{name}", sources, optional=optional))
    return wanted


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": NinjaBuild})
