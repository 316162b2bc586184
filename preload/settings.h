/* The environment variables. */
#ifndef LP_PRELOAD_SETTINGS_H
#define LP_PRELOAD_SETTINGS_H

#include <stdbool.h>
#include <stdint.h>

#include "log.h"

struct lp_settings {
    char codec[256];      /* in lower case, without spaces */
    int64_t min_values;   /* of a sum that is taken */
    bool keeps_any_value; /* the codec has the range of doubles, and no NaN spoils a block */
};

/* Whether LPCOLL_CODEC is set. */
bool lp_settings_are_given(void);

/* Reads these variables, and checks those of lpcoll itself. `problem` is set if one is bad. */
void lp_settings_read(struct lp_settings *settings, char problem[LP_MESSAGE_BYTES]);

/* Sets `problem` if this rank's settings are not rank 0's. */
void lp_settings_compare(const struct lp_settings *own, int rank, const struct lp_settings *first,
                         char problem[LP_MESSAGE_BYTES]);

#endif
