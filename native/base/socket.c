#include "base/socket.h"

#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include "base/fd.h"
#include "base/util.h"

enum {
    USUAL_KEEPALIVE = 60, /* clouds forget an idle connection after 240 to 350 s */
    MOST_PROBES = 127,
    OUTAGE_SECONDS = 16 * 60, /* for about as long, Linux sends data again */
};

static void set_tcp(int fd, int option, int value)
{
    setsockopt(fd, IPPROTO_TCP, option, &value, sizeof value);
}

int lp_socket_usual_keepalive(int fd)
{
    int seconds = 0;
    getsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, &(socklen_t){sizeof seconds});
    return seconds > 0 ? LP_MIN(seconds, USUAL_KEEPALIVE) : USUAL_KEEPALIVE;
}

void lp_socket_keep_alive(int fd, int seconds)
{
    set_tcp(fd, TCP_KEEPIDLE, seconds);
    set_tcp(fd, TCP_KEEPINTVL, seconds);
    set_tcp(fd, TCP_KEEPCNT, MOST_PROBES);
    /* A limit in time replaces the count of probes. It must be endless, because it also ends a
     * connection whose reader is stopped. */
    set_tcp(fd, TCP_USER_TIMEOUT, seconds * MOST_PROBES < OUTAGE_SECONDS ? INT_MAX : 0);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
}

void lp_socket_limit_silence(int fd, int seconds)
{
    set_tcp(fd, TCP_USER_TIMEOUT, 1000 * seconds);
}

uint32_t lp_socket_packets_received(int fd)
{
    struct tcp_info info = {0};
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return info.tcpi_segs_in;
}

bool lp_socket_has_unacknowledged(int fd)
{
    int bytes = 0;
    return ioctl(fd, SIOCOUTQ, &bytes) == 0 && bytes > 0;
}

struct lp_delivery lp_socket_delivery(int fd)
{
    /* Linux 5.4 added tcpi_snd_wnd, so older headers lack it, and older kernels leave it 0. */
    enum { SEND_WINDOW_WORD = 57, TAIL_SEGMENTS = 2 };
    union {
        struct tcp_info info;
        uint32_t words[SEND_WINDOW_WORD + 1];
    } state;
    memset(&state, 0, sizeof state);
    getsockopt(fd, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){sizeof state});
    const struct tcp_info *info = &state.info;
    bool has_room = state.words[SEND_WINDOW_WORD] > (info->tcpi_unacked + 1) * info->tcpi_snd_mss;
    uint32_t segments = info->tcpi_unacked > TAIL_SEGMENTS ? info->tcpi_unacked - TAIL_SEGMENTS : 0;
    uint64_t left =
        (uint64_t)segments * info->tcpi_snd_mss + (has_room ? info->tcpi_notsent_bytes : 0);
    return (struct lp_delivery){info->tcpi_bytes_acked, left > 0, info->tcpi_bytes_acked + left};
}

bool lp_socket_is_exhausted(int fd)
{
    ssize_t got = recv(fd, &(char){0}, 1, MSG_PEEK);
    return got == 0 || (got < 0 && errno != EAGAIN);
}

bool lp_socket_was_closed(int fd)
{
    struct pollfd event = {fd, POLLRDHUP, 0};
    return poll(&event, 1, 0) > 0 && event.revents == POLLRDHUP;
}

bool lp_socket_was_reset(int cause)
{
    return cause == ECONNRESET || cause == ECONNABORTED;
}

bool lp_socket_is_own_limit(int cause)
{
    return cause == EMFILE || cause == ENFILE || cause == ENOMEM;
}

bool lp_socket_has_hung_up(int fd)
{
    return poll(&(struct pollfd){fd, POLLRDHUP, 0}, 1, 0) > 0;
}

void lp_socket_abort(int *fd)
{
    if (*fd >= 0)
        setsockopt(*fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
    lp_fd_close(fd);
}

void lp_socket_close(int *fd)
{
    if (*fd < 0)
        return;
    /* With bytes left unread, the kernel would reset the connection and drop those unsent. */
    recv(*fd, NULL, INT_MAX, MSG_TRUNC);
    lp_socket_limit_silence(*fd, OUTAGE_SECONDS); /* in place of 100 s, for a closed socket */
    lp_fd_close(fd);
}
