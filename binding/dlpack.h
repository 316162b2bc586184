/* The parts of the DLPack ABI that describe a tensor. */
#include <stdint.h>

struct dl_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    int64_t *shape;
    int64_t *strides;
    uint64_t byte_offset;
};

struct dl_versioned_tensor {
    uint32_t major;
    uint32_t minor;
    void *manager;
    void *deleter;
    uint64_t flags;
    struct dl_tensor tensor;
};
