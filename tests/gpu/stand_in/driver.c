/* libcuda.so.1. Like the real one it reads CUDA_VISIBLE_DEVICES once, refuses a child that was forked after it
   started, and refuses a context on a GPU that is full or is another process's alone. Kernels do nothing. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "gpus.h"

#define CONTEXT_BYTES (300ul << 20)
#define INVALID_IMAGE 200

static Gpu all[MOST_GPUS], *visible[MOST_GPUS];
static int all_count, visible_count;
static pid_t started_by;
static __thread int current;

int stand_in_all(Gpu** gpus) {
    const char* text = getenv("STAND_IN_GPUS");
    for (int count = 0, length; text && !all_count; count++, text += length) {
        Gpu* gpu = &all[count];
        if (sscanf(text, "%63[^,],%47[^,],%d.%d,%d,%d,%zu;%n", gpu->name, gpu->uuid, &gpu->major, &gpu->minor,
                   &gpu->bus, &gpu->exclusive, &gpu->free, &length) != 7) {
            all_count = count;
            break;
        }
    }
    *gpus = all;
    return all_count;
}

static Gpu* named(const char* name) {
    char* end;
    long number = strtol(name, &end, 10);
    if (end != name) return number >= 0 && number < all_count ? &all[number] : NULL;
    for (int index = 0; index < all_count; index++)
        if (strlen(name) > 4 && !strncmp(all[index].uuid, name, strlen(name))) return &all[index];
    return NULL;
}

int cuInit(unsigned flags) {
    if (!started_by) {
        Gpu* gpus;
        int count = stand_in_all(&gpus);
        char *list = getenv("CUDA_VISIBLE_DEVICES"), *rest = list ? strdup(list) : NULL;
        started_by = getpid();
        while (visible_count < count && (!list || rest)) {
            Gpu* gpu = list ? named(strsep(&rest, ",")) : &gpus[visible_count];
            if (!gpu) break;
            visible[visible_count++] = gpu;
        }
    }
    return started_by != getpid() ? NOT_INITIALIZED : visible_count ? 0 : NO_DEVICE;
}

Gpu* stand_in_visible(int number) { return !cuInit(0) && number >= 0 && number < visible_count ? visible[number] : NULL; }

int cuDeviceGetCount(int* count) {
    int error = cuInit(0);
    *count = error ? 0 : visible_count;
    return error;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
    Gpu* gpu = stand_in_visible(device);
    if (!gpu) return INVALID_DEVICE;
    switch (attribute) {
        case 10: *value = 32; break;                 /* warp size */
        case 16: *value = 132; break;                /* multiprocessors */
        case 20: *value = 3 * gpu->exclusive; break; /* compute mode */
        case 33: *value = gpu->bus; break;
        case 34: case 50: *value = 0; break;         /* PCI device and domain */
        case 75: *value = gpu->major; break;
        case 76: *value = gpu->minor; break;
        case 97: *value = 232448; break;             /* shared memory for a block */
        default: *value = 65536;
    }
    return 0;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
    Gpu* gpu = stand_in_visible(device);
    if (!gpu) return cuInit(0) ?: INVALID_DEVICE;
    if (gpu->free < CONTEXT_BYTES) return OUT_OF_MEMORY;
    if (gpu->exclusive && !gpu->active) {
        char path[4096];
        snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_FOLDER"), gpu->uuid);
        gpu->lock = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
        if (flock(gpu->lock, LOCK_EX | LOCK_NB)) return close(gpu->lock), UNAVAILABLE;
    }
    gpu->active = 1;
    *context = &visible[device];
    return 0;
}

int cuDevicePrimaryCtxRelease_v2(int device) {
    if (visible[device]->exclusive) close(visible[device]->lock);
    return visible[device]->active = 0;
}

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
    *flags = 0;
    *active = stand_in_visible(device) && visible[device]->active;
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char* bytes, int device) {
    memset(bytes, 0, 16);
    bytes[3] = visible[device] - all;
    return 0;
}

int cuCtxSetCurrent(void* context) { current = context ? (Gpu**)context - visible : 0; return 0; }
int cuCtxGetCurrent(void** context) { *context = &visible[current]; return 0; }
int cuCtxGetDevice(int* device) { *device = current; return 0; }
int cuDeviceGet(int* device, int number) { *device = number; return 0; }
int cuDriverGetVersion(int* version) { *version = DRIVER_API; return 0; }
int cuMemGetInfo_v2(size_t* free, size_t* total) { *free = visible[current]->free; *total = TOTAL_BYTES; return 0; }
int cuModuleLoadData(void** module, const char* image) { *module = all; return memcmp(image, "\177ELF", 4) ? INVALID_IMAGE : 0; }
int cuModuleLoad(void** module, const char* path) { *module = all; return access(path, R_OK) ? INVALID_IMAGE : 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) { *function = module; return 0; }
int cuFuncGetAttribute(int* value, int attribute, void* function) { *value = attribute == 0 ? 1024 : attribute == 4 ? 32 : 0; return 0; }
int cuPointerGetAttribute(void** value, int attribute, void* pointer) { *value = pointer; return 0; }
int cuStreamIsCapturing(void* stream, int* capturing) { *capturing = 0; return 0; }
int cuGetErrorString(int error, const char** text) { *text = "an error of the stand-in"; return 0; }

DOES_NOTHING(cuCtxGetLimit) DOES_NOTHING(cuCtxSetLimit) DOES_NOTHING(cuCtxSynchronize)
DOES_NOTHING(cuCtxPopCurrent_v2) DOES_NOTHING(cuCtxPushCurrent_v2) DOES_NOTHING(cuGetErrorName)
DOES_NOTHING(cuFuncSetAttribute) DOES_NOTHING(cuFuncSetCacheConfig) DOES_NOTHING(cuOccupancyMaxActiveClusters)
DOES_NOTHING(cuLaunchKernel) DOES_NOTHING(cuLaunchKernelEx) DOES_NOTHING(cuStreamSynchronize)
DOES_NOTHING(cuMemAlloc_v2) DOES_NOTHING(cuMemFree_v2) DOES_NOTHING(cuMemsetD8Async)
DOES_NOTHING(cuMemcpyDtoH_v2) DOES_NOTHING(cuMemcpyHtoD_v2) DOES_NOTHING(cuMemcpyHtoDAsync_v2)
DOES_NOTHING(cuModuleGetGlobal_v2) DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuTensorMapEncodeIm2col) DOES_NOTHING(cuTensorMapEncodeTiled)
