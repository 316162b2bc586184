/* Runs a test body on several processes that are connected by one transport, and drives that
 * transport as the engine does. With several rails, a pair's frames take them in turn. */
#ifndef LP_TESTS_TRANSPORT_JOB_H
#define LP_TESTS_TRANSPORT_JOB_H

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/util.h"
#include "check.h"
#include "transport/table.h"

enum {
    MAX_RANKS = 64,
    MAX_RAILS = 2,
    TIMEOUT_MS = 60000, /* a longer sleep is a lost wake-up or a deadlock */
};

#define CHECK_ERROR(call, code, words)                                                             \
    CHECK((call) == (code) && strstr(lpcoll_last_error(), words), "%s", lpcoll_last_error())

struct rank {
    const struct lp_transport_ops *ops;
    struct lp_transport *rails[MAX_RAILS];
    int rail_count;
    int rank;
    int size;
    bool in_own_stack; /* it is to behave as if no peer shared its network namespace */
    bool independent_peers;
    enum lp_cma cma;
    int host_of[MAX_RANKS];
    int frame_sockets[MAX_RAILS][MAX_RANKS]; /* for the transport */
    int side_sockets[MAX_RANKS];             /* for the test */
    uint64_t sent[MAX_RANKS];
    uint64_t received[MAX_RANKS];
};

/* ---- Beside the transport ---- */

static inline void side_send(struct rank *self, int peer, const void *data, size_t bytes)
{
    CHECK(write(self->side_sockets[peer], data, bytes) == (ssize_t)bytes, "rank %d is gone", peer);
}

static inline void side_receive(struct rank *self, int peer, void *data, size_t bytes)
{
    CHECK(recv(self->side_sockets[peer], data, bytes, MSG_WAITALL) == (ssize_t)bytes,
          "rank %d is gone", peer);
}

static inline void synchronize(struct rank *self, int peer)
{
    char token = 0;
    side_send(self, peer, &token, 1);
    side_receive(self, peer, &token, 1);
}

static inline void barrier(struct rank *self)
{
    for (int peer = 0; peer < self->size; peer++)
        if (peer != self->rank)
            synchronize(self, peer);
}

/* ---- Set-up ---- */

static inline lpcoll_result open_transport(struct rank *self)
{
    for (int rail = 0; rail < self->rail_count; rail++) {
        struct lp_transport_config config = {self->rank,
                                             self->size,
                                             self->host_of,
                                             .rail = rail,
                                             .rails = self->rail_count,
                                             .independent_peers = self->independent_peers,
                                             .cma = self->cma};
        LP_TRY(self->ops->open(&config, &self->rails[rail]));
    }
    return LPCOLL_SUCCESS;
}

static inline lpcoll_result make_offer(struct rank *self, int rail, int peer,
                                       struct lp_offer *offer)
{
    struct lp_pair_socket socket = {self->frame_sockets[rail][peer], .infiniband = true,
                                    .same_stack = !self->in_own_stack};
    *offer = (struct lp_offer){0};
    return self->ops->offer(self->rails[rail], peer, &socket, offer);
}

static inline lpcoll_result take_offer(struct rank *self, int rail, int peer,
                                       const struct lp_offer *offer)
{
    enum { PAUSE_MS = 100 };
    for (int pauses = 0;;) {
        lpcoll_result result = self->ops->connect(self->rails[rail], peer, offer);
        if (result != LPCOLL_PENDING)
            return result;
        struct pollfd event = {.fd = -1};
        if (self->ops->arm_connect)
            event = self->ops->arm_connect(self->rails[rail], peer);
        pauses += poll(&event, 1, PAUSE_MS) == 0;
        CHECK(pauses < TIMEOUT_MS / PAUSE_MS, "%s", lpcoll_last_error());
    }
}

static inline void connect_rail(struct rank *self, int rail)
{
    struct lp_offer offer;
    for (int peer = 0; peer < self->size; peer++) {
        if (peer == self->rank)
            continue;
        CHECK_OK(make_offer(self, rail, peer, &offer));
        side_send(self, peer, &offer, sizeof offer);
    }
    for (int peer = 0; peer < self->size; peer++) {
        if (peer == self->rank)
            continue;
        side_receive(self, peer, &offer, sizeof offer);
        CHECK_OK(take_offer(self, rail, peer, &offer));
    }
}

