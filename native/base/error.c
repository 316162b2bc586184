#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { CACHE_LINE = 64 };

static _Thread_local struct lp_error last = {.rank = LP_NO_RANK};

const char *lpcoll_last_error(void)
{
    return last.message;
}

int lpcoll_last_error_rank(void)
{
    return last.rank;
}

const struct lp_error *lp_error_last(void)
{
    return &last;
}

lpcoll_result lp_error_raise(const struct lp_error *error)
{
    last = *error;
    return last.code;
}

lpcoll_result lp_fail(lpcoll_result code, int rank, const char *format, ...)
{
    struct lp_error error = {.code = code, .rank = rank};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error.message, sizeof error.message, format, arguments);
    va_end(arguments);
    return lp_error_raise(&error);
}

lpcoll_result lp_fail_errno(const char *format, ...)
{
    int cause = errno;
    char what[LP_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);

    struct rlimit files;
    if (cause == EMFILE && getrlimit(RLIMIT_NOFILE, &files) == 0)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "%s: this process may open only %llu files; raise the limit with ulimit -n",
                       what, (unsigned long long)files.rlim_cur);
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "%s: %s", what, strerror(cause));
}

void *lp_allocate(size_t count, size_t size)
{
    size_t bytes = 0;
    void *memory = NULL;
    if (__builtin_mul_overflow(count, size, &bytes) ||
        posix_memalign(&memory, CACHE_LINE, bytes ? bytes : 1) != 0) {
        lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                "out of memory for %zu items of %zu bytes; check ulimit -v and the job's memory "
                "limit",
                count, size);
        return NULL;
    }
    return memset(memory, 0, bytes);
}
