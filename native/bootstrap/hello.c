#include "bootstrap/hello.h"

#include <errno.h>

#include "base/stream.h"

int lp_hello_send(int fd, const struct lp_hello *hello)
{
    ssize_t sent = lp_stream_send(fd, hello, sizeof *hello);
    if (sent < 0)
        return errno; /* that of connect(), if it failed */
    return sent == sizeof *hello ? 0 : EPROTO;
}

int lp_hello_receive(int fd, struct lp_hello_reader *reader, const struct lp_secret *expected)
{
    ssize_t got = lp_stream_receive(fd, (char *)&reader->hello + reader->bytes,
                                    sizeof reader->hello - reader->bytes);
    if (got <= 0)
        return got == 0 ? ECONNRESET : errno;
    reader->bytes += (size_t)got;
    if (reader->bytes < sizeof reader->hello)
        return EAGAIN;
    reader->bytes = 0;
    return lp_secret_equals(&reader->hello.secret, expected) ? 0 : EPROTO;
}
