/* Counts steps as they happen, by rules that are set from Python. counter.py explains the flags. */
#define RAISED (-1) /* the detail of a call that ended in an exception */
#define MAX_RULES 128
#define COUNTS 5
#define REMEMBERED 4 /* outcomes for each code, which fill one cache line */

enum {
    SEEN_SAME_ID, SEEN_RAISED = SEEN_SAME_ID + ID_SLOTS, SEEN_NONZERO, SEEN_ODD, SEEN_HOLDS_ONE,
    SEEN_HOLDS_MORE, SEEN_OWES, DO_COUNT, DO_KEEP_ID = DO_COUNT + COUNTS,
    DO_RING = DO_KEEP_ID + ID_SLOTS, DO_RING_EARLY, DO_OWE, DO_FORGIVE_ONE, DO_PAY, DO_FORGIVE,
    DO_FORGET, DO_HOLD, UNFINISHED = 32
};
#define FLAG(bit) ((uint64_t)1 << (bit))
#define HAS(flags, bit) ((int)((flags) >> (bit) & 1))
#define BETWEEN(first, end) (FLAG(end) - FLAG(first))
#define KEPT_FLAGS (~(FLAG(UNFINISHED) - 1))
#define RINGS (1 << DO_RING)
#define EARLY (1 << DO_RING_EARLY)

typedef struct {
    uint64_t codes, when, unless, clears, sets;
} Rule;

typedef struct {
    uint64_t before, after;
} Outcome;

static Rule rules[MAX_RULES];
static int rule_count;
static Outcome outcomes[64][REMEMBERED];
static uint64_t counted_codes, codes_that_read_ids;
static long long counts[COUNTS], paid, unfinished, alarm_at = LLONG_MAX;

RARE static uint64_t apply_rules(int code, uint64_t before)
{
    uint64_t flags = before;
    for (const Rule *rule = rules; rule < rules + rule_count; rule++)
        if (HAS(rule->codes, code) && (flags & rule->when) == rule->when && !(flags & rule->unless))
            flags = (flags & ~rule->clears) | rule->sets;
    memmove(outcomes[code] + 1, outcomes[code], (REMEMBERED - 1) * sizeof(Outcome));
    outcomes[code][0] = (Outcome){before, flags};
    return flags;
}

static inline uint64_t outcome_of(int code, uint64_t before)
{
    for (int i = 0; i < REMEMBERED; i++)
        if (outcomes[code][i].before == before)
            return outcomes[code][i].after;
    return apply_rules(code, before);
}

RARE static void revise_tallies(Counter *counter, uint64_t flags)
{
    int64_t before = counter->owed;
    int64_t owed = before + HAS(flags, DO_OWE) - (HAS(flags, DO_FORGIVE_ONE) && before);
    int64_t paying = HAS(flags, DO_PAY) ? owed : 0;
    counter->owed = flags & (FLAG(DO_PAY) | FLAG(DO_FORGIVE) | FLAG(DO_FORGET)) ? 0 : owed;
    counter->held = HAS(flags, DO_FORGET) ? 0 : counter->held + before - counter->owed - paying;
    counts[0] += paying;
    paid += paying;
    unfinished += counter->owed - before;
}

/* Returns RINGS if the hook is to be called, and EARLY if that is before the event is logged.
   Every event passes here, so each part is skipped where the flags don't ask for it. */
static inline int count_event(Counter *counter, int code, int64_t detail)
{
    if (!HAS(counted_codes, code))
        return 0;
    uint64_t before = counter->flags;
    if (detail)
        before |= FLAG(SEEN_NONZERO) | (detail == RAISED) << SEEN_RAISED | (detail & 1) << SEEN_ODD;
    if (HAS(codes_that_read_ids, code))
        for (int slot = 0; slot < ID_SLOTS; slot++)
            before |= (detail == counter->ids[slot]) << (SEEN_SAME_ID + slot);
    uint64_t flags = outcome_of(code, before);

    counter->flags = flags & (KEPT_FLAGS | BETWEEN(SEEN_HOLDS_ONE, DO_COUNT));
    unfinished += HAS(flags, UNFINISHED) - HAS(before, UNFINISHED);
    if (!(flags & BETWEEN(DO_COUNT, DO_HOLD + 1)))
        return 0;
    if (flags & BETWEEN(DO_COUNT, DO_KEEP_ID))
        for (int i = 0; i < COUNTS; i++)
            counts[i] += HAS(flags, DO_COUNT + i);
    if (flags & BETWEEN(DO_KEEP_ID, DO_RING))
        for (int slot = 0; slot < ID_SLOTS; slot++)
            if (HAS(flags, DO_KEEP_ID + slot))
                counter->ids[slot] = detail;
    if (flags & BETWEEN(DO_OWE, DO_HOLD))
        revise_tallies(counter, flags);
    if (flags & (FLAG(DO_COUNT) | BETWEEN(DO_OWE, DO_HOLD + 1))) {
        counter->held += HAS(flags, DO_HOLD) - (HAS(flags, DO_COUNT) && counter->held);
        counter->flags = (flags & KEPT_FLAGS) | (counter->held > 0) << SEEN_HOLDS_ONE |
                         (counter->held > 1) << SEEN_HOLDS_MORE | (counter->owed > 0) << SEEN_OWES;
    }
    int is_due = flags & (3 << DO_COUNT | FLAG(DO_PAY)) && counts[0] + counts[1] >= alarm_at;
    return (int)(flags & (RINGS | EARLY)) | (is_due ? RINGS : 0);
}

static PyObject *set_rules(PyObject *Py_UNUSED(module), PyObject *table)
{
    size_t size = PyBytes_Check(table) ? (size_t)PyBytes_Size(table) : SIZE_MAX;
    if (size > sizeof rules || size % sizeof(Rule))
        return PyErr_Format(PyExc_ValueError, "expected up to %d packed rules", MAX_RULES);
    memcpy(rules, PyBytes_AsString(table), size);
    rule_count = (int)(size / sizeof(Rule));
    memset(outcomes, 0xff, sizeof outcomes); /* no state is like that */
    counted_codes = codes_that_read_ids = 0;
    for (const Rule *rule = rules; rule < rules + rule_count; rule++) {
        counted_codes |= rule->codes;
        if ((rule->when | rule->unless) & BETWEEN(SEEN_SAME_ID, SEEN_RAISED))
            codes_that_read_ids |= rule->codes;
    }
    Py_RETURN_NONE;
}

static PyObject *get_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return Py_BuildValue("LLLLLLL", counts[0], counts[1], counts[2], counts[3], counts[4], paid,
                         unfinished);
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
