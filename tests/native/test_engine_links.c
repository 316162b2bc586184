/* A job that is too large to connect all pairs in set-up, with ranks as threads. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "api/comm.h"
#include "base/util.h"
#include "check.h"
#include "engine/connect.h"

/* Rank 0 and FAR have no link after set-up. */
enum { RANKS = LP_MOST_RANKS_FULLY_CONNECTED + 3, FAR = 12, COUNT = 40001 };

struct job {
    const char *transport;
    void (*scenario)(lpcoll_comm *comm, int rank);
    pthread_barrier_t barrier;
    union lp_peer_info info[RANKS];
};

static struct job job;

static int allgather(void *rank, const void *mine, void *all, size_t bytes)
{
    memcpy(&job.info[*(int *)rank], mine, bytes);
    pthread_barrier_wait(&job.barrier);
    memcpy(all, job.info, RANKS * bytes);
    return 0;
}

static bool is_linked(lpcoll_comm *comm, int peer)
{
    return lp_monitor_socket(comm->engine.monitor, peer, LP_DATA_CHANNEL) >= 0;
}

static int32_t *filled(int32_t value)
{
    int32_t *values = malloc(COUNT * sizeof *values);
    CHECK(values, "out of memory");
    for (size_t i = 0; i < COUNT; i++)
        values[i] = value;
    return values;
}

static void expect_and_free(int32_t *values, int32_t wanted)
{
    for (size_t i = 0; i < COUNT; i++)
        CHECK(values[i] == wanted, "element %zu is %d, not %d", i, values[i], wanted);
    free(values);
}

static void check_allreduce(lpcoll_comm *comm, int rank, const char *algorithm)
{
    int32_t *x = filled(rank + 1);
    CHECK_OK(lpcoll_allreduce(comm, x, x, COUNT, LPCOLL_INT32, LPCOLL_SUM, NULL, algorithm, NULL));
    expect_and_free(x, RANKS * (RANKS + 1) / 2);
}

/* ---- Scenarios ---- */

static void links_come_as_needed(lpcoll_comm *comm, int rank)
{
    check_allreduce(comm, rank, "ring");
    check_allreduce(comm, rank, "tree");
    lpcoll_comm *part = NULL;
    CHECK_OK(lpcoll_comm_split(comm, rank / 2, 0, &part));
    lpcoll_comm_destroy(part);
    CHECK(rank != 0 || !is_linked(comm, FAR), "a pair that needs no link has connected");
    pthread_barrier_wait(&job.barrier);

    check_allreduce(comm, rank, "direct");
    for (int peer = 0; peer < RANKS; peer++)
        CHECK(is_linked(comm, peer) == (peer != rank), "rank %d and rank %d", rank, peer);
}

/* Each root brings new pairs. Ranks that only send run ahead, and offer links to ranks that are
 * still in an earlier call, with frames under way. */
static void ranks_run_ahead(lpcoll_comm *comm, int rank)
{
    for (int root = 0; root < RANKS; root++) {
        usleep(lp_hash((uint64_t)root, (uint64_t)rank) % 8 ? 0 : 3000);
        int32_t *x = filled(rank + 1);
        lpcoll_array array = {x, x, COUNT, LPCOLL_INT32, NULL, NULL};
        if (root % 2) {
            CHECK_OK(lpcoll_broadcast(comm, &array, root, NULL));
            expect_and_free(x, root + 1);
        } else {
            CHECK_OK(lpcoll_reduce(comm, &array, LPCOLL_MAX, root, NULL));
            expect_and_free(x, rank == root ? RANKS : rank + 1);
        }
    }
}

/* It leaves while others have not yet read its last report. */
static void a_root_closes_at_once(lpcoll_comm *comm, int rank)
{
    int32_t slices[RANKS];
    for (int peer = 0; peer < RANKS; peer++)
        slices[peer] = 100 + peer;
    int32_t mine = 0;
    lpcoll_array array = {slices, &mine, 1, LPCOLL_INT32, NULL, NULL};
    CHECK_OK(lpcoll_scatter(comm, &array, 0, NULL));
    CHECK(mine == 100 + rank, "rank %d got %d", rank, mine);
}

static void unlinked_pairs_exchange_messages(lpcoll_comm *comm, int rank)
{
    int32_t *sent = filled(rank);
    int32_t *received = filled(-1);
    int sender = -1;
    lpcoll_request *send = NULL;
    CHECK_OK(lpcoll_send(comm, sent, COUNT, LPCOLL_INT32, (rank + FAR) % RANKS, 0, &send));
    check_allreduce(comm, rank, "tree");
    CHECK_OK(lpcoll_recv(comm, received, COUNT, LPCOLL_INT32, LPCOLL_ANY_RANK, 0, &sender, NULL));
    CHECK_OK(lpcoll_request_wait(send));
    lpcoll_request_free(send);
    CHECK((sender + FAR) % RANKS == rank, "rank %d received from rank %d", rank, sender);
    CHECK(rank != 0 || !is_linked(comm, FAR), "p2p has connected a pair for collectives");
    expect_and_free(received, sender);
    free(sent);
}

/* ---- Jobs ---- */

static void *be_rank(void *argument)
{
    int rank = *(int *)argument;
    lpcoll_options options = LPCOLL_OPTIONS_INIT;
    options.transport = job.transport;
    options.timeout = 120;
    lpcoll_comm *comm = NULL;
    CHECK_OK(lpcoll_comm_create(rank, RANKS, allgather, &rank, &options, &comm));
    job.scenario(comm, rank);
    lpcoll_comm_destroy(comm);
    return NULL;
}

static void run_job(void)
{
    int ranks[RANKS];
    pthread_t threads[RANKS];
    pthread_barrier_init(&job.barrier, NULL, RANKS);
    for (int rank = 0; rank < RANKS; rank++) {
        ranks[rank] = rank;
        CHECK(pthread_create(&threads[rank], NULL, be_rank, &ranks[rank]) == 0, "no thread");
    }
    for (int rank = 0; rank < RANKS; rank++)
        pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&job.barrier);
}

/* The arguments name other transports than the usual. */
int main(int argc, char **argv)
{
    static void (*const scenarios[])(lpcoll_comm *, int) = {links_come_as_needed, ranks_run_ahead,
                                                            a_root_closes_at_once,
                                                            unlinked_pairs_exchange_messages};
    char *usual[] = {"tcp", "auto", NULL};
    for (char **transport = argc > 1 ? argv + 1 : usual; *transport; transport++) {
        for (size_t i = 0; i < LP_LENGTH(scenarios); i++) {
            job = (struct job){.transport = *transport, .scenario = scenarios[i]};
            run_job();
        }
    }
    return 0;
}
