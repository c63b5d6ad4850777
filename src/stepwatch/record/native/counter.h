/* Counts steps as they happen, by a table of rules that is set from Python. */
#define STATES 32
#define COLUMNS 128 /* two for each code: the second for a call that raised */
#define COUNTERS 4
#define FIRST_COUNTER_BIT 5
#define RINGS (1 << 9)
#define EARLY (1 << 10)
#define STEP_COUNTERS (3 << FIRST_COUNTER_BIT)

static uint16_t rules[STATES][COLUMNS];
static long long counts[COUNTERS], alarm_at = LLONG_MAX;

/* Returns the rule, with RINGS set if the hook is to be called. */
static inline int count_event(Thread *thread, int code, int raised)
{
    int rule = rules[thread->counting_state][2 * code + raised];
    thread->counting_state = rule & (STATES - 1);
    for (int i = 0; i < COUNTERS; i++)
        counts[i] += rule >> (FIRST_COUNTER_BIT + i) & 1;
    return rule & STEP_COUNTERS && counts[0] + counts[1] >= alarm_at ? rule | RINGS : rule;
}

static PyObject *set_rules(PyObject *Py_UNUSED(module), PyObject *table)
{
    if (!PyBytes_Check(table) || PyBytes_Size(table) != sizeof rules)
        return PyErr_Format(PyExc_ValueError, "the rules must be %zu bytes", sizeof rules);
    memcpy(rules, PyBytes_AsString(table), sizeof rules);
    Py_RETURN_NONE;
}

static PyObject *get_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return Py_BuildValue("LLLL", counts[0], counts[1], counts[2], counts[3]);
}

static PyObject *set_alarm(PyObject *Py_UNUSED(module), PyObject *at)
{
    long long value = at == Py_None ? LLONG_MAX : PyLong_AsLongLong(at);
    if (value == -1 && PyErr_Occurred())
        return NULL;
    alarm_at = value;
    Py_RETURN_NONE;
}

static int call_soon_hook(void *Py_UNUSED(unused))
{
    return call_hook(SOON, NULL, NULL, NULL);
}

static PyObject *call_soon(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(Py_AddPendingCall(call_soon_hook, NULL) == 0);
}
