/* The hot path: span statistics, and a log of timed events.
 *
 * twin.py is the same in Python, and _core.pyi documents both. The GIL guards all state.
 * Event codes mean nothing here, except that a call logs `code` and then `code + 1`.
 */
#include <Python.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <time.h>
#endif

#define SUB_BITS 4 /* 16 buckets per power of two: a bucket's middle is within 3.2% */
#define BUCKETS 768
#define LOG_FULL 16384
#define LOG_LIMIT (16 * LOG_FULL)
#define RAISED (-1)
#define BATCH_DEPTH 3
#define BATCH_BREADTH 8

enum { MAKE_SPAN, ON_WAKE, ON_FULL, ON_EDGE, GRAD_ENABLED, WRAP_CLOSURE, CLOCK, HOOK_COUNT };
static const char *const hook_names[HOOK_COUNT] = {
    "make_span", "on_wake", "on_full", "on_edge", "grad_enabled", "wrap_closure", "clock",
};
static PyObject *hooks[HOOK_COUNT];

static int recording, awake;
static PyObject *span_cache, *busy_spans, *method_type;
static PyObject *shape_name, *data_name, *is_cpu_name, *generation_name;

/* ---- Clock ---- */

static int64_t fake_now(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *time = PyObject_CallNoArgs(hooks[CLOCK]);
    int64_t ns = time ? PyLong_AsLongLong(time) : 0;
    Py_XDECREF(time);
    PyErr_Restore(type, value, traceback);
    return ns;
}

static inline int64_t now(void)
{
    if (hooks[CLOCK])
        return fake_now();
#ifdef _WIN32
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return ticks.QuadPart / rate.QuadPart * 1000000000 +
           ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
#endif
}

/* ---- Threads ---- */

typedef struct {
    PyObject_HEAD
    PyObject *name;
    int64_t calls, total_ns, self_ns, max_ns;
    Py_ssize_t open;   /* on all threads; lets a call skip the search for an outer one */
    uint32_t *buckets; /* made at the second call, so that one-off names stay small */
} Span;

typedef struct {
    Span *span;
    int64_t start_ns, self_ns;
} OpenSpan;

typedef struct Thread {
    struct Thread *next;
    uint64_t state_id;
    int32_t number;
    uint64_t inside; /* a bit for the code of each probe that is running */
    int in_edge_hook;
    int64_t changed_ns;
    Py_ssize_t depth, capacity;
    OpenSpan *stack;
} Thread;

static Thread *threads, *last_thread;
static int32_t thread_count;

static void drop_open_spans(Thread *thread)
{
    while (thread->depth > 0) {
        Span *span = thread->stack[--thread->depth].span;
        span->open--;
        Py_DECREF(span);
    }
}

static void free_thread(PyObject *capsule)
{
    Thread *thread = PyCapsule_GetPointer(capsule, NULL), **link = &threads;
    while (*link != thread)
        link = &(*link)->next;
    *link = thread->next;
    last_thread = NULL;
    drop_open_spans(thread);
    free(thread->stack);
    free(thread);
}

/* The interpreter's own per-thread dict owns our state, which so ends with its thread. */
static Thread *find_thread(uint64_t state_id)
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
    thread->number = thread_count++;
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

