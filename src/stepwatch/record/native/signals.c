/* Sees SIGINT and SIGTERM without changing what they do. _signals.pyi documents the functions.
 *
 * A Python handler would not do: it never runs while the main thread is in native code, and
 * frameworks call whatever handler they find. This one is invisible to `signal.getsignal`.
 */
#include <Python.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "ending.h"
#include "frozen.h"

/* From the kernel's headers, which a machine with a compiler need not have. */
enum { FUTEX_WAIT_PRIVATE = 128, FUTEX_WAKE_PRIVATE = 129 };

#define TICK_NS 500000000
#define GRACE_TICKS 4

typedef struct {
    struct sigaction previous;
    int is_installed; /* perhaps under another native handler, which calls it in turn */
    timer_t timer;
} Watch;

static Watch watches[2];
static pid_t timers_owner, delaying_process; /* neither survives a fork */
static volatile sig_atomic_t seen_signal, fatal_signal, ticks_dying, is_stopped;
static atomic_int turn; /* a change of it ends wait_for_death() */

static Watch *watch_of(int number)
{
    return &watches[number == SIGTERM];
}

static int next_turn(void)
{
    int next = ++turn;
    syscall(SYS_futex, &turn, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
    return next;
}

/* The closing report is waited for only if the script can't run on meanwhile. */
static void die_of(int number, int waits)
{
    if (timers_owner == getpid())
        timer_settime(watch_of(number)->timer, 0, &(struct itimerspec){{0, 0}, {0, 0}}, NULL);
    tell_watcher(-number, waits);
    signal(number, SIG_DFL);
    kill(getpid(), number);
}

/* Stops a thread where it is, and leaves the GIL to those that write the last records. */
static int park(void *Py_UNUSED(unused))
{
    PyEval_SaveThread();
    for (;;)
        pause();
    return 0;
}

static int park_unless_own(PyObject *own_threads, void *Py_UNUSED(frame), int Py_UNUSED(event),
                           PyObject *Py_UNUSED(value))
{
    PyObject *ident = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    if (!ident || PySet_Contains(own_threads, ident) != 1)
        park(NULL);
    Py_DECREF(ident);
    /* With a profile function, Python 3.11 spins for ever on a signal that only the main thread can
     * handle, such as that of a worker's death. */
    void (*set)(void *, void *) = dlsym(RTLD_DEFAULT, "PyEval_SetProfile");
    if (set)
        set(NULL, NULL);
    return 0;
}

/* As their profile function, which Python calls before any call that they make. The setters are
 * not in the limited API. */
static void stop_the_scripts_threads(PyObject *own_threads)
{
    typedef __typeof__(&park_unless_own) Function;
    void (*set_all)(Function, PyObject *) = dlsym(RTLD_DEFAULT, "PyEval_SetProfileAllThreads");
    if (set_all) {
        set_all(park_unless_own, own_threads);
        return;
    }
    /* Before Python 3.12. */
    int (*set)(void *, Function, PyObject *) = dlsym(RTLD_DEFAULT, "_PyEval_SetProfile");
    void *(*first)(void *) = dlsym(RTLD_DEFAULT, "PyInterpreterState_ThreadHead");
    void *(*next)(void *) = dlsym(RTLD_DEFAULT, "PyThreadState_Next");
    if (set && first && next)
        for (void *state = first(PyInterpreterState_Get()); state; state = next(state))
            set(state, park_unless_own, own_threads);
    PyErr_Clear();
}

static void handle(int number, siginfo_t *info, void *context)
{
    Watch *watch = watch_of(number);
    int saved_errno = errno;
    was_signalled = 1;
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
        if (delaying_process == getpid() && timer_settime(watch->timer, 0, &ticks, NULL) == 0) {
            next_turn();
            Py_AddPendingCall(park, NULL);
        } else {
            die_of(number, 0);
        }
    } else if (info && info->si_code == SI_TIMER && (!is_stopped || ++ticks_dying >= GRACE_TICKS)) {
        die_of(number, 0); /* native code keeps the GIL, or the file system has stalled */
    }
    errno = saved_errno;
}

/* The thread that forked would have been dead by then, so this process must not exist. */
static void die_if_forked_late(void)
{
    if (fatal_signal)
        kill(getpid(), SIGKILL);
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
    if (action.sa_sigaction == handle)
        Py_RETURN_NONE;
    Watch *watch = watch_of(number);
    int is_default = action.sa_handler == SIG_DFL;
    if (was_replaced || is_default)
        watch->is_installed = 0;
    /* A container's first process ignores signals that it has no handler for. */
    int ignored = action.sa_handler == SIG_IGN || (is_default && getpid() == 1);
    if (watch->is_installed || ignored)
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

static PyObject *delay_death(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    if (timers_owner != getpid() && make_timer(SIGINT) && make_timer(SIGTERM))
        timers_owner = getpid();
    delaying_process = timers_owner;
    return PyLong_FromLong(delaying_process == getpid() ? next_turn() : 0);
}

static PyObject *allow_death(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    delaying_process = 0;
    next_turn();
    Py_RETURN_NONE;
}

static PyObject *wait_for_death(PyObject *Py_UNUSED(module), PyObject *args)
{
    int own_turn;
    PyObject *own_threads;
    if (!PyArg_ParseTuple(args, "iO!", &own_turn, &PySet_Type, &own_threads))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    while (turn == own_turn && !fatal_signal)
        syscall(SYS_futex, &turn, FUTEX_WAIT_PRIVATE, own_turn, NULL, NULL, 0);
    Py_END_ALLOW_THREADS
    if (!fatal_signal)
        Py_RETURN_FALSE;
    PyGC_Disable();
    stop_the_scripts_threads(own_threads);
    is_stopped = 1;
    Py_RETURN_TRUE;
}

static PyObject *take_seen(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    int number = seen_signal;
    if (number)
        seen_signal = 0;
    return PyLong_FromLong(number);
}

static PyObject *die_if_due(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    if (fatal_signal)
        die_of(fatal_signal, 1);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"watch", watch, METH_VARARGS, NULL},
    {"unwatch", unwatch, METH_VARARGS, NULL},
    {"delay_death", delay_death, METH_NOARGS, NULL},
    {"allow_death", allow_death, METH_NOARGS, NULL},
    {"wait_for_death", wait_for_death, METH_VARARGS, NULL},
    {"take_seen", take_seen, METH_NOARGS, NULL},
    {"die_if_due", die_if_due, METH_NOARGS, NULL},
#ifdef __GLIBC__
    {"report_to", report_to, METH_VARARGS, NULL},
#endif
    {"report_exit", report_exit, METH_VARARGS, NULL},
    {"expect_interrupt", expect_interrupt, METH_NOARGS, NULL},
    {"borrow_dump", borrow_dump, METH_O, NULL},
    {"dump_when_frozen", dump_when_frozen, METH_VARARGS, NULL},
    {"put_off_dump", put_off_dump, METH_VARARGS, NULL},
    {"cancel_dump", cancel_dump, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record.native._signals", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__signals(void)
{
    pthread_atfork(NULL, NULL, die_if_forked_late);
    return PyModule_Create(&definition);
}
