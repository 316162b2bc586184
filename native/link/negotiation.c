#include "link/negotiation.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "base/stream.h"
#include "control/wait.h"
#include "link/interfaces.h"

static const struct lp_transport_ops *ops_of(const struct lp_negotiation *negotiation)
{
    return lp_transports[negotiation->kind];
}

static const union lp_peer_info *own_info(const struct lp_negotiation *negotiation)
{
    return &negotiation->peers->info[negotiation->peers->rank];
}

static enum lp_end own_end(const struct lp_negotiation *negotiation)
{
    return negotiation->peers->rank < negotiation->connection.peer ? LP_LOWER_RANK : LP_HIGHER_RANK;
}

/* ---- Reports ---- */

static void begin_round(struct lp_negotiation *negotiation, enum lp_negotiation_state round)
{
    negotiation->state = round;
    negotiation->working = false;
    negotiation->sent = negotiation->received = 0;
    memset(&negotiation->mine, 0, sizeof negotiation->mine);
}

static void refuse(struct lp_negotiation *negotiation)
{
    memcpy(negotiation->mine.refusal, lpcoll_last_error(), sizeof negotiation->mine.refusal - 1);
}

static bool is_refused(const struct lp_negotiation *negotiation)
{
    return negotiation->mine.refusal[0] ||
           (negotiation->received == sizeof negotiation->theirs && negotiation->theirs.refusal[0]);
}

/* This and the next return false if the peer has gone. */
static bool send_report(struct lp_negotiation *negotiation)
{
    if (negotiation->working || negotiation->sent == sizeof negotiation->mine)
        return true;
    ssize_t sent =
        lp_stream_send(negotiation->socket.fd, (char *)&negotiation->mine + negotiation->sent,
                       sizeof negotiation->mine - negotiation->sent);
    negotiation->sent += sent > 0 ? (size_t)sent : 0;
    return sent >= 0 || errno == EAGAIN;
}

/* Never reads past the report, since the peer's first frames may follow the last. */
static bool receive_report(struct lp_negotiation *negotiation)
{
    if (negotiation->received == sizeof negotiation->theirs)
        return true;
    ssize_t got = lp_stream_receive(negotiation->socket.fd,
                                    (char *)&negotiation->theirs + negotiation->received,
                                    sizeof negotiation->theirs - negotiation->received);
    negotiation->received += got > 0 ? (size_t)got : 0;
    negotiation->theirs.refusal[sizeof negotiation->theirs.refusal - 1] = '\0';
    return got > 0 || (got < 0 && errno == EAGAIN);
}

/* ---- This end's part in a round ---- */

static void work_on_trial(struct lp_negotiation *negotiation)
{
    lpcoll_result result =
        is_refused(negotiation) ? LPCOLL_SUCCESS : lp_trial_advance(&negotiation->trial);
    if (result > LPCOLL_PENDING)
        refuse(negotiation);
    negotiation->working = result == LPCOLL_PENDING;
    negotiation->mine.offer = negotiation->trial.mine;
}

static lpcoll_result begin_trial(struct lp_negotiation *negotiation)
{
    const struct lp_pairing *pairing = &negotiation->pairing;
    const struct lp_path_pair *pair = lp_pairing_next(pairing);
    enum lp_end end = own_end(negotiation);
    struct lp_trial *trial = &negotiation->trial;
    *trial = (struct lp_trial){
        .peers = negotiation->peers,
        .monitor = negotiation->monitor,
        .connection = negotiation->connection,
        .socket = negotiation->socket,
        .rail.mine = pairing->ends[end].paths.at[pair->at[end]],
        .rail.theirs = pairing->ends[!end].paths.at[pair->at[!end]],
        .is_matched = pairing->tried < pairing->parallel,
        .is_last_chance = lp_pairing_is_last_chance(pairing),
    };
    trial->connection.rail = ops_of(negotiation)->sends_on_socket ? pairing->tried : 0;
    lp_trial_begin(trial);

    begin_round(negotiation, LP_NEGOTIATION_TRIAL);
    /* Peers that share a host each choose other paths, so this rank may come to open all. */
    const struct lp_path_list *mine = &pairing->ends[end];
    int paths = pairing->ends[LP_LOWER_RANK].sharers > 1 ? LP_MIN(mine->paths.count, mine->most)
                                                         : pairing->wanted;
    LP_TRY(lp_transport_set_get(negotiation->transports, negotiation->kind, pair->at[end], paths,
                                &trial->rail.transport));
    if (!trial->rail.transport)
        refuse(negotiation);
    work_on_trial(negotiation);
    return LPCOLL_SUCCESS;
}

