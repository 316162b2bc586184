/* What shm promises beyond the conformance suite: whom it shares with, and what it costs. */

#include <dirent.h>
#include <sys/resource.h>
#include <sys/un.h>

#include "transport/pages.h"
#include "transport/shm/handshake.h"
#include "transport_job.h"

static const char REGION_NAME[] = "/memfd:lpcoll (deleted)";

static int count_descriptors(void)
{
    DIR *folder = opendir("/proc/self/fd");
    CHECK(folder, "no /proc");
    int count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

/* Both of two ranks offer. Returns rank 0's offer, which is the one that names a socket. */
static struct lp_shm_address share_address(struct rank *self)
{
    struct lp_offer offer;
    CHECK_OK(make_offer(self, 0, 1 - self->rank, &offer));
    if (self->rank == 0)
        side_send(self, 1, &offer, sizeof offer);
    else
        side_receive(self, 0, &offer, sizeof offer);
    struct lp_shm_address address;
    memcpy(&address, offer.bytes, sizeof address);
    return address;
}

static struct lp_offer offer_of(struct lp_shm_address address)
{
    struct lp_offer offer = {0};
    memcpy(offer.bytes, &address, sizeof address);
    return offer;
}

static lpcoll_result try_to_connect(struct rank *self, struct lp_shm_address address)
{
    struct lp_offer offer = offer_of(address);
    return self->ops->connect(self->rails[0], 1 - self->rank, &offer);
}

static lpcoll_result connect_to(struct rank *self, struct lp_shm_address address)
{
    struct lp_offer offer = offer_of(address);
    return take_offer(self, 0, 1 - self->rank, &offer);
}

static void connect_and_use(struct rank *self, struct lp_shm_address address)
{
    CHECK_OK(connect_to(self, address));
    barrier(self);
    run_transfer(self, 0, 1, 5000);
    run_transfer(self, 1, 0, 5000);
}

static void refuses_another_host(struct rank *self)
{
    struct lp_offer offer;
    self->host_of[1] = 1;
    CHECK_OK(open_transport(self));
    CHECK_ERROR(make_offer(self, 0, 1 - self->rank, &offer), LPCOLL_ERROR_SYSTEM,
                "different hosts");
    CHECK(mapped_bytes(REGION_NAME) == 0, "a rank alone on its host needs no region");
}

static void check_hung_up_without_a_word(int fd)
{
    char byte = 0;
    CHECK(poll(&(struct pollfd){fd, POLLIN, 0}, 1, TIMEOUT_MS) == 1, "it is still connected");
    CHECK(recv(fd, &byte, 1, 0) <= 0, "an outsider got a message");
}

/* They know the socket's name, and even run as the same user. */
static void outsiders_that_dial_get_nothing_and_keep_nobody_out(struct rank *self)
{
    CHECK_OK(open_transport(self));
    struct lp_shm_address address = share_address(self);
    struct lp_secret nearly = address.greeting;
    nearly.bytes[LP_SECRET_BYTES - 1] ^= 1;
    const struct iovec words[] = {
        {&nearly, sizeof nearly}, {&address.greeting, LP_SECRET_BYTES - 1}, {"", 0}};

    /* More than the listener's queue holds; after the first few they are silent. */
    int outsiders[64];
    size_t count = 0;
    while (self->rank == 1 &&
           lp_shm_socket_dial(&address.name, &outsiders[count]) == LPCOLL_SUCCESS) {
        if (count < LP_LENGTH(words))
            CHECK(send(outsiders[count], words[count].iov_base, words[count].iov_len, 0) >= 0,
                  "cannot send");
        CHECK(++count < LP_LENGTH(outsiders), "the queue never fills");
    }
    if (self->rank == 1)
        CHECK(count > LP_LENGTH(words) && try_to_connect(self, address) == LPCOLL_PENDING, "%s",
              lpcoll_last_error());
    barrier(self);
    connect_and_use(self, address);
    for (size_t i = 0; i < count; i++)
        check_hung_up_without_a_word(outsiders[i]);
}

/* As if the peer had gone, and an outsider had taken its socket's name. Rank 0 plays that one. */
static void an_outsider_that_listens_gets_nothing(struct rank *self)
{
    CHECK_OK(open_transport(self));
    struct lp_shm_handshake outsider;
    struct lp_shm_region bait;
    lp_shm_handshake_init(&outsider);
    if (self->rank == 1) {
        struct lp_offer unused;
        CHECK_OK(make_offer(self, 0, 0, &unused));
        side_receive(self, 0, &outsider.address, sizeof outsider.address);
        outsider.address.answer.bytes[0] ^= 1;
        size_t own = mapped_bytes(REGION_NAME);
        CHECK_ERROR(connect_to(self, outsider.address), LPCOLL_ERROR_SYSTEM, "is not the peer's");
        CHECK(mapped_bytes(REGION_NAME) == own, "the outsider's region is mapped");
        barrier(self);
        return;
    }
    CHECK_OK(lp_shm_region_create(mapped_bytes(REGION_NAME), mapped_bytes(REGION_NAME), &bait));
    CHECK_OK(lp_shm_handshake_listen(&outsider, true));
    side_send(self, 1, &outsider.address, sizeof outsider.address);
    while (lp_shm_handshake_advance(&outsider, &bait.files) == LPCOLL_PENDING && !outsider.sent) {
        struct pollfd event = lp_shm_handshake_event(&outsider);
        CHECK(poll(&event, 1, TIMEOUT_MS) == 1, "nobody dials");
    }
    barrier(self);
    CHECK(lp_shm_handshake_advance(&outsider, &bait.files) == LPCOLL_PENDING &&
              outsider.theirs.memory < 0,
          "an outsider got the memory");
    lp_shm_handshake_close(&outsider);
}

static void leaves_neither_a_socket_nor_its_file(struct rank *self)
{
    self->in_own_stack = true;
    CHECK_OK(open_transport(self));
    int before = count_descriptors();
    struct lp_shm_address address = share_address(self);
    CHECK(access(address.name.text, F_OK) == 0, "%s is no file", address.name.text);
    barrier(self);
    self->ops->withdraw(self->rails[0], 1 - self->rank);
    barrier(self);
    CHECK(access(address.name.text, F_OK) != 0 && count_descriptors() == before, "after withdraw");
    if (self->rank == 1)
        CHECK_ERROR(connect_to(self, address), LPCOLL_ERROR_SYSTEM, "is out of reach");

    address = share_address(self);
    connect_and_use(self, address);
    CHECK(access(address.name.text, F_OK) != 0, "%s is left", address.name.text);
    CHECK(count_descriptors() == before + 1, "a pair keeps more than the peer's doorbell");
}

/* The kernel counts those of all a user's processes against each one's limit on open files. */
static void waits_while_too_many_descriptors_are_in_transit(struct rank *self)
{
    enum { LIMIT = 32 };
    become_user(60003);
    CHECK_OK(open_transport(self));
    struct lp_shm_address address = share_address(self);
    if (self->rank == 1)
        CHECK(try_to_connect(self, address) == LPCOLL_PENDING, "%s", lpcoll_last_error());
    barrier(self);
    if (self->rank == 0) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, LIMIT}) == 0, "cannot set a limit");
        int ends[2];
        join_sockets(&ends[0], &ends[1], 0);
        int fds[LIMIT + 2];
        for (size_t i = 0; i < LP_LENGTH(fds); i++)
            fds[i] = STDERR_FILENO;
        union {
            struct cmsghdr header;
            char bytes[CMSG_SPACE(sizeof fds)];
        } control = {{CMSG_LEN(sizeof fds), SOL_SOCKET, SCM_RIGHTS}};
        memcpy(CMSG_DATA(&control.header), fds, sizeof fds);
        struct msghdr message = {.msg_iov = &(struct iovec){"x", 1},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        CHECK(sendmsg(ends[0], &message, 0) == 1, "cannot send descriptors");
        CHECK_ERROR(try_to_connect(self, address), LPCOLL_PENDING, "ulimit -n");
        CHECK(read(ends[1], &(char){0}, 1) == 1, "cannot drop them");
    }
    connect_and_use(self, address);
}

