# Included into llama-cpp-python's build by scripts/setup. steer loads only libllama and libggml.
# A normal variable is required: llama-cpp-python forces the LLAMA_BUILD_COMMON cache entry to ON.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)

# The client for `--rpc`. It adds no device, and opens no socket, until a server is named.
# These are cache entries, so CMAKE_ARGS overrides them. RDMA would link to a library that may be removed later.
set(GGML_RPC ON CACHE BOOL "ggml: use RPC")
set(GGML_RPC_RDMA OFF CACHE BOOL "ggml: enable RDMA transport for RPC")
