/* Probes: wrappers that log a call, and describe the batch that a fetch returns. */
#define BATCH_DEPTH 3
#define BATCH_BREADTH 8

static PyObject *shape_name, *is_cpu_name;

static int64_t describe_batch(PyObject *batch, int depth);

/* Twice the leading dimension, plus one if the array is not on the CPU. */
static int64_t describe_array(PyObject *shape, int on_device)
{
    int64_t size = 0;
    if (PyTuple_Check(shape) && PyTuple_Size(shape) > 0) {
        PyObject *first = PyTuple_GetItem(shape, 0);
        int overflow;
        long length = PyLong_Check(first) ? PyLong_AsLongAndOverflow(first, &overflow) : 0;
        size = length > 0 && length <= INT32_MAX ? length : 0;
    }
    return size << 1 | (edge_codes && on_device);
}

/* Whether torch alone answers for its attributes. A subclass or a mode would be asked. */
static int is_plain_tensor(PyObject *value)
{
    if ((PyObject *)Py_TYPE(value) != hooks[TENSOR_TYPE] || !hooks[IN_FUNCTION_MODE])
        return 0;
    PyObject *in_mode = PyObject_CallNoArgs(hooks[IN_FUNCTION_MODE]);
    Py_XDECREF(in_mode);
    return in_mode == Py_False;
}

static int64_t describe_tensor(PyObject *tensor)
{
    PyObject *shape = PyObject_GetAttr(tensor, shape_name);
    PyObject *is_cpu = shape && edge_codes ? PyObject_GetAttr(tensor, is_cpu_name) : NULL;
    PyErr_Clear(); /* a nested tensor has no shape */
    int64_t found = shape ? describe_array(shape, is_cpu == Py_False) : 0;
    Py_XDECREF(shape);
    Py_XDECREF(is_cpu);
    return found;
}

static int64_t describe_other(PyObject *value, int depth)
{
    if (!hooks[LOOK_INTO] || value == Py_None || PyUnicode_Check(value) || PyLong_Check(value))
        return 0;
    PyObject *seen = PyObject_CallFunctionObjArgs(hooks[LOOK_INTO], value, NULL);
    int64_t found = 0;
    if (seen && PyDict_Check(seen) && depth > 0)
        found = describe_batch(seen, depth - 1);
    else if (seen && PyTuple_Check(seen) && PyTuple_Size(seen) == 2)
        found = describe_array(PyTuple_GetItem(seen, 0), PyTuple_GetItem(seen, 1) == Py_True);
    Py_XDECREF(seen);
    return found;
}

/* Describes the first array in a batch; 0 if there is none. */
static int64_t describe_batch(PyObject *batch, int depth)
{
    PyObject *item;
    int64_t found = 0;
    if (PyDict_Check(batch)) {
        Py_ssize_t position = 0;
        for (int i = 0; depth > 0 && i < BATCH_BREADTH && !found && !PyErr_Occurred() &&
                        PyDict_Next(batch, &position, NULL, &item); i++) {
            Py_INCREF(item);
            found = describe_batch(item, depth - 1);
            Py_DECREF(item);
        }
    } else if (PyList_Check(batch) || PyTuple_Check(batch)) {
        int is_list = PyList_Check(batch);
        for (Py_ssize_t i = 0; depth > 0 && i < BATCH_BREADTH && !found && !PyErr_Occurred() &&
                               i < (is_list ? PyList_Size(batch) : PyTuple_Size(batch)); i++) {
            item = Py_NewRef(is_list ? PyList_GetItem(batch, i) : PyTuple_GetItem(batch, i));
            found = describe_batch(item, depth - 1);
            Py_DECREF(item);
        }
    } else if (is_plain_tensor(batch)) {
        found = describe_tensor(batch);
    } else if (!PyErr_Occurred()) {
        found = describe_other(batch, depth);
    }
    return found;
}

static struct {
    intptr_t iterator;
    long long fetched, full_batches;
} unmeasured;

static PyObject *skip_measuring(PyObject *Py_UNUSED(module), PyObject *args)
{
    long long iterator, full_batches = LLONG_MAX;
    if (!PyArg_ParseTuple(args, "L|L", &iterator, &full_batches))
        return NULL;
    unmeasured.iterator = (intptr_t)iterator;
    unmeasured.fetched = 0;
    unmeasured.full_batches = full_batches;
    Py_RETURN_NONE;
}

