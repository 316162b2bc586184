/* Uses every function and struct of the release's header, on three ranks of an MPI job. It is built
 * against that header, and stands for the programs that users have already compiled. */
#include <math.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <lpcoll.h>
#include <mpi.h>

enum { RANKS = 3, ROOT = 1, COUNT = 5000 };

#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) check((call) == LPCOLL_SUCCESS, #call, __LINE__)

static int rank;
static atomic_int log_messages;

static void check(int holds, const char *text, int line)
{
    if (!holds) {
        fprintf(stderr, "rank %d, line %d: %s: %s\n", rank, line, text, lpcoll_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

/* A copy that ends where memory does: a library that assumes a longer struct crashes on it. */
static void *before_a_guard_page(const void *data, size_t bytes)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0);
    return memcpy(pages + page - bytes, data, bytes);
}

static lpcoll_stats *new_stats(void)
{
    lpcoll_stats stats = LPCOLL_STATS_INIT;
    return before_a_guard_page(&stats, sizeof stats);
}

static int allgather(void *context, const void *mine, void *all, size_t bytes)
{
    MPI_Comm comm = *(MPI_Comm *)context;
    return MPI_Allgather(mine, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, comm);
}

static int interrupted(void *context)
{
    return context != &log_messages;
}

static void count_message(void *context, lpcoll_log_level level, const char *message)
{
    if (level <= LPCOLL_LOG_INFO && *message)
        atomic_fetch_add((atomic_int *)context, 1);
}

static lpcoll_comm *create(void)
{
    lpcoll_options options = LPCOLL_OPTIONS_INIT;
    options.transport = "tcp";
    options.codec = "int8";
    options.algorithm = "ring";
    options.timeout = 120;
    options.network_interface = "lo";
    options.advertise = "127.0.0.1";
    options.ports = "20000-29999";
    options.interrupted = interrupted;
    options.log = count_message;
    options.context = &log_messages;
    options.log_level = LPCOLL_LOG_INFO;
    options.threads = 1;
    options.link = "1gbit:1ms";
    MPI_Comm world = MPI_COMM_WORLD;
    lpcoll_allgather_fn gather = allgather;
    lpcoll_comm *comm;
    OK(lpcoll_comm_create(rank, RANKS, gather, &world,
                          before_a_guard_page(&options, sizeof options), &comm));
    CHECK(lpcoll_comm_rank(comm) == rank && lpcoll_comm_size(comm) == RANKS);
    CHECK(log_messages > 0);
    return comm;
}

static void use_allreduce(lpcoll_comm *comm)
{
    static float x[COUNT], sum[COUNT], residual[COUNT];
    for (int i = 0; i < COUNT; i++)
        x[i] = sinf((float)i);
    OK(lpcoll_allreduce(comm, x, sum, COUNT, LPCOLL_FLOAT32, LPCOLL_SUM, NULL, NULL, NULL));
    CHECK(fabsf(sum[1] - RANKS * x[1]) < 0.05f);
    lpcoll_stats *stats = new_stats();
    OK(lpcoll_comm_stats(comm, stats));
    CHECK(stats->size == sizeof *stats);
    CHECK(strcmp(stats->algorithm, "ring") == 0 && strcmp(stats->transport, "tcp") == 0);
    CHECK(stats->bytes_sent > COUNT && stats->bytes_sent < 2 * COUNT);
    CHECK(fabs(stats->bits_per_value - 8.25) < 0.05);
    CHECK(stats->relative_error > 1e-3 && stats->relative_error < 1e-2);
    CHECK(stats->calls == 1 && stats->total_bytes_sent == stats->bytes_sent);

    int32_t counter = rank;
    lpcoll_array arrays[] = {
        {x, sum, COUNT, LPCOLL_FLOAT32, "int4", residual},
        {.input = &counter, .output = &counter, .count = 1, .dtype = LPCOLL_INT32},
    };
    lpcoll_request *request;
    OK(lpcoll_allreduce_arrays(comm, before_a_guard_page(arrays, sizeof arrays), 2, LPCOLL_SUM,
                               "direct", &request));
    OK(lpcoll_request_wait(request));
    OK(lpcoll_request_test(request));
    OK(lpcoll_request_stats(request, stats));
    lpcoll_request_free(request);
    CHECK(strcmp(stats->algorithm, "direct") == 0 && stats->calls == 2);
    CHECK(counter == 3 && fabsf(sum[1] - RANKS * x[1]) < 0.5f && residual[1] != 0);
}

static int equal(const int64_t *values, int64_t first, int64_t second, int64_t third)
{
    return values[0] == first && values[1] == second && values[2] == third;
}

static void use_other_collectives(lpcoll_comm *comm)
{
    int64_t in[RANKS] = {10 * rank, 10 * rank + 1, 10 * rank + 2}, out[RANKS] = {0};
    lpcoll_array one = {.input = in, .output = out, .count = 1, .dtype = LPCOLL_INT64};
    const lpcoll_array *array = before_a_guard_page(&one, sizeof one);
    OK(lpcoll_reduce(comm, array, LPCOLL_MAX, ROOT, NULL));
    CHECK(out[0] == (rank == ROOT ? 20 : 0));
    OK(lpcoll_broadcast(comm, array, ROOT, NULL));
    CHECK(out[0] == 10);
    OK(lpcoll_reduce_scatter(comm, array, LPCOLL_SUM, NULL));
    CHECK(out[0] == 30 + 3 * rank);
    OK(lpcoll_allgather(comm, array, NULL));
    CHECK(equal(out, 0, 10, 20));
    const uint64_t counts[RANKS] = {1, 1, 1};
    OK(lpcoll_alltoall(comm, array, counts, counts, NULL));
    CHECK(equal(out, rank, 10 + rank, 20 + rank));
    OK(lpcoll_gather(comm, array, ROOT, NULL));
    CHECK(rank != ROOT || equal(out, 0, 10, 20));
    OK(lpcoll_scatter(comm, array, ROOT, NULL));
    CHECK(out[0] == 10 + rank);
    OK(lpcoll_barrier(comm, NULL));

    CHECK(lpcoll_broadcast(comm, array, RANKS, NULL) == LPCOLL_ERROR_ARGUMENT);
    CHECK(strstr(lpcoll_last_error(), "root") && lpcoll_last_error_rank() == -1);
}

static void use_point_to_point(lpcoll_comm *comm)
{
    double sent = rank, received;
    int sender;
    OK(lpcoll_send(comm, &sent, 1, LPCOLL_FLOAT64, (rank + 1) % RANKS, 7, NULL));
    OK(lpcoll_recv(comm, &received, 1, LPCOLL_FLOAT64, LPCOLL_ANY_RANK, 7, &sender, NULL));
    CHECK(sender == (rank + RANKS - 1) % RANKS && received == sender);
}

static void use_split(lpcoll_comm *comm)
{
    lpcoll_comm *part;
    OK(lpcoll_comm_split(comm, rank == 0 ? -1 : 5, -rank, &part));
    CHECK(rank == 0 ? !part : lpcoll_comm_rank(part) == 2 - rank);
    if (part)
        lpcoll_comm_destroy(part);
}

/* The last rank leaves. */
static void use_shrink(lpcoll_comm *comm)
{
    lpcoll_stats *stats = new_stats();
    OK(lpcoll_comm_stats(comm, stats));
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == RANKS - 1) {
        lpcoll_comm_abort(comm);
        CHECK(lpcoll_barrier(comm, NULL) == LPCOLL_ERROR_ABORTED);
        return;
    }
    CHECK(lpcoll_barrier(comm, NULL) == LPCOLL_ERROR_PEER && lpcoll_last_error_rank() == RANKS - 1);
    lpcoll_comm *smaller;
    OK(lpcoll_comm_shrink(comm, 0, &smaller));
    const int *lost;
    CHECK(lpcoll_comm_lost_ranks(smaller, &lost) == 1 && lost[0] == RANKS - 1);
    CHECK(lpcoll_comm_completed(smaller) == stats->calls);
    OK(lpcoll_barrier(smaller, NULL));
    lpcoll_comm_destroy(smaller);
}

