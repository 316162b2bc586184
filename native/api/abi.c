#include "api/abi.h"

#include <assert.h>
#include <stdbool.h>
#include <string.h>

#include "base/error.h"
#include "base/util.h"

/* Each field, with the offset at which it was released for 64-bit platforms. */
/* clang-format off */
#define ARRAY_FIELDS(X)                                                                            \
    X(lpcoll_array, input, 0)                                                                      \
    X(lpcoll_array, output, 8)                                                                     \
    X(lpcoll_array, count, 16)                                                                     \
    X(lpcoll_array, dtype, 24)                                                                     \
    X(lpcoll_array, codec, 32)                                                                     \
    X(lpcoll_array, residual, 40)

#define OPTIONS_FIELDS(X)                                                                          \
    X(lpcoll_options, size, 0)                                                                     \
    X(lpcoll_options, transport, 8)                                                                \
    X(lpcoll_options, codec, 16)                                                                   \
    X(lpcoll_options, algorithm, 24)                                                               \
    X(lpcoll_options, timeout, 32)                                                                 \
    X(lpcoll_options, network_interface, 40)                                                       \
    X(lpcoll_options, advertise, 48)                                                               \
    X(lpcoll_options, ports, 56)                                                                   \
    X(lpcoll_options, interrupted, 64)                                                             \
    X(lpcoll_options, log, 72)                                                                     \
    X(lpcoll_options, context, 80)                                                                 \
    X(lpcoll_options, log_level, 88)                                                               \
    X(lpcoll_options, threads, 92)                                                                 \
    X(lpcoll_options, link, 96)                                                                    \
    X(lpcoll_options, rails, 104)                                                                  \
    X(lpcoll_options, keepalive, 112)                                                              \
    X(lpcoll_options, peer_timeout, 120)                                                           \
    X(lpcoll_options, key, 128)

#define STATS_FIELDS(X)                                                                            \
    X(lpcoll_stats, size, 0)                                                                       \
    X(lpcoll_stats, algorithm, 8)                                                                  \
    X(lpcoll_stats, transport, 16)                                                                 \
    X(lpcoll_stats, bytes_sent, 24)                                                                \
    X(lpcoll_stats, bits_per_value, 32)                                                            \
    X(lpcoll_stats, relative_error, 40)                                                            \
    X(lpcoll_stats, calls, 48)                                                                     \
    X(lpcoll_stats, total_bytes_sent, 56)                                                          \
    X(lpcoll_stats, seconds, 64)                                                                   \
    X(lpcoll_stats, wait_seconds, 72)                                                              \
    X(lpcoll_stats, codec_seconds, 80)

#define PEER_STATS_FIELDS(X)                                                                       \
    X(lpcoll_peer_stats, size, 0)                                                                  \
    X(lpcoll_peer_stats, transport, 8)                                                             \
    X(lpcoll_peer_stats, bytes_sent, 16)                                                           \
    X(lpcoll_peer_stats, wait_seconds, 24)
/* clang-format on */

#if UINTPTR_MAX == UINT64_MAX
#define PIN(type, field, offset)                                                                   \
    static_assert(offsetof(type, field) == (offset), #type "." #field " has moved");
ARRAY_FIELDS(PIN)
OPTIONS_FIELDS(PIN)
STATS_FIELDS(PIN)
PEER_STATS_FIELDS(PIN)
static_assert(sizeof(lpcoll_array) == 48, "lpcoll_array has no size field, so it cannot grow");
#endif

#define OFFSET(type, field, offset) offsetof(type, field),

/* An older struct ends where a later field starts. Any other smaller size would cut a field. */
static bool is_older_size(size_t size, const size_t *offsets, size_t fields)
{
    for (size_t i = 1; i < fields; i++) {
        if (size == offsets[i])
            return true;
    }
    return false;
}

lpcoll_result lp_abi_read_options(const lpcoll_options *given, lpcoll_options *options)
{
    static const size_t offsets[] = {OPTIONS_FIELDS(OFFSET)};
    *options = (lpcoll_options)LPCOLL_OPTIONS_INIT;
    if (!given)
        return LPCOLL_SUCCESS;
    size_t size = given->size;
    if (size < sizeof *options && !is_older_size(size, offsets, LP_LENGTH(offsets)))
        return lp_fail_argument("options.size is not set (it is %zu); start from "
                                "LPCOLL_OPTIONS_INIT",
                                size);
    memcpy(options, given, LP_MIN(size, sizeof *options));
    options->size = sizeof *options;
    return LPCOLL_SUCCESS;
}

/* A struct of statistics, which begins with its size. */
struct layout {
    size_t size;
    const size_t *offsets;
    size_t fields;
    const char *initializer;
};

static lpcoll_result write_known_fields(void *given, const void *stats, struct layout layout)
{
    if (!given)
        return lp_fail_argument("stats is NULL");
    size_t size = *(const size_t *)given;
    if (size < layout.size && !is_older_size(size, layout.offsets, layout.fields))
        return lp_fail_argument("stats.size is not set (it is %zu); start from %s", size,
                                layout.initializer);
    memcpy(given, stats, LP_MIN(size, layout.size));
    *(size_t *)given = size;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_abi_write_stats(lpcoll_stats *given, lpcoll_stats stats)
{
    static const size_t offsets[] = {STATS_FIELDS(OFFSET)};
    struct layout layout = {sizeof stats, offsets, LP_LENGTH(offsets), "LPCOLL_STATS_INIT"};
    return write_known_fields(given, &stats, layout);
}

lpcoll_result lp_abi_write_peer_stats(lpcoll_peer_stats *given, lpcoll_peer_stats stats)
{
    static const size_t offsets[] = {PEER_STATS_FIELDS(OFFSET)};
    struct layout layout = {sizeof stats, offsets, LP_LENGTH(offsets), "LPCOLL_PEER_STATS_INIT"};
    return write_known_fields(given, &stats, layout);
}
