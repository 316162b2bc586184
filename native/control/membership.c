#include "control/membership.h"

#include <poll.h>

#include "base/fd.h"
#include "base/util.h"

void lp_roll_entry_init(struct lp_roll_entry *entry)
{
    *entry = (struct lp_roll_entry){.dialled = -1, .accepted = -1};
}

void lp_roll_entry_close(struct lp_roll_entry *entry)
{
    lp_fd_close(&entry->dialled);
    lp_fd_close(&entry->accepted);
}

void lp_roll_entry_connect(struct lp_roll_entry *entry, int fd, bool dialled)
{
    int *place = dialled ? &entry->dialled : &entry->accepted;
    lp_fd_close(place);
    *place = fd;
}

enum lp_presence lp_roll_entry_presence(const struct lp_roll_entry *entry)
{
    struct pollfd hang_ups[] = {{entry->dialled, POLLRDHUP, 0}, {entry->accepted, POLLRDHUP, 0}};
    if (poll(hang_ups, LP_LENGTH(hang_ups), 0) > 0)
        return LP_GONE;
    if (entry->dialled < 0)
        return entry->unreachable ? LP_GONE : LP_SILENT;
    return entry->accepted < 0 ? LP_ALIVE : LP_PRESENT;
}
