/*
 * Shared segments, for the programs of a Linux guest of brickvm. Compile brickvm-shared.c with the
 * program, which must run as root. docs/shared-memory.md says what is promised.
 *
 * A function that returns an int returns 0, or one of these numbers, as those of pthreads do:
 *
 *   EOWNERDEAD  The lock is now held. An exclusive holder has died, so repair what it guards.
 *   ETIMEDOUT   The time has passed, and nothing has happened.
 *   ENOLCK      The VM was cut off, and has lost its locks and its unpublished writes. Unlock all
 *               locks, each of which fails like this too, and start again. A handle that has held
 *               no lock is told too, by its next call.
 *   EROFS       That needs the key for writing.
 *   EINVAL      The request is invalid. brickvm_shared_error() says why.
 *   EIO         The function has failed. brickvm_shared_error() says why.
 */
#ifndef BRICKVM_SHARED_H
#define BRICKVM_SHARED_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Locks and doorbells are numbered from 0 to one less than this. */
#define BRICKVM_SHARED_IDS 1024
#define BRICKVM_SHARED_FOREVER (-1)

enum brickvm_shared_mode { BRICKVM_SHARED_READ, BRICKVM_SHARED_WRITE };

/* One user of a segment. It holds its own locks, and only one thread may use it at a time. */
struct brickvm_shared;

struct brickvm_shared_info {
    char id[65];
    size_t size;
    int is_read_only;
    /* Whether the access is direct, so that other VMs see each write at once. */
    int is_coherent;
};

/* Calls `visit` for each of the VM's segments. */
void brickvm_shared_list(void (*visit)(const struct brickvm_shared_info *));

/*
 * Opens the segment called `id`, or with NULL the first. Returns NULL and sets errno on failure:
 * to ENODEV if there is no such segment, and to EMFILE if the VM has 32 users of it already.
 *
 * This forks a process that gives the locks up if the caller dies. It keeps the caller's memory as
 * it is now, so call this early. As with flock(), a child of fork() keeps the handle and its locks
 * alive until it exits or calls exec.
 */
struct brickvm_shared *brickvm_shared_open(const char *id);

/* Publishes the VM's writes, and gives up any lock that is still held as a holder that has died. */
void brickvm_shared_close(struct brickvm_shared *);

void *brickvm_shared_memory(const struct brickvm_shared *);
const struct brickvm_shared_info *brickvm_shared_describe(const struct brickvm_shared *);

/* Returns the reason for the last error. */
const char *brickvm_shared_error(const struct brickvm_shared *);

/* Takes a lock, and then sees all that has been published. The timeout includes a round trip. */
int brickvm_shared_lock(struct brickvm_shared *, unsigned lock, enum brickvm_shared_mode,
                        int timeout_ms);

/* Publishes the VM's writes, and then gives the lock up. */
int brickvm_shared_unlock(struct brickvm_shared *, unsigned lock);

/* Publishes the VM's writes, and then sees all that has been published. */
int brickvm_shared_sync(struct brickvm_shared *);

/* Publishes the VM's writes, and then rings a doorbell. */
int brickvm_shared_ring(struct brickvm_shared *, unsigned doorbell);

/*
 * Sleeps until a doorbell has rung more than `*rings` times, sets that to how often it has, and
 * then sees all that has been published. Start with 0, and no ring is missed.
 */
int brickvm_shared_wait(struct brickvm_shared *, unsigned doorbell, uint64_t *rings,
                        int timeout_ms);

struct brickvm_shared_call {
    /* "sum", "search", "checksum", "fill" or "copy"; or NULL, to run `module`. */
    const char *name;
    const void *module;
    size_t module_size;
    /* The range of the segment. */
    size_t offset, length;
    /* What to search for or to fill with, the uint64_t offset to copy to, or a module's own. */
    const void *argument;
    size_t argument_size;
    /* Room for a module's output. The call sets the size to that of all of it. */
    void *output;
    size_t output_size;
    /* Set by the call. A search without a match gives UINT64_MAX. */
    uint64_t value;
};

/* Publishes the VM's writes, has the brick run a function, and then sees what that has written. */
int brickvm_shared_compute(struct brickvm_shared *, struct brickvm_shared_call *);

#ifdef __cplusplus
}
#endif

#endif
