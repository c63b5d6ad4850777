/* Spans, aggregated as they close. */
#define SUB_BITS 4 /* 16 buckets per power of two: a bucket's middle is within 3.2% */
#define BUCKETS 768

#define MAX_CALLS 16384

static PyObject *span_cache, *busy_spans;

typedef struct {
    PyObject *name;
    int64_t start_ns, end_ns;
    int32_t thread;
} Call;

static Call calls[MAX_CALLS];
static Py_ssize_t call_count;
static int64_t shortest_call_ns;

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
    thread->tag->span = thread->depth ? (uintptr_t)thread->stack[thread->depth - 1].span : 0;

    Span *span = closed.span;
    int outermost = 1;
    if (--span->open > 0)
        while (outermost && at-- > 0)
            outermost = thread->stack[at].span != span;

    int64_t ns = time - closed.start_ns;
    if (ns >= shortest_call_ns && call_count < MAX_CALLS)
        calls[call_count++] = (Call){Py_NewRef(span->name), closed.start_ns, time, thread->number};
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

static inline int close_innermost(Thread *thread, Span *span, int64_t time)
{
    Py_ssize_t at = thread ? thread->depth - 1 : -1;
    while (at >= 0 && thread->stack[at].span != span)
        at--;
    if (at >= 0)
        close_span(thread, at, time);
    return at >= 0;
}

static PyObject *span_enter(PyObject *self, PyObject *Py_UNUSED(unused))
{
    if (!recording)
        return Py_NewRef(self);
    if (wake() < 0 || call_hook(ON_SPAN, self, Py_True, NULL) < 0)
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
    thread->tag->span = (uintptr_t)self;
    Py_INCREF(self);
    return self;
}

static PyObject *span_exit(PyObject *self, PyObject *const *Py_UNUSED(args),
                           Py_ssize_t Py_UNUSED(count))
{
    if (((Span *)self)->open) {
        int64_t time = now();
        /* A generator can take its open span along to another thread. */
        if (!close_innermost(this_thread(), (Span *)self, time))
            for (Thread *thread = threads; thread; thread = thread->next)
                if (close_innermost(thread, (Span *)self, time))
                    break;
        if (call_hook(ON_SPAN, self, Py_False, NULL) < 0)
            return NULL;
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

static int span_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Span *)self)->bound[0]);
    Py_VISIT(((Span *)self)->bound[1]);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static int span_clear(PyObject *self)
{
    Py_CLEAR(((Span *)self)->bound[0]);
    Py_CLEAR(((Span *)self)->bound[1]);
    return 0;
}

static void span_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    span_clear(self);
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
    {"__exit__", FAST(span_exit), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};
static PyGetSetDef span_fields[] = {{"name", span_name, NULL, NULL, NULL}, {0}};
static PyType_Slot span_slots[] = {
    {Py_tp_new, span_new},         {Py_tp_dealloc, span_dealloc},
    {Py_tp_methods, span_methods}, {Py_tp_getset, span_fields},
    {Py_tp_clear, span_clear},     {Py_tp_traverse, span_traverse},
    {0, NULL},
};
static PyType_Spec span_spec = {
    "stepwatch.record.native._core.SpanBase", sizeof(Span), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, span_slots,
};

/* Stands in the span type for one of its two methods, and binds it once for each span. */
typedef struct {
    PyObject_HEAD
    PyObject *method;
    int index;
} BoundOnce;

static PyTypeObject *span_type;

static PyObject *bind_once(PyObject *self, PyObject *object, PyObject *type)
{
    BoundOnce *once = (BoundOnce *)self;
    if (!object || !PyObject_TypeCheck(object, span_type))
        return Py_NewRef(once->method);
    PyObject **bound = &((Span *)object)->bound[once->index];
    if (!*bound) {
        descrgetfunc bind = (descrgetfunc)PyType_GetSlot(Py_TYPE(once->method), Py_tp_descr_get);
        PyObject *made = bind(once->method, object, type);
        if (!made || *bound) /* a collection has let another thread get there first */
            return made;
        *bound = made;
    }
    Py_INCREF(*bound);
    return *bound;
}

static int bind_span_methods_once(PyObject *module)
{
    static PyType_Slot slots[] = {{Py_tp_descr_get, bind_once}, {0, NULL}};
    static PyType_Spec spec = {
        "stepwatch.record.native._core.BoundOnce", sizeof(BoundOnce), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots,
    };
    PyObject *type = PyType_FromSpec(&spec), *owner = PyObject_GetAttrString(module, "SpanBase");
    int failed = !type || !owner;
    span_type = (PyTypeObject *)owner;
    for (int index = 0; !failed && index < 2; index++) {
        const char *name = span_methods[index].ml_name;
        BoundOnce *once = (BoundOnce *)PyType_GenericAlloc((PyTypeObject *)type, 0);
        failed = !once || !(once->method = PyObject_GetAttrString(owner, name));
        if (!failed) {
            once->index = index;
            failed = PyObject_SetAttrString(owner, name, (PyObject *)once) < 0;
        }
        Py_XDECREF((PyObject *)once);
    }
    Py_XDECREF(type);
    return -failed;
}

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

static int name_span(PyObject *names, Span *span)
{
    PyObject *key = PyLong_FromVoidPtr(span);
    int result = key ? PyDict_SetItem(names, key, span->name) : -1;
    Py_XDECREF(key);
    return result;
}

static PyObject *span_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *names = PyDict_New();
    int failed = !names;
    for (Py_ssize_t i = 0; !failed && i < PyList_Size(busy_spans); i++)
        failed = name_span(names, (Span *)PyList_GetItem(busy_spans, i));
    for (Thread *thread = threads; thread; thread = thread->next)
        for (Py_ssize_t i = 0; !failed && i < thread->depth; i++)
            failed = name_span(names, thread->stack[i].span);
    if (failed)
        Py_CLEAR(names);
    return names;
}

static void drop_calls(Call *dropped, Py_ssize_t count)
{
    while (count > 0)
        Py_DECREF(dropped[--count].name);
}

static PyObject *drain_calls(PyObject *Py_UNUSED(module), PyObject *shortest)
{
    int64_t shortest_ns = PyLong_AsLongLong(shortest);
    if (shortest_ns == -1 && PyErr_Occurred())
        return NULL;
    shortest_call_ns = shortest_ns;
    /* Copied first, as above. */
    Py_ssize_t count = call_count;
    Call *taken = malloc((count + 1) * sizeof *taken);
    if (!taken)
        return PyErr_NoMemory();
    memcpy(taken, calls, count * sizeof *taken);
    call_count = 0;

    PyObject *rows = PyList_New(0);
    for (Py_ssize_t i = 0; rows && i < count; i++) {
        PyObject *row = Py_BuildValue("LLiO", (long long)taken[i].start_ns,
                                      (long long)taken[i].end_ns, taken[i].thread, taken[i].name);
        if (!row || PyList_Append(rows, row) < 0)
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    drop_calls(taken, count);
    free(taken);
    return rows;
}
