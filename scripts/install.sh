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

install_llama() {
    if [ -n "${LLAMA_WHEELS:-}" ]; then
        pip_install --only-binary llama-cpp-python --extra-index-url "$LLAMA_WHEELS" llama-cpp-python
        return
    fi
    command -v "${CXX:-c++}" >/dev/null ||
        fail "llama.cpp needs a C++ compiler: install build-essential or run xcode-select" \
            "--install, or set LLAMA_WHEELS to use a prebuilt wheel (docs/install.md)"
    echo "Compiling llama.cpp for this machine, once: about 3 minutes on 2 cores."
    log=$venv/llama-build.log
    lean="-DLLAVA_BUILD=OFF;-DCMAKE_PROJECT_llama.cpp_INCLUDE=$root/scripts/lean-llama.cmake"
    : >"$log"
    # A cached wheel may have been built with other CMAKE_ARGS, and pip cannot tell.
    SKBUILD_CMAKE_ARGS=$lean pip_install --verbose ${CMAKE_ARGS:+--no-cache-dir} \
        --force-reinstall llama-cpp-python 2>&1 | show_progress "$log"
    has_llama || fail "llama.cpp did not build; the end of $log says why"
}

if [ ! -x "$venv/bin/pip" ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        fail "Python 3.11 or newer is needed; name it with PYTHON=python3.12"
    "$python" -m venv "$venv" >/dev/null || fail "cannot create $venv; install python3-venv"
fi
has_llama || install_llama
echo "Installing Hearthgate and its Python dependencies."
pip_install --quiet --editable "$root$extras"
"$venv/bin/python" -m backends.llamacpp.kernels
