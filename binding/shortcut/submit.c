#include "submit.h"

#include <structmember.h>

#include "api/comm.h"
#include "call.h"
#include "package.h"
#include "request.h"

struct lp_package lp_package;

/* The base of lpcoll._handle.Handle, which sets `address`. */
struct handle {
    PyObject object;
    lpcoll_comm *comm;
};

/* submit's arguments: these two, and then the fields of a Call, by position or by name. */
enum { HANDLE, BLOCKING, FIELDS };

static PyObject *package_owner; /* holds what lp_package points to, as long as the process lasts */
static PyObject *handle_type;
static PyObject *field_names[LP_FIELDS]; /* interned, as keywords in source code are */

/* ---- Calls. Each of these returns NULL with no exception set if it has done nothing. ---- */

static lpcoll_result submit_without_gil(PyObject *handle, const struct lp_plain_call *call,
                                        lpcoll_request **request)
{
    PyThreadState *thread = PyEval_SaveThread();
    lpcoll_result result = lp_submit(((struct handle *)handle)->comm, &call->submission, request);
    PyEval_RestoreThread(thread);
    return result;
}

/* Whether the call has succeeded, and no signal handler has raised meanwhile. */
static bool check(lpcoll_result result)
{
    if (lp_all_is_well(result))
        return true;
    /* What the core refuses as it lies, such as an alltoall in place, may do with a copy. */
    if (result == LPCOLL_ERROR_ARGUMENT)
        return false;
    PyObject *none = PyObject_CallFunction(lp_package.check, "i", (int)result);
    Py_XDECREF(none);
    return none;
}

static PyObject *run(PyObject *handle, struct lp_plain_call *call)
{
    int sender = 0;
    call->submission.sender = &sender;
    lpcoll_result result = submit_without_gil(handle, call, NULL);
    call->submission.sender = NULL;
    if (!check(result) || !lp_release_finished())
        return NULL;
    return call->returned ? Py_NewRef(call->returned) : PyLong_FromLong(sender);
}

static PyObject *or_none(PyObject *object)
{
    return object ? object : Py_None;
}

static PyObject *start(PyObject *handle, struct lp_plain_call *call, PyObject *const *fields)
{
    if (!lp_release_finished())
        return NULL;
    PyObject *memory = PyTuple_Pack(4, or_none(fields[LP_X]), or_none(fields[LP_OUT]),
                                    or_none(call->input.owner), or_none(call->output.owner));
    if (!memory)
        return NULL;
    struct lp_py_request *request = lp_py_request_new(handle, fields[LP_KIND], call->returned);
    if (request) {
        call->submission.sender = &request->sender;
        lpcoll_result result = submit_without_gil(handle, call, &request->request);
        if (result == LPCOLL_SUCCESS)
            lp_py_request_hold(request, memory);
        if (!check(result))
            Py_CLEAR(request);
    }
    Py_DECREF(memory);
    return (PyObject *)request;
}

/* False if the arguments are not those of a Call. */
static bool read_fields(PyObject *const *arguments, Py_ssize_t count, PyObject *keywords,
                        PyObject *fields[LP_FIELDS])
{
    if (count <= FIELDS || count > FIELDS + LP_FIELDS ||
        !PyObject_TypeCheck(arguments[HANDLE], (PyTypeObject *)handle_type))
        return false;
    for (Py_ssize_t i = 0; i < LP_FIELDS; i++)
        fields[i] = FIELDS + i < count ? arguments[FIELDS + i] : NULL;
    for (Py_ssize_t i = 0; keywords && i < Py_SIZE(keywords); i++) {
        PyObject *name = PyTuple_GetItem(keywords, i);
        Py_ssize_t field = count - FIELDS;
        while (field < LP_FIELDS && field_names[field] != name)
            field++;
        if (field == LP_FIELDS)
            return false;
        fields[field] = arguments[count + i];
    }
    return true;
}

