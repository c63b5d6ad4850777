/* The Python functions that the core calls, and whether it records. */
enum {
    MAKE_SPAN, ON_WAKE, ON_FULL, ON_EDGE, GRAD_ENABLED, WRAP_CLOSURE, CLOCK,
    ON_STEP, ON_SPAN, SOON, HOOK_COUNT
};
static const char *const hook_names[HOOK_COUNT] = {
    "make_span", "on_wake", "on_full", "on_edge", "grad_enabled", "wrap_closure", "clock",
    "on_step", "on_span", "soon",
};
static PyObject *hooks[HOOK_COUNT];

static int recording, awake;

/* Hooks contain their own faults, so an error from one is the script's: Ctrl-C, say. */
static inline int call_hook(int index, PyObject *first, PyObject *second, PyObject *third)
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
