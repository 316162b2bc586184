#include "api/rendezvous.h"

#include <string.h>

#include "api/options.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/tls.h"
#include "bootstrap/rendezvous/client.h"
#include "bootstrap/rendezvous/server.h"
#include "control/wait.h"

/* The port's last owner, such as this job's predecessor, may be about to end. */
static const double taken_port_seconds = 2.5;
/* What is more than a late rank 0 is reported long before the usual warning. */
static const double early_warning_seconds = 3;
static const double dialling_poll_seconds = 0.02;

struct rendezvous {
    const lpcoll_options *options;
    bool listens_everywhere;
    struct lp_endpoint endpoint;
    struct lp_key key;
    struct lp_client client;
    struct lp_server *server; /* on rank 0, once it has the port */
    double began;
    bool has_warned;
    char awaited[128];
    int awaited_rank;
};

static lpcoll_result fail_for_taken_port(const struct rendezvous *rendezvous)
{
    return lp_fail(LPCOLL_ERROR_SYSTEM, 0,
                   "rank 0 cannot serve %s: port %d is in use on its host; choose another",
                   rendezvous->endpoint.text, rendezvous->endpoint.port);
}

static lpcoll_result start_server(struct rendezvous *rendezvous)
{
    struct lp_listeners listeners = {0};
    lpcoll_result result =
        lp_endpoint_listen(&rendezvous->endpoint, rendezvous->listens_everywhere, &listeners);
    if (result == LPCOLL_PENDING && lp_running_time() > rendezvous->began + taken_port_seconds)
        return fail_for_taken_port(rendezvous);
    LP_TRY(result);
    const struct lp_gathering *gathering = &rendezvous->client.gathering;
    memmove(gathering->all, gathering->mine.data, gathering->mine.size);
    result = lp_server_create(&listeners, &rendezvous->key, gathering->size, gathering->all,
                              gathering->mine.size, &rendezvous->server);
    lp_listeners_close(&listeners);
    if (result != LPCOLL_SUCCESS) {
        lp_server_destroy(rendezvous->server);
        rendezvous->server = NULL;
    }
    return result;
}

/* It may have been a stranger, so the rendezvous goes on. */
static void warn_of_refusal(struct rendezvous *rendezvous)
{
    const char *refusal = lp_server_refusal(rendezvous->server);
    if (rendezvous->has_warned || !*refusal)
        return;
    rendezvous->has_warned = true;
    lp_log(rendezvous->options, LPCOLL_LOG_WARNING,
           "in the rendezvous at %s, %s and was turned away; rank 0 keeps waiting, and the timeout "
           "is %g s",
           rendezvous->endpoint.text, refusal, rendezvous->options->timeout);
}

static lpcoll_result lead(struct rendezvous *rendezvous, struct lp_attempt *attempt)
{
    lpcoll_result result = rendezvous->server ? LPCOLL_SUCCESS : start_server(rendezvous);
    if (result == LPCOLL_SUCCESS)
        result = lp_server_advance(rendezvous->server, &attempt->progressed);
    if (result != LPCOLL_PENDING)
        return result;
    if (rendezvous->server) {
        rendezvous->awaited_rank = lp_server_describe_awaited(
            rendezvous->server, rendezvous->awaited, sizeof rendezvous->awaited);
        warn_of_refusal(rendezvous);
    } else {
        strcpy(rendezvous->awaited, "the port, which is in use");
    }
    /* Its client only looks for another rank 0, and the job does not depend on it. */
    result = lp_client_advance(&rendezvous->client);
    return result == LPCOLL_ERROR_MISMATCH ? result : LPCOLL_PENDING;
}

static lpcoll_result follow(struct rendezvous *rendezvous)
{
    lpcoll_result result = lp_client_advance(&rendezvous->client);
    rendezvous->awaited_rank = lp_client_describe_awaited(&rendezvous->client, rendezvous->awaited,
                                                          sizeof rendezvous->awaited);
    return result;
}

static void warn_early(struct rendezvous *rendezvous)
{
    const struct lp_client *client = &rendezvous->client;
    char why[160];
    if (rendezvous->has_warned || lp_running_time() < rendezvous->began + early_warning_seconds ||
        client->gathering.rank == 0 || client->lost_at > 0 ||
        !lp_dialer_explain(&client->dialer, why, sizeof why))
        return;
    rendezvous->has_warned = true;
    lp_log(rendezvous->options, LPCOLL_LOG_WARNING,
           "rank %d cannot reach rank 0 at %s (%s); it keeps trying, and the timeout is %g s",
           client->gathering.rank, rendezvous->endpoint.text, why, rendezvous->options->timeout);
}

