/* What a rank reads from its peers: TCP framing, the reducer's messages, and gossip. The first byte
 * chooses among them. Each starts from something well formed, so none needs seeds. */
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"
#include "control/gossip.h"
#include "fuzz.h"
#include "reduce/reducer.h"
#include "transport/table.h"

enum { RANKS = 3, PEER = 1, MOST_COUNT = 1024 };

struct input {
    const uint8_t *data;
    size_t size;
};

/* Zero once the input has run out. */
static size_t take(struct input *input)
{
    if (input->size == 0)
        return 0;
    input->size--;
    return *input->data++;
}

static size_t take_wide(struct input *input)
{
    size_t low = take(input);
    return low + 256 * take(input);
}

static void damage(struct input *input, void *bytes, size_t size, size_t times)
{
    for (size_t i = 0; i < times; i++) {
        size_t at = take_wide(input) % size;
        ((uint8_t *)bytes)[at] ^= (uint8_t)take(input);
    }
}

static void open_pair(int ends[2])
{
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0, "no sockets");
}

/* ---- TCP framing ---- */

static struct lp_transport *open_tcp(int rank, int fd)
{
    static const int host_of[RANKS] = {0};
    struct lp_transport *tcp = NULL;
    struct lp_offer offer = {{0}};
    CHECK_OK(lp_transport_tcp.open(&(struct lp_transport_config){rank, RANKS, host_of, .rail = 0},
                                   &tcp));
    CHECK_OK(tcp->ops->offer(tcp, PEER - rank, &(struct lp_pair_socket){.fd = fd}, &offer));
    CHECK_OK(tcp->ops->connect(tcp, PEER - rank, &offer));
    return tcp;
}

/* Returns the size of what a sender puts on the wire for a few frames. */
static size_t record_stream(struct input *input, char *stream, size_t capacity)
{
    int ends[2];
    open_pair(ends);
    struct lp_transport *tcp = open_tcp(PEER, ends[0]);
    for (size_t frames = 1 + take(input) % 4; frames > 0; frames--) {
        size_t bytes = 1 + take_wide(input) % (capacity / 5);
        void *frame = NULL;
        CHECK_OK(tcp->ops->acquire(tcp, 0, bytes, &frame));
        memset(frame, (int)frames, bytes);
        CHECK_OK(tcp->ops->commit(tcp, 0, bytes));
    }
    CHECK_OK(tcp->ops->progress(tcp));
    ssize_t size = read(ends[1], stream, capacity);
    CHECK(size > 0, "nothing was sent");
    tcp->ops->close(tcp);
    close(ends[0]);
    close(ends[1]);
    return (size_t)size;
}

static void fuzz_framing(struct input *input)
{
    static char stream[16384];
    size_t size = record_stream(input, stream, sizeof stream);
    size_t damages = take(input) % 4;
    damage(input, stream, size, damages);

    int ends[2];
    open_pair(ends);
    struct lp_transport *tcp = open_tcp(0, ends[0]);
    lpcoll_result result = LPCOLL_PENDING;
    for (size_t written = 0, received = 0; written < size && result == LPCOLL_PENDING;) {
        size_t chunk = input->size ? 1 + take_wide(input) : size;
        chunk = LP_MIN(chunk, size - written);
        if (write(ends[1], stream + written, chunk) != (ssize_t)chunk)
            break;
        written += chunk;
        const void *frame = NULL;
        size_t bytes = 0;
        while ((result = tcp->ops->receive(tcp, PEER, 0, &frame, &bytes)) == LPCOLL_SUCCESS) {
            received += bytes;
            CHECK(bytes > 0 && received < written, "%zu bytes of %zu", received, written);
            CHECK(memmem(stream, written, frame, bytes), "a frame that was never sent");
            CHECK_OK(tcp->ops->release(tcp, PEER));
        }
    }
    CHECK(result == LPCOLL_PENDING || (damages && result == LPCOLL_ERROR_PEER), "%d", result);
    tcp->ops->close(tcp);
    close(ends[0]);
    close(ends[1]);
}

/* ---- Messages ---- */

static const char *const codecs[] = {
    "exact",
    "lossless",
    "bf16",
    "fp16",
    "int8",
    "int3:refine=2",
    "int5:block=16:rounding=dither",
    "e4m3",
    "e3m2:scale=none",
    "mxfp4",
    "nvfp4",
    "adaptive:bits=4.5",
    "adaptive:atol=1e-3",
    "adaptive:tol=.1",
    "adaptive:tol=1e-10",
};

