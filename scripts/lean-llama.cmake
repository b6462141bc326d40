# Included into llama.cpp's build by install.sh. llama-cpp-python forces the "common"
# library on, which only llama.cpp's own programs link; a plain variable outranks it.
set(LLAMA_BUILD_COMMON OFF)
