#include "bootstrap/hello.h"

#include <errno.h>
#include <sys/socket.h>

int lp_hello_send(int fd, const struct lp_hello *hello)
{
    ssize_t sent = send(fd, hello, sizeof *hello, MSG_NOSIGNAL);
    if (sent < 0)
        return errno; /* that of connect(), if it failed */
    return sent == sizeof *hello ? 0 : EPROTO;
}

int lp_hello_receive(int fd, struct lp_hello_reader *reader, const struct lp_secret *expected)
{
    ssize_t got =
        recv(fd, (char *)&reader->hello + reader->bytes, sizeof reader->hello - reader->bytes, 0);
    if (got <= 0)
        return got == 0 ? ECONNRESET : errno;
    reader->bytes += (size_t)got;
    if (reader->bytes < sizeof reader->hello)
        return EAGAIN;
    reader->bytes = 0;
    return lp_secret_equals(&reader->hello.secret, expected) ? 0 : EPROTO;
}
