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

/* The same for an array, which must reach to the last of the tile's values. */
static uint64_t translate_array(uint64_t address, const struct lp_job *job, uint8_t form,
                                bool is_sum, int device, uint64_t *crossed)
{
    if (!address)
        return 0;
    struct lp_dealing dealing = is_sum ? (struct lp_dealing){0} : job->dealing;
    uint64_t end = 0;
    for (size_t i = 0; i < lp_dealing_run_count(dealing, job->count); i++) {
        struct lp_dealt_values run = lp_dealing_run(dealing, job->count, i);
        end = LP_MAX(end, run.in_array + run.count);
    }
    *crossed += is_on_host(address) ? bytes_of(job, form) : 0;
    return (uintptr_t)reach(address, end * (bytes_of(job, form) / job->count), device);
}

/* A GPU faults on an access that is not aligned to its size. */
static uint64_t check_aligned(uint64_t address, size_t alignment, const char *what)
{
    if (address % alignment)
        violation("%s is not aligned to %zu bytes", what, alignment);
    return address;
}

static uint64_t translate_report(uint64_t address, int device, uint64_t *crossed)
{
    return translate(check_aligned(address, 8, "a report"), sizeof(struct lp_job_report), device,
                     crossed);
}

static struct lp_job_source translate_source(struct lp_job_source source, int device)
{
    uint64_t *in = &counters.bytes_to_device;
    source.record =
        translate(check_aligned(source.record, 16, "a record"), source.record_bytes, device, in);
    source.report = translate_report(source.report, device, in);
    return source;
}

static struct lp_job translate_job(struct lp_job job, int device)
{
    uint64_t *in = &counters.bytes_to_device;
    uint64_t *out = &counters.bytes_to_host;
    check_aligned(job.record | job.record_bytes, 16, "a record or its size");
    job.input =
        translate_array(job.input, &job, job.input_form, job.flags & LP_JOB_LOADS_SUM, device, in);
    job.residual = translate_array(job.residual, &job, LP_FORM_FLOAT32, false, device, in);
    job.record = translate(job.record, job.record_bytes, device, out);
    job.output = translate_array(job.output, &job, job.output_form, job.flags & LP_JOB_STORES_SUM,
                                 device, out);
    job.report = translate_report(job.report, device, out);
    return job;
}

/* As standin_switches ask. */
static void spoil_record(const struct lp_job *job)
{
    struct lp_tile_prefix *prefix = (struct lp_tile_prefix *)(uintptr_t)job->record;
    if (!prefix || prefix->format == LP_TILE_FORMATS)
        return;
    if (standin_switches.wrong_bytes)
        ((char *)(prefix + 1))[prefix->payload_bytes / 2] ^= 1;
    prefix->payload_bytes += (uint64_t)standin_switches.wrong_sizes;
    if (job->report)
        ((struct lp_job_report *)(uintptr_t)job->report)->produced_bytes =
            (uint32_t)prefix->payload_bytes;
}

/* In place of the job, for `counts_only`. */
static void report_full_record(const struct lp_job *job)
{
    struct lp_job_report report = {0};
    if (job->record) {
        report.produced_bytes = job->record_bytes - sizeof(struct lp_tile_prefix);
        report.produced_format = job->flags & LP_JOB_ENCODES ? LP_TILE_CODED : job->plain_format;
    }
    if (job->flags & LP_JOB_ENCODES)
        report.produced_bytes = LP_MIN(report.produced_bytes, job->most_coded_bytes);
    else if (job->plain_format == LP_TILE_NATIVE)
        report.produced_bytes = LP_MIN(report.produced_bytes, bytes_of(job, job->native_form));
    else
        report.produced_bytes = LP_MIN(report.produced_bytes, bytes_of(job, LP_FORM_FLOAT32));
    if (job->report)
        *(struct lp_job_report *)(uintptr_t)job->report = report;
}

/* A copy of one of a launch's two arrays. */
static void *read_table(uint64_t address, size_t bytes, int device)
{
    void *copy = malloc(bytes + 1);
    if (!copy)
        violation("the host has no memory left");
    if (bytes > 0)
        memcpy(copy, reach(check_aligned(address, 8, "a table of jobs"), bytes, device), bytes);
    counters.bytes_to_device += is_on_host(address) ? bytes : 0;
    return copy;
}

static void run_jobs(const void *arguments, int device)
{
    const struct launch *launch = arguments;
    struct lp_job *jobs = read_table(launch->list.jobs, launch->blocks * sizeof *jobs, device);
    size_t source_count = 0;
    for (struct lp_job *job = jobs; job < jobs + launch->blocks; job++) {
        *job = translate_job(*job, device);
        source_count = LP_MAX(source_count, (size_t)job->first_source + job->source_count);
    }
    struct lp_job_source *sources =
        read_table(launch->list.sources, source_count * sizeof *sources, device);
    for (size_t i = 0; i < source_count; i++)
        sources[i] = translate_source(sources[i], device);

    struct lp_job_list list = {(uintptr_t)jobs, (uintptr_t)sources};
    if (!standin_switches.counts_only)
        emulator_launch(launch->function->name, launch->blocks, launch->shared_bytes, &list);
    for (unsigned i = 0; i < launch->blocks; i++)
        (standin_switches.counts_only ? report_full_record : spoil_record)(&jobs[i]);
    free(sources);
    free(jobs);
    counters.launches++;
    counters.small_launches += launch->blocks < 256;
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
    if (standin_switches.eager_kernels)
        run_queued(stream);
    return CUDA_SUCCESS;
}