static void works_for_an_ordinary_user(struct rank *self)
{
    become_user(60001);
    connect_all(self);
    run_transfer(self, 0, 1, 5000);
}

static int dial_unchecked(const struct lp_shm_address *address)
{
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    size_t length = strlen(address->name.text);
    memcpy(name.sun_path + 1, address->name.text, length);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    CHECK(connect(fd, (struct sockaddr *)&name, (socklen_t)(sizeof name.sun_family + 1 + length)) ==
                  0 &&
              send(fd, &address->greeting, LP_SECRET_BYTES, 0) == LP_SECRET_BYTES,
          "cannot dial");
    return fd;
}

static void refuses_another_user(struct rank *self)
{
    become_user((uid_t)(60001 + self->rank));
    CHECK_OK(open_transport(self));
    struct lp_shm_address address = share_address(self);
    if (self->rank == 1) {
        CHECK_ERROR(connect_to(self, address), LPCOLL_ERROR_SYSTEM, "Permission denied");
    }
    /* The listener does not rely on that, even if the other user knows the secret. */
    int fd = self->rank == 1 ? dial_unchecked(&address) : -1;
    barrier(self);
    if (self->rank == 0)
        CHECK(try_to_connect(self, address) == LPCOLL_PENDING, "%s", lpcoll_last_error());
    else
        check_hung_up_without_a_word(fd);
    barrier(self);
}

