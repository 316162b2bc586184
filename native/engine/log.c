#include "engine/log.h"

#include <inttypes.h>
#include <netdb.h>
#include <stdatomic.h>
#include <string.h>

#include "base/log.h"

void lp_log_addresses(const struct lp_engine_log *log)
{
    const struct lp_peers *peers = log->peers;
    const union lp_peer_info *info = &peers->info[log->peers->rank];
    char list[LP_MAX_ADDRESSES * (LP_ADDRESS_TEXT_BYTES + 1)] = " none";
    char *end = list;
    for (uint32_t i = 0; i < info->addresses.count; i++) {
        *end++ = ' ';
        lp_address_format(&info->addresses.at[i], end);
        end += strlen(end);
    }
    lp_log(log->options, LPCOLL_LOG_INFO, "rank %d of %d on %s announces these addresses:%s",
           log->peers->rank, peers->size, info->host_name, list);
}

void lp_log_threads(const struct lp_engine_log *log, int threads)
{
    if (log->options->threads == 0)
        lp_log(log->options, LPCOLL_LOG_INFO, "rank %d takes %d of its %d processors for threads",
               log->peers->rank, threads, lp_peers_own_cpus(log->peers));
    else if (threads < log->options->threads)
        lp_log(
            log->options, log->peers->rank == 0 ? LPCOLL_LOG_WARNING : LPCOLL_LOG_INFO,
            "threads is %d, but rank %d may run on only %d of the processors; to give it more, use "
            "mpirun --bind-to none or srun --cpus-per-task",
            log->options->threads, log->peers->rank, threads);
}

void lp_log_slow_codec(const struct lp_engine_log *log, const struct lp_signature *signature,
                       const struct lp_slowness *slowness, int threads, bool between_hosts)
{
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&has_warned))
        return;
    char advice[256] = "Within one host a codec saves nothing: use the codec \"exact\"";
    int needed = lp_slowness_threads_needed(slowness, threads);
    int own = lp_peers_own_cpus(log->peers);
    if (between_hosts && needed <= own)
        snprintf(advice, sizeof advice, "Set threads=%d (LPCOLL_THREADS=%d)", needed, needed);
    else if (between_hosts)
        snprintf(advice, sizeof advice,
                 "It needs threads=%d, and this rank has %d of the processors to itself: give it "
                 "more (mpirun --bind-to none, srun --cpus-per-task), or use the codec \"exact\"",
                 needed, own);
    char call[256];
    lp_signature_describe(signature, call, sizeof call);
    lp_log(log->options, LPCOLL_LOG_WARNING,
           "the codec is slowing this job down. In calls like %s, rank %d computes for %.1f ms on "
           "%d thread%s, and the link would carry the exact values in about %.1f ms. %s.",
           call, log->peers->rank, 1e3 * slowness->total.busy / slowness->calls, threads,
           threads == 1 ? "" : "s", 1e3 * slowness->total.exact / slowness->calls, advice);
}

void lp_log_wrong_base(struct lp_engine_log *log, const struct lp_signature *signature,
                       size_t arrays)
{
    lp_log(log->options, log->wrong_base ? LPCOLL_LOG_INFO : LPCOLL_LOG_WARNING,
           "in call %" PRIu64
           ", a broadcast, the base of rank %d is not the root's in %zu of %" PRIu64
           " arrays, so those travel whole",
           signature->call, log->peers->rank, arrays, signature->arrays);
    log->wrong_base = true;
}

static int without_last_newline(const char *lines)
{
    return (int)strlen(lines) - (*lines != '\0');
}

static void log_link(const struct lp_engine_log *log, const struct lp_links *links, int peer,
                     lpcoll_log_level level)
{
    const struct lp_link *link = &links->to[peer];
    struct sockaddr_storage remote;
    socklen_t length = sizeof remote;
    char address[NI_MAXHOST] = "an unknown address";
    if (getpeername(link->fd, (struct sockaddr *)&remote, &length) == 0)
        getnameinfo((struct sockaddr *)&remote, length, address, sizeof address, NULL, 0,
                    NI_NUMERICHOST);

    const char *why = link->notes.passed_over ? link->notes.passed_over : "";
    char rails[LP_RAILS_TEXT_BYTES];
    lp_link_describe_rails(link, rails);
    bool named = lp_transport_find(log->options->transport) != LP_ANY_TRANSPORT;
    lp_log(log->options, level, "rank %d reaches rank %d on %s (%s) over %s%s%s%s, %s%.*s",
           log->peers->rank, peer, log->peers->info[peer].host_name, address,
           lp_transport_names(link->kind), *rails ? " (" : "", rails, *rails ? ")" : "",
           named  ? "as asked"
           : *why ? "the best that works:\n"
                  : "the first choice",
           without_last_newline(why), why);
}

