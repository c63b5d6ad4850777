/* Reads threads' stacks: without the GIL for samples, and with it where the moment is no matter.
 *
 * _stacks.pyi documents it, and stacks_twin.py has in Python the part that needs no C.
 */
#include <Python.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <time.h>
#include <unistd.h>

#define MAX_DEPTH 200

static PyObject *back_name, *lasti_name, *globals_name, *constants_name;

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

#include "lasting.h"

#include "peek.h"
#include "tags.h"

#include "frames.h"

#include "codes.h"
#include "thread_list.h"

#include "sampler.h"

/* From Linux 6.6, a thread that wakes waits for the running one's time slice to end, or for it to
 * block: just where it would then be sampled. From 6.12, a shorter slice of our own goes first. */
static PyObject *wake_promptly(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } settings = {sizeof settings, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100000, 0, 0};
    prctl(PR_SET_TIMERSLACK, 1); /* or we would wake together with a sleep of the script's */
    pthread_setname_np(pthread_self(), "stepwatch-stack");
    if (sched_getscheduler(0) == SCHED_OTHER)
        syscall(SYS_sched_setattr, 0, &settings, 0);
    Py_RETURN_NONE;
}

static int remember_code(PyObject *codes, PyObject *code, PyObject *frame)
{
    PyObject *key = PyLong_FromVoidPtr(code), *globals = NULL, *both = NULL;
    int known = key ? PyDict_Contains(codes, key) : -1;
    if (known == 0) {
        PyObject *all = PyObject_GetAttr(frame, globals_name);
        globals = all ? lasting_globals(all) : NULL;
        Py_XDECREF(all);
        both = globals ? PyTuple_Pack(2, code, globals) : NULL;
        known = both ? PyDict_SetItem(codes, key, both) : -1;
    }
    Py_XDECREF(key);
    Py_XDECREF(globals);
    Py_XDECREF(both);
    return known;
}

static PyObject *pack_stack(PyObject *frame, PyObject *codes)
{
    int64_t words[2 * MAX_DEPTH];
    int count = 0;
    Py_INCREF(frame);
    while (frame && frame != Py_None && count < 2 * MAX_DEPTH) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        int failed = remember_code(codes, code, frame) < 0;
        PyObject *lasti = failed ? NULL : PyObject_GetAttr(frame, lasti_name);
        words[count++] = (intptr_t)code;
        words[count++] = lasti ? PyLong_AsLong(lasti) : 0;
        PyObject *caller = lasti ? PyObject_GetAttr(frame, back_name) : NULL;
        Py_DECREF(code);
        Py_XDECREF(lasti);
        Py_DECREF(frame);
        frame = caller;
    }
    if (!frame)
        return NULL;
    Py_DECREF(frame);
    return PyBytes_FromStringAndSize((char *)words, count * sizeof *words);
}

static PyObject *read_stacks(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *codes, *skipped, *current_frames = PySys_GetObject("_current_frames");
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &codes, &PySet_Type, &skipped))
        return NULL;
    if (!current_frames)
        return PyErr_Format(PyExc_RuntimeError, "sys._current_frames is missing");
    /* A collection in here could deadlock on the interpreter's list of threads. */
    int was_enabled = PyGC_Disable();
    PyObject *stacks = PyObject_CallNoArgs(current_frames), *ident, *frame;
    for (Py_ssize_t at = 0; stacks && PyDict_Next(stacks, &at, &ident, &frame);) {
        int is_skipped = PySet_Contains(skipped, ident) == 1;
        PyObject *packed = is_skipped ? Py_NewRef(Py_None) : pack_stack(frame, codes);
        if (!packed || PyDict_SetItem(stacks, ident, packed) < 0)
            Py_CLEAR(stacks);
        Py_XDECREF(packed);
    }
    if (was_enabled)
        PyGC_Enable();
    return stacks;
}

static PyMethodDef functions[] = {
    {"wake_promptly", wake_promptly, METH_NOARGS, NULL},
    {"read_stacks", read_stacks, METH_VARARGS, NULL},
    {"globals_at", globals_at, METH_O, NULL},
    {"code_of", code_of, METH_VARARGS, NULL},
    {"code_under", code_under, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record.native._stacks", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__stacks(void)
{
    PyObject *module = NULL, *type = NULL;
    gil_holder = dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
    newest_thread = dlsym(RTLD_DEFAULT, "PyInterpreterState_ThreadHead");
    pthread_atfork(NULL, NULL, forget_lasting_after_fork);
    int ready = (back_name = PyUnicode_InternFromString("f_back")) &&
                (lasti_name = PyUnicode_InternFromString("f_lasti")) &&
                (globals_name = PyUnicode_InternFromString("f_globals")) &&
                (constants_name = PyUnicode_InternFromString("co_consts")) && prepare_codes() &&
                (module = PyModule_Create(&definition)) &&
                (type = PyType_FromSpec(&sampler_spec)) &&
                PyModule_AddType(module, (PyTypeObject *)type) == 0;
    Py_XDECREF(type);
    if (!ready)
        Py_CLEAR(module);
    return module;
}
