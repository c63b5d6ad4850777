/* Takes the GIL at a set moment, and reads every thread's stack.
 *
 * stacks_twin.py is the same in Python, less what needs C. _stacks.pyi documents both.
 */
#include <Python.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAX_DEPTH 200
#define MAX_THREADS 64
#define CPU_CLOCK(thread_id) ((clockid_t)(~(unsigned)(thread_id) << 3 | 6))
#define HURRIED_US 47 /* a value that no script would choose */

static PyObject *back_name, *lasti_name, *globals_name;

/* The interpreter's switch interval: how long a thread waits before it demands the GIL. Its
 * setter needs the GIL, so we find the word itself, and shorten it only while we wait. */
static volatile unsigned long *interval;
static unsigned long usual_interval;

static int set_interval_us(unsigned long us)
{
    PyObject *setter = PySys_GetObject("setswitchinterval"); /* which rounds down */
    PyObject *result = setter ? PyObject_CallFunction(setter, "d", (us + 0.5) / 1e6) : NULL;
    Py_XDECREF(result);
    return result != NULL;
}

static unsigned long *interpreter_words(size_t *count)
{
#ifdef __GLIBC__
    void *runtime = dlsym(RTLD_DEFAULT, "_PyRuntime");
    ElfW(Sym) *symbol = NULL;
    Dl_info info;
    if (runtime && dladdr1(runtime, &info, (void **)&symbol, RTLD_DL_SYMENT) && symbol) {
        *count = symbol->st_size / sizeof(unsigned long);
        return runtime;
    }
#endif
    *count = 0;
    return NULL;
}

/* The word is the one that follows the setter through two unlikely values. */
static PyObject *find_interval(PyObject *Py_UNUSED(module), PyObject *current_us)
{
    const unsigned long first = 987654319, second = 912345677;
    unsigned long before = PyLong_AsUnsignedLong(current_us);
    if (PyErr_Occurred())
        return NULL;
    size_t count, at = 0;
    volatile unsigned long *words = interpreter_words(&count);
    if (!interval && count && set_interval_us(first)) {
        while (at < count && words[at] != first)
            at++;
        if (at < count && set_interval_us(second) && words[at] == second)
            interval = words + at;
        set_interval_us(before);
    }
    return PyErr_Occurred() ? NULL : PyBool_FromLong(interval != NULL);
}

/* Also mends it after a fork, or a script's save and restore, caught it shortened. */
static void restore_interval(void)
{
    if (interval && usual_interval && *interval == HURRIED_US)
        *interval = usual_interval;
}

static PyObject *usual_interval_s(PyObject *Py_UNUSED(module), PyObject *seen_s)
{
    long seen_us = (long)(PyFloat_AsDouble(seen_s) * 1e6 + 0.5);
    if (PyErr_Occurred())
        return NULL;
    int is_ours = usual_interval && seen_us == HURRIED_US;
    return is_ours ? PyFloat_FromDouble(1e-6 * usual_interval) : Py_NewRef(seen_s);
}

/* From Linux 6.6, a thread that wakes waits for the running one's time slice to end, or for it to
 * block: just where it would then be sampled. From 6.12, a shorter slice of our own goes first. */
static PyObject *wake_promptly(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime_ns, deadline_ns, period_ns;
    } settings = {sizeof settings, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100000, 0, 0};
    pthread_setname_np(pthread_self(), "stepwatch-stack");
    if (sched_getscheduler(0) == SCHED_OTHER)
        syscall(SYS_sched_setattr, 0, &settings, 0);
    Py_RETURN_NONE;
}

