/* Stands in for libcuda.so.1: logs each call, and fails the one that `failing` names. */
#include <stdio.h>
#include <string.h>

char calls[4096];
char failing[32];
int capturing;
/* Until this is set, threads have no contexts, as before cuInit. Then GPU n has the context c0 + n. */
int started;
static _Thread_local long current;

static int record(const char *name, long detail) {
    size_t used = strlen(calls);
    snprintf(calls + used, sizeof calls - used, "%s:%lx ", name, detail);
    return strcmp(name, failing) == 0 ? 999 : 0;
}

int cuDeviceGet(int *gpu, int index) {
    *gpu = 0xd0 + index;
    return record("get", index);
}

int cuDevicePrimaryCtxRetain(long *context, int gpu) {
    *context = started ? 0xc0 + gpu - 0xd0 : 0xc0;
    return record("retain", gpu);
}

int cuCtxGetCurrent(long *context) {
    *context = current;
    return started ? 0 : 3;
}

int cuCtxGetDevice(int *gpu) {
    *gpu = 0xd0 + (current & 0xf);
    return current ? 0 : 201;
}

int cuCtxSetCurrent(long context) {
    int failure = record("set", context);
    if (!failure) current = context;
    return failure;
}

int cuEventCreate(long *event, unsigned flags) {
    *event = 0xe0;
    return record("create", flags);
}

int cuEventRecord(long event, long stream) {
    return event == 0xe0 ? record("record", stream) : 1;
}

int cuStreamWaitEvent(long stream, long event, unsigned flags) {
    return event == 0xe0 && flags == 0 ? record("wait", stream) : 1;
}

int cuStreamIsCapturing(long stream, int *status) {
    *status = capturing;
    return record("ask", stream);
}

int cuStreamSynchronize(long stream) { return record("synchronize", stream); }
int cuCtxPushCurrent_v2(long context) { return record("push", context); }
int cuEventDestroy_v2(long event) { return record("destroy", event); }
int cuCtxPopCurrent_v2(long *context) { return record("pop", *context = 0xc0); }
int cuDevicePrimaryCtxRelease_v2(int gpu) { return record("release", gpu); }
