#include "bootstrap/listeners.h"

#include <errno.h>
#include <netinet/in.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"
#include "base/fd.h"

/* The kernel picks a port that is free on the first address; it may be taken on another. */
enum { ANY_PORT = 0, ANY_PORT_ATTEMPTS = 32 };

static lpcoll_result parse_ports(const char *text, long *first, long *last)
{
    char start[32];
    snprintf(start, sizeof start, "%.*s", (int)strcspn(text, "-"), text);
    const char *dash = strchr(text, '-');
    *first = lp_parse_number(start, UINT16_MAX);
    *last = lp_parse_number(dash ? dash + 1 : text, UINT16_MAX);
    if (*first < 1 || *last < *first)
        return lp_fail_argument("bad ports \"%s\"; give one port or a range, such as 50000-50100",
                                text);
    return LPCOLL_SUCCESS;
}

/* Returns the socket, with the address's port filled in, or -1 with errno set. */
static int listen_at(struct lp_address *address)
{
    int fd = lp_fd_adopt(socket(address->family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return -1;
    int on = 1;
    if (address->port != ANY_PORT) /* a restarted job finds its ports in TIME_WAIT */
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    if (address->family == AF_INET6) /* or :: would collide with 0.0.0.0 */
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &on, sizeof on);

    struct sockaddr_storage bound;
    socklen_t length = lp_address_to_socket(address, &bound);
    if (bind(fd, (struct sockaddr *)&bound, length) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &length) != 0) {
        int cause = errno;
        lp_fd_close(&fd);
        errno = cause;
        return -1;
    }
    /* The port is at the same place in both families. */
    address->port = ntohs(((struct sockaddr_in *)&bound)->sin_port);
    return fd;
}

static lpcoll_result fail_to_listen(const struct lp_address *address)
{
    if (address->interface_name[0])
        return lp_fail_errno("cannot listen on %s", address->interface_name);
    return lp_fail_errno("cannot listen on port %d", address->port);
}

lpcoll_result lp_listeners_open_at(struct lp_listeners *listeners,
                                   const struct lp_addresses *chosen, uint16_t port,
                                   struct lp_addresses *announced)
{
    *announced = (struct lp_addresses){0};
    for (uint32_t i = 0; i < chosen->count; i++) {
        struct lp_address address = chosen->at[i];
        address.port = port;
        int fd = listen_at(&address);
        if (fd >= 0) {
            port = address.port;
            listeners->loopback[listeners->count] = address.flags & LP_LOOPBACK;
            listeners->fds[listeners->count++] = fd;
            announced->at[announced->count++] = address;
        } else if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) { /* IPv6 may not be ready */
            lpcoll_result result = errno == EADDRINUSE ? LPCOLL_PENDING : fail_to_listen(&address);
            lp_listeners_close(listeners);
            return result;
        }
    }
    return listeners->count ? LPCOLL_SUCCESS : lp_fail_errno("cannot listen on any interface");
}

static lpcoll_result listen_in_range(struct lp_listeners *listeners,
                                     const struct lp_addresses *chosen, long first, long last,
                                     struct lp_addresses *announced)
{
    long attempts = first == ANY_PORT ? ANY_PORT_ATTEMPTS : last - first + 1;
    for (long attempt = 0; attempt < attempts; attempt++) {
        uint16_t port = (uint16_t)(first == ANY_PORT ? ANY_PORT : first + attempt);
        lpcoll_result result = lp_listeners_open_at(listeners, chosen, port, announced);
        if (result != LPCOLL_PENDING)
            return result;
    }
    if (first == ANY_PORT)
        return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK, "found no free port to listen on");
    return lp_fail(LPCOLL_ERROR_SYSTEM, LP_NO_RANK,
                   "ports %ld to %ld are all taken; each communicator of each rank needs one",
                   first, last);
}

/* Names the variable in an error about a value that no option gave. */
static lpcoll_result naming(const char *variable, const char *option, lpcoll_result result)
{
    if (option || result != LPCOLL_ERROR_ARGUMENT)
        return result;
    return lp_fail_argument("%s: %s", variable, lpcoll_last_error());
}

lpcoll_result lp_listeners_open(struct lp_listeners *listeners, const lpcoll_options *options,
                                enum lp_fabric fabric, struct lp_addresses *announced)
{
    const char *selection =
        lp_option_or_environment(options->network_interface, "LPCOLL_INTERFACE");
    const char *advertise = lp_option_or_environment(options->advertise, "LPCOLL_ADVERTISE");
    const char *ports = lp_option_or_environment(options->ports, "LPCOLL_PORTS");

    struct lp_address advertised = {0};
    if (advertise)
        LP_TRY(naming("LPCOLL_ADVERTISE", options->advertise,
                      lp_address_parse_advertised(advertise, &advertised)));
    long first = advertised.port;
    long last = advertised.port;
    if (ports)
        LP_TRY(naming("LPCOLL_PORTS", options->ports, parse_ports(ports, &first, &last)));
    struct lp_addresses chosen;
    lpcoll_result found = lp_addresses_local(selection, fabric, &chosen);
    LP_TRY(selection ? naming("LPCOLL_INTERFACE", options->network_interface, found) : found);
    LP_TRY(listen_in_range(listeners, &chosen, first, last, announced));

    if (advertise) {
        if (advertised.port == ANY_PORT)
            advertised.port = announced->at[0].port;
        lp_addresses_insert(announced, 0, &advertised);
    }
    return LPCOLL_SUCCESS;
}

void lp_listeners_keep_loopback(struct lp_listeners *listeners)
{
    for (uint32_t i = 0; i < listeners->count; i++) {
        if (!listeners->loopback[i])
            lp_fd_close(&listeners->fds[i]);
    }
}

lpcoll_result lp_listeners_reopen(struct lp_listeners *listeners,
                                  const struct lp_addresses *announced)
{
    /* An advertised address would shift the others, but with one none is ever closed. */
    for (uint32_t i = 0; i < listeners->count; i++) {
        struct lp_address address = announced->at[i];
        if (listeners->fds[i] < 0)
            listeners->fds[i] = listen_at(&address);
        if (listeners->fds[i] < 0 && errno != EADDRNOTAVAIL) /* the host has lost that one */
            return fail_to_listen(&address);
    }
    return LPCOLL_SUCCESS;
}

void lp_listeners_close(struct lp_listeners *listeners)
{
    for (uint32_t i = 0; i < listeners->count; i++)
        lp_fd_close(&listeners->fds[i]);
    listeners->count = 0;
}
