/* What transport.h promises, checked on every transport with real processes.
 *
 * Arguments name the transports to test; the default is all. Without a device verbs is skipped,
 * unless LPCOLL_TEST_REQUIRE_VERBS=1. A last argument --rails leaves out the cases with one rail.
 */
#include <dirent.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "iovec_cases.h"

static struct transfer *allocate_order(size_t count)
{
    struct transfer *order = calloc(count, sizeof *order);
    CHECK(order, "out of memory");
    return order;
}

static void every_size_arrives_whole_and_in_order(struct rank *self)
{
    struct transfer order[2048];
    size_t count = 0;
    for (size_t bytes = 1; bytes <= 520; bytes++)
        order[count++] = (struct transfer){0, 1, bytes};
    for (size_t power = 1024; power < LP_FRAME_MAX_BYTES; power *= 2)
        for (size_t bytes = power - 1; bytes <= power + 1; bytes++)
            order[count++] = (struct transfer){0, 1, bytes};
    order[count++] = (struct transfer){0, 1, LP_FRAME_MAX_BYTES - 1};
    order[count++] = (struct transfer){0, 1, LP_FRAME_MAX_BYTES};
    connect_all(self);
    run_transfers(self, order, count);
}

/* Fills the link to a peer that is not receiving, and has that peer check all that was accepted. */
static void fill_then_drain(struct rank *self, size_t bytes)
{
    if (self->rank == 0) {
        CHECK(try_send(self, 1, bytes), "an idle link takes no frame");
        fill_link(self, 1, bytes);
    }
    drain_links(self, bytes);
    run_transfer(self, 0, 1, bytes);
    run_transfer(self, 1, 0, bytes);
}

static void a_slow_receiver_holds_the_sender_back(struct rank *self)
{
    connect_all(self);
    fill_then_drain(self, 100);
    fill_then_drain(self, 3000);
    fill_then_drain(self, LP_FRAME_MAX_BYTES);
}

/* Waits for the link to be idle, which it must come to be. Returns the bytes that it has delivered.
 */
static uint64_t delivered_when_idle(struct rank *self, int peer, uint64_t least)
{
    for (double deadline = lp_now() + 60;; poll(NULL, 0, 1)) {
        try_flush(self);
        struct lp_delivery delivery = self->ops->delivery(self->rails[0], peer);
        if (!delivery.is_busy && delivery.bytes >= least)
            return delivery.bytes;
        CHECK(lp_now() < deadline, "busy: %d, with %llu bytes", delivery.is_busy,
              (unsigned long long)delivery.bytes);
    }
}

static void delivery_counts_bytes_and_no_slow_receiver(struct rank *self)
{
    enum { FRAMES = 10, BYTES = 100000, MOST_FRAMING = 64 };
    if (!self->ops->delivery || self->ops->sends_on_socket) /* here, those are not TCP sockets */
        return;
    connect_all(self);
    uint64_t before = self->rank == 0 ? delivered_when_idle(self, 1, 0) : 0;
    for (int i = 0; i < FRAMES; i++)
        run_transfer(self, 0, 1, BYTES);
    if (self->rank == 0) {
        uint64_t bytes = delivered_when_idle(self, 1, before + (uint64_t)FRAMES * BYTES) - before;
        CHECK(bytes <= (uint64_t)FRAMES * (BYTES + MOST_FRAMING), "%llu",
              (unsigned long long)bytes);
        fill_link(self, 1, LP_FRAME_MAX_BYTES);
        delivered_when_idle(self, 1, 0);
    }
    drain_links(self, LP_FRAME_MAX_BYTES);
}

/* The largest frames leave a few pages of a shared pool, so those to rank 1 are small. */
static void a_peer_that_does_not_receive_blocks_no_other(struct rank *self)
{
    connect_all(self);
    if (self->rank == 0)
        fill_link(self, 2, LP_FRAME_MAX_BYTES);
    run_message(self, 0, 1, 2048);
    if (self->rank == 0) {
        bool all_drained = try_flush(self);
        CHECK(self->ops->is_drained(self->rails[0], 2) == all_drained, "progress() disagrees");
    }
    drain_links(self, LP_FRAME_MAX_BYTES);
}

static void more_slow_receivers_than_buffers_all_get_their_frames(struct rank *self)
{
    connect_all(self);
    for (int peer = 1; self->rank == 0 && peer < self->size; peer++)
        fill_link(self, peer, LP_FRAME_MAX_BYTES);
    drain_links(self, LP_FRAME_MAX_BYTES);
}