static inline void connect_all(struct rank *self)
{
    CHECK_OK(open_transport(self));
    for (int rail = 0; rail < self->rail_count; rail++)
        connect_rail(self, rail);
    barrier(self);
}

static inline void close_transport(struct rank *self)
{
    for (int rail = 0; rail < self->rail_count; rail++) {
        if (self->rails[rail])
            self->ops->close(self->rails[rail]);
        self->rails[rail] = NULL;
    }
}

/* Only verbs may be missing, and not even that under LPCOLL_TEST_REQUIRE_VERBS=1. */
static inline bool is_available(const struct lp_transport_ops *ops)
{
    struct rank probe = {.ops = ops, .size = 2, .rail_count = 1};
    if (open_transport(&probe) == LPCOLL_SUCCESS) {
        close_transport(&probe);
        return true;
    }
    const char *required = getenv("LPCOLL_TEST_REQUIRE_VERBS");
    CHECK(strcmp(ops->name, "verbs") == 0 && !(required && strcmp(required, "1") == 0), "%s",
          lpcoll_last_error());
    printf("%-5s skipped: %s\n", ops->name, lpcoll_last_error());
    return false;
}

/* ---- Frames whose every byte depends on the pair and on their place in its stream ---- */

static inline void fill_frame(void *frame, size_t bytes, int from, int to, uint64_t number)
{
    uint64_t word = lp_hash(lp_hash((uint64_t)from, (uint64_t)to), number);
    size_t done = 0;
    for (; done + sizeof word <= bytes; done += sizeof word, word += 0x9e3779b97f4a7c15U)
        memcpy((char *)frame + done, &word, sizeof word);
    memcpy((char *)frame + done, &word, bytes - done);
}

static inline bool succeeded(lpcoll_result result)
{
    CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_PENDING, "%s", lpcoll_last_error());
    return result == LPCOLL_SUCCESS;
}

static inline struct lp_transport *rail_of(const struct rank *self, uint64_t frame_number)
{
    return self->rails[frame_number % (uint64_t)self->rail_count];
}

static inline bool try_send(struct rank *self, int peer, size_t bytes)
{
    struct lp_transport *rail = rail_of(self, self->sent[peer]);
    /* Like a codec, at times ask for more room than the frame takes. */
    size_t capacity = self->sent[peer] % 3 == 2 ? LP_MIN(2 * bytes, LP_FRAME_MAX_BYTES) : bytes;
    void *frame = NULL;
    if (!succeeded(self->ops->acquire(rail, peer, capacity, &frame)))
        return false;
    CHECK((uintptr_t)frame % 16 == 0, "lent %p", frame);
    memset(frame, 0xee, capacity);
    fill_frame(frame, bytes, self->rank, peer, self->sent[peer]++);
    CHECK_OK(self->ops->commit(rail, peer, bytes));
    return true;
}

static inline bool try_receive(struct rank *self, int peer, size_t expected_bytes)
{
    static char expected[LP_FRAME_MAX_BYTES];
    struct lp_transport *rail = rail_of(self, self->received[peer]);
    const void *frame = NULL;
    size_t bytes = 0;
    if (!succeeded(self->ops->receive(rail, peer, 0, &frame, &bytes)))
        return false;
    CHECK((uintptr_t)frame % 16 == 0, "lent %p", frame);
    CHECK(bytes == expected_bytes, "got %zu bytes, not %zu", bytes, expected_bytes);
    fill_frame(expected, bytes, peer, self->rank, self->received[peer]++);
    CHECK(memcmp(frame, expected, bytes) == 0, "a frame of %zu bytes from rank %d differs", bytes,
          peer);
    CHECK_OK(self->ops->release(rail, peer));
    return true;
}

static inline bool try_flush(struct rank *self)
{
    bool drained = true;
    for (int rail = 0; rail < self->rail_count; rail++)
        drained &= succeeded(self->ops->progress(self->rails[rail]));
    return drained;
}

/* ---- Waiting ---- */

/* What an attempt to get on came to, and whom it waits for besides the sending side. */
struct attempt {
    bool advanced;
    bool finished;
    int awaited[MAX_RANKS];
    int awaited_count;
};

typedef struct attempt attempt_fn(struct rank *self, void *context);

enum { MAX_EVENTS = MAX_RANKS + MAX_RAILS * (LP_MOST_SEND_EVENTS + MAX_RANKS) };

