#include "bootstrap/join/port.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/queue.h>

#include "base/fd.h"

struct routed {
    STAILQ_ENTRY(routed) link;
    int fd;
};

struct lp_inbox {
    LIST_ENTRY(lp_inbox) link;
    struct lp_port *port;
    struct lp_secret name;
    int doorbell;
    STAILQ_HEAD(, routed) connections;
};

struct lp_port {
    atomic_int references;
    struct lp_listeners listeners;
    struct lp_addresses announced;
    char terms[LP_RENDEZVOUS_TEXT_BYTES];

    pthread_mutex_t lock; /* guards the rest, and the inboxes' connections */
    LIST_HEAD(, lp_inbox) inboxes;
    struct lp_newcomer *newcomers[LP_MOST_NEWCOMERS]; /* oldest first */
    int count;
};

/* ---- Newcomers ---- */

static bool has_applied(const struct lp_newcomer *newcomer)
{
    return newcomer->process[0] != '\0';
}

static void dismiss(struct lp_port *port, int position)
{
    lp_join_close(&port->newcomers[position]->link);
    free(port->newcomers[position]);
    port->count--;
    for (int i = position; i < port->count; i++)
        port->newcomers[i] = port->newcomers[i + 1];
}

/* False if it has gone, or has said anything but APPLY. */
static bool is_still_waiting(struct lp_newcomer *newcomer)
{
    struct lp_join_link *link = &newcomer->link;
    enum lp_join_kind kind = lp_join_receive(link, 0);
    if (kind == LP_JOIN_APPLY && !has_applied(newcomer)) {
        snprintf(newcomer->process, sizeof newcomer->process, "%.90s", link->reader.header.text);
        kind = lp_join_receive(link, 0);
    }
    return kind == 0 && link->fd >= 0;
}

static void update_newcomers(struct lp_port *port)
{
    for (int i = port->count - 1; i >= 0; i--) {
        if (!port->newcomers[i]->is_lent && !is_still_waiting(port->newcomers[i]))
            dismiss(port, i);
    }
}

/* One that has not applied gives way. */
static bool make_room(struct lp_port *port)
{
    update_newcomers(port);
    for (int i = 0; port->count == LP_MOST_NEWCOMERS && i < port->count; i++) {
        if (!has_applied(port->newcomers[i]))
            dismiss(port, i);
    }
    return port->count < LP_MOST_NEWCOMERS;
}

static bool welcome(struct lp_port *port, int fd)
{
    struct lp_newcomer *newcomer = make_room(port) ? lp_allocate(1, sizeof *newcomer) : NULL;
    if (!newcomer)
        return false;
    lp_join_open(&newcomer->link, fd);
    lp_join_post(&newcomer->link, LP_JOIN_WELCOME, port->terms, (struct lp_bytes){0});
    port->newcomers[port->count++] = newcomer;
    return true;
}

int lp_port_lend(struct lp_port *port, struct lp_newcomer *newcomers[LP_MOST_NEWCOMERS])
{
    int lent = 0;
    pthread_mutex_lock(&port->lock);
    update_newcomers(port);
    for (int i = 0; i < port->count; i++) {
        struct lp_newcomer *newcomer = port->newcomers[i];
        if (has_applied(newcomer) && !newcomer->is_lent) {
            newcomer->is_lent = true;
            newcomers[lent++] = newcomer;
        }
    }
    pthread_mutex_unlock(&port->lock);
    return lent;
}

void lp_port_take_back(struct lp_port *port, struct lp_newcomer **newcomers, int count)
{
    if (count == 0)
        return;
    pthread_mutex_lock(&port->lock);
    for (int i = 0; i < count; i++)
        newcomers[i]->is_lent = false;
    update_newcomers(port);
    pthread_mutex_unlock(&port->lock);
}

/* ---- Connections ---- */

static bool deliver(struct lp_port *port, int fd, const struct lp_secret *name)
{
    struct lp_inbox *inbox = LIST_FIRST(&port->inboxes);
    while (inbox && !lp_secret_equals(&inbox->name, name))
        inbox = LIST_NEXT(inbox, link);
    struct routed *routed = inbox ? lp_allocate(1, sizeof *routed) : NULL;
    if (!routed)
        return false;
    routed->fd = fd;
    STAILQ_INSERT_TAIL(&inbox->connections, routed, link);
    lp_doorbell_ring(inbox->doorbell);
    return true;
}

