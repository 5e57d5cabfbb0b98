// Writes the metadata of llama.cpp's own test fixture for each architecture, as DIRECTORY/NAME[+moe].gguf.
#define main run_upstream_tests  // unreferenced, so the linker drops it with its dependency on libcommon
#include "tests/test-llama-archs.cpp"
#undef main

int main(int, char ** argv) {
    const uint32_t min_layer_count = 4;
    for (const llm_arch arch : llama_arch_all()) {
        for (const bool is_moe : {false, true}) {
            if (arch_supported(arch) && (is_moe ? moe_implemented(arch) : !moe_mandatory(arch))) {
                const bool is_variant = is_moe && !moe_mandatory(arch);
                const std::string name = std::string(llama_arch_name(arch)) + (is_variant ? "+moe" : "");
                const std::string path = std::string(argv[1]) + "/" + name + ".gguf";
                gguf_write_to_file(get_gguf_ctx(arch, is_moe, min_layer_count).get(), path.c_str(), true);
            }
        }
    }
}
