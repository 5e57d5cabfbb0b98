// Linked into llama.cpp's RPC server, this gives its CPU device a GPU's constraints. It reads:
//   DEVICE_BYTES     the memory that the device reports
//   MAX_BUFFER_BYTES the largest allocation that succeeds
//   MANTISSA_BITS    the precision of both operands in a float matrix product of more than 8 rows
#include <cmath>
#include <cstdlib>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

size_t read_variable(const char * name) {
    const char * value = std::getenv(name);
    return value ? std::strtoull(value, nullptr, 10) : 0;
}

ggml_backend_device_i cpu_device;
ggml_backend_buffer_type_i cpu_buffer_type;
ggml_backend_i cpu_backend;

// Points a float32 tensor at a rounded copy of its data, until the end of the scope.
struct RoundedOperand {
    ggml_tensor * tensor;
    void * original;
    std::vector<float> values;

    explicit RoundedOperand(ggml_tensor * operand) : tensor(operand), original(operand->data) {
        if (tensor->type != GGML_TYPE_F32) return;
        static const int bits = read_variable("MANTISSA_BITS") + 1;
        values.assign((float *) original, (float *) original + ggml_nbytes(tensor) / sizeof(float));
        for (float & value : values) {
            int exponent;
            const float mantissa = std::frexp(value, &exponent);
            value = std::ldexp(std::nearbyint(std::ldexp(mantissa, bits)), exponent - bits);
        }
        tensor->data = values.data();
    }
    ~RoundedOperand() { tensor->data = original; }
};

ggml_status compute_with_rounding(ggml_backend_t backend, ggml_cgraph * graph) {
    for (int index = 0; index < graph->n_nodes; index++) {
        ggml_cgraph step = *graph;
        step.nodes += index;
        step.n_nodes = 1;
        ggml_tensor * node = step.nodes[0];
        ggml_status status;
        if (node->op == GGML_OP_MUL_MAT && node->ne[1] > 8) {
            RoundedOperand matrix(node->src[0]), inputs(node->src[1]);
            status = cpu_backend.graph_compute(backend, &step);
        } else {
            status = cpu_backend.graph_compute(backend, &step);
        }
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
}

__attribute__((constructor)) void replace_interfaces() {
    ggml_backend_dev_t device = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    ggml_backend_buffer_type_t buffer_type = ggml_backend_dev_buffer_type(device);
    cpu_device = device->iface;
    cpu_buffer_type = buffer_type->iface;
    if (read_variable("DEVICE_BYTES")) {
        device->iface.get_memory = [](ggml_backend_dev_t, size_t * free, size_t * total) {
            *free = *total = read_variable("DEVICE_BYTES");
        };
    }
    if (read_variable("MAX_BUFFER_BYTES")) {
        buffer_type->iface.alloc_buffer = [](ggml_backend_buffer_type_t type, size_t size) {
            return size > read_variable("MAX_BUFFER_BYTES") ? nullptr : cpu_buffer_type.alloc_buffer(type, size);
        };
    }
    if (read_variable("MANTISSA_BITS")) {
        device->iface.init_backend = [](ggml_backend_dev_t self, const char * params) {
            ggml_backend_t backend = cpu_device.init_backend(self, params);
            cpu_backend = backend->iface;
            backend->iface.graph_compute = compute_with_rounding;
            return backend;
        };
    }
}

}  // namespace
