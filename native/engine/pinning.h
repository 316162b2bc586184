/* Tells the links where a large call's messages lie, so that a card can read them there. */
#ifndef LP_ENGINE_PINNING_H
#define LP_ENGINE_PINNING_H

#include "link/links.h"
#include "reduce/reducer.h"

/* Where the host has the messages that are not made in their frames. */
struct lp_message_places {
    bool leaves_in_input, results_in_output;
    bool leaves_in_buffers; /* as all other messages are */
    struct lp_bytes buffers;
};

/* False if it has pinned nothing. Else lp_links_unpin() must follow. */
bool lp_pin_messages(struct lp_links *links, const struct lp_reducer *reducer,
                     const struct lp_message_places *places);

#endif
