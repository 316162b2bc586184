/* Growing through the public API, with ranks as threads, so that the sanitizers see all of them. */
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

enum { NEWCOMERS = 3, ADDRESS_BYTES = 80 };

static lpcoll_options options = LPCOLL_OPTIONS_INIT;

struct newcomer {
    pthread_t thread;
    char addresses[2 * ADDRESS_BYTES];
};

static void check_sum(lpcoll_comm *comm)
{
    int32_t size = lpcoll_comm_size(comm);
    int32_t sum = lpcoll_comm_rank(comm) + 1;
    CHECK_OK(lpcoll_allreduce(comm, &sum, &sum, 1, LPCOLL_INT32, LPCOLL_SUM, NULL, NULL, NULL));
    CHECK(sum == size * (size + 1) / 2, "%d ranks have the sum %d", size, sum);
}

static void grow_to(lpcoll_comm **comm, int size)
{
    while (lpcoll_comm_size(*comm) < size) {
        lpcoll_comm *larger = NULL;
        CHECK_OK(lpcoll_comm_grow(*comm, 60, &larger));
        if (!larger) {
            CHECK(lpcoll_comm_new_ranks(*comm) == 0, "nobody was admitted");
            usleep(1000);
            continue;
        }
        CHECK(lpcoll_comm_rank(larger) == lpcoll_comm_rank(*comm), "a member keeps its rank");
        CHECK(lpcoll_comm_new_ranks(larger) == lpcoll_comm_size(larger) - lpcoll_comm_size(*comm),
              "%d ranks are new", lpcoll_comm_new_ranks(larger));
        CHECK(lpcoll_barrier(*comm, NULL) == LPCOLL_ERROR_ARGUMENT, "the old one is closed");
        lpcoll_comm_destroy(*comm);
        *comm = larger;
    }
    check_sum(*comm);
}

/* Grows until all have come, and shrinks with none lost. */
static void take_part(lpcoll_comm *comm)
{
    const char *address = NULL;
    char first[ADDRESS_BYTES];
    CHECK_OK(lpcoll_comm_address(comm, &address));
    snprintf(first, sizeof first, "%s", address);
    grow_to(&comm, 1 + NEWCOMERS);

    lpcoll_comm *same = NULL;
    CHECK_OK(lpcoll_comm_shrink(comm, 0, &same));
    lpcoll_comm_destroy(comm);
    CHECK_OK(lpcoll_comm_address(same, &address));
    CHECK(strcmp(address, first) == 0, "the address %s has become %s", first, address);
    check_sum(same);
    lpcoll_comm_destroy(same);
}

static void *join(void *argument)
{
    lpcoll_comm *comm = NULL;
    CHECK_OK(lpcoll_comm_join(((struct newcomer *)argument)->addresses, &options, &comm));
    int members = lpcoll_comm_size(comm) - lpcoll_comm_new_ranks(comm);
    CHECK(members > 0 && lpcoll_comm_rank(comm) >= members, "a newcomer follows the members");
    take_part(comm);
    return NULL;
}

static void check_refusals(lpcoll_comm *comm, const char *address)
{
    lpcoll_comm *other = comm;
    CHECK(lpcoll_comm_grow(comm, -1, &other) == LPCOLL_ERROR_ARGUMENT && !other, "a bad timeout");
    CHECK(lpcoll_comm_grow(NULL, 0, &other) == LPCOLL_ERROR_ARGUMENT, "no communicator");
    CHECK(lpcoll_comm_grow(comm, 0, NULL) == LPCOLL_ERROR_ARGUMENT, "no place for the result");
    CHECK(lpcoll_comm_address(comm, NULL) == LPCOLL_ERROR_ARGUMENT, "no place for the address");
    CHECK(lpcoll_comm_join(NULL, NULL, &other) == LPCOLL_ERROR_ARGUMENT, "no address");
    CHECK(lpcoll_comm_join(address, NULL, NULL) == LPCOLL_ERROR_ARGUMENT, "no place for comm");

    lpcoll_options differing = options;
    differing.link = "50mbit";
    other = comm;
    CHECK(lpcoll_comm_join(address, &differing, &other) == LPCOLL_ERROR_MISMATCH && !other, "%s",
          lpcoll_last_error());
}

static void grow_from_one_rank(void)
{
    lpcoll_comm *comm = NULL;
    const char *address = NULL;
    CHECK_OK(lpcoll_comm_create(0, 1, NULL, NULL, &options, &comm));
    CHECK_OK(lpcoll_comm_address(comm, &address));
    check_refusals(comm, address);

    struct newcomer newcomers[NEWCOMERS];
    for (int i = 0; i < NEWCOMERS; i++) {
        snprintf(newcomers[i].addresses, sizeof newcomers[i].addresses, "%s, %s", address,
                 i ? address : "");
        CHECK(pthread_create(&newcomers[i].thread, NULL, join, &newcomers[i]) == 0, "no thread");
    }
    take_part(comm);
    for (int i = 0; i < NEWCOMERS; i++)
        pthread_join(newcomers[i].thread, NULL);
}

int main(void)
{
    options.network_interface = "lo";
    options.timeout = 120;
    grow_from_one_rank();
    options.transport = "tcp";
    options.key = "sixteen or more characters";
    grow_from_one_rank();
    return 0;
}
