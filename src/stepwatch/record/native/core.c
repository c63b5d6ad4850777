/* The hot path: span statistics, and a log of timed events.
 *
 * twin.py is the same in Python, and _core.pyi documents both. The GIL guards all state.
 * The parts are compiled as one unit, so that calls between them are inlined.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define FAST(function) (PyCFunction)(void (*)(void))function

/* A step pushes our code out of the processor's caches, so each line of it that a hook passes is
 * paid for again. What a steady loop does not run is kept apart. */
#ifdef __GNUC__
#define RARE __attribute__((cold, noinline))
#else
#define RARE
#endif

#include "hooks.h"

#include "clock.h"
#include "collections.h"
#include "tags.h"

#include "threads.h"

#include "counter.h"
#include "patience.h"

#include "events.h"
#include "spans.h"

#include "columns.h"
#include "probes.h"

static PyObject *now_ns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLongLong(now());
}

static PyObject *set_hook(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    PyObject *hook;
    if (!PyArg_ParseTuple(args, "sO", &name, &hook))
        return NULL;
    for (int i = 0; i < HOOK_COUNT; i++)
        if (strcmp(name, hook_names[i]) == 0) {
            PyObject *old = hooks[i];
            hooks[i] = hook == Py_None ? NULL : Py_NewRef(hook);
            Py_XDECREF(old);
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_KeyError, "%s", name);
}

static PyObject *set_codes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int optimizer, gc, backward;
    if (!PyArg_ParseTuple(args, "iii", &optimizer, &gc, &backward) || !check_code(optimizer) ||
        !check_code(gc))
        return NULL;
    optimizer_code = optimizer;
    gc_code = gc;
    backward_code = backward;
    Py_RETURN_NONE;
}

static PyObject *watch_edges(PyObject *Py_UNUSED(module), PyObject *codes)
{
    uint64_t mask = PyLong_AsUnsignedLongLong(codes);
    if (PyErr_Occurred())
        return NULL;
    edge_codes = mask;
    Py_RETURN_NONE;
}

static PyObject *ignore_until_awake(PyObject *Py_UNUSED(module), PyObject *codes)
{
    uint64_t mask = PyLong_AsUnsignedLongLong(codes);
    if (PyErr_Occurred())
        return NULL;
    ignored_codes = mask;
    Py_RETURN_NONE;
}

static PyObject *thread_number(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    Thread *thread = this_thread();
    return thread ? PyLong_FromLong(thread->number) : PyErr_NoMemory();
}

static PyObject *thread_tags(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    /* A collection could run other threads, and one might end and leave the list. */
    int was_enabled = PyGC_Disable();
    PyObject *tags = PyDict_New();
    for (Thread *thread = threads; tags && thread; thread = thread->next) {
        PyObject *name = thread->depth ? thread->stack[thread->depth - 1].span->name : Py_None;
        PyObject *ident = PyLong_FromUnsignedLong(thread->ident);
        PyObject *tag = Py_BuildValue("iO", thread->number, name);
        if (!ident || !tag || PyDict_SetItem(tags, ident, tag) < 0)
            Py_CLEAR(tags);
        Py_XDECREF(ident);
        Py_XDECREF(tag);
    }
    if (was_enabled)
        PyGC_Enable();
    return tags;
}

static PyObject *start(PyObject *module, PyObject *Py_UNUSED(unused))
{
    for (Thread *thread = threads; thread; thread = thread->next) {
        drop_open_spans(thread);
        thread->inside = 0;
        thread->counter = (Counter){0};
    }
    PyObject *stale = drain_spans(module, NULL);
    if (!stale)
        return NULL;
    Py_DECREF(stale);
    drop_calls(calls, call_count);
    log_length = lost_events = call_count = shortest_call_ns = 0;
    unfinished = 0;
    all_stepped = chosen_stepped = latest_stepped = (Stepped){0};
    awake = ignored_codes = 0;
    memset(&patience, 0, sizeof patience); /* its thread does not come along with a fork */
    recording = 1;
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    recording = 0;
    int64_t time = now();
    for (Thread *thread = threads; thread; thread = thread->next)
        while (thread->depth > 0)
            close_span(thread, thread->depth - 1, time);
    Py_RETURN_NONE;
}

