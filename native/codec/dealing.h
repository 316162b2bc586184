/* Dealing: the order in which an array's values are cut into tiles, under a codec whose tiles each
 * have a budget of bits. Every tile gets runs from all over the array, so that all hold about the
 * same mix of large and small values, and equal budgets act like one for the whole array.
 *
 * docs/payload-format.md specifies the order. Processors and GPUs both follow this file. */
#ifndef LP_CODEC_DEALING_H
#define LP_CODEC_DEALING_H

#include "codec/codec.h"
#include "codec/kernels/float_bits.h"

enum { LP_MOST_TILE_RUNS = LP_TILE_RUNS + 1 }; /* a shard's edge may cut one */

/* A shorter tile has no quiet run to take bits from, and one large run in it would make most of the
 * array's error. So none is dealt, and shards avoid cutting one off. */
enum { LP_SHORTEST_DEALT_TILE = 2 * LP_RUN_VALUES };

/* Where a tile's values lie in their array. */
struct lp_dealing {
    uint64_t runs;  /* those of the array that are dealt; 0 if none is */
    uint64_t first; /* the position of the tile's first value, in the dealt order */
};

static inline struct lp_dealing lp_dealing_for(const struct lp_codec *codec, uint64_t array_values,
                                               uint64_t first)
{
    bool is_dealt = codec->deals && array_values > LP_TILE_VALUES;
    uint64_t last_tile = array_values % LP_TILE_VALUES;
    uint64_t staying = last_tile < LP_SHORTEST_DEALT_TILE ? last_tile : 0;
    return (struct lp_dealing){is_dealt ? (array_values - staying) / LP_RUN_VALUES : 0, first};
}

/* Even places in the dealt order take the first half of an array's runs and odd ones the second,
 * and so on within each half, down to LP_TILE_RUNS parts. Thus a tile that is cut short is a fair
 * sample too. This is how far the half of the places with `bit` set starts after that of the
 * others. */
LP_INLINE uint64_t lp_first_half(uint64_t runs, uint64_t place, uint64_t bit)
{
    return (runs - place % bit + 2 * bit - 1) / (2 * bit);
}

/* Each part starts at another of its runs, or a tile could lie in a few columns of a matrix. */
LP_INLINE uint64_t lp_run_in_part(uint64_t runs, uint64_t place)
{
    uint64_t part = place % LP_TILE_RUNS, skew_bits = 0;
    UNROLLED for (uint64_t bit = 1; bit < LP_TILE_RUNS; bit *= 2)
    {
        skew_bits |= 2 * bit <= runs / LP_TILE_RUNS ? bit : 0;
    }
    uint64_t length = lp_divide_up(runs - part, LP_TILE_RUNS);
    uint64_t run = place / LP_TILE_RUNS + (part & skew_bits);
    return run < length ? run : run - length;
}

/* Which of an array's `runs` has that place in the dealt order. What follows them stays. */
LP_INLINE uint64_t lp_dealt_run(uint64_t runs, uint64_t place)
{
    if (place >= runs)
        return place;
    uint64_t start = 0;
    UNROLLED for (uint64_t bit = 1; bit < LP_TILE_RUNS; bit *= 2)
    {
        start += lp_first_half(runs, place, bit) * (place / bit % 2);
    }
    return start + lp_run_in_part(runs, place);
}

/* Values that are neighbours both in their array and in the dealt order. */
struct lp_dealt_values {
    uint64_t in_array, in_tile, count;
};

/* How many of those make up a tile of `count` values. */
LP_INLINE size_t lp_dealing_run_count(struct lp_dealing dealing, size_t count)
{
    return dealing.runs ? lp_divide_up(dealing.first % LP_RUN_VALUES + count, LP_RUN_VALUES) : 1;
}

static inline struct lp_dealt_values lp_dealing_run(struct lp_dealing dealing, size_t count,
                                                    size_t index)
{
    if (!dealing.runs)
        return (struct lp_dealt_values){dealing.first, 0, count};
    uint64_t place = dealing.first / LP_RUN_VALUES + index;
    uint64_t begin = LP_MAX(place * LP_RUN_VALUES, dealing.first);
    uint64_t end = LP_MIN((place + 1) * LP_RUN_VALUES, dealing.first + count);
    uint64_t in_array = lp_dealt_run(dealing.runs, place) * LP_RUN_VALUES + begin % LP_RUN_VALUES;
    return (struct lp_dealt_values){in_array, begin - dealing.first, end - begin};
}

/* The addresses of a tile's runs, and then of those that follow each of them, which mostly are the
 * next tile's. Unless the tile is whole, they are only good as a hint. */
struct lp_run_table {
    const void *at[2 * LP_TILE_RUNS];
};

void lp_dealing_find_runs(struct lp_dealing dealing, const void *array, size_t value_bytes,
                          struct lp_run_table *runs);

/* The codec can work on a dealt tile where it lies, through lp_tile.runs, which saves a copy. */
static inline bool lp_codec_takes_runs(const struct lp_codec *codec, struct lp_dealing dealing,
                                       size_t count, lpcoll_dtype value)
{
    return dealing.runs && dealing.first % LP_RUN_VALUES == 0 && count == LP_TILE_VALUES &&
           value == LPCOLL_FLOAT32 && !codec->refine;
}

/* Lends the codec the tile in `array`, which lp_codec_takes_runs must allow. Or else has it
 * prefetch the next tile there, which it cannot find from a copy. `runs` must last as long as
 * `tile`. */
static inline void lp_tile_point_at(struct lp_tile *tile, struct lp_dealing dealing,
                                    const void *array, size_t value_bytes, bool is_lent,
                                    struct lp_run_table *runs)
{
    lp_dealing_find_runs(dealing, array, value_bytes, runs);
    tile->runs = is_lent ? runs->at : NULL;
    tile->upcoming = is_lent ? NULL : runs->at + LP_TILE_RUNS;
}

/* These copy a tile of `count` values out of its array and into it, and convert as lp_convert. */
void lp_dealing_gather(struct lp_dealing dealing, size_t count, lpcoll_dtype from,
                       const void *array, lpcoll_dtype to, void *tile);
void lp_dealing_scatter(struct lp_dealing dealing, size_t count, lpcoll_dtype from,
                        const void *tile, lpcoll_dtype to, void *array);

#endif
