#include "bootstrap/rendezvous/client.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/socket.h"
#include "base/tls.h"
#include "bootstrap/rendezvous/runs.h"

static void disconnect(struct lp_client *client)
{
    lp_socket_close(&client->fd);
    free(client->reader.body);
    client->reader = (struct lp_rendezvous_reader){0};
    client->waiting.kind = 0;
}

static lpcoll_result join(struct lp_client *client, const struct lp_rendezvous_header *welcome)
{
    const struct lp_gathering *gathering = &client->gathering;
    if (gathering->rank == 0 && welcome->sender == lp_rendezvous_identity()) {
        client->has_reached_itself = true;
        disconnect(client);
        return LPCOLL_PENDING;
    }
    setsockopt(client->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    lp_socket_keep_alive(client->fd, lp_socket_usual_keepalive(client->fd));
    bool is_readable = welcome->version == LP_RENDEZVOUS_VERSION;
    lp_rendezvous_post(&client->writer,
                       lp_rendezvous_greeting(LP_RENDEZVOUS_JOIN, gathering->rank, gathering->size),
                       is_readable ? gathering->mine : (struct lp_bytes){0});
    if (is_readable)
        return LPCOLL_SUCCESS;
    lp_rendezvous_flush(client->fd, &client->writer); /* so that the server can tell the others */
    disconnect(client);
    return lp_rendezvous_fail_version(welcome, gathering->rank);
}

/* LPCOLL_SUCCESS once there is a connection. */
static lpcoll_result dial(struct lp_client *client)
{
    struct lp_rendezvous_header welcome;
    lpcoll_result result = lp_dialer_advance(&client->dialer, &client->fd, &welcome);
    if (result == LPCOLL_SUCCESS)
        return join(client, &welcome);
    if (result == LPCOLL_PENDING && client->lost_at > 0 &&
        lp_running_time() > client->lost_at + LP_RECONNECT_SECONDS)
        return lp_fail(LPCOLL_ERROR_PEER, 0,
                       "rank 0 died in the rendezvous at %s, or can no longer be reached",
                       client->dialer.endpoint->text);
    return result;
}

static lpcoll_result take_message(struct lp_client *client)
{
    const struct lp_gathering *gathering = &client->gathering;
    const struct lp_rendezvous_header *header = &client->reader.header;
    struct lp_bytes body = {client->reader.body, header->body_bytes};
    bool names_rank = header->rank >= 0 && header->rank < LPCOLL_MAX_RANKS;
    if (header->kind == LP_RENDEZVOUS_WAITING && names_rank) {
        client->waiting = *header;
        client->lost_at = 0;
        return LPCOLL_PENDING;
    }
    if (header->kind == LP_RENDEZVOUS_RESULT && gathering->rank != 0 &&
        lp_runs_unpack(body, gathering->all, (size_t)gathering->size * gathering->mine.size))
        return LPCOLL_SUCCESS;
    if (header->kind == LP_RENDEZVOUS_FAILURE && names_rank &&
        header->result >= LPCOLL_ERROR_MISMATCH && header->result <= LPCOLL_ERROR_TIMEOUT)
        return lp_fail((lpcoll_result)header->result, header->rank, "%s", header->text);
    return lp_fail(LPCOLL_ERROR_PEER, 0, "what answers as rank 0 at %s has sent a corrupt message",
                   client->dialer.endpoint->text);
}

lpcoll_result lp_client_advance(struct lp_client *client)
{
    if (client->has_reached_itself)
        return LPCOLL_PENDING;
    if (client->fd < 0)
        LP_TRY(dial(client));
    /* If it cannot send, the server may still have said why. */
    lp_rendezvous_flush(client->fd, &client->writer);
    size_t all_bytes = (size_t)client->gathering.size * client->gathering.mine.size;
    int status = lp_rendezvous_receive(client->fd, &client->reader, lp_runs_bound(all_bytes));
    if (status == 0)
        return take_message(client);
    if (status == ENOMEM)
        return LPCOLL_ERROR_SYSTEM;
    if (status == EBADMSG)
        return lp_tls_fail_corrupt(client->gathering.rank, 0);
    if (status != EAGAIN) {
        if (client->waiting.kind == LP_RENDEZVOUS_WAITING) {
            client->lost_at = lp_running_time();
            lp_dialer_hurry(&client->dialer);
        }
        disconnect(client);
    }
    return LPCOLL_PENDING;
}

size_t lp_client_arm(const struct lp_client *client, struct pollfd *events)
{
    if (client->fd < 0)
        return lp_dialer_arm(&client->dialer, events);
    *events = (struct pollfd){client->fd, POLLIN | (client->writer.unsent ? POLLOUT : 0), 0};
    return 1;
}

int lp_client_describe_awaited(const struct lp_client *client, char *text, size_t bytes)
{
    if (client->waiting.kind == LP_RENDEZVOUS_WAITING) {
        snprintf(text, bytes, "%s", client->waiting.text);
        return client->waiting.rank;
    }
    char why[160] = "it does not answer: stopped, or cut off";
    if (client->fd < 0)
        lp_dialer_explain(&client->dialer, why, sizeof why);
    snprintf(text, bytes, "rank 0 (%s)", why);
    return 0;
}

void lp_client_give_up(struct lp_client *client)
{
    if (client->fd >= 0 && client->writer.unsent == 0) {
        lp_rendezvous_post(&client->writer, lp_rendezvous_failure(lp_error_last()),
                           (struct lp_bytes){0});
        lp_rendezvous_flush(client->fd, &client->writer);
    }
}

void lp_client_init(struct lp_client *client, const struct lp_endpoint *endpoint,
                    const struct lp_key *key, struct lp_gathering gathering)
{
    *client = (struct lp_client){gathering, .fd = -1};
    lp_dialer_init(&client->dialer, endpoint, key, gathering.size);
}

void lp_client_close(struct lp_client *client)
{
    disconnect(client);
    lp_dialer_stop(&client->dialer);
}
