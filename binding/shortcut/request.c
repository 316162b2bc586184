#include "request.h"

#include <structmember.h>

#include "api/queue.h"
#include "package.h"

/* It holds a reference to each. Like all of this file, it needs the GIL. */
static TAILQ_HEAD(, lp_py_request) unfinished = TAILQ_HEAD_INITIALIZER(unfinished);

/* Unlike lpcoll_request_test, this does not try to move the call on. */
static bool is_pending(const lpcoll_request *request)
{
    return request && request->result == LPCOLL_PENDING;
}

static lpcoll_result ask(lpcoll_request *request, lpcoll_result (*test_or_wait)(lpcoll_request *))
{
    PyThreadState *thread = is_pending(request) ? PyEval_SaveThread() : NULL;
    lpcoll_result result = test_or_wait(request);
    if (thread)
        PyEval_RestoreThread(thread);
    return result;
}

/* ---- The list ---- */

void lp_py_request_hold(struct lp_py_request *request, PyObject *memory)
{
    request->memory = Py_NewRef(memory);
    Py_INCREF(&request->object);
    TAILQ_INSERT_TAIL(&unfinished, request, link);
}

static void release(struct lp_py_request *request)
{
    if (request->memory) {
        TAILQ_REMOVE(&unfinished, request, link);
        Py_CLEAR(request->memory);
        Py_DECREF(&request->object);
    }
}

/* Leaves a request to Python, which has errors to raise, or results to deliver. */
static PyObject *call_method(struct lp_py_request *request, const char *name, lpcoll_result result)
{
    Py_INCREF(&request->object); /* for when it leaves the list */
    PyObject *returned = PyObject_CallMethod(&request->object, name, "i", (int)result);
    Py_DECREF(&request->object);
    return returned;
}

static bool settle(struct lp_py_request *request)
{
    lpcoll_result result = lpcoll_request_test(request->request);
    if (request->is_plain && result == LPCOLL_SUCCESS) {
        release(request);
        return true;
    }
    PyObject *none = call_method(request, "_settle", result);
    Py_XDECREF(none);
    return none;
}

bool lp_release_finished(void)
{
    enum { AT_A_TIME = 2 }; /* which keeps up with the new ones */
    for (int i = 0; i < AT_A_TIME && !TAILQ_EMPTY(&unfinished); i++) {
        struct lp_py_request *request = TAILQ_FIRST(&unfinished);
        TAILQ_REMOVE(&unfinished, request, link);
        TAILQ_INSERT_TAIL(&unfinished, request, link);
        if (!is_pending(request->request) && !settle(request))
            return false;
    }
    return true;
}

static PyObject *release_finished(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    return lp_release_finished() ? Py_NewRef(Py_None) : NULL;
}

static PyObject *unfinished_requests(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments))
{
    PyObject *list = PyList_New(0);
    for (struct lp_py_request *request = TAILQ_FIRST(&unfinished); list && request;
         request = TAILQ_NEXT(request, link)) {
        if (PyList_Append(list, &request->object) != 0)
            Py_CLEAR(list);
    }
    return list;
}

/* ---- A request's life ---- */

static struct lp_py_request *request_of(PyObject *self)
{
    return (struct lp_py_request *)self;
}

struct lp_py_request *lp_py_request_new(PyObject *handle, PyObject *kind, PyObject *returned)
{
    struct lp_py_request *request =
        request_of(PyType_GenericAlloc((PyTypeObject *)lp_package.request_type, 0));
    if (request) {
        request->is_plain = true;
        request->handle = Py_NewRef(handle);
        request->kind = Py_NewRef(kind);
        request->returned = Py_XNewRef(returned);
    }
    return request;
}

static int traverse(PyObject *self, visitproc visit, void *arg)
{
    const struct lp_py_request *request = request_of(self);
    PyObject *held[] = {(PyObject *)Py_TYPE(self), request->handle, request->kind,
                        request->returned, request->memory};
    for (size_t i = 0; i < sizeof held / sizeof(PyObject *); i++)
        Py_VISIT(held[i]);
    return 0;
}

