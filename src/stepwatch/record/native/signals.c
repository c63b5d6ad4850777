/* Sees SIGINT and SIGTERM without changing what they do. _signals.pyi documents the functions.
 *
 * A Python handler would not do: it never runs while the main thread is in native code, and
 * frameworks call whatever handler they find. This one is invisible to `signal.getsignal`.
 */
#include <Python.h>
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define GRACE_SECONDS 2

typedef struct {
    struct sigaction previous;
    timer_t timer;
    pid_t timer_owner; /* timers do not survive a fork */
} Watch;

static Watch watches[2];
static volatile sig_atomic_t seen_signal, fatal_signal, is_finishing, seconds_dying;
static PyObject *on_fatal;

static Watch *watch_of(int number)
{
    return &watches[number == SIGTERM];
}

static void die_of(int number)
{
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

/* Runs on the main thread before its next bytecode, so the script goes no further. */
static int finish_and_die(void *Py_UNUSED(unused))
{
    is_finishing = 1;
    PyObject *result = on_fatal ? PyObject_CallNoArgs(on_fatal) : NULL;
    Py_XDECREF(result);
    PyErr_Clear();
    die_of(fatal_signal);
    return 0;
}

static void die_as_planned(int Py_UNUSED(number))
{
    die_of(fatal_signal);
}

/* Native code has held the GIL for a second, so no thread could finish. Running Python from a
 * handler is not safe, but the process is ending: a crash or the next tick ends it the same way. */
static void finish_as_last_resort(void)
{
    signal(SIGSEGV, die_as_planned);
    signal(SIGBUS, die_as_planned);
    signal(SIGABRT, die_as_planned);
    PyGILState_Ensure();
    finish_and_die(NULL);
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
        struct itimerspec every_second = {{1, 0}, {1, 0}};
        if (watch->timer_owner == getpid() && !timer_settime(watch->timer, 0, &every_second, NULL))
            Py_AddPendingCall(finish_and_die, NULL);
        else
            die_of(number);
    } else if (info->si_code == SI_TIMER) {
        if (++seconds_dying >= GRACE_SECONDS)
            die_of(number);
        else if (!is_finishing)
            finish_as_last_resort();
    }
    errno = saved_errno;
}

static int read_action(PyObject *argument, struct sigaction *action)
{
    long number = PyLong_AsLong(argument);
    if (number != SIGINT && number != SIGTERM) {
        PyErr_SetString(PyExc_ValueError, "only SIGINT and SIGTERM can be watched");
        return 0;
    }
    sigaction((int)number, NULL, action);
    return (int)number;
}

static PyObject *watch(PyObject *Py_UNUSED(module), PyObject *argument)
{
    struct sigaction action;
    int number = read_action(argument, &action);
    if (!number)
        return NULL;
    Watch *watch = watch_of(number);
    if (watch->timer_owner != getpid()) {
        struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number};
        if (timer_create(CLOCK_MONOTONIC, &event, &watch->timer) == 0)
            watch->timer_owner = getpid();
    }
    /* A container's first process ignores signals that it has no handler for. */
    int ignored = action.sa_handler == SIG_IGN || (action.sa_handler == SIG_DFL && getpid() == 1);
    if (action.sa_sigaction == handle || ignored)
        Py_RETURN_NONE;

    watch->previous = action;
    if (action.sa_handler == SIG_DFL)
        action.sa_flags = SA_RESTART | SA_NODEFER;
    action.sa_flags |= SA_SIGINFO;
    action.sa_sigaction = handle;
    sigaction(number, &action, NULL);
    Py_RETURN_NONE;
}

static PyObject *unwatch(PyObject *Py_UNUSED(module), PyObject *argument)
{
    struct sigaction action;
    int number = read_action(argument, &action);
    if (!number)
        return NULL;
    if (action.sa_sigaction == handle)
        sigaction(number, &watch_of(number)->previous, NULL);
    Py_RETURN_NONE;
}

static PyObject *reset(PyObject *Py_UNUSED(module), PyObject *callback)
{
    PyObject *old = on_fatal;
    on_fatal = Py_NewRef(callback);
    Py_XDECREF(old);
    seen_signal = fatal_signal = is_finishing = seconds_dying = 0;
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
    {"watch", watch, METH_O, NULL},
    {"unwatch", unwatch, METH_O, NULL},
    {"reset", reset, METH_O, NULL},
    {"take_seen", take_seen, METH_NOARGS, NULL},
    {"is_dying", is_dying, METH_NOARGS, NULL},
    {"die_if_due", die_if_due, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record._signals", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__signals(void)
{
    return PyModule_Create(&definition);
}
