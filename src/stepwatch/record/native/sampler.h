/* Samples every thread at random moments, and takes no GIL for it. */
#define LOG_BYTES (1 << 20)
#define MAX_HINTS 2048
#define CPU_CLOCK(thread_id) ((clockid_t)(~(unsigned)(thread_id) << 3 | 6))
#define SUSPENDED_NS 3000000000
#define LATE_NS 500000
#define ALL_THE_TIME 0.97 /* less what our own samples take from it */
#define ANSWERS 127
#define ALWAYS_ASKED 4
#define ASKED_EVERY 6
#define ASKED_AT_LEAST_EVERY 24
#define LISTED_EVERY 64 /* a new thread may have the address of one of ours that has ended */
#define OWN_THREAD (-1) /* in place of a native id */

enum { RUNNING = 1, BLOCKED = 2, GIL_HELD = 4 }; /* as in store/samples.py */

typedef struct {
    int64_t time_ns;
    double weight_ns;
    unsigned long ident;
    uintptr_t span;
    int32_t number, state, depth;
    int64_t words[]; /* as `read_stacks` packs them */
} Entry;

/* The collector swaps it for an empty one. */
typedef struct {
    size_t length;
    int hint_count, is_full;
    Frame hints[MAX_HINTS]; /* one for each code, by its hash */
    _Alignas(Entry) char entries[LOG_BYTES];
} Log;

typedef struct {
    unsigned long ident;
    int native_id, was_seen, is_known, blocks_with_gil, was_running, is_still;
    int64_t cpu_ns, seen_ns;
    uintptr_t root;
    Entry *last; /* in the current log */
} Watched;

/* Mapped apart from the script's heap. There it would fill the gaps that a step's tensors reuse,
 * and push them to the heap's end, whose pages malloc gives back and faults in at every step. */
typedef struct {
    Log logs[2];
    Watched watched[MAX_THREADS];
} Room;

typedef struct {
    PyObject_HEAD
    Room *room;
    Layout layout;
    const Tags *tags;
    pid_t process;
    volatile long turn;
    volatile double period_ns;
    int64_t due_ns;
    uint64_t random;
    pthread_mutex_t lock; /* guards all that follows */
    long taken, late;
    int64_t cpu_ns;
    Log *log, *spare;
    int count;
    Watched *watched;
} Sampler;

typedef struct {
    uintptr_t place;
    unsigned samples, next_asked;
    int runs;
} Answer;

/* Only what the sampling thread uses. */
typedef struct {
    Memory memory;
    Walk walk;
    Answer answers[ANSWERS];
    Threads threads;
} Desk;

/* Our own generator, since the script's has been seeded. */
static double draw(Sampler *sampler)
{
    sampler->random = sampler->random * 6364136223846793005u + 1442695040888963407u;
    return (double)(sampler->random >> 11) / (double)((uint64_t)1 << 53);
}

static int is_runnable(int thread_id)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/self/task/%d/stat", thread_id);
    int file = open(text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    text[length > 0 ? length : 0] = 0;
    char *name_end = strrchr(text, ')');
    return name_end && name_end[1] && name_end[2] == 'R';
}

/* A thread that stands still may only wait for a core, as it does when we have taken that. Asking
 * costs as much as the rest of a sample, so where a thread often is, the last answer stands for
 * some more. All code with the GIL counts as one place, until some of it is seen to block. */
static int is_running(Desk *desk, Watched *watched)
{
    if (read_clock(CPU_CLOCK(watched->native_id)) > watched->cpu_ns)
        return 1;
    const Walk *walk = &desk->walk;
    int is_anywhere = walk->has_gil && !watched->blocks_with_gil;
    uintptr_t place = watched->ident + walk->has_gil +
                      (is_anywhere ? 0 : walk->frames[0].code + walk->frames[0].offset);
    Answer *answer = desk->answers + place % ANSWERS;
    if (answer->place != place)
        *answer = (Answer){place, 0, 0, 0};
    if (++answer->samples <= ALWAYS_ASKED || answer->samples >= answer->next_asked) {
        unsigned gap = ASKED_EVERY + answer->samples / 8;
        answer->next_asked = answer->samples + Py_MIN(gap, ASKED_AT_LEAST_EVERY);
        answer->runs = is_runnable(watched->native_id);
    }
    watched->blocks_with_gil |= walk->has_gil && !answer->runs;
    return answer->runs;
}

