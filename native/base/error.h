/* The calling thread's latest error, behind lpcoll_last_error(). */
#ifndef LP_BASE_ERROR_H
#define LP_BASE_ERROR_H

#include "lpcoll.h"

#define LP_PRINTF(string, first) __attribute__((format(printf, string, first)))

/* Returns from the enclosing function unless `call` succeeds. */
#define LP_TRY(call)                                                                               \
    do {                                                                                           \
        lpcoll_result tried_ = (call);                                                             \
        if (tried_ != LPCOLL_SUCCESS)                                                              \
            return tried_;                                                                         \
    } while (0)

enum { LP_NO_RANK = -1, LP_MESSAGE_BYTES = 1024 };

struct lp_error {
    lpcoll_result code;
    int rank;
    char message[LP_MESSAGE_BYTES];
};

/* Records an error and returns its code. The arguments may include lpcoll_last_error(). */
lpcoll_result lp_fail(lpcoll_result code, int rank, const char *format, ...) LP_PRINTF(3, 4);

#define lp_fail_argument(...) lp_fail(LPCOLL_ERROR_ARGUMENT, LP_NO_RANK, __VA_ARGS__)

/* LPCOLL_ERROR_SYSTEM, with errno in words after the message, and the limit if one was hit. */
lpcoll_result lp_fail_errno(const char *format, ...) LP_PRINTF(1, 2);

/* These two carry an error from one thread to another. */
const struct lp_error *lp_error_last(void);
lpcoll_result lp_error_raise(const struct lp_error *error);

/* Zeroed memory on a cache line, for free(); NULL, with the error recorded, if there is none. */
void *lp_allocate(size_t count, size_t size);

#endif