static inline size_t arm(struct rank *self, const struct attempt *attempt, struct pollfd *events)
{
    size_t count = 0;
    for (int i = 0; i < attempt->awaited_count; i++) {
        int peer = attempt->awaited[i];
        CHECK_OK(
            self->ops->arm_receive(rail_of(self, self->received[peer]), peer, &events[count++]));
    }
    for (int rail = 0; rail < self->rail_count; rail++) {
        size_t before = count;
        CHECK_OK(self->ops->arm_send(self->rails[rail], events, &count));
        size_t most = LP_MOST_SEND_EVENTS + (self->independent_peers ? (size_t)self->size - 1 : 0);
        CHECK(count - before <= most, "%zu events", count - before);
    }
    return count;
}

static inline void disarm(struct rank *self)
{
    for (int rail = 0; self->ops->disarm && rail < self->rail_count; rail++)
        self->ops->disarm(self->rails[rail]);
}

/* Repeats an attempt until it finishes. It never spins, so that every wait tests a wake-up. */
static inline void drive(struct rank *self, attempt_fn *try, void *context)
{
    for (struct attempt last = try(self, context); !last.finished;) {
        if (last.advanced) {
            last = try(self, context);
            continue;
        }
        struct pollfd events[MAX_EVENTS];
        size_t count = arm(self, &last, events);
        last = try(self, context);
        if (!last.advanced && !last.finished)
            CHECK(poll(events, count, TIMEOUT_MS) > 0, "rank %d never woke", self->rank);
        disarm(self);
    }
}

/* A global order of frames, of which each rank sends and receives its own. */
struct transfer {
    int from;
    int to;
    size_t bytes;
};

struct cursors {
    const struct transfer *send;
    const struct transfer *receive;
    const struct transfer *end;
};

static inline struct attempt attempt_transfers(struct rank *self, void *context)
{
    struct cursors *at = context;
    struct attempt attempt = {0};
    while (at->send < at->end && at->send->from != self->rank)
        at->send++;
    while (at->receive < at->end && at->receive->to != self->rank)
        at->receive++;
    if (at->send < at->end && try_send(self, at->send->to, at->send->bytes)) {
        at->send++;
        attempt.advanced = true;
    }
    if (at->receive < at->end) {
        attempt.awaited[attempt.awaited_count++] = at->receive->from;
        if (try_receive(self, at->receive->from, at->receive->bytes)) {
            at->receive++;
            attempt.advanced = true;
        }
    }
    if (!attempt.advanced)
        attempt.finished = try_flush(self) && at->send == at->end && at->receive == at->end;
    return attempt;
}

static inline void run_transfers(struct rank *self, const struct transfer *order, size_t count)
{
    drive(self, attempt_transfers, &(struct cursors){order, order, count ? order + count : order});
}

static inline void run_transfer(struct rank *self, int from, int to, size_t bytes)
{
    run_transfers(self, &(struct transfer){from, to, bytes}, 1);
}

/* Sends to a peer that is not receiving, until the transport takes no more. */
static inline void fill_link(struct rank *self, int peer, size_t bytes)
{
    for (size_t accepted = 1; try_send(self, peer, bytes); accepted++)
        CHECK(accepted * bytes <= 64 << 20, "the transport buffers without bound");
}

/* Has every other rank receive the rest of what rank 0 has sent it, in frames of `bytes`. */
static inline void drain_links(struct rank *self, size_t bytes)
{
    if (self->rank == 0) {
        for (int peer = 1; peer < self->size; peer++)
            side_send(self, peer, &self->sent[peer], sizeof self->sent[peer]);
        run_transfers(self, NULL, 0);
        return;
    }
    uint64_t sent = 0;
    side_receive(self, 0, &sent, sizeof sent);
    while (self->received[0] < sent)
        run_transfer(self, 0, self->rank, bytes);
}

/* As a point-to-point send: done once its own peer is drained, whatever the others do. */
struct message {
    int peer;
    size_t frame_bytes;
    uint64_t last_frame;
};

static inline struct attempt attempt_message(struct rank *self, void *context)
{
    const struct message *message = context;
    int peer = message->peer;
    if (self->sent[peer] < message->last_frame)
        return (struct attempt){.advanced = try_send(self, peer, message->frame_bytes)};
    try_flush(self);
    bool drained = true;
    for (int rail = 0; rail < self->rail_count; rail++)
        drained &= self->ops->is_drained(self->rails[rail], peer);
    return (struct attempt){.finished = drained};
}

