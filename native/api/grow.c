/* Growing a communicator, as its members do it. join.c has the newcomer's side.
 *
 * The members and the newcomers set up a larger communicator while the old one lives on. The
 * members then vote, over the old one, on whether all of them have succeeded. So whatever a
 * newcomer does, the members agree on the outcome, and have a communicator to go on with. */
#include <string.h>

#include "api/comm.h"
#include "api/sponsor.h"
#include "api/submit.h"
#include "base/clock.h"
#include "base/environment.h"
#include "base/log.h"

/* Enough for all newcomers together, for one alone, and for the rest. */
enum { MOST_ATTEMPTS = 3 };

static const double default_seconds = 10;
/* A newcomer whose set-up fails with the members' lingers, and reports within this time. */
static const double report_seconds = 3;
/* For the news that another member has left for the larger communicator. */
static const double departure_seconds = 1;
/* A newcomer that has found the port closed dials again within this time. */
static const double redial_seconds = 0.3;

struct grow {
    lpcoll_comm *comm;
    int rank, size;
    double seconds; /* the timeout of the set-up */
    struct lp_port *port;
    struct lp_sponsor sponsor;
    bool admits_only_one; /* to find out whose fault a failure was */

    /* Of the current attempt. */
    int newcomers;
    enum { NO_RENDEZVOUS, INFO_IS_MISSING, RENDEZVOUS_HELD } rendezvous;
    struct lp_error fatal; /* an interrupt, or the failure of the old communicator */
    lpcoll_comm *larger;
};

static lpcoll_result sum(const struct grow *grow, void *values, size_t count, lpcoll_dtype dtype)
{
    static const struct lp_signature signature = {.hash = 1, .root = -1, .collective = "grow"};
    lpcoll_array array = {values, values, count, dtype, "exact", NULL};
    struct lp_submission submission = {{LP_ALLREDUCE, &array, 1, LPCOLL_SUM, .algorithm = "tree"},
                                       .signature = &signature};
    return lp_submit(grow->comm, &submission, NULL);
}

/* For a wait outside the old communicator. An interrupt ends that too, as in any call. */
static lpcoll_result abort_unless(const struct grow *grow, lpcoll_result result)
{
    if (result == LPCOLL_SUCCESS)
        return result;
    struct lp_error error = *lp_error_last();
    lpcoll_comm_abort(grow->comm);
    return lp_error_raise(&error);
}

/* ---- Places ---- */

/* Newcomers follow in the order of their sponsors, as far as there is room. */
static lpcoll_result give_places(struct grow *grow)
{
    int own = grow->size < LPCOLL_MAX_RANKS ? lp_sponsor_count_waiting(&grow->sponsor) : 0;
    int32_t total = own;
    LP_TRY(sum(grow, &total, 1, LPCOLL_INT32));
    grow->newcomers = LP_MIN(total, grow->admits_only_one ? 1 : LPCOLL_MAX_RANKS - grow->size);
    if (grow->newcomers == 0)
        return LPCOLL_SUCCESS;

    uint8_t counts[LPCOLL_MAX_RANKS] = {0};
    counts[grow->rank] = (uint8_t)own;
    LP_TRY(sum(grow, counts, (size_t)grow->size, LPCOLL_UINT8));
    struct lp_place first = {grow->size, grow->size + grow->newcomers, grow->size,
                             .seconds = grow->seconds};
    for (int rank = 0; rank < grow->rank; rank++)
        first.rank += counts[rank];
    lp_sponsor_place(&grow->sponsor, first, LP_MAX(LP_MIN(own, first.size - first.rank), 0));
    lp_log(grow->sponsor.options, LPCOLL_LOG_INFO, "rank %d of %d tries to grow to %d ranks",
           grow->rank, grow->size, first.size);
    return LPCOLL_SUCCESS;
}

/* ---- The larger communicator ---- */

/* As a sum of arrays that are zero elsewhere, as in a split. */
static lpcoll_result gather_info(struct grow *grow, const void *mine, union lp_peer_info *info)
{
    size_t size = (size_t)grow->size + (size_t)grow->newcomers;
    memset(info, 0, size * sizeof *info);
    memcpy(&info[grow->rank], mine, sizeof *info);
    grow->rendezvous = INFO_IS_MISSING;
    LP_TRY(abort_unless(grow, lp_sponsor_gather_info(&grow->sponsor, info)));
    LP_TRY(sum(grow, info, size * sizeof *info, LPCOLL_UINT8));
    for (size_t rank = 0; rank < size; rank++) {
        if (info[rank].version[0] == '\0')
            return LPCOLL_SUCCESS;
    }
    grow->rendezvous = RENDEZVOUS_HELD;
    struct lp_bytes all = {info, size * sizeof *info};
    return abort_unless(grow, lp_sponsor_share_info(&grow->sponsor, all, grow->seconds));
}