static Watched *watched_with(Sampler *sampler, unsigned long ident)
{
    for (int i = 0; i < sampler->count; i++)
        if (sampler->watched[i].ident == ident)
            return sampler->watched + i;
    if (sampler->count == MAX_THREADS)
        return NULL;
    sampler->watched[sampler->count] = (Watched){.ident = ident};
    return sampler->watched + sampler->count++;
}

static void add_hint(Log *log, const Frame *frame)
{
    size_t at = (frame->code >> 4) * 2654435761u % MAX_HINTS;
    while (log->hints[at].code && log->hints[at].code != frame->code)
        at = (at + 1) % MAX_HINTS;
    if (log->hints[at].code || log->hint_count < MAX_HINTS - 1) {
        log->hint_count += !log->hints[at].code;
        log->hints[at] = *frame;
    }
}

static Entry *add_entry(Log *log, const Entry *head, const Walk *walk)
{
    size_t size = sizeof *head + 2 * walk->depth * sizeof *head->words;
    if ((log->is_full |= log->length + size > LOG_BYTES))
        return NULL;
    Entry *entry = (Entry *)(log->entries + log->length);
    log->length += size;
    *entry = *head;
    entry->time_ns = walk->time_ns;
    entry->span = walk->span;
    entry->depth = walk->depth;
    for (int i = 0; i < walk->depth; i++) {
        entry->words[2 * i] = (int64_t)walk->frames[i].code;
        entry->words[2 * i + 1] = walk->frames[i].offset;
        add_hint(log, walk->frames + i);
    }
    return entry;
}

static const Tag *tag_of(const Tags *tags, unsigned long ident)
{
    for (int i = 0; i < tags->used; i++)
        if (tags->slots[i].ident == ident)
            return tags->slots + i;
    return NULL;
}

static int64_t cpu_time_of(const Watched *watched)
{
    return watched->native_id > 0 ? read_clock(CPU_CLOCK(watched->native_id)) : -1;
}

/* Mostly only the main thread has run, and then the others' states are as they were. */
static int update_threads(Sampler *sampler, Desk *desk)
{
    Threads *threads = &desk->threads;
    ThreadState *main = NULL;
    int is_same = threads->newest && threads->newest == newest_thread(threads->interpreter) &&
                  sampler->taken % LISTED_EVERY;
    for (ThreadState *state = threads->states; is_same && state < threads->states + threads->count;
         state++) {
        Watched *watched = watched_with(sampler, STATE_FIELD(state, sampler->layout.ident));
        if (is_lasting(state->address, sizeof state->words))
            main = state;
        else if (!watched || !watched->seen_ns)
            is_same = watched && watched->native_id == OWN_THREAD;
        else if (watched->native_id != OWN_THREAD)
            is_same = watched->is_still =
                watched->cpu_ns >= 0 && cpu_time_of(watched) == watched->cpu_ns;
    }
    if (is_same && main && read_state(desk->memory.self, main->address, main))
        return threads->count;
    return list_threads(desk->memory.self, threads);
}

