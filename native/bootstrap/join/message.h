/* The messages between a newcomer and its sponsor, the member at which it waits. They have the
 * format of a rendezvous, and its version.
 *
 *     newcomer -> sponsor   a hello with lp_newcomers_name
 *     sponsor -> newcomer   WELCOME, with the terms: what the ranks of the job must agree on
 *     newcomer -> sponsor   APPLY, to only one of the members that it has dialled
 *
 * Then, for each attempt that a grow makes:
 *
 *     sponsor -> newcomer   PLACE
 *     newcomer -> sponsor   INFO, with its peer info
 *     sponsor -> newcomer   PEERS, with every rank's; or POSTPONED
 *     newcomer -> sponsor   READY, or FAILED with the error, once its set-up has ended
 *     sponsor -> newcomer   ADMITTED, POSTPONED, or REFUSED with the reason */
#ifndef LP_BOOTSTRAP_JOIN_MESSAGE_H
#define LP_BOOTSTRAP_JOIN_MESSAGE_H

#include <poll.h>

#include "bootstrap/hello.h"
#include "bootstrap/rendezvous/message.h"

enum lp_join_kind {
    LP_JOIN_WELCOME = LP_RENDEZVOUS_WELCOME,
    LP_JOIN_APPLY = 32,
    LP_JOIN_PLACE = 33,
    LP_JOIN_INFO = 34,
    LP_JOIN_PEERS = 35,
    LP_JOIN_READY = 36,
    LP_JOIN_FAILED = 37,
    LP_JOIN_ADMITTED = 38,
    LP_JOIN_POSTPONED = 39,
    LP_JOIN_REFUSED = 40,
};

/* In place of a rank's name. It is no secret, and the same in every release. */
extern const struct lp_secret lp_newcomers_name;

/* The body of a PLACE. */
struct lp_place {
    int32_t rank, size;
    int32_t members; /* the size before */
    int32_t unused;
    double seconds; /* the timeout of the set-up */
};

/* For how long an attempt whose set-up has that timeout may keep a process waiting. */
static inline double lp_attempt_seconds(double timeout)
{
    return 2 * timeout + 10;
}

/* One end of the connection. */
struct lp_join_link {
    int fd; /* or -1 */
    struct lp_rendezvous_writer writer;
    struct lp_rendezvous_reader reader;
};

/* Takes ownership of the socket. */
void lp_join_open(struct lp_join_link *link, int fd);

/* Starts sending. The body must last until it has gone out. */
void lp_join_post(struct lp_join_link *link, enum lp_join_kind kind, const char *text,
                  struct lp_bytes body);

/* Whether a message has yet to go out. It sends what it can. */
bool lp_join_is_sending(struct lp_join_link *link);

/* The kind of the next message, which is then in the reader, or 0 while there is none. It closes a
 * link that has failed. */
enum lp_join_kind lp_join_receive(struct lp_join_link *link, size_t most_body_bytes);

struct pollfd lp_join_event(const struct lp_join_link *link);

void lp_join_close(struct lp_join_link *link);

#endif
