/*
 * The driver of brickvm's ivshmem device, in user space. devices/src/ivshmem.rs defines the
 * registers, and vmm/src/shared_memory/commands.rs the commands.
 *
 * Each handle claims one of the device's channels, by a lock on one byte of the registers' file. It
 * sleeps on the device's interrupt through the kernel's own uio_pci_generic.
 */
#define _GNU_SOURCE
#include "brickvm-shared.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define DRIVER "uio_pci_generic"
#define CHANNELS 32
#define FLAG_READ_ONLY 1
#define FLAG_COHERENT 2
/* In configuration space: the upper byte of the command register, which can disable the pin. */
#define PCI_COMMAND_HIGH 5
#define PCI_BASE_ADDRESS_2 0x18
#define PCI_BAR_FLAGS 0xf

enum command {
    SYNC = 1, LOCK_SHARED, LOCK_EXCLUSIVE, UNLOCK, RING, WAIT, CANCEL, ABANDON, RUN_BUILTIN, RUN_MODULE
};
enum status { DONE, RUNNING, OWNER_DIED, CANCELLED, LOST, READ_ONLY, INVALID };

struct channel {
    uint64_t command, status_or_interrupt, value, data, output_size, reserved[3];
};

/* BAR 0. */
struct registers {
    char qemu[0x100];
    uint64_t magic, size, flags, id[8];
    char reserved[0x1000 - 0x158];
    struct channel channels[CHANNELS];
};

struct brickvm_shared {
    struct brickvm_shared_info info;
    /* The device's folder in sysfs. */
    char folder[64];
    volatile struct registers *registers;
    volatile struct channel *channel;
    void *memory;
    int registers_fd, config_fd, interrupt_fd;
    /* The end of a pipe whose closing tells the watchdog that this process has died. */
    int lifeline_fd;
    char error[256];
};

static int open_in(const char *folder, const char *name, int flags)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return open(path, flags | O_CLOEXEC);
}

static int write_text(const char *folder, const char *name, const char *text)
{
    int fd = open_in(folder, name, O_WRONLY);
    ssize_t written = fd < 0 ? -1 : write(fd, text, strlen(text));
    if (fd >= 0)
        close(fd);
    return written < 0 ? -1 : 0;
}

static void *map(int fd, size_t size, int protection, off_t offset)
{
    void *start = fd < 0 ? MAP_FAILED : mmap(NULL, size, protection, MAP_SHARED, fd, offset);
    return start == MAP_FAILED ? NULL : start;
}

static void free_handle(struct brickvm_shared *shared)
{
    int cause = errno;
    int fds[] = {shared->registers_fd, shared->config_fd, shared->interrupt_fd, shared->lifeline_fd};
    for (size_t index = 0; index < sizeof fds / sizeof *fds; index++)
        if (fds[index] >= 0)
            close(fds[index]);
    if (shared->registers)
        munmap((void *)shared->registers, sizeof *shared->registers);
    if (shared->memory)
        munmap(shared->memory, shared->info.size);
    free(shared);
    errno = cause;
}

/* Returns a handle with only the registers and the description of the PCI device in `folder`. */
static struct brickvm_shared *probe(const char *folder)
{
    struct brickvm_shared *shared = calloc(1, sizeof *shared);
    if (!shared)
        return NULL;
    shared->registers_fd = shared->interrupt_fd = shared->lifeline_fd = -1;
    snprintf(shared->folder, sizeof shared->folder, "%s", folder);
    uint16_t ids[2];
    shared->config_fd = open_in(folder, "config", O_RDWR);
    if (shared->config_fd < 0)
        goto fail;
    errno = ENODEV;
    if (pread(shared->config_fd, ids, sizeof ids, 0) != sizeof ids || ids[0] != 0x1af4 || ids[1] != 0x1110)
        goto fail;
    /* This fails if a driver is bound, which has enabled the device already. */
    write_text(folder, "enable", "1");
    shared->registers_fd = open_in(folder, "resource0", O_RDWR);
    shared->registers = map(shared->registers_fd, sizeof *shared->registers, PROT_READ | PROT_WRITE, 0);
    uint64_t magic = shared->registers ? shared->registers->magic : 0;
    errno = ENODEV;
    if (memcmp(&magic, "brickSH1", sizeof magic))
        goto fail;

