/* A binomial tree with rank 0 at its root. All its edges are control links. */
#ifndef LP_CONTROL_TREE_H
#define LP_CONTROL_TREE_H

#include "base/error.h"
#include "base/util.h"

static inline int lp_tree_parent(int rank)
{
    return rank == 0 ? LP_NO_RANK : rank & (rank - 1);
}

/* The rank and those below it follow each other. */
static inline int lp_tree_subtree_size(int rank, int size)
{
    return rank == 0 ? size : LP_MIN(rank - lp_tree_parent(rank), size - rank);
}

#endif
