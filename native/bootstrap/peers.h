/* The exchange of peer info: every rank learns who the others are, and where they listen. */
#ifndef LP_BOOTSTRAP_PEERS_H
#define LP_BOOTSTRAP_PEERS_H

#include "base/cpus.h"
#include "base/key.h"
#include "base/network.h"
#include "base/secret.h"
#include "bootstrap/listeners.h"

enum { LP_PEER_INFO_BYTES = 1536 };

/* What a rank tells all others. Its size and its first field are the same in every release, so
 * that ranks of different versions can exchange it and report the difference. */
union lp_peer_info {
    struct {
        char version[32];
        int32_t rank, size;
        char transport[LP_TRANSPORT_NAME_BYTES];
        char host_name[72];
        uint64_t machine; /* the running kernel */
        uint64_t host;    /* the machine and the host name */
        uint64_t stack;   /* the machine and the network namespace */
        /* For the handshake, in order: each is shown only to one who has shown the one before. */
        struct lp_secret name, answer, key;
        uint32_t id; /* random, and no secret; rank 0's names the communicator in traces */
        struct lp_addresses addresses;
        struct lp_network network;
        struct lp_cpus cpus;
        int32_t threads, rails; /* as it asks; 0 for "auto" */
        bool stripes_sockets;   /* it would use several of its interfaces for one pair */
        bool has_key;
        struct lp_secret key_check; /* lp_key_check() of all this, with zeros here */
        char problem[487];          /* why this rank cannot take part, if it cannot */
    };
    char bytes[LP_PEER_INFO_BYTES];
};

struct lp_peers {
    int rank;
    int size;
    int transport_kind; /* that all ranks ask for; may be LP_ANY_TRANSPORT */
    enum lp_fabric fabric;
    union lp_peer_info *info; /* by rank */
    struct lp_listeners listeners;
    struct lp_key key;
};

/* Collective. A rank that cannot listen still takes part, so that the others learn why. */
lpcoll_result lp_peers_exchange(struct lp_peers *peers, int rank, int size,
                                const lpcoll_options *options, lpcoll_allgather_fn allgather,
                                void *context);
void lp_peers_free(struct lp_peers *peers);

/* The peer's addresses, in the order in which to try them. */
void lp_peers_routes(const struct lp_peers *peers, int peer, struct lp_addresses *routes);

/* The job's ranks on this machine, for each of its processors. */
double lp_peers_crowding(const struct lp_peers *peers);

/* How many processors this rank has to itself: at least one. */
int lp_peers_own_cpus(const struct lp_peers *peers);

#endif