/* Only a request that has left the list can be garbage. */
static int clear(PyObject *self)
{
    struct lp_py_request *request = request_of(self);
    Py_CLEAR(request->returned);
    Py_CLEAR(request->kind);
    Py_CLEAR(request->handle);
    return 0;
}

static void deallocate(PyObject *self)
{
    PyObject *type = (PyObject *)Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    lpcoll_request *request = request_of(self)->request;
    if (is_pending(request)) /* only if Python ran out of memory before it could hold it */
        ask(request, lpcoll_request_wait);
    lpcoll_request_free(request);
    clear(self);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* ---- Its methods ---- */

static PyObject *get_returned(PyObject *self, void *Py_UNUSED(closure))
{
    const struct lp_py_request *request = request_of(self);
    return request->returned ? Py_NewRef(request->returned) : PyLong_FromLong(request->sender);
}

static PyObject *test_method(PyObject *self, PyObject *Py_UNUSED(arguments))
{
    return PyLong_FromLong(ask(request_of(self)->request, lpcoll_request_test));
}

static PyObject *wait_method(PyObject *self, PyObject *Py_UNUSED(arguments))
{
    struct lp_py_request *request = request_of(self);
    lpcoll_result result = ask(request->request, lpcoll_request_wait);
    if (!request->is_plain || !lp_all_is_well(result))
        return call_method(request, "_conclude", result);
    release(request);
    return get_returned(self, NULL);
}

static PyObject *hold_method(PyObject *self, PyObject *memory)
{
    if (!request_of(self)->memory)
        lp_py_request_hold(request_of(self), memory);
    return Py_NewRef(Py_None);
}

static PyObject *release_method(PyObject *self, PyObject *Py_UNUSED(arguments))
{
    release(request_of(self));
    return Py_NewRef(Py_None);
}

static int set_returned(PyObject *self, PyObject *value, void *Py_UNUSED(closure))
{
    PyObject *earlier = request_of(self)->returned;
    request_of(self)->returned = Py_XNewRef(value);
    Py_XDECREF(earlier);
    return 0;
}

static PyObject *get_slot_address(PyObject *self, void *Py_UNUSED(closure))
{
    return PyLong_FromVoidPtr((void *)&request_of(self)->request);
}

static PyMethodDef methods[] = {
    {"_test", test_method, METH_NOARGS, "Return what lpcoll_request_test does."},
    {"_wait", wait_method, METH_NOARGS,
     "Wait, and return the result, through `_conclude` if need be."},
    {"_hold", hold_method, METH_O,
     "Join the unfinished requests, with the memory that the core uses."},
    {"_release", release_method, METH_NOARGS,
     "Leave the unfinished requests, if it is among them."},
    {0},
};

static PyMemberDef members[] = {
    {"_handle", T_OBJECT_EX, offsetof(struct lp_py_request, handle), 0, NULL},
    {"_kind", T_OBJECT_EX, offsetof(struct lp_py_request, kind), 0, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"_returned", get_returned, set_returned, "The result of the call, once it has ended.", NULL},
    {"_slot_address", get_slot_address, NULL, "That of its lpcoll_request *.", NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_traverse, traverse},
    {Py_tp_clear, clear},
    {Py_tp_dealloc, deallocate},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {Py_tp_getset, properties},
    {0},
};

static PyType_Spec spec = {"_lpcoll.RequestBase", sizeof(struct lp_py_request), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};

static PyMethodDef functions[] = {
    {"release_finished", release_finished, METH_NOARGS,
     "Settle a few of the requests that have ended with nobody asking."},
    {"unfinished_requests", unfinished_requests, METH_NOARGS,
     "Return the requests that have not been settled."},
    {0},
};

bool lp_add_requests(PyObject *module)
{
    PyObject *type = PyType_FromSpec(&spec);
    bool added = type && PyModule_AddObjectRef(module, "RequestBase", type) == 0;
    Py_XDECREF(type);
    return added && PyModule_AddFunctions(module, functions) == 0;
}