RARE static int64_t measure_batch(PyObject *batch)
{
    return describe_batch(batch, BATCH_DEPTH);
}

static int64_t describe_fetch(PyObject *iterator, PyObject *batch)
{
    int is_skipped = (intptr_t)iterator == unmeasured.iterator;
    long long index = is_skipped ? unmeasured.fetched++ : 0;
    int measures = edge_codes || index == 0 || index >= unmeasured.full_batches;
    int64_t detail = measures ? measure_batch(batch) << 1 : 0;
    if (hooks[GRAD_ENABLED] && !(measures && PyErr_Occurred())) {
        PyObject *enabled = PyObject_CallNoArgs(hooks[GRAD_ENABLED]);
        detail |= enabled == Py_False;
        Py_XDECREF(enabled);
    }
    if (hooks[ON_BATCH] && !PyErr_Occurred())
        call_python(hooks[ON_BATCH], batch, NULL, NULL);
    return detail;
}

typedef struct {
    PyObject_HEAD
    PyObject *function, *keyword;
    int code, fetches, code_if_false;
} Probe;

RARE static PyObject *log_error(Thread *thread, int code, PyObject *result)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(result);
    if (log_event_of(thread, code, RAISED) == 0) {
        PyErr_Restore(type, value, traceback);
    } else {
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
    return NULL;
}

static PyObject *probe_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    Probe *probe = (Probe *)self;
    Thread *thread = recording ? this_thread() : NULL;
    uint64_t bit = (uint64_t)1 << probe->code;
    if (!thread || (thread->inside & bit))
        return PyObject_Call(probe->function, args, keywords);

    int is_false = probe->keyword && keywords &&
                   PyDict_GetItemWithError(keywords, probe->keyword) == Py_False;
    int code = is_false ? probe->code_if_false : probe->code;
    PyObject *subject = probe->fetches && Py_SIZE(args) > 0 ? PyTuple_GetItem(args, 0) : NULL;
    PyObject *result = NULL;
    if (code == backward_code && call_hook(ON_BACKWARD, NULL, NULL, NULL) < 0)
        return NULL;
    if (log_event_of(thread, code, (intptr_t)subject) == 0) {
        thread->inside |= bit;
        if (probe->code == backward_code)
            note_backward(1);
        result = PyObject_Call(probe->function, args, keywords);
        if (probe->code == backward_code)
            note_backward(0);
        thread->inside &= ~bit;
    }
    int64_t detail = result && probe->fetches ? describe_fetch(subject, result) : 0;
    if (!result || (probe->fetches && PyErr_Occurred()))
        return log_error(thread, code + 1, result);
    if (log_event_of(thread, code + 1, detail) < 0)
        Py_CLEAR(result);
    return result;
}

static PyObject *probe_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    static char *names[] = {"function", "code", "fetches", "keyword", "code_if_false", NULL};
    PyObject *function, *keyword = NULL;
    int code, fetches = 0, code_if_false = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "Oi|pUi", names, &function, &code, &fetches,
                                     &keyword, &code_if_false) ||
        !check_code(code) || !check_code(code_if_false))
        return NULL;
    Probe *probe = (Probe *)PyType_GenericAlloc(type, 0);
    if (probe) {
        probe->function = Py_NewRef(function);
        probe->keyword = Py_XNewRef(keyword);
        probe->code = code;
        probe->fetches = fetches;
        probe->code_if_false = code_if_false;
    }
    return (PyObject *)probe;
}

/* An optimizer may look at its closure, compare it, copy it, or send it to another process. */
static PyObject *probe_getattr(PyObject *self, PyObject *name)
{
    static const char *const own[] = {"__call__", "__reduce_ex__", "__wrapped__"};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++)
        if (PyUnicode_CompareWithASCIIString(name, own[i]) == 0)
            return PyObject_GenericGetAttr(self, name);
    if (PyUnicode_CompareWithASCIIString(name, "__get__") == 0 &&
        PyType_GetSlot(Py_TYPE(self), Py_tp_descr_get))
        return PyObject_GenericGetAttr(self, name);
    return PyObject_GetAttr(((Probe *)self)->function, name);
}

