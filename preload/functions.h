/* The MPI functions that this library replaces or calls, as X(name, parameters, arguments). */
#ifndef LP_PRELOAD_FUNCTIONS_H
#define LP_PRELOAD_FUNCTIONS_H

#include <mpi.h>

/* clang-format off */

/* A reduction has three more columns: its lp_collective, its root, and where its request is. */
#define LP_REDUCTIONS_OF(X, suffix, count_type)                                                    \
    X(Allreduce##suffix,                                                                           \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       MPI_Comm comm),                                                                             \
      (sendbuf, recvbuf, count, type, op, comm), LP_ALLREDUCE, 0, NULL)                            \
    X(Iallreduce##suffix,                                                                          \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       MPI_Comm comm, MPI_Request *request),                                                       \
      (sendbuf, recvbuf, count, type, op, comm, request), LP_ALLREDUCE, 0, &request)               \
    X(Reduce##suffix,                                                                              \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       int root, MPI_Comm comm),                                                                   \
      (sendbuf, recvbuf, count, type, op, root, comm), LP_REDUCE, root, NULL)                      \
    X(Ireduce##suffix,                                                                             \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       int root, MPI_Comm comm, MPI_Request *request),                                             \
      (sendbuf, recvbuf, count, type, op, root, comm, request), LP_REDUCE, root, &request)         \
    X(Reduce_scatter_block##suffix,                                                                \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       MPI_Comm comm),                                                                             \
      (sendbuf, recvbuf, count, type, op, comm), LP_REDUCE_SCATTER, 0, NULL)                       \
    X(Ireduce_scatter_block##suffix,                                                               \
      (const void *sendbuf, void *recvbuf, count_type count, MPI_Datatype type, MPI_Op op,         \
       MPI_Comm comm, MPI_Request *request),                                                       \
      (sendbuf, recvbuf, count, type, op, comm, request), LP_REDUCE_SCATTER, 0, &request)

#if MPI_VERSION >= 4
#define LP_REDUCTIONS(X) LP_REDUCTIONS_OF(X, , int) LP_REDUCTIONS_OF(X, _c, MPI_Count)
#else
#define LP_REDUCTIONS(X) LP_REDUCTIONS_OF(X, , int)
#endif

/* Each is collective over all of `comm`. */
#define LP_CONSTRUCTORS(X)                                                                         \
    X(Comm_dup, (MPI_Comm comm, MPI_Comm *made), (comm, made))                                     \
    X(Comm_dup_with_info, (MPI_Comm comm, MPI_Info info, MPI_Comm *made), (comm, info, made))      \
    X(Comm_create, (MPI_Comm comm, MPI_Group group, MPI_Comm *made), (comm, group, made))          \
    X(Comm_split, (MPI_Comm comm, int color, int key, MPI_Comm *made), (comm, color, key, made))   \
    X(Comm_split_type, (MPI_Comm comm, int type, int key, MPI_Info info, MPI_Comm *made),          \
      (comm, type, key, info, made))                                                               \
    X(Cart_create,                                                                                 \
      (MPI_Comm comm, int count, const int dims[], const int periods[], int reorder,               \
       MPI_Comm *made),                                                                            \
      (comm, count, dims, periods, reorder, made))                                                 \
    X(Cart_sub, (MPI_Comm comm, const int kept[], MPI_Comm *made), (comm, kept, made))             \
    X(Graph_create,                                                                                \
      (MPI_Comm comm, int count, const int index[], const int edges[], int reorder,                \
       MPI_Comm *made),                                                                            \
      (comm, count, index, edges, reorder, made))                                                  \
    X(Dist_graph_create,                                                                           \
      (MPI_Comm comm, int count, const int sources[], const int degrees[], const int targets[],    \
       const int weights[], MPI_Info info, int reorder, MPI_Comm *made),                           \
      (comm, count, sources, degrees, targets, weights, info, reorder, made))                      \
    X(Dist_graph_create_adjacent,                                                                  \
      (MPI_Comm comm, int in, const int sources[], const int in_weights[], int out,                \
       const int targets[], const int out_weights[], MPI_Info info, int reorder, MPI_Comm *made),  \
      (comm, in, sources, in_weights, out, targets, out_weights, info, reorder, made))

#if MPI_VERSION >= 4
#define LP_NONBLOCKING_CONSTRUCTORS_OF_MPI_4(X)                                                    \
    X(Comm_idup_with_info, (MPI_Comm comm, MPI_Info info, MPI_Comm *made, MPI_Request *request),   \
      (comm, info, made, request))
