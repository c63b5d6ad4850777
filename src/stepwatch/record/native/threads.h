/* Each thread's open spans and running probes. */
typedef struct {
    PyObject_HEAD
    PyObject *name;
    int64_t calls, total_ns, self_ns, max_ns;
    Py_ssize_t open;   /* on all threads; lets a call skip the search for an outer one */
    uint32_t *buckets; /* made at the second call, so that one-off names stay small */
    PyObject *bound[2]; /* __enter__ and __exit__, kept since binding costs as much as a call */
} Span;

typedef struct {
    Span *span;
    int64_t start_ns, self_ns;
} OpenSpan;

#define ID_SLOTS 4

typedef struct { /* for counter.h */
    uint64_t flags;
    int64_t ids[ID_SLOTS], held, owed;
} Counter;

typedef struct Thread {
    struct Thread *next;
    uint64_t state_id;
    unsigned long ident;
    int32_t number;
    uint64_t inside; /* a bit for the code of each probe that is running */
    int in_edge_hook, entered_block;
    Counter counter;
    int64_t changed_ns;
    Py_ssize_t depth, capacity;
    OpenSpan *stack;
    Tag *tag;
} Thread;

static Thread *threads, *last_thread;
static int32_t thread_count;
static Tags tags;
static Tag unread_tag; /* shared by the threads that found no slot */

static Tag *new_tag(const Thread *thread)
{
    int at = 0;
    while (at < MAX_TAGS && tags.slots[at].ident)
        at++;
    Tag *tag = at < MAX_TAGS ? tags.slots + at : &unread_tag;
    tag->number = thread->number;
    tag->ident = thread->ident;
    tags.used += at == tags.used && at < MAX_TAGS;
    return tag;
}

static void drop_open_spans(Thread *thread)
{
    while (thread->depth > 0) {
        Span *span = thread->stack[--thread->depth].span;
        span->open--;
        Py_DECREF(span);
    }
    thread->tag->span = 0;
}

static void free_thread(PyObject *capsule)
{
    Thread *thread = PyCapsule_GetPointer(capsule, NULL), **link = &threads;
    while (*link != thread)
        link = &(*link)->next;
    *link = thread->next;
    last_thread = NULL;
    drop_open_spans(thread);
    thread->tag->ident = 0;
    free(thread->stack);
    free(thread);
}

/* The interpreter's own per-thread dict owns our state, which so ends with its thread. */
RARE static Thread *find_thread(uint64_t state_id)
{
    /* First, since making the dict can start a collection, which comes back here. */
    PyObject *owner = PyThreadState_GetDict();
    for (Thread *thread = threads; thread; thread = thread->next)
        if (thread->state_id == state_id)
            return last_thread = thread;
    Thread *thread = owner ? calloc(1, sizeof *thread) : NULL;
    PyObject *capsule = thread ? PyCapsule_New(thread, NULL, free_thread) : NULL;
    if (!capsule) {
        free(thread);
        PyErr_Clear();
        return NULL;
    }
    thread->state_id = state_id;
    thread->ident = PyThread_get_thread_ident();
    thread->number = thread_count++;
    thread->tag = new_tag(thread);
    thread->next = threads;
    threads = thread;
    int failed = PyDict_SetItemString(owner, "stepwatch.thread", capsule);
    Py_DECREF(capsule);
    if (failed) {
        PyErr_Clear();
        return NULL;
    }
    return last_thread = thread;
}

/* NULL when memory has run out; callers then record nothing. */
static inline Thread *this_thread(void)
{
    uint64_t state_id = PyThreadState_GetID(PyThreadState_Get());
    return last_thread && last_thread->state_id == state_id ? last_thread : find_thread(state_id);
}