static int64_t read_clock(clockid_t clock)
{
    struct timespec time;
    return clock_gettime(clock, &time) ? -1 : (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Whether it runs or only waits for a core, as it does when we have taken that. */
static int is_runnable(int thread_id, int64_t cpu_ns)
{
    if (read_clock(CPU_CLOCK(thread_id)) > cpu_ns)
        return 1;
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

static PyObject *wait_until(PyObject *Py_UNUSED(module), PyObject *args)
{
    static int64_t last_cpu_ns[MAX_THREADS];
    long long due_ns;
    PyObject *watched;
    if (!PyArg_ParseTuple(args, "LO!", &due_ns, &PyTuple_Type, &watched))
        return NULL;
    int thread_ids[MAX_THREADS], count = 0;
    for (; count < MAX_THREADS && count < PyTuple_Size(watched); count++)
        thread_ids[count] = (int)PyLong_AsLong(PyTuple_GetItem(watched, count));
    if (PyErr_Occurred())
        return NULL;

    uint64_t runnable = 0;
    struct timespec due = {due_ns / 1000000000, due_ns % 1000000000};
    PyThreadState *state = PyEval_SaveThread();
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &due, NULL) == EINTR) {
    }
    for (int i = 0; i < count; i++) {
        int64_t cpu_ns = read_clock(CPU_CLOCK(thread_ids[i]));
        if (cpu_ns >= 0 && cpu_ns != last_cpu_ns[i] && is_runnable(thread_ids[i], cpu_ns))
            runnable |= (uint64_t)1 << i;
        last_cpu_ns[i] = cpu_ns;
    }
    int64_t asked_ns = read_clock(CLOCK_MONOTONIC);
    if (interval && *interval > HURRIED_US) {
        usual_interval = *interval;
        *interval = HURRIED_US;
    }
    PyEval_RestoreThread(state);
    restore_interval();
    long long waited_ns = read_clock(CLOCK_MONOTONIC) - asked_ns;
    int was_enabled = PyGC_Disable(); /* this thread does not count as at work yet */
    PyObject *result = Py_BuildValue("KL", (unsigned long long)runnable, waited_ns);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

/* Globals that no module holds could end on our thread, and their objects with them. Of those,
 * only the texts and modules are kept. */
static PyObject *lasting_globals(PyObject *frame)
{
    PyObject *globals = PyObject_GetAttr(frame, globals_name), *key, *value;
    if (!globals)
        return NULL;
    PyObject *name = PyDict_GetItemString(globals, "__name__");
    PyObject *module = name && PyUnicode_CheckExact(name)
                           ? PyDict_GetItem(PyImport_GetModuleDict(), name)
                           : NULL;
    if (module && PyModule_Check(module) && PyModule_GetDict(module) == globals)
        return globals;
    PyObject *kept = PyDict_New();
    for (Py_ssize_t at = 0; kept && PyDict_Next(globals, &at, &key, &value);)
        if (PyUnicode_CheckExact(key) && (PyUnicode_CheckExact(value) || PyModule_Check(value)) &&
            PyDict_SetItem(kept, key, value) < 0)
            Py_CLEAR(kept);
    Py_DECREF(globals);
    return kept;
}

static int remember_code(PyObject *codes, PyObject *code, PyObject *frame)
{
    PyObject *key = PyLong_FromVoidPtr(code), *globals = NULL, *both = NULL;
    int known = key ? PyDict_Contains(codes, key) : -1;
    if (known == 0) {
        globals = lasting_globals(frame);
        both = globals ? PyTuple_Pack(2, code, globals) : NULL;
        known = both ? PyDict_SetItem(codes, key, both) : -1;
    }
    Py_XDECREF(key);
    Py_XDECREF(globals);
    Py_XDECREF(both);
    return known;
}

static PyObject *pack_stack(PyObject *frame, PyObject *codes)
{
    int64_t words[2 * MAX_DEPTH];
    int count = 0;
    Py_INCREF(frame);
    while (frame && frame != Py_None && count < 2 * MAX_DEPTH) {
        PyObject *code = (PyObject *)PyFrame_GetCode((PyFrameObject *)frame);
        int failed = remember_code(codes, code, frame) < 0;
        PyObject *lasti = failed ? NULL : PyObject_GetAttr(frame, lasti_name);
        words[count++] = (intptr_t)code;
        words[count++] = lasti ? PyLong_AsLong(lasti) : 0;
        PyObject *caller = lasti ? PyObject_GetAttr(frame, back_name) : NULL;
        Py_DECREF(code);
        Py_XDECREF(lasti);
        Py_DECREF(frame);
        frame = caller;
    }
    if (!frame)
        return NULL;
    Py_DECREF(frame);
    return PyBytes_FromStringAndSize((char *)words, count * sizeof *words);
}

static PyObject *read_stacks(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *codes, *skipped, *current_frames = PySys_GetObject("_current_frames");
    if (!PyArg_ParseTuple(args, "O!O!", &PyDict_Type, &codes, &PySet_Type, &skipped))
        return NULL;
    if (!current_frames)
        return PyErr_Format(PyExc_RuntimeError, "sys._current_frames is missing");
    /* A collection in here could deadlock on the interpreter's list of threads. */
    int was_enabled = PyGC_Disable();
    PyObject *stacks = PyObject_CallNoArgs(current_frames), *ident, *frame;
    for (Py_ssize_t at = 0; stacks && PyDict_Next(stacks, &at, &ident, &frame);) {
        int is_skipped = PySet_Contains(skipped, ident) == 1;
        PyObject *packed = is_skipped ? Py_NewRef(Py_None) : pack_stack(frame, codes);
        if (!packed || PyDict_SetItem(stacks, ident, packed) < 0)
            Py_CLEAR(stacks);
        Py_XDECREF(packed);
    }
    if (was_enabled)
        PyGC_Enable();
    return stacks;
}

static PyMethodDef functions[] = {
    {"find_interval", find_interval, METH_O, NULL},
    {"usual_interval_s", usual_interval_s, METH_O, NULL},
    {"wake_promptly", wake_promptly, METH_NOARGS, NULL},
    {"wait_until", wait_until, METH_VARARGS, NULL},
    {"read_stacks", read_stacks, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "stepwatch.record._stacks", NULL, -1, functions, NULL, NULL, NULL, NULL,
};

PyMODINIT_FUNC PyInit__stacks(void)
{
    int ready = (back_name = PyUnicode_InternFromString("f_back")) &&
                (lasti_name = PyUnicode_InternFromString("f_lasti")) &&
                (globals_name = PyUnicode_InternFromString("f_globals")) &&
                pthread_atfork(NULL, NULL, restore_interval) == 0;
    return ready ? PyModule_Create(&definition) : NULL;
}