static void sample_thread(Sampler *sampler, Desk *desk, ThreadState *state, Watched *watched,
                          double weight_ns, int is_gil_taken)
{
    if (!watched->native_id && sampler->layout.native_id != ABSENT)
        watched->native_id = (int)STATE_FIELD(state, sampler->layout.native_id);
    int64_t cpu_ns = watched->is_still ? watched->cpu_ns : cpu_time_of(watched);
    if (cpu_ns < 0) /* it may have ended, and a new one have its ident */
        watched->native_id = watched->is_known = 0;
    int has_run = cpu_ns < 0 || cpu_ns != watched->cpu_ns;
    int64_t now_ns = read_clock(CLOCK_MONOTONIC);
    double busy_share = (double)(cpu_ns - watched->cpu_ns) / (now_ns - watched->seen_ns + 1);
    watched->cpu_ns = cpu_ns;
    watched->seen_ns = now_ns;

    Entry head = {0, weight_ns, watched->ident, 0, -1, BLOCKED | GIL_HELD * is_gil_taken, 0};
    Entry *last = watched->last, *entry = NULL;
    const Tag *tag = desk->walk.tag = tag_of(sampler->tags, watched->ident);
    head.number = tag ? tag->number : -1;
    /* Most threads sleep. Only those that may run a loop, or be autograd's, need each moment. */
    int is_as_before =
        !has_run && last && last->state & BLOCKED && head.number < 0 && watched->is_known;
    if (!is_as_before) {
        Walk *walk = &desk->walk;
        if (!walk_frames(&sampler->layout, &desk->memory, state, watched->root, walk) ||
            !walk->depth) {
            if (!sampler->log->is_full) /* or no later sample could be added to anything */
                watched->last = NULL; /* it is no longer there */
            return;
        }
        watched->root = walk->root ? walk->root : watched->root;
        if (cpu_ns < 0)
            head.state = GIL_HELD * walk->has_gil;
        else if (has_run ? busy_share > ALL_THE_TIME || is_running(desk, watched)
                         : watched->was_running && is_runnable(watched->native_id))
            head.state = RUNNING | GIL_HELD * walk->has_gil; /* even if it has no core */
        watched->was_running = head.state & RUNNING;
        entry = add_entry(sampler->log, &head, walk);
    }
    if (entry)
        watched->last = entry;
    else if (last) /* a full log means that one call keeps the GIL from the collector */
        last->weight_ns += weight_ns;
}

static void sample_threads(Sampler *sampler, Desk *desk, double weight_ns)
{
    const Layout *layout = &sampler->layout;
    ThreadState *states = desk->threads.states;
    int count = update_threads(sampler, desk), is_gil_taken = 0, kept = 0;
    for (int i = 0; i < count; i++) {
        Watched *watched = watched_with(sampler, STATE_FIELD(states + i, layout->ident));
        is_gil_taken |=
            watched && watched->native_id != OWN_THREAD && has_gil(layout, states + i);
    }
    for (int i = 0; i < count; i++) {
        Watched *watched = watched_with(sampler, STATE_FIELD(states + i, layout->ident));
        /* A thread that is starting has its parent's ident, or none. */
        if (!watched || watched->was_seen || !watched->ident)
            continue;
        watched->was_seen = 1;
        if (watched->native_id != OWN_THREAD)
            sample_thread(sampler, desk, states + i, watched, weight_ns, is_gil_taken);
    }
    for (int i = 0; i < sampler->count; i++)
        if (sampler->watched[i].was_seen) {
            sampler->watched[i].was_seen = sampler->watched[i].is_still = 0;
            sampler->watched[kept++] = sampler->watched[i];
        }
    sampler->count = kept;
}

/* Returns how long the process was suspended, if that is why it has ended. */
static int64_t sample_for_turn(Sampler *sampler, Desk *desk, long turn)
{
    int64_t stopped_ns = 0, cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
    while (!stopped_ns) {
        /* Moments are drawn whatever the script does, and so can't fall in with its steps. */
        double period_ns = sampler->period_ns, weight_ns = period_ns;
        int64_t asleep_ns = read_clock(CLOCK_MONOTONIC);
        int64_t due_ns = sampler->due_ns + (int64_t)(period_ns * (0.5 + draw(sampler)));
        struct timespec due = {due_ns / 1000000000, due_ns % 1000000000};
        while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR) {
        }
        if (sampler->turn != turn)
            break;
        int64_t now_ns = read_clock(CLOCK_MONOTONIC), late_ns = now_ns - due_ns;
        int64_t overslept_ns = asleep_ns > due_ns ? now_ns - asleep_ns : late_ns;
        /* A late sample also stands for the moments that have passed meanwhile. */
        int64_t missed = late_ns > period_ns / 2 ? late_ns / period_ns + draw(sampler) - 0.5 : 0;
        sampler->due_ns = due_ns + (int64_t)(missed * period_ns);
        if (overslept_ns > SUSPENDED_NS)
            stopped_ns = overslept_ns;
        else
            weight_ns += missed * period_ns;

        pthread_mutex_lock(&sampler->lock);
        sample_threads(sampler, desk, weight_ns);
        sampler->late += overslept_ns > LATE_NS;
        if (++sampler->taken % 8 == 0) {
            int64_t before_ns = cpu_ns;
            sampler->cpu_ns += (cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID)) - before_ns;
        }
        pthread_mutex_unlock(&sampler->lock);
    }
    return stopped_ns;
}