/* Hooks contain their own faults, so an error from one is the script's: Ctrl-C, say. */
static int call_hook(int index, PyObject *first, PyObject *second, PyObject *third)
{
    PyObject *hook = hooks[index];
    if (!hook)
        return 0;
    Py_INCREF(hook);
    PyObject *result = PyObject_CallFunctionObjArgs(hook, first, second, third, NULL);
    Py_DECREF(hook);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int wake(void)
{
    if (awake)
        return 0;
    awake = 1;
    return call_hook(ON_WAKE, NULL, NULL, NULL);
}

/* ---- Spans ---- */

static inline int bucket_of(int64_t ns)
{
    if (ns < (1 << SUB_BITS))
        return ns < 0 ? 0 : (int)ns;
#ifdef _MSC_VER
    unsigned long top;
    _BitScanReverse64(&top, (uint64_t)ns);
#else
    int top = 63 - __builtin_clzll((uint64_t)ns);
#endif
    int shift = (int)top - SUB_BITS;
    int bucket = (shift << SUB_BITS) + (int)(ns >> shift);
    return bucket < BUCKETS ? bucket : BUCKETS - 1;
}

/* Each moment is charged to the innermost open span, in whatever order spans close. */
static inline void charge(Thread *thread, int64_t time)
{
    if (thread->depth > 0)
        thread->stack[thread->depth - 1].self_ns += time - thread->changed_ns;
    thread->changed_ns = time;
}

static inline void close_span(Thread *thread, Py_ssize_t at, int64_t time)
{
    charge(thread, time);
    OpenSpan closed = thread->stack[at];
    if (at < --thread->depth)
        memmove(thread->stack + at, thread->stack + at + 1, (thread->depth - at) * sizeof closed);

    Span *span = closed.span;
    int outermost = 1;
    if (--span->open > 0)
        while (outermost && at-- > 0)
            outermost = thread->stack[at].span != span;

    int64_t ns = time - closed.start_ns;
    if (span->calls == 0) {
        if (PyList_Append(busy_spans, (PyObject *)span) < 0)
            PyErr_Clear();
    } else if (span->buckets) {
        span->buckets[bucket_of(ns)]++;
    } else if ((span->buckets = calloc(BUCKETS, sizeof *span->buckets))) {
        span->buckets[bucket_of(span->max_ns)]++;
        span->buckets[bucket_of(ns)]++;
    }
    span->calls++;
    span->self_ns += closed.self_ns;
    if (outermost)
        span->total_ns += ns;
    if (ns > span->max_ns)
        span->max_ns = ns;
    Py_DECREF(span);
}

static PyObject *span_enter(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!recording)
        return Py_NewRef(self);
    if (wake() < 0)
        return NULL;
    Thread *thread = this_thread();
    if (!thread)
        return Py_NewRef(self);
    if (thread->depth == thread->capacity) {
        Py_ssize_t capacity = thread->capacity * 2 + 16;
        OpenSpan *stack = realloc(thread->stack, capacity * sizeof *stack);
        if (!stack)
            return Py_NewRef(self);
        thread->stack = stack;
        thread->capacity = capacity;
    }
    int64_t time = now();
    charge(thread, time);
    ((Span *)self)->open++;
    Py_INCREF(self);
    thread->stack[thread->depth++] = (OpenSpan){(Span *)self, time, 0};
    Py_INCREF(self);
    return self;
}

static PyObject *span_exit(PyObject *self, PyObject *const *Py_UNUSED(args),
                           Py_ssize_t Py_UNUSED(count))
{
    Thread *thread = ((Span *)self)->open ? this_thread() : NULL;
    if (thread) {
        int64_t time = now();
        Py_ssize_t at = thread->depth - 1;
        while (at >= 0 && thread->stack[at].span != (Span *)self)
            at--;
        if (at >= 0)
            close_span(thread, at, time);
    }
    Py_INCREF(Py_None);
    return Py_None;
}

static PyObject *span_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *name;
    if (!PyArg_ParseTuple(args, "U", &name))
        return NULL;
    Span *span = (Span *)PyType_GenericAlloc(type, 0);
    if (span)
        span->name = Py_NewRef(name);
    return (PyObject *)span;
}

static void free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static void span_dealloc(PyObject *self)
{
    Py_XDECREF(((Span *)self)->name);
    free(((Span *)self)->buckets);
    free_object(self);
}

static PyObject *span_name(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(((Span *)self)->name);
}

