/* The speed of each codec on one core, as a Markdown table of ratios to memcpy.
 *
 *     bench/codec_speed.sh [MIB [CODEC...]]
 *
 * Every job goes tile by tile through an array of MIB MiB of float32 (64 by default) and through
 * its payloads. The jobs take turns, and the best time of each counts. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/error.h"
#include "base/util.h"
#include "codec/codec.h"

enum job { COPY, ENCODE, DECODE, DECODE_ADD, JOBS };
enum { LEAST_ROUNDS = 9, TILE_BYTES = LP_TILE_VALUES * sizeof(float) };

struct arrays {
    size_t tiles;
    float *input, *output;
    uint8_t *payloads;
    size_t *sizes;
    void *scratch;
};

/* Processor time, which leaves out the turns that other programs get. */
static double cpu_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void fail(const char *message)
{
    fprintf(stderr, "codec_speed: %s\n", message);
    exit(EXIT_FAILURE);
}

static void *allocate(size_t count, size_t size)
{
    void *memory = lp_allocate(count, size);
    if (!memory)
        fail(lpcoll_last_error());
    return memory;
}

/* Bell-shaped values whose magnitude changes from block to block, as that of gradients does. */
static void fill(float *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t random = lp_hash(1, i);
        float sum = 0;
        for (int part = 0; part < 4; part++)
            sum += (int16_t)(random >> 16 * part);
        values[i] = sum * 1e-9F * (float)(1 << lp_hash(2, i / 64) % 6);
    }
}

static double time_job(enum job job, const struct lp_codec *codec, const struct arrays *arrays)
{
    struct lp_tile tile = {.count = LP_TILE_VALUES,
                           .wide = LPCOLL_FLOAT32,
                           .tolerance = codec->tolerance,
                           .scratch = arrays->scratch};
    uint8_t *payload = arrays->payloads;
    double squared_error = 0, start = cpu_seconds();
    if (job == COPY)
        memcpy(arrays->output, arrays->input, arrays->tiles * TILE_BYTES);
    for (size_t i = 0; job != COPY && i < arrays->tiles; i++) {
        const float *in = arrays->input + i * LP_TILE_VALUES;
        float *out = arrays->output + i * LP_TILE_VALUES;
        tile.key = i;
        if (job == ENCODE)
            arrays->sizes[i] = lp_codec_encode(codec, &tile, in, payload, &squared_error);
        else if (!lp_codec_decode(codec, &tile, payload, arrays->sizes[i],
                                  job == DECODE_ADD ? out : NULL, out))
            fail("a payload did not decode");
        payload += lp_round_up(arrays->sizes[i], 8);
    }
    return cpu_seconds() - start;
}

static void measure(const char *text, const struct arrays *arrays)
{
    struct lp_codec codec;
    if (lp_codec_parse(text, &codec) != LPCOLL_SUCCESS)
        fail(lpcoll_last_error());
    double best[JOBS] = {INFINITY, INFINITY, INFINITY, INFINITY}, end = cpu_seconds() + 0.2;
    for (int round = 0; round < LEAST_ROUNDS || cpu_seconds() < end; round++)
        for (enum job job = COPY; job < JOBS; job++)
            best[job] = fmin(best[job], time_job(job, &codec, arrays));

    printf("| `%s` |", codec.name);
    for (enum job job = ENCODE; job < JOBS; job++)
        printf(" %.2f |", best[COPY] / best[job]);
    printf(" %.1f |\n", (double)(arrays->tiles * TILE_BYTES) / best[COPY] * 1e-9);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static const char *const usual[] = {"int8",
                                        "int4",
                                        "bf16",
                                        "fp16",
                                        "e4m3",
                                        "e5m2",
                                        "mxfp8",
                                        "mxfp4",
                                        "nvfp4",
                                        "adaptive:bits=8",
                                        "adaptive:bits=4",
                                        "adaptive:tol=1e-2",
                                        "adaptive:atol=1e-6",
                                        "lossless",
                                        "topk"};
    char *end = "";
    long mebibytes = argc > 1 ? strtol(argv[1], &end, 10) : 64;
    if (*end || mebibytes < 1 || mebibytes > 65536)
        fail("usage: codec_speed [MIB [CODEC...]], with MIB from 1 to 65536");

    struct arrays arrays = {.tiles = ((size_t)mebibytes << 20) / TILE_BYTES};
    arrays.input = allocate(arrays.tiles, TILE_BYTES);
    arrays.output = allocate(arrays.tiles, TILE_BYTES);
    arrays.payloads = allocate(arrays.tiles, LP_TILE_MAX_BYTES);
    arrays.sizes = allocate(arrays.tiles, sizeof *arrays.sizes);
    arrays.scratch = allocate(1, LP_CODEC_SCRATCH_BYTES);
    fill(arrays.input, arrays.tiles * LP_TILE_VALUES);

    puts("| Codec | Encode | Decode | Decode and add | `memcpy` (GB/s) |");
    puts("| --- | ---: | ---: | ---: | ---: |");
    for (int i = 2; i < argc; i++)
        measure(argv[i], &arrays);
    for (size_t i = 0; argc <= 2 && i < LP_LENGTH(usual); i++)
        measure(usual[i], &arrays);
    printf("\nMeasured on %ld MiB of float32, with the `%s` path.\n", mebibytes, lp_vector_path());

    free(arrays.input);
    free(arrays.output);
    free(arrays.payloads);
    free(arrays.sizes);
    free(arrays.scratch);
    return EXIT_SUCCESS;
}