static Desk *new_desk(void)
{
    Desk *desk = malloc(sizeof *desk);
    if (desk) {
        memset(desk->walk.links, 0, sizeof desk->walk.links);
        memset(desk->answers, 0, sizeof desk->answers);
        desk->walk.tag = NULL;
        desk->memory.self = own_thread_id();
        desk->threads.count = 0;
        desk->threads.newest = desk->threads.interpreter = NULL;
        desk->threads.states[0].address = (uintptr_t)PyThreadState_Get();
    }
    return desk;
}

static PyObject *sampler_run(PyObject *self, PyObject *turn_number)
{
    Sampler *sampler = (Sampler *)self;
    long turn = PyLong_AsLong(turn_number);
    Desk *desk = PyErr_Occurred() ? NULL : new_desk();
    if (!desk)
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    /* From Python 3.11, the first interpreter is a static variable. */
    PyInterpreterState *interpreter = PyInterpreterState_Get();
    if (newest_thread && sampler->layout.pile_end != ABSENT && !PyInterpreterState_GetID(interpreter))
        desk->threads.interpreter = interpreter;
    PyThreadState *state = PyEval_SaveThread();
    int64_t stopped_ns = sample_for_turn(sampler, desk, turn);
    free(desk);
    PyEval_RestoreThread(state);
    return PyLong_FromLongLong(stopped_ns);
}

static PyObject *sampler_next_turn(PyObject *self, PyObject *Py_UNUSED(unused))
{
    Sampler *sampler = (Sampler *)self;
    sampler->due_ns = read_clock(CLOCK_MONOTONIC);
    return PyLong_FromLong(++sampler->turn);
}

static PyObject *sampler_set_period(PyObject *self, PyObject *period_ns)
{
    double value = PyFloat_AsDouble(period_ns);
    if (!(value >= 1))
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "the period is too short");
    ((Sampler *)self)->period_ns = value;
    Py_RETURN_NONE;
}

/* The script must not wait with us, if the sampling thread has lost its core with the lock. */
static int lock_sampler(Sampler *sampler)
{
    if (sampler->process != getpid()) { /* the lock may have come along held */
        PyErr_SetString(PyExc_RuntimeError, "this sampler is the parent process's");
        return 0;
    }
    while (pthread_mutex_trylock(&sampler->lock) != 0) {
        Py_BEGIN_ALLOW_THREADS
        pthread_mutex_lock(&sampler->lock);
        pthread_mutex_unlock(&sampler->lock);
        Py_END_ALLOW_THREADS
    }
    return 1;
}

static PyObject *sampler_watch(PyObject *self, PyObject *args)
{
    Sampler *sampler = (Sampler *)self;
    unsigned long ident;
    int native_id;
    if (!PyArg_ParseTuple(args, "ki", &ident, &native_id) || !lock_sampler(sampler))
        return NULL;
    Watched *watched = watched_with(sampler, ident);
    if (watched) {
        watched->native_id = native_id;
        watched->is_known = 1;
    }
    pthread_mutex_unlock(&sampler->lock);
    Py_RETURN_NONE;
}

