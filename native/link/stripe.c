#include "link/stripe.h"

#include <stdlib.h>

#include "base/error.h"

enum {
    FASTEST_COST = 256, /* of a byte on the fastest rail */
    /* Small frames stay on one rail for so many bytes, since its state is in cache. */
    TURN_BYTES = 16 * 1024,
};

struct direction {
    uint64_t load[LP_MOST_RAILS]; /* the cost of all bytes so far */
    int next;                     /* the next frame's rail */
    /* The rails of the frames that are lent, or deferred, oldest first. */
    uint8_t open[LP_MOST_OPEN_FRAMES];
    size_t opened, closed;
};

struct stripe {
    struct lp_transport base;
    struct lp_transport_ops ops;
    int count;
    struct lp_transport *rails[LP_MOST_RAILS];
    uint64_t byte_cost[LP_MOST_RAILS];
    struct direction out, in;
};

static struct stripe *stripe_of(struct lp_transport *self)
{
    return (struct stripe *)self;
}

/* Counts the next frame, and returns its rail. */
static struct lp_transport *deal(struct stripe *stripe, struct direction *direction, size_t bytes)
{
    int rail = direction->next;
    direction->load[rail] += bytes * stripe->byte_cost[rail];
    int idlest = 0;
    for (int other = 1; other < stripe->count; other++)
        idlest = direction->load[other] < direction->load[idlest] ? other : idlest;
    if (direction->load[rail] - direction->load[idlest] >= (uint64_t)TURN_BYTES * FASTEST_COST)
        direction->next = idlest;
    return stripe->rails[rail];
}

static struct lp_transport *deal_open(struct stripe *stripe, struct direction *direction,
                                      size_t bytes)
{
    direction->open[direction->opened++ % LP_MOST_OPEN_FRAMES] = (uint8_t)direction->next;
    return deal(stripe, direction, bytes);
}

static struct lp_transport *close_oldest(struct stripe *stripe, struct direction *direction)
{
    return stripe->rails[direction->open[direction->closed++ % LP_MOST_OPEN_FRAMES]];
}

/* ---- Sending ---- */

static lpcoll_result acquire(struct lp_transport *self, int peer, size_t capacity, void **frame)
{
    struct lp_transport *rail = stripe_of(self)->rails[stripe_of(self)->out.next];
    return rail->ops->acquire(rail, peer, capacity, frame);
}

static lpcoll_result commit(struct lp_transport *self, int peer, size_t bytes)
{
    struct lp_transport *rail = deal(stripe_of(self), &stripe_of(self)->out, bytes);
    return rail->ops->commit(rail, peer, bytes);
}

static lpcoll_result commit_iovec(struct lp_transport *self, int peer, size_t bytes,
                                  const struct lp_iovec *iovec)
{
    struct lp_transport *rail = deal(stripe_of(self), &stripe_of(self)->out, bytes);
    return rail->ops->commit_iovec(rail, peer, bytes, iovec);
}

static void defer(struct lp_transport *self, int peer, size_t bytes, struct lp_iovec *iovec)
{
    struct lp_transport *rail = deal_open(stripe_of(self), &stripe_of(self)->out, bytes);
    rail->ops->defer(rail, peer, bytes, iovec);
}

static void commit_deferred(struct lp_transport *self, int peer)
{
    struct lp_transport *rail = close_oldest(stripe_of(self), &stripe_of(self)->out);
    rail->ops->commit_deferred(rail, peer);
}

static bool is_reading(struct lp_transport *self, int peer, const void *memory, size_t bytes)
{
    struct stripe *stripe = stripe_of(self);
    for (struct lp_transport **rail = stripe->rails; rail < stripe->rails + stripe->count; rail++) {
        if ((*rail)->ops->is_reading(*rail, peer, memory, bytes))
            return true;
    }
    return false;
}

static struct lp_delivery delivery(struct lp_transport *self, int peer)
{
    struct stripe *stripe = stripe_of(self);
    struct lp_delivery all = {0};
    for (struct lp_transport **rail = stripe->rails; rail < stripe->rails + stripe->count; rail++) {
        struct lp_delivery one = (*rail)->ops->delivery(*rail, peer);
        all.bytes += one.bytes;
        all.is_busy |= one.is_busy;
        all.last_ack += one.last_ack;
    }
    return all;
}

