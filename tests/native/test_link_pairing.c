/* Which cards two hosts pair into rails, on port tables that are modelled on real machines. */
#include "link/pairing.h"
#include "port_tables.h"

/* The compute cards of a DGX H100. Their names do not follow their places. */
static const struct {
    const char *device, *pci_address;
} cards[] = {{"mlx5_0", "0000:18:00.0"},  {"mlx5_3", "0000:40:00.0"}, {"mlx5_4", "0000:4f:00.0"},
             {"mlx5_5", "0000:5e:00.0"},  {"mlx5_6", "0000:9a:00.0"}, {"mlx5_9", "0000:aa:00.0"},
             {"mlx5_10", "0000:c0:00.0"}, {"mlx5_11", "0000:ce:00.0"}};

enum { ALL_CARDS = 0xff };
enum fabric { INFINIBAND, ROCE_SUBNET_PER_RAIL, ROCE_ONE_SUBNET };

static void give_address(struct lp_verbs_port *port, int subnet, int last)
{
    char address[64];
    snprintf(address, sizeof address, "::ffff:10.0.%d.%d", subnet, last);
    port->gids[3] = gid(LP_GID_ROCE_V2, address);
    port->gids[3].prefix_bits = 96 + 24;
}

/* Host `number` has the cards whose bits are set, listed backwards, and two slower ports: one for
 * storage, and an InfiniBand one such as the bridge to the NVSwitches of an HGX B200. */
static struct lp_path_list make_host(int number, enum fabric fabric, unsigned card_bits)
{
    start_host();
    struct lp_verbs_port *storage = add_roce("mlx5_1", 1);
    strcpy(storage->pci_address, "0000:29:00.0");
    give_address(storage, 99, number);
    if (fabric != INFINIBAND)
        strcpy(add_infiniband("mlx5_2", 1)->pci_address, "0000:05:00.0");
    for (int i = (int)LP_LENGTH(cards) - 1; i >= 0; i--) {
        if (!(card_bits >> i & 1))
            continue;
        struct lp_verbs_port *port =
            (fabric == INFINIBAND ? add_infiniband : add_roce)(cards[i].device, 1);
        strcpy(port->pci_address, cards[i].pci_address);
        port->gigabits = 400;
        if (fabric != INFINIBAND)
            give_address(port, fabric == ROCE_SUBNET_PER_RAIL ? i : 0, 10 * number + i);
    }
    qsort(host, (size_t)ports.count, sizeof *host, lp_verbs_port_compare);
    CHECK_OK(choose());
    struct lp_path_list list = {.paths.count = choices.count, .most = LP_MOST_RAILS, .sharers = 1};
    for (int i = 0; i < choices.count; i++)
        list.paths.at[i] = choices.items[i].path;
    return list;
}

/* ---- Cabling ---- */

typedef bool reach_fn(const char *lower, const char *higher);

static bool isolated(const char *lower, const char *higher)
{
    return strcmp(lower, higher) == 0;
}

static bool one_cable_out(const char *lower, const char *higher)
{
    return isolated(lower, higher) && strcmp(lower, "mlx5_4:1") != 0;
}

static bool storage_only(const char *lower, const char *higher)
{
    return isolated(lower, higher) && strcmp(lower, "mlx5_1:1") == 0;
}

static bool switched(const char *lower, const char *higher)
{
    return lower && higher;
}

static bool unconnected(const char *lower, const char *higher)
{
    return !switched(lower, higher);
}

/* `expected` has the number of the lower rank's card for each rail, and an x for each failed try.
 */
static void expect_rails(struct lp_path_list lower, struct lp_path_list higher, reach_fn *reaches,
                         const char *expected)
{
    struct lp_pairing pairing = {.ends = {lower, higher}};
    lp_pairing_plan(&pairing);
    char got[256] = "";
    char *end = got;
    for (const struct lp_path_pair *pair; (pair = lp_pairing_next(&pairing));) {
        const char *name = lower.paths.at[pair->at[LP_LOWER_RANK]].name;
        bool works = reaches(name, higher.paths.at[pair->at[LP_HIGHER_RANK]].name);
        end += works ? sprintf(end, " %ld", strtol(name + strlen("mlx5_"), NULL, 10))
                     : sprintf(end, " x");
        lp_pairing_record(&pairing, works);
    }
    CHECK(strcmp(got + 1, expected) == 0, "rails%s, not %s", got, expected);
}