static void no_wake_up_is_lost(struct rank *self)
{
    connect_all(self);
    for (int turn = 0; turn < 1000 * effort(self->ops); turn++)
        run_transfer(self, turn % 2, 1 - turn % 2, 8);
}

static void an_idle_link_lets_a_rank_sleep(struct rank *self)
{
    connect_all(self);
    run_transfer(self, 0, 1, 8);
    run_transfer(self, 1, 0, 8);
    int wakes = 0;
    for (int woken = 1; woken; wakes++) {
        CHECK(wakes < 10, "the event stays ready with nothing to do");
        struct pollfd events[MAX_EVENTS];
        size_t count =
            arm(self, &(struct attempt){.awaited = {1 - self->rank}, .awaited_count = 1}, events);
        CHECK(!try_receive(self, 1 - self->rank, 0), "a frame came from nowhere");
        CHECK(try_flush(self), "a delivered frame is still pending");
        woken = poll(events, count, 20);
        disarm(self);
    }
    barrier(self);
}

static void random_traffic_in_one_global_order(struct rank *self)
{
    size_t count = 1000 * (size_t)effort(self->ops);
    struct transfer *order = allocate_order(count);
    for (size_t i = 0; i < count; i++) {
        uint64_t random = lp_hash(2, i / 3); /* in short bursts */
        int from = (int)(random % (uint64_t)self->size);
        int distance = 1 + (int)((random >> 32) % (uint64_t)(self->size - 1));
        order[i] = (struct transfer){from, (from + distance) % self->size, random_size(i)};
    }
    connect_all(self);
    run_transfers(self, order, count);
    free(order);
}

static void all_to_all(struct rank *self)
{
    size_t count = 0;
    struct transfer *order = allocate_order(2 * (size_t)self->size * (size_t)self->size);
    for (int round = 0; round < 2; round++)
        for (int distance = 1; distance < self->size; distance++)
            for (int from = 0; from < self->size; from++, count++)
                order[count] =
                    (struct transfer){from, (from + distance) % self->size, random_size(count)};
    connect_all(self);
    run_transfers(self, order, count);
    free(order);
}

/* Rank 1 starts only once the others have had time to claim all of rank 0's buffers. */
static void the_awaited_peer_gets_past_the_others(struct rank *self)
{
    enum { EACH = 12 };
    size_t count = 0;
    struct transfer order[EACH * MAX_RANKS];
    for (int from = 1; from < self->size; from++)
        for (int i = 0; i < EACH; i++)
            order[count++] = (struct transfer){from, 0, i % 4 == 0 ? 8 : LP_FRAME_MAX_BYTES};
    connect_all(self);
    if (self->rank == 1)
        usleep(200000);
    run_transfers(self, order, count);
}

enum { FRAMES_PER_PAIR = 40 };

/* As point-to-point messages do: no global order, but whatever arrives is taken. */
static struct attempt attempt_any_peer(struct rank *self, void *context)
{
    (void)context;
    struct attempt attempt = {0};
    bool all_sent = true;
    for (int peer = 0; peer < self->size; peer++) {
        if (peer == self->rank)
            continue;
        if (self->sent[peer] < FRAMES_PER_PAIR) {
            attempt.advanced |= try_send(self, peer, random_size(self->sent[peer]));
            all_sent = false;
        }
        if (self->received[peer] < FRAMES_PER_PAIR) {
            attempt.advanced |= try_receive(self, peer, random_size(self->received[peer]));
            attempt.awaited[attempt.awaited_count++] = peer;
        }
    }
    attempt.finished = try_flush(self) && all_sent && attempt.awaited_count == 0;
    return attempt;
}

static void several_peers_can_be_awaited_at_once(struct rank *self)
{
    connect_all(self);
    drive(self, attempt_any_peer, NULL);
}

/* ---- Independent peers. Ranks 0 and 1 talk, and the others have stopped. ---- */

static void connect_independent_peers(struct rank *self)
{
    self->independent_peers = true;
    connect_all(self);
}

static void talk_in_all_sizes(struct rank *self)
{
    static const size_t sizes[] = {8, 3000, LP_FRAME_MAX_BYTES};
    for (size_t i = 0; i < LP_LENGTH(sizes); i++) {
        run_message(self, 0, 1, sizes[i]);
        run_message(self, 1, 0, sizes[i]);
    }
}

/* With frames of one page, the stopped peers leave nothing of a shared pool. */
static void frames_pass_any_number_of_stopped_receivers(struct rank *self)
{
    static const size_t stuck_bytes[] = {LP_FRAME_MAX_BYTES, 4096};
    connect_independent_peers(self);
    for (int peer = 2; self->rank == 0 && peer < self->size; peer++)
        fill_link(self, peer, stuck_bytes[peer % 2]);
    talk_in_all_sizes(self);
    drain_links(self, stuck_bytes[self->rank % 2]);
}