    for (size_t index = 0; index < 8; index++) {
        uint64_t word = shared->registers->id[index];
        memcpy(shared->info.id + index * sizeof word, &word, sizeof word);
    }
    shared->info.size = shared->registers->size;
    shared->info.is_read_only = (shared->registers->flags & FLAG_READ_ONLY) != 0;
    shared->info.is_coherent = (shared->registers->flags & FLAG_COHERENT) != 0;
    return shared;
fail:
    free_handle(shared);
    return NULL;
}

/* Returns the first device called `id`; or with `visit`, shows it every device, and returns NULL. */
static struct brickvm_shared *find(const char *id, void (*visit)(const struct brickvm_shared_info *))
{
    struct brickvm_shared *found = NULL;
    int cause = ENODEV;
    glob_t folders;
    if (glob("/sys/bus/pci/devices/*", 0, NULL, &folders) == 0) {
        for (size_t index = 0; !found && index < folders.gl_pathc; index++) {
            struct brickvm_shared *shared = probe(folders.gl_pathv[index]);
            if (!shared) {
                cause = errno == ENODEV ? cause : errno;
                continue;
            }
            if (visit)
                visit(&shared->info);
            if (!visit && (!id || strcmp(id, shared->info.id) == 0))
                found = shared;
            else
                free_handle(shared);
        }
        globfree(&folders);
    }
    errno = cause;
    return found;
}

void brickvm_shared_list(void (*visit)(const struct brickvm_shared_info *))
{
    find(NULL, visit);
}

/*
 * Maps BAR 2. Linux maps a BAR's file in sysfs as uncached, which an AMD host honours, at a great
 * cost. So /dev/mem comes first, unless the kernel forbids that.
 */
static int map_memory(struct brickvm_shared *shared)
{
    int flags = shared->info.is_read_only ? O_RDONLY : O_RDWR;
    int protection = shared->info.is_read_only ? PROT_READ : PROT_READ | PROT_WRITE;
    uint64_t bar;
    if (pread(shared->config_fd, &bar, sizeof bar, PCI_BASE_ADDRESS_2) != sizeof bar)
        return -1;
    /* The file is missing if the guest has found no place for the BAR. */
    int resource = open_in(shared->folder, "resource2", flags);
    if (resource < 0)
        return -1;
    int physical = open_in("/dev", "mem", flags);
    shared->memory = map(physical, shared->info.size, protection, bar & ~(uint64_t)PCI_BAR_FLAGS);
    if (!shared->memory)
        shared->memory = map(resource, shared->info.size, protection, 0);
    if (physical >= 0)
        close(physical);
    close(resource);
    return shared->memory ? 0 : -1;
}

/* Binds the device to the driver, and opens the file that counts its interrupts. */
static int open_interrupts(struct brickvm_shared *shared)
{
    if (access("/sys/bus/pci/drivers/" DRIVER, F_OK)) {
        char *arguments[] = {"modprobe", DRIVER, NULL};
        pid_t child;
        if (posix_spawn(&child, "/sbin/modprobe", NULL, NULL, arguments, environ) == 0)
            waitpid(child, NULL, 0);
    }
    if (write_text(shared->folder, "driver_override", DRIVER) ||
        write_text("/sys/bus/pci", "drivers_probe", strrchr(shared->folder, '/') + 1))
        return -1;
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/uio/uio*", shared->folder);
    glob_t names;
    if (glob(pattern, 0, NULL, &names)) {
        errno = ENXIO;
        return -1;
    }
    shared->interrupt_fd = open_in("/dev", strrchr(names.gl_pathv[0], '/') + 1, O_RDONLY | O_NONBLOCK);
    globfree(&names);
    return shared->interrupt_fd < 0 ? -1 : 0;
}