/* A host's ranks divide its cards among them, if there are other hosts to reach. */
static void find_share(const struct lp_negotiation *negotiation, struct lp_path_list *list)
{
    const struct lp_transport_config *config = &negotiation->transports->config;
    int host = config->host_of[config->rank];
    int neighbours = 0;
    int place = 0;
    for (int rank = 0; rank < config->size; rank++) {
        neighbours += config->host_of[rank] == host;
        place += rank < config->rank && config->host_of[rank] == host;
    }
    if (neighbours < config->size) {
        list->sharers = neighbours;
        list->place = place;
    }
}

static lpcoll_result list_cards(struct lp_negotiation *negotiation, struct lp_path_list *list)
{
    const struct lp_paths *paths = NULL;
    LP_TRY(lp_transport_set_paths(negotiation->transports, negotiation->kind, &paths));
    if (!paths) {
        refuse(negotiation);
        return LPCOLL_SUCCESS;
    }
    list->paths = *paths;
    find_share(negotiation, list);
    if (!ops_of(negotiation)->most_rails)
        return LPCOLL_SUCCESS;
    uint32_t open = 0; /* these have taken their part of the limit already */
    for (int path = 0; path < paths->count; path++)
        open |=
            (uint32_t)(negotiation->transports->slots[negotiation->kind][path].transport != NULL)
            << path;
    list->most =
        LP_MAX(ops_of(negotiation)->most_rails(negotiation->peers->size), __builtin_popcount(open));
    lp_path_list_limit(list, open);
    return LPCOLL_SUCCESS;
}

static lpcoll_result begin_kind(struct lp_negotiation *negotiation, int kind)
{
    negotiation->kind = kind;
    negotiation->first_refusal.code = LPCOLL_SUCCESS;
    begin_round(negotiation, LP_NEGOTIATION_PATHS);
    const union lp_peer_info *mine = own_info(negotiation);
    struct lp_path_list *list = &negotiation->mine.paths;
    *list = (struct lp_path_list){.asked = mine->rails, .most = LP_MOST_RAILS, .sharers = 1};
    if (lp_transport_check_key(kind, &negotiation->peers->key) != LPCOLL_SUCCESS) {
        refuse(negotiation);
        return LPCOLL_SUCCESS;
    }
    if (ops_of(negotiation)->list_paths)
        return list_cards(negotiation, list);

    bool on_socket = ops_of(negotiation)->sends_on_socket;
    bool stripes = on_socket && mine->stripes_sockets &&
                   negotiation->peers->info[negotiation->connection.peer].stripes_sockets;
    const struct lp_address *used =
        on_socket ? lp_addresses_find_socket(&mine->addresses, negotiation->socket.fd) : NULL;
    lp_interface_paths(&mine->addresses, used, stripes, &list->paths);
    if (stripes)
        return LPCOLL_SUCCESS;
    /* With one path at each end there is nothing to swap. */
    negotiation->pairing.ends[LP_LOWER_RANK] = negotiation->pairing.ends[LP_HIGHER_RANK] = *list;
    lp_pairing_plan(&negotiation->pairing);
    return begin_trial(negotiation);
}