#else
#define LP_NONBLOCKING_CONSTRUCTORS_OF_MPI_4(X)
#endif

#define LP_NONBLOCKING_CONSTRUCTORS(X)                                                             \
    X(Comm_idup, (MPI_Comm comm, MPI_Comm *made, MPI_Request *request), (comm, made, request))     \
    LP_NONBLOCKING_CONSTRUCTORS_OF_MPI_4(X)

#define LP_DESTRUCTORS(X)                                                                          \
    X(Comm_free, (MPI_Comm *comm), (comm)) X(Comm_disconnect, (MPI_Comm *comm), (comm))

#define LP_HAS_MPI_4_1 (MPI_VERSION * 10 + MPI_SUBVERSION >= 41)

#if LP_HAS_MPI_4_1
#define LP_COMPLETIONS_OF_MPI_4_1(X)                                                               \
    X(Request_get_status_all,                                                                      \
      (int count, const MPI_Request requests[], int *flag, MPI_Status *statuses),                  \
      (count, requests, flag, statuses))                                                           \
    X(Request_get_status_any,                                                                      \
      (int count, const MPI_Request requests[], int *index, int *flag, MPI_Status *status),        \
      (count, requests, index, flag, status))                                                      \
    X(Request_get_status_some,                                                                     \
      (int count, const MPI_Request requests[], int *done, int indices[], MPI_Status *statuses),   \
      (count, requests, done, indices, statuses))
#else
#define LP_COMPLETIONS_OF_MPI_4_1(X)
#endif

#define LP_COMPLETIONS(X)                                                                          \
    X(Wait, (MPI_Request *request, MPI_Status *status), (request, status))                         \
    X(Test, (MPI_Request *request, int *flag, MPI_Status *status), (request, flag, status))        \
    X(Waitall, (int count, MPI_Request requests[], MPI_Status *statuses),                          \
      (count, requests, statuses))                                                                 \
    X(Testall, (int count, MPI_Request requests[], int *flag, MPI_Status *statuses),               \
      (count, requests, flag, statuses))                                                           \
    X(Waitany, (int count, MPI_Request requests[], int *index, MPI_Status *status),                \
      (count, requests, index, status))                                                            \
    X(Testany, (int count, MPI_Request requests[], int *index, int *flag, MPI_Status *status),     \
      (count, requests, index, flag, status))                                                      \
    X(Waitsome,                                                                                    \
      (int count, MPI_Request requests[], int *done, int indices[], MPI_Status *statuses),         \
      (count, requests, done, indices, statuses))                                                  \
    X(Testsome,                                                                                    \
      (int count, MPI_Request requests[], int *done, int indices[], MPI_Status *statuses),         \
      (count, requests, done, indices, statuses))                                                  \
    X(Request_get_status, (MPI_Request request, int *flag, MPI_Status *status),                    \
      (request, flag, status))                                                                     \
    X(Request_free, (MPI_Request *request), (request))                                             \
    LP_COMPLETIONS_OF_MPI_4_1(X)

#define LP_REPLACED_FUNCTIONS(X)                                                                   \
    X(Init, (int *argc, char ***argv), (argc, argv))                                               \
    X(Init_thread, (int *argc, char ***argv, int required, int *provided),                         \
      (argc, argv, required, provided))                                                            \
    LP_REDUCTIONS(X) LP_CONSTRUCTORS(X) LP_NONBLOCKING_CONSTRUCTORS(X) LP_DESTRUCTORS(X)           \
    LP_COMPLETIONS(X)

#define LP_HELPER_FUNCTIONS(X)                                                                     \
    X(Abort) X(Allgather) X(Barrier) X(Bcast) X(Comm_call_errhandler) X(Comm_create_keyval)        \
    X(Comm_get_attr) X(Comm_get_errhandler) X(Comm_group) X(Comm_rank)                             \
    X(Comm_set_attr) X(Comm_set_errhandler) X(Comm_size) X(Comm_test_inter) X(Errhandler_free)     \
    X(Finalize) X(Grequest_complete) X(Grequest_start) X(Group_free) X(Group_translate_ranks)      \
    X(Ibarrier) X(Iprobe) X(Sendrecv) X(Status_set_cancelled) X(Status_set_elements) X(Type_size)

/* clang-format on */

#endif
