#!/bin/sh
# Installs Hearthgate from this checkout. Usage: install.sh VENV [EXTRAS]
set -eu

venv=$1
extras=${2:+[$2]}
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}

fail() {
    echo "error: $*" >&2
    exit 1
}

pip_install() {
    "$venv/bin/python" -m pip install --constraint "$root/constraints.txt" "$@"
}

# Passes the whole log to a file, and shows the compiler's count of files as it goes.
show_progress() {
    while IFS= read -r line; do
        printf '%s\n' "$line" >>"$1"
        case $line in
        *"["[0-9]*"/"[0-9]*"] "*)
            count=${line#*"["}
            printf '\r  compiled %s files' "${count%%"]"*}"
            ;;
        esac
    done
    echo
}

has_llama() {
    "$venv/bin/python" -c "import llama_cpp" 2>/dev/null
}

# Earlier releases left libmtmd, which reads images, out of the build.
has_mtmd() {
    "$venv/bin/python" -c "import llama_cpp.mtmd_cpp" 2>/dev/null
}

# Metal is the only GPU backend that is built without being asked for.
would_lose_gpu() {
    [ -z "${CMAKE_ARGS:-}${LLAMA_WHEELS:-}" ] &&
        ls "$venv"/lib/*/site-packages/llama_cpp/lib 2>/dev/null |
        grep -Eq 'ggml-(cuda|hip|vulkan|sycl|musa|opencl|cann)'
}

build_llama() {
    lean="-DCMAKE_PROJECT_llama.cpp_INCLUDE=$root/scripts/lean-llama.cmake"
    # A cached wheel may have been built with other CMAKE_ARGS, and pip cannot tell.
    SKBUILD_CMAKE_ARGS=$lean pip_install --verbose ${CMAKE_ARGS:+--no-cache-dir} \
        --force-reinstall llama-cpp-python 2>&1 | show_progress "$log"
    has_llama || fail "llama.cpp did not build; the end of $log says why"
}

install_llama() {
    if [ -n "${LLAMA_WHEELS:-}" ]; then
        pip_install --force-reinstall --only-binary llama-cpp-python \
            --extra-index-url "$LLAMA_WHEELS" llama-cpp-python
        return
    fi
    command -v "${CXX:-c++}" >/dev/null ||
        fail "llama.cpp needs a C++ compiler: install build-essential or run xcode-select" \
            "--install, or set LLAMA_WHEELS to use a prebuilt wheel (docs/install.md)"
    echo "Compiling llama.cpp for this machine, once: 5 to 7 minutes on 2 cores."
    log=$venv/llama-build.log
    : >"$log"
    build_llama
    if [ -z "${CMAKE_ARGS:-}" ] && ! has_mtmd; then
        # It came from pip's cache, where an earlier release left it.
        "$venv/bin/python" -m pip cache remove llama_cpp_python >>"$log" 2>&1 || true
        build_llama
    fi
    has_mtmd || echo "note: this build of llama.cpp reads no images; $log may say why." >&2
}

if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "Python 3.11 or newer is needed; name it with PYTHON=python3.12"
    "$python" -m venv "$venv" >/dev/null || fail "cannot create $venv; install python3-venv"
fi
if ! has_mtmd && would_lose_gpu; then
    echo "note: this build of llama.cpp reads no images. To build it again for your GPU, run" \
        "CMAKE_ARGS=-DGGML_CUDA=on sh scripts/install.sh $venv, or with your own flags." >&2
else
    has_mtmd || install_llama
fi
echo "Installing Hearthgate and its Python dependencies."
pip_install --quiet --editable "$root$extras"
"$venv/bin/python" -m backends.llamacpp.kernels
