/* Has a thread of ours work while the script has no need of the GIL. Otherwise the script would
 * stand still for all of our work. Best is a lull: a long backward pass, which takes the GIL only to
 * free tensors. Without those, we hope for a long tensor operation, or a wait for data or a device. */
#define PIECE_NS 30000     /* of work, between two offers of the GIL */
#define WAKING_NS 1500     /* letting go takes that long only if it wakes a thread */
#define PAUSES 32          /* each is this part of the time that is left */
#define HANDOVER_NS 100000 /* what it costs the script to wait for a piece, and to be woken */
#define FREE_HANDOVERS 16  /* before they must pay their way */
#define RETRY_NS 8000000000
#define LULL_NS 1000000 /* at least */
#define LULL_WAITS 3    /* as PAUSES */

static struct {
    unsigned long thread; /* its ident, or 0 */
    volatile int is_in_backward;
    int has_lulls;
    int64_t until_ns, resumed_ns, gained_ns, retry_ns, backward_ns;
    PyThread_type_lock bell; /* during a pause, which releasing it ends */
} patience;

RARE static void ring_bell(void)
{
    if (patience.bell)
        PyThread_release_lock(patience.bell);
    patience.bell = NULL;
}

RARE static void time_backward(int begins)
{
    if (!begins && patience.backward_ns)
        patience.has_lulls = real_now() - patience.backward_ns >= LULL_NS;
    patience.backward_ns = begins && patience.thread ? real_now() : 0;
    if (begins && patience.has_lulls)
        ring_bell();
}

/* Passes are timed only while we are patient, which spares most steps the clock. */
static inline void note_backward(int begins)
{
    patience.is_in_backward = begins;
    if (patience.thread || patience.backward_ns)
        time_backward(begins);
}

static int is_rung_within(PyThread_type_lock bell, int64_t ns)
{
    return PyThread_acquire_lock_timed(bell, ns / 1000, 0) == PY_LOCK_ACQUIRED;
}

/* Returns whether another thread wanted it, in which case we have paused. */
static int offer_gil(int64_t left_ns)
{
    PyThread_type_lock bell = PyThread_allocate_lock();
    if (!bell)
        return 0;
    PyThread_acquire_lock(patience.bell = bell, NOWAIT_LOCK);
    int has_lulls = patience.has_lulls, has_waited_in_vain = 0;
    int64_t before_ns = real_now();
    PyThreadState *state = PyEval_SaveThread();
    int was_wanted = real_now() - before_ns > WAKING_NS;
    if (was_wanted && !is_rung_within(bell, has_lulls ? HANDOVER_NS : left_ns / PAUSES) &&
        has_lulls && !patience.is_in_backward)
        has_waited_in_vain = !is_rung_within(bell, left_ns / LULL_WAITS);
    PyEval_RestoreThread(state);
    patience.has_lulls &= !has_waited_in_vain;
    patience.bell = patience.bell == bell ? NULL : patience.bell;
    PyThread_free_lock(bell);
    return was_wanted;
}

static PyObject *make_way(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    if (!patience.thread || patience.thread != PyThread_get_thread_ident())
        Py_RETURN_FALSE;
    int64_t now_ns = real_now(), worked_ns = now_ns - patience.resumed_ns;
    if (worked_ns < PIECE_NS || now_ns >= patience.until_ns)
        Py_RETURN_FALSE;
    int has_paused = offer_gil(patience.until_ns - now_ns);
    patience.resumed_ns = real_now();
    patience.gained_ns += has_paused ? -HANDOVER_NS : worked_ns;
    if (patience.gained_ns < 0) { /* the script's operations are too short to work in */
        patience.thread = 0;
        patience.retry_ns = now_ns + RETRY_NS;
    }
    return PyBool_FromLong(has_paused);
}

static PyObject *be_patient(PyObject *Py_UNUSED(module), PyObject *nanoseconds)
{
    int64_t patience_ns = PyLong_AsLongLong(nanoseconds), now_ns = real_now();
    if (PyErr_Occurred())
        return NULL;
    int is_worth_it = patience_ns > 0 && now_ns >= patience.retry_ns;
    patience.thread = is_worth_it ? PyThread_get_thread_ident() : 0;
    patience.until_ns = now_ns + patience_ns;
    patience.resumed_ns = now_ns;
    patience.gained_ns = FREE_HANDOVERS * HANDOVER_NS;
    ring_bell();
    Py_RETURN_NONE;
}
