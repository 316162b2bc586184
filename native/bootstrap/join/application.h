/* How a newcomer finds a sponsor among the addresses that it was given, and another if that one
 * dies or stops. It never blocks. */
#ifndef LP_BOOTSTRAP_JOIN_APPLICATION_H
#define LP_BOOTSTRAP_JOIN_APPLICATION_H

#include "bootstrap/join/message.h"
#include "bootstrap/rendezvous/dialer.h"

struct lp_contact {
    struct lp_endpoint endpoint;
    struct lp_dialer dialer;
    bool is_unfit; /* something answers there that this process cannot join */
};

/* Times are running time. */
struct lp_application {
    /* This process's own. Set both before advancing. */
    const char *terms;
    struct lp_key key;

    struct lp_contact *contacts;
    int count;

    struct lp_join_link link;
    struct lp_contact *sponsor; /* the latest, or NULL */
    double answered_at;         /* when that last took a connection */
    double linked_at;           /* when the link was last seen open; at first, the start */
    struct lp_error unfitness;  /* of the latest contact that was found unfit */
};

/* `addresses` has commas or white space between them. Close it even after a failure. */
lpcoll_result lp_application_init(struct lp_application *application, const char *addresses);
void lp_application_close(struct lp_application *application);

/* Sees to it that the link is open, and leads to a member that runs. Call it when an armed event
 * has come, and every 0.02 s. It fails if there is no hope of that. */
lpcoll_result lp_application_advance(struct lp_application *application);

/* Ends all attempts to dial, until it is advanced again. */
void lp_application_pause(struct lp_application *application);

/* Writes why the link is not open. True if that is more than a job that has yet to start. */
bool lp_application_explain(const struct lp_application *application, char *text, size_t bytes);

#endif