/* Gives a step that has sources a damaged copy of what a peer would send it. */
static void feed_step(struct input *input, struct lp_reducer *reducer, const struct lp_step *step)
{
    static _Alignas(64) struct lp_reducer_memory memory;
    char *produced = calloc(reducer->layout->message_bytes, 1);
    struct lp_step sender = {step->shard, .role = LP_PARTIAL, .adds_input = true,
                             .target_count = 1};
    CHECK_OK(lp_reducer_run(reducer, &(struct lp_piece){&sender, .produced = produced}, &memory));
    size_t size = lp_message_bytes(produced);
    size_t cut = take_wide(input) % size;
    size -= cut;
    char *message = copy_of(produced, size, 0);
    if (size >= sizeof(struct lp_message)) /* or its length would give every cut away */
        ((struct lp_message *)message)->bytes = (uint32_t)size;
    size_t damages = input->size / 3;
    damage(input, message, size, damages);

    struct lp_piece piece = {step,
                             0,
                             step->source_count - 1,
                             {message, size},
                             .produced = lp_step_makes_message(step) ? produced : NULL};
    lpcoll_result result = lp_reducer_run(reducer, &piece, &memory);
    /* Damage to a length can make a message that was cut short well formed again. */
    CHECK(result == LPCOLL_SUCCESS || result == LPCOLL_ERROR_PEER, "%s", lpcoll_last_error());
    CHECK(damages || (result == LPCOLL_SUCCESS) == !cut, "%d, with %zu bytes cut", result, cut);
    free(message);
    free(produced);
}

static void fuzz_message(struct input *input)
{

    static uint16_t values[4 * MOST_COUNT]; /* finite, as any of the float types */
    for (size_t i = 0; i < LP_LENGTH(values); i++)
        values[i] = (uint16_t)(0x3c00 + i * 37 % 0x400);

    lpcoll_array array = {.input = values, .count = 1 + take_wide(input) % MOST_COUNT};
    array.dtype = (lpcoll_dtype)(take(input) % (LPCOLL_BFLOAT16 + 1));
    array.codec = codecs[take(input) % LP_LENGTH(codecs)];
    array.output = malloc(array.count * (array.dtype == LPCOLL_FLOAT64   ? 8
                                         : array.dtype == LPCOLL_FLOAT32 ? 4
                                                                         : 2));
    struct lp_arguments arguments = {LP_ALLREDUCE, &array, 1, LPCOLL_AVG,
                                     .algorithm = take(input) % 2 ? "ring" : "direct"};
    struct lp_topology topology;
    struct lp_call call;
    struct lp_segment segment;
    struct lp_schedule schedule;
    struct lp_shard shards[RANKS + 1];
    struct lp_layout layout;
    CHECK_OK(lp_topology_init(&topology, RANKS, (const uint64_t[RANKS]){0}));
    CHECK_OK(
        lp_call_init(&call, &segment, &arguments, &(struct lp_context){.topology = &topology}));
    CHECK_OK(lp_schedule_build(&schedule, call.algorithm, &topology, 0, 0));
    lp_layout_init(&layout, shards, &call, &schedule);

    struct lp_reducer reducer = {.layout = &layout, .schedule = &schedule};
    const struct lp_step *step = &schedule.steps[take(input) % (size_t)schedule.step_count];
    if (step->source_count > 0)
        feed_step(input, &reducer, step);
    lp_schedule_free(&schedule);
    lp_topology_free(&topology);
    free(array.output);
}

/* ---- Gossip ---- */

static void check_dial_request(void *context, int peer, int channel)
{
    (void)context, (void)channel;
    CHECK(peer > 0 && peer < RANKS, "rank %d asks for a dial", peer);
}

static void fuzz_gossip(struct input *input)
{
    static struct lp_gossip gossip;
    struct lp_neighbour neighbour = {.rank = PEER, .fd = -1};
    int ends[2];
    open_pair(ends);
    CHECK_OK(
        lp_gossip_init(&gossip, 0, RANKS, (struct lp_gossip_listener){check_dial_request, NULL}));
    TAILQ_INSERT_TAIL(&gossip.neighbours, &neighbour, link);
    lp_neighbour_attach(&neighbour, ends[0], 1);
    lp_gossip_greet(&gossip, &neighbour);
    lp_gossip_enter(&gossip, &(struct lp_signature){.call = 1, .hash = 1}, 1);
    while (input->size > 0) {
        struct lp_control_message message;
        memset(&message, take(input) % 2 ? 0xff : 0, sizeof message);
        message.kind = (uint32_t)take(input);
        damage(input, &message, sizeof message, take(input) % 16);
        CHECK(write(ends[1], &message, sizeof message) == sizeof message, "the socket is full");
        lp_gossip_serve(&gossip, &neighbour);
        lp_gossip_serve_tree(&gossip, &(double){1});
        lp_gossip_ping(&gossip);
        lp_gossip_spread_changes(&gossip);
        struct lp_error error = lp_gossip_error(&gossip, &gossip.failure);
        CHECK(error.rank >= LP_NO_RANK && error.rank < RANKS, "rank %d", error.rank);
        CHECK(memchr(error.message, '\0', sizeof error.message), "the message has no end");
    }
    lp_gossip_leave(&gossip, 2);
    lp_gossip_free(&gossip);
    close(ends[0]);
    close(ends[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static void (*const parsers[])(struct input *) = {fuzz_framing, fuzz_message, fuzz_gossip};
    struct input input = {data, size};
    size_t parser = take(&input) % LP_LENGTH(parsers);
    parsers[parser](&input);
    return 0;
}
