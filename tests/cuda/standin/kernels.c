/* Modules and launches. The kernels' own source runs, on the emulator. */
#include <stdlib.h>
#include <string.h>

#include "../../kernels/emulator.h"
#include "standin.h"

enum { USUAL_SHARED_BYTES = 48 * 1024, MOST_SHARED_BYTES = 99 * 1024, MOST_FUNCTIONS = 16 };

struct CUfunc_st {
    char name[64];
    int device;
    int shared_bytes;
};

struct CUmod_st {
    struct CUfunc_st functions[MOST_FUNCTIONS];
    int count;
};

static struct CUmod_st modules[DEVICES];

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    DRIVER_CALL;
    static const unsigned char fatbin_magic[] = {0x50, 0xed, 0x55, 0xba};
    if ((uintptr_t)image % 8 || memcmp(image, fatbin_magic, sizeof fatbin_magic) != 0)
        return CUDA_ERROR_INVALID_IMAGE;
    *module = &modules[current_device()];
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name)
{
    DRIVER_CALL;
    if (module != &modules[current_device()] || module->count == MOST_FUNCTIONS)
        violation("the module is another context's, or functions are looked up over and over");
    if (!emulator_has_kernel(name))
        return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions[module->count++];
    **function = (struct CUfunc_st){.device = current_device(), USUAL_SHARED_BYTES};
    strncpy((*function)->name, name, sizeof(*function)->name - 1);
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value)
{
    DRIVER_CALL;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > MOST_SHARED_BYTES)
        return CUDA_ERROR_INVALID_VALUE;
    function->shared_bytes = value;
    return CUDA_SUCCESS;
}

/* ---- Launches ---- */

struct launch {
    CUfunction function;
    unsigned blocks, shared_bytes;
    union {
        struct lp_job_list list;
        struct lp_strided_copy copy;
    };
};

/* The host's address for a kernel's. What lies in host memory is counted in `crossed`. */
static uint64_t translate(uint64_t address, size_t bytes, int device, uint64_t *crossed)
{
    if (!address)
        return 0;
    *crossed += is_on_host(address) ? bytes : 0;
    return (uintptr_t)reach(address, bytes, device);
}

static size_t bytes_of(const struct lp_job *job, uint8_t form)
{
    return (size_t)job->count * (form == LP_FORM_FLOAT32 ? 4 : 2);
}

static struct lp_job translate_job(struct lp_job job, int device)
{
    uint64_t *in = &counters.bytes_to_device;
    uint64_t *out = &counters.bytes_to_host;
    uint64_t later = 0;
    job.input = translate(job.input, bytes_of(&job, job.input_form), device, in);
    job.residual = translate(job.residual, bytes_of(&job, LP_FORM_FLOAT32), device, in);
    job.received = translate(job.received, job.received_bytes, device, in);
    job.produced = translate(job.produced, 1, device, &later);
    job.output = translate(job.output, bytes_of(&job, job.output_form), device, out);
    return job;
}

static void run_jobs(const void *arguments, int device)
{
    const struct launch *launch = arguments;
    struct lp_job_list list = launch->list;
    size_t job_bytes = launch->blocks * sizeof(struct lp_job);
    const struct lp_job *jobs = reach(list.jobs, job_bytes, device);
    struct lp_job *translated = malloc(job_bytes);
    if (!translated)
        violation("the host has no memory left");
    for (unsigned i = 0; i < launch->blocks; i++)
        translated[i] = translate_job(jobs[i], device);
    translate(list.jobs, job_bytes, device, &counters.bytes_to_device);
    list.jobs = (uintptr_t)translated;
    list.reports = translate(list.reports, launch->blocks * sizeof(struct lp_job_report), device,
                             &counters.bytes_to_host);
    emulator_launch(launch->function->name, launch->blocks, launch->shared_bytes, &list);
    free(translated);

    struct lp_job_report *reports = reach(launch->list.reports, 1, device);
    for (unsigned i = 0; i < launch->blocks; i++) {
        if (!jobs[i].produced || !reports[i].is_valid)
            continue;
        translate(jobs[i].produced, reports[i].produced_bytes, device, &counters.bytes_to_host);
        if (standin_switches.wrong_bytes && jobs[i].produced_form == LP_FORM_CODED)
            *(char *)reach(jobs[i].produced + reports[i].produced_bytes / 2, 1, device) ^= 1;
        reports[i].produced_bytes += (uint32_t)standin_switches.wrong_sizes;
    }
    counters.launches++;
    counters.jobs += launch->blocks;
}

static uint64_t translate_strided(const struct lp_strided_copy *copy, uint64_t address,
                                  const int64_t *strides, int device)
{
    int64_t lowest = 0;
    int64_t highest = 0;
    bool aligned = address % copy->item_bytes == 0;
    for (unsigned axis = 0; axis < copy->dimensions; axis++) {
        *(strides[axis] < 0 ? &lowest : &highest) +=
            strides[axis] * ((int64_t)copy->shape[axis] - 1);
        aligned &= strides[axis] % (int64_t)copy->item_bytes == 0;
    }
    if (!aligned)
        violation("a strided copy is not aligned to its items");
    size_t bytes = (size_t)(highest - lowest) + copy->item_bytes;
    return (uintptr_t)reach(address + (uint64_t)lowest, bytes, device) - (uint64_t)lowest;
}

static void run_strided_copy(const void *arguments, int device)
{
    const struct launch *launch = arguments;
    struct lp_strided_copy copy = launch->copy;
    copy.to = translate_strided(&copy, copy.to, copy.to_strides, device);
    copy.from = translate_strided(&copy, copy.from, copy.from_strides, device);
    emulator_launch(launch->function->name, launch->blocks, launch->shared_bytes, &copy);
    counters.launches++;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void **parameters, void **extra)
{
    DRIVER_CALL;
    if (function->device != current_device() || grid_x == 0 || grid_y * grid_z != 1 ||
        block_x != LP_JOB_THREADS || block_y * block_z != 1 || extra ||
        shared_bytes > (unsigned)function->shared_bytes)
        violation("%s is launched in another context, or with the wrong sizes", function->name);
    struct launch launch = {.function = function, grid_x, shared_bytes};
    bool copies = strcmp(function->name, LP_STRIDED_COPY_KERNEL) == 0;
    memcpy(&launch.list, parameters[0], copies ? sizeof launch.copy : sizeof launch.list);
    enqueue(stream, copies ? run_strided_copy : run_jobs, &launch, sizeof launch);
    return CUDA_SUCCESS;
}
