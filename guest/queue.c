/*
 * An example: a queue of lines between VMs. `queue send` sends the lines of its standard input, and
 * `queue receive COUNT` prints so many. Any number of each may run at once.
 *
 *     cc -o queue queue.c brickvm-shared.c
 *
 * The queue is at the start of the VM's first segment, and all zeros is an empty one.
 */
#include <errno.h>
#include <error.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "brickvm-shared.h"

#define SLOTS 15
#define LINE_SIZE 256

enum { LOCK };
enum { LINE_SENT, LINE_TAKEN };

/*
 * It fits in one page, whose changes are published together. So it needs no repair after a holder of
 * the lock has died.
 */
struct queue {
    uint64_t sent, taken;
    char lines[SLOTS][LINE_SIZE];
};

static struct brickvm_shared *shared;
static struct queue *queue;

static void check(int result)
{
    if (result && result != EOWNERDEAD)
        error(1, 0, "%s", brickvm_shared_error(shared));
}

/* Takes the lock, at a time when the queue does not have `length` lines. `doorbell` tells of changes. */
static void lock_unless_length(uint64_t length, unsigned doorbell)
{
    static uint64_t rings;
    for (;;) {
        check(brickvm_shared_lock(shared, LOCK, BRICKVM_SHARED_WRITE, BRICKVM_SHARED_FOREVER));
        if (queue->sent - queue->taken != length)
            return;
        check(brickvm_shared_unlock(shared, LOCK));
        /* A ring since the last wait ends this one at once, so none is missed. */
        check(brickvm_shared_wait(shared, doorbell, &rings, BRICKVM_SHARED_FOREVER));
    }
}

static void send_line(const char *line)
{
    lock_unless_length(SLOTS, LINE_TAKEN);
    strcpy(queue->lines[queue->sent % SLOTS], line);
    /* The count comes last, in case that this process is killed in between. */
    __atomic_store_n(&queue->sent, queue->sent + 1, __ATOMIC_RELEASE);
    check(brickvm_shared_unlock(shared, LOCK));
    check(brickvm_shared_ring(shared, LINE_SENT));
}

static void receive_line(char *line)
{
    lock_unless_length(0, LINE_SENT);
    memcpy(line, queue->lines[queue->taken++ % SLOTS], LINE_SIZE - 1);
    check(brickvm_shared_unlock(shared, LOCK));
    check(brickvm_shared_ring(shared, LINE_TAKEN));
}

int main(int argc, char **argv)
{
    int is_sender = argc == 2 && strcmp(argv[1], "send") == 0;
    if (!is_sender && (argc != 3 || strcmp(argv[1], "receive")))
        error(2, 0, "write `queue send` or `queue receive COUNT`");
    shared = brickvm_shared_open(NULL);
    if (!shared)
        error(1, errno, "cannot open a shared segment");
    queue = brickvm_shared_memory(shared);

    char line[LINE_SIZE] = "";
    while (is_sender && fgets(line, sizeof line, stdin))
        send_line(line);
    for (long count = is_sender ? 0 : atol(argv[2]); count > 0; count--) {
        receive_line(line);
        fputs(line, stdout);
        fflush(stdout);
    }
    brickvm_shared_close(shared);
    return 0;
}
