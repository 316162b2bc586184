#include "rendezvous.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "job.h"

struct rendezvous {
    const struct lp_members *members;
    bool has_gathered;
    char *error;
};

/* Sends `bytes` to the member `distance` before this one, and receives from the one as far after.
 */
static bool shift(const struct lp_members *members, int distance, const char *from, char *to,
                  size_t bytes)
{
    int before = members->world_ranks[(members->rank + members->size - distance) % members->size];
    int after = members->world_ranks[(members->rank + distance) % members->size];
    lpcoll_request *sending = NULL;
    lpcoll_comm *world = lp_job.lpcoll;
    if (lpcoll_send(world, from, bytes, LPCOLL_UINT8, before, members->tag, &sending))
        return false;
    bool received = !lpcoll_recv(world, to, bytes, LPCOLL_UINT8, after, members->tag, NULL, NULL);
    bool sent = !lpcoll_request_wait(sending);
    lpcoll_request_free(sending);
    return sent && received;
}

/* Bruck's algorithm, so that a rank connects to few others. */
static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    struct rendezvous *rendezvous = context;
    size_t rank = (size_t)rendezvous->members->rank;
    size_t size = (size_t)rendezvous->members->size;
    char *rotated = lp_job_allocate(size * bytes);
    memcpy(rotated, mine, bytes);
    bool succeeded = true;
    for (size_t have = 1; succeeded && have < size; have *= 2) {
        size_t more = have < size - have ? have : size - have;
        succeeded =
            shift(rendezvous->members, (int)have, rotated, rotated + have * bytes, more * bytes);
    }
    memcpy((char *)all + rank * bytes, rotated, (size - rank) * bytes);
    memcpy(all, rotated + (size - rank) * bytes, rank * bytes);
    free(rotated);
    if (!succeeded)
        snprintf(rendezvous->error, LP_MESSAGE_BYTES, "%s", lpcoll_last_error());
    rendezvous->has_gathered = succeeded;
    return !succeeded;
}

lpcoll_comm *lp_rendezvous(const struct lp_members *members, char error[LP_MESSAGE_BYTES])
{
    struct rendezvous rendezvous = {members, .error = error};
    lpcoll_comm *comm = NULL;
    error[0] = '\0';
    if (lp_job_connect(members->rank, members->size, allgather, &rendezvous, &comm) ==
        LPCOLL_SUCCESS)
        return comm;
    if (!error[0])
        snprintf(error, LP_MESSAGE_BYTES, "%s", lpcoll_last_error());
    if (!rendezvous.has_gathered) /* or the others would wait for this rank's message for ever */
        lpcoll_comm_abort(lp_job.lpcoll);
    return NULL;
}