static int claim_channel(struct brickvm_shared *shared)
{
    for (int index = 0; index < CHANNELS; index++) {
        struct flock claim = {.l_type = F_WRLCK, .l_start = index, .l_len = 1};
        if (fcntl(shared->registers_fd, F_OFD_SETLK, &claim) == 0) {
            shared->channel = &shared->registers->channels[index];
            return 0;
        }
    }
    errno = EMFILE;
    return -1;
}

static int64_t now_ms(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

/* Returns the status of the channel's command, once it has ended or the timeout has passed. */
static uint64_t await(struct brickvm_shared *shared, int timeout_ms)
{
    uint64_t status = shared->channel->command;
    int64_t deadline = status == RUNNING ? now_ms() + timeout_ms : 0;
    while (status == RUNNING) {
        /* The kernel disables the pin at each interrupt, and then wakes all who wait. */
        if (pwrite(shared->config_fd, "", 1, PCI_COMMAND_HIGH) != 1)
            return UINT64_MAX;
        status = shared->channel->status_or_interrupt;
        int64_t left = deadline - now_ms();
        if (status != RUNNING || (timeout_ms >= 0 && left <= 0))
            break;
        struct pollfd interrupt = {.fd = shared->interrupt_fd, .events = POLLIN};
        uint32_t count;
        if (poll(&interrupt, 1, timeout_ms < 0 ? -1 : (int)left) > 0 &&
            read(shared->interrupt_fd, &count, sizeof count) < 0 && errno != EAGAIN && errno != EINTR)
            return UINT64_MAX;
    }
    return status;
}

/* Copies as much of the last command's output as fits, and returns the size of all of it. */
static size_t read_output(struct brickvm_shared *shared, char *buffer, size_t capacity)
{
    size_t size = shared->channel->output_size;
    size_t wanted = size < capacity ? size : capacity;
    for (size_t done = 0; done < wanted; done += sizeof(uint64_t)) {
        uint64_t word = shared->channel->data;
        memcpy(buffer + done, &word, wanted - done < sizeof word ? wanted - done : sizeof word);
    }
    return size;
}

static void write_input(struct brickvm_shared *shared, const void *bytes, size_t size)
{
    for (size_t done = 0; done < size; done += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, (const char *)bytes + done, size - done < sizeof word ? size - done : sizeof word);
        shared->channel->data = word;
    }
}

static int fail(struct brickvm_shared *shared, int number, const char *reason)
{
    snprintf(shared->error, sizeof shared->error, "%s", reason);
    return number;
}

static int run(struct brickvm_shared *shared, enum command command, unsigned id, int timeout_ms)
{
    /* The segment's memory must not be accessed on the wrong side of a command. */
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    shared->channel->command = command | (uint64_t)id << 16;
    uint64_t status = await(shared, timeout_ms);
    if (status == RUNNING) {
        shared->channel->command = CANCEL;
        status = await(shared, BRICKVM_SHARED_FOREVER);
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    switch (status) {
    case DONE:
        return 0;
    case OWNER_DIED:
        return fail(shared, EOWNERDEAD, "the lock's last holder has died");
    case CANCELLED:
        return fail(shared, ETIMEDOUT, "the time has passed");
    case LOST:
        return fail(shared, ENOLCK, "the VM was cut off, and has lost its locks");
    case READ_ONLY:
        return fail(shared, EROFS, "the segment is only for reading");
    case UINT64_MAX:
        return fail(shared, EIO, "the device has gone");
    default:
        memset(shared->error, 0, sizeof shared->error);
        read_output(shared, shared->error, sizeof shared->error - 1);
        return status == INVALID ? EINVAL : EIO;
    }
}

/* Closes all descriptors but the `count` in `kept`, so that the watchdog holds no pipe open. */
static void close_others(const int *kept, size_t count)
{
    int last = 0;
    for (size_t index = 0; index < count; index++)
        last = kept[index] > last ? kept[index] : last;
    for (int fd = 0; fd < last; fd++) {
        size_t index = 0;
        while (index < count && kept[index] != fd)
            index++;
        if (index == count)
            close(fd);
    }
    syscall(SYS_close_range, last + 1, UINT_MAX, 0);
}

/* Starts the process that gives the channel's locks up once this one has died. */
static int start_watchdog(struct brickvm_shared *shared)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC))
        return -1;
    shared->lifeline_fd = ends[1];
    /* It is a grandchild in a session of its own, so that the program never has to wait for it. */
    pid_t child = fork();
    if (child == 0) {
        sigset_t all;
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        setsid();
        prctl(PR_SET_NAME, "shared-watchdog");
        /* It must not be killed along with the program's service, or for lack of memory. */
        write_text("/sys/fs/cgroup", "cgroup.procs", "0");
        write_text("/proc/self", "oom_score_adj", "-1000");
        pid_t watchdog = fork();
        if (watchdog != 0)
            _exit(watchdog < 0);
        int kept[] = {ends[0], shared->registers_fd, shared->config_fd, shared->interrupt_fd};
        close_others(kept, sizeof kept / sizeof *kept);
        char byte;
        if (read(ends[0], &byte, 1) == 0)
            shared->channel->command = ABANDON;
        _exit(0);
    }
    close(ends[0]);
    int status = 0;
    while (child > 0 && waitpid(child, &status, 0) < 0 && errno == EINTR)
        continue;
    errno = EAGAIN;
    return child < 0 || status != 0 ? -1 : 0;
}

