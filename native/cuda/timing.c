#include "cuda/timing.h"

#include <stdlib.h>

#include "base/clock.h"
#include "cuda/approval.h"
#include "cuda/jobs.h"
#include "cuda/kernels/catalog.h"

enum trial { COPY, ENCODE, DECODE_AND_ADD, DECODE, TRIALS };

struct bench {
    struct lp_stream_context *stream;
    struct lp_codec codec;
    const float *values;
    float *spare;
    uint64_t count;
    size_t tiles, record_bytes;
    void *table; /* on the host, and the next three on the device */
    char *records, *device_table;
    struct lp_job_report *reports;
};

static void add_job(struct lp_job_table *table, const struct bench *bench, enum trial trial,
                    size_t tile)
{
    size_t offset = tile * LP_TILE_VALUES;
    struct lp_job_source source = {
        .record = lp_cu_address_of(bench->records + tile * bench->record_bytes),
        .key = tile,
        .record_bytes = (uint32_t)bench->record_bytes,
    };
    struct lp_job job = {
        .count = (uint16_t)LP_MIN(bench->count - offset, LP_TILE_VALUES),
        .input = trial == DECODE ? 0 : lp_cu_address_of(bench->values + offset),
        .report = lp_cu_address_of(&bench->reports[tile]),
    };
    if (trial == ENCODE) {
        job.flags = LP_JOB_ENCODES;
        job.key = source.key;
        job.most_coded_bytes = UINT32_MAX;
        job.record = source.record;
        job.record_bytes = source.record_bytes;
    } else {
        job.source_count = 1;
        job.output = lp_cu_address_of(bench->spare + offset);
    }
    lp_jobs_add(table, job, &bench->codec, &source);
}

static lpcoll_result repeat(const struct bench *bench, enum trial trial,
                            const struct lp_job_table *table, int repeats)
{
    struct lp_stream_context *stream = bench->stream;
    for (int i = 0; i < repeats; i++)
        LP_TRY(trial == COPY ? lp_stream_copy(stream, bench->spare, bench->values,
                                              bench->count * sizeof(float))
                             : lp_jobs_launch(stream->device, stream->handle, table,
                                              lp_cu_address_of(bench->device_table)));
    return lp_stream_finish(stream);
}

static lpcoll_result run_trials(const struct bench *bench, int repeats, double *seconds)
{
    for (enum trial trial = COPY; trial < TRIALS; trial++) {
        struct lp_job_table table = lp_job_table_in(bench->table, bench->tiles);
        for (size_t tile = 0; tile < bench->tiles; tile++)
            add_job(&table, bench, trial, tile);
        LP_TRY(lp_stream_upload(bench->stream, bench->device_table, table.jobs,
                                lp_job_table_used_bytes(&table)));
        LP_TRY(repeat(bench, trial, &table, 1)); /* to warm up */
        double start = lp_now();
        LP_TRY(repeat(bench, trial, &table, repeats));
        seconds[trial] = (lp_now() - start) / repeats;
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_on_stream(struct bench *bench, struct lp_cuda_device *device,
                                   struct lp_waiter *waiter, int repeats, double *seconds)
{
    LP_TRY(lp_stream_borrow(device, waiter, &bench->stream));
    bool approved = false;
    lpcoll_result result =
        lp_cuda_approve_codec(bench->stream, &bench->codec, LPCOLL_FLOAT32, &approved);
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
    LP_TRY(lp_codec_parse(codec, &bench.codec));
    if (!bench.codec.coded || !lp_cuda_serves(&bench.codec, LPCOLL_FLOAT32))
        return lp_fail_argument("no kernel serves %s as a codec; try int8, int4, e4m3 or adaptive",
                                bench.codec.name);
    if (count == 0 || repeats < 1)
        return lp_fail_argument("the count and the repeats must be at least 1");
    bench.tiles = lp_divide_up(count, LP_TILE_VALUES);
    bench.record_bytes =
        lp_tile_record_bytes(lp_codec_bound(&bench.codec, LPCOLL_FLOAT32, LP_TILE_VALUES));

    struct lp_cuda_device *device = NULL;
    void *memory = NULL;
    size_t table_bytes =
        lp_round_up(lp_job_table_bytes(bench.tiles, bench.tiles), sizeof(struct lp_tile_prefix));
    size_t tile_bytes = bench.record_bytes + sizeof(struct lp_job_report);
    LP_TRY(lp_cuda_device_open(ordinal, &device));
    LP_TRY(lp_cuda_allocate(ordinal, table_bytes + bench.tiles * tile_bytes, &memory));
    bench.device_table = memory;
    bench.reports = (struct lp_job_report *)(bench.device_table + table_bytes);
    bench.records = (char *)(bench.reports + bench.tiles);
    bench.table = lp_allocate(1, table_bytes);
    lpcoll_result result = bench.table ? lp_cuda_enter(device) : LPCOLL_ERROR_SYSTEM;
    if (result == LPCOLL_SUCCESS) {
        struct lp_waiter waiter = lp_cuda_lone_waiter(options);
        result = run_on_stream(&bench, device, &waiter, repeats, seconds);
        lp_cuda_leave();
    }
    free(bench.table);
    lp_cuda_free(ordinal, memory);
    return result;
}
