#include "api/options.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api/abi.h"
#include "base/environment.h"
#include "base/error.h"
#include "base/log.h"
#include "base/network.h"
#include "base/socket.h"
#include "base/util.h"
#include "transport/table.h"

static const double default_timeout = 1800;

static lpcoll_result read_link(lpcoll_options *options)
{
    struct lp_network unused;
    if (options->link)
        return lp_network_parse(options->link, &unused);
    options->link = lp_option_or_environment(NULL, "LPCOLL_LINK");
    if (lp_network_parse(options->link, &unused) != LPCOLL_SUCCESS)
        return lp_fail_argument("LPCOLL_LINK: %s", lpcoll_last_error());
    return LPCOLL_SUCCESS;
}

/* 0 stands for "auto", and more than `most` for that. */
static lpcoll_result read_count(const char *name, const char *variable, long given, int most,
                                int *count)
{
    if (given < 0)
        return lp_fail_argument("%s is %ld; give 1 or more, or 0 for auto", name, given);
    const char *text = given == 0 ? lp_option_or_environment(NULL, variable) : NULL;
    if (text && !lp_text_is(text, "auto")) {
        given = lp_parse_number(text, LONG_MAX);
        if (given < 1)
            return lp_fail_argument("%s is \"%.40s\"; give 1 or more, or auto", variable, text);
    }
    *count = (int)LP_MIN(given, most);
    return LPCOLL_SUCCESS;
}

/* 0 stands for the default. */
static lpcoll_result read_seconds(const char *name, const char *variable, double *seconds)
{
    if (!(*seconds >= 0))
        return lp_fail_argument("%s is %g; give a positive number of seconds", name, *seconds);
    const char *text = *seconds == 0 ? lp_option_or_environment(NULL, variable) : NULL;
    if (text && !(lp_duration_parse(text, seconds) && *seconds > 0))
        return lp_fail_argument("%s is \"%.40s\"; give a positive time, such as 30, 30s or 2min, "
                                "or unset it",
                                variable, text);
    return LPCOLL_SUCCESS;
}

static lpcoll_result copy_strings(lpcoll_options *options, char **storage)
{
    const char **fields[] = {
        &options->key, /* first, for lp_options_free */
        &options->transport, &options->codec, &options->algorithm, &options->network_interface,
        &options->advertise, &options->ports, &options->link};
    size_t bytes = 0;
    for (size_t i = 0; i < LP_LENGTH(fields); i++)
        bytes += *fields[i] ? strlen(*fields[i]) + 1 : 0;
    char *next = *storage = lp_allocate(bytes, 1);
    for (size_t i = 0; next && i < LP_LENGTH(fields); i++) {
        if (*fields[i]) {
            size_t length = strlen(*fields[i]) + 1;
            *fields[i] = memcpy(next, *fields[i], length);
            next += length;
        }
    }
    return next ? LPCOLL_SUCCESS : LPCOLL_ERROR_SYSTEM;
}

/* A blank one is kept, and refused later: it must not turn the encryption off. */
const char *lp_options_key(const lpcoll_options *options)
{
    return options->key ? options->key : getenv("LPCOLL_KEY");
}

lpcoll_result lp_options_resolve(const lpcoll_options *given, lpcoll_options *options,
                                 char **storage)
{
    LP_TRY(lp_abi_read_options(given, options));
    if (!(options->timeout >= 0))
        return lp_fail_argument("the timeout is %g; give a positive number of seconds",
                                options->timeout);
    options->timeout = options->timeout > 0 ? options->timeout : default_timeout;
    options->transport = options->transport ? options->transport : "auto";
    options->codec = options->codec ? options->codec : "exact";
    options->algorithm = options->algorithm ? options->algorithm : "auto";
    lp_log_read_environment(options);
    LP_TRY(read_link(options));
    LP_TRY(read_count("threads", "LPCOLL_THREADS", options->threads, INT_MAX, &options->threads));
    int rails = 0;
    LP_TRY(read_count("rails", "LPCOLL_RAILS", options->rails, LP_MOST_RAILS, &rails));
    options->rails = rails;
    LP_TRY(read_seconds("keepalive", "LPCOLL_KEEPALIVE", &options->keepalive));
    options->keepalive = LP_MIN(ceil(options->keepalive), LP_LONGEST_KEEPALIVE);
    LP_TRY(read_seconds("peer_timeout", "LPCOLL_PEER_TIMEOUT", &options->peer_timeout));
    options->key = lp_options_key(options);
    LP_TRY(lp_transport_check_name(options->transport));
    return copy_strings(options, storage);
}

void lp_options_free(char *storage)
{
    if (storage)
        explicit_bzero(storage, strlen(storage));
    free(storage);
}