struct brickvm_shared *brickvm_shared_open(const char *id)
{
    struct brickvm_shared *shared = find(id, NULL);
    if (!shared)
        return NULL;
    if (open_interrupts(shared) || map_memory(shared) || claim_channel(shared) || start_watchdog(shared)) {
        free_handle(shared);
        return NULL;
    }
    /* The channel's last user may have died together with its watchdog. */
    run(shared, ABANDON, 0, BRICKVM_SHARED_FOREVER);
    return shared;
}

void brickvm_shared_close(struct brickvm_shared *shared)
{
    run(shared, ABANDON, 0, BRICKVM_SHARED_FOREVER);
    free_handle(shared);
}

void *brickvm_shared_memory(const struct brickvm_shared *shared)
{
    return shared->memory;
}

const struct brickvm_shared_info *brickvm_shared_describe(const struct brickvm_shared *shared)
{
    return &shared->info;
}

const char *brickvm_shared_error(const struct brickvm_shared *shared)
{
    return shared->error;
}

int brickvm_shared_lock(struct brickvm_shared *shared, unsigned lock, enum brickvm_shared_mode mode,
                        int timeout_ms)
{
    return run(shared, mode == BRICKVM_SHARED_WRITE ? LOCK_EXCLUSIVE : LOCK_SHARED, lock, timeout_ms);
}

int brickvm_shared_unlock(struct brickvm_shared *shared, unsigned lock)
{
    return run(shared, UNLOCK, lock, BRICKVM_SHARED_FOREVER);
}

int brickvm_shared_sync(struct brickvm_shared *shared)
{
    return run(shared, SYNC, 0, BRICKVM_SHARED_FOREVER);
}

int brickvm_shared_ring(struct brickvm_shared *shared, unsigned doorbell)
{
    return run(shared, RING, doorbell, BRICKVM_SHARED_FOREVER);
}

int brickvm_shared_wait(struct brickvm_shared *shared, unsigned doorbell, uint64_t *rings, int timeout_ms)
{
    shared->channel->value = *rings;
    int error = run(shared, WAIT, doorbell, timeout_ms);
    if (!error)
        *rings = shared->channel->value;
    return error;
}

int brickvm_shared_compute(struct brickvm_shared *shared, struct brickvm_shared_call *call)
{
    size_t function_size = call->name ? strlen(call->name) : call->module_size;
    uint64_t header[] = {call->offset, call->length, function_size, call->argument_size};
    write_input(shared, header, sizeof header);
    write_input(shared, call->name ? call->name : call->module, function_size);
    write_input(shared, call->argument, call->argument_size);
    int error = run(shared, call->name ? RUN_BUILTIN : RUN_MODULE, 0, BRICKVM_SHARED_FOREVER);
    if (!error) {
        call->value = shared->channel->value;
        call->output_size = read_output(shared, call->output, call->output_size);
    }
    return error;
}