static PyObject *probe_reduce(PyObject *self, PyObject *Py_UNUSED(protocol))
{
    PyObject *operator = PyImport_ImportModule("operator");
    PyObject *getitem = operator ? PyObject_GetAttrString(operator, "getitem") : NULL;
    Py_XDECREF(operator);
    return getitem ? Py_BuildValue("N([O]i)", getitem, ((Probe *)self)->function, 0) : NULL;
}

static PyObject *probe_compare(PyObject *self, PyObject *other, int comparison)
{
    return PyObject_RichCompare(((Probe *)self)->function, other, comparison);
}

static Py_hash_t probe_hash(PyObject *self)
{
    return PyObject_Hash(((Probe *)self)->function);
}

static PyObject *probe_repr(PyObject *self)
{
    return PyObject_Repr(((Probe *)self)->function);
}

static int probe_setattr(PyObject *self, PyObject *name, PyObject *value)
{
    return PyObject_SetAttr(((Probe *)self)->function, name, value);
}

static int probe_traverse(PyObject *self, visitproc visit, void *arg)
{
    Py_VISIT(((Probe *)self)->function);
    Py_VISIT((PyObject *)Py_TYPE(self));
    return 0;
}

static void probe_dealloc(PyObject *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((Probe *)self)->function);
    Py_XDECREF(((Probe *)self)->keyword);
    free_object(self);
}

static PyObject *probe_function(PyObject *self, void *Py_UNUSED(closure))
{
    return Py_NewRef(((Probe *)self)->function);
}

static PyGetSetDef probe_fields[] = {{"__wrapped__", probe_function, NULL, NULL, NULL}, {0}};
static PyMethodDef probe_methods[] = {{"__reduce_ex__", probe_reduce, METH_O, NULL}, {0}};
static PyType_Slot probe_slots[] = {
    {Py_tp_new, probe_new},
    {Py_tp_dealloc, probe_dealloc},
    {Py_tp_traverse, probe_traverse},
    {Py_tp_call, probe_call},
    {Py_tp_getset, probe_fields},
    {Py_tp_methods, probe_methods},
    {Py_tp_richcompare, probe_compare},
    {Py_tp_hash, probe_hash},
    {Py_tp_repr, probe_repr},
    {Py_tp_getattro, probe_getattr},
    {Py_tp_setattro, probe_setattr},
    {0, NULL},
};
static PyType_Spec probe_spec = {
    "stepwatch.record.native._core.Probe", sizeof(Probe), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE, probe_slots,
};

static PyObject *method_type;

static PyObject *probe_bind(PyObject *self, PyObject *object, PyObject *Py_UNUSED(type))
{
    if (!object || object == Py_None)
        return Py_NewRef(self);
    return PyObject_CallFunctionObjArgs(method_type, self, object, NULL);
}

static PyType_Slot method_probe_slots[] = {{Py_tp_descr_get, probe_bind}, {0, NULL}};
static PyType_Spec method_probe_spec = {
    "stepwatch.record.native._core.MethodProbe", sizeof(Probe), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR, method_probe_slots,
};

#include "loop_probes.h"

static int add_probe_types(PyObject *module)
{
    PyType_Spec *methods[] = {&method_probe_spec, &environment_probe_spec, &model_probe_spec,
                              &block_probe_spec};
    PyObject *types = PyImport_ImportModule("types"), *plain = NULL;
    int ready = types && (method_type = PyObject_GetAttrString(types, "MethodType")) &&
                (plain = PyType_FromSpec(&probe_spec)) &&
                PyModule_AddType(module, (PyTypeObject *)plain) == 0;
    for (size_t i = 0; ready && i < sizeof methods / sizeof *methods; i++) {
        PyObject *method = PyType_FromSpecWithBases(methods[i], plain);
        ready = method && PyModule_AddType(module, (PyTypeObject *)method) == 0;
        Py_XDECREF(method);
    }
    Py_XDECREF(types);
    Py_XDECREF(plain);
    return ready ? 0 : -1;
}
