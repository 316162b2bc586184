/* The cases of test_transport_conformance.c in which a transport reads or writes the caller's own
 * memory, or lends its frames for long. */
#ifndef LP_TESTS_IOVEC_CASES_H
#define LP_TESTS_IOVEC_CASES_H

#include "transport_job.h"

/* Each quarter of the frame may be a part of the iovec, which at times reaches the quarter's start
 * or end. */
static void split_into_iovec(char *frame, const char *source, size_t bytes, uint64_t seed,
                             struct lp_iovec *iovec)
{
    memcpy(frame, source, bytes);
    size_t share = bytes / LP_IOVEC_MOST_PARTS;
    for (size_t i = 0; i < LP_IOVEC_MOST_PARTS; i++) {
        uint64_t random = lp_hash(seed, i);
        size_t begin = i * share + (random & 1 ? (random >> 8) % share : 0);
        size_t end = LP_MAX(begin, (i + 1) * share - (random & 2 ? (random >> 32) % share : 0));
        memset(frame + begin, 0xee, end - begin);
        lp_iovec_add(iovec, frame + begin, source + begin, end - begin);
    }
}

static size_t iovec_frame_size(uint64_t number)
{
    return LP_FRAME_MAX_BYTES - number % 4 * (lp_hash(3, number) % (LP_FRAME_MAX_BYTES / 4));
}

static struct attempt attempt_iovec_frame(struct rank *self, void *context)
{
    (void)context;
    static char source[LP_FRAME_MAX_BYTES];
    size_t bytes = iovec_frame_size(self->sent[1]);
    void *frame = NULL;
    if (!succeeded(self->ops->acquire(self->rails[0], 1, bytes, &frame)))
        return (struct attempt){0};
    struct lp_iovec iovec = {0};
    fill_frame(source, bytes, 0, 1, self->sent[1]++);
    split_into_iovec(frame, source, bytes, self->sent[1], &iovec);
    CHECK_OK(self->ops->commit_iovec(self->rails[0], 1, bytes, &iovec));
    memset(source, 0xdd, bytes); /* it is the caller's again */
    return (struct attempt){.finished = true};
}

/* Its parts are not the sender's. At times an ordinary receive has got some or all of the frame. */
static struct attempt attempt_scattering(struct rank *self, void *context)
{
    (void)context;
    static char expected[LP_FRAME_MAX_BYTES], targets[LP_FRAME_MAX_BYTES];
    static bool has_begun;
    const struct attempt waiting = {.awaited_count = 1};
    struct lp_transport *rail = self->rails[0];
    uint64_t number = self->received[0];
    const void *frame = NULL;
    size_t bytes = 0;
    if (!has_begun && number % 3 == 0)
        succeeded(self->ops->receive(rail, 0, 0, &frame, &bytes));
    if (!succeeded(self->ops->peek(rail, 0, &frame, &bytes)))
        return waiting;
    CHECK(bytes == iovec_frame_size(number), "got %zu bytes", bytes);
    fill_frame(expected, bytes, 0, 1, number);
    CHECK(has_begun || memcmp(frame, expected, LP_FRAME_HEAD_BYTES) == 0, "the head differs");
    if (!has_begun)
        memset(targets, 0, bytes);
    has_begun = true;

    struct lp_scatter scatter = {.count = (int)(number % (LP_IOVEC_MOST_PARTS + 1)), .ahead = 99};
    size_t share = bytes / LP_IOVEC_MOST_PARTS;
    for (int i = 0; i < scatter.count; i++) {
        size_t gap = lp_hash(number, (uint64_t)i) % 3 * 20;
        size_t offset = (size_t)i * share + gap;
        scatter.at[i] = (struct lp_scatter_part){offset, share - gap, targets + offset};
    }
    if (!succeeded(self->ops->receive_into(rail, 0, &scatter, &frame)))
        return waiting;
    CHECK(scatter.ahead == 0, "it took %zu bytes that nobody offered", scatter.ahead);
    for (size_t i = 0; i < bytes; i++) {
        const struct lp_scatter_part *part =
            &scatter.at[LP_MIN(i / share, LP_IOVEC_MOST_PARTS - 1)];
        bool is_in_part = i - part->offset < part->bytes;
        CHECK(targets[i] == (is_in_part ? expected[i] : 0) &&
                  (is_in_part || ((const char *)frame)[i] == expected[i]),
              "byte %zu of frame %zu is out of place", i, (size_t)number);
    }
    CHECK_OK(self->ops->release(rail, 0));
    self->received[0]++;
    has_begun = false;
    return (struct attempt){.finished = true};
}

