/* The copier's choices, under costs that the test makes up. */
#include "check.h"
#include "transport/shm/copier.h"

enum { FRAME = 128 * 1024, TRANSFER = 1024 * 1024, CHOICES = 3000 };

/* Of the sender and the reader when they copy twice, and of the reader alone. */
struct costs {
    float sender, reader, once;
};

static const struct costs shared_cache = {2, 2, 8}, other_socket = {7, 7, 8};

/* Returns the share of the bytes that the reader copied by itself. */
static double share_read(struct lp_copier *copier, struct lp_iovec iovec, struct costs costs,
                         enum lp_cma cma, uint8_t peers_votes)
{
    static char source[FRAME], frame[FRAME];
    lp_iovec_add(&iovec, frame, source, FRAME);
    double all = 0;
    double read = 0;
    for (int i = 0; i < CHOICES; i++) {
        source[FRAME - 1] = (char)(frame[FRAME - 1] + 1);
        struct lp_copy_choice choice = lp_copier_fill(copier, &iovec, cma, peers_votes);
        bool once = choice.way == LP_COPY_BY_READER;
        CHECK((frame[FRAME - 1] == source[FRAME - 1]) != once, "way %d does otherwise", choice.way);
        read += once ? (double)(FRAME + iovec.ahead) : 0;
        all += (double)(once ? FRAME + iovec.ahead : FRAME);
        float preemption = i % 7 == 0 ? 100 : 1;
        choice.cost = once ? 0 : costs.sender;
        if (choice.is_timed)
            lp_copier_learn(copier, choice, preemption * (once ? costs.once : costs.reader));
    }
    return read / all;
}

static void expect_way(struct lp_copier *copier, struct lp_iovec iovec, struct costs costs,
                       uint8_t peers_votes, bool once, const char *what)
{
    double share = share_read(copier, iovec, costs, LP_CMA_WHERE_FASTER, peers_votes);
    CHECK(once ? share > 0.9 : share < 0.1, "%s: the reader copies %.3f", what, share);
}

int main(void)
{
    static struct lp_copier copier, peers;
    struct lp_iovec exchanged = {.transfer_bytes = TRANSFER, .ahead = TRANSFER - FRAME};
    struct lp_iovec one_way = exchanged;
    one_way.is_one_way = true;

    expect_way(&copier, exchanged, shared_cache, 0, false, "at first");
    expect_way(&copier, exchanged, other_socket, 0, true, "after a move");
    expect_way(&copier, exchanged, shared_cache, 0, false, "after a move back");
    CHECK(copier.votes == 0, "it votes against its own choice");
    expect_way(&peers, exchanged, other_socket, 0, true, "the peer");
    expect_way(&copier, exchanged, shared_cache, peers.votes, true, "if the peer reads");

    struct costs middling = {4, 4, 8};
    expect_way(&copier, exchanged, middling, 0, true, "an exchange pays for both copies");
    expect_way(&copier, one_way, middling, peers.votes, false, "one way, they overlap");
    expect_way(&copier, one_way, (struct costs){4, 0, 8}, 0, false, "to a GPU");
    struct lp_iovec summed = {.transfer_bytes = TRANSFER, .is_summed = true};
    expect_way(&copier, summed, (struct costs){4, 0, 6}, 0, false, "a sum");
    expect_way(&copier, summed, (struct costs){10, 0, 6}, 0, true, "a sum between sockets");

    CHECK(share_read(&copier, exchanged, other_socket, LP_CMA_NEVER, peers.votes) == 0, "never");
    CHECK(share_read(&copier, exchanged, shared_cache, LP_CMA_WHERE_ALLOWED, 0) == 1, "always");
    CHECK(share_read(&copier, (struct lp_iovec){0}, other_socket, LP_CMA_WHERE_ALLOWED, 0) == 0,
          "a source that does not last");
    return EXIT_SUCCESS;
}
