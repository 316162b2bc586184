#include "cuda/timing.h"

#include <stdlib.h>

#include "base/clock.h"
#include "cuda/approval.h"
#include "cuda/offload.h"

enum trial { COPY, ENCODE, DECODE_AND_ADD, DECODE, TRIALS };

struct bench {
    struct lp_stream_context *stream;
    struct lp_cuda_kernel kernel;
    const float *values;
    float *spare;
    uint64_t count;
    size_t tiles, payload_bytes;
    struct lp_job *jobs, *device_jobs;
    struct lp_job_report *reports, *device_reports; /* the host's are those of the encode */
    char *payloads;
};

static struct lp_job job_for(const struct bench *bench, enum trial trial, size_t tile)
{
    size_t offset = tile * LP_TILE_VALUES;
    lp_cu_address payload = lp_cu_address_of(bench->payloads + tile * bench->payload_bytes);
    struct lp_job job = {
        .count = (uint32_t)LP_MIN(bench->count - offset, LP_TILE_VALUES),
        .input = trial == DECODE ? 0 : lp_cu_address_of(bench->values + offset),
    };
    if (trial == ENCODE) {
        job.produced = payload;
        job.produced_form = LP_FORM_CODED;
        job.produced_key = tile;
    } else {
        job.received = payload;
        job.received_form = LP_FORM_CODED;
        job.received_key = tile;
        job.received_bytes = bench->reports[tile].produced_bytes;
        job.output = lp_cu_address_of(bench->spare + offset);
    }
    return job;
}

static lpcoll_result repeat(const struct bench *bench, enum trial trial, int repeats)
{
    for (int i = 0; i < repeats; i++)
        LP_TRY(trial == COPY
                   ? lp_stream_copy(bench->stream, bench->spare, bench->values,
                                    bench->count * sizeof(float))
                   : lp_offload_start_jobs(bench->stream, &bench->kernel, bench->device_jobs,
                                           bench->device_reports, bench->tiles));
    return lp_stream_finish(bench->stream);
}

static lpcoll_result run_trials(struct bench *bench, int repeats, double *seconds)
{
    for (enum trial trial = COPY; trial < TRIALS; trial++) {
        for (size_t tile = 0; tile < bench->tiles; tile++)
            bench->jobs[tile] = job_for(bench, trial, tile);
        LP_TRY(lp_stream_upload(bench->stream, bench->device_jobs, bench->jobs,
                                bench->tiles * sizeof *bench->jobs));
        LP_TRY(repeat(bench, trial, 1)); /* to warm up */
        double start = lp_now();
        LP_TRY(repeat(bench, trial, repeats));
        seconds[trial] = (lp_now() - start) / repeats;
        if (trial == ENCODE)
            LP_TRY(lp_stream_download(bench->stream, bench->reports, bench->device_reports,
                                      bench->tiles * sizeof *bench->reports));
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_on_stream(struct bench *bench, struct lp_cuda_device *device,
                                   struct lp_waiter *waiter, const struct lp_codec *codec,
                                   int repeats, double *seconds)
{
    LP_TRY(lp_stream_borrow(device, waiter, &bench->stream));
    bool approved = false;
    lpcoll_result result = lp_cuda_approve_codec(bench->stream, codec, LPCOLL_FLOAT32, &approved);
    if (result == LPCOLL_SUCCESS)
        result = approved ? run_trials(bench, repeats, seconds)
                          : lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                                    "the kernels are not in use on GPU %d", device->ordinal);
    lp_stream_return(bench->stream);
    return result;
}

lpcoll_result lp_cuda_time_kernels(int ordinal, const lpcoll_options *options, const char *codec,
                                   const float *values, float *spare, uint64_t count, int repeats,
                                   double seconds[4])
{
    struct bench bench = {.values = values, .count = count};
    bench.spare = spare;
    struct lp_codec parsed;
    LP_TRY(lp_codec_parse(codec, &parsed));
    if (!lp_cuda_kernel_for(&parsed, LPCOLL_FLOAT32, &bench.kernel))
        return lp_fail_argument("no kernel serves %s; try int8, int4, e4m3 or adaptive",
                                parsed.name);
    if (count == 0 || repeats < 1)
        return lp_fail_argument("the count and the repeats must be at least 1");
    bench.tiles = lp_divide_up(count, LP_TILE_VALUES);
    bench.payload_bytes = lp_round_up(lp_codec_bound(&parsed, LPCOLL_FLOAT32, LP_TILE_VALUES), 128);

    struct lp_cuda_device *device = NULL;
    void *memory = NULL;
    size_t table_bytes = sizeof(struct lp_job) + sizeof(struct lp_job_report);
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_allocate(ordinal, bench.tiles * (bench.payload_bytes + table_bytes), &memory));
    bench.payloads = memory;
    bench.device_jobs = (struct lp_job *)(bench.payloads + bench.tiles * bench.payload_bytes);
    bench.device_reports = (struct lp_job_report *)(bench.device_jobs + bench.tiles);
    bench.jobs = lp_allocate(bench.tiles, table_bytes);
    lpcoll_result result = bench.jobs ? lp_cuda_enter(device) : LPCOLL_ERROR_SYSTEM;
    if (result == LPCOLL_SUCCESS) {
        bench.reports = (struct lp_job_report *)(bench.jobs + bench.tiles);
        struct lp_waiter waiter = lp_cuda_lone_waiter(options);
        result = run_on_stream(&bench, device, &waiter, &parsed, repeats, seconds);
        lp_cuda_leave();
    }
    free(bench.jobs);
    lp_cuda_free(ordinal, memory);
    return result;
}
