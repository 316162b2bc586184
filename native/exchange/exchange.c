#include "exchange/exchange.h"

#include "exchange/gpu.h"
#include "exchange/host.h"

enum { PHASES = LP_RELAY + 1 };

_Static_assert(LP_PARTIAL == 0 && LP_RESULT == 1 && LP_RELAY == 2, "a role numbers its phase");

struct lp_exchange {
    const struct lp_plan *plan;
    int phases_made;
    bool is_on_host, is_collected;
    struct lp_gpu_run gpu;
    struct lp_job_report *reports; /* as in lp_phase */
    double *relative_errors;
    struct lp_measures *measures; /* for the arrays of all calls */
    struct lp_call calls[];
};

lpcoll_result lp_exchange_create(const struct lp_plan *plan, const uint64_t *nonces,
                                 struct lp_exchange **exchange)
{
    size_t count = plan->call_count;
    for (size_t i = 0; i < count; i++) {
        if (nonces[i] == 0)
            return lp_fail_argument("the calls of an exchange have no numbers, so each needs a "
                                    "nonce other than 0");
    }
    size_t measures_bytes = plan->signature.arrays * sizeof(struct lp_measures);
    struct lp_exchange *made = lp_allocate(
        1, sizeof *made + count * (sizeof *made->calls + sizeof(double)) + measures_bytes);
    if (!made)
        return LPCOLL_ERROR_SYSTEM;
    made->plan = plan;
    made->is_on_host = plan->device == LP_EXCHANGE_HOST;
    made->relative_errors = (double *)(made->calls + count);
    struct lp_measures *measures = made->measures = (void *)(made->relative_errors + count);
    for (size_t i = 0; i < count; i++) {
        made->calls[i] = plan->calls[i].call;
        made->calls[i].nonce = nonces[i];
        made->calls[i].measures = measures;
        measures += made->calls[i].signature.arrays;
    }
    *exchange = made;
    return LPCOLL_SUCCESS;
}

static void release_reports(struct lp_exchange *exchange)
{
    if (exchange->is_on_host)
        free(exchange->reports);
    else
        lp_gpu_run_release(&exchange->gpu);
    exchange->reports = NULL;
}

void lp_exchange_free(struct lp_exchange *exchange)
{
    if (exchange)
        release_reports(exchange);
    free(exchange);
}

/* The other ranks must not go on waiting for this one's bytes. */
static lpcoll_result share_failure(const struct lp_exchange *exchange, lpcoll_result result)
{
    if (result == LPCOLL_SUCCESS || result == LPCOLL_PENDING || result == LPCOLL_ERROR_ARGUMENT)
        return result;
    /* A carrier that was aborted after a loss delivers garbage, for which no sender is to blame. */
    struct lp_monitor *monitor = exchange->plan->exchanger->waiter.monitor;
    LP_TRY(lp_monitor_check_loss(monitor));
    return lp_monitor_fail(monitor);
}

/* ---- Phases ---- */

static lpcoll_result check_turn(const struct lp_exchange *exchange, int phase)
{
    if (lp_exchanger_is_inherited(exchange->plan->exchanger))
        return lp_fail_argument("an exchange works only in the process that planned it, not in "
                                "the child of a fork");
    if (exchange->phases_made != phase)
        return lp_fail_argument("an exchange must encode, reduce and decode, once and in this "
                                "order, before it has an outcome");
    return LPCOLL_SUCCESS;
}

static lpcoll_result check_buffer(uintptr_t address, bool is_used, const char *what)
{
    if (is_used && (address == 0 || address % LP_SLOT_ALIGNMENT != 0))
        return lp_fail_argument("the exchange needs a buffer for %s, aligned to %d bytes", what,
                                LP_SLOT_ALIGNMENT);
    return LPCOLL_SUCCESS;
}

static lpcoll_result run_on_host(struct lp_phase *phase)
{
    if (!phase->reports)
        phase->reports = lp_allocate(phase->plan->tile_count + 1, sizeof *phase->reports);
    return phase->reports ? lp_phase_run_on_host(phase) : LPCOLL_ERROR_SYSTEM;
}

static lpcoll_result run_phase(struct lp_exchange *exchange, enum lp_role role, uintptr_t received,
                               uintptr_t produced, uintptr_t stream)
{
    LP_TRY(check_turn(exchange, (int)role));
    struct lp_phase phase = {exchange->plan, exchange->calls, role, .reports = exchange->reports};
    phase.received = (const char *)received; /* NOLINT(performance-no-int-to-ptr) */
    phase.produced = (char *)produced;       /* NOLINT(performance-no-int-to-ptr) */
    lpcoll_result result = exchange->is_on_host ? run_on_host(&phase)
                                                : lp_gpu_run_phase(&exchange->gpu, &phase, stream);
    exchange->reports = phase.reports;
    exchange->phases_made += result == LPCOLL_SUCCESS;
    return share_failure(exchange, result);
}