/* They stop within a frame, or once they have asked for room, which rank 0 then gives them. */
static void frames_pass_any_number_of_stopped_senders(struct rank *self)
{
    connect_independent_peers(self);
    for (int rail = 0; self->rank >= 2 && rail < self->rail_count; rail++) {
        int room = 4096;
        CHECK(setsockopt(self->frame_sockets[rail][0], SOL_SOCKET, SO_SNDBUF, &room, sizeof room) ==
                  0,
              "cannot size the socket's buffer");
    }
    if (self->rank >= 2)
        fill_link(self, 0, LP_FRAME_MAX_BYTES);
    barrier(self);
    for (int round = 0; self->rank == 0 && round < 10; round++, usleep(10000))
        for (int peer = 2; peer < self->size; peer++)
            try_receive(self, peer, LP_FRAME_MAX_BYTES);
    talk_in_all_sizes(self);
    barrier(self);

    if (self->rank >= 2) {
        side_send(self, 0, &self->sent[0], sizeof self->sent[0]);
        run_transfers(self, NULL, 0);
    }
    for (int peer = 2; self->rank == 0 && peer < self->size; peer++) {
        uint64_t sent = 0;
        side_receive(self, peer, &sent, sizeof sent);
        while (self->received[peer] < sent)
            run_transfer(self, peer, 0, LP_FRAME_MAX_BYTES);
    }
}

static void independent_peers_all_talk_at_once(struct rank *self)
{
    connect_independent_peers(self);
    drive(self, attempt_any_peer, NULL);
}

static void frames_outlive_their_sender(struct rank *self)
{
    enum { FRAMES = 6 };
    connect_all(self);
    if (self->rank == 1)
        synchronize(self, 0);
    for (int i = 0; i < FRAMES; i++)
        run_transfer(self, 0, 1, 200);
    if (self->rank == 0) {
        close_transport(self);
        synchronize(self, 1);
    }
}

static void large_frames_survive_an_immediate_close(struct rank *self)
{
    struct transfer order[20];
    for (size_t i = 0; i < LP_LENGTH(order); i++)
        order[i] = (struct transfer){0, 1, LP_FRAME_MAX_BYTES};
    connect_all(self);
    run_transfers(self, order, LP_LENGTH(order));
}

/* Rank 2 gives up on rank 0 first, so that the frames which rank 0 then sends it are stuck. */
static void a_withdrawn_pair_leaves_the_others_alone(struct rank *self)
{
    connect_all(self);
    if (self->rank == 2 && self->ops->withdraw)
        self->ops->withdraw(self->rails[0], 0);
    barrier(self);
    if (self->rank == 0 && self->ops->withdraw) {
        CHECK(try_send(self, 2, 8), "an idle link takes no frame");
        fill_link(self, 2, LP_FRAME_MAX_BYTES);
        self->ops->withdraw(self->rails[0], 2);
    }
    for (int i = 0; i < 20; i++) {
        run_transfer(self, 0, 1, LP_FRAME_MAX_BYTES);
        run_transfer(self, 1, 2, random_size((uint64_t)i));
    }
}

static void a_forked_child_leaves_the_links_alone(struct rank *self)
{
    connect_all(self);
    for (int round = 0; round < 3; round++) {
        bool sent = try_send(self, 1 - self->rank, 1000);
        pid_t child = fork();
        if (child == 0) {
            close_transport(self);
            _exit(EXIT_SUCCESS);
        }
        /* Written while the child lives, these pages would be copied if they were shared. */
        if (!sent)
            run_transfer(self, self->rank, 1 - self->rank, 1000);
        run_transfer(self, 1 - self->rank, self->rank, 1000);
        run_transfer(self, 0, 1, LP_FRAME_MAX_BYTES);
        run_transfer(self, 1, 0, LP_FRAME_MAX_BYTES);
        expect_clean_exit(child);
    }
}

static int count_descriptors(void)
{
    int count = 0;
    DIR *directory = opendir("/proc/self/fd");
    CHECK(directory, "no /proc");
    while (readdir(directory))
        count++;
    closedir(directory);
    return count;
}

static void closing_returns_every_descriptor(struct rank *self)
{
    int after_first = 0;
    for (int cycle = 0; cycle < 4; cycle++) {
        connect_all(self);
        run_transfer(self, 0, 1, 5000);
        barrier(self);
        close_transport(self);
        if (cycle == 0)
            after_first = count_descriptors();
    }
    CHECK(count_descriptors() == after_first, "%d became %d", after_first, count_descriptors());
}