static void use_codecs(void)
{
    float x[3] = {1, 1 + 0x1p-10f, -3}, rounded[3], decoded[3];
    OK(lpcoll_quantize(x, rounded, 3, LPCOLL_FLOAT32, "bf16"));
    CHECK(rounded[0] == 1 && rounded[1] == 1 && rounded[2] == -3);

    char payload[1024];
    size_t bound, bytes;
    OK(lpcoll_encode_bound(3, LPCOLL_FLOAT32, "bf16", &bound));
    CHECK(bound <= sizeof payload);
    OK(lpcoll_encode(x, 3, LPCOLL_FLOAT32, "bf16", payload, bound, &bytes));
    uint64_t count;
    lpcoll_dtype dtype;
    OK(lpcoll_payload_info(payload, bytes, &count, &dtype));
    CHECK(count == 3 && dtype == LPCOLL_FLOAT32);
    OK(lpcoll_decode(payload, bytes, decoded, count, dtype));
    CHECK(memcmp(decoded, rounded, sizeof rounded) == 0);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    use_codecs();
    lpcoll_comm *comm = create();
    use_allreduce(comm);
    use_other_collectives(comm);
    use_point_to_point(comm);
    use_split(comm);
    use_shrink(comm);
    lpcoll_comm_destroy(comm);
    if (rank == 0)
        printf("passed on lpcoll %s\n", lpcoll_version());
    MPI_Finalize();
    return 0;
}