static int allgather_with_newcomers(void *context, const void *mine, void *all, size_t bytes)
{
    (void)bytes;
    struct grow *grow = context;
    if (gather_info(grow, mine, all) != LPCOLL_SUCCESS)
        grow->fatal = *lp_error_last();
    return grow->fatal.code != LPCOLL_SUCCESS || grow->rendezvous != RENDEZVOUS_HELD;
}

/* Succeeds unless the old communicator has ended. Without a larger one, `failure` says why. */
static lpcoll_result set_up(struct grow *grow, struct lp_error *failure)
{
    grow->rendezvous = NO_RENDEZVOUS;
    if (lp_comm_create(grow->rank, grow->size + grow->newcomers, allgather_with_newcomers, grow,
                       grow->sponsor.options,
                       (struct lp_setup){.timeout = grow->seconds, .port = grow->port},
                       &grow->larger) != LPCOLL_SUCCESS)
        *failure = *lp_error_last();
    if (grow->fatal.code != LPCOLL_SUCCESS)
        return lp_error_raise(&grow->fatal);
    if (grow->rendezvous == NO_RENDEZVOUS || failure->code == LPCOLL_ERROR_ABORTED)
        return abort_unless(grow, lp_error_raise(failure));
    if (grow->rendezvous == INFO_IS_MISSING)
        return LPCOLL_SUCCESS;
    double seconds = grow->larger ? grow->seconds : report_seconds;
    return abort_unless(grow, lp_sponsor_await_reports(&grow->sponsor, seconds));
}

/* ---- The vote ---- */

enum { OBJECTIONS, MISSING_NEWCOMERS, TALLIES };

struct departure {
    struct lp_monitor *monitor;
    uint64_t vote; /* its number as a call */
    double deadline;
};

static lpcoll_result attempt_departure(void *context, struct lp_attempt *attempt)
{
    const struct departure *departure = context;
    attempt->untimed = true;
    attempt->poll_seconds = LP_INTERRUPT_SECONDS;
    uint64_t first = lp_monitor_first_departure(departure->monitor);
    if (first == LP_NO_DEPARTURE)
        return lp_running_time() < departure->deadline ? LPCOLL_PENDING : LPCOLL_ERROR_PEER;
    return first > departure->vote ? LPCOLL_SUCCESS : LPCOLL_ERROR_PEER;
}

/* A member that dies in the vote may have let some finish it. If it was carried, those have closed
 * the old communicator, and the others must follow them: the survivors can shrink only one. */
static bool have_others_left(const struct grow *grow, uint64_t vote)
{
    static const struct lp_wait_ops ops = {.attempt = attempt_departure};
    struct lp_waiter waiter = {grow->sponsor.options, .rank = grow->rank};
    struct departure departure = {grow->sponsor.monitor, vote,
                                  lp_running_time() + departure_seconds};
    return lp_wait(&waiter, &ops, &departure, NULL) == LPCOLL_SUCCESS;
}

static lpcoll_result vote(const struct grow *grow, int32_t tallies[TALLIES])
{
    const struct lp_sponsor *sponsor = &grow->sponsor;
    bool agrees =
        grow->larger && lp_sponsor_count_answers(sponsor, LP_JOIN_READY) == sponsor->placed;
    lp_log(sponsor->options, LPCOLL_LOG_INFO, "rank %d votes %s growing to %d ranks", grow->rank,
           agrees ? "for" : "against", grow->size + grow->newcomers);
    tallies[OBJECTIONS] = !agrees;
    tallies[MISSING_NEWCOMERS] = lp_sponsor_count_answers(sponsor, 0);
    uint64_t call = lp_queue_latest(&grow->comm->queue).calls + 1;
    lpcoll_result result = sum(grow, tallies, TALLIES, LPCOLL_INT32);
    if (!agrees || (result != LPCOLL_ERROR_PEER && result != LPCOLL_ERROR_TIMEOUT))
        return result;
    struct lp_error error = *lp_error_last();
    tallies[OBJECTIONS] = 0;
    return have_others_left(grow, call) ? LPCOLL_SUCCESS : lp_error_raise(&error);
}

/* An error names one end of a link, which may be the healthy one. So a newcomer is refused only for
 * its silence, or after an attempt with it alone. */
static void turn_down(struct grow *grow, bool are_any_missing, const char *reason)
{
    bool is_alone = grow->newcomers == 1;
    if (grow->rendezvous == RENDEZVOUS_HELD)
        lp_sponsor_refuse(&grow->sponsor, is_alone ? reason : NULL);
    else
        lp_sponsor_postpone(&grow->sponsor);
    grow->admits_only_one = !is_alone && !are_any_missing;
}

