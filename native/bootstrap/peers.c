#include "bootstrap/peers.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/text.h"
#include "base/tls.h"
#include "base/util.h"
#include "transport/table.h"

_Static_assert(sizeof(union lp_peer_info) == LP_PEER_INFO_BYTES, "its size may never change");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structs travel as they lie in memory");

/* Raise it with any change to what travels between ranks. */
enum { PROTOCOL = 5 };

static void identify_host(union lp_peer_info *info)
{
    gethostname(info->host_name, sizeof info->host_name - 1);
    char boot_id[64] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    bool has_boot_id = file && fgets(boot_id, sizeof boot_id, file);
    if (file)
        fclose(file);
    struct stat network = {0};
    stat("/proc/self/ns/net", &network);

    info->machine = lp_hash_text(0, has_boot_id ? boot_id : info->host_name);
    info->host = lp_hash_text(info->machine, info->host_name);
    info->stack = lp_hash(info->machine, network.st_ino);
}

static lpcoll_result write_info(struct lp_peers *peers, const lpcoll_options *options,
                                union lp_peer_info *info)
{
    memset(info, 0, sizeof *info);
    snprintf(info->version, sizeof info->version, "lpcoll %s, protocol %d", lpcoll_version(),
             PROTOCOL);
    lp_text_normalize(options->transport, info->transport, sizeof info->transport);
    info->rank = peers->rank;
    info->size = peers->size;
    identify_host(info);
    lp_cpus_find("", &info->cpus);
    info->threads = options->threads;
    info->rails = (int32_t)options->rails;
    uint64_t callers_mode = lp_float_mode_enter(); /* the ranks compare its very bits */
    lpcoll_result parsed = lp_network_parse(options->link, &info->network);
    lp_float_mode_leave(callers_mode);
    LP_TRY(parsed);

    struct lp_secret secrets[4];
    if (getrandom(secrets, sizeof secrets, 0) != sizeof secrets)
        return lp_fail_errno("cannot make the job's secret");
    info->name = secrets[0];
    info->answer = secrets[1];
    info->key = secrets[2];
    memcpy(&info->id, &secrets[3], sizeof info->id);

    LP_TRY(lp_tls_prepare(options->key, &peers->key));
    LP_TRY(lp_transport_check_key(peers->transport_kind, &peers->key));
    info->has_key = peers->key.is_set;

    /* A lone rank needs no network, but a mistaken option should not wait for the big run. */
    bool has_network_option = options->network_interface || options->advertise || options->ports;
    if (peers->size == 1 && !has_network_option && peers->fabric != LP_ONLY_INFINIBAND)
        return LPCOLL_SUCCESS;
    LP_TRY(lp_listeners_open(&peers->listeners, options, peers->fabric, &info->addresses));
    bool is_listed = info->addresses.at[info->addresses.count - 1].flags & LP_LISTED;
    info->stripes_sockets = info->rails == 0 ? is_listed : info->rails > 1;
    return LPCOLL_SUCCESS;
}

/* It covers all the info, so that whoever can write to a store cannot make one rank pass for
 * another. */
static lpcoll_result compute_check(const struct lp_key *key, union lp_peer_info info,
                                   struct lp_secret *check)
{
    memset(&info.key_check, 0, sizeof info.key_check);
    return key->is_set ? lp_key_check(key, &info, sizeof info, check) : LPCOLL_SUCCESS;
}

static lpcoll_result compare_keys(const struct lp_peers *peers, int rank)
{
    static const char advice[] = "give all ranks the same key= or LPCOLL_KEY";
    const union lp_peer_info *info = &peers->info[rank];
    if (info->has_key != peers->key.is_set)
        return lp_fail(LPCOLL_ERROR_MISMATCH, rank,
                       "ranks disagree on the key: rank %d has one, rank %d has none; %s",
                       info->has_key ? rank : peers->rank, info->has_key ? peers->rank : rank,
                       advice);
    if (!info->has_key)
        return LPCOLL_SUCCESS;
    struct lp_secret expected;
    LP_TRY(compute_check(&peers->key, *info, &expected));
    if (lp_secret_equals(&info->key_check, &expected))
        return LPCOLL_SUCCESS;
    return lp_fail(LPCOLL_ERROR_MISMATCH, rank,
                   "ranks disagree on the key: rank %d has another than rank %d; %s", rank,
                   peers->rank, advice);
}

