/* Callers and the p2p thread take turns at moving messages. A scenario that loses a hand-over
 * hangs, and ThreadSanitizer finds two threads that serve at once. */
#include <math.h>
#include <unistd.h>

#include "api/comm.h"
#include "base/fd.h"
#include "base/util.h"
#include "thread_job.h"

enum { CALLERS = 3, ROUNDS = 150, LARGE = 100000, BACKLOG = 100, MOST_CALLS = 30000 };

static const useconds_t lease_microseconds = (useconds_t)(1e6 * LP_LEASE_SECONDS);

static int32_t *make_message(size_t count, int32_t first)
{
    int32_t *values = malloc(count * sizeof *values);
    CHECK(values, "no memory");
    for (size_t i = 0; i < count; i++)
        values[i] = first + (int32_t)i;
    return values;
}

static void check_and_free(int32_t *values, size_t count, int32_t first)
{
    for (size_t i = 0; i < count; i++)
        CHECK(values[i] == first + (int32_t)i, "value %zu of message %d is %d", i, first,
              values[i]);
    free(values);
}

static lpcoll_result send_values(lpcoll_comm *comm, const int32_t *values, size_t count,
                                 int64_t tag, lpcoll_request **request)
{
    return lpcoll_send(comm, values, count, LPCOLL_INT32, 1 - lpcoll_comm_rank(comm), tag, request);
}

static lpcoll_result receive_values(lpcoll_comm *comm, int32_t *values, size_t count, int64_t tag,
                                    lpcoll_request **request)
{
    int peer = 1 - lpcoll_comm_rank(comm);
    return lpcoll_recv(comm, values, count, LPCOLL_INT32, peer, tag, NULL, request);
}

static void finish(lpcoll_request *request, bool by_testing)
{
    while (by_testing && lpcoll_request_test(request) == LPCOLL_PENDING)
        usleep(20);
    CHECK_OK(lpcoll_request_wait(request));
    lpcoll_request_free(request);
}

static lpcoll_result ping_pong(lpcoll_comm *comm)
{
    int32_t value = 0;
    if (lpcoll_comm_rank(comm) == 1)
        LP_TRY(receive_values(comm, &value, 1, -1, NULL));
    LP_TRY(send_values(comm, &value, 1, -1, NULL));
    return lpcoll_comm_rank(comm) == 0 ? receive_values(comm, &value, 1, -1, NULL) : LPCOLL_SUCCESS;
}

static void take_lease(lpcoll_comm *comm)
{
    for (int i = 0; i < 10; i++)
        CHECK_OK(ping_pong(comm));
}

/* ---- Every form of call, from several threads ---- */

struct caller {
    lpcoll_comm *comm;
    int tag;
};

/* Two messages each way, so that a blocking call follows a request with the same tag. */
static void exchange_two(const struct caller *caller, size_t count, int32_t first, unsigned *seed)
{
    lpcoll_comm *comm = caller->comm;
    int32_t *out[] = {make_message(count, first), make_message(count, first + 1)};
    int32_t *in[] = {make_message(count, -1), make_message(count, -1)};
    lpcoll_request *requests[3];
    CHECK_OK(send_values(comm, out[0], count, caller->tag, &requests[0]));
    CHECK_OK(receive_values(comm, in[0], count, caller->tag, &requests[1]));
    if (rand_r(seed) % 2) {
        CHECK_OK(receive_values(comm, in[1], count, caller->tag, &requests[2]));
        CHECK_OK(send_values(comm, out[1], count, caller->tag, NULL));
    } else {
        CHECK_OK(send_values(comm, out[1], count, caller->tag, &requests[2]));
        CHECK_OK(receive_values(comm, in[1], count, caller->tag, NULL));
    }
    for (size_t i = 0; i < LP_LENGTH(requests); i++)
        finish(requests[i], rand_r(seed) % 8 == 0);
    for (int i = 0; i < 2; i++) {
        check_and_free(in[i], count, first + i);
        free(out[i]);
    }
}

static void *call_in_every_form(void *argument)
{
    static const size_t counts[] = {1, 50, 3000, 1, 20000};
    const struct caller *caller = argument;
    unsigned seed = (unsigned)(2 * caller->tag + lpcoll_comm_rank(caller->comm));
    for (int round = 0; round < ROUNDS; round++) {
        exchange_two(caller, counts[(size_t)round % LP_LENGTH(counts)],
                     1000 * caller->tag + 2 * round, &seed);
        if (rand_r(&seed) % 4 == 0) /* the next call comes about when the lease lapses */
            usleep((useconds_t)rand_r(&seed) % (2 * lease_microseconds));
    }
    return NULL;
}

static void one_caller(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    call_in_every_form(&(struct caller){comm, 0});
}

