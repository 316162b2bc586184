#include "communicators.h"

#include <stdlib.h>

#include "job.h"

/* Each has threads, sockets and buffers of its own. */
enum { MOST_WORKERS = 64 };

static int keyval;

/* Set within MPI_Comm_idup, whose result can get an attribute only by inheriting it. */
static _Thread_local uint64_t id_to_inherit;

/* Set within MPI_Comm_free, where the program's callbacks may run after the attribute has gone. */
static _Thread_local const MPI_Comm *being_freed;

/* ---- Identifiers ---- */

/* SplitMix64's mixing, cut to a positive tag. */
static uint64_t derive_id(uint64_t parent, uint64_t number)
{
    uint64_t x = parent + number * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return (x ^ x >> 31) >> 1 | 1;
}

/* The parts of one split get the same, which does no harm: they share no rank. */
static uint64_t next_child_id(struct lp_communicator *parent)
{
    return parent && parent->id ? derive_id(parent->id, ++parent->children) : 0;
}

/* ---- The attribute ---- */

static struct lp_communicator *create(uint64_t id)
{
    struct lp_communicator *communicator = lp_job_allocate(sizeof *communicator);
    communicator->references = 1;
    communicator->id = id;
    return communicator;
}

static struct lp_communicator *attach(MPI_Comm comm, uint64_t id)
{
    struct lp_communicator *communicator = create(id);
    lp_mpi.Comm_set_attr(comm, keyval, communicator);
    return communicator;
}

static struct lp_communicator *find(MPI_Comm comm)
{
    struct lp_communicator *communicator = NULL;
    int found = 0;
    if (lp_job_is_active() && comm != lp_mpi.comm_null)
        lp_mpi.Comm_get_attr(comm, keyval, (void *)&communicator, &found);
    return found ? communicator : NULL;
}

void lp_communicator_release(struct lp_communicator *communicator)
{
    if (--communicator->references == 0)
        free(communicator);
}

/* Open MPI also calls this in MPI_Comm_create_group, which only some of the ranks make. */
static int on_duplicate(MPI_Comm comm, int key, void *state, void *parent, void *child, int *flag)
{
    (void)comm, (void)key, (void)state, (void)parent;
    *flag = id_to_inherit != 0;
    if (*flag)
        *(struct lp_communicator **)child = create(id_to_inherit);
    id_to_inherit = 0;
    return MPI_SUCCESS;
}

static int on_free(MPI_Comm comm, int key, void *value, void *state)
{
    (void)comm, (void)key, (void)state;
    struct lp_communicator *communicator = value;
    if (communicator->worker && lp_job_is_active()) /* at the job's end, all have gone */
        lp_worker_stop(communicator->worker);
    communicator->handle = lp_mpi.comm_world;
    lp_communicator_release(communicator);
    return MPI_SUCCESS;
}

void lp_communicators_start(void)
{
    lp_mpi.Comm_create_keyval(on_duplicate, on_free, &keyval, NULL);
    attach(lp_mpi.comm_world, 1);
}

#define CONSTRUCTOR(name, parameters, arguments)                                                   \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        uint64_t id = next_child_id(find(comm));                                                   \
        int result = lp_mpi.name arguments;                                                        \
        if (id && result == MPI_SUCCESS && *made != lp_mpi.comm_null)                              \
            attach(*made, id);                                                                     \
        return result;                                                                             \
    }                                                                                              \
    LP_PMPI_ALIAS(name);
LP_CONSTRUCTORS(CONSTRUCTOR)

#define NONBLOCKING_CONSTRUCTOR(name, parameters, arguments)                                       \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        id_to_inherit = next_child_id(find(comm));                                                 \
        int result = lp_mpi.name arguments;                                                        \
        id_to_inherit = 0;                                                                         \
        return result;                                                                             \
    }                                                                                              \
    LP_PMPI_ALIAS(name);
LP_NONBLOCKING_CONSTRUCTORS(NONBLOCKING_CONSTRUCTOR)

