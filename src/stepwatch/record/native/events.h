/* The log of timed events. Codes mean nothing here, except that `code + 1` ends `code`. */
#define LOG_FULL 65536
#define LOG_LIMIT (4 * LOG_FULL)
#define ALL_THREADS (-1)
#define IS_A(type, value) (Py##type##_CheckExact(value) || Py##type##_Check(value)) /* no call */

static PyObject *generation_name;

typedef struct {
    int64_t time_ns, detail;
    int32_t code, thread;
} Event;

static Event *event_log;
static Py_ssize_t log_length, log_capacity, lost_events;
static uint64_t edge_codes, ignored_codes;
static int optimizer_code, gc_code, backward_code;

RARE static int call_edge_hook(Thread *thread, Event event)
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

RARE static int grow_log(void)
{
    Py_ssize_t capacity = log_capacity ? log_capacity * 2 : 1024;
    Event *grown = capacity > LOG_LIMIT ? NULL : realloc(event_log, capacity * sizeof *grown);
    if (!grown) {
        lost_events++;
        return 0;
    }
    event_log = grown;
    log_capacity = capacity;
    return 1;
}

static inline int append_event(Thread *thread, int32_t number, int code, int64_t detail)
{
    if (log_length == log_capacity && !grow_log())
        return 0;
    Event event = {now(), detail, code, number};
    event_log[log_length++] = event;
    return (edge_codes >> code & 1) && !thread->in_edge_hook ? call_edge_hook(thread, event) : 0;
}

static int log_event_of(Thread *thread, int code, int64_t detail)
{
    if (!recording || !thread || (!awake && (ignored_codes >> code & 1)))
        return 0;
    if (are_raised && !is_own_thread() && collect_if_due() < 0)
        return -1;
    if (wake() < 0 || (log_length >= LOG_FULL && call_hook(ON_FULL, NULL, NULL, NULL) < 0))
        return -1;
    int ring = count_event(&thread->counter, code, detail);
    if (ring == (RINGS | EARLY) && call_hook(ON_STEP, NULL, NULL, NULL) < 0)
        return -1;
    if (append_event(thread, thread->number, code, detail) < 0)
        return -1;
    return ring == RINGS ? call_hook(ON_STEP, NULL, NULL, NULL) : 0;
}

static int log_event(int code, int64_t detail)
{
    return recording ? log_event_of(this_thread(), code, detail) : 0;
}

static int check_code(long code)
{
    if (code >= 0 && code < 63)
        return 1;
    PyErr_SetString(PyExc_ValueError, "an event code is 0 to 62");
    return 0;
}

static PyObject *mark(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count < 1 || count > 2)
        return PyErr_Format(PyExc_TypeError, "mark() takes a code and perhaps a detail");
    long code = PyLong_AsLong(args[0]);
    int64_t detail = count == 2 && code != -1 ? PyLong_AsLongLong(args[1]) : 0;
    if (((code == -1 || detail == -1) && PyErr_Occurred()) || !check_code(code) ||
        log_event((int)code, detail) < 0)
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *mark_for(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number, code;
    long long detail;
    if (!PyArg_ParseTuple(args, "iiL", &number, &code, &detail) || !check_code(code))
        return NULL;
    Thread *thread = recording ? this_thread() : NULL;
    if (thread && append_event(thread, number, code, detail) < 0)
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

static PyObject *before_optimizer(PyObject *Py_UNUSED(module), PyObject *const *args,
                                  Py_ssize_t count)
{
    if (count != 3 || !IS_A(Tuple, args[1]) || !IS_A(Dict, args[2]))
        Py_RETURN_NONE;
    if (log_event(optimizer_code, (intptr_t)args[0]) < 0)
        return NULL;
    if (hooks[WRAP_CLOSURE] && (Py_SIZE(args[1]) > 1 || PyDict_Size(args[2]) > 0))
        return PyObject_CallFunctionObjArgs(hooks[WRAP_CLOSURE], args[1], args[2], NULL);
    Py_RETURN_NONE;
}

static PyObject *after_optimizer(PyObject *Py_UNUSED(module), PyObject *const *Py_UNUSED(args),
                                 Py_ssize_t Py_UNUSED(count))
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
        append_event(thread, ALL_THREADS, gc_code + stopping, PyLong_AsLong(generation)) < 0)
        return raise_afterwards();
    Py_RETURN_NONE;
}

/* The same holds for the end of an object. */
static PyObject *on_dropped(PyObject *Py_UNUSED(module), PyObject *args)
{
    int code;
    long long detail;
    PyObject *reference;
    if (!PyArg_ParseTuple(args, "iLO", &code, &detail, &reference) || !check_code(code))
        return NULL;
    Thread *thread = recording ? this_thread() : NULL;
    if (thread) {
        count_event(&thread->counter, code, detail);
        if (append_event(thread, thread->number, code, detail) < 0)
            return raise_afterwards();
    }
    Py_RETURN_NONE;
}
