/* Has a thread of ours work during backward passes, where the script seldom needs the GIL, and
 * give it back soon when it does. Between tensor operations it would wait for all our work. */
#define SHORTEST_LULL_NS 1000000 /* that is worth waiting for */
#define LULLS_END_NS 300000      /* in which no more work is begun */
#define PIECE_NS 30000           /* of work, between two offers of the GIL */
#define WAKING_NS 1500           /* letting go takes that long only if it wakes a thread */
#define STEP_BACK_NS 200000

static struct {
    int code, is_awaited;
    int64_t began_ns, ended_ns, length_ns;
    PyThread_type_lock bell; /* the waiter's own, which is released to wake it */
    unsigned long patient;   /* the ident of the thread that makes way, or 0 */
    int64_t patient_until_ns, offered_ns;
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
    lull.began_ns = lull.ended_ns = lull.length_ns = lull.patient = lull.is_awaited = 0;
}

/* Returns 0 if there is no memory for that. With `is_brief`, only if the GIL was wanted. */
static int let_go(int64_t timeout_ns, int is_brief)
{
    PyThread_type_lock bell = PyThread_allocate_lock();
    if (!bell)
        return 0;
    PyThread_acquire_lock(bell, NOWAIT_LOCK);
    if (!is_brief) {
        lull.bell = bell;
        lull.is_awaited = 1;
        count_at_work(-is_own_thread());
    }
    int64_t before_ns = real_now();
    Py_BEGIN_ALLOW_THREADS
    if (!is_brief || real_now() - before_ns > WAKING_NS)
        PyThread_acquire_lock_timed(bell, timeout_ns / 1000, 0);
    Py_END_ALLOW_THREADS
    if (!is_brief) {
        lull.is_awaited &= lull.bell != bell;
        count_at_work(is_own_thread());
    }
    PyThread_free_lock(bell);
    return 1;
}

static PyObject *make_way(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    for (int has_offered = 0;
         lull.length_ns >= SHORTEST_LULL_NS && lull.patient == PyThread_get_thread_ident();) {
        int64_t real_ns = real_now(), left_ns = lull.patient_until_ns - real_ns;
        if (real_ns - lull.offered_ns < PIECE_NS && !has_offered)
            break;
        int64_t since_ns = now() - lull.began_ns;
        int is_on = lull.began_ns > lull.ended_ns;
        int has_room = is_on && (since_ns < lull.length_ns - LULLS_END_NS ||
                                 since_ns > 2 * lull.length_ns); /* its end is not known */
        if (left_ns <= 0 || (has_room ? has_offered : since_ns > left_ns + lull.length_ns) ||
            !let_go(has_room ? STEP_BACK_NS : left_ns, has_room))
            break;
        lull.offered_ns = real_now();
        has_offered = 1;
    }
    Py_RETURN_NONE;
}

static PyObject *be_patient(PyObject *Py_UNUSED(module), PyObject *nanoseconds)
{
    int64_t patience_ns = PyLong_AsLongLong(nanoseconds);
    if (PyErr_Occurred())
        return NULL;
    lull.patient = patience_ns > 0 ? PyThread_get_thread_ident() : 0;
    lull.patient_until_ns = real_now() + patience_ns;
    lull.offered_ns = 0;
    ring_for_lull();
    Py_RETURN_NONE;
}
