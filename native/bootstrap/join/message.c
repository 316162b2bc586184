#include "bootstrap/join/message.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>

#include "base/socket.h"

/* Probes keep a NAT's mapping, and show that the other host has vanished. */
enum { PROBE_SECONDS = 5, SILENCE_SECONDS = 30 };

const struct lp_secret lp_newcomers_name = {"lpcoll newcomer"};

void lp_join_open(struct lp_join_link *link, int fd)
{
    *link = (struct lp_join_link){.fd = fd};
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    lp_socket_keep_alive(fd, PROBE_SECONDS);
    lp_socket_limit_silence(fd, SILENCE_SECONDS);
}

void lp_join_post(struct lp_join_link *link, enum lp_join_kind kind, const char *text,
                  struct lp_bytes body)
{
    if (lp_join_is_sending(link)) /* the other end has stopped reading */
        lp_join_close(link);
    if (link->fd < 0)
        return;
    struct lp_rendezvous_header header = {.kind = kind};
    snprintf(header.text, sizeof header.text, "%s", text);
    lp_rendezvous_post(&link->writer, header, body);
    lp_join_is_sending(link);
}

bool lp_join_is_sending(struct lp_join_link *link)
{
    int status = link->fd < 0 ? 0 : lp_rendezvous_flush(link->fd, &link->writer);
    if (status != 0 && status != EAGAIN) /* the last words of the other end may still be read */
        link->writer.unsent = 0;
    return status == EAGAIN;
}

enum lp_join_kind lp_join_receive(struct lp_join_link *link, size_t most_body_bytes)
{
    if (lp_join_is_sending(link) || link->fd < 0)
        return 0;
    int status = lp_rendezvous_receive(link->fd, &link->reader, most_body_bytes);
    const struct lp_rendezvous_header *header = &link->reader.header;
    if (status == 0 && header->version == LP_RENDEZVOUS_VERSION && header->kind != 0)
        return header->kind;
    if (status != EAGAIN)
        lp_join_close(link);
    return 0;
}

struct pollfd lp_join_event(const struct lp_join_link *link)
{
    return (struct pollfd){link->fd, link->writer.unsent ? POLLOUT : POLLIN, 0};
}

void lp_join_close(struct lp_join_link *link)
{
    lp_socket_close(&link->fd);
    free(link->reader.body);
    *link = (struct lp_join_link){.fd = -1};
}
