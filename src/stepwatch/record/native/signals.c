/* Sees SIGINT and SIGTERM without changing what they do. _signals.pyi documents the functions.
 *
 * A Python handler would not do: it never runs while the main thread is in native code, and
 * frameworks call whatever handler they find. This one is invisible to `signal.getsignal`.
 */
#include <Python.h>
#include <errno.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include "frozen.h"

#define TICK_NS 500000000
#define GRACE_TICKS 4

typedef struct {
    struct sigaction previous;
    int is_installed; /* perhaps under another native handler, which calls it in turn */
    timer_t timer;
} Watch;

static Watch watches[2];
static pid_t timers_owner, delaying_process; /* neither survives a fork */
static volatile sig_atomic_t seen_signal, fatal_signal, ticks_dying, is_parked;

static Watch *watch_of(int number)
{
    return &watches[number == SIGTERM];
}

static void die_of(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

/* Stops the script where it is, and leaves the GIL to the thread that writes the last records. */
static int park(void *Py_UNUSED(unused))
{
    is_parked = 1;
    PyEval_SaveThread();
    for (;;)
        pause();
    return 0;
}

static void die_as_planned(int Py_UNUSED(number))
{
    die_of(fatal_signal);
}

/* Native code may be holding the GIL. Taking it away is not safe, but the process is ending, and
 * a crash or the last tick ends it the same way. */
static void park_by_force(void)
{
    is_parked = 1;
    signal(SIGSEGV, die_as_planned);
    signal(SIGBUS, die_as_planned);
    signal(SIGABRT, die_as_planned);
    PyGILState_Ensure();
    park(NULL);
}

static void handle(int number, siginfo_t *info, void *context)
{
    Watch *watch = watch_of(number);
    int saved_errno = errno;
    seen_signal = number;
    if (watch->previous.sa_handler != SIG_DFL) {
        if (watch->previous.sa_flags & SA_SIGINFO)
            watch->previous.sa_sigaction(number, info, context);
        else
            watch->previous.sa_handler(number);
    } else if (!fatal_signal) {
        fatal_signal = number;
        /* The timer comes first, since Py_AddPendingCall takes a lock that we may have cut into. */
        struct itimerspec ticks = {{0, TICK_NS}, {0, TICK_NS}};
        if (delaying_process == getpid() && timer_settime(watch->timer, 0, &ticks, NULL) == 0)
            Py_AddPendingCall(park, NULL);
        else
            die_of(number);
    } else if (info && info->si_code == SI_TIMER) {
        if (++ticks_dying >= GRACE_TICKS)
            die_of(number);
        else if (!is_parked)
            park_by_force();
    }
    errno = saved_errno;
}

static int read_action(int number, struct sigaction *action)
{
    if (number == SIGINT || number == SIGTERM)
        return sigaction(number, NULL, action);
    PyErr_SetString(PyExc_ValueError, "only SIGINT and SIGTERM can be watched");
    return -1;
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct sigaction action;
    int number, was_replaced;
    if (!PyArg_ParseTuple(args, "ip", &number, &was_replaced) || read_action(number, &action) < 0)
        return NULL;
    Watch *watch = watch_of(number);
    int is_default = action.sa_handler == SIG_DFL;
    if (was_replaced || is_default)
        watch->is_installed = 0;
    /* A container's first process ignores signals that it has no handler for. */
    int ignored = action.sa_handler == SIG_IGN || (is_default && getpid() == 1);
    if (watch->is_installed || ignored || action.sa_sigaction == handle)
        Py_RETURN_NONE;

    watch->previous = action;
    watch->is_installed = 1;
    action.sa_flags = SA_SIGINFO | (is_default ? SA_RESTART | SA_NODEFER : action.sa_flags);
    action.sa_sigaction = handle;
    sigaction(number, &action, NULL);
    Py_RETURN_NONE;
}

static PyObject *unwatch(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct sigaction action;
    int number;
    if (!PyArg_ParseTuple(args, "i", &number) || read_action(number, &action) < 0)
        return NULL;
    if (action.sa_sigaction == handle) {
        sigaction(number, &watch_of(number)->previous, NULL);
        watch_of(number)->is_installed = 0;
    }
    Py_RETURN_NONE;
}

static int make_timer(int number)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
    return timer_create(CLOCK_MONOTONIC, &event, &watch_of(number)->timer) == 0;
}

static PyObject *delay_death(PyObject *Py_UNUSED(module), PyObject *wanted)
{
    if (wanted == Py_True && timers_owner != getpid() && make_timer(SIGINT) && make_timer(SIGTERM))
        timers_owner = getpid();
    delaying_process = wanted == Py_True ? timers_owner : 0;
    Py_RETURN_NONE;
}

static PyObject *take_seen(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    int number = seen_signal;
    if (number)
        seen_signal = 0;
    return PyLong_FromLong(number);
}

static PyObject *is_dying(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(fatal_signal);
}

static PyObject *die_if_due(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    if (fatal_signal)
        die_of(fatal_signal);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"watch", watch, METH_VARARGS, NULL},
    {"unwatch", unwatch, METH_VARARGS, NULL},
    {"delay_death", delay_death, METH_O, NULL},
    {"take_seen", take_seen, METH_NOARGS, NULL},
    {"is_dying", is_dying, METH_NOARGS, NULL},
    {"die_if_due", die_if_due, METH_NOARGS, NULL},
    {"borrow_dump", borrow_dump, METH_O, NULL},
    {"dump_when_frozen", dump_when_frozen, METH_VARARGS, NULL},
    {"put_off_dump", put_off_dump, METH_VARARGS, NULL},
    {"cancel_dump", cancel_dump, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record._signals", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__signals(void)
{
    return PyModule_Create(&definition);
}
