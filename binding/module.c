/* The extension module: what cffi generates, and what shortcut/ adds by hand. */
#include <Python.h>

#include "module.h"
#include "shortcut/request.h"
#include "shortcut/submit.h"

/* CMakeLists.txt gives this name to cffi's PyInit__lpcoll. */
PyObject *lp_init_cffi_module(void);

void lp_free_comm_slot(lpcoll_comm **slot)
{
    lpcoll_comm_destroy(*slot);
}

void lp_free_exchanger_slot(struct lp_exchanger **slot)
{
    lp_exchanger_free(*slot);
}

void lp_free_plan_slot(struct lp_plan **slot)
{
    lp_plan_free(*slot);
}

void lp_free_exchange_slot(struct lp_exchange **slot)
{
    lp_exchange_free(*slot);
}

PyMODINIT_FUNC PyInit__lpcoll(void);

PyMODINIT_FUNC PyInit__lpcoll(void)
{
    PyObject *module = lp_init_cffi_module();
    if (module && !(lp_add_submit(module) && lp_add_requests(module)))
        Py_CLEAR(module);
    return module;
}
