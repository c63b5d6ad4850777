/* Follows the interpreter's list of threads, which may change meanwhile, from our own. */
#define MAX_THREADS 1024
#define NEWER 0 /* the words of a thread's state that link it */
#define OLDER 1

typedef struct {
    int count;
    void *interpreter; /* only one that is never freed */
    void *newest;      /* the head of its list, when that was last read */
    ThreadState states[MAX_THREADS]; /* our own first */
    uintptr_t links[MAX_THREADS][2];
    struct iovec parts[2 * MAX_THREADS];
} Threads;

static void *(*newest_thread)(void *interpreter);

/* One system call reads them all, as long as they are the same ones. */
static int read_again(pid_t self, Threads *threads)
{
    int count = threads->count;
    long size = count * sizeof(ThreadState);
    int is_same = count && copy_in(self, threads->parts, 2 * count, threads->states) == size;
    for (int i = 0; is_same && i < count; i++)
        is_same = !memcmp(threads->links[i], threads->states[i].words, sizeof *threads->links);
    return is_same;
}

static int list_threads(pid_t self, Threads *threads)
{
    threads->newest = threads->interpreter ? newest_thread(threads->interpreter) : NULL;
    if (read_again(self, threads))
        return threads->count;
    ThreadState *own = threads->states, *state = own + 1;
    if (!read_state(self, own->address, own))
        return threads->count = 0;
    /* The older ones first, so that the main thread is never the one left out. */
    int is_whole = 1;
    for (int link = OLDER; link >= NEWER; link--) {
        uintptr_t from = own->address, at = own->words[link];
        while (at && state < own + MAX_THREADS && read_state(self, at, state) &&
               state->words[!link] == from) { /* or it has just ended */
            from = at;
            at = (state++)->words[link];
        }
        is_whole &= !at;
    }
    int count = (int)(state - own);
    for (int i = 0; i < count; i++) {
        memcpy(threads->links[i], own[i].words, sizeof *threads->links);
        threads->parts[2 * i] = (struct iovec){&own[i].address, WORD};
        threads->parts[2 * i + 1] = (struct iovec){(void *)own[i].address, sizeof own->words};
    }
    threads->count = is_whole ? count : 0;
    return count;
}
