/* The Python functions that the core calls, and whether it records. */
enum {
    MAKE_SPAN, ON_WAKE, ON_FULL, ON_EDGE, GRAD_ENABLED, WRAP_CLOSURE, CLOCK,
    ON_STEP, ON_SPAN, SOON, TENSOR_TYPE, IN_FUNCTION_MODE, LOOK_INTO,
    ON_BATCH, ON_BACKWARD, ON_MODEL_CALL, ARRAY_TYPE, HOOK_COUNT
};
static const char *const hook_names[HOOK_COUNT] = {
    "make_span", "on_wake", "on_full", "on_edge", "grad_enabled", "wrap_closure", "clock",
    "on_step", "on_span", "soon", "tensor_type", "in_function_mode", "look_into",
    "on_batch", "on_backward", "on_model_call", "array_type",
};
static PyObject *hooks[HOOK_COUNT];

#define FRAMES_TO_WAKE 100

static int recording, awake;

/* Hooks contain their own faults, so an error from one is the script's: Ctrl-C, say. */
RARE static int call_python(PyObject *hook, PyObject *first, PyObject *second, PyObject *third)
{
    Py_INCREF(hook);
    PyObject *result = PyObject_CallFunctionObjArgs(hook, first, second, third, NULL);
    Py_DECREF(hook);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static inline int call_hook(int index, PyObject *first, PyObject *second, PyObject *third)
{
    return hooks[index] ? call_python(hooks[index], first, second, third) : 0;
}

static int raise_again(void *error)
{
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return -1;
}

/* Python discards what a finalizer or a collection's callback raises. What the script's signal
 * handler has raised in a hook there is raised again just afterwards. */
static PyObject *raise_afterwards(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (Py_AddPendingCall(raise_again, error) < 0) {
        PyErr_Restore(type, error, traceback);
        return NULL;
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    Py_RETURN_NONE;
}

RARE static int wake_first(void)
{
    awake = 1;
    /* Starting takes many frames, and the script may be close to its limit. */
    int limit = Py_GetRecursionLimit();
    int raised = limit < INT_MAX - FRAMES_TO_WAKE ? limit + FRAMES_TO_WAKE : limit;
    Py_SetRecursionLimit(raised);
    int result = call_hook(ON_WAKE, NULL, NULL, NULL);
    if (Py_GetRecursionLimit() == raised)
        Py_SetRecursionLimit(limit);
    return result;
}

static inline int wake(void)
{
    return awake ? 0 : wake_first();
}