static inline struct attempt attempt_message_receipt(struct rank *self, void *context)
{
    const struct message *message = context;
    int peer = message->peer;
    bool advanced = try_receive(self, peer, message->frame_bytes);
    try_flush(self);
    return (struct attempt){advanced, .finished = self->received[peer] == message->last_frame,
                            .awaited = {peer}, .awaited_count = 1};
}

static inline void run_message(struct rank *self, int from, int to, size_t frame_bytes)
{
    enum { FRAMES = 100 };
    if (self->rank == from)
        drive(self, attempt_message, &(struct message){to, frame_bytes, self->sent[to] + FRAMES});
    if (self->rank == to)
        drive(self, attempt_message_receipt,
              &(struct message){from, frame_bytes, self->received[from] + FRAMES});
}

/* ---- Processes ---- */

/* Gives up root, which is exempt from limits and may look into any process. */
static inline void become_user(uid_t user)
{
    CHECK(geteuid() != 0 || setuid(user) == 0, "cannot become user %u", user);
    /* The kernel resets both when the user changes. */
    prctl(PR_SET_DUMPABLE, 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
}

/* The total size of this process's mappings whose line in /proc/self/maps contains `name`. */
static inline size_t mapped_bytes(const char *name)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    CHECK(maps, "no /proc");
    size_t total = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);) {
        char *dash = NULL;
        size_t start = strtoul(line, &dash, 16);
        if (strstr(line, name))
            total += strtoul(dash + 1, NULL, 16) - start;
    }
    fclose(maps);
    return total;
}

static inline void join_sockets(int *one, int *other, int flags)
{
    int ends[2];
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | flags, 0, ends) == 0, "too few descriptors");
    *one = ends[0];
    *other = ends[1];
}

static inline void close_sockets(const struct rank *rank)
{
    for (int peer = 0; peer < rank->size; peer++) {
        if (peer != rank->rank) {
            for (int rail = 0; rail < rank->rail_count; rail++)
                close(rank->frame_sockets[rail][peer]);
            close(rank->side_sockets[peer]);
        }
    }
}

static inline void expect_clean_exit(pid_t child)
{
    int status = 0;
    CHECK(waitpid(child, &status, 0) > 0 && status == 0, "a process ended with status %#x", status);
}

/* Runs `body` on `size` processes, which have sockets to each other but no transport yet. */
static inline void run_job_on_rails(const struct lp_transport_ops *ops, int size, int rails,
                                    void (*body)(struct rank *self))
{
    static struct rank ranks[MAX_RANKS];
    for (int rank = 0; rank < size; rank++) {
        ranks[rank] = (struct rank){.ops = ops, .rail_count = rails, .rank = rank, .size = size};
        for (int peer = 0; peer < rank; peer++) {
            for (int rail = 0; rail < rails; rail++)
                join_sockets(&ranks[rank].frame_sockets[rail][peer],
                             &ranks[peer].frame_sockets[rail][rank], SOCK_NONBLOCK);
            join_sockets(&ranks[rank].side_sockets[peer], &ranks[peer].side_sockets[rank], 0);
        }
    }
    fflush(NULL);
    for (int rank = 0; rank < size; rank++) {
        pid_t child = fork();
        CHECK(child >= 0, "cannot fork");
        if (child > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int other = 0; other < size; other++)
            if (other != rank)
                close_sockets(&ranks[other]);
        body(&ranks[rank]);
        close_transport(&ranks[rank]);
        exit(EXIT_SUCCESS);
    }
    for (int rank = 0; rank < size; rank++)
        close_sockets(&ranks[rank]);
    for (int rank = 0; rank < size; rank++)
        expect_clean_exit(-1);
}

static inline void run_job(const struct lp_transport_ops *ops, int size,
                           void (*body)(struct rank *self))
{
    run_job_on_rails(ops, size, 1, body);
}

/* Scales the number of frames. Soft-RoCE is slow, and ipoib is tcp under another name. */
static inline int effort(const struct lp_transport_ops *ops)
{
    if (ops == &lp_transport_ipoib)
        return 1;
    return ops == &lp_transport_verbs ? 3 : ops == &lp_transport_shm ? 10 : 5;
}

/* Seeded; as likely to be tiny, middling or large. */
static inline size_t random_size(uint64_t seed)
{
    static const size_t limits[] = {300, 300, 5000, LP_FRAME_MAX_BYTES};
    uint64_t random = lp_hash(1, seed);
    return 1 + (random >> 8) % limits[random % LP_LENGTH(limits)];
}

#endif