static void several_callers(struct job *job, lpcoll_comm *comm)
{
    (void)job;
    struct caller callers[CALLERS];
    pthread_t threads[CALLERS];
    for (int i = 0; i < CALLERS; i++) {
        callers[i] = (struct caller){comm, i};
        CHECK(pthread_create(&threads[i], NULL, call_in_every_form, &callers[i]) == 0, "no thread");
    }
    for (int i = 0; i < CALLERS; i++)
        pthread_join(threads[i], NULL);
}

/* ---- The p2p thread comes back ---- */

static void requests_move_after_a_run_of_calls(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    for (int idle_rank = 0; idle_rank < 2; idle_rank++) {
        int32_t *values = make_message(LARGE, rank == 0 ? 7 : -1);
        lpcoll_request *request = NULL;
        lpcoll_request **slot = rank == idle_rank ? &request : NULL;
        take_lease(comm);
        CHECK_OK(rank == 0 ? send_values(comm, values, LARGE, 0, slot)
                           : receive_values(comm, values, LARGE, 0, slot));
        barrier(job);
        if (request)
            finish(request, false);
        check_and_free(values, LARGE, 7);
    }
}

/* Rank 0 sends more than a link holds, while rank 1 makes only calls that need not read. */
static void early_messages_come_during_a_run_of_sends(struct job *job, lpcoll_comm *comm)
{
    static atomic_bool has_sent;
    static int pings;
    enum { COUNT = 16000 };
    int32_t *values = make_message(COUNT, 0);
    take_lease(comm);
    if (lpcoll_comm_rank(comm) == 0) {
        for (int i = 0; i < BACKLOG; i++)
            CHECK_OK(send_values(comm, values, COUNT, 0, NULL));
        atomic_store(&has_sent, true);
        barrier(job);
        for (int i = 0; i < pings; i++)
            CHECK_OK(receive_values(comm, values, 1, 1, NULL));
    } else {
        for (pings = 0; !atomic_exchange(&has_sent, false); pings++) {
            CHECK_OK(send_values(comm, values, 1, 1, NULL));
            usleep(lease_microseconds / 10);
        }
        barrier(job);
        for (int i = 0; i < BACKLOG; i++)
            CHECK_OK(receive_values(comm, values, COUNT, 0, NULL));
    }
    check_and_free(values, COUNT, 0);
}

/* ---- A run of calls in whose gaps the p2p thread never gets the turn ---- */

static struct lp_turn *hold_turn(lpcoll_comm *comm)
{
    struct lp_turn *turn = &comm->p2p.server.turn;
    while (!lp_turn_take(turn, LP_TURN_CLAIM))
        continue;
    return turn;
}

/* Returns the thread's timer, which callers can then no longer set. */
static int shut_out_thread(lpcoll_comm *comm)
{
    struct lp_turn *turn = hold_turn(comm);
    int timer = turn->timer;
    lp_doorbell_ring(turn->doorbell);
    while (turn->timer == timer) {
        usleep(100);
        pthread_mutex_lock(&turn->lock);
        if (turn->thread == LP_THREAD_PARKED && isinf(turn->timer_due))
            turn->timer = -1;
        pthread_mutex_unlock(&turn->lock);
    }
    lp_turn_leave(turn, 0, true);
    return timer;
}

static void let_thread_in(lpcoll_comm *comm, int timer)
{
    struct lp_turn *turn = &comm->p2p.server.turn;
    pthread_mutex_lock(&turn->lock);
    turn->timer = timer;
    turn->timer_due = INFINITY;
    pthread_mutex_unlock(&turn->lock);
    lp_turn_add_sleepers(turn, 0); /* which sets it */
}

static void a_receive_moves_during_a_run_of_sends(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    int32_t *values = make_message(LARGE, rank == 1 ? 7 : -1);
    take_lease(comm);
    if (rank == 0) {
        lpcoll_request *request = NULL;
        CHECK_OK(receive_values(comm, values, LARGE, 0, &request));
        int timer = shut_out_thread(comm);
        barrier(job);
        for (int i = 0; request->result == LPCOLL_PENDING; i++) {
            CHECK(i < MOST_CALLS, "the receive stands still");
            CHECK_OK(send_values(comm, values, 0, 1, NULL));
            usleep(lease_microseconds);
        }
        let_thread_in(comm, timer);
        finish(request, false);
    } else {
        barrier(job);
        CHECK_OK(send_values(comm, values, LARGE, 0, NULL));
    }
    barrier(job);
    check_and_free(values, LARGE, 7);
}

/* Rank 0 makes calls that never sleep, until one finds that the thread is needed for its receive
 * from rank 2. That is then to fail. */
static void expect_from_run_of_calls(lpcoll_comm *comm, int timer, lpcoll_request *request,
                                     lpcoll_result expected)
{
    static lpcoll_request *others[MOST_CALLS];
    int count = 0;
    while (!lp_turn_is_reserved(&comm->p2p.server.turn)) {
        CHECK(count < MOST_CALLS, "the calls hide rank 2");
        CHECK_OK(receive_values(comm, &(int32_t){0}, 0, 0, &others[count++]));
        usleep(lease_microseconds);
    }
    let_thread_in(comm, timer);
    CHECK(lpcoll_request_wait(request) == expected && lpcoll_last_error_rank() == 2, "%s",
          lpcoll_last_error());
    lpcoll_request_free(request);
    while (count > 0)
        lpcoll_request_free(others[--count]);
}

