/* The rendezvous at an address through the C API, with threads for ranks. */
#include <arpa/inet.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "bootstrap/rendezvous/lookup.h"
#include "bootstrap/rendezvous/runs.h"
#include "check.h"

enum { RANKS = 3 };

static char address[32];

/* A host of this process's own, and a port below those that the kernel gives out. */
static void choose_address(void)
{
    uint32_t host = 127U << 24 | (uint32_t)(2 + getpid() % 0xfffff0);
    struct sockaddr_in free_one = {AF_INET, .sin_addr = {htonl(host)}};
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    uint16_t port = 20000;
    do {
        CHECK(++port < 29000, "no port is free");
        free_one.sin_port = htons(port);
    } while (bind(probe, (struct sockaddr *)&free_one, sizeof free_one) != 0);
    close(probe);
    snprintf(address, sizeof address, "%s:%d", inet_ntoa(free_one.sin_addr), port);
}

static void *run_rank(void *argument)
{
    int rank = *(int *)argument;
    lpcoll_comm *comm = NULL;
    int size = rank == 1 ? 2 : RANKS;
    lpcoll_result result = lpcoll_comm_create_from_address(address, rank, size, NULL, &comm);
    CHECK(result == LPCOLL_ERROR_MISMATCH && !comm, "%d", result);
    CHECK(lpcoll_last_error_rank() == (rank == 1 ? 0 : 1), "%d", lpcoll_last_error_rank());
    CHECK(strstr(lpcoll_last_error(), "rank 0 has 3, rank 1 has 2"), "%s", lpcoll_last_error());

    for (int turn = 0; turn < RANKS; turn++) {
        int32_t x = 1 << rank;
        CHECK_OK(
            lpcoll_comm_create_from_address(address, (rank + turn) % RANKS, RANKS, NULL, &comm));
        CHECK_OK(lpcoll_allreduce(comm, &x, &x, 1, LPCOLL_INT32, LPCOLL_SUM, NULL, NULL, NULL));
        CHECK(x == 7 && lpcoll_comm_rank(comm) == (rank + turn) % RANKS, "%d", x);
        lpcoll_comm_destroy(comm);
    }
    return NULL;
}

static void test_a_mismatch_and_then_each_rank_as_rank_0(void)
{
    int ranks[RANKS] = {0, 1, 2};
    pthread_t threads[RANKS];
    for (int i = 0; i < RANKS; i++)
        CHECK(pthread_create(&threads[i], NULL, run_rank, &ranks[i]) == 0, "no thread");
    for (int i = 0; i < RANKS; i++)
        pthread_join(threads[i], NULL);
}

static int always(void *context)
{
    (void)context;
    return 1;
}

static void ignore(void *context, lpcoll_log_level level, const char *message)
{
    (void)context, (void)level, (void)message;
}

static void expect(lpcoll_result expected, int blamed, const char *at, int rank, int size,
                   const lpcoll_options *options)
{
    lpcoll_comm *comm = (lpcoll_comm *)&comm;
    lpcoll_result result = lpcoll_comm_create_from_address(at, rank, size, options, &comm);
    CHECK(result == expected && lpcoll_last_error_rank() == blamed && !comm, "%d, rank %d: %s",
          result, lpcoll_last_error_rank(), lpcoll_last_error());
}

static void test_failures(void)
{
    expect(LPCOLL_ERROR_ARGUMENT, -1, NULL, 0, 2, NULL);
    expect(LPCOLL_ERROR_ARGUMENT, -1, "node1", 0, 1, NULL);
    expect(LPCOLL_ERROR_ARGUMENT, -1, address, 2, 2, NULL);
    expect(LPCOLL_ERROR_ARGUMENT, -1, address, 0, 2, &(lpcoll_options){0});
    lpcoll_result result = lpcoll_comm_create_from_address(address, 0, 2, NULL, NULL);
    CHECK(result == LPCOLL_ERROR_ARGUMENT, "%d", result);
    for (int rank = 0; rank < 2; rank++) {
        lpcoll_options hasty = {sizeof hasty, .timeout = 0.02, .log = ignore};
        expect(LPCOLL_ERROR_TIMEOUT, 1 - rank, address, rank, 2, &hasty);
        lpcoll_options interrupted = {sizeof interrupted, .interrupted = always};
        expect(LPCOLL_ERROR_ABORTED, rank, address, rank, 2, &interrupted);
    }
}

static void test_a_lookup_is_awaited_or_abandoned(void)
{
    struct lp_endpoint endpoint = {.host = "127.0.0.7", .port = 9};
    struct lp_lookup *lookup = NULL;
    CHECK_OK(lp_lookup_start(&endpoint, &lookup));
    lp_lookup_end(&lookup);
    CHECK_OK(lp_lookup_start(&endpoint, &lookup));
    while (!lp_lookup_answer(lookup))
        usleep(100);
    char text[LP_ADDRESS_TEXT_BYTES];
    lp_address_format(&lp_lookup_answer(lookup)->addresses.at[0], text);
    CHECK(strcmp(text, "127.0.0.7:9") == 0, "%s", text);
    lp_lookup_end(&lookup);
}

/* Each buffer is as large as promised and no larger, for the sanitizer to watch. */
static void check_runs(size_t bytes, int percent_of_zeros, unsigned *seed)
{
    uint8_t *plain = malloc(bytes), *again = malloc(bytes), *packed = malloc(lp_runs_bound(bytes));
    for (size_t i = 0; i < bytes; i++)
        plain[i] = rand_r(seed) % 100 < percent_of_zeros ? 0 : (uint8_t)(1 + rand_r(seed) % 255);
    struct lp_bytes runs = {packed, lp_runs_pack((struct lp_bytes){plain, bytes}, packed)};
    CHECK(runs.size <= lp_runs_bound(bytes), "%zu bytes became %zu", bytes, runs.size);
    CHECK(percent_of_zeros < 100 || runs.size <= 2 + bytes / 100, "%zu", runs.size);
    CHECK(lp_runs_unpack(runs, again, bytes) && memcmp(plain, again, bytes) == 0, "%zu", bytes);
    CHECK(!lp_runs_unpack(runs, again, bytes - 1), "%zu", bytes);
    CHECK(!lp_runs_unpack((struct lp_bytes){packed, runs.size - 1}, again, bytes), "%zu", bytes);
    free(plain);
    free(again);
    free(packed);
}

int main(void)
{
    choose_address();
    test_a_lookup_is_awaited_or_abandoned();
    test_a_mismatch_and_then_each_rank_as_rank_0();
    test_failures();
    static const int percents[] = {0, 2, 30, 50, 99, 100};
    unsigned seed = 1;
    for (size_t bytes = 1; bytes < 1100; bytes++) {
        for (size_t i = 0; i < LP_LENGTH(percents); i++)
            check_runs(bytes, percents[i], &seed);
    }
    return 0;
}
