/* Walks a thread's frames while it runs. frame_layouts.py says where each field lies.
 *
 * Trying again is the last resort, since it would move samples out of code whose frames change
 * quickly, and into what follows.
 */
#define WORD sizeof(uintptr_t)
#define ABSENT (-1)
#define STATE_WORDS 40 /* of a thread's state, which hold all the fields that we read */
#define CODE_BYTES 256 /* likewise */
#define UNTAGGED(pointer) ((pointer) & ~(uintptr_t)3)
#define ATTACHED (1 << 4) /* in a thread's status, while it has the GIL */
#define LONGEST_CODE (1 << 24)
#define MAX_TRIES 4
#define LOST_CORE_NS 100000
#define LINKS 251

/* A frame's owner. Later ones stand for a call from C, and have no code. */
enum { THREAD, GENERATOR, FRAME_OBJECT };

typedef struct {
    int ident, native_id, status, top, pile_end;                       /* of a thread's state */
    int top_in_call;                                                   /* of a call from C */
    int caller, code, function, globals, instruction, owner, variables; /* of a frame */
    int stack_size, variable_count, bytecode;                          /* of a code object */
} Layout;

typedef struct {
    uintptr_t address, words[STATE_WORDS];
} ThreadState;

#define STATE_FIELD(state, offset) ((state)->words[(offset) / (int)WORD])

typedef struct {
    uintptr_t code, function, globals;
    int64_t offset;
} Frame;

typedef struct {
    uintptr_t code, caller;
} Link;

typedef struct {
    int64_t time_ns;
    const Tag *tag; /* the thread's, if it has one, which is set beforehand */
    uintptr_t span;
    int has_gil, depth;
    uintptr_t root; /* the outermost frame's address, if that was reached */
    Frame frames[MAX_DEPTH];
    Link links[LINKS]; /* from earlier walks */
} Walk;

/* Before Python 3.12 this gives the thread that has the GIL, to whoever asks. */
static void *(*gil_holder)(void);

static int read_state(pid_t self, uintptr_t address, ThreadState *state)
{
    state->address = address;
    return peek(self, address, sizeof state->words, state->words);
}

static int has_gil(const Layout *layout, const ThreadState *state)
{
    if (layout->status == ABSENT)
        return gil_holder && (uintptr_t)gil_holder() == state->address;
    return (STATE_FIELD(state, layout->status) & ATTACHED) != 0;
}

/* Copies the state anew, and in the same call the places where it last said that the thread was at
 * work. What is read from that copy is of nearly one moment. */
static int take_snapshot(const Layout *layout, Memory *memory, ThreadState *state)
{
    uintptr_t places[2], top = STATE_FIELD(state, layout->top);
    int count = 0;
    if (top)
        places[count++] = top;
    if (layout->pile_end != ABSENT && STATE_FIELD(state, layout->pile_end))
        places[count++] = STATE_FIELD(state, layout->pile_end) - WORD;
    return copy_around(memory, (struct iovec){(void *)state->address, sizeof state->words},
                       state->words, places, count);
}

/* Returns the owner, or ABSENT if no frame can be there. One that has no code gets no globals. */
static int read_frame(const Layout *layout, Memory *memory, uintptr_t at, Frame *frame)
{
    memory->has_failed = 0;
    int owner = layout->owner == ABSENT ? FRAME_OBJECT : field_at(memory, at + layout->owner, 1);
    *frame = (Frame){.code = UNTAGGED(field_at(memory, at + layout->code, WORD))};
    if (layout->function != ABSENT)
        frame->function = UNTAGGED(field_at(memory, at + layout->function, WORD));
    /* From Python 3.13, one with no function stands between a class's caller and `__init__`. */
    if (owner <= FRAME_OBJECT && frame->function != (uintptr_t)Py_None) {
        frame->globals = field_at(memory, at + layout->globals, WORD);
        if (layout->bytecode == ABSENT)
            frame->offset = 2 * (int64_t)(int32_t)field_at(memory, at + layout->instruction, 4);
        else
            frame->offset = (int64_t)(field_at(memory, at + layout->instruction, WORD) -
                                      frame->code - layout->bytecode);
        if (frame->offset < -2 || frame->offset > LONGEST_CODE || !frame->code)
            return ABSENT;
        frame->offset = frame->offset < 0 ? 0 : frame->offset; /* before its first instruction */
    }
    return memory->has_failed || owner > FRAME_OBJECT + 2 ? ABSENT : owner;
}