static PyObject *entries_of(const Log *log)
{
    PyObject *entries = PyList_New(0);
    for (size_t at = 0; entries && at < log->length;) {
        const Entry *entry = (const Entry *)(log->entries + at);
        Py_ssize_t size = 2 * entry->depth * sizeof *entry->words;
        PyObject *row = Py_BuildValue("LdkNiKi", (long long)entry->time_ns, entry->weight_ns,
                                      entry->ident,
                                      PyBytes_FromStringAndSize((char *)entry->words, size),
                                      entry->number, (unsigned long long)entry->span, entry->state);
        if (!row || PyList_Append(entries, row) < 0)
            Py_CLEAR(entries);
        Py_XDECREF(row);
        at += sizeof *entry + size;
    }
    return entries;
}

/* Empties them. */
static PyObject *hints_of(Log *log)
{
    PyObject *hints = PyDict_New();
    for (Frame *hint = log->hints; log->hint_count; hint++) {
        if (!hint->code)
            continue;
        PyObject *key = hints ? PyLong_FromVoidPtr((void *)hint->code) : NULL;
        PyObject *both = key ? Py_BuildValue("KK", (unsigned long long)hint->function,
                                             (unsigned long long)hint->globals)
                             : NULL;
        if (!both || PyDict_SetItem(hints, key, both) < 0)
            Py_CLEAR(hints);
        Py_XDECREF(key);
        Py_XDECREF(both);
        hint->code = 0;
        log->hint_count--;
    }
    return hints;
}

static PyObject *sampler_take(PyObject *self, PyObject *Py_UNUSED(unused))
{
    Sampler *sampler = (Sampler *)self;
    if (!lock_sampler(sampler))
        return NULL;
    Log *full = sampler->log;
    sampler->log = sampler->spare;
    sampler->spare = full;
    for (int i = 0; i < sampler->count; i++)
        sampler->watched[i].last = NULL;
    long taken = sampler->taken, late = sampler->late;
    long long cpu_ns = sampler->cpu_ns;
    pthread_mutex_unlock(&sampler->lock);

    int was_enabled = PyGC_Disable(); /* a finalizer could let another thread in here */
    PyObject *hints = hints_of(full), *entries = hints ? entries_of(full) : NULL;
    full->length = full->is_full = 0;
    PyObject *all = entries ? Py_BuildValue("OOllL", entries, hints, taken, late, cpu_ns) : NULL;
    Py_XDECREF(hints);
    Py_XDECREF(entries);
    if (was_enabled)
        PyGC_Enable();
    return all;
}

static PyObject *sampler_read_own(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const Layout *layout = &((Sampler *)self)->layout;
    Desk *desk = new_desk();
    if (!desk)
        return PyErr_NoMemory();
    ThreadState state;
    Walk *walk = &desk->walk;
    int holds = read_state(desk->memory.self, desk->threads.states[0].address, &state) &&
                walk_once(layout, &desk->memory, &state, 0, walk) && walk->has_gil &&
                STATE_FIELD(&state, layout->ident) == PyThread_get_thread_ident();
    if (holds && layout->pile_end != ABSENT) {
        Frame top;
        uintptr_t at = frame_ending_at(layout, &desk->memory, STATE_FIELD(&state, layout->pile_end));
        holds = read_frame(layout, &desk->memory, at, &top) == THREAD &&
                top.code == walk->frames[0].code;
    }
    Py_BEGIN_ALLOW_THREADS
    holds = holds && read_state(desk->memory.self, state.address, &state) &&
            !has_gil(layout, &state);
    Py_END_ALLOW_THREADS
    PyObject *frames = PyList_New(0);
    for (int i = 0; holds && frames && i < walk->depth; i++) {
        const Frame *frame = walk->frames + i;
        PyObject *row = Py_BuildValue("KLKK", (unsigned long long)frame->code,
                                      (long long)frame->offset, (unsigned long long)frame->function,
                                      (unsigned long long)frame->globals);
        if (!row || PyList_Append(frames, row) < 0)
            Py_CLEAR(frames);
        Py_XDECREF(row);
    }
    free(desk);
    return frames;
}