void lp_negotiation_withdraw(struct lp_negotiation *negotiation)
{
    lp_trial_withdraw(&negotiation->trial);
    for (int i = 0; i < negotiation->pairing.rails; i++) {
        struct lp_transport *transport = negotiation->rails[i].transport;
        if (transport->ops->withdraw)
            transport->ops->withdraw(transport, negotiation->connection.peer);
    }
    negotiation->pairing.rails = 0;
}

/* ---- Refusals ---- */

static lpcoll_result add_line(char **text, const char *subject, const struct lp_peers *peers,
                              const struct lp_error *refusal)
{
    char *longer = NULL;
    if (asprintf(&longer, "%snot %s (rank %d on %s): %s\n", *text ? *text : "", subject,
                 refusal->rank, peers->info[refusal->rank].host_name, refusal->message) < 0)
        return lp_fail_errno("cannot note why %s was passed over", subject);
    free(*text);
    *text = longer;
    return LPCOLL_SUCCESS;
}

static lpcoll_result note_refusal(struct lp_negotiation *negotiation)
{
    bool is_own = negotiation->mine.refusal[0];
    struct lp_error refusal = {.code = LPCOLL_ERROR_SYSTEM};
    refusal.rank = is_own ? negotiation->peers->rank : negotiation->connection.peer;
    snprintf(refusal.message, sizeof refusal.message, "%s",
             is_own ? negotiation->mine.refusal : negotiation->theirs.refusal);
    if (negotiation->first_refusal.code == LPCOLL_SUCCESS)
        negotiation->first_refusal = refusal;
    if (negotiation->state != LP_NEGOTIATION_TRIAL)
        return LPCOLL_SUCCESS;
    const struct lp_rail *rail = &negotiation->trial.rail;
    char paths[2 * sizeof rail->mine.name + sizeof " to "];
    snprintf(paths, sizeof paths, "%s to %s", rail->mine.name, rail->theirs.name);
    return add_line(&negotiation->notes->failed_rails, paths, negotiation->peers, &refusal);
}

static lpcoll_result pass_over(struct lp_negotiation *negotiation)
{
    const struct lp_peers *peers = negotiation->peers;
    const struct lp_error *refusal = &negotiation->first_refusal;
    const char *name = ops_of(negotiation)->name;
    if (peers->transport_kind != LP_ANY_TRANSPORT || negotiation->kind == LP_TRANSPORT_COUNT - 1) {
        LP_TRY(lp_rule_out_loss(negotiation->monitor));
        return lp_fail(LPCOLL_ERROR_SYSTEM, refusal->rank,
                       "transport %s cannot connect ranks %d and %d; rank %d on %s says: %s", name,
                       peers->rank, negotiation->connection.peer, refusal->rank,
                       peers->info[refusal->rank].host_name, refusal->message);
    }
    struct lp_link_notes *notes = negotiation->notes;
    free(notes->failed_rails);
    notes->failed_rails = NULL;
    notes->passed_kinds |= 1U << negotiation->kind;
    LP_TRY(add_line(&notes->passed_over, name, peers, refusal));
    return begin_kind(negotiation, negotiation->kind + 1);
}

/* ---- From round to round ---- */

static lpcoll_result take_paths(struct lp_negotiation *negotiation)
{
    struct lp_path_list *theirs = &negotiation->theirs.paths;
    int peer = negotiation->connection.peer;
    if (theirs->paths.count < 1 || theirs->paths.count > LP_MOST_RAILS || theirs->asked < 0 ||
        theirs->most < 1 || theirs->place < 0 || theirs->place >= theirs->sharers ||
        theirs->sharers > LPCOLL_MAX_RANKS)
        return lp_fail(LPCOLL_ERROR_PEER, peer, "rank %d sent an impossible list of paths", peer);
    for (int i = 0; i < theirs->paths.count; i++)
        theirs->paths.at[i].name[sizeof theirs->paths.at[i].name - 1] = '\0';
    negotiation->pairing.ends[own_end(negotiation)] = negotiation->mine.paths;
    negotiation->pairing.ends[!own_end(negotiation)] = *theirs;
    lp_pairing_plan(&negotiation->pairing);
    return begin_trial(negotiation);
}

