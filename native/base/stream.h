/* The bytes of a TCP connection, which pass through TLS if lp_tls_begin() was called on it. Nothing
 * else may read or write such a socket.
 *
 * Each function behaves as send() or recv() on a non-blocking socket, and raises no SIGPIPE. After
 * a short send, or EAGAIN, the next must go on with the same bytes. EBADMSG means that what came
 * was changed on its way. */
#ifndef LP_BASE_STREAM_H
#define LP_BASE_STREAM_H

#include <sys/socket.h>

#include "base/tls.h"

static inline ssize_t lp_stream_send(int fd, const void *data, size_t bytes)
{
    struct lp_tls *tls = lp_tls_of(fd);
    return tls ? lp_tls_send(tls, &(struct iovec){(void *)data, bytes}, 1)
               : send(fd, data, bytes, MSG_NOSIGNAL);
}

static inline ssize_t lp_stream_send_parts(int fd, struct iovec *parts, size_t count)
{
    struct lp_tls *tls = lp_tls_of(fd);
    return tls ? lp_tls_send(tls, parts, count)
               : sendmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, MSG_NOSIGNAL);
}

static inline ssize_t lp_stream_receive(int fd, void *data, size_t bytes)
{
    struct lp_tls *tls = lp_tls_of(fd);
    return tls ? lp_tls_receive(tls, &(struct iovec){data, bytes}, 1) : recv(fd, data, bytes, 0);
}

static inline ssize_t lp_stream_receive_parts(int fd, struct iovec *parts, size_t count)
{
    struct lp_tls *tls = lp_tls_of(fd);
    return tls ? lp_tls_receive(tls, parts, count)
               : recvmsg(fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, 0);
}

#endif
