"""Usage: PYTHON emulate.py COMMAND...

Runs the command on an emulated GPU. PYTHON must have a CUDA 13 build of torch.
"""

import fcntl
import hashlib
import importlib.util
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

HERE = Path(__file__).resolve().parent
NATIVE = HERE / "native"
BUILDS = HERE.parent / "build" / "emulator"
LIBRARY = "libcuda.so.1"
INTERPOSED = r"__cuda\w+|cuda[A-Z]\w+|cu[A-Z]\w+|cublas\w+|nccl\w+|nvml\w+"

# cuBLAS's and NCCL's headers include others for two type names, and those need one that no wheel
# has.
HALF_TYPES = "struct __half { short bits; };\nstruct __nv_bfloat16 { short bits; };\n"


def fail(message: str, status: int = 2) -> NoReturn:
    print(f"emulate: {message}", file=sys.stderr)
    sys.exit(status)


def site_packages() -> Path:
    spec = importlib.util.find_spec("torch")
    site = Path(spec.origin).parents[1] if spec and spec.origin else None
    if site is None or not (site / "nvidia/cu13/include/cuda.h").exists():
        fail(f"{sys.executable} has no CUDA 13 build of torch. Run `make .venv-cuda/installed`")
    return site


def stubbed_names(site: Path) -> set[str]:
    """All else that torch may call in these libraries succeeds and does nothing."""
    parts = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
    libraries = [site / "torch/lib" / f"lib{part}.so" for part in parts]
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    driver = (site / "nvidia/cu13/include/cuda.h").read_text()
    looked_up = re.findall(rb"\0(nvml[A-Z]\w+)(?=\0)", libraries[0].read_bytes())
    return {
        *re.findall(rf" ({INTERPOSED})\b", imported),
        *re.findall(r"CUDAAPI (cu\w+)\(", driver),
        *(name.decode() for name in looked_up),
    }


def compile_library(site: Path, out: Path) -> None:
    stubs = (f"__attribute__((weak)) long {x}() {{ return 0; }}\n" for x in stubbed_names(site))
    (out / "stubs.c").write_text("".join(sorted(stubs)))
    (out / "half.h").write_text(HALF_TYPES)
    # Triton's is the only wheel with the CUDA compiler's headers.
    headers = ("nvidia/cu13", "nvidia/nccl", "triton/backends/nvidia")
    command = ["g++", "-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic"]
    command += [f"-I{site / folder / 'include'}" for folder in headers]
    command += ["-include", "half.h", *(f"-D__CUDA_{x}_H__" for x in ("FP16", "BF16", "FP8"))]
    command += [*map(str, sorted(NATIVE.glob("*.cpp"))), "stubs.o", "-ldl", "-o", LIBRARY]
    subprocess.run(["gcc", "-c", "-fPIC", "stubs.c"], cwd=out, check=True)
    subprocess.run(command, cwd=out, check=True)


def build(site: Path) -> Path:
    """The folder with the library, which is compiled once for each source and build of torch."""
    digest = hashlib.sha256(bytes(site))
    for path in (*sorted(NATIVE.iterdir()), Path(__file__), site / "torch/version.py"):
        digest.update(path.read_bytes())
    out = BUILDS / digest.hexdigest()[:12]
    out.mkdir(parents=True, exist_ok=True)
    # It is made last, so it also says that the build is whole.
    nvml = out / "libnvidia-ml.so.1"
    with (out / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not nvml.exists():
            compile_library(site, out)
            nvml.symlink_to(LIBRARY)
    return out


def environment(built: Path) -> dict[str, str]:
    variables = dict(os.environ)
    for name, first in (
        ("PATH", Path(sys.executable).absolute().parent),
        ("LD_LIBRARY_PATH", built),
        ("LD_PRELOAD", built / LIBRARY),
    ):
        variables[name] = os.pathsep.join(filter(None, [str(first), variables.get(name)]))
    if truth := variables.get("EMULATED_TRUTH"):
        Path(truth).mkdir(parents=True, exist_ok=True)
        variables["EMULATED_TRUTH"] = str(Path(truth).resolve())
    return variables


def main(command: list[str]) -> NoReturn:
    if not command or command[0].startswith("-"):
        sys.exit(__doc__.strip())
    try:
        variables = environment(build(site_packages()))
    except (OSError, subprocess.CalledProcessError) as error:
        fail(f"cannot set up the emulator, which needs gcc, g++ and nm: {error}")
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, variables)
    except OSError as error:
        fail(f"cannot run {command[0]}: {error.strerror}", 127)


if __name__ == "__main__":
    main(sys.argv[1:])