static struct lp_path_list asking(struct lp_path_list list, int rails)
{
    list.asked = rails;
    return list;
}

static struct lp_path_list as_rank(struct lp_path_list list, int place, int sharers)
{
    list.place = place;
    list.sharers = sharers;
    return list;
}

static struct lp_path_list limited(struct lp_path_list list, int most, uint32_t open)
{
    list.most = most;
    lp_path_list_limit(&list, open);
    return list;
}

static void check_fabric(enum fabric fabric)
{
    struct lp_path_list a = make_host(1, fabric, ALL_CARDS);
    struct lp_path_list b = make_host(2, fabric, ALL_CARDS);
    expect_rails(a, b, switched, "0 3 4 5 6 9 10 11");
    expect_rails(a, b, isolated, "0 3 4 5 6 9 10 11");
    expect_rails(a, b, one_cable_out, "0 3 x 5 6 9 10 11");
    expect_rails(a, b, storage_only,
                 fabric == INFINIBAND ? "x x x x x x x x 1" : "x x x x x x x x x 1");

    expect_rails(asking(a, 2), b, isolated, "0 3");
    expect_rails(asking(a, 4), asking(b, 3), one_cable_out, "0 3 x 5");
    struct lp_path_list short_of_memory = b;
    short_of_memory.most = 1;
    expect_rails(a, short_of_memory, isolated, "0");

    /* A host's ranks spread over its cards, whichever ranks their peers are. */
    expect_rails(as_rank(a, 0, 8), as_rank(b, 5, 8), isolated, "0");
    expect_rails(as_rank(a, 6, 8), as_rank(b, 1, 8), isolated, "10");
    expect_rails(as_rank(a, 2, 8), as_rank(b, 2, 8), one_cable_out, "x 5");
    expect_rails(as_rank(a, 1, 2), as_rank(b, 1, 2), isolated, "6 9 10 11");

    /* One that can open few cards keeps to its own, whichever its peer would choose. */
    expect_rails(as_rank(a, 0, 8), limited(as_rank(b, 5, 8), 1, 0), isolated, "9");
    expect_rails(limited(as_rank(a, 2, 8), 1, 0), limited(as_rank(b, 2, 8), 1, 0), isolated, "4");
    expect_rails(limited(as_rank(a, 2, 8), 1, 0), limited(as_rank(b, 5, 8), 1, 0), switched, "4");
    expect_rails(limited(as_rank(a, 7, 8), 2, 0), limited(as_rank(b, 0, 8), 1, 0), isolated, "0");
    expect_rails(as_rank(a, 0, 8), limited(as_rank(b, 5, 8), 1, 1U << 3), isolated, "5");
    expect_rails(limited(a, 1, 0), make_host(4, fabric, 0x40), isolated, "10");

    /* Hosts with fewer cards, which are not the first ones. */
    struct lp_path_list half = make_host(3, fabric, 0xaa);
    expect_rails(a, half, isolated, "3 5 9 11");
    expect_rails(half, a, isolated, "3 5 9 11");
    expect_rails(a, make_host(4, fabric, 0x40), isolated, "10");
    expect_rails(half, make_host(5, fabric, 0x0f), isolated, "3 5 x x");
}

int main(void)
{
    check_fabric(INFINIBAND);
    check_fabric(ROCE_SUBNET_PER_RAIL);
    check_fabric(ROCE_ONE_SUBNET);
    /* The search ends, so that the pair can fall back in time. */
    expect_rails(make_host(1, INFINIBAND, ALL_CARDS), make_host(2, INFINIBAND, ALL_CARDS),
                 unconnected, "x x x x x x x x x x x x x x x x x");
    return EXIT_SUCCESS;
}