/* Rank 0 then has all that rank 2 has sent before. */
static void greet_from_rank_2(lpcoll_comm *comm)
{
    int32_t value = 0;
    if (lpcoll_comm_rank(comm) == 2)
        CHECK_OK(lpcoll_send(comm, &value, 1, LPCOLL_INT32, 0, -1, NULL));
    if (lpcoll_comm_rank(comm) == 0)
        CHECK_OK(lpcoll_recv(comm, &value, 1, LPCOLL_INT32, 2, -1, NULL, NULL));
}

static void a_run_of_calls_hides_no_rank_that_has_closed(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    int32_t value = 0;
    lpcoll_request *request = NULL;
    int timer = -1;
    greet_from_rank_2(comm);
    if (rank == 0) {
        timer = shut_out_thread(comm);
        CHECK_OK(lpcoll_recv(comm, &value, 1, LPCOLL_INT32, 2, 0, NULL, &request));
    }
    barrier(job);
    if (rank == 2)
        lp_comm_close(comm);
    if (rank == 0)
        expect_from_run_of_calls(comm, timer, request, LPCOLL_ERROR_PEER);
    barrier(job);
}

/* A rank stands still while its turn is held. */
static void a_run_of_calls_hides_no_rank_that_has_stopped(struct job *job, lpcoll_comm *comm)
{
    int rank = lpcoll_comm_rank(comm);
    int32_t *values = make_message(LARGE, 0);
    lpcoll_request *request = NULL;
    if (rank == 2)
        CHECK_OK(lpcoll_send(comm, values, LARGE, LPCOLL_INT32, 0, 0, &request));
    greet_from_rank_2(comm);
    struct lp_turn *turn = rank == 2 ? hold_turn(comm) : NULL;
    barrier(job);
    if (rank == 0) {
        int timer = shut_out_thread(comm);
        lp_comm_set_timeout(comm, 0.2);
        CHECK_OK(lpcoll_recv(comm, values, LARGE, LPCOLL_INT32, 2, 0, NULL, &request));
        expect_from_run_of_calls(comm, timer, request, LPCOLL_ERROR_TIMEOUT);
    }
    barrier(job);
    if (turn) {
        lp_turn_leave(turn, 0, true);
        lpcoll_request_free(request);
    }
    free(values);
}

/* ---- The end comes during a caller's turn ---- */

static void *close_soon(void *comm)
{
    usleep(5 * lease_microseconds);
    lp_comm_close(comm);
    return NULL;
}

static void close_during(struct job *job, lpcoll_comm *comm, lpcoll_result (*call)(lpcoll_comm *))
{
    int rank = lpcoll_comm_rank(comm);
    pthread_t thread;
    take_lease(comm);
    barrier(job);
    if (rank == 0)
        CHECK(pthread_create(&thread, NULL, close_soon, comm) == 0, "no thread");
    lpcoll_result result = LPCOLL_SUCCESS;
    while (result == LPCOLL_SUCCESS)
        result = call(comm);
    bool is_own = result == LPCOLL_ERROR_ABORTED || result == LPCOLL_ERROR_ARGUMENT;
    CHECK(rank == 0 ? is_own : result == LPCOLL_ERROR_PEER, "%s", lpcoll_last_error());
    if (rank == 0)
        pthread_join(thread, NULL);
}

static lpcoll_result receive_in_vain(lpcoll_comm *comm)
{
    return receive_values(comm, &(int32_t){0}, 1, 0, NULL);
}

static void close_during_a_receive(struct job *job, lpcoll_comm *comm)
{
    close_during(job, comm, receive_in_vain);
}

static void close_during_a_run_of_calls(struct job *job, lpcoll_comm *comm)
{
    close_during(job, comm, ping_pong);
}

int main(void)
{
    static const char *const transports[] = {"tcp", "shm"};
    static void (*const scenarios[])(struct job *, lpcoll_comm *) = {
        one_caller,
        several_callers,
        requests_move_after_a_run_of_calls,
        early_messages_come_during_a_run_of_sends,
        a_receive_moves_during_a_run_of_sends,
        close_during_a_receive,
        close_during_a_run_of_calls,
    };
    for (size_t i = 0; i < LP_LENGTH(transports); i++) {
        for (size_t j = 0; j < LP_LENGTH(scenarios); j++)
            run_job(&(struct job){.transport = transports[i], .scenario = scenarios[j], .size = 2});
    }
    /* On shm only a socket beside the link tells that a rank has closed. */
    run_job(&(struct job){"shm", a_run_of_calls_hides_no_rank_that_has_closed, .size = 3});
    run_job(&(struct job){"shm", a_run_of_calls_hides_no_rank_that_has_stopped, .size = 3});
    return 0;
}
