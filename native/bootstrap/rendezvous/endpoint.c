#include "bootstrap/rendezvous/endpoint.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <string.h>

#include "base/environment.h"
#include "base/error.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"

static const struct lp_addresses loopback = {
    2,
    {{.bytes = {127, 0, 0, 1}, .family = AF_INET, .flags = LP_LOOPBACK},
     {.bytes = {[15] = 1}, .family = AF_INET6, .flags = LP_LOOPBACK}},
};

static const struct lp_addresses wildcard = {2, {{.family = AF_INET}, {.family = AF_INET6}}};

static bool consists_of(const char *text, const char *characters)
{
    return text[strspn(text, characters)] == '\0';
}

static bool parse_ipv4(const char *host, struct lp_addresses *addresses)
{
    struct sockaddr_in socket = {.sin_family = AF_INET};
    addresses->count = inet_pton(AF_INET, host, &socket.sin_addr) == 1 &&
                       lp_address_from_socket((struct sockaddr *)&socket, &addresses->at[0]);
    return addresses->count > 0;
}

/* Unlike inet_pton, this reads a zone too, as in fe80::1%eth0. */
static bool parse_ipv6(const char *host, struct lp_addresses *addresses)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_family = AF_INET6};
    struct addrinfo *found = NULL;
    if (getaddrinfo(host, NULL, &hints, &found) != 0)
        return false;
    addresses->count = lp_address_from_socket(found->ai_addr, &addresses->at[0]);
    freeaddrinfo(found);
    return addresses->count > 0;
}

/* Returns what is wrong with it, or NULL. */
static const char *parse_host(char *host, struct lp_endpoint *endpoint)
{
    size_t length = strlen(host);
    if (length == 0)
        return "it has no host";
    if (length >= sizeof endpoint->host)
        return "its host is too long";
    memcpy(endpoint->host, host, length + 1);
    if (host[0] == '[' && host[length - 1] == ']') {
        host[length - 1] = '\0';
        return parse_ipv6(host + 1, &endpoint->addresses) ? NULL : "its host is no IPv6 address";
    }
    if (consists_of(host, DIGITS "."))
        return parse_ipv4(host, &endpoint->addresses) ? NULL : "its host is no IPv4 address";
    if (lp_text_is(host, "localhost"))
        endpoint->addresses = loopback;
    bool is_name = consists_of(host, LETTERS DIGITS "-_.") && host[0] != '.' && !strstr(host, "..");
    return is_name ? NULL : "its host is neither a name nor an IP address";
}

static const char *parse(const char *text, struct lp_endpoint *endpoint)
{
    text = lp_text_skip_space(text);
    size_t length = strlen(text);
    while (length > 0 && lp_text_is(text + length - 1, ""))
        length--;
    if (length >= sizeof endpoint->text)
        return "it is too long";
    memcpy(endpoint->text, text, length);

    char host[sizeof endpoint->text];
    memcpy(host, endpoint->text, sizeof host);
    char *colon = strrchr(host, ':');
    if (!colon || strchr(colon, ']'))
        return "it has no port";
    *colon = '\0';
    const char *problem = parse_host(host, endpoint);
    if (problem)
        return problem;
    long port = consists_of(colon + 1, DIGITS) ? lp_parse_number(colon + 1, UINT16_MAX) : -1;
    endpoint->port = (uint16_t)port;
    return port > 0 ? NULL : "its port is no number from 1 to 65535";
}

lpcoll_result lp_endpoint_parse(const char *text, struct lp_endpoint *endpoint)
{
    return lp_endpoint_parse_for(text, "rank 0's", endpoint);
}

lpcoll_result lp_endpoint_parse_for(const char *text, const char *whose,
                                    struct lp_endpoint *endpoint)
{
    *endpoint = (struct lp_endpoint){0};
    if (!text)
        return lp_fail_argument("the address may not be NULL");
    const char *problem = parse(text, endpoint);
    if (problem)
        return lp_fail_argument("bad address \"%.300s\": %s; give %s host and a port, as in "
                                "node1:29400, 10.0.0.1:29400 or [2001:db8::1]:29400",
                                text, problem, whose);
    for (uint32_t i = 0; i < endpoint->addresses.count; i++)
        endpoint->addresses.at[i].port = endpoint->port;
    return LPCOLL_SUCCESS;
}

/* What a name means here says little of what it means to the others: on its own host it often is
 * 127.0.1.1. And an address that this host lacks may be that of a NAT in front of it. */
lpcoll_result lp_endpoint_listen(const struct lp_endpoint *endpoint, bool everywhere,
                                 struct lp_listeners *listeners)
{
    struct lp_addresses bound;
    lpcoll_result result = LPCOLL_ERROR_SYSTEM;
    if (!everywhere && endpoint->addresses.count > 0)
        result = lp_listeners_open_at(listeners, &endpoint->addresses, endpoint->port, &bound);
    bool is_for_this_host = !everywhere && endpoint->addresses.at[0].flags & LP_LOOPBACK;
    if (result == LPCOLL_ERROR_SYSTEM && !is_for_this_host)
        result = lp_listeners_open_at(listeners, &wildcard, endpoint->port, &bound);
    if (result == LPCOLL_ERROR_SYSTEM)
        lp_fail(result, 0, "rank 0 cannot serve %s: %s", endpoint->text, lpcoll_last_error());
    return result;
}
