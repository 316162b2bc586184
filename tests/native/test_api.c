/* Programs that were built against an older or a newer lpcoll.h keep working. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/comm.h"
#include "check.h"

enum { UNTOUCHED = 0xa5, NEWER_BYTES = 24 };

/* Memory after which any access is a fault. The sizes of older structs need not be aligned. */
static char *before_guard_page(size_t bytes)
{
    static char *guard;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    if (!guard) {
        char *pages =
            mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED && mprotect(pages + page, page, PROT_NONE) == 0, "no guard page");
        guard = pages + page;
    }
    memset(guard - page, UNTOUCHED, page);
    return guard - lp_round_up(bytes, sizeof(size_t));
}

static int never_interrupted(void *context)
{
    (void)context;
    return 0;
}

static void ignore_message(void *context, lpcoll_log_level level, const char *message)
{
    (void)context, (void)level, (void)message;
}

static bool is_text(const char *text, const char *expected)
{
    return text && expected ? strcmp(text, expected) == 0 : text == expected;
}

static const lpcoll_options all_set = {
    .transport = "tcp",
    .codec = "int8",
    .algorithm = "ring",
    .timeout = 77,
    .network_interface = "lo",
    .advertise = "127.0.0.1",
    .ports = "20000-60000",
    .interrupted = never_interrupted,
    .log = ignore_message,
    .context = (void *)&all_set,
    .log_level = LPCOLL_LOG_INFO,
    .threads = 2,
    .link = "1gbit",
    .rails = 2,
};

static lpcoll_result create(size_t size, lpcoll_comm **comm)
{
    lpcoll_options options = all_set;
    options.size = size;
    size_t bytes = LP_MAX(size, sizeof size);
    lpcoll_options *given = (lpcoll_options *)before_guard_page(bytes);
    memcpy(given, &options, LP_MIN(bytes, sizeof options));
    lpcoll_result result = lpcoll_comm_create(0, 1, NULL, NULL, given, comm);
    CHECK(given->size == size, "size %zu became %zu", size, given->size);
    return result;
}

static void check_options(size_t size)
{
    lpcoll_comm *comm = NULL;
    CHECK_OK(create(size, &comm));
    const lpcoll_options *got = &comm->engine.options;
#define EXPECTED(field, otherwise)                                                                 \
    (offsetof(lpcoll_options, field) < size ? all_set.field : (otherwise))
#define CHECK_TEXT(field, otherwise)                                                               \
    CHECK(is_text(got->field, EXPECTED(field, otherwise)), "with size %zu", size)
#define CHECK_VALUE(field, otherwise)                                                              \
    CHECK(got->field == EXPECTED(field, otherwise), "with size %zu", size)
    CHECK_TEXT(transport, "auto");
    CHECK_TEXT(codec, "exact");
    CHECK_TEXT(algorithm, "auto");
    CHECK_VALUE(timeout, 1800);
    CHECK_TEXT(network_interface, NULL);
    CHECK_TEXT(advertise, NULL);
    CHECK_TEXT(ports, NULL);
    CHECK_VALUE(interrupted, NULL);
    CHECK_VALUE(log, NULL);
    CHECK_VALUE(context, NULL);
    CHECK_VALUE(log_level, LPCOLL_LOG_WARNING);
    CHECK_VALUE(threads, 0);
    CHECK_TEXT(link, NULL);
    CHECK_VALUE(rails, 0);

    lpcoll_comm *part = NULL; /* which is made from the options that were kept */
    CHECK_OK(lpcoll_comm_split(comm, 0, 0, &part));
    CHECK(part->engine.options.timeout == got->timeout, "with size %zu", size);
    lpcoll_comm_destroy(part);
    lpcoll_comm_destroy(comm);
}

static void check_refusal(lpcoll_result result, const char *advice, size_t size)
{
    CHECK(result == LPCOLL_ERROR_ARGUMENT, "size %zu gave %d", size, (int)result);
    CHECK(strstr(lpcoll_last_error(), advice), "it says: %s", lpcoll_last_error());
}

/* On 64-bit platforms, every field but one starts at a multiple of 8. */
static void test_options(void)
{
    for (size_t size = 0; size <= sizeof all_set + NEWER_BYTES; size++) {
        lpcoll_comm *comm = NULL;
        bool cuts_a_field = size % 8 != 0 && size != offsetof(lpcoll_options, threads);
        if (size == 0 || (size < sizeof all_set && cuts_a_field))
            check_refusal(create(size, &comm), "LPCOLL_OPTIONS_INIT", size);
        else
            check_options(size);
    }
}

static void check_stats(lpcoll_comm *comm, lpcoll_request *request, lpcoll_stats whole, size_t size)
{
    size_t bytes = LP_MAX(size, sizeof size);
    lpcoll_stats *given = (lpcoll_stats *)before_guard_page(bytes);
    given->size = whole.size = size;
    lpcoll_result result =
        request ? lpcoll_request_stats(request, given) : lpcoll_comm_stats(comm, given);
    size_t written = LP_MIN(size, sizeof whole);
    if (size == 0 || (size < sizeof whole && size % 8 != 0)) {
        check_refusal(result, "LPCOLL_STATS_INIT", size);
        written = sizeof size;
    } else {
        CHECK_OK(result);
    }
    CHECK(memcmp(given, &whole, written) == 0, "size %zu has other values", size);
    for (size_t i = written; i < bytes; i++)
        CHECK(((unsigned char *)given)[i] == UNTOUCHED, "size %zu wrote byte %zu", size, i);
}

static void test_stats(void)
{
    lpcoll_comm *comm = NULL;
    lpcoll_request *request = NULL;
    float x[] = {1, 0.3F, 0.7F};
    lpcoll_stats whole = LPCOLL_STATS_INIT;
    CHECK_OK(lpcoll_comm_create(0, 1, NULL, NULL, NULL, &comm));
    CHECK_OK(lpcoll_allreduce(comm, x, x, 3, LPCOLL_FLOAT32, LPCOLL_SUM, "int4", "ring", &request));
    CHECK_OK(lpcoll_request_wait(request));
    CHECK_OK(lpcoll_comm_stats(comm, &whole));
    CHECK(whole.calls == 1 && whole.relative_error > 0, "the call was not recorded");
    for (size_t size = 0; size <= sizeof whole + NEWER_BYTES; size++) {
        check_stats(comm, NULL, whole, size);
        check_stats(comm, request, whole, size);
    }
    check_refusal(lpcoll_comm_stats(comm, NULL), "NULL", 0);
    lpcoll_request_free(request);
    lpcoll_comm_destroy(comm);
}

int main(void)
{
    if (sizeof(void *) != 8)
        return EXIT_SKIPPED;
    unsetenv("LPCOLL_LINK");
    unsetenv("LPCOLL_LOG");
    unsetenv("LPCOLL_THREADS");
    test_options();
    test_stats();
    return 0;
}