/* A host's ranks all meet the same trouble, in each of their communicators. */
static bool is_first_to_warn(const struct lp_engine_log *log, const struct lp_links *links,
                             atomic_flag *has_warned)
{
    const int *host_of = links->transports.config.host_of;
    for (int rank = 0; rank < log->peers->rank; rank++) {
        if (host_of[rank] == host_of[log->peers->rank])
            return false;
    }
    return !atomic_flag_test_and_set(has_warned);
}

static void warn_of_fallback(const struct lp_engine_log *log, const struct lp_links *links,
                             int peer)
{
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    const struct lp_link *link = &links->to[peer];
    const int *host_of = links->transports.config.host_of;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        const struct lp_transport_ops *ops = lp_transports[kind];
        if (link->notes.passed_kinds >> kind & 1 && host_of[peer] != host_of[log->peers->rank] &&
            ops->has_hardware && ops->has_hardware() && is_first_to_warn(log, links, &has_warned))
            lp_log(
                log->options, LPCOLL_LOG_WARNING,
                "this host has an active port for %s, but rank %d reaches rank %d on %s over %s, "
                "which is slower:\n%sTo use %s without this warning, ask for it as the transport.",
                ops->name, log->peers->rank, peer, log->peers->info[peer].host_name,
                lp_transport_names(link->kind), link->notes.passed_over,
                lp_transport_names(link->kind));
    }
}

static void warn_of_missing_rails(const struct lp_engine_log *log, const struct lp_links *links,
                                  int peer)
{
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    const struct lp_link *link = &links->to[peer];
    const int *host_of = links->transports.config.host_of;
    int theirs = log->peers->info[peer].rails;
    int asked = theirs > 0 ? LP_MIN((int)log->options->rails, theirs) : (int)log->options->rails;
    int wanted = LP_MAX(asked, link->notes.planned_rails);
    if (link->rail_count >= wanted || host_of[peer] == host_of[log->peers->rank] ||
        !is_first_to_warn(log, links, &has_warned))
        return;
    const char *why =
        link->notes.failed_rails
            ? link->notes.failed_rails
            : "the two have no more cards or interfaces in common, too little memory may be "
              "locked, or over TCP the peer sets neither rails nor a list of interfaces; see "
              "python -m lpcoll.info\n";
    lp_log(log->options, LPCOLL_LOG_WARNING,
           "rank %d reaches rank %d on %s over %d of %d rails:\n%.*s", log->peers->rank, peer,
           log->peers->info[peer].host_name, link->rail_count, wanted, without_last_newline(why),
           why);
}

static void log_totals(const struct lp_engine_log *log, const struct lp_links *links,
                       unsigned kinds)
{
    for (unsigned kind = 1; kind <= kinds; kind *= 2) {
        int peers = 0;
        for (int peer = 0; peer < links->size; peer++)
            peers += links->to[peer].kind == kind;
        if (kinds & kind)
            lp_log(log->options, LPCOLL_LOG_INFO, "rank %d reaches %d of its peers over %s",
                   log->peers->rank, peers, lp_transport_names(kind));
    }
}

void lp_log_links(struct lp_engine_log *log, const struct lp_links *links, const int *peers,
                  int count)
{
    unsigned kinds = 0;
    for (int i = 0; i < count; i++) {
        unsigned kind = links->to[peers[i]].kind;
        lpcoll_log_level level = log->link_kinds & kind ? LPCOLL_LOG_DEBUG : LPCOLL_LOG_INFO;
        if (level <= log->options->log_level)
            log_link(log, links, peers[i], level);
        warn_of_fallback(log, links, peers[i]);
        warn_of_missing_rails(log, links, peers[i]);
        log->link_kinds |= kind;
        kinds |= kind;
    }
    log_totals(log, links, kinds);
}

void lp_log_call(struct lp_engine_log *log, const struct lp_signature *signature)
{
    for (unsigned i = 0; i < LP_MIN(log->calls, LP_CALLS_LOGGED_KEPT); i++) {
        if (log->call_hashes[i] == signature->hash)
            return;
    }
    log->call_hashes[log->calls++ % LP_CALLS_LOGGED_KEPT] = signature->hash;
    char call[256];
    lp_signature_describe(signature, call, sizeof call);
    lp_log(log->options, LPCOLL_LOG_INFO, "rank %d, call %" PRIu64 ": %s", log->peers->rank,
           signature->call, call);
}
