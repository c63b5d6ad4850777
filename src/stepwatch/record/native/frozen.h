/* Has faulthandler write all stacks once no Python code has run for long.
 *
 * It reads frames without the GIL, and so can crash a process in which they change. Its own timer
 * would fire as a suspended job resumes. This one counts short sleeps, and a suspension is just one.
 */
#include <stdatomic.h>
#include <stdio.h>

#define SLEEPS_PER_S 4

static void (*write_stacks)(int);
static atomic_int sleeps, sleep_limit, current_watch, is_asking;

/* faulthandler.register() is the only public way to its dump from C. The signal is given back. */
static PyObject *borrow_dump(PyObject *Py_UNUSED(module), PyObject *call_register)
{
    struct sigaction before, registered;
    sigaction(SIGRTMAX - 1, NULL, &before);
    PyObject *result = PyObject_CallFunction(call_register, "i", SIGRTMAX - 1);
    sigaction(SIGRTMAX - 1, &before, &registered);
    if (registered.sa_handler != before.sa_handler) /* it is installed only the first time */
        write_stacks = registered.sa_handler;
    Py_XDECREF(result);
    return result ? PyLong_FromLong(++current_watch) : NULL;
}

static int python_runs(void *Py_UNUSED(unused))
{
    sleeps = is_asking = 0;
    return 0;
}

static PyObject *dump_when_frozen(PyObject *Py_UNUSED(module), PyObject *args)
{
    int watch, file;
    if (!PyArg_ParseTuple(args, "ii", &watch, &file))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    for (sleeps = 0; watch == current_watch;) {
        nanosleep(&(struct timespec){0, 1000000000 / SLEEPS_PER_S}, NULL);
        int count = ++sleeps, limit = watch == current_watch ? sleep_limit : 0;
        /* In case it is only the caller of put_off_dump() that is stuck. */
        if (limit && count >= limit / 2 && !atomic_exchange(&is_asking, 1))
            is_asking = Py_AddPendingCall(python_runs, NULL) == 0;
        if (limit && count == limit && write_stacks &&
            dprintf(file, "Frozen for %d s\n", limit / SLEEPS_PER_S) > 0)
            write_stacks(SIGRTMAX - 1);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *put_off_dump(PyObject *Py_UNUSED(module), PyObject *args)
{
    int seconds;
    if (!PyArg_ParseTuple(args, "i", &seconds))
        return NULL;
    sleeps = 0;
    sleep_limit = seconds < INT_MAX / SLEEPS_PER_S ? seconds * SLEEPS_PER_S : 0;
    Py_RETURN_NONE;
}

static PyObject *cancel_dump(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    current_watch++;
    Py_RETURN_NONE;
}
