#include "bootstrap/rendezvous/dialer.h"

#include <errno.h>
#include <string.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/socket.h"
#include "base/tls.h"
#include "bootstrap/hello.h"

/* TCP's own pauses would grow to a minute, and so outlast an outage. */
enum { CONNECT_SECONDS = 4 };
/* An attempt that gets no WELCOME counts as silent after the first, and ends after the second. */
static const double silence_seconds = 2, attempt_seconds = 10;
/* A pause is a share of the time spent so far, within bounds. */
static const double pause_share = 0.25, shortest_pause = 0.005, usual_pause = 0.1;
static const double dials_per_second = 4000; /* of all ranks together */
static const double lookup_slowdown = 10;    /* a name server is everybody's */

static double next_pause(const struct lp_dialer *dialer)
{
    double pause = pause_share * (lp_running_time() - dialer->began);
    return LP_MIN(LP_MAX(pause, shortest_pause), dialer->longest_pause);
}

/* ---- Attempts ---- */

static void end_attempt(struct lp_dialer_route *route, double next_attempt)
{
    lp_socket_abort(&route->fd); /* leaves no TIME_WAIT, which might be on rank 0's very port */
    free(route->reader.body);
    *route = (struct lp_dialer_route){-1, route->outcome, .next_attempt = next_attempt};
}

