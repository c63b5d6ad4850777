/* Reads memory that another thread may free at any moment. The kernel copies it, so a bad address
 * gives an error and no crash. */
#define BLOCK 2048 /* divides a page, so a block is readable as a whole or not at all */
#define BLOCKS 8

/* What is read is the call's local side, since only the remote side has its pages pinned.
 * Returns the bytes copied before the first bad address. */
static long copy_in(pid_t self, const struct iovec *from, int count, void *into)
{
    long copied = copy_lasting(from, count, into);
    if (copied)
        return copied;
    struct iovec to = {into, 0};
    for (int i = 0; i < count; i++)
        to.iov_len += from[i].iov_len;
    return syscall(SYS_process_vm_writev, self, from, count, &to, 1, 0);
}

static int peek(pid_t self, uintptr_t address, size_t size, void *into)
{
    return copy_in(self, &(struct iovec){(void *)address, size}, 1, into) == (long)size;
}

static pid_t own_thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}

/* The blocks that one walk has copied. Frames lie close together, so a few serve them all. */
typedef struct {
    pid_t self;
    int count, has_failed;
    uintptr_t starts[BLOCKS];
    char bytes[(1 + BLOCKS) * BLOCK]; /* with room before the blocks */
} Memory;

#define BLOCK_AT(memory, at) ((memory)->bytes + (1 + (at)) * BLOCK)

/* Starts anew with `first`, and the block at and next to each place, as far as they are there. */
static int copy_around(Memory *memory, struct iovec first, void *into, const uintptr_t *places,
                       int count)
{
    struct iovec from[1 + BLOCKS] = {first};
    int blocks = 0;
    for (int i = 0; i < 2 * count; i++) {
        uintptr_t own = places[i % count] & -(uintptr_t)BLOCK, start = own;
        if (i >= count)
            start += places[i % count] % BLOCK < BLOCK / 2 ? -BLOCK : BLOCK;
        if (is_lasting(own, BLOCK) && !is_lasting(start, BLOCK))
            continue;
        memory->starts[blocks++] = start;
        from[blocks] = (struct iovec){(void *)start, BLOCK};
    }
    char *to = BLOCK_AT(memory, 0) - first.iov_len;
    long copied = copy_in(memory->self, from, 1 + blocks, to) - (long)first.iov_len;
    memcpy(into, to, first.iov_len);
    memory->count = copied < 0 ? 0 : copied / BLOCK;
    memory->has_failed = 0;
    return copied >= 0;
}

/* An aligned field of up to a word. After a bad address, `has_failed` is set. */
static uintptr_t field_at(Memory *memory, uintptr_t address, size_t size)
{
    uintptr_t start = address & -(uintptr_t)BLOCK, value = 0;
    int at = 0, held = memory->count < BLOCKS ? memory->count : BLOCKS;
    while (at < held && memory->starts[at] != start)
        at++;
    if (at == held) {
        at = memory->count++ % BLOCKS;
        memory->starts[at] = start;
        if (memory->has_failed || !peek(memory->self, start, BLOCK, BLOCK_AT(memory, at))) {
            memory->starts[at] = memory->has_failed = 1; /* where no block starts */
            memory->count--;
        }
    }
    memory->has_failed |= address % size != 0;
    if (!memory->has_failed)
        memcpy(&value, BLOCK_AT(memory, at) + (address - start), size);
    return value;
}
