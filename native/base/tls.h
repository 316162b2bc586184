/* TLS 1.3 with a pre-shared key, on a socket that stays a plain descriptor to its owner.
 *
 * The session belongs to the descriptor, and ends with lp_fd_close(). One thread at a time may use
 * it. poll() and all of socket.h hold for it as they do without TLS, by two rules:
 *
 * - A record's last byte stays in the socket until all of its contents have been read.
 * - The last byte that was encrypted counts as sent only once the socket has its whole record.
 *
 * No alert follows the handshake, and a connection ends as a plain one does. Every message of
 * lpcoll has a known length, so one that is cut short is noticed all the same. */
#ifndef LP_BASE_TLS_H
#define LP_BASE_TLS_H

#include <stdio.h>
#include <sys/uio.h>

#include "base/fd.h"
#include "base/key.h"

struct lp_tls;

enum lp_tls_role { LP_TLS_CLIENT, LP_TLS_SERVER };

/* AES-GCM is good for 2^24.5 records under one traffic key (RFC 8446, 5.5). Tests lower this. */
extern unsigned lp_tls_records_per_key;

/* lp_key_derive, which also makes sure that there can be TLS with that key. */
lpcoll_result lp_tls_prepare(const char *text, struct lp_key *key);

/* For an adopted socket, which may still be connecting. Without a key it does nothing. Returns 0 or
 * an errno. */
int lp_tls_begin(int fd, const struct lp_key *key, enum lp_tls_role role);

/* Returns 0 once the other end has proved that it holds the key, and for a plain socket. Else:
 *
 *     EAGAIN         call it again after lp_tls_awaited_event()
 *     EKEYREJECTED   the other end has another key
 *     ENOMSG         it has sent something other than TLS, which is left unread
 *     EPROTO         it speaks TLS, but not as lpcoll does
 *
 * or the socket's error, with ECONNRESET for its end. */
int lp_tls_handshake(int fd);

/* POLLIN, or POLLOUT while a client's socket is connecting. */
short lp_tls_awaited_event(int fd);

/* Makes the socket a plain one, unless TLS has come on it: only to tell the other end why not. */
bool lp_tls_abandon(int fd);

/* Whether what waits on a plain socket is the greeting of a client with a key. */
bool lp_tls_is_offered(int fd);

/* Whether a receive has failed with EBADMSG, and the error for that. */
bool lp_tls_is_corrupt(int fd);
lpcoll_result lp_tls_fail_corrupt(int rank, int peer);

/* Lines for a person. */
void lp_tls_describe(FILE *report);

/* ---- For stream.h ---- */

static inline struct lp_tls *lp_tls_of(int fd)
{
    return (struct lp_tls *)lp_fd_attachment(fd);
}

ssize_t lp_tls_send(struct lp_tls *tls, const struct iovec *parts, size_t count);
ssize_t lp_tls_receive(struct lp_tls *tls, const struct iovec *parts, size_t count);

#endif
