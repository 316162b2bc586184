#include "transport/shm/socket.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <poll.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/fd.h"
#include "base/util.h"

enum { BACKLOG = 16 };

struct address {
    struct sockaddr_un un;
    socklen_t length;
};

static bool is_file(const char *name)
{
    return name[0] == '/';
}

static struct address address_of(const char *name)
{
    struct address address = {.un.sun_family = AF_UNIX};
    size_t length = LP_MIN(strlen(name), sizeof address.un.sun_path - 1);
    memcpy(address.un.sun_path + !is_file(name), name, length);
    address.length = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + length + 1);
    return address;
}

static lpcoll_result open_socket(int *fd)
{
    *fd = lp_fd_adopt(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (*fd >= 0)
        return LPCOLL_SUCCESS;
    lp_fail_errno("cannot create a Unix socket");
    return LPCOLL_ERROR_SYSTEM;
}

/* The kernel translates the other end's user into this user namespace. */
static bool is_own_user(int fd)
{
    struct ucred other;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}) == 0 &&
           other.uid == geteuid();
}

pid_t lp_shm_socket_peer_pid(int fd)
{
    struct ucred other;
    bool known = getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other}) == 0;
    return known ? other.pid : 0;
}

/* ---- Listening ---- */

static bool bind_to(int fd, const char *name)
{
    struct address address = address_of(name);
    return bind(fd, (const struct sockaddr *)&address.un, address.length) == 0;
}

/* This process's id as /proc shows it, which is not getpid() in every PID namespace. */
static int32_t find_own_pid(void)
{
    char text[16] = "";
    return readlink("/proc/self", text, sizeof text - 1) < 0 ? 0 : (int32_t)strtol(text, NULL, 10);
}

static lpcoll_result bind_to_file(int fd, const char *file, struct lp_shm_socket_name *name)
{
    const char *folders[] = {"/dev/shm", lp_option_or_environment(NULL, "TMPDIR"), "/tmp"};
    name->pid = find_own_pid();
    for (size_t i = 0; i < LP_LENGTH(folders); i++) {
        char folder[PATH_MAX]; /* without links, which a peer would follow from its own root */
        if (folders[i] && realpath(folders[i], folder) &&
            snprintf(name->text, sizeof name->text, "%s/%s", folder, file) <
                (int)sizeof name->text &&
            bind_to(fd, name->text))
            return LPCOLL_SUCCESS;
    }
    name->text[0] = '\0';
    return lp_fail_errno("ranks in different network namespaces need a socket in /dev/shm, $TMPDIR "
                         "or /tmp, and none can be made there");
}

lpcoll_result lp_shm_socket_listen(bool abstract, struct lp_shm_socket_name *name, int *listener)
{
    *name = (struct lp_shm_socket_name){0};
    uint64_t number = 0;
    if (getrandom(&number, sizeof number, 0) != sizeof number)
        return lp_fail_errno("cannot get random bytes");
    char word[32];
    snprintf(word, sizeof word, "lpcoll-%016" PRIx64, number);

    LP_TRY(open_socket(listener));
    if (abstract)
        snprintf(name->text, sizeof name->text, "%s", word);
    else
        LP_TRY(bind_to_file(*listener, word, name));
    bool named = abstract ? bind_to(*listener, word) : chmod(name->text, S_IRUSR | S_IWUSR) == 0;
    if (!named || listen(*listener, BACKLOG) != 0)
        return lp_fail_errno("cannot listen on the Unix socket %s", name->text);
    return LPCOLL_SUCCESS;
}

void lp_shm_socket_unlisten(const struct lp_shm_socket_name *name, int *listener)
{
    if (*listener >= 0 && is_file(name->text))
        unlink(name->text);
    lp_fd_close(listener);
}

lpcoll_result lp_shm_socket_accept(int listener, int *fd)
{
    /* With no descriptor to spare, accept() fails even if nobody has dialled. */
    for (int i = 0; i < BACKLOG && poll(&(struct pollfd){listener, POLLIN, 0}, 1, 0) > 0; i++) {
        *fd = lp_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (*fd < 0)
            return lp_fail_errno("cannot accept on a Unix socket");
        if (is_own_user(*fd))
            return LPCOLL_SUCCESS;
        lp_fd_close(fd);
    }
    return LPCOLL_PENDING;
}

/* ---- Dialling ---- */

static bool connect_to(int fd, const char *name)
{
    struct address address = address_of(name);
    return connect(fd, (const struct sockaddr *)&address.un, address.length) == 0;
}

/* A container may have its own folders, and still show its root to a process that can see it. */
static bool connect_within_root(int fd, const struct lp_shm_socket_name *name)
{
    char path[sizeof name->text + sizeof "/proc/-2147483648/root"];
    snprintf(path, sizeof path, "/proc/%d/root%s", name->pid, name->text);
    return connect_to(fd, path);
}

static lpcoll_result reach(int fd, const struct lp_shm_socket_name *name)
{
    bool reached = connect_to(fd, name->text) ||
                   (errno != EAGAIN && is_file(name->text) && connect_within_root(fd, name));
    if (!reached && errno == EAGAIN)
        return LPCOLL_PENDING;
    if (!reached)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot share memory, since the peer's socket %s is out of reach (%s); "
                       "ranks must run as one user, and containers must share their network "
                       "namespace, /dev/shm, or their PID and user namespaces",
                       name->text, strerror(errno));
    if (!is_own_user(fd))
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "cannot share memory with another user's process (%s); ranks must run as "
                       "one user",
                       strerror(EACCES));
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_shm_socket_dial(const struct lp_shm_socket_name *name, int *fd)
{
    LP_TRY(open_socket(fd));
    lpcoll_result result = reach(*fd, name);
    if (result != LPCOLL_SUCCESS)
        lp_fd_close(fd);
    return result;
}
