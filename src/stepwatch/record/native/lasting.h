/* Memory that is known to stay mapped, and so is read without a system call, which would be a third
 * of a sample's cost: the main thread's state, its C stack, and the first chunk of its frames. */
#define STACK_AT_HAND (256 << 10) /* well inside the gap that Linux keeps free below that stack */
#define FIRST_STACK (4 << 20)     /* from its top. No other mapping is that close */
#define LASTING 3

typedef struct {
    uintptr_t start, end;
} Range;

static struct {
    pthread_mutex_t lock; /* held for each read */
    Range ranges[LASTING];
} lasting = {.lock = PTHREAD_MUTEX_INITIALIZER};

static int is_lasting(uintptr_t address, size_t size)
{
    int is_inside = 0;
    for (const Range *range = lasting.ranges; range < lasting.ranges + LASTING; range++)
        is_inside |= range->start <= address && address < range->end && size <= range->end - address;
    return is_inside && (address | size) % sizeof(uintptr_t) == 0;
}

/* Not by `memcpy`, whose reading of another thread's stack a sanitizer would refuse. */
__attribute__((no_sanitize_address)) static long copy_lasting(const struct iovec *from, int count,
                                                              char *into)
{
    if (!is_lasting((uintptr_t)from->iov_base, from->iov_len))
        return 0; /* so the collector, which has the GIL, never waits for the lock */
    int is_whole = 1;
    long copied = 0;
    pthread_mutex_lock(&lasting.lock);
    for (int i = 0; is_whole && i < count; i++)
        is_whole = is_lasting((uintptr_t)from[i].iov_base, from[i].iov_len);
    for (int i = 0; is_whole && i < count; i++) {
        const volatile uintptr_t *words = from[i].iov_base;
        for (size_t left = from[i].iov_len; left; left -= sizeof *words) {
            uintptr_t word = *words++;
            memcpy(into + copied, &word, sizeof word);
            copied += sizeof word;
        }
    }
    pthread_mutex_unlock(&lasting.lock);
    return copied;
}

static void set_lasting(const Range *ranges)
{
    pthread_mutex_lock(&lasting.lock);
    memcpy(lasting.ranges, ranges, sizeof lasting.ranges);
    pthread_mutex_unlock(&lasting.lock);
}

static void forget_lasting(PyObject *Py_UNUSED(capsule))
{
    set_lasting((Range[LASTING]){{0}});
}

static void forget_lasting_after_fork(void)
{
    pthread_mutex_init(&lasting.lock, NULL);
    forget_lasting(NULL);
}

/* Python clears a thread's dict before it frees anything else of that thread's. */
static int set_lasting_for_this_thread(const Range *ranges)
{
    PyObject *owner = PyThreadState_GetDict();
    PyObject *capsule = owner ? PyCapsule_New(&lasting, NULL, forget_lasting) : NULL;
    int is_owned = capsule && PyDict_SetItemString(owner, "stepwatch.lasting", capsule) == 0;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (is_owned)
        set_lasting(ranges);
    return is_owned;
}