static PyObject *sampler_read_directly(PyObject *self, PyObject *Py_UNUSED(unused))
{
    const Layout *layout = &((Sampler *)self)->layout;
    pid_t own = own_thread_id();
    uintptr_t here = (uintptr_t)__builtin_frame_address(0), top = getauxval(AT_RANDOM);
    ThreadState state;
    struct {
        uintptr_t previous, size;
    } chunk;
    /* Reading the stack's lowest word has the kernel map it. */
    if (layout->pile_end == ABSENT || here > top || top - here > FIRST_STACK ||
        !peek(own, here - STACK_AT_HAND, WORD, &chunk) ||
        !read_state(own, (uintptr_t)PyThreadState_Get(), &state))
        Py_RETURN_FALSE;
    /* The pile's current chunk and its limit lie on either side of its end. */
    uintptr_t at = STATE_FIELD(&state, layout->pile_end - (int)WORD);
    int holds = peek(own, at, sizeof chunk, &chunk) &&
                at + chunk.size == STATE_FIELD(&state, layout->pile_end + (int)WORD);
    while (holds && chunk.previous)
        holds = peek(own, at = chunk.previous, sizeof chunk, &chunk);
    Range ranges[LASTING] = {{state.address, state.address + sizeof state.words},
                             {here - STACK_AT_HAND, top},
                             {at, at + chunk.size}};
    return PyBool_FromLong(holds && set_lasting_for_this_thread(ranges));
}

static void sampler_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    if (((Sampler *)self)->room)
        munmap(((Sampler *)self)->room, sizeof(Room));
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *sampler_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Layout at;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "(iiiiiiiiiiiiiiii)O", &at.ident, &at.native_id, &at.status,
                          &at.top, &at.pile_end, &at.top_in_call,
                          &at.caller, &at.code, &at.function, &at.globals,
                          &at.instruction, &at.owner, &at.variables, &at.stack_size,
                          &at.variable_count, &at.bytecode, &capsule))
        return NULL;
    const int in_state[] = {at.ident, at.native_id, at.status, at.top, at.pile_end},
              in_code[] = {at.stack_size, at.variable_count, at.bytecode, 0, 0};
    for (int i = 0; i < 5; i++)
        if (in_state[i] < ABSENT || in_state[i] >= (int)(STATE_WORDS * WORD) ||
            in_code[i] < ABSENT || in_code[i] >= CODE_BYTES)
            return PyErr_Format(PyExc_ValueError, "a field lies beyond what is copied");
    const Tags *tags = PyCapsule_GetPointer(capsule, TAGS_CAPSULE);
    Sampler *sampler = tags ? (Sampler *)PyType_GenericAlloc(type, 0) : NULL;
    if (!sampler)
        return NULL;
    sampler->layout = at;
    sampler->tags = tags;
    sampler->process = getpid();
    sampler->period_ns = 1e9;
    sampler->random = (uint64_t)read_clock(CLOCK_MONOTONIC);
    pthread_mutex_init(&sampler->lock, NULL);
    Room *room =
        mmap(NULL, sizeof *room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) {
        Py_DECREF(sampler);
        return PyErr_NoMemory();
    }
    sampler->room = room;
    sampler->log = room->logs;
    sampler->spare = room->logs + 1;
    sampler->watched = room->watched;
    return (PyObject *)sampler;
}

static PyMethodDef sampler_methods[] = {
    {"run", sampler_run, METH_O, NULL},
    {"next_turn", sampler_next_turn, METH_NOARGS, NULL},
    {"set_period", sampler_set_period, METH_O, NULL},
    {"watch", sampler_watch, METH_VARARGS, NULL},
    {"take", sampler_take, METH_NOARGS, NULL},
    {"read_directly", sampler_read_directly, METH_NOARGS, NULL},
    {"read_own", sampler_read_own, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
static PyType_Slot sampler_slots[] = {
    {Py_tp_new, sampler_new},
    {Py_tp_dealloc, sampler_dealloc},
    {Py_tp_methods, sampler_methods},
    {0, NULL},
};
static PyType_Spec sampler_spec = {
    "stepwatch.record.native._stacks.Sampler", sizeof(Sampler), 0, Py_TPFLAGS_DEFAULT, sampler_slots,
};