/* Memory without a name cannot be left behind, whenever a rank is killed. */
static void sixty_four_ranks_fit_in_64_megabytes_without_a_name(void)
{
    struct rank alone = {.ops = &lp_transport_shm, .size = 64, .rail_count = 1};
    CHECK_OK(open_transport(&alone));
    size_t bytes = mapped_bytes(REGION_NAME);
    CHECK(bytes > 0 && 64 * bytes <= 64000000, "%zu bytes a rank", bytes);
    CHECK(mapped_bytes("/dev/shm") == 0, "it uses /dev/shm");
    pid_t child = fork();
    if (child == 0)
        _exit(mapped_bytes(REGION_NAME) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
    expect_clean_exit(child);
    close_transport(&alone);
    CHECK(mapped_bytes(REGION_NAME) == 0, "it outlives close()");
}

static void refuses_a_frame_beyond_its_buffer(struct rank *self)
{
    void *frame = NULL;
    size_t bytes = 0;
    connect_all(self);
    CHECK_OK(self->ops->acquire(self->rails[0], 1 - self->rank, self->rank ? 8 : 8000, &frame));
    CHECK_OK(self->ops->commit(self->rails[0], 1 - self->rank,
                               self->rank ? 1000 : LP_FRAME_MAX_BYTES + 1));
    barrier(self);
    CHECK_ERROR(
        self->ops->receive(self->rails[0], 1 - self->rank, 0, (const void **)&frame, &bytes),
        LPCOLL_ERROR_PEER, "impossible frame");
    CHECK(lpcoll_last_error_rank() == 1 - self->rank, "it blames %d", lpcoll_last_error_rank());
}

static void a_peer_that_does_not_receive_holds_only_its_own_frames(struct rank *self)
{
    connect_all(self);
    CHECK(self->rank != 0 || try_send(self, 2, 5000), "an idle link takes no frame");
    for (int i = 0; i < 3 * LP_POOL_BYTES / LP_FRAME_MAX_BYTES; i++)
        run_transfer(self, 0, 1, LP_FRAME_MAX_BYTES);
    barrier(self);
}

int main(void)
{
    sixty_four_ranks_fit_in_64_megabytes_without_a_name();
    run_job(&lp_transport_shm, 2, refuses_another_host);
    run_job(&lp_transport_shm, 2, outsiders_that_dial_get_nothing_and_keep_nobody_out);
    run_job(&lp_transport_shm, 2, an_outsider_that_listens_gets_nothing);
    run_job(&lp_transport_shm, 2, leaves_neither_a_socket_nor_its_file);
    run_job(&lp_transport_shm, 2, waits_while_too_many_descriptors_are_in_transit);
    run_job(&lp_transport_shm, 2, refuses_a_frame_beyond_its_buffer);
    run_job(&lp_transport_shm, 3, a_peer_that_does_not_receive_holds_only_its_own_frames);
    run_job(&lp_transport_shm, 2, works_for_an_ordinary_user);
    if (geteuid() == 0)
        run_job(&lp_transport_shm, 2, refuses_another_user);
    return EXIT_SUCCESS;
}