static lpcoll_result advance(void *context, struct lp_attempt *attempt)
{
    struct rendezvous *rendezvous = context;
    const struct lp_client *client = &rendezvous->client;
    lpcoll_result result =
        client->gathering.rank == 0 ? lead(rendezvous, attempt) : follow(rendezvous);
    attempt->local_work = rendezvous->awaited;
    if (result == LPCOLL_PENDING && client->fd < 0 && !client->has_reached_itself) {
        attempt->poll_seconds = dialling_poll_seconds;
        warn_early(rendezvous);
    }
    return result;
}

static lpcoll_result arm(void *context, struct lp_events *events)
{
    const struct rendezvous *rendezvous = context;
    events->count = lp_client_arm(&rendezvous->client, events->at);
    if (rendezvous->server)
        events->at[events->count++] = (struct pollfd){lp_server_fd(rendezvous->server), POLLIN, 0};
    return LPCOLL_SUCCESS;
}

static void describe(void *context, char *text, size_t bytes)
{
    const struct rendezvous *rendezvous = context;
    snprintf(text, bytes, "the rendezvous at %s", rendezvous->endpoint.text);
}

static lpcoll_result run(struct rendezvous *rendezvous)
{
    static const struct lp_wait_ops ops = {advance, arm, .describe = describe};
    struct lp_client *client = &rendezvous->client;
    struct lp_waiter waiter = {rendezvous->options, client->gathering.rank, .interruptible = true};
    struct pollfd events[LP_MAX_ADDRESSES + 2];
    lpcoll_result result = lp_wait(&waiter, &ops, rendezvous, events);
    if (result == LPCOLL_SUCCESS)
        return result;

    /* Of a wait that is described in words, the waiter blames itself. */
    if (result == LPCOLL_ERROR_TIMEOUT && lpcoll_last_error_rank() == waiter.rank)
        lp_fail(result, rendezvous->awaited_rank, "%s", lpcoll_last_error());
    if (rendezvous->server)
        return lp_server_fail(rendezvous->server);
    if (result == LPCOLL_ERROR_TIMEOUT && waiter.rank == 0)
        return fail_for_taken_port(rendezvous);
    lp_client_give_up(client);
    return result;
}

lpcoll_result lp_rendezvous_check_address(const char *address)
{
    struct lp_endpoint unused;
    return lp_endpoint_parse(address, &unused);
}

lpcoll_result lp_rendezvous_allgather(const char *address, bool everywhere, int rank, int size,
                                      const lpcoll_options *options, const void *mine, void *all,
                                      size_t bytes)
{
    struct rendezvous rendezvous = {options, everywhere, .began = lp_running_time()};
    LP_TRY(lp_endpoint_parse(address, &rendezvous.endpoint));
    LP_TRY(lp_tls_prepare(lp_options_key(options), &rendezvous.key));
    lp_log(options, LPCOLL_LOG_INFO, "rank %d of %d has its rendezvous at %s", rank, size,
           rendezvous.endpoint.text);
    lp_client_init(&rendezvous.client, &rendezvous.endpoint, &rendezvous.key,
                   (struct lp_gathering){rank, size, {mine, bytes}, all});
    lpcoll_result result = run(&rendezvous);
    lp_client_close(&rendezvous.client);
    lp_server_destroy(rendezvous.server);
    lp_key_wipe(&rendezvous.key);
    return result;
}

/* ---- As the callback of lpcoll_comm_create ---- */

struct at_address {
    const char *address;
    int rank, size;
    const lpcoll_options *given;
    struct lp_error error; /* which says more than that the callback failed */
};

static int allgather_at_address(void *context, const void *mine, void *all, size_t bytes)
{
    struct at_address *at = context;
    lpcoll_options options;
    char *strings = NULL;
    lpcoll_result result = lp_options_resolve(at->given, &options, &strings);
    if (result == LPCOLL_SUCCESS)
        result = lp_rendezvous_allgather(at->address, false, at->rank, at->size, &options, mine,
                                         all, bytes);
    if (result != LPCOLL_SUCCESS)
        at->error = *lp_error_last();
    lp_options_free(strings);
    return result != LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_comm_create_from_address(const char *address, int rank, int size,
                                              const lpcoll_options *options, lpcoll_comm **comm)
{
    if (comm)
        *comm = NULL;
    LP_TRY(lp_rendezvous_check_address(address));
    struct at_address at = {address, rank, size, options, .error.code = LPCOLL_SUCCESS};
    lpcoll_result result = lpcoll_comm_create(rank, size, allgather_at_address, &at, options, comm);
    return at.error.code == LPCOLL_SUCCESS ? result : lp_error_raise(&at.error);
}
