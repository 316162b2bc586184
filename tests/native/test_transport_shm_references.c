/* Frames that refer to their sender's memory: what a receiver gets, and when a sender is free. */
#include <sys/mman.h>
#include <sys/uio.h>

#include "transport/shm/reference.h"
#include "transport_job.h"

enum { HEAD = 64, PART = 20000, AHEAD = 300000, FRAME = HEAD + PART };

static char values[PART + AHEAD], targets[PART + AHEAD + 1];

static void connect_pair(struct rank *self, enum lp_cma cma)
{
    self->cma = cma;
    prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY); /* for Yama, if the kernel has it */
    fill_frame(values, sizeof values, 0, 1, 7);
    connect_all(self);
}

/* Rank 0 sends the first part of `source` and offers the rest. */
static void offer(struct rank *self, const char *source)
{
    void *frame = NULL;
    if (self->rank == 0) {
        CHECK_OK(self->ops->acquire(self->rails[0], 1, FRAME, &frame));
        memset(frame, 'h', FRAME);
        struct lp_iovec iovec;
        lp_iovec_init(&iovec, sizeof values);
        lp_iovec_add(&iovec, (char *)frame + HEAD, source, PART);
        iovec.ahead = AHEAD;
        CHECK_OK(self->ops->commit_iovec(self->rails[0], 1, FRAME, &iovec));
    }
    memset(targets, 0, sizeof targets);
    barrier(self);
}

static bool try_to_take(struct rank *self, struct lp_scatter *scatter)
{
    const void *frame = NULL;
    size_t bytes = 0;
    CHECK_OK(self->ops->peek(self->rails[0], 0, &frame, &bytes));
    if (!succeeded(self->ops->receive_into(self->rails[0], 0, scatter, &frame)))
        return false;
    CHECK(bytes == FRAME && ((const char *)frame)[HEAD - 1] == 'h', "the frame differs");
    CHECK_OK(self->ops->release(self->rails[0], 0));
    return true;
}

static struct attempt attempt_taking(struct rank *self, void *context)
{
    return (struct attempt){.finished = try_to_take(self, context), .awaited_count = 1};
}

static struct attempt attempt_answer(struct rank *self, void *context)
{
    return (struct attempt){.finished =
                                succeeded(self->ops->taken_ahead(self->rails[0], 1, context))};
}

static struct lp_scatter whole_part(size_t room)
{
    return (struct lp_scatter){1, room, .at = {{HEAD, PART, targets}}};
}

/* Rank 1 receives, and both must find that it took so many bytes ahead. */
static void expect_ahead(struct rank *self, struct lp_scatter scatter, size_t expected)
{
    if (self->rank == 0) {
        drive(self, attempt_answer, &scatter.ahead);
        CHECK(try_flush(self) && self->ops->is_drained(self->rails[0], 1), "it is not drained");
    } else {
        drive(self, attempt_taking, &scatter);
        size_t bytes = scatter.at[0].bytes + expected;
        CHECK(memcmp(targets, values + (scatter.at[0].offset - HEAD), bytes) == 0,
              "the values differ");
        CHECK(memcmp(targets + bytes, targets + bytes + 1, sizeof targets - bytes - 1) == 0 &&
                  targets[bytes] == 0,
              "it wrote further");
    }
    CHECK(scatter.ahead == expected, "rank %d counts %zu bytes ahead", self->rank, scatter.ahead);
    barrier(self);
}

static void expect_pending(struct rank *self)
{
    if (self->rank == 0)
        CHECK(!try_flush(self) && !self->ops->is_drained(self->rails[0], 1), "nobody has read it");
    barrier(self);
}

static void a_receiver_takes_all_that_is_ahead_or_none(struct rank *self)
{
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    for (int round = 0; round < 10; round++) { /* which uses each cell again */
        offer(self, values);
        expect_pending(self);
        expect_ahead(self, whole_part(AHEAD), AHEAD);
        offer(self, values);
        expect_ahead(self, whole_part(AHEAD - 1), 0);
        offer(self, values);
        expect_ahead(self, (struct lp_scatter){1, AHEAD, .at = {{HEAD + 5, PART - 9, targets}}}, 0);
        run_transfer(self, 0, 1, round % 2 ? 8 : 5000);
    }
}

static void an_ordinary_receive_gets_the_whole_frame(struct rank *self)
{
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    offer(self, values);
    size_t bytes = 1;
    for (int i = 0; self->rank == 1 && i < 2; i++) {
        const void *frame = NULL;
        CHECK_OK(self->ops->receive(self->rails[0], 0, 0, &frame, &bytes));
        CHECK(memcmp((const char *)frame + HEAD, values, PART) == 0, "the values differ");
    }
    if (self->rank == 0) {
        drive(self, attempt_answer, &bytes);
        CHECK(bytes == 0, "%zu bytes count as taken", bytes);
    }
    barrier(self);
}

