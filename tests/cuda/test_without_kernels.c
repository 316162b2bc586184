/* A build without nvcc warns once, and stages a GPU's arrays with the CPU's results. */
#include <string.h>

#include "../native/check.h"
#include "api/submit.h"
#include "cuda/device_op.h"
#include "standin/standin.h"

enum { COUNT = 40000 };

/* The linker puts this in the place of catalog.c's. */
const void *__wrap_lp_cuda_image(void);
const void *__wrap_lp_cuda_image(void)
{
    return NULL;
}

static void count_warning(void *warnings, lpcoll_log_level level, const char *message)
{
    if (level != LPCOLL_LOG_WARNING)
        return;
    CHECK(strstr(message, "not built") && strstr(message, "nvcc"), "it says: %s", message);
    ++*(int *)warnings;
}

/* The array is reversed on the GPU, since strided arrays have a kernel too. */
static void reduce_on_gpu(lpcoll_comm *comm, float *values, const char *codec)
{
    size_t bytes = COUNT * sizeof *values;
    void *memory = NULL;
    CHECK_OK(lp_cuda_allocate(0, 2 * bytes, &memory));
    char *dense = (char *)memory + bytes;
    struct lp_cuda_move moves[] = {
        {.motion = LP_CUDA_UPLOAD, .dense = memory, .other = (char *)values, .bytes = bytes},
        {.motion = LP_CUDA_GATHER,
         .dense = dense,
         .other = dense - sizeof *values,
         .bytes = bytes,
         .item_bytes = sizeof *values,
         .axes = 1,
         .shape = {COUNT},
         .strides = {-(int64_t)sizeof *values}},
        {.motion = LP_CUDA_DOWNLOAD, .dense = dense, .other = (char *)values, .bytes = bytes},
    };
    struct lp_device_op *device_op = NULL;
    CHECK_OK(lp_device_op_create(0, NULL, 0, moves, 2, LP_LENGTH(moves), &device_op));
    lpcoll_array array = {dense, dense, COUNT, LPCOLL_FLOAT32, codec, NULL};
    struct lp_submission call = {.arguments = {LP_ALLREDUCE, &array, 1, .device_op = device_op}};
    CHECK_OK(lp_submit(comm, &call, NULL));
    lp_device_op_free(device_op);
    lp_cuda_free(0, memory);
}

static void check_codec(lpcoll_comm *comm, const char *codec)
{
    static float values[COUNT], expected[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = expected[COUNT - 1 - i] = (float)(lp_hash(1, i) >> 40) / 1000;
    lpcoll_array array = {expected, expected, COUNT, LPCOLL_FLOAT32, codec, NULL};
    CHECK_OK(lpcoll_allreduce_arrays(comm, &array, 1, LPCOLL_SUM, NULL, NULL));
    CHECK(expected[COUNT - 1] != values[0], "%s rounds nothing", codec);
    reduce_on_gpu(comm, values, codec);
    CHECK(memcmp(values, expected, sizeof values) == 0, "%s differs from the CPU's", codec);
}

static void check_description(void)
{
    char text[1024] = "";
    FILE *report = fmemopen(text, sizeof text - 1, "w");
    lp_cuda_describe(report);
    fclose(report);
    CHECK(strstr(text, "kernels: not built"), "it says: %s", text);
}

int main(void)
{
    int warnings = 0;
    lpcoll_options options = {.size = sizeof options, .log = count_warning, .context = &warnings};
    lpcoll_comm *comm = NULL;
    CHECK_OK(lpcoll_comm_create(0, 1, NULL, NULL, &options, &comm));
    check_codec(comm, "int8");
    check_codec(comm, "adaptive:bits=4");
    lpcoll_comm_destroy(comm);

    struct standin_counters used;
    standin_count(&used);
    CHECK(warnings == 1, "there were %d warnings", warnings);
    CHECK(used.launches == 0 && used.copies > 0, "the arrays were not staged");
    check_description();
    return 0;
}
