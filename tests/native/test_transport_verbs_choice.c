/* The choice of port and GID, on made-up hosts. */
#include <arpa/inet.h>
#include <string.h>

#include "base/util.h"
#include "transport/verbs/choice.h"
#include "transport_job.h"

static struct lp_verbs_port host[4];
static struct lp_verbs_ports ports = {host, 0};
static struct lp_verbs_choice choice;

static struct lp_gid gid(enum lp_gid_type type, const char *address)
{
    struct lp_gid result = {.type = type};
    CHECK(inet_pton(AF_INET6, address, result.address.raw) == 1, "bad address %s", address);
    return result;
}

static void start_host(void)
{
    ports.count = 0;
    clearenv();
}

static struct lp_verbs_port *add_roce(const char *device, int number)
{
    struct lp_verbs_port *port = &host[ports.count++];
    *port = (struct lp_verbs_port){
        .number = number,
        .state = LP_IBV_PORT_ACTIVE,
        .ethernet = true,
        .mtu = LP_IBV_MTU_4096,
        .max_message_bytes = 1 << 30,
        .gigabits = 100,
        .distance = 10,
        .gids = {gid(LP_GID_ROCE_V1, "fe80::1"), gid(LP_GID_ROCE_V2, "fe80::1")},
    };
    snprintf(port->device, sizeof port->device, "%s", device);
    return port;
}

static struct lp_verbs_port *add_infiniband(const char *device, int number)
{
    struct lp_verbs_port *port = add_roce(device, number);
    port->ethernet = false;
    port->lid = 40 + ports.count;
    port->gids[0] = gid(LP_GID_INFINIBAND, "fe80::2:c903:1:1");
    port->gids[1] = (struct lp_gid){0};
    return port;
}

static lpcoll_result choose_for(int rail)
{
    struct lp_verbs_overrides overrides;
    lpcoll_result result = lp_verbs_overrides_read(&overrides);
    return result == LPCOLL_SUCCESS ? lp_verbs_choose(&ports, &overrides, rail, &choice) : result;
}

static lpcoll_result choose(void)
{
    return choose_for(0);
}

#define CHECK_CHOICE(name, number, index)                                                          \
    do {                                                                                           \
        CHECK_OK(choose());                                                                        \
        CHECK(strcmp(choice.device, name) == 0 && choice.port == (number) &&                       \
                  choice.gid_index == (index),                                                     \
              "chose %s port %d, GID %d", choice.device, choice.port, choice.gid_index);           \
    } while (0)

/* Each new address is better than the last, and comes after a hole. */
static void prefers_a_routable_roce_v2_gid(void)
{
    start_host();
    struct lp_verbs_port *port = add_roce("mlx5_0", 1);
    port->gids[2] = gid(LP_GID_ROCE_V1, "::ffff:10.0.0.5");
    CHECK_CHOICE("mlx5_0", 1, 1);
    port->gids[5] = gid(LP_GID_ROCE_V2, "::ffff:169.254.3.4");
    CHECK_CHOICE("mlx5_0", 1, 5);
    port->gids[9] = gid(LP_GID_ROCE_V2, "2001:db8::5");
    CHECK_CHOICE("mlx5_0", 1, 9);
    port->gids[255] = gid(LP_GID_ROCE_V2, "::ffff:10.0.0.5");
    CHECK_CHOICE("mlx5_0", 1, 255);
    CHECK(choice.address.needs_global_route, "RoCE has no other kind of route");
}

static void copes_with_sparse_tables(void)
{
    start_host();
    struct lp_verbs_port *port = add_roce("mlx5_0", 1);
    port->gids[1] = (struct lp_gid){0};
    CHECK_CHOICE("mlx5_0", 1, 0);
    port->gids[0] = (struct lp_gid){0};
    CHECK_ERROR(choose(), LPCOLL_ERROR_SYSTEM, "mlx5_0 port 1 has no GID");
    port->gids[6] = gid(LP_GID_ROCE_V2, "fe80::7");
    port->gids[7] = gid(LP_GID_ROCE_V2, "fd00::7");
    CHECK_CHOICE("mlx5_0", 1, 7);
}

static void prefers_the_nearest_of_equal_cards(void)
{
    start_host();
    add_infiniband("far", 1)->distance = 32;
    add_infiniband("near", 2)->distance = 12;
    add_infiniband("local_but_slow", 1)->gigabits = 25;
    add_roce("local_but_ethernet", 1)->gids[3] = gid(LP_GID_ROCE_V2, "::ffff:10.0.0.5");
    CHECK_CHOICE("near", 2, 0);
    CHECK(choice.address.lid == 42 && !choice.address.needs_global_route, "routes by LID");
    host[1].needs_global_route = true;
    CHECK_CHOICE("near", 2, 0);
    CHECK(choice.address.needs_global_route, "the port demands it");
}

static void passes_over_unusable_ports(void)
{
    start_host();
    add_infiniband("mlx4_0", 1)->state = LP_IBV_PORT_INIT;
    add_infiniband("mlx4_0", 2)->state = 1;
    add_infiniband("tiny", 1)->max_message_bytes = 65536;
    CHECK_ERROR(choose(), LPCOLL_ERROR_SYSTEM, "mlx4_0 port 1 waits for a subnet manager");
    CHECK_ERROR(choose(), LPCOLL_ERROR_SYSTEM, "mlx4_0 port 2 is down");
    CHECK_ERROR(choose(), LPCOLL_ERROR_SYSTEM, "tiny port 1 cannot carry");
    add_roce("bnxt_re0", 1);
    CHECK_CHOICE("bnxt_re0", 1, 1);
}