/* Leaves a larger communicator only if all members have one. */
static lpcoll_result attempt_growth(struct grow *grow)
{
    struct lp_error failure = {LPCOLL_SUCCESS, LP_NO_RANK, "another member has failed in set-up"};
    int32_t tallies[TALLIES] = {0};
    lpcoll_result result = set_up(grow, &failure);
    if (result == LPCOLL_SUCCESS)
        result = vote(grow, tallies);
    if (result == LPCOLL_SUCCESS && tallies[OBJECTIONS] == 0)
        return result;

    struct lp_error error = *lp_error_last();
    if (result == LPCOLL_SUCCESS)
        turn_down(grow, tallies[MISSING_NEWCOMERS] > 0, failure.message);
    else
        lp_sponsor_postpone(&grow->sponsor);
    lpcoll_comm_destroy(grow->larger);
    grow->larger = NULL;
    return result == LPCOLL_SUCCESS ? result : lp_error_raise(&error);
}

static lpcoll_result admit(struct grow *grow)
{
    struct lp_monitor *monitor = grow->sponsor.monitor;
    for (int attempts = 0; attempts < MOST_ATTEMPTS && !grow->larger; attempts++) {
        LP_TRY(give_places(grow));
        if (grow->newcomers == 0)
            break;
        /* The time that a member spends on a newcomer must not count against it. */
        double timeout = lp_monitor_timeout(monitor);
        lp_monitor_set_timeout(monitor, timeout + lp_attempt_seconds(grow->seconds));
        lpcoll_result result = attempt_growth(grow);
        lp_monitor_set_timeout(monitor, timeout);
        LP_TRY(result);
    }
    if (grow->larger) {
        lp_queue_note_growth(&grow->comm->queue);
        lp_comm_close(grow->comm);
        lp_log(grow->sponsor.options, LPCOLL_LOG_INFO, "rank %d of %d becomes rank %d of %d",
               grow->rank, grow->size, grow->rank, grow->size + grow->newcomers);
        lp_sponsor_admit(&grow->sponsor);
        grow->larger->lineage.new_count = grow->newcomers;
    }
    return LPCOLL_SUCCESS;
}

/* ---- The port ---- */

/* Gives the caller a reference. */
static lpcoll_result open_port(lpcoll_comm *comm, struct lp_port **port)
{
    LP_TRY(lp_queue_check_usable(&comm->queue));
    return lp_monitor_open_port(comm->engine.monitor, &comm->engine.peers, port);
}

/* At a port that the user has chosen, some may have been dialling before it was open. */
static lpcoll_result open_port_for_growth(struct grow *grow)
{
    const lpcoll_options *options = grow->sponsor.options;
    LP_TRY(lp_queue_check_usable(&grow->comm->queue));
    grow->port = lp_monitor_port(grow->sponsor.monitor);
    if (grow->port)
        return LPCOLL_SUCCESS;
    LP_TRY(open_port(grow->comm, &grow->port));
    if (lp_option_or_environment(options->ports, "LPCOLL_PORTS") ||
        lp_option_or_environment(options->advertise, "LPCOLL_ADVERTISE"))
        lp_monitor_await_failure(grow->sponsor.monitor, redial_seconds);
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_comm_address(lpcoll_comm *comm, const char **address)
{
    if (!comm || !address)
        return lp_fail_argument("comm and address may not be NULL");
    *address = NULL;
    struct lp_port *port = NULL;
    lpcoll_result result = open_port(comm, &port);
    lp_port_release(port);
    bool was_open = result == LPCOLL_ERROR_ARGUMENT && comm->engine.peers.port_address[0];
    if (result != LPCOLL_SUCCESS && !was_open)
        return result;
    *address = comm->engine.peers.port_address;
    return LPCOLL_SUCCESS;
}

lpcoll_result lpcoll_comm_grow(lpcoll_comm *comm, double timeout, lpcoll_comm **larger)
{
    if (!comm || !larger)
        return lp_fail_argument("comm and larger may not be NULL");
    *larger = NULL;
    if (!(timeout >= 0))
        return lp_fail_argument("the timeout is %g; give a positive number of seconds", timeout);
    struct lp_engine *engine = &comm->engine;
    struct grow grow = {comm, engine->rank, engine->topology.size,
                        .seconds = timeout > 0 ? timeout
                                               : LP_MIN(default_seconds, engine->options.timeout),
                        .sponsor = {&engine->options, engine->monitor, engine->rank}};
    lpcoll_result result = open_port_for_growth(&grow);
    if (result != LPCOLL_SUCCESS)
        return result == LPCOLL_ERROR_ARGUMENT ? result : lp_monitor_fail(engine->monitor);

    grow.sponsor.count = lp_port_lend(grow.port, grow.sponsor.newcomers);
    result = admit(&grow);
    lp_port_take_back(grow.port, grow.sponsor.newcomers, grow.sponsor.count);
    lp_port_release(grow.port);
    if (result == LPCOLL_SUCCESS && !grow.larger)
        comm->lineage.new_count = 0;
    *larger = grow.larger;
    return result;
}

int lpcoll_comm_new_ranks(const lpcoll_comm *comm)
{
    return comm->lineage.new_count;
}
