/* The choice of port and GID, on made-up hosts. */
#include "port_tables.h"

/* Spare ports are in brackets. */
#define CHECK_ORDER(expected)                                                                      \
    do {                                                                                           \
        CHECK_OK(choose());                                                                        \
        CHECK(strcmp(name_choices(), expected) == 0, "%s", name_choices());                        \
    } while (0)

static const char *name_choices(void)
{
    static char names[1024];
    char *end = names;
    for (int i = 0; i < choices.count; i++)
        end +=
            sprintf(end, choices.items[i].path.spare ? " (%s)" : " %s", choices.items[i].path.name);
    return names + 1;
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

static struct lp_verbs_port *add_routable(const char *device, const char *address, double gigabits)
{
    struct lp_verbs_port *port = add_roce(device, 1);
    port->gids[3] = gid(LP_GID_ROCE_V2, address);
    port->gigabits = gigabits;
    return port;
}

static void ranks_routable_ports_by_speed(void)
{
    start_host();
    add_roce("unaddressed", 1)->gigabits = 800;
    add_routable("ipv4", "::ffff:10.0.0.5", 25);
    add_routable("ethernet", "::ffff:10.0.1.5", 100);
    add_infiniband("infiniband", 1);
    CHECK_ORDER("infiniband:1 (ethernet:1) (ipv4:1) (unaddressed:1)");
    add_routable("ipv6", "2001:db8::5", 400);
    add_routable("also_ipv4", "::ffff:10.0.2.5", 400);
    CHECK_ORDER("also_ipv4:1 ipv6:1 (infiniband:1) (ethernet:1) (ipv4:1) (unaddressed:1)");
}

static void routes_by_lid_unless_the_port_objects(void)
{
    start_host();
    add_infiniband("mlx5_0", 2);
    CHECK_CHOICE("mlx5_0", 2, 0);
    CHECK(choice.address.lid == 41 && !choice.address.needs_global_route, "routes by LID");
    host[0].needs_global_route = true;
    CHECK_CHOICE("mlx5_0", 2, 0);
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

static void orders_equal_ports_by_pci_address_and_not_by_distance(void)
{
    start_host();
    strcpy(add_infiniband("mlx5_0", 1)->pci_address, "0000:9a:00.0");
    strcpy(add_infiniband("mlx4_0", 2)->pci_address, "0000:c0:00.0");
    strcpy(add_infiniband("mlx4_0", 1)->pci_address, "0000:c0:00.0");
    strcpy(add_infiniband("mlx5_1", 1)->pci_address, "0001:01:00.0");
    strcpy(add_infiniband("mlx5_2", 1)->pci_address, "0000:18:00.0");
    host[4].distance = 32;
    CHECK_ORDER("mlx5_2:1 mlx5_0:1 mlx4_0:1 mlx4_0:2 mlx5_1:1");
}

static void keeps_the_best_of_too_many_ports(void)
{
    start_host();
    for (int i = 0; i < (int)LP_LENGTH(host); i++) {
        char name[16];
        snprintf(name, sizeof name, "mlx5_%d", i);
        add_infiniband(name, 1)->gigabits = i < 2 ? 25 : 400;
    }
    CHECK_CHOICE("mlx5_2", 1, 0);
    const struct lp_verbs_choice *last = &choices.items[LP_MOST_RAILS - 1];
    CHECK(choices.count == LP_MOST_RAILS && strcmp(last->device, "mlx5_17") == 0, "%s",
          name_choices());
}

#define CHECK_PARTITION(key, index)                                                                \
    do {                                                                                           \
        CHECK_OK(choose());                                                                        \
        CHECK(choice.address.pkey == (key) && choice.pkey_index == (index), "chose %#x at %d",     \
              choice.address.pkey, choice.pkey_index);                                             \
    } while (0)

static void takes_the_first_full_member_or_the_partition_named(void)
{
    start_host();
    uint16_t *pkeys = add_infiniband("mlx5_0", 1)->pkeys;
    CHECK_PARTITION(0xffff, 0);
    pkeys[0] = 0x7fff;
    pkeys[1] = 0x8000; /* an empty entry */
    pkeys[2] = 0x00a2;
    CHECK_PARTITION(0x7fff, 0);
    pkeys[4] = 0x8001;
    pkeys[127] = 0x80a2;
    CHECK_PARTITION(0x8001, 4);

    static const char *const spellings[] = {"0x80a2", "0x00A2", " 80a2\r", "0XA2"};
    for (size_t i = 0; i < LP_LENGTH(spellings); i++) {
        setenv("LPCOLL_VERBS_PKEY", spellings[i], 1);
        CHECK_PARTITION(0x80a2, 127);
    }
    setenv("LPCOLL_VERBS_PKEY", "0xffff", 1);
    CHECK_PARTITION(0x7fff, 0);
    setenv("LPCOLL_VERBS_PKEY", "0x8003", 1);
    CHECK_ERROR(choose(), LPCOLL_ERROR_ARGUMENT,
                "PKEY=0x8003: no RDMA port is usable; mlx5_0 "
                "port 1 is not in that partition");
    unsetenv("LPCOLL_VERBS_PKEY");
    memset(pkeys, 0, sizeof host->pkeys);
    CHECK_ERROR(choose(), LPCOLL_ERROR_SYSTEM, "is in no partition");
}

static void uses_each_listed_device_in_the_order_given(void)
{
    start_host();
    add_infiniband("mlx4_0", 1)->gigabits = 40;
    add_infiniband("mlx4_0", 2)->gigabits = 56;
    add_infiniband("mlx5_1", 1);
    add_infiniband("mlx5_10", 1);
    add_infiniband("mlx5_2", 1)->state = 1;
    setenv("LPCOLL_VERBS_DEVICE", "mlx5_10,mlx4_0", 1);
    CHECK_ORDER("mlx5_10:1 mlx4_0:2 (mlx4_0:1)");
    setenv("LPCOLL_VERBS_DEVICE", " MLX4_0 : 2 , mlx5_1 mlx4_0:1,mlx5_1,\n", 1);
    CHECK_ORDER("mlx4_0:2 mlx5_1:1 mlx4_0:1");
    setenv("LPCOLL_VERBS_DEVICE", "mlx4_0,mlx5_1:1", 1);
    setenv("LPCOLL_VERBS_PORT", "2", 1);
    CHECK_ORDER("mlx4_0:2 mlx5_1:1");

    unsetenv("LPCOLL_VERBS_PORT");
    setenv("LPCOLL_VERBS_DEVICE", "mlx5_1,mlx5_2", 1);
    CHECK_ERROR(choose(), LPCOLL_ERROR_ARGUMENT,
                "mlx5_2 has no usable port; mlx5_2 port 1 is down");
    setenv("LPCOLL_VERBS_DEVICE", "mlx5_1,mlx5_3", 1);
    CHECK_ERROR(choose(), LPCOLL_ERROR_ARGUMENT,
                "mlx5_3 has no usable port; this host has mlx4_0:1, mlx4_0:2, mlx5_1:1");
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
        {"LPCOLL_VERBS_DEVICE", ","},
        {"LPCOLL_VERBS_DEVICE", ":1"},
        {"LPCOLL_VERBS_DEVICE", "mlx5_0:"},
        {"LPCOLL_VERBS_DEVICE", "mlx5_0:0"},
        {"LPCOLL_VERBS_DEVICE", "mlx5_0:2"},
        {"LPCOLL_VERBS_DEVICE", "mlx5_0:1:1"},
        {"LPCOLL_VERBS_DEVICE", "a,b,c,d,e,f,g,h,i,j,k,l,m,n,o,p,q"},
        {"LPCOLL_VERBS_PKEY", "0x8000"},
        {"LPCOLL_VERBS_PKEY", "0x1ffff"},
        {"LPCOLL_VERBS_PKEY", "-1"},
        {"LPCOLL_VERBS_PKEY", "default"},
        {"LPCOLL_VERBS_PKEY", "0x8001"},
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
    return lp_verbs_check_route(&(struct lp_verbs_address){.gid = mine, .pkey = 0xffff},
                                &(struct lp_verbs_address){.gid = theirs, .pkey = 0xffff});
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

static lpcoll_result route_within(uint16_t my_pkey, uint16_t their_pkey)
{
    struct lp_gid infiniband = gid(LP_GID_INFINIBAND, "fe80::1");
    return lp_verbs_check_route(&(struct lp_verbs_address){.gid = infiniband, .pkey = my_pkey},
                                &(struct lp_verbs_address){.gid = infiniband, .pkey = their_pkey});
}

static void a_pair_needs_one_partition_and_one_full_member(void)
{
    CHECK_OK(route_within(0x8001, 0x0001));
    CHECK_OK(route_within(0x7fff, 0xffff));
    CHECK_ERROR(route_within(0x7fff, 0x7fff), LPCOLL_ERROR_SYSTEM, "limited members");
    CHECK_ERROR(route_within(0x8001, 0x8002), LPCOLL_ERROR_SYSTEM, "LPCOLL_VERBS_PKEY");
}

int main(void)
{
    prefers_a_routable_roce_v2_gid();
    copes_with_sparse_tables();
    ranks_routable_ports_by_speed();
    routes_by_lid_unless_the_port_objects();
    passes_over_unusable_ports();
    orders_equal_ports_by_pci_address_and_not_by_distance();
    keeps_the_best_of_too_many_ports();
    takes_the_first_full_member_or_the_partition_named();
    uses_each_listed_device_in_the_order_given();
    reads_overrides_as_people_type_them();
    obeys_overrides();
    refuses_bad_overrides();
    refuses_pairs_that_cannot_reach_each_other();
    a_pair_needs_one_partition_and_one_full_member();
    return EXIT_SUCCESS;
}