#define DESTRUCTOR(name, parameters, arguments)                                                    \
    int MPI_##name parameters                                                                      \
    {                                                                                              \
        const MPI_Comm *outer = being_freed;                                                       \
        being_freed = comm;                                                                        \
        int result = lp_mpi.name arguments;                                                        \
        being_freed = outer;                                                                       \
        return result;                                                                             \
    }                                                                                              \
    LP_PMPI_ALIAS(name);
LP_DESTRUCTORS(DESTRUCTOR)

/* ---- Starting a worker ---- */

/* False if one belongs to another job, as after MPI_Comm_spawn. Then every member finds one. */
static bool list_members(MPI_Comm comm, struct lp_members *members)
{
    lp_mpi.Comm_rank(comm, &members->rank);
    lp_mpi.Comm_size(comm, &members->size);
    int *ranks = lp_job_allocate((size_t)members->size * sizeof *ranks);
    members->world_ranks = lp_job_allocate((size_t)members->size * sizeof *ranks);
    for (int rank = 0; rank < members->size; rank++)
        ranks[rank] = rank;

    MPI_Group group;
    MPI_Group world;
    lp_mpi.Comm_group(comm, &group);
    lp_mpi.Comm_group(lp_job.world, &world);
    lp_mpi.Group_translate_ranks(group, members->size, ranks, world, members->world_ranks);
    lp_mpi.Group_free(&group);
    lp_mpi.Group_free(&world);
    free(ranks);

    bool all_found = true;
    for (int rank = 0; rank < members->size; rank++)
        all_found &= members->world_ranks[rank] != MPI_UNDEFINED;
    return all_found;
}

/* Collective: whether all ranks have room for a worker. They also settle on an id, if need be. */
static bool agree(struct lp_communicator *communicator, int rank)
{
    static _Atomic uint64_t proposals;
    static atomic_flag has_warned = ATOMIC_FLAG_INIT;
    enum { ID, IS_FULL, FIELDS };
    int64_t fields[FIELDS] = {
        [ID] = (int64_t)derive_id(derive_id(0, (uint64_t)lp_job.rank + 1), ++proposals),
        [IS_FULL] = lp_workers_in_use() >= MOST_WORKERS,
    };
    int64_t agreed[FIELDS] = {0};
    if (lp_mpi.Allreduce(fields, agreed, FIELDS, lp_mpi.type_int64, lp_mpi.op_max,
                         communicator->handle) != MPI_SUCCESS)
        return false;
    if (!communicator->id)
        communicator->id = (uint64_t)agreed[ID];
    if (agreed[IS_FULL] && rank == 0 && !atomic_flag_test_and_set(&has_warned))
        lp_say("a rank has sums on %d communicators; those on further ones are left to MPI",
               MOST_WORKERS);
    return !agreed[IS_FULL];
}

static void start_worker(struct lp_communicator *communicator, bool may_block)
{
    if (communicator->handle == lp_mpi.comm_world) {
        communicator->worker = lp_worker_start(NULL);
        return;
    }
    struct lp_members members;
    if (!list_members(communicator->handle, &members) ||
        (may_block && !agree(communicator, members.rank))) {
        communicator->is_left_to_mpi = true;
        free(members.world_ranks);
        return;
    }
    members.tag = (int64_t)communicator->id;
    communicator->worker = lp_worker_start(&members);
}

struct lp_communicator *lp_communicator_for_sum(MPI_Comm comm, bool may_block)
{
    if (being_freed && *being_freed == comm) /* nothing would stop a new worker */
        return NULL;
    struct lp_communicator *communicator = find(comm);
    if (!communicator)
        communicator = attach(comm, 0);
    communicator->handle = comm;
    if (!communicator->worker && !communicator->is_left_to_mpi && (communicator->id || may_block))
        start_worker(communicator, may_block);
    return communicator->worker ? communicator : NULL;
}
