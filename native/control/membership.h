/* The connections of a roll call, and what they say about each rank: see election.h.
 *
 * Nothing here blocks or locks; the monitor serializes access. */
#ifndef LP_CONTROL_MEMBERSHIP_H
#define LP_CONTROL_MEMBERSHIP_H

#include <stdbool.h>

enum lp_presence {
    LP_SILENT,  /* it has not answered */
    LP_ALIVE,   /* it has answered, but is not calling the roll itself */
    LP_PRESENT, /* it is */
    LP_GONE,
};

/* One other rank. */
struct lp_roll_entry {
    int dialled; /* the connection from this rank, or -1 */
    int accepted;
    bool unreachable;
};

void lp_roll_entry_init(struct lp_roll_entry *entry);
void lp_roll_entry_close(struct lp_roll_entry *entry);

/* Takes ownership of `fd`. */
void lp_roll_entry_connect(struct lp_roll_entry *entry, int fd, bool dialled);

enum lp_presence lp_roll_entry_presence(const struct lp_roll_entry *entry);

#endif
