/* Stands in for the CUDA driver: no call works before cuInit, and none ever again in a child forked after it. */
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3 };

static pid_t owner;

int cuInit(unsigned flags) {
    if (!owner)
        owner = getpid();
    return owner == getpid() ? SUCCESS : NOT_INITIALIZED;
}

int cuDeviceGetCount(int *count) {
    if (owner != getpid())
        return NOT_INITIALIZED;
    *count = 1;
    return SUCCESS;
}