static PyObject *is_recording(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(recording);
}

static PyObject *is_awake(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(recording && awake);
}

static PyMethodDef functions[] = {
    {"span", FAST(span), METH_FASTCALL | METH_KEYWORDS,
     "span(name, *, sync=False)\n--\n\n"
     "Time a block (`with span(name):`) or a function (`@span(name)`).\n\n"
     "With `sync=True`, wait for the device at both ends."},
    {"drain_spans", drain_spans, METH_NOARGS, NULL},
    {"span_names", span_names, METH_NOARGS, NULL},
    {"drain_calls", drain_calls, METH_O, NULL},
    {"mark", FAST(mark), METH_FASTCALL, NULL},
    {"mark_for", mark_for, METH_VARARGS, NULL},
    {"drain_events", drain_events, METH_NOARGS, NULL},
    {"all_concern", all_concern, METH_VARARGS, NULL},
    {"find_runs", find_runs, METH_VARARGS, NULL},
    {"repeat_rows", repeat_rows, METH_VARARGS, NULL},
    {"longest_rows", longest_rows, METH_VARARGS, NULL},
    {"before_optimizer", FAST(before_optimizer), METH_FASTCALL, NULL},
    {"after_optimizer", FAST(after_optimizer), METH_FASTCALL, NULL},
    {"on_gc", on_gc, METH_VARARGS, NULL},
    {"on_dropped", on_dropped, METH_VARARGS, NULL},
    {"run_as_own", run_as_own, METH_O, NULL},
    {"idle", idle, METH_VARARGS, NULL},
    {"with_usual_thresholds", with_usual_thresholds, METH_VARARGS, NULL},
    {"collect_soon", collect_soon, METH_NOARGS, NULL},
    {"is_any_at_work", is_any_at_work, METH_NOARGS, NULL},
    {"forget_own_threads", forget_own_threads, METH_NOARGS, NULL},
    {"be_patient", be_patient, METH_O, NULL},
    {"make_way", make_way, METH_NOARGS, NULL},
    {"now_ns", now_ns, METH_NOARGS, NULL},
    {"set_hook", set_hook, METH_VARARGS, NULL},
    {"set_codes", set_codes, METH_VARARGS, NULL},
    {"watch_edges", watch_edges, METH_O, NULL},
    {"ignore_until_awake", ignore_until_awake, METH_O, NULL},
    {"set_rules", set_rules, METH_O, NULL},
    {"get_counts", get_counts, METH_NOARGS, NULL},
    {"set_alarm", set_alarm, METH_O, NULL},
    {"call_soon", call_soon, METH_NOARGS, NULL},
    {"skip_measuring", skip_measuring, METH_VARARGS, NULL},
    {"choose_environment", choose_environment, METH_NOARGS, NULL},
    {"get_environment_counts", get_environment_counts, METH_NOARGS, NULL},
    {"thread_number", thread_number, METH_NOARGS, NULL},
    {"thread_tags", thread_tags, METH_NOARGS, NULL},
    {"start", start, METH_NOARGS, NULL},
    {"stop", stop, METH_NOARGS, NULL},
    {"is_recording", is_recording, METH_NOARGS, NULL},
    {"is_awake", is_awake, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record.native._core", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

static int add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = NULL, *capsule = PyCapsule_New(&tags, TAGS_CAPSULE, NULL);
    int ready = capsule && (span_cache = PyDict_New()) && (busy_spans = PyList_New(0)) &&
                (shape_name = PyUnicode_InternFromString("shape")) &&
                (is_cpu_name = PyUnicode_InternFromString("is_cpu")) &&
                (generation_name = PyUnicode_InternFromString("generation")) &&
                (module = PyModule_Create(&definition)) && prepare_collections(module) == 0 &&
                PyModule_AddObjectRef(module, "span_cache", span_cache) == 0 &&
                PyModule_AddObjectRef(module, "tags", capsule) == 0 &&
                add_type(module, &span_spec) == 0 && bind_span_methods_once(module) == 0 &&
                add_probe_types(module) == 0;
    Py_XDECREF(capsule);
    if (!ready)
        Py_CLEAR(module);
    return module;
}
