/* The links for point-to-point messages: a second instance of the transport that the pair's
 * collectives use, so that neither kind of traffic can block the other. A pair connects when it
 * first talks, and without blocking, since other pairs may be in the middle of a message. */
#ifndef LP_MAIL_LINES_H
#define LP_MAIL_LINES_H

#include "engine/engine.h"

enum lp_line_state {
    LP_LINE_UNUSED,
    LP_LINE_DIALLED,
    LP_LINE_OFFERED,
    LP_LINE_CONNECTED, /* at this end */
    LP_LINE_READY,
    LP_LINE_GONE, /* the peer has left, and all that it sent has been received */
};

struct lp_line {
    enum lp_line_state state;
    int fd;
    struct lp_transport *transport;
    struct lp_offer heard;
    size_t heard_bytes;
    double hung_up_at; /* 0 while the peer's socket is open */
};

struct lp_lines {
    const struct lp_engine *engine;
    struct lp_line *to; /* by peer */
    struct lp_transport *transports[LP_TRANSPORT_COUNT];
    int transport_count;
    struct pollfd *events;
    int *event_peers;
    nfds_t event_count;
};

lpcoll_result lp_lines_init(struct lp_lines *lines, const struct lp_engine *engine);
void lp_lines_close(struct lp_lines *lines);

/* Starts connecting, if neither end has. */
lpcoll_result lp_lines_want(struct lp_lines *lines, int peer);

/* Takes a line that is not ready as far as it can go. */
lpcoll_result lp_lines_advance(struct lp_lines *lines, int peer);

/* As in transport.h; LPCOLL_PENDING too if the line has just turned out to be gone. */
lpcoll_result lp_lines_receive(struct lp_lines *lines, int peer, struct lp_bytes *frame);

/* Arm, look for work once more, then sleep: for 0 milliseconds if there was any. */
lpcoll_result lp_lines_arm(struct lp_lines *lines);
void lp_lines_sleep(struct lp_lines *lines, int milliseconds);

#endif
