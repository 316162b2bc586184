#include "transport/verbs/card.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/util.h"
#include "transport/verbs/library.h"
#include "transport/verbs/memlock.h"

enum {
    /* Credits keep the receive queue from running dry; if it did, wait 0.64 ms, without limit. */
    NOT_READY_DELAY = 12,
    NOT_READY_RETRIES = 7,
    HOP_LIMIT = 255,
    PACKET_NUMBER_MASK = 0xffffff,
};

/* For a step that pins memory: the usual cause of its failure is the limit on that. */
static lpcoll_result fail_to_pin(const struct lp_verbs_card *card, const char *step)
{
    struct rlimit limit;
    bool short_of_memory = errno == ENOMEM || errno == EPERM || errno == EAGAIN;
    if (!short_of_memory || getrlimit(RLIMIT_MEMLOCK, &limit) != 0 ||
        limit.rlim_cur == RLIM_INFINITY)
        return lp_fail_errno("cannot %s on %s", step, card->choice.device);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "cannot %s on %s: the limit on locked memory is %llu KiB, and each communicator "
                   "of %d ranks needs %zu KiB of it; raise it with ulimit -l unlimited (Docker: "
                   "--ulimit memlock=-1; systemd and slurmd: LimitMEMLOCK=infinity; slurm.conf: "
                   "PropagateResourceLimitsExcept=MEMLOCK)",
                   step, card->choice.device, (unsigned long long)limit.rlim_cur / 1024,
                   card->sizes.peers + 1, (size_t)lp_divide_up(card->sizes.locked_bytes, 1024));
}

lpcoll_result lp_verbs_region_register(struct lp_verbs_card *card, struct lp_verbs_region *region,
                                       size_t bytes, int access)
{
    region->bytes = bytes;
    void *memory =
        mmap(NULL, region->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return lp_fail_errno("cannot map %zu bytes for verbs (see ulimit -v)", region->bytes);
    region->memory = memory;
    /* Copy-on-write after a fork would part this process from the pages that the card uses. */
    if (madvise(memory, region->bytes, MADV_DONTFORK) != 0)
        return lp_fail_errno("cannot keep registered memory from forked children");
    region->keys = lp_ibv_register(card->domain, memory, region->bytes, access);
    return region->keys ? LPCOLL_SUCCESS : fail_to_pin(card, "register memory");
}

void lp_verbs_region_free(struct lp_verbs_region *region)
{
    if (region->keys)
        lp_ibv.dereg_mr(region->keys);
    if (region->memory)
        munmap(region->memory, region->bytes);
    *region = (struct lp_verbs_region){0};
}

/* The completion queue has room for every work request, as an overrun would end all connections. */
static lpcoll_result create_buffers(struct lp_verbs_card *card, struct lp_verbs_sizes sizes)
{
    card->sizes = sizes;
    int entries = LP_MAX(sizes.peers, 1) * (sizes.send_requests + sizes.receive_requests);
    card->completions = lp_ibv.create_cq(card->context, entries, NULL, card->channel, 0);
    if (!card->completions)
        return fail_to_pin(card, "create a completion queue");
    LP_TRY(lp_verbs_region_register(card, &card->outgoing, sizes.pool_bytes,
                                    LP_IBV_ACCESS_LOCAL_WRITE));
    return lp_verbs_region_register(card, &card->incoming, sizes.incoming_bytes,
                                    LP_IBV_ACCESS_LOCAL_WRITE | LP_IBV_ACCESS_REMOTE_WRITE);
}

static void free_buffers(struct lp_verbs_card *card)
{
    lp_verbs_region_free(&card->incoming);
    lp_verbs_region_free(&card->outgoing);
    if (card->completions)
        lp_ibv.destroy_cq(card->completions);
    card->completions = NULL;
}

/* The smallest may still fit where a limit is hidden, as from root in a user namespace. */
static lpcoll_result create_largest_buffers(struct lp_verbs_card *card,
                                            const struct lp_transport_config *config,
                                            const struct lp_ibv_device_attr *limits)
{
    struct lp_verbs_sizes sizes =
        lp_verbs_sizes_for(config, card->choice.gigabits, limits, lp_memlock_available());
    if (!lp_verbs_sizes_fit(&sizes, limits))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s has too few queues for %d ranks",
                       card->choice.device, config->size);
    lpcoll_result result = create_buffers(card, sizes);
    if (result == LPCOLL_SUCCESS || sizes.slots == LP_VERBS_FEWEST_SLOTS)
        return result;
    free_buffers(card);
    return create_buffers(card, lp_verbs_sizes_with(sizes.peers, LP_VERBS_FEWEST_SLOTS));
}

