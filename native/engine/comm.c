/* The public functions on communicators and requests. */
#include "engine/comm.h"

#include <stdlib.h>
#include <string.h>

#define STRING(number) #number
#define VERSION(major, minor, patch) STRING(major) "." STRING(minor) "." STRING(patch)

static const double default_timeout = 1800;

const char *lpcoll_version(void)
{
    return VERSION(LPCOLL_VERSION_MAJOR, LPCOLL_VERSION_MINOR, LPCOLL_VERSION_PATCH);
}

/* ---- Communicators ---- */

static lpcoll_result read_options(const lpcoll_options *given, lpcoll_options *options)
{
    if (given && given->size < sizeof *options)
        return lp_fail_argument("options.size is not set; start from LPCOLL_OPTIONS_INIT");
    *options = given ? *given : (lpcoll_options)LPCOLL_OPTIONS_INIT;
    if (!(options->timeout >= 0))
        return lp_fail_argument("the timeout is %g; give a positive number of seconds",
                                options->timeout);
    options->timeout = options->timeout > 0 ? options->timeout : default_timeout;
    options->transport = options->transport ? options->transport : "auto";
    options->codec = options->codec ? options->codec : "exact";
    options->algorithm = options->algorithm ? options->algorithm : "auto";
    return lp_transport_check_name(options->transport);
}

static lpcoll_result open_comm(lpcoll_comm *comm, int rank, int size, lpcoll_allgather_fn allgather,
                               void *context, const lpcoll_options *given)
{
    lpcoll_options *options = &comm->engine.options;
    LP_TRY(read_options(given, options));
    LP_TRY(lp_codec_parse(options->codec, &comm->defaults.codec));
    LP_TRY(lp_algorithm_find(options->algorithm, &comm->defaults.algorithm));
    comm->defaults.topology = &comm->engine.topology;
    return lp_engine_open(&comm->engine, rank, size, allgather, context);
}

lpcoll_result lpcoll_comm_create(int rank, int size, lpcoll_allgather_fn allgather,
                                 void *allgather_context, const lpcoll_options *options,
                                 lpcoll_comm **comm)
{
    if (!comm || (!allgather && size > 1))
        return lp_fail_argument("comm may not be NULL, nor allgather with more than one rank");
    *comm = NULL;
    if (size < 1 || size > LPCOLL_MAX_RANKS)
        return lp_fail_argument("size is %d; a communicator has 1 to %d ranks", size,
                                LPCOLL_MAX_RANKS);
    if (rank < 0 || rank >= size)
        return lp_fail_argument("rank is %d; with size %d it must be 0 to %d", rank, size,
                                size - 1);

    lpcoll_comm *made = lp_allocate(1, sizeof *made);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    lp_queue_init(&made->queue, &made->engine);
    if (open_comm(made, rank, size, allgather, allgather_context, options) != LPCOLL_SUCCESS) {
        struct lp_error error = *lp_error_last();
        lpcoll_comm_destroy(made);
        return lp_error_raise(&error);
    }
    *comm = made;
    return LPCOLL_SUCCESS;
}

void lpcoll_comm_abort(lpcoll_comm *comm)
{
    if (comm)
        lp_queue_abort(&comm->queue);
}

void lp_comm_close(lpcoll_comm *comm)
{
    lp_queue_close(&comm->queue);
}

void lpcoll_comm_destroy(lpcoll_comm *comm)
{
    if (!comm || lp_queue_is_inherited(&comm->queue))
        return;
    lp_queue_close(&comm->queue);
    lp_queue_destroy(&comm->queue);
    lp_engine_free(&comm->engine);
    free(comm);
}

int lpcoll_comm_rank(const lpcoll_comm *comm)
{
    return comm->engine.rank;
}

int lpcoll_comm_size(const lpcoll_comm *comm)
{
    return comm->engine.topology.size;
}

/* ---- Collectives ---- */

static lpcoll_result start(lpcoll_comm *comm, const struct lp_arguments *arguments,
                           lpcoll_request *request, struct lp_segment *segments, bool blocking)
{
    LP_TRY(lp_call_init(&request->call, segments, arguments, &comm->defaults));
    return lp_queue_submit(&comm->queue, request, blocking);
}

