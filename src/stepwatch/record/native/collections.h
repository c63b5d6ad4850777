/* Keeps garbage collections off our threads, where they would run the script's finalizers.
 *
 * While one of ours is at work, the thresholds are out of reach. They serve better than
 * gc.disable(), which scripts call themselves and would race with.
 */
#define OUT_OF_REACH 2147483047 /* a value that no script would choose */

static PyObject *own_threads, *get_threshold, *set_threshold, *out_of_reach, *usual_thresholds;
static int threads_at_work, are_raised, is_collection_asked;

RARE static int is_own_thread(void)
{
    PyObject *ident = PyLong_FromUnsignedLong(PyThread_get_thread_ident());
    int found = ident && PySet_Contains(own_threads, ident) == 1;
    Py_XDECREF(ident);
    return found;
}

/* The script may have set new ones since we last looked. */
static void fit_thresholds(int raise)
{
    if (raise == are_raised)
        return;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    int was_enabled = PyGC_Disable();
    PyObject *found = PyObject_CallNoArgs(get_threshold);
    if (found && PyLong_AsLong(PyTuple_GetItem(found, 0)) != OUT_OF_REACH) {
        PyObject *earlier = usual_thresholds;
        usual_thresholds = found;
        found = earlier;
    }
    Py_XDECREF(found);
    if (usual_thresholds && !PyErr_Occurred()) {
        Py_XDECREF(PyObject_Call(set_threshold, raise ? out_of_reach : usual_thresholds, NULL));
        are_raised = raise;
    }
    if (was_enabled)
        PyGC_Enable();
    PyErr_Restore(type, value, traceback);
}

static void count_at_work(int change)
{
    threads_at_work += change;
    fit_thresholds(threads_at_work > 0);
}

/* On a thread of the script's: lets Python start the collection that it would have by now. */
RARE static int collect_if_due(void)
{
    fit_thresholds(0);
    PyObject *allocated = PySet_New(NULL); /* sets have no free list, so this one counts */
    Py_XDECREF(allocated);
    int result = allocated ? PyErr_CheckSignals() : -1; /* from 3.12, it starts in there */
    count_at_work(0);
    return result;
}

static int collect_as_asked(void *Py_UNUSED(unused))
{
    is_collection_asked = 0;
    return are_raised ? collect_if_due() : 0;
}

static PyObject *collect_soon(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    if (threads_at_work > 1 && !is_collection_asked)
        is_collection_asked = Py_AddPendingCall(collect_as_asked, NULL) == 0;
    Py_RETURN_NONE;
}

static PyObject *run_as_own(PyObject *Py_UNUSED(module), PyObject *work)
{
    PyObject *ident = PyLong_FromUnsignedLong(PyThread_get_thread_ident()), *result = NULL;
    if (ident && PySet_Add(own_threads, ident) == 0) {
        count_at_work(1);
        result = PyObject_CallNoArgs(work);
        if (PySet_Discard(own_threads, ident) == 1) /* it may have been forgotten */
            count_at_work(-1);
    }
    Py_XDECREF(ident);
    return result;
}

static PyObject *idle(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *wait, *arguments;
    if (!PyArg_ParseTuple(args, "OO!", &wait, &PyTuple_Type, &arguments))
        return NULL;
    count_at_work(-is_own_thread());
    PyObject *result = PyObject_Call(wait, arguments, NULL);
    count_at_work(is_own_thread());
    return result;
}

static PyObject *with_usual_thresholds(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *function, *arguments;
    if (!PyArg_ParseTuple(args, "OO!", &function, &PyTuple_Type, &arguments))
        return NULL;
    int was_enabled = PyGC_Disable();
    fit_thresholds(0);
    PyObject *result = PyObject_Call(function, arguments, NULL);
    count_at_work(0);
    if (was_enabled)
        PyGC_Enable();
    return result;
}

static PyObject *forget_own_threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PySet_Clear(own_threads);
    count_at_work(-threads_at_work);
    Py_RETURN_NONE;
}

static PyObject *is_any_at_work(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(threads_at_work);
}

static int prepare_collections(PyObject *module)
{
    PyObject *gc = PyImport_ImportModule("gc");
    int ready = gc && (get_threshold = PyObject_GetAttrString(gc, "get_threshold")) &&
                (set_threshold = PyObject_GetAttrString(gc, "set_threshold")) &&
                (out_of_reach = Py_BuildValue("iii", OUT_OF_REACH, INT_MAX, INT_MAX)) &&
                (own_threads = PySet_New(NULL));
    Py_XDECREF(gc);
    return ready ? PyModule_AddObjectRef(module, "own_threads", own_threads) : -1;
}
