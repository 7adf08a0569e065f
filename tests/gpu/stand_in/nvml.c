/* libnvidia-ml.so.1. It ignores CUDA_VISIBLE_DEVICES, and will not tell a MIG container about memory. */
#include <string.h>

#include "gpus.h"

enum { INVALID_ARGUMENT = 2, NO_PERMISSION = 4, NOT_FOUND = 6 };

DOES_NOTHING(nvmlInit) DOES_NOTHING(nvmlInit_v2) DOES_NOTHING(nvmlInitWithFlags) DOES_NOTHING(nvmlShutdown)

int nvmlDeviceGetCount_v2(int* count) { Gpu* gpus; *count = stand_in_all(&gpus); return 0; }
int nvmlSystemGetDriverVersion(char* text, unsigned size) { strncpy(text, DRIVER, size); return 0; }
int nvmlDeviceGetName(Gpu* gpu, char* text, unsigned size) { strncpy(text, gpu->name, size); return 0; }
int nvmlDeviceGetUUID(Gpu* gpu, char* text, unsigned size) { strncpy(text, gpu->uuid, size); return 0; }
int nvmlDeviceGetCudaComputeCapability(Gpu* gpu, int* major, int* minor) { *major = gpu->major; *minor = gpu->minor; return 0; }

int nvmlDeviceGetHandleByIndex_v2(int index, Gpu** gpu) {
    if (index >= stand_in_all(gpu)) return INVALID_ARGUMENT;
    *gpu += index;
    return 0;
}

int nvmlDeviceGetHandleByUUID(const char* uuid, Gpu** gpu) {
    for (int left = stand_in_all(gpu); left--; ++*gpu)
        if (!strcmp((*gpu)->uuid, uuid)) return 0;
    return NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Gpu* gpu, size_t memory[3]) {
    memory[0] = TOTAL_BYTES, memory[1] = gpu->free, memory[2] = TOTAL_BYTES - gpu->free;
    return strncmp(gpu->uuid, "MIG-", 4) ? 0 : NO_PERMISSION;
}
