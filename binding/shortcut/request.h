/* The base of lpcoll.Request, and the list of the requests that are unfinished. */
#ifndef LP_SHORTCUT_REQUEST_H
#define LP_SHORTCUT_REQUEST_H

#include <Python.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "lpcoll.h"

struct lp_py_request {
    PyObject object;
    lpcoll_request *request; /* NULL until the core has taken the call */
    bool is_plain;           /* the shortcut made it, so it has nothing to deliver */
    int sender;
    PyObject *handle, *kind;
    PyObject *returned; /* NULL for a recv, which returns `sender` */
    PyObject *memory;   /* what the core uses; not NULL just while the request is in the list */
    TAILQ_ENTRY(lp_py_request) link;
};

/* Adds RequestBase, unfinished_requests and release_finished. */
bool lp_add_requests(PyObject *module);

/* An lpcoll.Request; NULL with an exception set. */
struct lp_py_request *lp_py_request_new(PyObject *handle, PyObject *kind, PyObject *returned);

/* Keeps both alive, whether or not the caller does, until the call has ended and is settled. So the
 * core never has to wait in order to free a request. */
void lp_py_request_hold(struct lp_py_request *request, PyObject *memory);

/* Settles requests that have ended with nobody asking. False with an exception set. */
bool lp_release_finished(void);

#endif
