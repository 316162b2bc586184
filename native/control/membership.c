#include "control/membership.h"

#include <poll.h>

#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"

lpcoll_result lp_membership_init(struct lp_membership *membership, int rank, int size)
{
    struct lp_member *members = lp_allocate((size_t)size, sizeof *members);
    if (!members)
        return LPCOLL_ERROR_SYSTEM;
    for (int peer = 0; peer < size; peer++)
        members[peer] = (struct lp_member){.dialled = -1, .accepted = -1};
    *membership = (struct lp_membership){rank, size, members};
    return LPCOLL_SUCCESS;
}

void lp_membership_close(struct lp_membership *membership)
{
    for (int peer = 0; peer < membership->size; peer++) {
        lp_fd_close(&membership->members[peer].dialled);
        lp_fd_close(&membership->members[peer].accepted);
    }
}

lpcoll_result lp_membership_probe(struct lp_membership *membership, struct lp_connector *connector)
{
    for (int peer = 0; peer < membership->size; peer++) {
        membership->members[peer].unreachable = false;
        if (peer != membership->rank)
            LP_TRY(lp_connector_dial(connector, peer, LP_MEMBERSHIP_CHANNEL));
    }
    return LPCOLL_SUCCESS;
}

void lp_membership_add_socket(struct lp_membership *membership, int peer, int fd, bool dialled)
{
    struct lp_member *member = &membership->members[peer];
    int *place = dialled ? &member->dialled : &member->accepted;
    lp_fd_close(place);
    *place = fd;
}

int lp_membership_take_socket(struct lp_membership *membership, int peer)
{
    struct lp_member *member = &membership->members[peer];
    int *place = peer < membership->rank ? &member->dialled : &member->accepted;
    int fd = *place;
    *place = -1;
    return fd;
}

enum lp_presence lp_membership_presence(const struct lp_membership *membership, int peer)
{
    const struct lp_member *member = &membership->members[peer];
    struct pollfd hang_ups[] = {{member->dialled, POLLRDHUP, 0}, {member->accepted, POLLRDHUP, 0}};
    if (poll(hang_ups, LP_LENGTH(hang_ups), 0) > 0)
        return LP_GONE;
    if (member->dialled < 0)
        return member->unreachable ? LP_GONE : LP_SILENT;
    return member->accepted < 0 ? LP_ALIVE : LP_PRESENT;
}