/* The sender copies what was refused, and refers to nothing more. */
static void expect_two_copies(struct rank *self, const char *source)
{
    offer(self, source);
    expect_pending(self);
    expect_ahead(self, whole_part(AHEAD), 0);
    offer(self, source);
    CHECK(try_flush(self), "a second frame refers");
    barrier(self);
    expect_ahead(self, whole_part(AHEAD), 0);
}

static void the_kernel_may_forbid_it_at_any_time(struct rank *self)
{
    become_user(60004);
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    offer(self, values);
    expect_ahead(self, whole_part(AHEAD), AHEAD);
    prctl(PR_SET_DUMPABLE, 0);
    expect_two_copies(self, values);
    prctl(PR_SET_DUMPABLE, 1); /* for LeakSanitizer */
}

static void a_receiver_may_forbid_it(struct rank *self)
{
    connect_pair(self, self->rank == 0 ? LP_CMA_WHERE_ALLOWED : LP_CMA_NEVER);
    expect_two_copies(self, values);
}

/* As with a driver's memory, which the kernel does not hand to others. */
static void a_read_may_stop_at_any_page(struct rank *self)
{
    size_t readable = lp_round_up(PART, (size_t)getpagesize());
    char *source = mmap(NULL, sizeof values, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(source != MAP_FAILED && mprotect(source, readable, PROT_READ | PROT_WRITE) == 0,
          "no memory");
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    memcpy(source, values, PART);
    expect_two_copies(self, source);
}

static void expect_nothing(struct rank *self)
{
    struct lp_scatter scatter = whole_part(AHEAD);
    for (int i = 0; self->rank == 1 && i < 3; i++) {
        CHECK(!try_to_take(self, &scatter), "it took the sender's own memory");
        CHECK(self->ops->receive(self->rails[0], 0, 0, &(const void *){NULL}, &(size_t){0}) ==
                  LPCOLL_PENDING,
              "it took half a frame");
    }
}

static void nothing_is_read_after_unpin(struct rank *self)
{
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    offer(self, values);
    self->ops->unpin(self->rails[0]);
    barrier(self);
    expect_nothing(self);
    barrier(self);
}

static void nothing_is_read_after_close(struct rank *self)
{
    connect_pair(self, LP_CMA_WHERE_ALLOWED);
    offer(self, values);
    if (self->rank == 0)
        close_transport(self);
    barrier(self);
    expect_nothing(self);
    barrier(self);
}

/* The child has the same addresses, as a later process with the sender's id might. */
static void another_process_does_not_pass_for_the_sender(void)
{
    static uint64_t cookie = 1;
    pid_t child = fork();
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        pause();
    }
    cookie = 2;
    static char frame[FRAME];
    struct lp_iovec iovec = {1, .at = {{frame + HEAD, values, PART}}};
    struct lp_reference reference;
    for (int is_sender = 0; is_sender < 2; is_sender++) {
        lp_reference_make(&reference, frame, &iovec, &cookie);
        lpcoll_result result = lp_reference_read(&reference, is_sender ? getpid() : child, frame,
                                                 FRAME, &(struct lp_scatter){0});
        CHECK(succeeded(result) == is_sender && lp_reference_is_refused(&reference) != is_sender,
              "the wrong process was believed");
    }
    lp_reference_make(&reference, frame, &iovec, &cookie);
    CHECK(!succeeded(
              lp_reference_read(&reference, getpid(), frame, FRAME - 1, &(struct lp_scatter){0})),
          "it wrote beyond the frame");
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

int main(void)
{
    char byte = 0;
    struct iovec one = {&byte, 1};
    if (process_vm_readv(getpid(), &one, 1, &one, 1, 0) != 1) {
        perror("skipped, since there is no cross-memory attach");
        return EXIT_SKIPPED;
    }
    another_process_does_not_pass_for_the_sender();
    run_job(&lp_transport_shm, 2, a_receiver_takes_all_that_is_ahead_or_none);
    run_job(&lp_transport_shm, 2, an_ordinary_receive_gets_the_whole_frame);
    run_job(&lp_transport_shm, 2, the_kernel_may_forbid_it_at_any_time);
    run_job(&lp_transport_shm, 2, a_receiver_may_forbid_it);
    run_job(&lp_transport_shm, 2, a_read_may_stop_at_any_page);
    run_job(&lp_transport_shm, 2, nothing_is_read_after_unpin);
    run_job(&lp_transport_shm, 2, nothing_is_read_after_close);
    return EXIT_SUCCESS;
}