static PyObject *submit_plain(PyObject *const *arguments, Py_ssize_t count, PyObject *keywords)
{
    PyObject *fields[LP_FIELDS];
    if (!read_fields(arguments, count, keywords, fields))
        return NULL;
    PyObject *handle = arguments[HANDLE];
    PyObject *result = NULL;
    struct lp_plain_call call;
    if (lp_plain_call_read(&call, fields, &((struct handle *)handle)->comm->context))
        result = arguments[BLOCKING] == Py_True ? run(handle, &call) : start(handle, &call, fields);
    lp_plain_call_release(&call);
    return result;
}

/* ---- The function ---- */

/* PyObject_Vectorcall, which the limited API has only from 3.12 on. */
static PyObject *forward(PyObject *function, PyObject *const *arguments, Py_ssize_t count,
                         PyObject *keywords)
{
    PyObject *positional = PyTuple_New(count);
    PyObject *named = positional ? PyDict_New() : NULL;
    for (Py_ssize_t i = 0; positional && i < count; i++)
        PyTuple_SetItem(positional, i, Py_NewRef(arguments[i]));
    for (Py_ssize_t i = 0; named && keywords && i < Py_SIZE(keywords); i++) {
        if (PyDict_SetItem(named, PyTuple_GetItem(keywords, i), arguments[count + i]) != 0)
            Py_CLEAR(named);
    }
    PyObject *result = named ? PyObject_Call(function, positional, named) : NULL;
    Py_XDECREF(positional);
    Py_XDECREF(named);
    return result;
}

static PyObject *submit(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t count,
                        PyObject *keywords)
{
    PyObject *result = submit_plain(arguments, count, keywords);
    if (result || PyErr_Occurred())
        return result;
    return forward(lp_package.submit_any, arguments, count, keywords);
}

static bool learn_field_names(PyObject *names)
{
    if (!PyTuple_Check(names) || Py_SIZE(names) != LP_FIELDS) {
        PyErr_Format(PyExc_TypeError, "a Call must have %d fields", LP_FIELDS);
        return false;
    }
    for (int i = 0; i < LP_FIELDS; i++) {
        field_names[i] = Py_NewRef(PyTuple_GetItem(names, i));
        PyUnicode_InternInPlace(&field_names[i]);
    }
    return true;
}

static PyObject *make_submit(PyObject *module, PyObject *arguments, PyObject *keywords)
{
    static char *names[] = {"",           "submit_any",   "check", "interrupts",
                            "read_dtype", "read_tensor",  "sum",   "ndarray_type",
                            "codec_type", "request_type", NULL};
    PyObject *fields = NULL;
    struct lp_package given;
    if (!PyArg_ParseTupleAndKeywords(
            arguments, keywords, "O$OOO!OOOOOO", names, &fields, &given.submit_any, &given.check,
            &PyList_Type, &given.interrupts, &given.read_dtype, &given.read_tensor, &given.sum,
            &given.ndarray_type, &given.codec_type, &given.request_type) ||
        !learn_field_names(fields))
        return NULL;
    package_owner = PyDict_Copy(keywords);
    if (!package_owner)
        return NULL;
    lp_package = given;

    static PyMethodDef definition = {"submit", (PyCFunction)(void (*)(void))submit,
                                     METH_FASTCALL | METH_KEYWORDS, "See lpcoll._submit.Submit."};
    return PyCFunction_New(&definition, module);
}

static PyMemberDef handle_members[] = {
    {"address", T_ULONG, offsetof(struct handle, comm), 0, "That of its lpcoll_comm."},
    {0},
};

static PyType_Slot handle_slots[] = {{Py_tp_members, handle_members}, {0}};

static PyType_Spec handle_spec = {"_lpcoll.HandleBase", sizeof(struct handle), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, handle_slots};

static PyMethodDef functions[] = {
    {"make_submit", (PyCFunction)(void (*)(void))make_submit, METH_VARARGS | METH_KEYWORDS,
     "Return `submit`, given the names of a Call's fields and all of struct lp_package."},
    {0},
};

bool lp_add_submit(PyObject *module)
{
    handle_type = PyType_FromSpec(&handle_spec);
    return handle_type && PyModule_AddObjectRef(module, "HandleBase", handle_type) == 0 &&
           PyModule_AddFunctions(module, functions) == 0;
}
