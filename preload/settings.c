#include "settings.h"

#include <errno.h>
#include <inttypes.h>
#include <lpcoll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A communicator's codec leaves smaller arrays exact, so MPI may as well sum them. */
enum { FEWEST_VALUES = 4096 };

static const char spaces[] = " \t\n\v\f\r";

static bool is_blank(const char *text)
{
    return text[strspn(text, spaces)] == '\0';
}

static const char *variable(const char *name)
{
    const char *value = getenv(name);
    return value && !is_blank(value) ? value : NULL;
}

bool lp_settings_are_given(void)
{
    return variable("LPCOLL_CODEC") != NULL;
}

/* A communicator of one rank reads every variable of lpcoll's, and its errors name them. */
static bool check_lpcoll_variables(char problem[LP_MESSAGE_BYTES])
{
    lpcoll_comm *alone = NULL;
    if (lpcoll_comm_create(0, 1, NULL, NULL, NULL, &alone) != LPCOLL_SUCCESS) {
        snprintf(problem, LP_MESSAGE_BYTES, "%s", lpcoll_last_error());
        return false;
    }
    lpcoll_comm_destroy(alone);
    return true;
}

static bool read_codec(struct lp_settings *settings, char problem[LP_MESSAGE_BYTES])
{
    const char *text = variable("LPCOLL_CODEC");
    size_t bytes = 0;
    if (lpcoll_encode_bound(1, LPCOLL_FLOAT32, text, &bytes) != LPCOLL_SUCCESS) {
        snprintf(problem, LP_MESSAGE_BYTES, "LPCOLL_CODEC: %s", lpcoll_last_error());
        return false;
    }
    /* A codec that has been accepted fits. Only ASCII is folded, whatever the program's locale. */
    for (size_t length = 0; *text && length + 1 < sizeof settings->codec; text++) {
        if (!strchr(spaces, *text))
            settings->codec[length++] = *text >= 'A' && *text <= 'Z' ? *text - 'A' + 'a' : *text;
    }
    settings->keeps_any_value = !strcmp(settings->codec, "exact") ||
                                !strcmp(settings->codec, "lossless") ||
                                strstr(settings->codec, "tol=");
    return true;
}

static void read_min_values(struct lp_settings *settings, char problem[LP_MESSAGE_BYTES])
{
    const char *text = variable("LPCOLL_MPI_MIN_VALUES");
    if (!text)
        return;
    char *end = NULL;
    errno = 0;
    settings->min_values = strtoll(text, &end, 10);
    if (errno || !is_blank(end) || settings->min_values < FEWEST_VALUES)
        snprintf(problem, LP_MESSAGE_BYTES,
                 "LPCOLL_MPI_MIN_VALUES is \"%.40s\"; give a whole number, %d or more", text,
                 FEWEST_VALUES);
}

void lp_settings_read(struct lp_settings *settings, char problem[LP_MESSAGE_BYTES])
{
    *settings = (struct lp_settings){.min_values = FEWEST_VALUES};
    if (check_lpcoll_variables(problem) && read_codec(settings, problem))
        read_min_values(settings, problem);
}

void lp_settings_compare(const struct lp_settings *own, int rank, const struct lp_settings *first,
                         char problem[LP_MESSAGE_BYTES])
{
    if (strcmp(own->codec, first->codec) != 0)
        snprintf(problem, LP_MESSAGE_BYTES,
                 "LPCOLL_CODEC is %s on rank 0, but %s on rank %d; give all ranks the same",
                 first->codec, own->codec, rank);
    else if (own->min_values != first->min_values)
        snprintf(problem, LP_MESSAGE_BYTES,
                 "LPCOLL_MPI_MIN_VALUES is %" PRId64 " on rank 0, but %" PRId64
                 " on rank %d; give all ranks the same",
                 first->min_values, own->min_values, rank);
}
