#include "bootstrap/rendezvous/lookup.h"

#include <netdb.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/thread.h"

struct lp_lookup {
    struct lp_endpoint endpoint;
    struct lp_lookup_answer answer;
    atomic_int owners; /* the caller, and the thread until it has answered */
};

static void release(struct lp_lookup *lookup)
{
    if (atomic_fetch_sub(&lookup->owners, 1) == 1)
        free(lookup);
}

static void *resolve(void *argument)
{
    struct lp_lookup *lookup = argument;
    struct lp_addresses *addresses = &lookup->answer.addresses;
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    int status = getaddrinfo(lookup->endpoint.host, NULL, &hints, &found);
    for (const struct addrinfo *each = found; each; each = each->ai_next) {
        struct lp_address address;
        if (lp_address_from_socket(each->ai_addr, &address)) {
            address.port = lookup->endpoint.port;
            lp_addresses_insert(addresses, addresses->count, &address);
        }
    }
    if (status == 0)
        freeaddrinfo(found);
    if (addresses->count == 0)
        lookup->answer.problem = gai_strerror(status ? status : EAI_NONAME);
    release(lookup);
    return NULL;
}

lpcoll_result lp_lookup_start(const struct lp_endpoint *endpoint, struct lp_lookup **lookup)
{
    struct lp_lookup *started = lp_allocate(1, sizeof *started);
    if (!started)
        return LPCOLL_ERROR_SYSTEM;
    started->endpoint = *endpoint;
    atomic_init(&started->owners, 2);
    pthread_t thread;
    if (lp_thread_start(&thread, "lpcoll-lookup", resolve, started) != LPCOLL_SUCCESS) {
        free(started);
        return LPCOLL_ERROR_SYSTEM;
    }
    pthread_detach(thread);
    *lookup = started;
    return LPCOLL_SUCCESS;
}

const struct lp_lookup_answer *lp_lookup_answer(const struct lp_lookup *lookup)
{
    return atomic_load(&lookup->owners) == 1 ? &lookup->answer : NULL;
}

void lp_lookup_end(struct lp_lookup **lookup)
{
    if (*lookup)
        release(*lookup);
    *lookup = NULL;
}
