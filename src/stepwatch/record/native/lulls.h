/* Tells a thread of ours when a call begins during which the script leaves the GIL alone. */
static struct {
    int code, is_awaited;
    int64_t began_ns, ended_ns, length_ns;
    PyThread_type_lock bell; /* the waiter's own, which is released to wake it */
} lull = {.code = -2};

static void ring_for_lull(void)
{
    if (lull.is_awaited) {
        lull.is_awaited = 0;
        PyThread_release_lock(lull.bell);
    }
}

static inline void note_lull(int code, int64_t time_ns)
{
    if (code == lull.code) {
        lull.began_ns = time_ns;
        ring_for_lull();
    } else if (code == lull.code + 1) {
        lull.ended_ns = time_ns;
        lull.length_ns = time_ns - lull.began_ns;
    }
}

/* A waiter does not come along with a fork. */
static void forget_lulls(void)
{
    lull.began_ns = lull.ended_ns = lull.length_ns = lull.is_awaited = 0;
}

static PyObject *last_lull(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    long long time_ns = now(), is_on = lull.began_ns > lull.ended_ns;
    return Py_BuildValue("LLL", (long long)lull.length_ns, is_on ? time_ns - lull.began_ns : -1,
                         time_ns - lull.began_ns);
}

static PyObject *wait_for_lull(PyObject *Py_UNUSED(module), PyObject *seconds)
{
    double timeout_s = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred())
        return NULL;
    PyThread_type_lock bell = lull.is_awaited || !(timeout_s > 0) ? NULL : PyThread_allocate_lock();
    if (!bell)
        Py_RETURN_NONE;
    PyThread_acquire_lock(lull.bell = bell, NOWAIT_LOCK);
    lull.is_awaited = 1;
    Py_BEGIN_ALLOW_THREADS
    PyThread_acquire_lock_timed(bell, (PY_TIMEOUT_T)((timeout_s < 60 ? timeout_s : 60) * 1e6), 0);
    Py_END_ALLOW_THREADS
    lull.is_awaited &= lull.bell != bell;
    PyThread_free_lock(bell);
    Py_RETURN_NONE;
}

static PyObject *end_wait_for_lull(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    ring_for_lull();
    Py_RETURN_NONE;
}
