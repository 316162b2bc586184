/* The messages of a rendezvous at an address, in which rank 0 is the server.
 *
 *     server -> client   WELCOME
 *     client -> server   JOIN, with its peer info
 *     server -> client   WAITING, at once and whenever the missing ranks change
 *     server -> client   RESULT, with every rank's peer info
 *
 * Either end may send FAILURE in place of its next message. The server speaks first, so that
 * another service at the address is sent nothing.
 *
 * With a key, all of that is within TLS, which the client begins. A client without one would wait
 * in silence, so after a while it is sent a plain KEY_NEEDED, and answers with a JOIN that has no
 * body. Neither counts for more than an error message. */
#ifndef LP_BOOTSTRAP_RENDEZVOUS_MESSAGE_H
#define LP_BOOTSTRAP_RENDEZVOUS_MESSAGE_H

#include <stdbool.h>

#include "base/bytes.h"

/* Raise the version with any change to these messages. */
enum { LP_RENDEZVOUS_VERSION = 1, LP_RENDEZVOUS_TEXT_BYTES = 464 };

/* For how long a rank whose connection has ended may come back. After that it has died. */
#define LP_RECONNECT_SECONDS 2.0

enum lp_rendezvous_kind {
    LP_RENDEZVOUS_WELCOME = 1,
    LP_RENDEZVOUS_JOIN,
    LP_RENDEZVOUS_WAITING,
    LP_RENDEZVOUS_RESULT,
    LP_RENDEZVOUS_FAILURE,
    LP_RENDEZVOUS_KEY_NEEDED,
};

/* Its size, and its fields up to `size`, are the same in every version, so that ranks of different
 * versions can report the difference. The checksum tells such a rank from a stranger. */
struct lp_rendezvous_header {
    char magic[8];
    uint64_t checksum; /* of the rest */
    uint64_t sender;   /* see lp_rendezvous_identity() */
    uint32_t version;
    int32_t rank, size; /* the sender's; in WAITING and FAILURE, `rank` is the one at fault */
    uint32_t kind;
    uint32_t result; /* of a FAILURE */
    uint32_t body_bytes;
    /* WELCOME and JOIN: the sending process. WAITING: the missing ranks. FAILURE: the error. */
    char text[LP_RENDEZVOUS_TEXT_BYTES];
};

/* Tells the calling thread from all others, on any host. */
uint64_t lp_rendezvous_identity(void);

/* A WELCOME or a JOIN from this process. */
struct lp_rendezvous_header lp_rendezvous_greeting(enum lp_rendezvous_kind kind, int rank,
                                                   int size);

/* A FAILURE, as the other end is to raise it. */
struct lp_rendezvous_header lp_rendezvous_failure(const struct lp_error *error);

/* Records that the sender of a greeting has another version than this process, `rank`. */
lpcoll_result lp_rendezvous_fail_version(const struct lp_rendezvous_header *greeting, int rank);

/* Records how a process differs from rank 0 in its key. */
lpcoll_result lp_rendezvous_fail_key(const char *difference);

/* Both are zero at first. */
struct lp_rendezvous_writer {
    struct lp_rendezvous_header header;
    const char *body;
    size_t unsent;
};

struct lp_rendezvous_reader {
    struct lp_rendezvous_header header;
    char *body; /* for free() */
    size_t received;
};

/* Nothing may be unsent. The body must last until it has been sent. */
void lp_rendezvous_post(struct lp_rendezvous_writer *writer, struct lp_rendezvous_header header,
                        struct lp_bytes body);

/* Sends a message with no content in plain text, if it can at once: to show a difference in keys.
 */
void lp_rendezvous_send_bare(int fd, enum lp_rendezvous_kind kind);

/* These return 0 once the message is whole, EAGAIN, or why the connection is of no more use: EPROTO
 * for anything that is not a message. Of another version's message only the header is read. */
int lp_rendezvous_flush(int fd, struct lp_rendezvous_writer *writer);
int lp_rendezvous_receive(int fd, struct lp_rendezvous_reader *reader, size_t most_body_bytes);

#endif
