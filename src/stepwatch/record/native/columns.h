/* Passes over thousands of packed events or rows, which Python would make an object of each. */
#define SEARCH_STRIDE 64 /* events */
#define MAX_PHASES 32
#define MAX_LONGEST 16

static int is_alike(const Event *a, const Event *b)
{
    return a->detail == b->detail && a->code == b->code && a->thread == b->thread;
}

static PyObject *all_concern(PyObject *Py_UNUSED(module), PyObject *args)
{
    int thread, others = 0;
    const Event *events;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "iy#", &thread, &events, &size))
        return NULL;
    for (Py_ssize_t i = 0; i < size / (Py_ssize_t)sizeof *events; i++)
        others |= events[i].thread != thread && events[i].thread != ALL_THREADS;
    return PyBool_FromLong(!others);
}

/* How many of the events are like the one that comes `period` earlier, or are the first. */
static Py_ssize_t periodic_length(const Event *events, Py_ssize_t count, Py_ssize_t period)
{
    Py_ssize_t length = period;
    while (length < count && is_alike(events + length, events + length - period))
        length++;
    return length;
}

static PyObject *find_runs(PyObject *Py_UNUSED(module), PyObject *args)
{
    const Event *events;
    Py_ssize_t size;
    int max_period, min_repeats;
    if (!PyArg_ParseTuple(args, "y#ii", &events, &size, &max_period, &min_repeats))
        return NULL;
    PyObject *runs = PyList_New(0);
    Py_ssize_t count = size / sizeof *events;
    for (Py_ssize_t at = 0, covered; runs && at + min_repeats <= count; at += covered) {
        covered = SEARCH_STRIDE;
        for (Py_ssize_t period = 1; period <= max_period && at + period <= count; period++) {
            Py_ssize_t length = periodic_length(events + at, count - at, period);
            if (length < period + max_period)
                continue;
            Py_ssize_t repeats = length / period;
            covered = repeats * period > covered ? repeats * period : covered;
            if (repeats > min_repeats) {
                PyObject *run = Py_BuildValue("nnn", at, period, repeats);
                if (!run || PyList_Append(runs, run) < 0)
                    Py_CLEAR(runs);
                Py_XDECREF(run);
            }
            break;
        }
    }
    return runs;
}

static PyObject *repeat_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    const Event *events;
    const uint8_t *phases, *lags;
    const char *row;
    Py_ssize_t size, first, count, period, lag_count, row_size;
    int phase_count;
    if (!PyArg_ParseTuple(args, "y#nny#y#y#i", &events, &size, &first, &count, &phases, &period,
                          &lags, &lag_count, &row, &row_size, &phase_count))
        return NULL;
    Py_ssize_t event_count = size / sizeof *events;
    Py_ssize_t times_size = sizeof(int64_t) + (Py_ssize_t)sizeof(float) * phase_count;
    int fits = period && period == lag_count && 0 <= phase_count && phase_count <= MAX_PHASES &&
               times_size <= row_size && first >= 0 && first <= event_count && count >= 0 &&
               count <= (event_count - first) / period;
    for (Py_ssize_t i = 0; fits && i < period; i++)
        fits = phases[i] < phase_count && first + i - lags[i] * period > 0;
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "the steps lie beyond the events or the row");
    PyObject *rows = PyBytes_FromStringAndSize(NULL, count * row_size);
    char *to = rows ? PyBytes_AsString(rows) : NULL;
    int64_t start_ns;
    memcpy(&start_ns, row, sizeof start_ns);
    for (Py_ssize_t n = 0; to && n < count; n++, to += row_size) {
        int64_t phase_ns[MAX_PHASES];
        memcpy(to, row, row_size);
        memcpy(to, &start_ns, sizeof start_ns);
        memset(to + sizeof start_ns, 0, times_size - sizeof start_ns);
        for (Py_ssize_t i = 0; i < period; i++)
            phase_ns[phases[i]] = 0;
        for (Py_ssize_t i = 0; i < period; i++) {
            const Event *event = events + first + (n - lags[i]) * period + i;
            int64_t length_ns = event->time_ns - event[-1].time_ns;
            float so_far_ns = (float)(phase_ns[phases[i]] += length_ns);
            memcpy(to + sizeof start_ns + phases[i] * sizeof(float), &so_far_ns, sizeof(float));
            start_ns += length_ns;
        }
    }
    return rows;
}

static PyObject *longest_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *rows;
    Py_ssize_t size, row_size, first;
    long long end_ns;
    unsigned skipped;
    int count;
    if (!PyArg_ParseTuple(args, "y#nLnIi", &rows, &size, &row_size, &end_ns, &first, &skipped,
                          &count))
        return NULL;
    if (row_size < (Py_ssize_t)(sizeof(int64_t) + sizeof(uint32_t)) || first < 0 || count < 1 ||
        count > MAX_LONGEST)
        return PyErr_Format(PyExc_ValueError, "the rows are too short, or too many are asked for");
    struct {
        Py_ssize_t index;
        long long ns;
    } longest[MAX_LONGEST + 1] = {{0}};
    for (Py_ssize_t index = size / row_size - 1; index >= first; index--) {
        int64_t start_ns;
        uint32_t flags;
        memcpy(&start_ns, rows + index * row_size, sizeof start_ns);
        memcpy(&flags, rows + (index + 1) * row_size - sizeof flags, sizeof flags);
        int place = count;
        for (; !(flags & skipped) && place && end_ns - start_ns >= longest[place - 1].ns; place--)
            longest[place] = longest[place - 1];
        longest[place].index = index;
        longest[place].ns = end_ns - start_ns;
        end_ns = start_ns;
    }
    PyObject *found = PyList_New(0);
    for (int i = 0; found && i < count && longest[i].ns > 0; i++) {
        PyObject *row = Py_BuildValue("nL", longest[i].index, longest[i].ns);
        if (!row || PyList_Append(found, row) < 0)
            Py_CLEAR(found);
        Py_XDECREF(row);
    }
    return found;
}
