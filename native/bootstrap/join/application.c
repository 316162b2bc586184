#include "bootstrap/join/application.h"

#include <string.h>

#include "base/clock.h"
#include "base/socket.h"

static const char separators[] = ", \t\r\n";

/* A stopped process keeps its connections. So if there is a choice, the sponsor is dialled anew
 * this often. */
static const double check_seconds = 5;
/* How long a member that runs may take to answer. */
static const double answer_seconds = 3;

/* ---- The addresses ---- */

/* Moves *rest past the next address, and returns the length of that. */
static size_t skip_address(const char **rest)
{
    *rest += strspn(*rest, separators);
    size_t length = strcspn(*rest, separators);
    *rest += length;
    return length;
}

lpcoll_result lp_application_init(struct lp_application *application, const char *addresses)
{
    *application = (struct lp_application){.link.fd = -1, .linked_at = lp_running_time()};
    size_t count = 0;
    for (const char *rest = addresses; rest && skip_address(&rest) > 0;)
        count++;
    if (count == 0 || count > LPCOLL_MAX_RANKS)
        return lp_fail_argument("there are %zu addresses to join at; give those of 1 to %d members",
                                count, LPCOLL_MAX_RANKS);
    application->contacts = lp_allocate(count, sizeof *application->contacts);
    if (!application->contacts)
        return LPCOLL_ERROR_SYSTEM;
    for (size_t length; (length = skip_address(&addresses)) > 0; application->count++) {
        struct lp_contact *contact = &application->contacts[application->count];
        char text[2 * sizeof contact->endpoint.text];
        snprintf(text, sizeof text, "%.*s", (int)LP_MIN(length, sizeof text), addresses - length);
        LP_TRY(lp_endpoint_parse_for(text, "a member's", &contact->endpoint));
        lp_dialer_init(&contact->dialer, &contact->endpoint, &application->key, (int)count);
        contact->dialer.name = &lp_newcomers_name;
    }
    return LPCOLL_SUCCESS;
}

void lp_application_pause(struct lp_application *application)
{
    for (int i = 0; i < application->count; i++)
        lp_dialer_stop(&application->contacts[i].dialer);
}

void lp_application_close(struct lp_application *application)
{
    lp_application_pause(application);
    lp_join_close(&application->link);
    lp_key_wipe(&application->key);
    free(application->contacts);
}

/* ---- Dialling ---- */

static lpcoll_result check_terms(const struct lp_application *application,
                                 const struct lp_rendezvous_header *welcome)
{
    if (welcome->version == LP_RENDEZVOUS_VERSION && strcmp(welcome->text, application->terms) == 0)
        return LPCOLL_SUCCESS;
    return lp_fail(LPCOLL_ERROR_MISMATCH, LP_NO_RANK,
                   "the job has \"%s\", but this process has \"%s\"", welcome->text,
                   application->terms);
}

static void apply_at(struct lp_application *application, struct lp_contact *contact, int fd)
{
    application->answered_at = lp_running_time();
    lp_application_pause(application);
    if (contact == application->sponsor && application->link.fd >= 0) {
        lp_socket_abort(&fd);
        return;
    }
    lp_join_close(&application->link);
    lp_join_open(&application->link, fd);
    application->sponsor = contact;
    lp_join_post(&application->link, LP_JOIN_APPLY,
                 lp_rendezvous_greeting(LP_RENDEZVOUS_JOIN, 0, 0).text, (struct lp_bytes){0});
}

/* LPCOLL_PENDING until a member has answered there. */
static lpcoll_result dial(struct lp_application *application, struct lp_contact *contact)
{
    int fd = -1;
    struct lp_rendezvous_header welcome;
    lpcoll_result result = lp_dialer_advance(&contact->dialer, &fd, &welcome);
    if (result == LPCOLL_SUCCESS)
        result = check_terms(application, &welcome);
    if (result == LPCOLL_SUCCESS)
        apply_at(application, contact, fd);
    if (result == LPCOLL_SUCCESS || result == LPCOLL_PENDING || result == LPCOLL_ERROR_SYSTEM)
        return result;

    /* Another job may have taken the port of a member that has gone. */
    lp_socket_abort(&fd);
    lp_dialer_stop(&contact->dialer);
    contact->is_unfit = true;
    lp_fail(result, LP_NO_RANK, "cannot join at %s: %s", contact->endpoint.text,
            lpcoll_last_error());
    application->unfitness = *lp_error_last();
    return LPCOLL_PENDING;
}

static bool is_due(const struct lp_application *application, const struct lp_contact *contact)
{
    if (contact->is_unfit)
        return false;
    if (application->link.fd < 0)
        return true;
    double head_start = contact == application->sponsor ? 0 : answer_seconds;
    return application->count > 1 &&
           lp_running_time() > application->answered_at + check_seconds + head_start;
}

static lpcoll_result check_hope(const struct lp_application *application)
{
    int unfit = 0;
    for (int i = 0; i < application->count; i++)
        unfit += application->contacts[i].is_unfit;
    bool have_answered = lp_running_time() > application->linked_at + answer_seconds;
    if (unfit == application->count || (unfit > 0 && have_answered && !application->sponsor))
        return lp_error_raise(&application->unfitness);
    char why[LP_MESSAGE_BYTES];
    if (application->sponsor && have_answered &&
        !lp_application_explain(application, why, sizeof why))
        return lp_fail(LPCOLL_ERROR_PEER, LP_NO_RANK,
                       "cannot join: the member at %s has gone, and no other answers (%s)",
                       application->sponsor->endpoint.text, why);
    return LPCOLL_SUCCESS;
}

lpcoll_result lp_application_advance(struct lp_application *application)
{
    for (int i = 0; i < application->count; i++) {
        struct lp_contact *contact = &application->contacts[i];
        lpcoll_result result =
            is_due(application, contact) ? dial(application, contact) : LPCOLL_PENDING;
        if (result != LPCOLL_PENDING)
            LP_TRY(result);
    }
    if (application->link.fd < 0)
        return check_hope(application);
    application->linked_at = lp_running_time();
    return LPCOLL_SUCCESS;
}

bool lp_application_explain(const struct lp_application *application, char *text, size_t bytes)
{
    bool is_odd = false;
    text[0] = '\0';
    for (int i = 0; i < application->count; i++) {
        const struct lp_contact *contact = &application->contacts[i];
        char why[160] = "another job answers";
        if (!contact->is_unfit)
            is_odd |= lp_dialer_explain(&contact->dialer, why, sizeof why);
        /* The dialer names the IP address, and not a name. */
        bool is_named = contact->is_unfit || contact->endpoint.addresses.count == 0;
        size_t used = strlen(text);
        snprintf(text + used, bytes - used, "%s%s%s%s", i ? "; " : "",
                 is_named ? contact->endpoint.text : "", is_named ? ": " : "", why);
    }
    return is_odd;
}