static void rails_take_the_usable_ports_in_turn(void)
{
    static const char *const expected[] = {"first", "second", "slow", "first", "second"};
    start_host();
    add_infiniband("slow", 1)->gigabits = 25;
    add_infiniband("first", 1);
    add_infiniband("down", 1)->state = 1;
    add_infiniband("second", 1);
    for (int rail = 0; rail < (int)LP_LENGTH(expected); rail++) {
        CHECK_OK(choose_for(rail));
        CHECK(strcmp(choice.device, expected[rail]) == 0, "rail %d has %s", rail, choice.device);
    }
}

static void reads_overrides_as_people_type_them(void)
{
    start_host();
    add_infiniband("mlx5_0", 1);
    add_roce("roceP1s0", 1);
    add_roce("roceP1s0", 2);
    setenv("LPCOLL_VERBS_DEVICE", " ROCEp1s0\r", 1);
    setenv("LPCOLL_VERBS_PORT", " 2\r", 1);
    setenv("LPCOLL_VERBS_GID_INDEX", "\r", 1);
    CHECK_CHOICE("roceP1s0", 2, 1);
}

static void obeys_overrides(void)
{
    start_host();
    add_infiniband("mlx5_0", 1);
    add_roce("mlx5_1", 1);
    add_roce("mlx5_1", 2);
    setenv("LPCOLL_VERBS_DEVICE", "", 1);
    CHECK_CHOICE("mlx5_0", 1, 0);
    setenv("LPCOLL_VERBS_DEVICE", "mlx5_1", 1);
    CHECK_CHOICE("mlx5_1", 1, 1);
    setenv("LPCOLL_VERBS_PORT", "2", 1);
    setenv("LPCOLL_VERBS_GID_INDEX", "0", 1);
    setenv("LPCOLL_VERBS_SERVICE_LEVEL", "15", 1);
    setenv("LPCOLL_VERBS_TRAFFIC_CLASS", "106", 1);
    CHECK_CHOICE("mlx5_1", 2, 0);
    CHECK(choice.service_level == 15 && choice.traffic_class == 106, "they were dropped");
}

static void refuses_bad_overrides(void)
{
    static const char *const settings[][2] = {
        {"LPCOLL_VERBS_DEVICE", "mlx5"},
        {"LPCOLL_VERBS_DEVICE", "down"},
        {"LPCOLL_VERBS_PORT", "0"},
        {"LPCOLL_VERBS_PORT", "2"},
        {"LPCOLL_VERBS_PORT", "1x"},
        {"LPCOLL_VERBS_PORT", "1 1"},
        {"LPCOLL_VERBS_GID_INDEX", "-1"},
        {"LPCOLL_VERBS_GID_INDEX", "2"},
        {"LPCOLL_VERBS_GID_INDEX", "256"},
        {"LPCOLL_VERBS_SERVICE_LEVEL", "16"},
        {"LPCOLL_VERBS_SERVICE_LEVEL", "high"},
        {"LPCOLL_VERBS_TRAFFIC_CLASS", "256"},
        {"LPCOLL_VERBS_TRAFFIC_CLASS", "4294967297"},
    };
    for (size_t i = 0; i < LP_LENGTH(settings); i++) {
        start_host();
        add_roce("mlx5_0", 1);
        add_roce("down", 1)->state = 1;
        setenv(settings[i][0], settings[i][1], 1);
        CHECK_ERROR(choose(), LPCOLL_ERROR_ARGUMENT, settings[i][0]);
    }
    /* On this host too, whether or not it has libibverbs or a device. */
    start_host();
    setenv("LPCOLL_VERBS_DEVICE", "no_such_card", 1);
    CHECK_ERROR(lp_verbs_choose_here(0, &choice), LPCOLL_ERROR_ARGUMENT, "no_such_card");
}

static lpcoll_result route(struct lp_gid mine, struct lp_gid theirs)
{
    return lp_verbs_check_route(&(struct lp_verbs_address){.gid = mine},
                                &(struct lp_verbs_address){.gid = theirs});
}

static void refuses_pairs_that_cannot_reach_each_other(void)
{
    struct lp_gid ipv4 = gid(LP_GID_ROCE_V2, "::ffff:10.0.0.5");
    struct lp_gid ipv6 = gid(LP_GID_ROCE_V2, "2001:db8::5");
    struct lp_gid infiniband = gid(LP_GID_INFINIBAND, "fe80::1");
    CHECK_OK(route(ipv4, gid(LP_GID_ROCE_V2, "::ffff:10.9.9.9")));
    CHECK_OK(route(ipv6, gid(LP_GID_ROCE_V2, "2001:db8:7::5")));
    CHECK_OK(route(infiniband, gid(LP_GID_INFINIBAND, "fe80::2")));
    CHECK_ERROR(route(ipv4, ipv6), LPCOLL_ERROR_SYSTEM, "one family");
    CHECK_ERROR(route(ipv4, infiniband), LPCOLL_ERROR_SYSTEM, "RoCE v2 and the other InfiniBand");
    CHECK_ERROR(route(gid(LP_GID_ROCE_V1, "fe80::1"), ipv6), LPCOLL_ERROR_SYSTEM, "RoCE v1");
    CHECK_ERROR(route(infiniband, gid(LP_GID_INFINIBAND, "fe80:0:0:1::2")), LPCOLL_ERROR_SYSTEM,
                "different InfiniBand subnets");
}

int main(void)
{
    prefers_a_routable_roce_v2_gid();
    copes_with_sparse_tables();
    prefers_the_nearest_of_equal_cards();
    passes_over_unusable_ports();
    rails_take_the_usable_ports_in_turn();
    reads_overrides_as_people_type_them();
    obeys_overrides();
    refuses_bad_overrides();
    refuses_pairs_that_cannot_reach_each_other();
    return EXIT_SUCCESS;
}
