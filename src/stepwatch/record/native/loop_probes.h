/* Probes for loops with no loader: on environments, on calls of the model, and on `no_grad`. */
#define IN_ENVIRONMENT ((uint64_t)1 << 63) /* a step may reset, so both share one bit */

typedef struct {
    intptr_t environment;
    long long calls, steps;
} Stepped;

/* All environments; the one that is trained on; and the latest, since another was stepped. */
static Stepped all_stepped, chosen_stepped, latest_stepped;

static void count_step(intptr_t environment, int64_t transitions)
{
    if (environment != latest_stepped.environment)
        latest_stepped = (Stepped){environment, 0, 0};
    Stepped *own = environment == chosen_stepped.environment ? &chosen_stepped : &latest_stepped;
    own->calls++;
    own->steps += transitions;
    all_stepped.calls++;
    all_stepped.steps += transitions;
}

static PyObject *choose_environment(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    chosen_stepped.environment = latest_stepped.environment;
    chosen_stepped.calls += latest_stepped.calls;
    chosen_stepped.steps += latest_stepped.steps;
    latest_stepped.calls = latest_stepped.steps = 0;
    Py_RETURN_NONE;
}

/* A vector environment returns a reward for each of its own. */
static int64_t count_transitions(PyObject *result)
{
    if (!PyTuple_Check(result) || Py_SIZE(result) < 2)
        return 1;
    PyObject *rewards = PyTuple_GetItem(result, 1);
    Py_ssize_t count = 1;
    if ((PyObject *)Py_TYPE(rewards) == hooks[ARRAY_TYPE] || PyList_CheckExact(rewards))
        count = PyObject_Size(rewards);
    else if (is_plain_tensor(rewards))
        count = describe_tensor(rewards) >> 1;
    PyErr_Clear(); /* an array with no dimension has no length */
    return count > 0 ? count : 1;
}

static PyObject *environment_probe_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    Probe *probe = (Probe *)self;
    Thread *thread = recording ? this_thread() : NULL;
    if (!thread || (thread->inside & IN_ENVIRONMENT))
        return PyObject_Call(probe->function, args, keywords);
    PyObject *result = NULL;
    if (log_event_of(thread, probe->code, 0) == 0) {
        thread->inside |= IN_ENVIRONMENT;
        result = PyObject_Call(probe->function, args, keywords);
        thread->inside &= ~IN_ENVIRONMENT;
    }
    if (!result)
        return log_error(thread, probe->code + 1, result);
    if (probe->fetches && Py_SIZE(args) > 0)
        count_step((intptr_t)PyTuple_GetItem(args, 0), count_transitions(result));
    if (log_event_of(thread, probe->code + 1, 0) < 0)
        Py_CLEAR(result);
    return result;
}

static PyObject *get_environment_counts(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return Py_BuildValue("LLLL", all_stepped.calls, all_stepped.steps, chosen_stepped.calls,
                         chosen_stepped.steps);
}

static PyObject *model_probe_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    Probe *probe = (Probe *)self;
    Thread *thread = recording && Py_SIZE(args) > 0 ? this_thread() : NULL;
    if (!thread || thread->inside) /* of another module, a backward pass or an environment */
        return PyObject_Call(probe->function, args, keywords);
    PyObject *result = NULL;
    uint64_t bit = (uint64_t)1 << probe->code;
    int64_t detail = (intptr_t)PyTuple_GetItem(args, 0) | thread->entered_block;
    thread->entered_block = 0;
    thread->inside |= bit;
    if (log_event_of(thread, probe->code, detail) == 0 &&
        call_hook(ON_MODEL_CALL, args, keywords, NULL) == 0)
        result = PyObject_Call(probe->function, args, keywords);
    thread->inside &= ~bit;
    return result;
}

static PyObject *block_probe_call(PyObject *self, PyObject *args, PyObject *keywords)
{
    Thread *thread = recording ? this_thread() : NULL;
    if (thread && !thread->inside)
        thread->entered_block = 1;
    return PyObject_Call(((Probe *)self)->function, args, keywords);
}

/* Tracers and compilers take a method from its class, and must get the function itself. */
static PyObject *bind_unseen(PyObject *self, PyObject *object, PyObject *type)
{
    return probe_bind(((Probe *)self)->function, object, type);
}

static PyObject *bind_seen(PyObject *self, PyObject *object, PyObject *type)
{
    return (object && object != Py_None ? probe_bind : bind_unseen)(self, object, type);
}

#define METHOD_PROBE(name, title, call, bind)                                                     \
    static PyType_Slot name##_slots[] = {{Py_tp_call, call}, {Py_tp_descr_get, bind}, {0, NULL}}; \
    static PyType_Spec name##_spec = {"stepwatch.record.native._core." title, sizeof(Probe), 0,   \
                                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_METHOD_DESCRIPTOR,          \
                                      name##_slots}

METHOD_PROBE(environment_probe, "EnvironmentProbe", environment_probe_call, probe_bind);
METHOD_PROBE(model_probe, "ModelProbe", model_probe_call, bind_unseen);
METHOD_PROBE(block_probe, "BlockProbe", block_probe_call, bind_seen);