/* The socket takes nothing of a frame, a part that ends anywhere, or all of it. */
static void an_iovec_arrives_wherever_a_send_stops(struct rank *self)
{
    enum { FRAMES = 400 };
    connect_all(self);
    if (!self->ops->commit_iovec)
        return;
    for (uint64_t i = 0; i < FRAMES; i++) {
        if (self->rank == 1) {
            if (self->ops->peek && i >= FRAMES / 2)
                drive(self, attempt_scattering, NULL);
            else
                run_transfer(self, 0, 1, iovec_frame_size(i));
            continue;
        }
        int room = (int)(lp_hash(4, i) % LP_FRAME_MAX_BYTES);
        CHECK(setsockopt(self->frame_sockets[0][1], SOL_SOCKET, SO_SNDBUF, &room, sizeof room) == 0,
              "cannot size the socket's buffer");
        drive(self, attempt_iovec_frame, NULL);
    }
    run_transfers(self, NULL, 0);
}

/* ---- Sources that last, which a transport may read late ---- */

enum { LASTING_FRAMES = 150, LASTING_HEAD = 96 };

static char (*lasting_sources)[LP_FRAME_MAX_BYTES];

/* Runs of such frames to each peer by turns, with ordinary ones and small ones among them. */
static struct attempt attempt_lasting(struct rank *self, void *context)
{
    size_t *turn = context;
    size_t peers = (size_t)self->size - 1;
    if (*turn == LASTING_FRAMES * peers)
        return (struct attempt){.finished = try_flush(self)};
    int peer = 1 + (int)(*turn % peers);
    uint64_t number = self->sent[peer];
    struct lp_transport *rail = self->rails[0];
    size_t bytes = number % 23 == 5 ? 40 : iovec_frame_size(number);
    void *frame = NULL;
    if (number % 17 == 0 || self->ops != &lp_transport_tcp)
        try_flush(self);
    if ((rail->ops->taken_ahead && !succeeded(rail->ops->taken_ahead(rail, peer, &(size_t){0}))) ||
        !succeeded(rail->ops->acquire(rail, peer, bytes, &frame)))
        return (struct attempt){.advanced = false};
    char *source = lasting_sources[(*turn)++];
    fill_frame(source, bytes, 0, peer, self->sent[peer]++);
    size_t head = LP_MIN(number % 29 == 7 ? 5000 : LASTING_HEAD, bytes);
    memcpy(frame, source, head);
    struct lp_iovec iovec;
    lp_iovec_init(&iovec, number % 31 == 3 ? 0 : SIZE_MAX / 8);
    lp_iovec_add(&iovec, (char *)frame + head, source + head, bytes - head);
    iovec.ahead = iovec.transfer_bytes > 0 && number % 13 != 12;
    CHECK_OK(iovec.count > 0 ? rail->ops->commit_iovec(rail, peer, bytes, &iovec)
                             : rail->ops->commit(rail, peer, bytes));
    if (iovec.transfer_bytes == 0)
        memset(source, 0xdd, bytes);
    return (struct attempt){.advanced = true};
}

static void lasting_sources_arrive_in_order(struct rank *self)
{
    connect_all(self);
    if (!self->ops->commit_iovec)
        return;
    lasting_sources = calloc(LASTING_FRAMES * (size_t)self->size, sizeof *lasting_sources);
    CHECK(lasting_sources, "no memory");
    if (self->rank == 0)
        drive(self, attempt_lasting, &(size_t){0});
    for (uint64_t i = 0; self->rank > 0 && i < LASTING_FRAMES; i++)
        run_transfer(self, 0, self->rank, i % 23 == 5 ? 40 : iovec_frame_size(i));
    free(lasting_sources);
}