static PyMethodDef span_methods[] = {
    {"__enter__", span_enter, METH_NOARGS, NULL},
    {"__exit__", (PyCFunction)(void (*)(void))span_exit, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyGetSetDef span_fields[] = {{"name", span_name, NULL, NULL, NULL}, {0}};
static PyType_Slot span_slots[] = {
    {Py_tp_new, span_new},         {Py_tp_dealloc, span_dealloc},
    {Py_tp_methods, span_methods}, {Py_tp_getset, span_fields},
    {0, NULL},
};
static PyType_Spec span_spec = {
    "stepwatch.record._core.SpanBase", sizeof(Span), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, span_slots,
};

static PyObject *span(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count,
                      PyObject *keyword_names)
{
    if (count == 1 && !keyword_names && PyUnicode_CheckExact(args[0])) {
        PyObject *known = PyDict_GetItemWithError(span_cache, args[0]);
        if (known) {
            Py_INCREF(known);
            return known;
        }
    }
    if (!hooks[MAKE_SPAN])
        return PyErr_Format(PyExc_RuntimeError, "the make_span hook is not set");
    PyObject *positional = PyTuple_New(count), *keywords = PyDict_New(), *made = NULL;
    int failed = !positional || !keywords;
    for (Py_ssize_t i = 0; !failed && i < count; i++)
        failed = PyTuple_SetItem(positional, i, Py_NewRef(args[i]));
    for (Py_ssize_t i = 0; !failed && keyword_names && i < PyTuple_Size(keyword_names); i++)
        failed = PyDict_SetItem(keywords, PyTuple_GetItem(keyword_names, i), args[count + i]);
    if (!failed)
        made = PyObject_Call(hooks[MAKE_SPAN], positional, keywords);
    Py_XDECREF(positional);
    Py_XDECREF(keywords);
    return made;
}

static int count_bucket(PyObject *counts, int bucket, uint32_t calls)
{
    PyObject *key = PyLong_FromLong(bucket), *value = PyLong_FromUnsignedLong(calls);
    int result = key && value ? PyDict_SetItem(counts, key, value) : -1;
    Py_XDECREF(key);
    Py_XDECREF(value);
    return result;
}

static PyObject *take_statistics(Span *span)
{
    /* Copied first: allocating can run finalizers, and so other threads. */
    Span taken = *span;
    span->calls = span->total_ns = span->self_ns = span->max_ns = 0;
    span->buckets = NULL;

    PyObject *counts = PyDict_New();
    int failed = !counts || (!taken.buckets && count_bucket(counts, bucket_of(taken.max_ns), 1));
    for (int bucket = 0; !failed && taken.buckets && bucket < BUCKETS; bucket++)
        if (taken.buckets[bucket])
            failed = count_bucket(counts, bucket, taken.buckets[bucket]);
    free(taken.buckets);
    PyObject *row = failed ? NULL
                           : Py_BuildValue("OLLLLO", taken.name, (long long)taken.calls,
                                           (long long)taken.total_ns, (long long)taken.self_ns,
                                           (long long)taken.max_ns, counts);
    Py_XDECREF(counts);
    return row;
}

static PyObject *drain_spans(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *empty = PyList_New(0);
    if (!empty)
        return NULL;
    PyObject *rows = busy_spans;
    busy_spans = empty;
    for (Py_ssize_t i = 0; i < PyList_Size(rows); i++) {
        PyObject *row = take_statistics((Span *)PyList_GetItem(rows, i));
        if (!row || PyList_SetItem(rows, i, row) < 0) {
            Py_DECREF(rows);
            return NULL;
        }
    }
    return rows;
}

/* ---- Events ---- */

typedef struct {
    int64_t time_ns, detail;
    int32_t code, thread;
} Event;

static Event *event_log;
static Py_ssize_t log_length, log_capacity, lost_events;
static uint64_t edge_codes;
static int optimizer_code, gc_code;

static int call_edge_hook(Thread *thread, Event event)
{
    PyObject *code = PyLong_FromLong(event.code), *time = PyLong_FromLongLong(event.time_ns),
             *detail = PyLong_FromLongLong(event.detail);
    thread->in_edge_hook = 1;
    int result = code && time && detail ? call_hook(ON_EDGE, code, time, detail) : -1;
    thread->in_edge_hook = 0;
    Py_XDECREF(code);
    Py_XDECREF(time);
    Py_XDECREF(detail);
    return result;
}

static int append_event(Thread *thread, int code, int64_t detail)
{
    if (log_length == log_capacity) {
        Py_ssize_t capacity = log_capacity ? log_capacity * 2 : 1024;
        Event *grown = capacity > LOG_LIMIT ? NULL : realloc(event_log, capacity * sizeof *grown);
        if (!grown) {
            lost_events++;
            return 0;
        }
        event_log = grown;
        log_capacity = capacity;
    }
    Event event = {now(), detail, code, thread->number};
    event_log[log_length++] = event;
    return (edge_codes >> code & 1) && !thread->in_edge_hook ? call_edge_hook(thread, event) : 0;
}

static int log_event(int code, int64_t detail)
{
    Thread *thread = recording ? this_thread() : NULL;
    if (!thread)
        return 0;
    if (wake() < 0 || (log_length >= LOG_FULL && call_hook(ON_FULL, NULL, NULL, NULL) < 0))
        return -1;
    return append_event(thread, code, detail);
}

static int check_code(int code)
{
    if (code >= 0 && code < 63)
        return 1;
    PyErr_SetString(PyExc_ValueError, "an event code is 0 to 62");
    return 0;
}

static PyObject *mark(PyObject *Py_UNUSED(module), PyObject *args)
{
    int code;
    long long detail = 0;
    if (!PyArg_ParseTuple(args, "i|L", &code, &detail) || !check_code(code) ||
        log_event(code, detail) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *drain_events(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *events = PyBytes_FromStringAndSize((char *)event_log, log_length * sizeof(Event));
    if (!events)
        return NULL;
    Py_ssize_t lost = lost_events;
    log_length = lost_events = 0;
    return Py_BuildValue("Nn", events, lost);
}

static PyObject *before_optimizer(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *optimizer, *positional, *keywords;
    if (!PyArg_ParseTuple(args, "OO!O!", &optimizer, &PyTuple_Type, &positional, &PyDict_Type,
                          &keywords) ||
        log_event(optimizer_code, (intptr_t)optimizer) < 0)
        return NULL;
    if (hooks[WRAP_CLOSURE] && (PyTuple_Size(positional) > 1 || PyDict_Size(keywords) > 0))
        return PyObject_CallFunctionObjArgs(hooks[WRAP_CLOSURE], positional, keywords, NULL);
    Py_RETURN_NONE;
}

static PyObject *after_optimizer(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    if (log_event(optimizer_code + 1, 0) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* A collection can start anywhere, under any lock: it neither wakes nor waits for anything. */
static PyObject *on_gc(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *stage, *info;
    if (!PyArg_ParseTuple(args, "UO!", &stage, &PyDict_Type, &info))
        return NULL;
    Thread *thread = recording && awake ? this_thread() : NULL;
    PyObject *generation = PyDict_GetItem(info, generation_name);
    int stopping = PyUnicode_CompareWithASCIIString(stage, "start") != 0;
    if (thread && generation &&
        append_event(thread, gc_code + stopping, PyLong_AsLong(generation)) < 0)
        return NULL;
    Py_RETURN_NONE;
}

/* ---- Probes ---- */

static PyObject *attribute(PyObject *object, PyObject *name)
{
    PyObject *value = PyObject_GetAttr(object, name);
    if (!value && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return value;
}

/* Twice the leading dimension, plus one if the array is not on the CPU. */
static int64_t describe_array(PyObject *array, PyObject *shape)
{
    int64_t size = 0;
    if (PyTuple_Check(shape) && PyTuple_Size(shape) > 0) {
        PyObject *first = PyTuple_GetItem(shape, 0);
        int overflow;
        long length = PyLong_Check(first) ? PyLong_AsLongAndOverflow(first, &overflow) : 0;
        size = length > 0 && length <= INT32_MAX ? length : 0;
    }
    PyObject *is_cpu = attribute(array, is_cpu_name);
    int on_device = is_cpu == Py_False;
    Py_XDECREF(is_cpu);
    return size << 1 | on_device;
}

/* Describes the first array in a batch; 0 if there is none. */
static int64_t describe_batch(PyObject *batch, int depth)
{
    PyObject *items = NULL, *item;
    int64_t found = 0;
    if (PyDict_Check(batch)) {
        Py_ssize_t position = 0;
        for (int i = 0; depth > 0 && i < BATCH_BREADTH && !found && !PyErr_Occurred() &&
                        PyDict_Next(batch, &position, NULL, &item); i++) {
            Py_INCREF(item);
            found = describe_batch(item, depth - 1);
            Py_DECREF(item);
        }
    } else if (PyList_Check(batch) || PyTuple_Check(batch)) {
        int is_list = PyList_Check(batch);
        for (Py_ssize_t i = 0; depth > 0 && i < BATCH_BREADTH && !found && !PyErr_Occurred() &&
                               i < (is_list ? PyList_Size(batch) : PyTuple_Size(batch)); i++) {
            item = Py_NewRef(is_list ? PyList_GetItem(batch, i) : PyTuple_GetItem(batch, i));
            found = describe_batch(item, depth - 1);
            Py_DECREF(item);
        }
    } else if ((items = attribute(batch, shape_name))) {
        found = describe_array(batch, items);
    } else if (!PyErr_Occurred() && (items = attribute(batch, data_name)) && PyDict_Check(items)) {
        found = depth > 0 ? describe_batch(items, depth - 1) : 0; /* a UserDict */
    }
    Py_XDECREF(items);
    return found;
}

static int64_t describe_fetch(PyObject *batch)
{
    int64_t detail = describe_batch(batch, BATCH_DEPTH) << 1;
    if (hooks[GRAD_ENABLED] && !PyErr_Occurred()) {
        PyObject *enabled = PyObject_CallNoArgs(hooks[GRAD_ENABLED]);
        detail |= enabled == Py_False;
        Py_XDECREF(enabled);
    }
    return detail;
}

typedef struct {
    PyObject_HEAD
    PyObject *function;
    int code, fetches;
    uint64_t silenced_by;
} Probe;

static PyObject *probe_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    Probe *probe = (Probe *)self;
    Thread *thread = recording ? this_thread() : NULL;
    if (!thread || (thread->inside & probe->silenced_by))
        return PyObject_Call(probe->function, args, keywords);

    PyObject *subject = PyTuple_Size(args) > 0 ? PyTuple_GetItem(args, 0) : NULL, *result = NULL;
    uint64_t was_inside = thread->inside;
    if (log_event(probe->code, (intptr_t)subject) == 0) {
        thread->inside |= (uint64_t)1 << probe->code;
        result = PyObject_Call(probe->function, args, keywords);
        thread->inside = was_inside;
    }
    int64_t detail = result && probe->fetches ? describe_fetch(result) : 0;
    if (result && !PyErr_Occurred()) {
        if (log_event(probe->code + 1, detail) < 0)
            Py_CLEAR(result);
        return result;
    }
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(result);
    if (log_event(probe->code + 1, RAISED) == 0) {
        PyErr_Restore(type, value, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
    return NULL;
}

static PyObject *probe_bind(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    if (!instance || instance == Py_None)
        return Py_NewRef(self);
    return PyObject_CallFunctionObjArgs(method_type, self, instance, NULL);
}

static PyObject *probe_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"function", "code", "silenced_by", "fetches", NULL};
    PyObject *function;
    int code, fetches = 0;
    unsigned long long silenced_by = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "Oi|Kp", names, &function, &code,
                                     &silenced_by, &fetches) ||
        !check_code(code))
        return NULL;
    Probe *probe = (Probe *)PyType_GenericAlloc(type, 0);
    if (probe) {
        probe->function = Py_NewRef(function);
        probe->code = code;
        probe->silenced_by = silenced_by;
        probe->fetches = fetches;
    }
    return (PyObject *)probe;
}

static int probe_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Probe *)self)->function);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void probe_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Probe *)self)->function);
    free_object(self);
}

