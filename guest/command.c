/* brickvm-shared, which lets a guest's shell use a shared segment. */
#define _GNU_SOURCE
#include <errno.h>
#include <error.h>
#include <inttypes.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "brickvm-shared.h"

#define MAX_MODULE_SIZE (1 << 20)

static const char USAGE[] =
    "Usage: brickvm-shared [-d ID] [-t MILLISECONDS] COMMAND\n"
    "  -d  The segment, if the VM has several\n"
    "  -t  Give up waiting for a lock or a doorbell after this time\n"
    "\n"
    "  list                         Show the VM's segments\n"
    "  read OFFSET LENGTH           Copy bytes to standard output\n"
    "  write OFFSET                 Copy standard input to the segment\n"
    "  lock LOCK PROGRAM...         Run a program while holding a lock alone\n"
    "  lock-shared LOCK PROGRAM...  The same, together with other readers\n"
    "  add LOCK OFFSET TIMES        Add 1 to a 64-bit word under a lock, so many times, and print it\n"
    "  ring DOORBELL                Ring a doorbell\n"
    "  wait DOORBELL [RINGS]        Sleep until it has rung more often than RINGS, and print how often\n"
    "  compute FUNCTION OFFSET LENGTH [ARGUMENT]\n"
    "                               Have the brick run sum, search, checksum, fill, copy or a module\n";

static struct brickvm_shared *shared;
static int timeout_ms = BRICKVM_SHARED_FOREVER;
static char buffer[64 << 10];

static uint64_t number(const char *text, uint64_t max)
{
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, strncmp(text, "0x", 2) ? 10 : 16);
    const char *units = "KMG", *unit = end > text && *end ? strchr(units, *end) : NULL;
    int shift = unit ? 10 * (unit - units + 1) : 0;
    if (errno || end == text || end[unit != NULL] || strchr(text, '-') || value > max >> shift)
        error(2, 0, "\"%s\" is no number from 0 to %" PRIu64, text, max);
    return value << shift;
}

static unsigned id(const char *text)
{
    return number(text, BRICKVM_SHARED_IDS - 1);
}

static size_t segment_size(void)
{
    return brickvm_shared_describe(shared)->size;
}

/* Exits unless `result` is a success. A holder's death is only reported. */
static void check(int result)
{
    if (result)
        error(result == EOWNERDEAD ? 0 : 1, 0, "%s", brickvm_shared_error(shared));
}

static void show(const struct brickvm_shared_info *info)
{
    printf("%s %zu %s %s\n", info->id, info->size, info->is_read_only ? "read-only" : "writable",
           info->is_coherent ? "direct" : "paged");
}

/* The bytes pass through `buffer`, because a disk cannot reach the segment's memory by DMA. */
static void read_bytes(size_t offset, size_t length)
{
    check(brickvm_shared_sync(shared));
    for (size_t done = 0; done < length; done += sizeof buffer) {
        size_t size = length - done < sizeof buffer ? length - done : sizeof buffer;
        memcpy(buffer, (char *)brickvm_shared_memory(shared) + offset + done, size);
        fwrite(buffer, 1, size, stdout);
    }
}

static void write_bytes(size_t offset)
{
    if (brickvm_shared_describe(shared)->is_read_only)
        error(1, 0, "the segment is only for reading");
    check(brickvm_shared_sync(shared));
    for (size_t size; (size = fread(buffer, 1, sizeof buffer, stdin)); offset += size) {
        if (size > segment_size() - offset)
            error(1, 0, "the input goes beyond the segment's %zu bytes", segment_size());
        memcpy((char *)brickvm_shared_memory(shared) + offset, buffer, size);
    }
    if (ferror(stdin))
        error(1, errno, "cannot read standard input");
    check(brickvm_shared_sync(shared));
}

/* Returns the program's exit status. If a signal kills it, the lock is left as a dead holder's. */
static int run_locked(unsigned lock, enum brickvm_shared_mode mode, char **program)
{
    int result = brickvm_shared_lock(shared, lock, mode, timeout_ms);
    check(result);
    setenv("BRICKVM_OWNER_DIED", result == EOWNERDEAD ? "1" : "0", 1);
    pid_t child;
    int status, failure = posix_spawnp(&child, program[0], NULL, NULL, program, environ);
    if (failure) {
        /* Unlocking would say that the last holder's damage has been repaired. */
        if (result != EOWNERDEAD)
            check(brickvm_shared_unlock(shared, lock));
        error(127, failure, "cannot run %s", program[0]);
    }
    if (waitpid(child, &status, 0) < 0)
        error(1, errno, "cannot wait for %s", program[0]);
    if (WIFSIGNALED(status))
        return 128 + WTERMSIG(status);
    check(brickvm_shared_unlock(shared, lock));
    return WEXITSTATUS(status);
}

