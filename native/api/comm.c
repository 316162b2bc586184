/* The public functions that make and end communicators. */
#include "api/comm.h"

#include <stdlib.h>
#include <string.h>

#include "base/environment.h"
#include "base/log.h"

#define STRING(number) #number
#define VERSION(major, minor, patch) STRING(major) "." STRING(minor) "." STRING(patch)

static const double default_timeout = 1800;

const char *lpcoll_version(void)
{
    return VERSION(LPCOLL_VERSION_MAJOR, LPCOLL_VERSION_MINOR, LPCOLL_VERSION_PATCH);
}

static lpcoll_result read_link(lpcoll_options *options)
{
    struct lp_network unused;
    if (options->link)
        return lp_network_parse(options->link, &unused);
    options->link = lp_option_or_environment(NULL, "LPCOLL_LINK");
    if (lp_network_parse(options->link, &unused) != LPCOLL_SUCCESS)
        return lp_fail_argument("LPCOLL_LINK: %s", lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

static lpcoll_result read_threads(lpcoll_options *options)
{
    if (options->threads < 0)
        return lp_fail_argument("threads is %d; give 1 or more", options->threads);
    const char *text =
        options->threads == 0 ? lp_option_or_environment(NULL, "LPCOLL_THREADS") : NULL;
    if (text) {
        char *end = NULL;
        long threads = strtol(text, &end, 10);
        if (*end || threads < 1)
            return lp_fail_argument("LPCOLL_THREADS is \"%.40s\"; give 1 or more", text);
        options->threads = (int)LP_MIN(threads, LP_MOST_THREADS);
    }
    return LPCOLL_SUCCESS;
}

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
    lp_log_read_environment(options);
    LP_TRY(read_link(options));
    LP_TRY(read_threads(options));
    return lp_transport_check_name(options->transport);
}

/* Later communicators are made with the same options, when the caller's strings are gone. */
static lpcoll_result copy_strings(lpcoll_options *options, char **storage)
{
    const char **fields[] = {
        &options->transport, &options->codec, &options->algorithm, &options->network_interface,
        &options->advertise, &options->ports, &options->link};
    size_t bytes = 0;
    for (size_t i = 0; i < LP_LENGTH(fields); i++)
        bytes += *fields[i] ? strlen(*fields[i]) + 1 : 0;
    char *next = *storage = lp_allocate(bytes, 1);
    for (size_t i = 0; next && i < LP_LENGTH(fields); i++) {
        if (*fields[i]) {
            size_t length = strlen(*fields[i]) + 1;
            *fields[i] = memcpy(next, *fields[i], length);
            next += length;
        }
    }
    return next ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

static lpcoll_result open_comm(lpcoll_comm *comm, int rank, int size, lpcoll_allgather_fn allgather,
                               void *context, const lpcoll_options *given)
{
    lpcoll_options *options = &comm->engine.options;
    LP_TRY(read_options(given, options));
    LP_TRY(copy_strings(options, &comm->strings));
    LP_TRY(lp_codec_parse(options->codec, &comm->codec));
    comm->context = (struct lp_context){rank, &comm->engine.topology, &comm->engine.model,
                                        .codec = &comm->codec};
    LP_TRY(lp_algorithm_find(options->algorithm, &comm->context.algorithm));
    LP_TRY(lp_engine_open(&comm->engine, rank, size, allgather, context));
    return lp_p2p_start(&comm->p2p, &comm->engine,
                        (struct lp_p2p_listener){lp_queue_finish_p2p, &comm->queue});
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
    if (lp_queue_close(&comm->queue)) {
        lp_p2p_stop(&comm->p2p);
        lp_engine_close(&comm->engine);
    }
}

void lp_comm_set_nonce(lpcoll_comm *comm, uint64_t nonce)
{
    comm->context.nonce = nonce;
}

void lpcoll_comm_destroy(lpcoll_comm *comm)
{
    if (!comm || lp_queue_is_inherited(&comm->queue))
        return;
    lp_comm_close(comm);
    lp_queue_destroy(&comm->queue);
    lp_engine_free(&comm->engine);
    free(comm->lineage.lost_ranks);
    free(comm->strings);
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