static lpcoll_result end_trial(struct lp_negotiation *negotiation, bool worked)
{
    struct lp_pairing *pairing = &negotiation->pairing;
    if (worked) {
        negotiation->rails[pairing->rails] = negotiation->trial.rail;
    } else {
        lp_trial_withdraw(&negotiation->trial);
        lp_transport_set_put(negotiation->transports, negotiation->trial.rail.transport);
        negotiation->trial.rail.transport = NULL;
    }
    negotiation->trial.offered = false;
    lp_pairing_record(pairing, worked);
    /* Further sockets are of no use to a transport that refuses the first. */
    if (pairing->rails == 0 && (ops_of(negotiation)->sends_on_socket || !lp_pairing_next(pairing)))
        return pass_over(negotiation);
    if (lp_pairing_next(pairing))
        return begin_trial(negotiation);
    negotiation->notes->planned_rails = LP_MIN(pairing->wanted, pairing->parallel);
    negotiation->state = LP_NEGOTIATION_AGREED;
    return LPCOLL_SUCCESS;
}

static lpcoll_result settle_round(struct lp_negotiation *negotiation)
{
    bool refused = is_refused(negotiation);
    if (refused)
        LP_TRY(note_refusal(negotiation));
    if (negotiation->state == LP_NEGOTIATION_PATHS)
        return refused ? pass_over(negotiation) : take_paths(negotiation);
    if (refused)
        return end_trial(negotiation, false);
    lp_trial_next_stage(&negotiation->trial, &negotiation->theirs.offer);
    if (negotiation->trial.stage == LP_TRIAL_PASSED)
        return end_trial(negotiation, true);
    begin_round(negotiation, LP_NEGOTIATION_TRIAL);
    work_on_trial(negotiation);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_negotiation_begin(struct lp_negotiation *negotiation, int fd)
{
    const struct lp_peers *peers = negotiation->peers;
    const union lp_peer_info *mine = own_info(negotiation);
    const struct lp_address *local = lp_addresses_find_socket(&mine->addresses, fd);
    negotiation->socket = (struct lp_pair_socket){
        .fd = fd,
        .infiniband = local && (local->flags & LP_INFINIBAND),
        .same_stack = mine->stack == peers->info[negotiation->connection.peer].stack,
    };
    int first = peers->transport_kind == LP_ANY_TRANSPORT ? 0 : peers->transport_kind;
    LP_TRY(begin_kind(negotiation, first));
    if (!send_report(negotiation))
        negotiation->state = LP_NEGOTIATION_PEER_GONE;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_negotiation_advance(struct lp_negotiation *negotiation, bool *progressed)
{
    bool alive = receive_report(negotiation);
    if (negotiation->working)
        work_on_trial(negotiation);
    alive &= send_report(negotiation);
    if (negotiation->sent == sizeof negotiation->mine &&
        negotiation->received == sizeof negotiation->theirs) {
        *progressed = true;
        LP_TRY(settle_round(negotiation));
        alive &= send_report(negotiation); /* that of the next round, if there is one */
    }
    if (!alive)
        negotiation->state = LP_NEGOTIATION_PEER_GONE;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_negotiation_arm(const struct lp_negotiation *negotiation, struct pollfd *events,
                                 size_t *count)
{
    short awaited = negotiation->received < sizeof negotiation->theirs ? POLLIN : 0;
    if (negotiation->working)
        LP_TRY(lp_trial_arm(&negotiation->trial, &events[(*count)++]));
    else if (negotiation->sent < sizeof negotiation->mine)
        awaited |= POLLOUT;
    if (awaited)
        events[(*count)++] = (struct pollfd){negotiation->socket.fd, awaited, 0};
    return LPCOLL_SUCCESS;
}
