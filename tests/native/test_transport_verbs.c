/* What verbs promises beyond the conformance suite. Needs a device: see tools/test-rdma. */
#include <arpa/inet.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "transport/verbs/library.h"
#include "transport/verbs/link.h"
#include "transport_job.h"

static size_t pinned_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "re");
    CHECK(status, "no /proc");
    size_t kibibytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, "VmPin:", 6) == 0)
            kibibytes = strtoul(line + 6, NULL, 10);
    fclose(status);
    return 1024 * kibibytes;
}

/* Sets up one rank of a job with all its queue pairs; the other ranks need not exist for that. */
static lpcoll_result offer_to_all(struct rank *alone)
{
    struct lp_offer offer;
    lpcoll_result result = open_transport(alone);
    for (int peer = 1; peer < alone->size && result == LPCOLL_SUCCESS; peer++)
        result = make_offer(alone, 0, peer, &offer);
    return result;
}

/* Soft-RoCE keeps its queues in the kernel and maps them, so they are not counted as pinned. */
static void pins_at_most_6_mebibytes(struct rank *self)
{
    static const int sizes[] = {2, 4, 16, 64};
    for (size_t i = 0; i < LP_LENGTH(sizes); i++) {
        struct rank alone = {.ops = self->ops, .size = sizes[i], .rail_count = 1};
        CHECK_OK(offer_to_all(&alone));
        size_t pinned = pinned_bytes();
        size_t queues = mapped_bytes("/dev/infiniband/");
        printf("%2d ranks: %zu KiB pinned, and %zu KiB of mapped queues\n", alone.size,
               pinned / 1024, queues / 1024);
        CHECK(pinned > LP_POOL_BYTES && pinned <= 3 << 20 && pinned + queues <= 6 << 20,
              "too much");
        close_transport(&alone);
        CHECK(pinned_bytes() == 0, "%zu bytes stay pinned", pinned_bytes());
    }
}

static void limit_locked_memory(size_t kibibytes, size_t hard_kibibytes)
{
    struct rlimit limit = {.rlim_cur = 1024 * kibibytes, .rlim_max = 1024 * hard_kibibytes};
    CHECK(setrlimit(RLIMIT_MEMLOCK, &limit) == 0, "cannot set the limit on locked memory");
}

static size_t *stated_need; /* in KiB; shared with the ranks */

static void a_low_limit_is_explained(struct rank *self)
{
    struct rank alone = {.ops = self->ops, .size = 64, .rail_count = 1};
    CHECK_OK(lp_ibv_load());
    limit_locked_memory(64, 64);
    become_user(60001);
    CHECK_ERROR(offer_to_all(&alone), LPCOLL_ERROR_SYSTEM, "the limit on locked memory is 64 KiB");
    close_transport(&alone);
    const char *need = strstr(lpcoll_last_error(), "needs ");
    CHECK(need && strstr(need, "ulimit -l unlimited") &&
              strstr(need, "PropagateResourceLimitsExcept=MEMLOCK"),
          "%s", lpcoll_last_error());
    *stated_need = strtoul(need + strlen("needs "), NULL, 10);
}

static void the_stated_need_suffices_as_the_hard_limit(struct rank *self)
{
    struct rank alone = {.ops = self->ops, .size = 64, .rail_count = 1};
    CHECK_OK(lp_ibv_load());
    limit_locked_memory(64, *stated_need);
    become_user(60001);
    CHECK_OK(offer_to_all(&alone));
    close_transport(&alone);
}

/* Waits until `peer`'s link is reported as failed, with `words` in the message. */
static void expect_failure(struct rank *self, int peer, const char *words)
{
    const void *frame = NULL;
    size_t bytes = 0;
    lpcoll_result result = LPCOLL_PENDING;
    while (result == LPCOLL_PENDING) {
        struct pollfd event;
        CHECK_OK(self->ops->arm_receive(self->rails[0], peer, &event));
        result = self->ops->receive(self->rails[0], peer, 0, &frame, &bytes);
        CHECK(result != LPCOLL_PENDING || poll(&event, 1, TIMEOUT_MS) == 1, "it never failed");
        self->ops->disarm(self->rails[0]);
    }
    CHECK_ERROR(result, LPCOLL_ERROR_PEER, words);
    CHECK(lpcoll_last_error_rank() == peer, "it blames rank %d", lpcoll_last_error_rank());
}

/* There is no control link here, so it is the card that gives up. */
static void a_vanished_peer_is_reported_in_words(struct rank *self)
{
    connect_all(self);
    if (self->rank == 2)
        close_transport(self);
    barrier(self);
    if (self->rank == 0) {
        CHECK(try_send(self, 2, 8), "an idle link takes no frame");
        expect_failure(self, 2, "its card does not answer");
        CHECK_ERROR(self->ops->progress(self->rails[0]), LPCOLL_ERROR_PEER, "rank 2");
        self->ops->withdraw(self->rails[0], 2);
    }
    if (self->rank != 2)
        run_transfer(self, 0, 1, LP_FRAME_MAX_BYTES);
}

enum { OVERFLOW_BYTES = LP_FRAME_PAGES * LP_PAGE_BYTES, OVERFLOWING_RANKS = 12 };

static size_t overflow_buffers(size_t pinned_at_first)
{
    return (pinned_bytes() - pinned_at_first) / OVERFLOW_BYTES;
}

static struct attempt attempt_one_from_each(struct rank *self, void *context)
{
    (void)context;
    struct attempt attempt = {0};
    for (int peer = 1; peer < self->size; peer++) {
        if (self->received[peer] == 0) {
            attempt.advanced |= try_receive(self, peer, LP_FRAME_MAX_BYTES);
            attempt.awaited[attempt.awaited_count++] = peer;
        }
    }
    attempt.finished = attempt.awaited_count == 0;
    return attempt;
}

