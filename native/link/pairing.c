#include "link/pairing.h"

#include <string.h>

#include "base/util.h"

/* Each pair that fails may take seconds. So many find the partner of one of eight cards. */
enum { MOST_UNMATCHED_TRIES = 8 };

/* A pair's merit is a sum of these. Each outweighs all that come before it. */
enum { SAME_PLACE = 1, SAME_SLOT = 2, SAME_SUBNET = 4, NOT_SPARE = 8, HIGHEST_MERIT = 23 };

/* -1 if the two cannot be a rail. */
static int merit_of(const struct lp_pairing *pairing, struct lp_path_pair pair)
{
    const struct lp_path *lower = &pairing->ends[LP_LOWER_RANK].paths.at[pair.at[LP_LOWER_RANK]];
    const struct lp_path *higher = &pairing->ends[LP_HIGHER_RANK].paths.at[pair.at[LP_HIGHER_RANK]];
    if (lower->fabric != higher->fabric)
        return -1;
    for (enum lp_end end = LP_LOWER_RANK; end < LP_ENDS; end++) {
        if (pairing->ends[end].excluded >> pair.at[end] & 1)
            return -1;
    }
    return SAME_PLACE * (pair.at[LP_LOWER_RANK] == pair.at[LP_HIGHER_RANK]) +
           SAME_SLOT * (lower->slot == higher->slot) +
           SAME_SUBNET * (lower->subnet == higher->subnet) +
           NOT_SPARE * (!lower->spare + !higher->spare);
}

static int list_by_merit(const struct lp_pairing *pairing, struct lp_path_pair *pairs)
{
    int count = 0;
    for (int merit = HIGHEST_MERIT; merit >= 0; merit--) {
        for (int lower = 0; lower < pairing->ends[LP_LOWER_RANK].paths.count; lower++) {
            for (int higher = 0; higher < pairing->ends[LP_HIGHER_RANK].paths.count; higher++) {
                struct lp_path_pair pair = {{(uint8_t)lower, (uint8_t)higher}};
                if (merit_of(pairing, pair) == merit)
                    pairs[count++] = pair;
            }
        }
    }
    return count;
}

static void move_back(struct lp_path_pair *pairs, int from, int to)
{
    struct lp_path_pair moved = pairs[from];
    memmove(&pairs[to + 1], &pairs[to], (size_t)(from - to) * sizeof *pairs);
    pairs[to] = moved;
}

/* Brings the best pairs that share no path to the front, and returns their number. */
static int match(struct lp_path_pair *pairs, int count)
{
    bool used[LP_ENDS][LP_MOST_RAILS] = {0};
    int matches = 0;
    for (int i = 0; i < count; i++) {
        bool *lower = &used[LP_LOWER_RANK][pairs[i].at[LP_LOWER_RANK]];
        bool *higher = &used[LP_HIGHER_RANK][pairs[i].at[LP_HIGHER_RANK]];
        if (!*lower && !*higher) {
            *lower = *higher = true;
            move_back(pairs, i, matches++);
        }
    }
    return matches;
}

/* Puts the matches in the order of the lower rank's paths, and starts at its share of them. Cards
 * and ranks both tend to follow the order of the sockets, so that share is near it. */
static void start_at_share(struct lp_path_pair *matches, int count, const struct lp_path_list *list)
{
    for (int i = 1; i < count; i++) {
        int place = i;
        while (place > 0 && matches[place - 1].at[LP_LOWER_RANK] > matches[i].at[LP_LOWER_RANK])
            place--;
        move_back(matches, i, place);
    }
    for (int first = list->place * count / list->sharers, i = first; i < count; i++)
        move_back(matches, i, i - first);
}

static uint8_t first_path(const struct lp_path_list *list)
{
    uint8_t path = 0;
    while (path + 1 < list->paths.count && list->excluded >> path & 1)
        path++;
    return path;
}

void lp_path_list_limit(struct lp_path_list *list, uint32_t open)
{
    int best = 1;
    while (best < list->paths.count && !list->paths.at[best].spare)
        best++;
    if (list->sharers == 1 || list->most >= best)
        return;
    uint32_t kept = open;
    for (int i = list->place * best / list->sharers; __builtin_popcount(kept) < list->most; i++)
        kept |= 1U << i % best;
    list->excluded = ~kept;
}

void lp_pairing_plan(struct lp_pairing *pairing)
{
    const struct lp_path_list *lower = &pairing->ends[LP_LOWER_RANK];
    const struct lp_path_list *higher = &pairing->ends[LP_HIGHER_RANK];
    struct lp_path_pair *pairs = pairing->candidates;
    /* If none can work, trying this one tells why. */
    pairs[0] = (struct lp_path_pair){{first_path(lower), first_path(higher)}};
    int count = LP_MAX(list_by_merit(pairing, pairs), 1);
    int matches = match(pairs, count);
    int best = 1;
    while (best < matches &&
           merit_of(pairing, pairs[best]) / NOT_SPARE == merit_of(pairing, pairs[0]) / NOT_SPARE)
        best++;
    start_at_share(pairs, best, lower);

    int asked = lower->asked && higher->asked ? LP_MIN(lower->asked, higher->asked)
                                              : LP_MAX(lower->asked, higher->asked);
    int share = (int)lp_divide_up((uint64_t)best, (uint64_t)lower->sharers);
    pairing->wanted = LP_MIN(asked ? asked : share, LP_MIN(lower->most, higher->most));
    pairing->parallel = asked ? matches : best;
    pairing->count = LP_MIN(count, matches + MOST_UNMATCHED_TRIES);
    pairing->rails = pairing->tried = 0;
}

const struct lp_path_pair *lp_pairing_next(const struct lp_pairing *pairing)
{
    int end = pairing->rails > 0 ? pairing->parallel : pairing->count;
    bool goes_on = pairing->rails < pairing->wanted && pairing->tried < end;
    return goes_on ? &pairing->candidates[pairing->tried] : NULL;
}

void lp_pairing_record(struct lp_pairing *pairing, bool worked)
{
    pairing->tried++;
    pairing->rails += worked;
}

bool lp_pairing_is_last_chance(const struct lp_pairing *pairing)
{
    return pairing->rails == 0 && pairing->tried + 1 == pairing->count;
}
