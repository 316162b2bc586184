/* The limit on locked memory, against which registered memory and a card's queues count. */
#ifndef LP_TRANSPORT_VERBS_MEMLOCK_H
#define LP_TRANSPORT_VERBS_MEMLOCK_H

#include <stddef.h>

/* Raises the soft limit to the hard one. Slurm copies the soft one from the submitting host. */
void lp_memlock_raise(void);

/* How many more bytes this process may pin; SIZE_MAX if there is no limit. */
size_t lp_memlock_available(void);

#endif