/* All but rank 0 stop once they have asked for a slot. Each costs it at most a buffer each way. */
static void overflow_buffers_are_pinned_only_while_they_are_needed(struct rank *self)
{
    size_t peers = OVERFLOWING_RANKS - 1;
    self->independent_peers = true;
    connect_all(self);
    size_t at_first = pinned_bytes();
    CHECK(self->rank == 0 || try_send(self, 0, LP_FRAME_MAX_BYTES), "an idle link takes no frame");
    barrier(self);
    if (self->rank == 0) {
        for (int round = 0; round < 10; round++, usleep(20000))
            CHECK(!attempt_one_from_each(self, NULL).advanced, "a frame came without a grant");
        size_t incoming = overflow_buffers(at_first);
        CHECK(incoming == peers - LP_VERBS_FEWEST_SLOTS, "%zu for receiving", incoming);
        for (int peer = 1; peer < self->size; peer++)
            fill_link(self, peer, LP_FRAME_MAX_BYTES);
        size_t outgoing = overflow_buffers(at_first) - incoming;
        CHECK(outgoing == peers - 1, "%zu for sending", outgoing);
    }
    drain_links(self, LP_FRAME_MAX_BYTES);
    if (self->rank == 0)
        drive(self, attempt_one_from_each, NULL);
    barrier(self);
    for (int round = 0; self->rank == 0 && overflow_buffers(at_first) > 2; round++, usleep(1000)) {
        CHECK(round < TIMEOUT_MS, "%zu stay pinned", overflow_buffers(at_first));
        try_flush(self);
        arm(self, &(struct attempt){0}, (struct pollfd[MAX_EVENTS]){0});
        disarm(self);
    }
    close_transport(self);
    CHECK(pinned_bytes() == 0, "%zu bytes stay pinned", pinned_bytes());
}

/* ---- A faulty rank 1, built from the transport's own parts ---- */

static struct fault {
    uint32_t immediate;
    int64_t offset; /* from the first slot */
    int writes;
    const char *words;
} fault;

static void write_faultily(struct rank *self, struct lp_verbs_link *link)
{
    struct lp_verbs_offer theirs;
    struct lp_offer offer;
    side_receive(self, 0, &offer, sizeof offer);
    memcpy(&theirs, offer.bytes, sizeof theirs);
    CHECK_OK(lp_verbs_queue_pair_connect(link->card, &link->pair, &theirs.endpoint));
    struct lp_verbs_offer mine = {link->pair.endpoint, theirs.memory};
    memcpy(offer.bytes, &mine, sizeof mine);
    side_send(self, 0, &offer, sizeof offer);
    barrier(self);

    struct lp_ibv_sge source = {(uintptr_t)link->card->outgoing.memory, 8,
                                link->card->outgoing.keys->lkey};
    struct lp_ibv_send_wr *refused = NULL;
    struct lp_ibv_send_wr work = {
        .sg_list = &source,
        .num_sge = 1,
        .opcode = LP_IBV_WR_RDMA_WRITE_WITH_IMM,
        .imm_data = htonl(fault.immediate),
        .remote_addr = theirs.memory.slots + (uint64_t)fault.offset,
        .rkey = theirs.memory.key,
    };
    for (int i = 0; i < fault.writes; i++)
        CHECK(link->card->context->post_send(link->pair.handle, &work, &refused) == 0, "refused");
    barrier(self);
}

static void a_faulty_peer_is_refused(struct rank *self)
{
    if (self->rank == 0) {
        connect_all(self);
        expect_failure(self, 1, fault.words);
        barrier(self);
        return;
    }
    struct lp_verbs_card card = {0};
    struct lp_verbs_link link = {.card = &card};
    CHECK_OK(
        lp_verbs_card_open(&card, &(struct lp_transport_config){1, 2, self->host_of, .rails = 1}));
    CHECK_OK(lp_verbs_link_open(&link));
    write_faultily(self, &link);
    lp_verbs_link_close(&link);
    lp_verbs_card_close(&card);
}

int main(void)
{
    static const struct fault faults[] = {
        {LP_FRAME_MAX_BYTES + 1, 0, 1, "does not allow"}, /* too long a frame */
        {1U << 18, 0, 1, "does not allow"},               /* a credit for no frame */
        {7U << 22, 0, 3, "does not allow"},               /* too many requests */
        {1U << 25, 0, 1, "does not allow"},               /* a grant that was not requested */
        {8, -8, 1, "to rank 1 failed"},                   /* a write just outside the slots */
    };
    if (!is_available(&lp_transport_verbs))
        return EXIT_SKIPPED;
    run_job(&lp_transport_verbs, 1, pins_at_most_6_mebibytes);
    stated_need =
        mmap(NULL, sizeof *stated_need, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(stated_need != MAP_FAILED, "no memory");
    run_job(&lp_transport_verbs, 1, a_low_limit_is_explained);
    run_job(&lp_transport_verbs, 1, the_stated_need_suffices_as_the_hard_limit);
    for (size_t i = 0; i < LP_LENGTH(faults); i++) {
        fault = faults[i];
        run_job(&lp_transport_verbs, 2, a_faulty_peer_is_refused);
    }
    run_job(&lp_transport_verbs, 3, a_vanished_peer_is_reported_in_words);
    run_job(&lp_transport_verbs, OVERFLOWING_RANKS,
            overflow_buffers_are_pinned_only_while_they_are_needed);
    return EXIT_SUCCESS;
}