static lpcoll_result check_info(const struct lp_peers *peers, const union lp_peer_info *mine,
                                int rank)
{
    union lp_peer_info *info = &peers->info[rank];
    info->version[sizeof info->version - 1] = '\0';
    info->transport[sizeof info->transport - 1] = '\0';
    info->host_name[sizeof info->host_name - 1] = '\0';
    info->problem[sizeof info->problem - 1] = '\0';
    info->addresses.count = LP_MIN(info->addresses.count, LP_MAX_ADDRESSES);

    if (strcmp(info->version, mine->version) != 0)
        return lp_fail(LPCOLL_ERROR_MISMATCH, rank,
                       "ranks disagree on the version: rank %d has %s, rank %d has %s", rank,
                       info->version, mine->rank, mine->version);
    if (info->rank != rank || info->size != mine->size)
        return lp_fail(
            LPCOLL_ERROR_MISMATCH, rank,
            "expected rank %d of %d, but found a process that calls itself rank %d of %d", rank,
            mine->size, info->rank, info->size);
    if (strcmp(info->transport, mine->transport) != 0)
        return lp_fail(LPCOLL_ERROR_MISMATCH, rank,
                       "ranks disagree on the transport: rank %d has %s, rank %d has %s", rank,
                       info->transport, mine->rank, mine->transport);
    if (info->problem[0])
        return lp_fail(LPCOLL_ERROR_PEER, rank, "rank %d on %s cannot join: %s", rank,
                       info->host_name, info->problem);
    const struct lp_network *theirs = &info->network;
    if (theirs->declared != mine->network.declared ||
        theirs->bits_per_second != mine->network.bits_per_second ||
        theirs->round_trip != mine->network.round_trip) {
        char links[2][64];
        lp_network_format(theirs, links[0], sizeof links[0]);
        lp_network_format(&mine->network, links[1], sizeof links[1]);
        return lp_fail(LPCOLL_ERROR_MISMATCH, rank,
                       "ranks disagree on the link: rank %d has %s, rank %d has %s", rank, links[0],
                       mine->rank, links[1]);
    }
    return compare_keys(peers, rank);
}

/* Whether every rank will reach this one over loopback. */
static bool needs_only_loopback(const struct lp_peers *peers)
{
    const union lp_peer_info *mine = &peers->info[peers->rank];
    for (int rank = 0; rank < peers->size; rank++) {
        if (peers->info[rank].stack != mine->stack)
            return false;
    }
    struct lp_addresses routes;
    lp_peers_routes(peers, peers->rank, &routes);
    return routes.count > 0 && (routes.at[0].flags & LP_LOOPBACK);
}

lpcoll_result lp_peers_exchange(struct lp_peers *peers, int rank, int size,
                                const lpcoll_options *options, lpcoll_allgather_fn allgather,
                                void *context)
{
    *peers = (struct lp_peers){.rank = rank, .size = size, .fabric = LP_PREFER_INFINIBAND};
    peers->transport_kind = lp_transport_find(options->transport);
    if (peers->transport_kind != LP_ANY_TRANSPORT)
        peers->fabric = lp_transports[peers->transport_kind]->fabric;
    peers->info = lp_allocate((size_t)size, sizeof *peers->info);
    if (!peers->info)
        return LPCOLL_ERROR_SYSTEM;

    union lp_peer_info mine;
    struct lp_error problem = {.code = LPCOLL_SUCCESS};
    if (write_info(peers, options, &mine) != LPCOLL_SUCCESS ||
        compute_check(&peers->key, mine, &mine.key_check) != LPCOLL_SUCCESS) {
        problem = *lp_error_last();
        memcpy(mine.problem, problem.message, sizeof mine.problem - 1);
    }
    peers->info[rank] = mine;
    bool gathered = size == 1 || allgather(context, &mine, peers->info, sizeof mine) == 0;
    if (problem.code != LPCOLL_SUCCESS)
        return lp_error_raise(&problem);
    if (!gathered)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "the all-gather callback failed");

    for (int peer = 0; peer < size; peer++)
        LP_TRY(check_info(peers, &mine, peer));
    if (size == 1)
        lp_listeners_close(&peers->listeners);
    else if (needs_only_loopback(peers))
        lp_listeners_keep_loopback(&peers->listeners);
    return LPCOLL_SUCCESS;
}

void lp_peers_free(struct lp_peers *peers)
{
    lp_listeners_close(&peers->listeners);
    lp_key_wipe(&peers->key);
    free(peers->info);
    peers->info = NULL;
}

void lp_peers_routes(const struct lp_peers *peers, int peer, struct lp_addresses *routes)
{
    const union lp_peer_info *mine = &peers->info[peers->rank];
    const union lp_peer_info *theirs = &peers->info[peer];
    lp_addresses_rank(&mine->addresses, &theirs->addresses, mine->stack == theirs->stack,
                      peers->fabric, routes);
}

double lp_peers_crowding(const struct lp_peers *peers)
{
    long here = 0;
    for (int rank = 0; rank < peers->size; rank++)
        here += peers->info[rank].machine == peers->info[peers->rank].machine;
    return (double)here / (double)sysconf(_SC_NPROCESSORS_ONLN);
}

int lp_peers_own_cpus(const struct lp_peers *peers)
{
    const union lp_peer_info *mine = &peers->info[peers->rank];
    struct lp_cpu_share share = {0};
    for (int rank = 0; rank < peers->size; rank++) {
        if (peers->info[rank].machine == mine->machine)
            lp_cpu_share_count(&share, &mine->cpus, &peers->info[rank].cpus);
    }
    return lp_cpu_share_remember(lp_cpu_share_own(&share, &mine->cpus));
}