lpcoll_result lp_verbs_card_open(struct lp_verbs_card *card,
                                 const struct lp_transport_config *config)
{
    LP_TRY(lp_verbs_choose_here(config->rail, &card->choice));
    const char *device = card->choice.device;
    LP_TRY(lp_verbs_device_open(device, &card->context));
    struct lp_ibv_device_attr limits = {0};
    errno = lp_ibv.query_device(card->context, &limits);
    if (errno != 0)
        return lp_fail_errno("cannot query %s", device);
    card->most_entries = LP_MIN(limits.max_sge, LP_VERBS_MOST_ENTRIES);
    LP_TRY(lp_verbs_retry_choose(&limits, &card->retry));

    card->domain = lp_ibv.alloc_pd(card->context);
    if (!card->domain)
        return lp_fail_errno("cannot create a protection domain on %s", device);
    card->channel = lp_ibv.create_comp_channel(card->context);
    if (!card->channel || fcntl(card->channel->fd, F_SETFL, O_NONBLOCK) != 0)
        return lp_fail_errno("cannot create a completion channel on %s", device);
    return create_largest_buffers(card, config, &limits);
}

void lp_verbs_card_close(struct lp_verbs_card *card)
{
    free_buffers(card);
    if (card->channel)
        lp_ibv.destroy_comp_channel(card->channel);
    if (card->domain)
        lp_ibv.dealloc_pd(card->domain);
    if (card->context)
        lp_ibv.close_device(card->context);
}

lpcoll_result lp_verbs_card_notify(struct lp_verbs_card *card)
{
    /* Old events would end the sleep at once, and unacknowledged ones would block destroy_cq. */
    struct lp_ibv_cq *queue = NULL;
    void *tag = NULL;
    while (lp_ibv.get_cq_event(card->channel, &queue, &tag) == 0)
        lp_ibv.ack_cq_events(queue, 1);
    errno = card->context->req_notify_cq(card->completions, false);
    if (errno != 0)
        return lp_fail_errno("cannot wait for completions on %s", card->choice.device);
    return LPCOLL_SUCCESS;
}

static lpcoll_result advance(const struct lp_verbs_card *card, struct lp_verbs_queue_pair *pair,
                             struct lp_ibv_qp_attr *settings, int mask, const char *step)
{
    int error = lp_ibv.modify_qp(pair->handle, settings, LP_IBV_QP_STATE | mask);
    if (error == 0)
        return LPCOLL_SUCCESS;
    errno = error;
    lpcoll_result result =
        lp_fail_errno("cannot %s from %s port %d, GID index %d", step, card->choice.device,
                      card->choice.port, card->choice.gid_index);
    /* On RoCE the kernel resolves the peer's address here, which times out now and then. */
    return error == ETIMEDOUT && settings->qp_state == LP_IBV_QPS_RTR ? LPCOLL_PENDING : result;
}

static void create_with_most_inline(struct lp_verbs_card *card, struct lp_verbs_queue_pair *pair,
                                    int entries)
{
    /* No query tells how much a card can inline. 220 bytes fill a 256-byte request on mlx5. */
    static const uint32_t inline_sizes[] = {220, 96, 48, 0};
    for (size_t i = 0; i < LP_LENGTH(inline_sizes) && !pair->handle; i++) {
        struct lp_ibv_qp_init_attr attributes = {
            .send_cq = card->completions,
            .recv_cq = card->completions,
            .cap.max_send_wr = (uint32_t)card->sizes.send_requests,
            .cap.max_recv_wr = (uint32_t)card->sizes.receive_requests,
            .cap.max_send_sge = (uint32_t)entries,
            .cap.max_recv_sge = 1,
            .cap.max_inline_data = inline_sizes[i],
            .qp_type = LP_IBV_QPT_RC,
            .sq_sig_all = true,
        };
        pair->handle = lp_ibv.create_qp(card->domain, &attributes);
        pair->inline_bytes = attributes.cap.max_inline_data;
    }
    if (pair->handle)
        card->most_entries = entries;
}

