/* Under TLS a socket behaves as a plain one: to its readers and writers, and to poll(). */
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/socket.h"
#include "base/stream.h"
#include "base/util.h"
#include "check.h"

enum { TOTAL = 4 << 20, LONG_MS = 20000 };

static struct lp_key key;
static unsigned char sent[TOTAL], received[TOTAL];

static bool is_ready(int fd, short event, int milliseconds)
{
    return poll(&(struct pollfd){fd, event, 0}, 1, milliseconds) > 0;
}

/* Small buffers cut records anywhere. */
static void connect_pair(int ends[2], const struct lp_key *servers)
{
    struct sockaddr_in address = {AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(listener, IPPROTO_TCP, TCP_MAXSEG, &(int){1000}, sizeof(int));
    CHECK(bind(listener, (struct sockaddr *)&address, sizeof address) == 0, "%m");
    CHECK(listen(listener, 1) == 0, "%m");
    getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address});
    ends[0] = lp_fd_adopt(socket(AF_INET, SOCK_STREAM, 0));
    setsockopt(ends[0], SOL_SOCKET, SO_SNDBUF, &(int){20000}, sizeof(int));
    setsockopt(ends[0], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    CHECK(connect(ends[0], (struct sockaddr *)&address, sizeof address) == 0, "%m");
    fcntl(ends[0], F_SETFL, O_NONBLOCK);
    ends[1] = lp_fd_adopt(accept4(listener, NULL, NULL, SOCK_NONBLOCK));
    close(listener);
    CHECK(lp_tls_begin(ends[0], &key, LP_TLS_CLIENT) == 0, "client");
    CHECK(lp_tls_begin(ends[1], servers, LP_TLS_SERVER) == 0, "server");
}

static void shake_hands(const int ends[2], int expected)
{
    int status[2] = {EAGAIN, EAGAIN};
    while (status[0] == EAGAIN || status[1] == EAGAIN) {
        for (int end = 0; end < 2; end++)
            status[end] = lp_tls_handshake(ends[end]);
    }
    CHECK(status[0] == expected && status[1] == expected, "%d and %d", status[0], status[1]);
}

static void open_pair(int ends[2])
{
    connect_pair(ends, &key);
    shake_hands(ends, 0);
}

static void close_pair(int ends[2])
{
    lp_fd_close(&ends[0]);
    lp_fd_close(&ends[1]);
}

/* Three parts of any size, even none, and at least one byte. */
static void cut(unsigned char *start, size_t left, struct iovec parts[3])
{
    for (int i = 0; i < 3; i++) {
        size_t wanted = (size_t)random() % (1U << random() % 18) + (i == 1);
        parts[i] = (struct iovec){start, LP_MIN(wanted, left)};
        start += parts[i].iov_len;
        left -= parts[i].iov_len;
    }
}

static size_t count_moved(ssize_t moved)
{
    CHECK(moved > 0 || (moved < 0 && errno == EAGAIN), "%zd: %m", moved);
    return moved > 0 ? (size_t)moved : 0;
}

/* Each end acts only when poll() says so, and the writer stops once all counts as sent. */
static void test_bytes_arrive_by_poll_alone(void)
{
    int ends[2];
    open_pair(ends);
    size_t out = 0, in = 0;
    int short_sends = 0;
    while (in < TOTAL) {
        struct pollfd events[] = {{out < TOTAL ? ends[0] : -1, POLLOUT, 0}, {ends[1], POLLIN, 0}};
        CHECK(poll(events, 2, LONG_MS) > 0, "asleep with %zu sent and %zu received", out, in);
        struct iovec parts[3];
        if (events[0].revents) {
            cut(sent + out, TOTAL - out, parts);
            size_t moved = count_moved(lp_stream_send_parts(ends[0], parts, 3));
            short_sends += moved < parts[0].iov_len + parts[1].iov_len + parts[2].iov_len;
            out += moved;
        }
        if (events[1].revents) {
            cut(received + in, TOTAL - in, parts);
            in += count_moved(lp_stream_receive_parts(ends[1], parts, 3));
        }
    }
    CHECK(memcmp(sent, received, TOTAL) == 0, "other bytes");
    CHECK(short_sends > 0, "the socket was never full");
    CHECK(!is_ready(ends[1], POLLIN, 0), "poll() would spin");
    close_pair(ends);
}

