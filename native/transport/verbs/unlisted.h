/* Why libibverbs leaves out a device that the kernel has. It only warns on stderr, if at all. */
#ifndef LP_TRANSPORT_VERBS_UNLISTED_H
#define LP_TRANSPORT_VERBS_UNLISTED_H

#include <stddef.h>

#include "transport/verbs/abi.h"

/* Appends to `text` a clause for each cause. `listed` ends with NULL, and may be NULL. */
void lp_verbs_explain_unlisted(struct lp_ibv_device *const *listed, char *text, size_t capacity);

#endif