static PyObject *probe_function(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(((Probe *)self)->function);
}

static PyGetSetDef probe_fields[] = {{"__wrapped__", probe_function, NULL, NULL, NULL}, {0}};
static PyType_Slot probe_slots[] = {
    {Py_tp_new, probe_new},   {Py_tp_dealloc, probe_dealloc}, {Py_tp_traverse, probe_traverse},
    {Py_tp_call, probe_call}, {Py_tp_descr_get, probe_bind},  {Py_tp_getset, probe_fields},
    {0, NULL},
};
static PyType_Spec probe_spec = {
    "stepwatch.record._core.ProbeBase", sizeof(Probe), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, probe_slots,
};

/* ---- Control ---- */

static PyObject *now_ns(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyLong_FromLongLong(now());
}

static PyObject *set_hook(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *name;
    PyObject *hook;
    if (!PyArg_ParseTuple(args, "sO", &name, &hook))
        return NULL;
    for (int i = 0; i < HOOK_COUNT; i++)
        if (strcmp(name, hook_names[i]) == 0) {
            PyObject *old = hooks[i];
            hooks[i] = hook == Py_None ? NULL : Py_NewRef(hook);
            Py_XDECREF(old);
            Py_RETURN_NONE;
        }
    return PyErr_Format(PyExc_KeyError, "%s", name);
}

