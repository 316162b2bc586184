/* What shm promises beyond the conformance suite: whom it shares with, and what it costs. */

#include "transport/pages.h"
#include "transport/shm/region.h"
#include "transport_job.h"

static const char REGION_NAME[] = "/memfd:lpcoll (deleted)";

/* Returns the other of two ranks' offer. */
static struct lp_offer swap_offers(struct rank *self)
{
    struct lp_offer offer;
    CHECK_OK(open_transport(self));
    CHECK_OK(make_offer(self, 0, 1 - self->rank, &offer));
    side_send(self, 1 - self->rank, &offer, sizeof offer);
    side_receive(self, 1 - self->rank, &offer, sizeof offer);
    return offer;
}

static lpcoll_result connect_to(struct rank *self, struct lp_shm_address address)
{
    struct lp_offer offer = {0};
    memcpy(offer.bytes, &address, sizeof address);
    return self->ops->connect(self->rails[0], 1 - self->rank, &offer);
}

static struct lp_shm_address swap_addresses(struct rank *self)
{
    struct lp_offer offer = swap_offers(self);
    struct lp_shm_address address;
    memcpy(&address, offer.bytes, sizeof address);
    return address;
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

/* Between pods, the peer's process id means nothing, or means some other process. */
static void demands_proof_of_sharing(struct rank *self)
{
    struct lp_shm_address real = swap_addresses(self);
    struct lp_shm_address wrong[] = {real, real, real, real};
    wrong[0].pid = INT32_MAX;
    wrong[1].pid = getpid();
    wrong[2].token++;
    wrong[3].doorbell.inode++;
    size_t own = mapped_bytes(REGION_NAME);
    for (size_t i = 0; i < LP_LENGTH(wrong); i++)
        CHECK_ERROR(connect_to(self, wrong[i]), LPCOLL_ERROR_SYSTEM, "cannot share memory");
    CHECK(mapped_bytes(REGION_NAME) == own, "a refused region stays mapped");
    CHECK_OK(connect_to(self, real));
    barrier(self);
}

static void works_for_an_ordinary_user(struct rank *self)
{
    become_user(60001);
    connect_all(self);
    run_transfer(self, 0, 1, 5000);
}

static void refuses_another_user(struct rank *self)
{
    become_user((uid_t)(60001 + self->rank));
    CHECK_ERROR(connect_to(self, swap_addresses(self)), LPCOLL_ERROR_SYSTEM, "Permission denied");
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
    CHECK_ERROR(self->ops->receive(self->rails[0], 1 - self->rank, (const void **)&frame, &bytes),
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
    run_job(&lp_transport_shm, 2, demands_proof_of_sharing);
    run_job(&lp_transport_shm, 2, refuses_a_frame_beyond_its_buffer);
    run_job(&lp_transport_shm, 3, a_peer_that_does_not_receive_holds_only_its_own_frames);
    run_job(&lp_transport_shm, 2, works_for_an_ordinary_user);
    if (geteuid() == 0)
        run_job(&lp_transport_shm, 2, refuses_another_user);
    return EXIT_SUCCESS;
}