lpcoll_result lp_verbs_queue_pair_create(struct lp_verbs_card *card,
                                         struct lp_verbs_queue_pair *pair)
{
    *pair = (struct lp_verbs_queue_pair){0};
    /* A card may allow a reliable connection fewer entries than it reports. */
    for (int entries = card->most_entries; entries > 0 && !pair->handle; entries /= 2)
        create_with_most_inline(card, pair, entries);
    if (!pair->handle)
        return fail_to_pin(card, "create a queue pair");

    /* An arbitrary start, so that late packets of an earlier connection do not fit this one. */
    uint64_t arbitrary = lp_hash((uint64_t)(lp_now() * 1e9), pair->handle->qp_num);
    pair->endpoint = (struct lp_verbs_endpoint){
        .address = card->choice.address,
        .queue_pair = pair->handle->qp_num,
        .first_packet = arbitrary & PACKET_NUMBER_MASK,
    };
    struct lp_ibv_qp_attr initial = {
        .qp_state = LP_IBV_QPS_INIT,
        .pkey_index = card->choice.pkey_index,
        .port_num = card->choice.port,
        .qp_access_flags = LP_IBV_ACCESS_REMOTE_WRITE,
    };
    return advance(card, pair, &initial,
                   LP_IBV_QP_PKEY_INDEX | LP_IBV_QP_PORT | LP_IBV_QP_ACCESS_FLAGS,
                   "set up a queue pair");
}

static struct lp_ibv_ah_attr route_to(const struct lp_verbs_choice *choice,
                                      const struct lp_verbs_address *theirs)
{
    return (struct lp_ibv_ah_attr){
        .port_num = choice->port,
        .dlid = theirs->lid,
        .sl = choice->service_level,
        .is_global = choice->address.needs_global_route || theirs->needs_global_route,
        .grh.dgid = theirs->gid.address,
        .grh.sgid_index = choice->gid_index,
        .grh.hop_limit = HOP_LIMIT,
        .grh.traffic_class = choice->traffic_class,
    };
}

lpcoll_result lp_verbs_queue_pair_connect(const struct lp_verbs_card *card,
                                          struct lp_verbs_queue_pair *pair,
                                          const struct lp_verbs_endpoint *theirs)
{
    LP_TRY(lp_verbs_check_route(&card->choice.address, &theirs->address));
    struct lp_ibv_qp_attr receiving = {
        .qp_state = LP_IBV_QPS_RTR,
        .ah_attr = route_to(&card->choice, &theirs->address),
        .path_mtu = LP_MIN(card->choice.address.mtu, theirs->address.mtu),
        .dest_qp_num = theirs->queue_pair,
        .rq_psn = theirs->first_packet,
        .max_dest_rd_atomic = 1,
        .min_rnr_timer = NOT_READY_DELAY,
    };
    LP_TRY(advance(card, pair, &receiving,
                   LP_IBV_QP_AV | LP_IBV_QP_PATH_MTU | LP_IBV_QP_DEST_QPN | LP_IBV_QP_RQ_PSN |
                       LP_IBV_QP_MAX_DEST_RD_ATOMIC | LP_IBV_QP_MIN_RNR_TIMER,
                   "find a route to the peer's card"));
    struct lp_ibv_qp_attr sending = {
        .qp_state = LP_IBV_QPS_RTS,
        .sq_psn = pair->endpoint.first_packet,
        .max_rd_atomic = 1,
        .timeout = card->retry.timeout,
        .retry_cnt = card->retry.count,
        .rnr_retry = NOT_READY_RETRIES,
    };
    return advance(card, pair, &sending,
                   LP_IBV_QP_SQ_PSN | LP_IBV_QP_MAX_QP_RD_ATOMIC | LP_IBV_QP_TIMEOUT |
                       LP_IBV_QP_RETRY_CNT | LP_IBV_QP_RNR_RETRY,
                   "start sending");
}

void lp_verbs_queue_pair_destroy(struct lp_verbs_queue_pair *pair)
{
    if (pair->handle)
        lp_ibv.destroy_qp(pair->handle);
    pair->handle = NULL;
}