static lpcoll_result submit(lpcoll_comm *comm, const struct lp_arguments *arguments,
                            lpcoll_request **request)
{
    if (request)
        *request = NULL;
    if (!comm)
        return lp_fail_argument("comm is NULL");
    if (!request && arguments->array_count <= 1) {
        lpcoll_request on_stack;
        struct lp_segment segment;
        return start(comm, arguments, &on_stack, &segment, true);
    }
    if (arguments->array_count > INT32_MAX)
        return lp_fail_argument("%zu arrays are too many for one call", arguments->array_count);

    /* The segments follow the request. */
    lpcoll_request *made =
        lp_allocate(1, sizeof *made + arguments->array_count * sizeof(struct lp_segment));
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    lpcoll_result result = start(comm, arguments, made, (struct lp_segment *)(made + 1), !request);
    if (request && result == LPCOLL_SUCCESS)
        *request = made;
    else
        free(made);
    return result;
}

lpcoll_result lpcoll_allreduce(lpcoll_comm *comm, const void *input, void *output, uint64_t count,
                               lpcoll_dtype dtype, lpcoll_op op, const char *codec,
                               const char *algorithm, lpcoll_request **request)
{
    lpcoll_array array = {input, output, count, dtype, codec, NULL};
    return lpcoll_allreduce_arrays(comm, &array, 1, op, algorithm, request);
}

lpcoll_result lpcoll_allreduce_arrays(lpcoll_comm *comm, const lpcoll_array *arrays,
                                      size_t array_count, lpcoll_op op, const char *algorithm,
                                      lpcoll_request **request)
{
    return submit(comm, &(struct lp_arguments){"allreduce", arrays, array_count, op, algorithm},
                  request);
}

lpcoll_result lpcoll_barrier(lpcoll_comm *comm, lpcoll_request **request)
{
    return submit(comm, &(struct lp_arguments){"barrier", NULL, 0, LPCOLL_SUM, "auto"}, request);
}

/* ---- Requests and statistics ---- */

lpcoll_result lpcoll_request_wait(lpcoll_request *request)
{
    return request ? lp_queue_wait(request) : lp_fail_argument("request is NULL");
}

lpcoll_result lpcoll_request_test(lpcoll_request *request)
{
    return request && request->result == LPCOLL_PENDING ? LPCOLL_PENDING
                                                        : lpcoll_request_wait(request);
}

void lpcoll_request_free(lpcoll_request *request)
{
    if (request && request->result == LPCOLL_PENDING)
        lp_queue_wait(request);
    free(request);
}

static lpcoll_result write_stats(lpcoll_stats *stats, lpcoll_stats value)
{
    if (!stats || stats->size < sizeof value)
        return lp_fail_argument("stats.size is not set; start from LPCOLL_STATS_INIT");
    *stats = value;
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_comm_stats(lpcoll_comm *comm, lpcoll_stats *stats)
{
    if (!comm)
        return lp_fail_argument("comm is NULL");
    return write_stats(stats, lp_queue_latest(&comm->queue));
}

lpcoll_result lpcoll_request_stats(lpcoll_request *request, lpcoll_stats *stats)
{
    LP_TRY(lpcoll_request_test(request));
    return write_stats(stats, request->stats);
}

/* ---- Descriptions ---- */

char *lp_describe_host(void)
{
    char *text = NULL;
    size_t bytes = 0;
    FILE *report = open_memstream(&text, &bytes);
    if (!report)
        return NULL;
    fprintf(report, "[build]\nvector path: %s\nalgorithms:", lp_vector_path());
    for (int i = 0; i < LP_ALGORITHM_COUNT; i++)
        fprintf(report, " %s", lp_algorithms[i]->name);
    fprintf(report, "\ntransports: %s\n", lp_transport_names((1U << LP_TRANSPORT_COUNT) - 1));
    lp_transports_describe(report);
    fputs("[interfaces]\n", report);
    lp_addresses_describe(report);
    fclose(report);
    return text;
}

char *lp_describe_link(const lpcoll_comm *comm, int peer)
{
    const struct lp_link *link = &comm->engine.links.to[peer];
    char *text = NULL;
    if (asprintf(&text, "%s\n%s\n%s", comm->engine.roster.cards[peer].host_name,
                 lp_transport_names(link->kind), link->passed_over ? link->passed_over : "") < 0)
        return NULL;
    return text;
}