/* Returns 0 or an errno. */
static int start_attempt(struct lp_dialer_route *route, const struct lp_address *to,
                         const struct lp_key *key)
{
    route->fd = lp_fd_adopt(socket(to->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (route->fd < 0)
        return errno;
    route->since = lp_running_time();
    /* The kernel may give this end the port on which rank 0 is about to listen. */
    setsockopt(route->fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    lp_socket_limit_silence(route->fd, CONNECT_SECONDS);
    struct sockaddr_storage address;
    if (connect(route->fd, (struct sockaddr *)&address, lp_address_to_socket(to, &address)) != 0 &&
        errno != EINPROGRESS)
        return errno;
    return lp_tls_begin(route->fd, key, LP_TLS_CLIENT);
}

enum progress { CONNECTING, CONNECTED, CONNECTED_TO_ITSELF };

/* Given that port, and with nobody listening, TCP connects a socket to itself. */
static enum progress progress_of(int fd)
{
    struct sockaddr_storage here = {0};
    struct sockaddr_storage there = {0};
    if (getpeername(fd, (struct sockaddr *)&there, &(socklen_t){sizeof there}) != 0)
        return CONNECTING;
    getsockname(fd, (struct sockaddr *)&here, &(socklen_t){sizeof here});
    return memcmp(&here, &there, sizeof here) == 0 ? CONNECTED_TO_ITSELF : CONNECTED;
}

/* How the server's key differs from this process's. No socket has these errors. */
enum { OTHER_KEY = EKEYREJECTED, NO_KEY_HERE = ENOKEY, NO_KEY_THERE = EKEYREVOKED };

static int receive_greeting(struct lp_dialer_route *route, const struct lp_dialer *dialer)
{
    const struct lp_key *key = dialer->key;
    int status = lp_tls_handshake(route->fd);
    if (status == ENOMSG)
        route->is_unprotected = lp_tls_abandon(route->fd);
    else if (status != 0) /* a plain greeting must not come upon the receive below */
        return status;
    if (status == 0 && dialer->name && !route->has_sent_name && !route->is_unprotected) {
        status = lp_hello_send(route->fd, &(struct lp_hello){.secret = *dialer->name});
        if (status != 0)
            return status;
        route->has_sent_name = true;
    }
    status = lp_rendezvous_receive(route->fd, &route->reader, 0);
    if (status != 0)
        return status;
    const struct lp_rendezvous_header *header = &route->reader.header;
    bool is_readable = header->version == LP_RENDEZVOUS_VERSION;
    if (is_readable && header->kind == LP_RENDEZVOUS_KEY_NEEDED)
        return key->is_set ? ETIMEDOUT : NO_KEY_HERE; /* the former was slow to begin */
    if (is_readable && header->kind != LP_RENDEZVOUS_WELCOME)
        return EPROTO;
    return route->is_unprotected ? NO_KEY_THERE : 0;
}

/* Returns 0 once the WELCOME is there, EAGAIN, or why the attempt has failed. */
static int await_welcome(struct lp_dialer_route *route, const struct lp_dialer *dialer)
{
    int status = receive_greeting(route, dialer);
    enum progress progress = progress_of(route->fd);
    if (progress == CONNECTED_TO_ITSELF)
        return ECONNREFUSED;
    if (status != EAGAIN)
        return status;
    double seconds = lp_running_time() - route->since;
    if (progress == CONNECTED && seconds > silence_seconds)
        route->outcome = ENODATA;
    if (seconds < attempt_seconds)
        return EAGAIN;
    return progress == CONNECTED ? ENODATA : ETIMEDOUT;
}

static int advance_route(struct lp_dialer_route *route, const struct lp_address *to,
                         const struct lp_dialer *dialer)
{
    if (route->fd < 0 && lp_running_time() < route->next_attempt)
        return EAGAIN;
    int status = route->fd < 0 ? start_attempt(route, to, dialer->key) : 0;
    return status == 0 && route->fd >= 0 ? await_welcome(route, dialer) : status;
}

/* ---- Names ---- */

static void end_attempts(struct lp_dialer *dialer)
{
    for (uint32_t i = 0; i < dialer->addresses.count; i++)
        end_attempt(&dialer->routes[i], 0);
}

/* A name server may give them in another order each time. */
static bool has_all(const struct lp_addresses *known, const struct lp_addresses *found)
{
    uint32_t matches = 0;
    for (uint32_t i = 0; i < found->count; i++) {
        uint32_t j = 0;
        while (j < known->count && memcmp(&known->at[j], &found->at[i], sizeof found->at[i]) != 0)
            j++;
        matches += j < known->count;
    }
    return matches == found->count;
}

static void use_addresses(struct lp_dialer *dialer, const struct lp_addresses *addresses)
{
    end_attempts(dialer);
    dialer->addresses = *addresses;
    for (uint32_t i = 0; i < addresses->count; i++)
        dialer->routes[i] = (struct lp_dialer_route){.fd = -1};
}

static lpcoll_result resolve(struct lp_dialer *dialer)
{
    if (!dialer->lookup && lp_running_time() >= dialer->next_lookup)
        LP_TRY(lp_lookup_start(dialer->endpoint, &dialer->lookup));
    const struct lp_lookup_answer *answer =
        dialer->lookup ? lp_lookup_answer(dialer->lookup) : NULL;
    if (answer) {
        dialer->lookup_problem = answer->problem;
        if (!has_all(&dialer->addresses, &answer->addresses))
            use_addresses(dialer, &answer->addresses);
        dialer->next_lookup = lp_running_time() + lookup_slowdown * next_pause(dialer);
        lp_lookup_end(&dialer->lookup);
    }
    return LPCOLL_SUCCESS;
}

/* ---- The dialer ---- */

void lp_dialer_init(struct lp_dialer *dialer, const struct lp_endpoint *endpoint,
                    const struct lp_key *key, int size)
{
    *dialer = (struct lp_dialer){endpoint, key, lp_running_time(),
                                 .longest_pause = LP_MAX(usual_pause, size / dials_per_second)};
    use_addresses(dialer, &endpoint->addresses);
}

void lp_dialer_stop(struct lp_dialer *dialer)
{
    lp_lookup_end(&dialer->lookup);
    for (uint32_t i = 0; i < dialer->addresses.count; i++)
        end_attempt(&dialer->routes[i], lp_running_time() + next_pause(dialer));
}

void lp_dialer_hurry(struct lp_dialer *dialer)
{
    dialer->began = dialer->next_lookup = lp_running_time();
    end_attempts(dialer);
}

static lpcoll_result fail_for_key(const struct lp_dialer *dialer, struct lp_dialer_route *route)
{
    const char *how = route->outcome == OTHER_KEY     ? "has another than this process"
                      : route->outcome == NO_KEY_HERE ? "has one, and this process has none"
                                                      : "has none, and this process has one";
    if (route->outcome == NO_KEY_HERE) /* so that the server can tell why it waits in vain */
        lp_rendezvous_send_bare(route->fd, LP_RENDEZVOUS_JOIN);
    lp_socket_close(&route->fd);
    end_attempt(route, lp_running_time() + attempt_seconds);
    char difference[LP_MESSAGE_BYTES / 2];
    snprintf(difference, sizeof difference, "the rank at %.300s %s", dialer->endpoint->text, how);
    return lp_rendezvous_fail_key(difference);
}

lpcoll_result lp_dialer_advance(struct lp_dialer *dialer, int *fd,
                                struct lp_rendezvous_header *welcome)
{
    if (dialer->endpoint->addresses.count == 0)
        LP_TRY(resolve(dialer));
    for (uint32_t i = 0; i < dialer->addresses.count; i++) {
        struct lp_dialer_route *route = &dialer->routes[i];
        int status = advance_route(route, &dialer->addresses.at[i], dialer);
        if (status == EAGAIN)
            continue;
        route->outcome = status;
        if (status == 0) {
            *fd = route->fd;
            *welcome = route->reader.header;
            route->fd = -1;
            lp_dialer_stop(dialer);
            return LPCOLL_SUCCESS;
        }
        if (status == OTHER_KEY || status == NO_KEY_HERE || status == NO_KEY_THERE)
            return fail_for_key(dialer, route);
        end_attempt(route, lp_running_time() + next_pause(dialer));
        errno = status;
        if (lp_socket_is_own_limit(status))
            return lp_fail_errno("cannot connect to %s", dialer->endpoint->text);
    }
    return LPCOLL_PENDING;
}

size_t lp_dialer_arm(const struct lp_dialer *dialer, struct pollfd *events)
{
    for (uint32_t i = 0; i < dialer->addresses.count; i++)
        events[i] =
            (struct pollfd){dialer->routes[i].fd, lp_tls_awaited_event(dialer->routes[i].fd), 0};
    return dialer->addresses.count;
}

/* Of several addresses, the one that got furthest says most. */
static int significance(int outcome)
{
    if (outcome == EPROTO)
        return 4;
    if (outcome == ENODATA || outcome == ECONNRESET)
        return 3;
    return outcome == ECONNREFUSED ? 2 : outcome == ETIMEDOUT || outcome == 0;
}

static const char *in_words(int outcome)
{
    switch (outcome) {
    case EPROTO:
        return "another service answers";
    case ENODATA:
        return "it is stopped, or another service has the port";
    case ECONNRESET:
        return "something accepts connections and closes them";
    case ECONNREFUSED:
        return "nothing listens";
    case 0:
    case ETIMEDOUT:
        return "no answer";
    default:
        return strerror(outcome);
    }
}

bool lp_dialer_explain(const struct lp_dialer *dialer, char *text, size_t bytes)
{
    if (dialer->addresses.count == 0) {
        snprintf(text, bytes, "the name does not resolve: %s",
                 dialer->lookup_problem ? dialer->lookup_problem : "no answer from the resolver");
        return true;
    }
    uint32_t best = 0;
    for (uint32_t i = 1; i < dialer->addresses.count; i++) {
        if (significance(dialer->routes[i].outcome) > significance(dialer->routes[best].outcome))
            best = i;
    }
    char address[LP_ADDRESS_TEXT_BYTES];
    lp_address_format(&dialer->addresses.at[best], address);
    snprintf(text, bytes, "%s: %s", address, in_words(dialer->routes[best].outcome));
    return dialer->routes[best].outcome != ECONNREFUSED && dialer->routes[best].outcome != 0;
}