/* From Python 3.11 a thread's own frames lie end to end in a pile. Finds the one that ends here. */
static uintptr_t frame_ending_at(const Layout *layout, Memory *memory, uintptr_t end)
{
    Frame frame;
    for (uintptr_t size = layout->variables; end > BLOCK && size < BLOCK; size += WORD) {
        int owner = read_frame(layout, memory, end - size, &frame);
        if (memory->has_failed)
            break;
        int32_t code[CODE_BYTES / 4];
        if (owner == THREAD && frame.globals &&
            peek(memory->self, frame.code, layout->bytecode, code)) {
            int64_t slots = (int64_t)code[layout->stack_size / 4] + code[layout->variable_count / 4];
            if (layout->variables + slots * (int64_t)WORD == (int64_t)size)
                return end - size;
        }
    }
    return 0;
}

/* Python 3.10 has no pile, but reuses each function's frame, so an earlier link mends a cut. */
static uintptr_t usual_caller(Walk *walk, uintptr_t code, uintptr_t caller, int should_have_one)
{
    Link *link = walk->links + (code >> 4) * 2654435761u % LINKS;
    if (caller)
        *link = (Link){code, caller};
    return should_have_one && link->code == code ? link->caller : caller;
}

/* Returns 0 where the frames changed under it so much that they make no sense. */
static int walk_once(const Layout *layout, Memory *memory, ThreadState *state, uintptr_t root,
                     Walk *walk)
{
    walk->root = walk->depth = 0;
    int64_t before_ns = read_clock(CLOCK_MONOTONIC);
    if (!take_snapshot(layout, memory, state))
        return 0;
    walk->span = walk->tag ? walk->tag->span : 0;
    walk->has_gil = has_gil(layout, state);
    walk->time_ns = read_clock(CLOCK_MONOTONIC);
    if (root && walk->time_ns - before_ns > LOST_CORE_NS) /* those three may be of a later moment */
        return 0;
    uintptr_t at = STATE_FIELD(state, layout->top);
    if (layout->top_in_call != ABSENT)
        at = field_at(memory, at + layout->top_in_call, WORD);
    uintptr_t end = layout->pile_end == ABSENT ? 0 : STATE_FIELD(state, layout->pile_end);
    int is_cut = memory->has_failed;
    for (int steps = 0; steps < 4 * MAX_DEPTH && walk->depth < MAX_DEPTH; steps++) {
        if (is_cut) { /* by a call that has returned, or a generator that has yielded */
            if (!(at = frame_ending_at(layout, memory, end)))
                return 0;
            end = 0;
        }
        if (!at)
            return 1;
        Frame *frame = walk->frames + walk->depth;
        int owner = read_frame(layout, memory, at, frame);
        uintptr_t caller = owner == ABSENT ? 0 : field_at(memory, at + layout->caller, WORD);
        if ((is_cut = owner == ABSENT || memory->has_failed || caller == at))
            continue;
        is_cut = !caller && owner == GENERATOR;
        if (layout->pile_end == ABSENT)
            caller = usual_caller(walk, frame->code, caller, root && at != root);
        walk->depth += frame->globals != 0;
        end = owner == THREAD && frame->globals ? at : end;
        walk->root = at;
        at = caller;
    }
    walk->root = 0;
    return walk->depth == MAX_DEPTH;
}

/* A cut that went unnoticed shows as a new root, which is therefore believed only if it lasts. */
static int walk_frames(const Layout *layout, Memory *memory, ThreadState *state, uintptr_t root,
                       Walk *walk)
{
    uintptr_t doubted = root;
    for (int tries = 1; tries <= MAX_TRIES; tries++) {
        if (!walk_once(layout, memory, state, tries == 1 ? root : 0, walk))
            continue;
        if (!walk->root || walk->root == root || (walk->root == doubted && tries == MAX_TRIES))
            return 1;
        doubted = walk->root;
    }
    return 0;
}
