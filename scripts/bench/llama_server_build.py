"""Builds `llama-server` from the pinned source, linked to the native libllama and libggml that steer loads.

Both servers then run the same kernels. Sampling is compiled with -O3. The remaining code parses requests, and
is not optimised, which shortens the build to a few minutes.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from llama_source import build_once, get_source_directory

_IMPORTED_LIBLLAMA = """
add_library(llama INTERFACE)
target_include_directories(llama INTERFACE ${PROJECT_SOURCE_DIR}/include)
find_library(LIBLLAMA llama PATHS ${CMAKE_PREFIX_PATH}/lib NO_DEFAULT_PATH REQUIRED)
target_link_libraries(llama INTERFACE ${LIBLLAMA} ggml)
"""
_OPTIMISED_SAMPLING = "\nset_source_files_properties(sampling.cpp PROPERTIES COMPILE_OPTIONS -O3)\n"
_DISABLED_OPTIONS = (
    "OPENSSL",
    "USE_PREBUILT_UI",
    "ALL_WARNINGS",
    "BUILD_TESTS",
    "BUILD_EXAMPLES",
    "BUILD_APP",
)


def _compile_server(output_path: Path) -> None:
    source_directory, build_directory = output_path.with_name("source"), output_path.with_name("build")
    shutil.copytree(get_source_directory(), source_directory, ignore=shutil.ignore_patterns("*.gguf"))
    (source_directory / "src/CMakeLists.txt").write_text(_IMPORTED_LIBLLAMA)
    with (source_directory / "common/CMakeLists.txt").open("a") as file:
        file.write(_OPTIMISED_SAMPLING)
    options = [
        f"-DCMAKE_PREFIX_PATH={sysconfig.get_path('platlib')}",
        "-DCMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG",
        "-DCMAKE_BUILD_TYPE=Release",
        "-DBUILD_SHARED_LIBS=OFF",
        "-DLLAMA_USE_SYSTEM_GGML=ON",
        *(f"-DLLAMA_{name}=OFF" for name in _DISABLED_OPTIONS),
    ]
    for arguments in (
        ["-S", source_directory, "-B", build_directory, *options],
        ["--build", build_directory, "--target", "llama-server", "-j", str(os.process_cpu_count())],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    (build_directory / "bin/llama-server").rename(output_path)


def build_llama_server() -> Path:
    """The path of the program, which is built on first use."""
    environment_id = Path(sys.prefix).stat().st_ino  # it is linked to this environment's libraries
    return build_once(f"llama-server-{environment_id}", _compile_server)


if __name__ == "__main__":
    print(build_llama_server())