/* ---- What threads need: frames that stay lent, and frames that are filled later ---- */

enum { STREAM_FRAMES = 600, MOST_OPEN = 40 };

struct open_frames {
    uint64_t opened, closed;
    const void *frames[MOST_OPEN];
    struct lp_iovec iovecs[MOST_OPEN];
};

/* Checks a frame only as it gives it back, so that one which was written over meanwhile shows. */
static struct attempt attempt_holding(struct rank *self, void *context)
{
    static char expected[LP_FRAME_MAX_BYTES];
    struct open_frames *open = context;
    size_t held = open->opened - open->closed;
    size_t bytes = 0;
    if (held < MOST_OPEN && open->opened < STREAM_FRAMES &&
        succeeded(self->ops->receive(self->rails[0], 0, held,
                                     &open->frames[open->opened % MOST_OPEN], &bytes))) {
        CHECK(bytes == random_size(open->opened++), "got %zu bytes", bytes);
        return (struct attempt){.advanced = true};
    }
    if (held == 0)
        return (struct attempt){.finished = try_flush(self) && open->closed == STREAM_FRAMES,
                                .awaited_count = open->closed < STREAM_FRAMES};
    bytes = random_size(open->closed);
    fill_frame(expected, bytes, 0, 1, open->closed);
    CHECK(memcmp(open->frames[open->closed++ % MOST_OPEN], expected, bytes) == 0,
          "a lent frame has changed");
    CHECK_OK(self->ops->release(self->rails[0], 0));
    return (struct attempt){.advanced = true};
}

static char (*sources)[LP_FRAME_MAX_BYTES];

/* Defers all that it can, and only then copies the oldest. Without defer(), it commits. */
static struct attempt attempt_deferring(struct rank *self, void *context)
{
    struct open_frames *open = context;
    struct lp_transport *rail = self->rails[0];
    size_t place = open->opened % MOST_OPEN;
    size_t bytes = random_size(open->opened);
    bool is_read = rail->ops->is_reading && rail->ops->is_reading(rail, 1, sources[place], bytes);
    void *frame = NULL;
    if (open->opened - open->closed < MOST_OPEN && open->opened < STREAM_FRAMES && !is_read &&
        succeeded(rail->ops->acquire(rail, 1, bytes, &frame))) {
        fill_frame(sources[place], bytes, 0, 1, open->opened++);
        lp_iovec_init(&open->iovecs[place], 0);
        lp_iovec_add(&open->iovecs[place], frame, sources[place], bytes);
        if (rail->ops->defer) {
            rail->ops->defer(rail, 1, bytes, &open->iovecs[place]);
        } else {
            lp_iovec_gather(&open->iovecs[open->closed++ % MOST_OPEN], NULL);
            CHECK_OK(rail->ops->commit(rail, 1, bytes));
        }
        return (struct attempt){.advanced = true};
    }
    if (open->closed == open->opened)
        return (struct attempt){.finished = try_flush(self) && open->closed == STREAM_FRAMES,
                                .advanced = is_read &&
                                            !rail->ops->is_reading(rail, 1, sources[place], bytes)};
    lp_iovec_gather(&open->iovecs[open->closed++ % MOST_OPEN], NULL);
    rail->ops->commit_deferred(rail, 1);
    return (struct attempt){.advanced = true};
}

static void stream_open_frames(struct rank *self, bool pins)
{
    static struct open_frames open;
    connect_all(self);
    struct lp_transport *rail = self->rails[0];
    sources = calloc(MOST_OPEN, sizeof *sources);
    CHECK(sources, "no memory");
    if (pins && rail->ops->pin)
        rail->ops->pin(rail, sources, MOST_OPEN * sizeof *sources, SIZE_MAX / 8);
    drive(self, self->rank == 0 ? attempt_deferring : attempt_holding, &open);
    if (pins && rail->ops->pin)
        rail->ops->unpin(rail);
    free(sources);
    barrier(self);
}

static void many_frames_can_be_lent_and_deferred(struct rank *self)
{
    stream_open_frames(self, false);
}

static void a_pinned_source_is_reused_once_it_is_read(struct rank *self)
{
    stream_open_frames(self, true);
}

#endif
