/* What the core says about each thread to the sampler, which reads it without the GIL. */
#define MAX_TAGS 512
#define TAGS_CAPSULE "stepwatch.tags"

typedef struct {
    volatile unsigned long ident; /* 0 in a free slot */
    volatile int32_t number;
    volatile uintptr_t span; /* the address of the innermost open one */
} Tag;

typedef struct {
    volatile int used; /* no later slot has ever been */
    Tag slots[MAX_TAGS];
} Tags;
