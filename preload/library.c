#include "library.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "log.h"

#define ABI_OPEN_MPI "Open MPI"
#define ABI_STANDARD "the standard MPI ABI"
#define ABI_MPICH "MPICH"

#if defined(OPEN_MPI)
#define BUILT_FOR ABI_OPEN_MPI
#elif defined(MPI_ABI_VERSION)
#define BUILT_FOR ABI_STANDARD
#else /* as in loaded_abi, this stands for any other */
#define BUILT_FOR ABI_MPICH
#endif

#define REBUILD "build it for this program's MPI: make mpi-library MPICC=/path/to/mpicc"

static void *library; /* its handle, for dlsym */
static const char *library_path;

static struct {
    MPI_Datatype type;
    int parts;
} float_types[14];
static size_t float_type_count;

/* ---- Finding it ---- */

/* The loaded file that gives `path` this symbol, be it that file or one that it needs. */
static bool find_definition(const char *path, const char *symbol, Dl_info *definition)
{
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle)
        return false;
    void *address = dlsym(handle, symbol);
    dlclose(handle);
    return address && dladdr(address, definition);
}

static void find_library(void)
{
    static const char marker[] = "PMPI_Get_version"; /* one that this library does not replace */
    Dl_info definition;
    void *address = dlsym(RTLD_NEXT, marker);
    if (address && dladdr(address, &definition)) {
        library = RTLD_NEXT;
        library_path = definition.dli_fname;
        return;
    }
    /* Python loads mpi4py, and so MPI, outside the global scope. */
    for (const struct link_map *file = _r_debug.r_map; file; file = file->l_next) {
        if (find_definition(file->l_name, marker, &definition)) {
            library_path = definition.dli_fname;
            library = dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
            return;
        }
    }
    lp_say("liblpcoll-mpi.so got an MPI call, but the program has loaded no MPI library");
    exit(EXIT_FAILURE);
}

/* Handles have different types in each of these, so nothing could even be passed on. */
static const char *loaded_abi(void)
{
    int (*get_version)(int *, int *) = dlsym(library, "PMPI_Abi_get_version");
    int major = -1;
    int minor = -1;
    if (get_version && get_version(&major, &minor) == 0 && major > 0)
        return ABI_STANDARD;
    return dlsym(library, "ompi_mpi_comm_world") ? ABI_OPEN_MPI : ABI_MPICH;
}

static void *find_symbol(const char *name)
{
    void *address = dlsym(library, name);
    if (!address) {
        lp_say("liblpcoll-mpi.so needs %s, which %s lacks; " REBUILD, name, library_path);
        exit(EXIT_FAILURE);
    }
    return address;
}

/* ---- Binding to it ---- */

#ifdef OPEN_MPI
/* Open MPI's handles are addresses of variables, of which the executable may hold the copy. */
static void *find_variable(const char *name)
{
    void *address = dlsym(RTLD_DEFAULT, name);
    return address ? address : find_symbol(name);
}

#undef OMPI_PREDEFINED_GLOBAL
#define OMPI_PREDEFINED_GLOBAL(type, variable) ((type)find_variable(#variable))
#endif

static void add_float_type(MPI_Datatype type, int parts)
{
    if (type != MPI_DATATYPE_NULL) { /* as Fortran's are in an MPI without Fortran */
        float_types[float_type_count].type = type;
        float_types[float_type_count++].parts = parts;
    }
}

static void bind_handles(void)
{
    lp_mpi.comm_world = MPI_COMM_WORLD;
    lp_mpi.comm_self = MPI_COMM_SELF;
    lp_mpi.comm_null = MPI_COMM_NULL;
    lp_mpi.request_null = MPI_REQUEST_NULL;
    lp_mpi.errors_return = MPI_ERRORS_RETURN;
    lp_mpi.op_sum = MPI_SUM;
    lp_mpi.op_min = MPI_MIN;
    lp_mpi.op_max = MPI_MAX;
    lp_mpi.type_byte = MPI_BYTE;
    lp_mpi.type_int64 = MPI_INT64_T;
    lp_mpi.type_double = MPI_DOUBLE;

    add_float_type(MPI_FLOAT, 1);
    add_float_type(MPI_DOUBLE, 1);
    add_float_type(MPI_REAL, 1);
    add_float_type(MPI_DOUBLE_PRECISION, 1);
    add_float_type(MPI_C_FLOAT_COMPLEX, 2);
    add_float_type(MPI_C_DOUBLE_COMPLEX, 2);
    add_float_type(MPI_CXX_FLOAT_COMPLEX, 2);
    add_float_type(MPI_CXX_DOUBLE_COMPLEX, 2);
    add_float_type(MPI_COMPLEX, 2);
    add_float_type(MPI_DOUBLE_COMPLEX, 2);
#if defined(MPI_REAL4) && defined(MPI_REAL8) && defined(MPI_COMPLEX8) && defined(MPI_COMPLEX16)
    add_float_type(MPI_REAL4, 1);
    add_float_type(MPI_REAL8, 1);
    add_float_type(MPI_COMPLEX8, 2);
    add_float_type(MPI_COMPLEX16, 2);
#endif
}

#define BIND(name, ...) lp_mpi.name = find_symbol("PMPI_" #name);

static void bind_all(void)
{
    find_library();
    if (strcmp(loaded_abi(), BUILT_FOR) != 0) {
        lp_say("liblpcoll-mpi.so was built for " BUILT_FOR
               ", but this program uses %s (%s); " REBUILD,
               loaded_abi(), library_path);
        exit(EXIT_FAILURE);
    }
    bind_handles();
    LP_HELPER_FUNCTIONS(BIND)
    LP_REPLACED_FUNCTIONS(BIND)
}

/* Any call may be the first, since a program with sessions needs no MPI_Init. These stand in until
 * then, so that later calls check nothing. */
static pthread_once_t bound = PTHREAD_ONCE_INIT;

#define FIRST_CALL(name, parameters, arguments, ...)                                               \
    static int first_##name parameters                                                             \
    {                                                                                              \
        pthread_once(&bound, bind_all);                                                            \
        return lp_mpi.name arguments;                                                              \
    }
LP_REPLACED_FUNCTIONS(FIRST_CALL)

#define UNBOUND(name, ...) .name = first_##name,
struct lp_mpi lp_mpi = {LP_REPLACED_FUNCTIONS(UNBOUND)};

/* ---- Asking about it ---- */

int lp_mpi_float_parts(MPI_Datatype type)
{
    for (size_t i = 0; i < float_type_count; i++) {
        if (float_types[i].type == type)
            return float_types[i].parts;
    }
    return 0;
}

static bool defines_fortran_functions(const void *address)
{
    static const char *const manglings[] = {"pmpi_init_", "pmpi_init", "pmpi_init__", "PMPI_INIT"};
    Dl_info file;
    Dl_info definition;
    if (!dladdr(address, &file))
        return false;
    for (size_t i = 0; i < LP_LENGTH(manglings); i++) {
        if (find_definition(file.dli_fname, manglings[i], &definition))
            return definition.dli_fbase == file.dli_fbase;
    }
    return false;
}

bool lp_mpi_is_fortran_binding(const void *address)
{
    /* The answer takes longer than many a sum. Each entry is an address, and its answer below. */
    static _Atomic uintptr_t cache[61];
    uintptr_t key = (uintptr_t)address;
    uintptr_t entry = cache[key % LP_LENGTH(cache)];
    if (entry >> 1 != key) {
        entry = key << 1 | defines_fortran_functions(address);
        cache[key % LP_LENGTH(cache)] = entry;
    }
    return entry & 1;
}