static void test_end_comes_after_contents(void (*end)(int *fd), ssize_t result)
{
    int ends[2];
    open_pair(ends);
    CHECK(lp_stream_send(ends[0], sent, 100) == 100, "%m");
    CHECK(is_ready(ends[1], POLLIN, LONG_MS), "nothing came");
    end(&ends[0]);
    CHECK(is_ready(ends[1], POLLRDHUP, LONG_MS), "no end came");
    CHECK(lp_stream_receive(ends[1], received, 1) == 1, "%m");
    CHECK(!lp_socket_is_exhausted(ends[1]), "99 bytes are left");
    CHECK(lp_stream_receive(ends[1], received, 1000) == 99, "%m");
    CHECK(lp_stream_receive(ends[1], received, 1000) == result, "%m");
    CHECK(result == 0 || errno == ECONNRESET, "%m");
    CHECK(lp_socket_is_exhausted(ends[1]), "nothing is left");
    while (lp_stream_send(ends[1], sent, 100) > 0 || errno == EAGAIN) /* with no SIGPIPE */
        continue;
    close_pair(ends);
}

static void test_forged_record_fails_for_good(void)
{
    static const char record[5 + 32] = {23, 3, 3, 0, 32};
    int ends[2];
    open_pair(ends);
    CHECK(lp_stream_send(ends[0], sent, 100) == 100, "%m");
    CHECK(send(ends[0], record, sizeof record, 0) == sizeof record, "%m");
    size_t in = 0;
    for (ssize_t got = 0; got >= 0 || errno == EAGAIN; in += got > 0 ? (size_t)got : 0) {
        CHECK(is_ready(ends[1], POLLIN, LONG_MS), "the failure leaves poll() asleep");
        got = lp_stream_receive(ends[1], received, 1000);
    }
    CHECK(errno == EBADMSG && in == 100, "%zu bytes, then %m", in);
    CHECK(lp_stream_send(ends[0], sent, 100) == 100, "%m");
    CHECK(lp_stream_receive(ends[1], received, 1000) < 0 && errno == EBADMSG, "%m");
    close_pair(ends);
}

static void test_other_key_is_rejected(void)
{
    struct lp_key other = key;
    other.psk[LP_KEY_BYTES - 1] ^= 1;
    int ends[2];
    connect_pair(ends, &other);
    shake_hands(ends, EKEYREJECTED);
    close_pair(ends);
}

static void test_child_inherits_no_session(void)
{
    int ends[2];
    open_pair(ends);
    pid_t child = fork();
    if (child == 0)
        _exit(lp_tls_of(ends[0]) != NULL);
    int status = -1;
    CHECK(waitpid(child, &status, 0) == child && status == 0, "%d", status);
    CHECK(lp_stream_send(ends[0], sent, 1) == 1, "%m");
    CHECK(is_ready(ends[1], POLLIN, LONG_MS) && lp_stream_receive(ends[1], received, 9) == 1, "%m");
    int fd = ends[0];
    close_pair(ends);
    CHECK(!lp_tls_of(fd), "the next socket of that number would get it");
}

int main(void)
{
    if (lp_tls_prepare("a key for this test alone", &key) != LPCOLL_SUCCESS) {
        puts(lpcoll_last_error());
        return EXIT_SKIPPED;
    }
    for (size_t i = 0; i < TOTAL; i++)
        sent[i] = (unsigned char)random();
    test_bytes_arrive_by_poll_alone();
    test_end_comes_after_contents(lp_socket_close, 0);
    test_end_comes_after_contents(lp_socket_abort, -1);
    test_forged_record_fails_for_good();
    test_other_key_is_rejected();
    test_child_inherits_no_session();
    lp_tls_records_per_key = 3;
    test_bytes_arrive_by_poll_alone();
    return 0;
}