enum { MANY = 0 };

#define ON_RAILS(body, ranks, rails)                                                               \
    {                                                                                              \
#body, body, ranks, rails                                                                  \
    }
#define CASE(body, ranks) ON_RAILS(body, ranks, 1)

static const struct {
    const char *name;
    void (*body)(struct rank *self);
    int ranks;
    int rails;
} cases[] = {
    CASE(every_size_arrives_whole_and_in_order, 2),
    CASE(every_size_arrives_whole_and_in_order, 7),
    CASE(a_slow_receiver_holds_the_sender_back, 2),
    CASE(delivery_counts_bytes_and_no_slow_receiver, 2),
    CASE(an_iovec_arrives_wherever_a_send_stops, 2),
    CASE(lasting_sources_arrive_in_order, 2),
    CASE(lasting_sources_arrive_in_order, 7),
    CASE(many_frames_can_be_lent_and_deferred, 2),
    CASE(a_pinned_source_is_reused_once_it_is_read, 2),
    CASE(no_wake_up_is_lost, 2),
    CASE(an_idle_link_lets_a_rank_sleep, 2),
    CASE(random_traffic_in_one_global_order, 2),
    CASE(random_traffic_in_one_global_order, 5),
    CASE(all_to_all, MANY),
    CASE(the_awaited_peer_gets_past_the_others, 6),
    CASE(several_peers_can_be_awaited_at_once, 5),
    CASE(frames_outlive_their_sender, 2),
    CASE(large_frames_survive_an_immediate_close, 2),
    CASE(large_frames_survive_an_immediate_close, 4),
    CASE(a_withdrawn_pair_leaves_the_others_alone, 3),
    CASE(a_forked_child_leaves_the_links_alone, 2),
    CASE(closing_returns_every_descriptor, 2),
    CASE(a_peer_that_does_not_receive_blocks_no_other, 3),
    CASE(more_slow_receivers_than_buffers_all_get_their_frames, 8),
    CASE(frames_pass_any_number_of_stopped_receivers, 12),
    CASE(frames_pass_any_number_of_stopped_senders, 12),
    CASE(independent_peers_all_talk_at_once, 9),
    ON_RAILS(frames_pass_any_number_of_stopped_receivers, 12, 2),
    ON_RAILS(frames_pass_any_number_of_stopped_senders, 12, 2),
    ON_RAILS(every_size_arrives_whole_and_in_order, 2, 2),
    ON_RAILS(a_slow_receiver_holds_the_sender_back, 2, 2),
    ON_RAILS(an_idle_link_lets_a_rank_sleep, 2, 2),
    ON_RAILS(random_traffic_in_one_global_order, 5, 2),
    ON_RAILS(the_awaited_peer_gets_past_the_others, 6, 2),
    ON_RAILS(several_peers_can_be_awaited_at_once, 5, 2),
    ON_RAILS(closing_returns_every_descriptor, 2, 2),
};

/* The most ranks whose sockets one process can hold. */
static int largest_job(void)
{
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0, "no limit on files");
    files.rlim_cur = LP_MIN(files.rlim_max, 2 * MAX_RANKS * MAX_RANKS);
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0, "cannot set the limit on files");
    rlim_t ranks = MAX_RANKS;
    while (2 * ranks * ranks > files.rlim_cur)
        ranks--;
    return (int)ranks;
}

static bool is_chosen(const char *name, int argc, char **argv)
{
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], name) == 0)
            return true;
    return argc == 1;
}

int main(int argc, char **argv)
{
    bool only_rails = argc > 1 && strcmp(argv[argc - 1], "--rails") == 0;
    argc -= only_rails;
    int largest = largest_job();
    int tested = 0;
    for (int kind = 0; kind < LP_TRANSPORT_COUNT; kind++) {
        const struct lp_transport_ops *ops = lp_transports[kind];
        if (!is_chosen(ops->name, argc, argv) || !is_available(ops))
            continue;
        int many = ops == &lp_transport_ipoib ? 4 : largest;
        for (size_t i = 0; i < LP_LENGTH(cases); i++, tested++) {
            if (only_rails && cases[i].rails == 1)
                continue;
            int ranks = cases[i].ranks == MANY ? many : cases[i].ranks;
            printf("%-5s %2d ranks, rails: %d  %-55s", ops->name, ranks, cases[i].rails,
                   cases[i].name);
            double start = lp_now();
            run_job_on_rails(ops, ranks, cases[i].rails, cases[i].body);
            printf("ok  %.2f s\n", lp_now() - start);
        }
    }
    return tested ? EXIT_SUCCESS : EXIT_SKIPPED;
}
