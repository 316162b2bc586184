/* The functions of a library that is opened at run time. */
#ifndef LP_BASE_SYMBOLS_H
#define LP_BASE_SYMBOLS_H

#include <dlfcn.h>
#include <string.h>

struct lp_symbol {
    const char *name;
    void *member; /* the function pointer that gets its address */
};

/* Returns the name of the first that the library lacks, or NULL. */
static inline const char *lp_symbols_bind(void *library, const struct lp_symbol *symbols,
                                          size_t count)
{
    for (size_t i = 0; i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return symbols[i].name;
        memcpy(symbols[i].member, &address, sizeof address);
    }
    return NULL;
}

#endif
