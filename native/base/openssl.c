#include "base/openssl.h"

#include <pthread.h>

#include "base/error.h"
#include "base/symbols.h"
#include "base/util.h"

struct lp_openssl lp_openssl;

#define SYMBOL(result, name, ...) {#name, &lp_openssl.name},
static const struct lp_symbol functions[] = {LP_OPENSSL_FUNCTIONS(SYMBOL)};

static struct lp_error outcome;

/* libssl brings the libcrypto that belongs to it. */
static lpcoll_result load(void)
{
    static const char *const names[] = {"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};
    void *library = NULL;
    for (size_t i = 0; !library && i < LP_LENGTH(names); i++) {
        library = dlopen(names[i], RTLD_NOW);
        if (!library && i == 0)
            lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                    "a key needs OpenSSL 1.1.1 or later, which cannot be loaded (%s); install it "
                    "(Debian and Ubuntu: libssl3; Red Hat: openssl-libs)",
                    dlerror());
    }
    if (!library)
        return LPCOLL_ERROR_SYSTEM;
    const char *missing = lp_symbols_bind(library, functions, LP_LENGTH(functions));
    if (missing)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                       "a key needs OpenSSL 1.1.1 or later, but this libssl has no %s", missing);
    /* The control thread of a communicator that was never closed outlives the exit handlers. */
    if (!lp_openssl.OPENSSL_init_ssl(LP_OPENSSL_INIT_NO_ATEXIT, NULL))
        return lp_openssl_fail("start");
    return LPCOLL_SUCCESS;
}

static void load_and_remember(void)
{
    if (load() != LPCOLL_SUCCESS)
        outcome = *lp_error_last();
}

lpcoll_result lp_openssl_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_and_remember);
    return outcome.code == LPCOLL_SUCCESS ? LPCOLL_SUCCESS : lp_error_raise(&outcome);
}

lpcoll_result lp_openssl_fail(const char *what)
{
    const char *reason = lp_openssl.ERR_reason_error_string(lp_openssl.ERR_peek_last_error());
    lp_openssl.ERR_clear_error();
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "OpenSSL cannot %s (%s); check openssl.cnf",
                   what, reason ? reason : "it gives no reason");
}
