/* Turns the addresses in a sampled frame into objects, with the GIL. They may have been freed
 * since, so nothing is touched until it is proved to be alive. */
#define MAX_SEARCHED 16384 /* objects, or about a millisecond */
#define MAX_CHILDREN 2048  /* of one object. More are data, and no namespace */

/* The collector links all live containers, and takes one out before it is freed. */
static PyObject *live_container(uintptr_t address, PyTypeObject *type)
{
    struct {
        uintptr_t next, previous, references, type;
    } found;
    uintptr_t links = address - 2 * WORD, from_next, from_previous;
    pid_t self = own_thread_id();
    int is_live = peek(self, links, sizeof found, &found) && found.type == (uintptr_t)type &&
                  found.references &&
                  peek(self, UNTAGGED(found.next) + WORD, WORD, &from_next) &&
                  peek(self, UNTAGGED(found.previous), WORD, &from_previous) &&
                  UNTAGGED(from_next) == links && UNTAGGED(from_previous) == links;
    return is_live ? (PyObject *)address : NULL;
}

/* Globals that no module holds could end on our thread, and their objects with them. Of those,
 * only the texts and modules are kept. */
static PyObject *lasting_globals(PyObject *globals)
{
    PyObject *name = PyDict_GetItemString(globals, "__name__"), *key, *value;
    PyObject *module = name && PyUnicode_CheckExact(name)
                           ? PyDict_GetItem(PyImport_GetModuleDict(), name)
                           : NULL;
    if (module && PyModule_Check(module) && PyModule_GetDict(module) == globals)
        return Py_NewRef(globals);
    int was_enabled = PyGC_Disable(); /* a collection could free them under us */
    PyObject *kept = PyDict_New();
    for (Py_ssize_t at = 0; kept && PyDict_Next(globals, &at, &key, &value);)
        if (PyUnicode_CheckExact(key) && (PyUnicode_CheckExact(value) || PyModule_Check(value)) &&
            PyDict_SetItem(kept, key, value) < 0)
            Py_CLEAR(kept);
    if (was_enabled)
        PyGC_Enable();
    return kept;
}

static PyObject *globals_at(PyObject *Py_UNUSED(module), PyObject *address)
{
    uintptr_t at = (uintptr_t)PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    PyObject *globals = live_container(at, &PyDict_Type);
    return globals ? lasting_globals(globals) : Py_NewRef(Py_None);
}

/* Breadth first, over borrowed references. Nothing is allocated from Python meanwhile. */
typedef struct {
    uintptr_t wanted;
    PyObject *found, *parent;
    int count, children, depth;
    PyObject *queue[MAX_SEARCHED], *seen[2 * MAX_SEARCHED];
} Search;

static PyTypeObject *code_type, *function_type;

static PyObject *code_among(PyObject *code, uintptr_t wanted, int depth)
{
    if ((uintptr_t)code == wanted)
        return code;
    PyObject *found = NULL, *constants = depth ? PyObject_GetAttr(code, constants_name) : NULL;
    for (Py_ssize_t at = 0; constants && !found && at < PyTuple_Size(constants); at++)
        if (Py_TYPE(PyTuple_GetItem(constants, at)) == code_type)
            found = code_among(PyTuple_GetItem(constants, at), wanted, depth - 1);
    Py_XDECREF(constants);
    return found;
}

static int consider(PyObject *child, void *state)
{
    Search *search = state;
    if (Py_TYPE(child) == code_type)
        return (search->found = code_among(child, search->wanted, search->depth)) != NULL;
    int is_elsewhere = PyModule_Check(child) ||
                       (Py_TYPE(search->parent) == function_type && PyDict_Check(child));
    if (!is_elsewhere && search->count < MAX_SEARCHED && PyObject_GC_IsTracked(child)) {
        size_t at = ((uintptr_t)child >> 4) * 2654435761u % (2 * MAX_SEARCHED);
        while (search->seen[at] && search->seen[at] != child)
            at = (at + 1) % (2 * MAX_SEARCHED);
        if (!search->seen[at])
            search->queue[search->count++] = search->seen[at] = child;
    }
    return ++search->children > MAX_CHILDREN;
}

static PyObject *code_under(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long globals, wanted;
    if (!PyArg_ParseTuple(args, "KK", &globals, &wanted))
        return NULL;
    Search *search = calloc(1, sizeof *search);
    if (!search)
        return PyErr_NoMemory();
    search->wanted = wanted;
    search->depth = 8; /* of functions within functions */
    search->count = (search->queue[0] = live_container(globals, &PyDict_Type)) != NULL;
    for (int at = 0; at < search->count && !search->found; at++) {
        search->parent = search->queue[at];
        search->children = at ? 0 : -MAX_SEARCHED;
        traverseproc traverse = PyType_GetSlot(Py_TYPE(search->parent), Py_tp_traverse);
        if (traverse)
            traverse(search->parent, consider, search);
    }
    PyObject *found = search->found ? search->found : Py_None;
    free(search);
    return PyErr_Occurred() ? NULL : Py_NewRef(found);
}

static int take_code(PyObject *child, void *code)
{
    PyObject **wanted = code;
    return child == *wanted && Py_TYPE(child) == code_type;
}

static PyObject *code_of(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long address, wanted;
    if (!PyArg_ParseTuple(args, "KK", &address, &wanted))
        return NULL;
    PyObject *function = live_container(address, function_type), *code = (PyObject *)wanted;
    /* Not by `__code__`, which would call the script's audit hooks. */
    traverseproc traverse = PyType_GetSlot(function_type, Py_tp_traverse);
    return Py_NewRef(function && traverse(function, take_code, &code) ? code : Py_None);
}

static int prepare_codes(void)
{
    PyObject *types = PyImport_ImportModule("types");
    int ready = types && (code_type = (PyTypeObject *)PyObject_GetAttrString(types, "CodeType")) &&
                (function_type = (PyTypeObject *)PyObject_GetAttrString(types, "FunctionType"));
    Py_XDECREF(types);
    return ready;
}