static void add(unsigned lock, size_t offset, uint64_t times)
{
    char *word = (char *)brickvm_shared_memory(shared) + offset;
    uint64_t value;
    check(brickvm_shared_sync(shared));
    memcpy(&value, word, sizeof value);
    while (times--) {
        check(brickvm_shared_lock(shared, lock, BRICKVM_SHARED_WRITE, timeout_ms));
        memcpy(&value, word, sizeof value);
        value++;
        memcpy(word, &value, sizeof value);
        check(brickvm_shared_unlock(shared, lock));
    }
    printf("%" PRIu64 "\n", value);
}

static void compute(const char *function, size_t offset, size_t length, const char *argument)
{
    static char module[MAX_MODULE_SIZE + 1];
    struct brickvm_shared_call call = {
        .offset = offset, .length = length, .argument = argument, .argument_size = strlen(argument),
        .output = buffer, .output_size = sizeof buffer,
    };
    uint64_t target;
    if (strpbrk(function, "./")) {
        FILE *file = fopen(function, "rb");
        call.module = module;
        call.module_size = file ? fread(module, 1, sizeof module, file) : 0;
        if (!file || ferror(file))
            error(1, errno, "cannot read %s", function);
        fclose(file);
    } else if (strcmp(call.name = function, "copy") == 0) {
        target = number(argument, segment_size());
        call.argument = &target;
        call.argument_size = sizeof target;
    }
    check(brickvm_shared_compute(shared, &call));
    if (strcmp(function, "search") == 0 && call.value == UINT64_MAX)
        error(1, 0, "there is no match");
    if (call.output_size)
        fwrite(buffer, 1, call.output_size, stdout);
    else if (strcmp(function, "fill") && strcmp(function, "copy"))
        printf("%" PRIu64 "\n", call.value);
}

/* Returns whether `words` are the command `name`, with from `min` to `max` words after it. */
static int is(char **words, const char *name, int min, int max)
{
    int count = 0;
    while (words[count + 1])
        count++;
    return strcmp(words[0], name) == 0 && count >= min && count <= max;
}

static int dispatch(char **words)
{
    if (is(words, "read", 2, 2)) {
        size_t offset = number(words[1], segment_size());
        size_t length = number(words[2], SIZE_MAX);
        if (length > segment_size() - offset)
            error(1, 0, "that goes beyond the segment's %zu bytes", segment_size());
        read_bytes(offset, length);
    } else if (is(words, "write", 1, 1)) {
        write_bytes(number(words[1], segment_size()));
    } else if (is(words, "lock", 2, INT32_MAX)) {
        return run_locked(id(words[1]), BRICKVM_SHARED_WRITE, words + 2);
    } else if (is(words, "lock-shared", 2, INT32_MAX)) {
        return run_locked(id(words[1]), BRICKVM_SHARED_READ, words + 2);
    } else if (is(words, "add", 3, 3)) {
        add(id(words[1]), number(words[2], segment_size() - sizeof(uint64_t)), number(words[3], UINT64_MAX));
    } else if (is(words, "ring", 1, 1)) {
        check(brickvm_shared_ring(shared, id(words[1])));
    } else if (is(words, "wait", 1, 2)) {
        uint64_t rings = words[2] ? number(words[2], UINT64_MAX) : 0;
        check(brickvm_shared_wait(shared, id(words[1]), &rings, timeout_ms));
        printf("%" PRIu64 "\n", rings);
    } else if (is(words, "compute", 3, 4)) {
        compute(words[1], number(words[2], SIZE_MAX), number(words[3], SIZE_MAX), words[4] ? words[4] : "");
    } else {
        fputs(USAGE, stderr);
        return 2;
    }
    return 0;
}

int main(int argc, char **argv)
{
    const char *device = NULL;
    int option;
    while ((option = getopt(argc, argv, "+d:t:")) == 'd' || option == 't') {
        if (option == 'd')
            device = optarg;
        else
            timeout_ms = number(optarg, INT32_MAX);
    }
    if (option != -1 || optind == argc) {
        fputs(USAGE, stderr);
        return 2;
    }
    if (geteuid() != 0)
        error(1, 0, "only root can use a segment");
    if (is(argv + optind, "list", 0, 0)) {
        brickvm_shared_list(show);
        return 0;
    }
    shared = brickvm_shared_open(device);
    if (!shared && errno == ENODEV)
        error(1, 0, "the VM has no %sshared segment; `brickvm shared attach` adds one", device ? "such " : "");
    if (!shared)
        error(1, errno, errno == ENXIO ? "cannot use the module uio_pci_generic" : "cannot open the segment");
    int status = dispatch(argv + optind);
    brickvm_shared_close(shared);
    if (fflush(stdout) || ferror(stdout))
        error(1, errno, "cannot write to standard output");
    return status;
}
