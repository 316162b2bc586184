/* The messages of the handshake on a new TCP connection, within TLS if the job has a key.
 *
 *     client -> server   the server's name
 *     server -> client   its answer
 *     client -> server   its key, and which connection this is to be
 *     server -> client   its answer again, if it is the higher rank and takes the connection
 *
 * So nothing that opens the job is sent to an address before it has proved to be the peer. */
#ifndef LP_BOOTSTRAP_HELLO_H
#define LP_BOOTSTRAP_HELLO_H

#include <stddef.h>
#include <stdint.h>

#include "base/secret.h"

struct lp_hello {
    struct lp_secret secret;
    int32_t rank;
    int16_t channel, rail;
    uint32_t serial; /* in the higher rank's last */
};

struct lp_hello_reader {
    struct lp_hello hello;
    size_t bytes;
};

/* Both return 0, EAGAIN, or why the handshake has failed. */
int lp_hello_send(int fd, const struct lp_hello *hello);
int lp_hello_receive(int fd, struct lp_hello_reader *reader, const struct lp_secret *expected);

#endif
