/* Preloaded by the power-loss test, to show it every write and sync, LMDB's included.
 *
 * A hook gives the errno with which the call is to fail, or 0. While hooks are set, nothing is
 * really synced: the test's model of the disk decides what lasts.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static int (*on_write)(int descriptor, long offset, long size);
static int (*on_sync)(int descriptor);

void set_hooks(int (*write_hook)(int, long, long), int (*sync_hook)(int)) {
    on_write = write_hook;
    on_sync = sync_hook;
}

static long unless(int error, long result) {
    if (!error) return result;
    errno = error;
    return -1;
}

/* An offset below 0 stands for the descriptor's own position. */
static ssize_t written(int descriptor, long offset, long size) {
    if (!on_write || size <= 0) return size;
    if (offset < 0) offset = lseek(descriptor, 0, SEEK_CUR) - size;
    return unless(on_write(descriptor, offset, size), size);
}

ssize_t write(int descriptor, const void *data, size_t size) {
    return written(descriptor, -1, syscall(SYS_write, descriptor, data, size));
}

ssize_t writev(int descriptor, const struct iovec *parts, int count) {
    return written(descriptor, -1, syscall(SYS_writev, descriptor, parts, count));
}

ssize_t pwrite(int descriptor, const void *data, size_t size, off_t offset) {
    return written(descriptor, offset, syscall(SYS_pwrite64, descriptor, data, size, offset));
}

ssize_t pwrite64(int descriptor, const void *data, size_t size, off64_t offset) {
    return pwrite(descriptor, data, size, offset);
}

int fsync(int descriptor) {
    return on_sync ? unless(on_sync(descriptor), 0) : syscall(SYS_fsync, descriptor);
}

int fdatasync(int descriptor) {
    return on_sync ? unless(on_sync(descriptor), 0) : syscall(SYS_fdatasync, descriptor);
}