static bool is_drained(struct lp_transport *self, int peer)
{
    struct stripe *stripe = stripe_of(self);
    for (struct lp_transport **rail = stripe->rails; rail < stripe->rails + stripe->count; rail++) {
        if (!(*rail)->ops->is_drained(*rail, peer))
            return false;
    }
    return true;
}

/* ---- Receiving ---- */

static lpcoll_result receive(struct lp_transport *self, int peer, size_t held, const void **frame,
                             size_t *bytes)
{
    struct stripe *stripe = stripe_of(self);
    struct direction *in = &stripe->in;
    size_t number = in->closed + held;
    int index = number < in->opened ? in->open[number % LP_MOST_OPEN_FRAMES] : in->next;
    size_t held_on_rail = 0;
    for (size_t earlier = in->closed; earlier < number; earlier++)
        held_on_rail += in->open[earlier % LP_MOST_OPEN_FRAMES] == index;

    struct lp_transport *rail = stripe->rails[index];
    LP_TRY(rail->ops->receive(rail, peer, held_on_rail, frame, bytes));
    if (number == in->opened)
        deal_open(stripe, in, *bytes);
    return LPCOLL_SUCCESS;
}

/* The rail of the oldest frame that has not been released. */
static struct lp_transport *first_rail(const struct stripe *stripe)
{
    const struct direction *in = &stripe->in;
    return stripe
        ->rails[in->closed < in->opened ? in->open[in->closed % LP_MOST_OPEN_FRAMES] : in->next];
}

static lpcoll_result peek(struct lp_transport *self, int peer, const void **head, size_t *bytes)
{
    struct lp_transport *rail = first_rail(stripe_of(self));
    return rail->ops->peek(rail, peer, head, bytes);
}

static lpcoll_result receive_into(struct lp_transport *self, int peer, struct lp_scatter *scatter,
                                  const void **frame)
{
    struct lp_transport *rail = first_rail(stripe_of(self));
    LP_TRY(rail->ops->receive_into(rail, peer, scatter, frame));
    return receive(self, peer, 0, frame, &(size_t){0}); /* which counts it */
}

static lpcoll_result release(struct lp_transport *self, int peer)
{
    struct lp_transport *rail = close_oldest(stripe_of(self), &stripe_of(self)->in);
    return rail->ops->release(rail, peer);
}

static lpcoll_result arm_receive(struct lp_transport *self, int peer, struct pollfd *event)
{
    struct lp_transport *rail = stripe_of(self)->rails[stripe_of(self)->in.next];
    return rail->ops->arm_receive(rail, peer, event);
}

/* ---- The whole ---- */

static void close_stripe(struct lp_transport *self)
{
    free(self);
}

/* Rails count as equal if the speed of any is unknown. */
static void set_costs(struct stripe *stripe, const struct lp_rail *rails)
{
    uint64_t fastest = 0;
    bool known = true;
    for (int i = 0; i < stripe->count; i++) {
        fastest = LP_MAX(fastest, lp_rail_megabits(&rails[i]));
        known &= lp_rail_megabits(&rails[i]) > 0;
    }
    for (int i = 0; i < stripe->count; i++)
        stripe->byte_cost[i] =
            known ? FASTEST_COST * fastest / LP_MAX(lp_rail_megabits(&rails[i]), 1) : FASTEST_COST;
}

struct lp_transport *lp_stripe_create(const struct lp_rail *rails, int count)
{
    struct stripe *stripe = lp_allocate(1, sizeof *stripe);
    if (!stripe)
        return NULL;
    const struct lp_transport_ops *own = rails[0].transport->ops;
    stripe->ops = (struct lp_transport_ops){
        .close = close_stripe,
        .acquire = acquire,
        .commit = commit,
        .commit_iovec = own->commit_iovec ? commit_iovec : NULL,
        .defer = own->defer ? defer : NULL,
        .commit_deferred = own->defer ? commit_deferred : NULL,
        .is_reading = own->is_reading ? is_reading : NULL,
        .is_drained = is_drained,
        .delivery = own->delivery ? delivery : NULL,
        .receive = receive,
        .release = release,
        .peek = own->peek ? peek : NULL,
        .receive_into = own->peek ? receive_into : NULL,
        .arm_receive = arm_receive,
    };
    stripe->base.ops = &stripe->ops;
    stripe->count = count;
    for (int i = 0; i < count; i++)
        stripe->rails[i] = rails[i].transport;
    set_costs(stripe, rails);
    return &stripe->base;
}