static PyObject *set_codes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int optimizer, gc;
    if (!PyArg_ParseTuple(args, "ii", &optimizer, &gc) || !check_code(optimizer) || !check_code(gc))
        return NULL;
    optimizer_code = optimizer;
    gc_code = gc;
    Py_RETURN_NONE;
}

static PyObject *watch_edges(PyObject *Py_UNUSED(module), PyObject *codes)
{
    uint64_t mask = PyLong_AsUnsignedLongLong(codes);
    if (PyErr_Occurred())
        return NULL;
    edge_codes = mask;
    Py_RETURN_NONE;
}

static PyObject *thread_number(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    Thread *thread = this_thread();
    return thread ? PyLong_FromLong(thread->number) : PyErr_NoMemory();
}

static PyObject *start(PyObject *module, PyObject *Py_UNUSED(unused))
{
    for (Thread *thread = threads; thread; thread = thread->next) {
        drop_open_spans(thread);
        thread->inside = 0;
    }
    PyObject *stale = drain_spans(module, NULL);
    if (!stale)
        return NULL;
    Py_DECREF(stale);
    log_length = lost_events = 0;
    awake = 0;
    recording = 1;
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    recording = 0;
    int64_t time = now();
    for (Thread *thread = threads; thread; thread = thread->next)
        while (thread->depth > 0)
            close_span(thread, thread->depth - 1, time);
    Py_RETURN_NONE;
}