lpcoll_result lp_exchange_encode(struct lp_exchange *exchange, uintptr_t chunks_out,
                                 uintptr_t stream)
{
    LP_TRY(check_buffer(chunks_out, exchange->plan->sizes.send_bytes > 0, "what it sends"));
    return run_phase(exchange, LP_PARTIAL, 0, chunks_out, stream);
}

lpcoll_result lp_exchange_reduce(struct lp_exchange *exchange, uintptr_t chunks_in, uintptr_t row,
                                 uintptr_t stream)
{
    const struct lp_plan *plan = exchange->plan;
    LP_TRY(check_buffer(chunks_in, plan->sizes.chunk_bytes[plan->exchanger->rank] > 0,
                        "what it has received"));
    LP_TRY(check_buffer(row, plan->sizes.row_bytes > 0, "its row"));
    return run_phase(exchange, LP_RESULT, chunks_in, row, stream);
}

lpcoll_result lp_exchange_decode(struct lp_exchange *exchange, uintptr_t rows, uintptr_t stream)
{
    LP_TRY(check_buffer(rows, exchange->plan->sizes.gathers, "all ranks' rows"));
    LP_TRY(run_phase(exchange, LP_RELAY, rows, 0, stream));
    return exchange->is_on_host ? lp_exchange_test(exchange) : LPCOLL_SUCCESS;
}

/* ---- The outcome ---- */

static lpcoll_result collect_call(const struct lp_exchange *exchange, size_t index)
{
    const struct lp_planned_call *planned = &exchange->plan->calls[index];
    int rank = exchange->plan->exchanger->rank;
    int size = planned->call.spec.size;
    size_t end = planned->first_tile[planned->gathers ? size : rank + 1];
    double squared_error = 0;
    double squared_norm = 0;
    for (size_t i = planned->first_tile[planned->gathers ? 0 : rank]; i < end; i++) {
        const struct lp_job_report *report = &exchange->reports[i];
        if (report->malformed && report->culprit >= 0 && report->culprit < size)
            return lp_refuse_frame(report->culprit);
        if (report->malformed)
            return lp_fail(LPCOLL_ERROR_PEER, LP_NO_RANK, "a rank sent a malformed frame");
        squared_error += report->squared_error;
        squared_norm += report->squared_norm;
    }
    exchange->relative_errors[index] = lp_relative_error(squared_error, squared_norm);
    return LPCOLL_SUCCESS;
}

/* A tile's report has the sums of all ranks, so it counts for the shard's owner alone. */
static void measure_call(const struct lp_exchange *exchange, size_t index)
{
    const struct lp_call *call = &exchange->calls[index];
    const size_t *own = exchange->plan->calls[index].first_tile + exchange->plan->exchanger->rank;
    for (size_t i = own[0]; i < own[1]; i++) {
        const struct lp_segment *segment = exchange->plan->tiles[i].span.segment;
        const struct lp_job_report *report = &exchange->reports[i];
        struct lp_measures of_tile = {report->squared_input, report->sources_error,
                                      report->squared_error - report->sources_error,
                                      report->squared_norm};
        if (lp_is_measured(call, segment))
            lp_measures_add(&call->measures[segment->array], of_tile);
    }
}

static lpcoll_result collect(struct lp_exchange *exchange, bool waits)
{
    LP_TRY(check_turn(exchange, PHASES));
    if (exchange->is_collected)
        return LPCOLL_SUCCESS;
    struct lp_waiter waiter = exchange->plan->exchanger->waiter;
    if (!exchange->is_on_host)
        LP_TRY(lp_gpu_run_test(&exchange->gpu, waits ? &waiter : NULL));
    for (size_t i = 0; i < exchange->plan->call_count; i++)
        LP_TRY(collect_call(exchange, i));
    for (size_t i = 0; i < exchange->plan->call_count; i++)
        measure_call(exchange, i);
    release_reports(exchange);
    exchange->is_collected = true;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_exchange_test(struct lp_exchange *exchange)
{
    return share_failure(exchange, collect(exchange, false));
}

lpcoll_result lp_exchange_wait(struct lp_exchange *exchange, double *relative_errors,
                               struct lp_measures *measures)
{
    LP_TRY(share_failure(exchange, collect(exchange, true)));
    memcpy(relative_errors, exchange->relative_errors, exchange->plan->call_count * sizeof(double));
    memcpy(measures, exchange->measures, exchange->plan->signature.arrays * sizeof *measures);
    return LPCOLL_SUCCESS;
}
