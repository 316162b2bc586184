/* What tcp promises beyond the conformance suite: how its peers share its packets. */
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

int main(void)
{
    run_job(&lp_transport_tcp, RANKS, large_frames_pass_peers_that_do_not_read);
    run_job(&lp_transport_tcp, RANKS, frames_pass_peers_that_stop_within_a_frame);
    run_job(&lp_transport_tcp, 3, idle_links_share_one_packet);
    return EXIT_SUCCESS;
}