void lp_port_route(struct lp_port *port, int fd, const struct lp_secret *name)
{
    pthread_mutex_lock(&port->lock);
    bool is_kept =
        lp_secret_equals(name, &lp_newcomers_name) ? welcome(port, fd) : deliver(port, fd, name);
    pthread_mutex_unlock(&port->lock);
    if (!is_kept)
        lp_fd_close(&fd);
}

lpcoll_result lp_inbox_open(struct lp_port *port, const struct lp_secret *name,
                            struct lp_inbox **inbox)
{
    struct lp_inbox *opened = lp_allocate(1, sizeof *opened);
    if (!opened)
        return LPCOLL_ERROR_SYSTEM;
    *opened = (struct lp_inbox){.port = port, .name = *name, .doorbell = lp_doorbell_open()};
    if (opened->doorbell < 0) {
        lp_fail_errno("cannot make an eventfd");
        free(opened);
        return LPCOLL_ERROR_SYSTEM;
    }
    STAILQ_INIT(&opened->connections);
    pthread_mutex_lock(&port->lock);
    LIST_INSERT_HEAD(&port->inboxes, opened, link);
    pthread_mutex_unlock(&port->lock);
    *inbox = opened;
    return LPCOLL_SUCCESS;
}

void lp_inbox_close(struct lp_inbox *inbox)
{
    if (!inbox)
        return;
    pthread_mutex_lock(&inbox->port->lock);
    LIST_REMOVE(inbox, link);
    pthread_mutex_unlock(&inbox->port->lock);
    for (int fd; (fd = lp_inbox_take(inbox)) >= 0;)
        lp_fd_close(&fd);
    lp_fd_close(&inbox->doorbell);
    free(inbox);
}

int lp_inbox_doorbell(const struct lp_inbox *inbox)
{
    return inbox->doorbell;
}

int lp_inbox_take(struct lp_inbox *inbox)
{
    pthread_mutex_lock(&inbox->port->lock);
    struct routed *routed = STAILQ_FIRST(&inbox->connections);
    if (routed)
        STAILQ_REMOVE_HEAD(&inbox->connections, link);
    else
        lp_doorbell_clear(inbox->doorbell);
    pthread_mutex_unlock(&inbox->port->lock);
    int fd = routed ? routed->fd : -1;
    free(routed);
    return fd;
}

/* ---- The port ---- */

lpcoll_result lp_port_create(const struct lp_listeners *listeners,
                             const struct lp_addresses *announced, const char *terms,
                             struct lp_port **port)
{
    struct lp_port *created = *port = lp_allocate(1, sizeof *created);
    if (!created)
        return LPCOLL_ERROR_SYSTEM;
    atomic_init(&created->references, 1);
    created->listeners = *listeners;
    created->announced = *announced;
    snprintf(created->terms, sizeof created->terms, "%s", terms);
    pthread_mutex_init(&created->lock, NULL);
    LIST_INIT(&created->inboxes);
    return LPCOLL_SUCCESS;
}

struct lp_port *lp_port_retain(struct lp_port *port)
{
    if (port)
        atomic_fetch_add(&port->references, 1);
    return port;
}

void lp_port_release(struct lp_port *port)
{
    if (!port || atomic_fetch_sub(&port->references, 1) > 1)
        return;
    lp_listeners_close(&port->listeners);
    while (port->count > 0)
        dismiss(port, port->count - 1);
    pthread_mutex_destroy(&port->lock);
    free(port);
}

const struct lp_listeners *lp_port_listeners(const struct lp_port *port)
{
    return &port->listeners;
}

const struct lp_addresses *lp_port_announced(const struct lp_port *port)
{
    return &port->announced;
}

const char *lp_port_terms(const struct lp_port *port)
{
    return port->terms;
}

void lp_port_format(const struct lp_port *port, char text[LP_ADDRESS_TEXT_BYTES])
{
    const struct lp_addresses *announced = &port->announced;
    const struct lp_address *best = &announced->at[0];
    /* A link-local address means nothing without the interface of whoever dials it. */
    for (uint32_t i = announced->count; i-- > 0;) {
        unsigned flags = announced->at[i].flags;
        if (flags & LP_ADVERTISED || !(flags & (LP_LOOPBACK | LP_LINK_LOCAL)))
            best = &announced->at[i];
    }
    lp_address_format(best, text);
}