static PyObject *is_recording(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(recording);
}

static PyMethodDef functions[] = {
    {"span", (PyCFunction)(void (*)(void))span, METH_FASTCALL | METH_KEYWORDS,
     "span(name, *, sync=False)\n--\n\n"
     "Time a block (`with span(name):`) or a function (`@span(name)`).\n\n"
     "With `sync=True`, wait for the device at both ends."},
    {"drain_spans", drain_spans, METH_NOARGS, NULL},
    {"mark", mark, METH_VARARGS, NULL},
    {"drain_events", drain_events, METH_NOARGS, NULL},
    {"before_optimizer", before_optimizer, METH_VARARGS, NULL},
    {"after_optimizer", after_optimizer, METH_VARARGS, NULL},
    {"on_gc", on_gc, METH_VARARGS, NULL},
    {"now_ns", now_ns, METH_NOARGS, NULL},
    {"set_hook", set_hook, METH_VARARGS, NULL},
    {"set_codes", set_codes, METH_VARARGS, NULL},
    {"watch_edges", watch_edges, METH_O, NULL},
    {"thread_number", thread_number, METH_NOARGS, NULL},
    {"start", start, METH_NOARGS, NULL},
    {"stop", stop, METH_NOARGS, NULL},
    {"is_recording", is_recording, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record._core", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

static int add_type(PyObject *module, PyType_Spec *spec)
{
    PyObject *type = PyType_FromSpec(spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *types = PyImport_ImportModule("types"), *module = NULL;
    int ready = types && (method_type = PyObject_GetAttrString(types, "MethodType")) &&
                (span_cache = PyDict_New()) && (busy_spans = PyList_New(0)) &&
                (shape_name = PyUnicode_InternFromString("shape")) &&
                (data_name = PyUnicode_InternFromString("data")) &&
                (is_cpu_name = PyUnicode_InternFromString("is_cpu")) &&
                (generation_name = PyUnicode_InternFromString("generation")) &&
                (module = PyModule_Create(&definition)) &&
                PyModule_AddObjectRef(module, "span_cache", span_cache) == 0 &&
                add_type(module, &span_spec) == 0 && add_type(module, &probe_spec) == 0;
    Py_XDECREF(types);
    if (!ready)
        Py_CLEAR(module);
    return module;
}
