/* What is derived from the key that a job's ranks share. docs/reference/security.md says how. */
#ifndef LP_BASE_KEY_H
#define LP_BASE_KEY_H

#include <stddef.h>

#include "base/secret.h"
#include "lpcoll.h"

#define LP_SHORTEST_KEY 16

enum { LP_KEY_BYTES = 32 };

/* All zero for a job without a key. */
struct lp_key {
    bool is_set;
    unsigned char psk[LP_KEY_BYTES];      /* for TLS */
    unsigned char checking[LP_KEY_BYTES]; /* for lp_key_check() */
};

/* `text` is the key as the user gave it, or NULL for none. This is slow on purpose. */
lpcoll_result lp_key_derive(const char *text, struct lp_key *key);
void lp_key_wipe(struct lp_key *key);

/* What a rank may publish beside a message, for others to see that it comes from a holder of
 * their key. */
lpcoll_result lp_key_check(const struct lp_key *key, const void *message, size_t bytes,
                           struct lp_secret *check);

#endif
