/* What tcp promises beyond the conformance suite: how its peers share its packets. */
#include "transport/tcp/batch.h"
#include "transport_job.h"

enum { STUCK_PEERS = LP_MOST_SEND_EVENTS - 1, RANKS = 2 + STUCK_PEERS };

static void large_frames_pass_peers_that_do_not_read(struct rank *self)
{
    connect_all(self);
    for (int peer = 2; self->rank == 0 && peer < RANKS; peer++) {
        fill_link(self, peer, LP_FRAME_MAX_BYTES);
        CHECK(!self->ops->is_drained(self->rails[0], peer), "rank %d has read nothing", peer);
    }
    run_message(self, 0, 1, LP_FRAME_MAX_BYTES);
    drain_links(self, LP_FRAME_MAX_BYTES);
}

static void frames_pass_peers_that_stop_within_a_frame(struct rank *self)
{
    connect_all(self);
    if (self->rank >= 2) {
        int room = 4096;
        CHECK(setsockopt(self->frame_sockets[0][0], SOL_SOCKET, SO_SNDBUF, &room, sizeof room) == 0,
              "cannot size the socket's buffer");
        CHECK(try_send(self, 0, LP_FRAME_MAX_BYTES), "an idle link takes no frame");
    }
    barrier(self);
    for (int peer = 2; self->rank == 0 && peer < RANKS; peer++)
        CHECK(!try_receive(self, peer, LP_FRAME_MAX_BYTES), "rank %d sent all of it", peer);
    run_message(self, 1, 0, LP_FRAME_MAX_BYTES);
    barrier(self);
    run_transfers(self, NULL, 0);
    for (int peer = 2; self->rank == 0 && peer < RANKS; peer++)
        run_transfer(self, peer, 0, LP_FRAME_MAX_BYTES);
}

/* Both of the other ranks get their frames from one packet, which therefore stays in cache. */
static void idle_links_share_one_packet(struct rank *self)
{
    connect_all(self);
    void *first = NULL;
    for (int i = 0; self->rank == 0 && i < 10; i++) {
        void *frame = NULL;
        CHECK_OK(self->ops->acquire(self->rails[0], 1 + i % 2, 1, &frame));
        first = first ? first : frame;
        CHECK(frame == first, "frame %d has another packet", i);
        CHECK_OK(self->ops->commit(self->rails[0], 1 + i % 2, 1));
    }
    barrier(self);
}

static void send_lasting(struct rank *self, size_t ahead)
{
    static char sources[4 * LP_BATCH_FRAMES][LP_IOVEC_SMALLEST_PART];
    char *source = sources[self->sent[1]];
    fill_frame(source, sizeof *sources, 0, 1, self->sent[1]++);
    void *frame = NULL;
    CHECK_OK(self->ops->acquire(self->rails[0], 1, sizeof *sources, &frame));
    struct lp_iovec iovec = {.transfer_bytes = sizeof sources, .ahead = ahead};
    lp_iovec_add(&iovec, frame, source, sizeof *sources);
    CHECK_OK(self->ops->commit_iovec(self->rails[0], 1, sizeof *sources, &iovec));
}

/* Rank 0 sends so many, and rank 1 then finds exactly `arrived`. */
static void expect_batch(struct rank *self, int frames, size_t last_ahead, int arrived)
{
    for (int i = 1; self->rank == 0 && i <= frames; i++)
        send_lasting(self, i < frames ? 1 : last_ahead);
    barrier(self);
    for (int i = 0; self->rank == 1 && i <= arrived; i++)
        CHECK(try_receive(self, 0, LP_IOVEC_SMALLEST_PART) == (i < arrived), "frame %d of %d", i,
              frames);
    barrier(self);
}

static void a_batch_goes_when_it_is_full_or_nothing_follows(struct rank *self)
{
    connect_all(self);
    expect_batch(self, LP_BATCH_FRAMES - 1, 1, 0);
    expect_batch(self, 1, 1, LP_BATCH_FRAMES);
    expect_batch(self, 3, 0, 3);
    expect_batch(self, 2, 1, 0);
    CHECK(self->rank == 1 || !self->ops->is_drained(self->rails[0], 1), "a batch is waiting");
    CHECK(try_flush(self), "progress() keeps a batch");
    expect_batch(self, 0, 0, 2);

    expect_batch(self, 2, 1, 0);
    self->ops->unpin(self->rails[0]);
    try_flush(self);
    CHECK(self->rank == 1 || !try_send(self, 1, 8), "a frame follows some that are missing");
    expect_batch(self, 0, 0, 0);
}

int main(void)
{
    run_job(&lp_transport_tcp, RANKS, large_frames_pass_peers_that_do_not_read);
    run_job(&lp_transport_tcp, RANKS, frames_pass_peers_that_stop_within_a_frame);
    run_job(&lp_transport_tcp, 3, idle_links_share_one_packet);
    run_job(&lp_transport_tcp, 2, a_batch_goes_when_it_is_full_or_nothing_follows);
    return EXIT_SUCCESS;
}
