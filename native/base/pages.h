#ifndef LP_BASE_PAGES_H
#define LP_BASE_PAGES_H

#include <stddef.h>

/* A hint for fresh memory that will be filled from its start. Faults on small pages take longer
 * than most codecs do. */
void lp_prefer_huge_pages(void *memory, size_t bytes);

#endif
