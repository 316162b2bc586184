/* The transport between the ranks of one host, and its set-up. */
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"
#include "transport/shm/frames.h"
#include "transport/table.h"

_Static_assert(sizeof(struct lp_shm_address) <= LP_OFFER_BYTES, "an address fits in an offer");

static void shm_close(struct lp_transport *self)
{
    struct shm *shm = shm_of(self);
    /* A forked child has neither the mappings nor the descriptors. */
    if (shm->fork_generation == lp_fork_generation()) {
        lp_shm_unpin(self);
        for (int i = 0; i < shm->local_size; i++) {
            lp_shm_handshake_close(&shm->peers[i].handshake);
            lp_shm_region_close(&shm->peers[i].region);
        }
        lp_shm_region_close(&shm->region);
    }
    free(shm->peers);
    free(shm->peer_of);
    free(shm);
}

static lpcoll_result find_peers(struct shm *shm, const struct lp_transport_config *config)
{
    int host = config->host_of[config->rank];
    size_t count = 0;
    for (int rank = 0; rank < config->size; rank++)
        count += config->host_of[rank] == host;
    shm->peers = lp_allocate(count, sizeof(struct peer));
    shm->peer_of = lp_allocate((size_t)config->size, sizeof(struct peer *));
    if (!shm->peers || !shm->peer_of)
        return LPCOLL_ERROR_SYSTEM;

    for (int rank = 0; rank < config->size; rank++) {
        if (config->host_of[rank] != host)
            continue;
        if (rank == config->rank)
            shm->local_rank = shm->local_size;
        shm->peer_of[rank] = &shm->peers[shm->local_size++];
        shm->peer_of[rank]->rank = rank;
        lp_shm_handshake_init(&shm->peer_of[rank]->handshake);
    }
    return LPCOLL_SUCCESS;
}

static lpcoll_result shm_open_transport(const struct lp_transport_config *config,
                                        struct lp_transport **self)
{
    struct shm *shm = lp_allocate(1, sizeof *shm);
    if (!shm)
        return LPCOLL_ERROR_SYSTEM;
    shm->base.ops = &lp_transport_shm;
    shm->fork_generation = lp_fork_generation();
    shm->independent_peers = config->independent_peers;
    shm->cma = config->cma;
    shm->pages.count = LP_POOL_PAGES;
    lpcoll_result result = find_peers(shm, config);
    if (result == LPCOLL_SUCCESS &&
        getrandom(&shm->cookie, sizeof shm->cookie, 0) != sizeof shm->cookie)
        result = lp_fail_errno("cannot get random bytes");
    if (result == LPCOLL_SUCCESS && shm->local_size > 1)
        result =
            lp_shm_region_create(region_bytes(shm), layout_bytes(shm->local_size), &shm->region);
    if (result == LPCOLL_SUCCESS)
        *self = &shm->base;
    else
        shm_close(&shm->base);
    return result;
}

/* The lower rank, since it is mostly the second to offer, and so listens only for a moment. */
static bool listens_for(const struct shm *shm, const struct peer *peer)
{
    return shm->local_rank < peer - shm->peers;
}

static lpcoll_result shm_offer(struct lp_transport *self, int rank,
                               const struct lp_pair_socket *socket, struct lp_offer *mine)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    if (!peer)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "the ranks are on different hosts");
    if (!listens_for(shm, peer))
        return LPCOLL_SUCCESS;
    lpcoll_result result = lp_shm_handshake_listen(&peer->handshake, socket->same_stack);
    if (result == LPCOLL_SUCCESS)
        memcpy(mine->bytes, &peer->handshake.address, sizeof peer->handshake.address);
    else
        lp_shm_handshake_close(&peer->handshake);
    return result;
}

static lpcoll_result shm_connect(struct lp_transport *self, int rank, const struct lp_offer *theirs)
{
    struct shm *shm = shm_of(self);
    struct peer *peer = shm->peer_of[rank];
    struct lp_shm_handshake *handshake = &peer->handshake;
    if (!listens_for(shm, peer)) {
        memcpy(&handshake->address, theirs->bytes, sizeof handshake->address);
        handshake->address.name.text[sizeof handshake->address.name.text - 1] = '\0';
    }
    LP_TRY(lp_shm_handshake_advance(handshake, &shm->region.files));
    LP_TRY(lp_shm_region_attach(shm->region.bytes, &handshake->theirs, &peer->region));
    peer->pid = shm->cma == LP_CMA_NEVER ? 0 : lp_shm_socket_peer_pid(handshake->fd);
    lp_shm_handshake_close(handshake);
    peer->out = &layout_of(&shm->region)->channels[peer - shm->peers];
    peer->in = &layout_of(&peer->region)->channels[shm->local_rank];
    return LPCOLL_SUCCESS;
}

static struct pollfd shm_arm_connect(struct lp_transport *self, int rank)
{
    return lp_shm_handshake_event(&shm_of(self)->peer_of[rank]->handshake);
}

static void shm_withdraw(struct lp_transport *self, int rank)
{
    struct peer *peer = shm_of(self)->peer_of[rank];
    lp_shm_take_back(shm_of(self), peer);
    lp_shm_handshake_close(&peer->handshake);
    lp_shm_region_close(&peer->region);
    peer->in = NULL;
}

static void shm_describe(FILE *report)
{
    struct lp_shm_region region;
    if (lp_shm_region_create(layout_bytes(2), layout_bytes(2), &region) != LPCOLL_SUCCESS) {
        fprintf(report, "unavailable: %s\n", lpcoll_last_error());
        return;
    }
    lp_shm_region_close(&region);
    fprintf(report,
            "available: %d KiB a rank, and %zu KiB for each rank on its host; not in /dev/shm\n",
            LP_POOL_BYTES / 1024, sizeof(struct channel) / 1024);
}

const struct lp_transport_ops lp_transport_shm = {
    .name = "shm",
    .open = shm_open_transport,
    .offer = shm_offer,
    .connect = shm_connect,
    .arm_connect = shm_arm_connect,
    .withdraw = shm_withdraw,
    .close = shm_close,
    .acquire = lp_shm_acquire,
    .commit = lp_shm_commit,
    .commit_iovec = lp_shm_commit_iovec,
    .taken_ahead = lp_shm_taken_ahead,
    .defer = lp_shm_defer,
    .commit_deferred = lp_shm_commit_deferred,
    .unpin = lp_shm_unpin,
    .receive = lp_shm_receive,
    .release = lp_shm_release,
    .peek = lp_shm_peek,
    .receive_into = lp_shm_receive_into,
    .progress = lp_shm_progress,
    .is_drained = lp_shm_is_drained,
    .arm_receive = lp_shm_arm_receive,
    .arm_send = lp_shm_arm_send,
    .disarm = lp_shm_disarm,
    .describe = shm_describe,
};
