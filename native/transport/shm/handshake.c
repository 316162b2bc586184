#include "transport/shm/handshake.h"

#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/fd.h"

_Static_assert(sizeof(struct lp_shm_files) == 2 * sizeof(int), "they travel as an array");

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(struct lp_shm_files))];
};

static lpcoll_result await_peer(void)
{
    lp_fail(LPCOLL_PENDING, LP_NO_RANK, "the peer has not passed its shared memory");
    return LPCOLL_PENDING;
}

/* The other end is an outsider, has taken this one for one, or has failed and will say why. */
static lpcoll_result start_over(struct lp_shm_handshake *handshake)
{
    lp_fd_close(&handshake->fd);
    lp_shm_files_close(&handshake->theirs);
    handshake->greeted = handshake->sent = handshake->received = false;
    return await_peer();
}

/* ---- The greeting ---- */

static lpcoll_result send_greeting(struct lp_shm_handshake *handshake)
{
    const struct lp_shm_address *address = &handshake->address;
    lpcoll_result result = lp_shm_socket_dial(&address->name, &handshake->fd);
    if (result != LPCOLL_SUCCESS)
        return result == LPCOLL_PENDING ? await_peer() : result;
    handshake->greeted =
        send(handshake->fd, &address->greeting, sizeof address->greeting, MSG_NOSIGNAL) > 0;
    return handshake->greeted ? LPCOLL_SUCCESS : start_over(handshake);
}

static void read_greeting(struct lp_shm_handshake *handshake)
{
    struct lp_secret shown;
    ssize_t got = recv(handshake->fd, &shown, sizeof shown, 0);
    if (got < 0 && errno == EAGAIN)
        return;
    handshake->greeted =
        got == sizeof shown && lp_secret_equals(&shown, &handshake->address.greeting);
    if (!handshake->greeted)
        lp_fd_close(&handshake->fd);
}

/* A silent connection is kept only until the next comes. If it was the peer's, that dials again. */
static lpcoll_result receive_greeting(struct lp_shm_handshake *handshake)
{
    enum { MOST_AT_ONCE = 64 };
    if (handshake->fd >= 0)
        read_greeting(handshake);
    for (int i = 0; i < MOST_AT_ONCE && !handshake->greeted; i++) {
        int next = -1;
        lpcoll_result result = lp_shm_socket_accept(handshake->listener, &next);
        if (result != LPCOLL_SUCCESS)
            return result == LPCOLL_PENDING ? await_peer() : result;
        lp_fd_close(&handshake->fd);
        handshake->fd = next;
        read_greeting(handshake);
    }
    return handshake->greeted ? LPCOLL_SUCCESS : await_peer();
}

/* ---- The answers ---- */

static lpcoll_result send_files(struct lp_shm_handshake *handshake, const struct lp_shm_files *mine)
{
    union control control;
    memset(&control, 0, sizeof control);
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    control.header.cmsg_len = CMSG_LEN(sizeof *mine);
    memcpy(CMSG_DATA(&control.header), mine, sizeof *mine);
    struct msghdr message = {
        .msg_iov = &(struct iovec){&handshake->address.answer, sizeof handshake->address.answer},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    handshake->sent = sendmsg(handshake->fd, &message, MSG_NOSIGNAL) > 0;
    if (handshake->sent)
        return LPCOLL_SUCCESS;
    /* The limit is on all of a user's processes together, so many ranks may have to take turns. */
    if (errno == ETOOMANYREFS)
        return lp_fail(LPCOLL_PENDING, LP_NO_RANK,
                       "this user has too many descriptors in transit; raise the limit with "
                       "ulimit -n");
    return errno == EPIPE || errno == ECONNRESET ? start_over(handshake)
                                                 : lp_fail_errno("cannot pass shared memory");
}

static lpcoll_result receive_files(struct lp_shm_handshake *handshake)
{
    struct lp_secret shown;
    union control control;
    struct msghdr message = {
        .msg_iov = &(struct iovec){&shown, sizeof shown},
        .msg_iovlen = 1,
        .msg_control = &control,
        .msg_controllen = sizeof control,
    };
    ssize_t got = recvmsg(handshake->fd, &message, MSG_CMSG_CLOEXEC);
    if (got < 0)
        return errno == EAGAIN ? await_peer() : start_over(handshake);

    struct lp_shm_files files = LP_SHM_NO_FILES;
    const struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS)
        memcpy(&files, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    handshake->theirs =
        (struct lp_shm_files){lp_fd_adopt(files.memory), lp_fd_adopt(files.doorbell)};
    if (got == 0)
        return start_over(handshake);
    if (got != sizeof shown || !lp_secret_equals(&shown, &handshake->address.answer))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot share memory, since the socket %s is not the peer's",
                       handshake->address.name.text);
    if (handshake->theirs.memory < 0 || handshake->theirs.doorbell < 0) {
        errno = EMFILE; /* the kernel drops those for which there is no room, and gives no reason */
        return lp_fail_errno("cannot receive the peer's shared memory");
    }
    handshake->received = true;
    return LPCOLL_SUCCESS;
}

/* ---- The whole ---- */

void lp_shm_handshake_init(struct lp_shm_handshake *handshake)
{
    *handshake = (struct lp_shm_handshake){.listener = -1, .fd = -1, .theirs = LP_SHM_NO_FILES};
}

lpcoll_result lp_shm_handshake_listen(struct lp_shm_handshake *handshake, bool same_stack)
{
    struct lp_secret secrets[2];
    if (getrandom(secrets, sizeof secrets, 0) != sizeof secrets)
        return lp_fail_errno("cannot get random bytes");
    handshake->address.greeting = secrets[0];
    handshake->address.answer = secrets[1];
    return lp_shm_socket_listen(same_stack, &handshake->address.name, &handshake->listener);
}

static bool is_turn_to_send(const struct lp_shm_handshake *handshake)
{
    return handshake->greeted && !handshake->sent &&
           (handshake->listener >= 0 || handshake->received);
}

lpcoll_result lp_shm_handshake_advance(struct lp_shm_handshake *handshake,
                                       const struct lp_shm_files *mine)
{
    if (!handshake->greeted)
        LP_TRY(handshake->listener >= 0 ? receive_greeting(handshake) : send_greeting(handshake));
    while (!handshake->sent || !handshake->received)
        LP_TRY(is_turn_to_send(handshake) ? send_files(handshake, mine) : receive_files(handshake));
    return LPCOLL_SUCCESS;
}

struct pollfd lp_shm_handshake_event(const struct lp_shm_handshake *handshake)
{
    int fd = handshake->fd >= 0 ? handshake->fd : handshake->listener;
    return (struct pollfd){.fd = is_turn_to_send(handshake) ? -1 : fd, .events = POLLIN};
}

void lp_shm_handshake_close(struct lp_shm_handshake *handshake)
{
    lp_shm_socket_unlisten(&handshake->address.name, &handshake->listener);
    lp_fd_close(&handshake->fd);
    lp_shm_files_close(&handshake->theirs);
    lp_shm_handshake_init(handshake);
}
