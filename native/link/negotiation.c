#include "link/negotiation.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "base/clock.h"
#include "control/wait.h"

static const double probe_seconds = 10.0;

/* ---- This end's part in a round ---- */

static void begin_round(struct lp_negotiation *negotiation, enum lp_negotiation_state round)
{
    negotiation->state = round;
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

static lpcoll_result offer(struct lp_negotiation *negotiation, int kind)
{
    begin_round(negotiation, LP_NEGOTIATION_OFFER);
    negotiation->kind = kind;
    struct lp_transport *transport = NULL;
    LP_TRY(lp_transport_set_get(negotiation->transports, kind, &transport));
    if (transport && transport->ops->offer(transport, negotiation->peer, &negotiation->socket,
                                           &negotiation->mine.offer) == LPCOLL_SUCCESS)
        negotiation->transport = transport;
    else
        refuse(negotiation);
    return LPCOLL_SUCCESS;
}

void lp_negotiation_withdraw(struct lp_negotiation *negotiation)
{
    if (negotiation->transport && negotiation->transport->ops->withdraw)
        negotiation->transport->ops->withdraw(negotiation->transport, negotiation->peer);
    negotiation->transport = NULL;
}

static void take_offer(struct lp_negotiation *negotiation)
{
    begin_round(negotiation, LP_NEGOTIATION_CONNECT);
    if (negotiation->transport->ops->connect(negotiation->transport, negotiation->peer,
                                             &negotiation->theirs.offer) != LPCOLL_SUCCESS)
        refuse(negotiation);
}

static void begin_probe(struct lp_negotiation *negotiation)
{
    begin_round(negotiation, LP_NEGOTIATION_PROBE);
    negotiation->probing = true;
    negotiation->probe_sent = false;
    negotiation->probe_deadline = lp_now() + probe_seconds;
}

/* One frame each way. */
static lpcoll_result swap_test_frames(struct lp_negotiation *negotiation)
{
    struct lp_transport *transport = negotiation->transport;
    if (!negotiation->probe_sent) {
        void *mine = NULL;
        LP_TRY(transport->ops->acquire(transport, negotiation->peer, 1, &mine));
        *(char *)mine = 0;
        LP_TRY(transport->ops->commit(transport, negotiation->peer, 1));
        negotiation->probe_sent = true;
    }
    const void *theirs = NULL;
    size_t bytes = 0;
    LP_TRY(transport->ops->receive(transport, negotiation->peer, &theirs, &bytes));
    return transport->ops->release(transport, negotiation->peer);
}

static void probe(struct lp_negotiation *negotiation)
{
    lpcoll_result result = is_refused(negotiation) ? LPCOLL_SUCCESS : swap_test_frames(negotiation);
    if (result == LPCOLL_PENDING && lp_now() > negotiation->probe_deadline)
        result = lp_fail(LPCOLL_ERROR_PEER, negotiation->peer,
                         "a test frame did not get through in %g s", probe_seconds);
    if (result > LPCOLL_PENDING)
        refuse(negotiation);
    negotiation->probing = result == LPCOLL_PENDING;
}

/* ---- Reports; these two return false if the peer has gone ---- */

static bool send_report(struct lp_negotiation *negotiation)
{
    if (negotiation->probing || negotiation->sent == sizeof negotiation->mine)
        return true;
    ssize_t sent = send(negotiation->socket.fd, (char *)&negotiation->mine + negotiation->sent,
                        sizeof negotiation->mine - negotiation->sent, MSG_NOSIGNAL);
    negotiation->sent += sent > 0 ? (size_t)sent : 0;
    return sent >= 0 || errno == EAGAIN;
}

/* Never reads past the report, since the peer's first frames may follow the last. */
static bool receive_report(struct lp_negotiation *negotiation)
{
    if (negotiation->received == sizeof negotiation->theirs)
        return true;
    ssize_t got = recv(negotiation->socket.fd, (char *)&negotiation->theirs + negotiation->received,
                       sizeof negotiation->theirs - negotiation->received, 0);
    negotiation->received += got > 0 ? (size_t)got : 0;
    negotiation->theirs.refusal[sizeof negotiation->theirs.refusal - 1] = '\0';
    return got > 0 || (got < 0 && errno == EAGAIN);
}

/* ---- From round to round ---- */

static lpcoll_result pass_over(struct lp_negotiation *negotiation)
{
    int rank = negotiation->peers->rank;
    int refuser = negotiation->mine.refusal[0] ? rank : negotiation->peer;
    const char *reason = refuser == rank ? negotiation->mine.refusal : negotiation->theirs.refusal;
    const char *host = negotiation->peers->info[refuser].host_name;
    const char *name = lp_transports[negotiation->kind]->name;
    lp_negotiation_withdraw(negotiation);
    if (negotiation->peers->transport_kind != LP_ANY_TRANSPORT ||
        negotiation->kind == LP_TRANSPORT_COUNT - 1) {
        LP_TRY(lp_rule_out_loss(negotiation->monitor));
        return lp_fail(LPCOLL_ERROR_SYSTEM, refuser,
                       "transport %s cannot connect ranks %d and %d; rank %d on %s says: %s", name,
                       rank, negotiation->peer, refuser, host, reason);
    }

    char **notes = negotiation->passed_over;
    char *longer = NULL;
    if (asprintf(&longer, "%snot %s (rank %d on %s): %s\n", *notes ? *notes : "", name, refuser,
                 host, reason) < 0)
        return lp_fail_errno("cannot note why %s was passed over", name);
    free(*notes);
    *notes = longer;
    return offer(negotiation, negotiation->kind + 1);
}

static lpcoll_result settle_round(struct lp_negotiation *negotiation)
{
    if (is_refused(negotiation))
        return pass_over(negotiation);
    if (negotiation->state == LP_NEGOTIATION_OFFER)
        take_offer(negotiation);
    else if (negotiation->state == LP_NEGOTIATION_CONNECT &&
             lp_transports[negotiation->kind]->needs_probe)
        begin_probe(negotiation);
    else
        negotiation->state = LP_NEGOTIATION_AGREED;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_negotiation_begin(struct lp_negotiation *negotiation, int fd)
{
    const struct lp_peers *peers = negotiation->peers;
    const struct lp_address *local =
        lp_addresses_find_socket(&peers->info[peers->rank].addresses, fd);
    negotiation->socket = (struct lp_pair_socket){
        .fd = fd,
        .infiniband = local && (local->flags & LP_INFINIBAND),
        .same_stack = peers->info[peers->rank].stack == peers->info[negotiation->peer].stack,
    };
    LP_TRY(
        offer(negotiation, peers->transport_kind == LP_ANY_TRANSPORT ? 0 : peers->transport_kind));
    if (!send_report(negotiation))
        negotiation->state = LP_NEGOTIATION_PEER_GONE;
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_negotiation_advance(struct lp_negotiation *negotiation, bool *progressed)
{
    bool alive = receive_report(negotiation);
    if (negotiation->probing)
        probe(negotiation);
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
    struct lp_transport *transport = negotiation->transport;
    short awaited = negotiation->received < sizeof negotiation->theirs ? POLLIN : 0;
    if (negotiation->probing)
        LP_TRY(transport->ops->arm_receive(transport, negotiation->peer, &events[(*count)++]));
    else if (negotiation->sent < sizeof negotiation->mine)
        awaited |= POLLOUT;
    if (awaited)
        events[(*count)++] = (struct pollfd){negotiation->socket.fd, awaited, 0};
    return LPCOLL_SUCCESS;
}
