/* The CUDA runtime, for LD_PRELOAD. Device memory is host memory, and everything is synchronous.
   Kernels do nothing, except FusedAdam's, which is replayed from the arguments of its launch. */
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <math.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpus.h"

#define TRY(call) do { int error = (call); if (error) return error; } while (0)
#define PAGE 4096
#define PINNED -1

static int current(void) { int device; cuCtxGetDevice(&device); return device; }
static int context(void) { void* made; return cuDevicePrimaryCtxRetain(&made, current()); }

/* Devices */

cudaError_t cudaGetDeviceCount(int* count) { return cuDeviceGetCount(count); }
cudaError_t cudaGetDevice(int* device) { *device = current(); return cuInit(0); }
cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr attribute, int device) { return cuDeviceGetAttribute(value, attribute, device); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) { return *can = 0; }
cudaError_t cudaDriverGetVersion(int* version) { *version = DRIVER_API; return 0; }
cudaError_t cudaRuntimeGetVersion(int* version) { *version = CUDART_VERSION; return 0; }

cudaError_t cudaSetDevice(int device) {
    void* made;
    TRY(cuDevicePrimaryCtxRetain(&made, device));
    return cuCtxSetCurrent(made);
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
    snprintf(text, size, "0000:%02x:00.0", stand_in_visible(device)->bus);
    return 0;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* properties, int device) {
    Gpu* gpu = stand_in_visible(device);
    if (!gpu) return cuInit(0) ?: INVALID_DEVICE;
    *properties = (struct cudaDeviceProp){
        .major = gpu->major, .minor = gpu->minor, .pciBusID = gpu->bus, .totalGlobalMem = TOTAL_BYTES,
        .multiProcessorCount = 132, .warpSize = 32, .memoryBusWidth = 5120, .l2CacheSize = 50 << 20,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
        .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472,
        .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    };
    strcpy(properties->name, gpu->name);
    return 0;
}

#if CUDART_VERSION >= 12050
static int nothing(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult* result) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name) ?: (void*)nothing;
    if (result) *result = cudaDriverEntryPointSuccess;
    return 0;
}
#endif

/* Memory */

typedef struct Block { char* start; size_t size; int device; struct Block* next; } Block;
static Block* blocks;
static pthread_mutex_t blocks_lock = PTHREAD_MUTEX_INITIALIZER;

static int remember(void* start, size_t size, int device) {
    Block* block = malloc(sizeof *block);
    pthread_mutex_lock(&blocks_lock);
    *block = (Block){start, size, device, blocks};
    blocks = block;
    return pthread_mutex_unlock(&blocks_lock);
}

static Block find(const char* pointer, int forget) {
    Block found = {0}, **link = &blocks;
    pthread_mutex_lock(&blocks_lock);
    while (*link && (size_t)(pointer - (*link)->start) >= (*link)->size) link = &(*link)->next;
    if (*link) found = **link;
    if (*link && forget) free(*link), *link = found.next;
    pthread_mutex_unlock(&blocks_lock);
    return found;
}

static int allocate(void** pointer, size_t size, int device) {
    TRY(context());
    if (device != PINNED && size > stand_in_visible(device)->free) return OUT_OF_MEMORY;
    *pointer = aligned_alloc(PAGE, (size / PAGE + 1) * PAGE);
    return remember(*pointer, size ?: 1, device);
}

cudaError_t cudaMalloc(void** pointer, size_t size) { return allocate(pointer, size, current()); }
cudaError_t cudaMallocHost(void** pointer, size_t size) { return allocate(pointer, size, PINNED); }
cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned flags) { return allocate(pointer, size, PINNED); }
cudaError_t cudaFree(void* pointer) { free(find(pointer, 1).start); return 0; }
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaHostRegister(void* pointer, size_t size, unsigned flags) { return context() ?: remember(pointer, size, PINNED); }
cudaError_t cudaHostUnregister(void* pointer) { find(pointer, 1); return 0; }
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, enum cudaMemcpyKind kind) { memmove(to, from, size); return cuInit(0); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) { return cudaMemcpy(to, from, size, kind); }
cudaError_t cudaMemset(void* to, int value, size_t size) { memset(to, value, size); return cuInit(0); }
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) { return cudaMemset(to, value, size); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
    TRY(context());
    *free = stand_in_visible(current())->free, *total = TOTAL_BYTES;
    return 0;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* attributes, const void* pointer) {
    Block block = find(pointer, 0);
    memset(attributes, 0, sizeof *attributes);
    if (block.start) {
        attributes->type = block.device == PINNED ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
        attributes->device = block.device == PINNED ? current() : block.device;
        attributes->devicePointer = (void*)pointer;
    }
    return cuInit(0);
}

/* Streams and events, which only have to differ from each other */

static int handle(void* made) { *(void**)made = malloc(1); return context(); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) { return handle(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) { return handle(stream); }
cudaError_t cudaEventCreate(cudaEvent_t* event) { return handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { return handle(event); }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) { *milliseconds = 1; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0, *greatest = -5; return 0; }
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) { *status = cudaStreamCaptureStatusNone; return 0; }
int cublasCreate_v2(void** made) { return handle(made); }
int cublasLtCreate(void** made) { return handle(made); }

/* Kernels */

static const void* adam_kernels[64];
static int adam_count;
static __thread dim3 pending[2]; /* the grid and the block between <<< >>> and the launch */

/* DeepSpeed's TensorListMetadata<4>. ADAM_SIZE is the type that this release gives a tensor's size. */
typedef struct {
    float *gradients[36], *weights[36], *means[36], *variances[36];
    ADAM_SIZE sizes[36];
    unsigned char block_to_tensor[320];
    int block_to_chunk[320];
} Tensors;

static void replay_adam(unsigned block_count, void** arguments) {
#define FLOAT(index) (*(float*)arguments[index])
    long chunk = *(int*)arguments[0];
    Tensors* tensors = arguments[2];
    float beta1 = FLOAT(4), beta2 = FLOAT(5), correction1 = FLOAT(6), correction2 = FLOAT(7);
    float epsilon = FLOAT(8), rate = FLOAT(9), decay = FLOAT(11);
    int decoupled = *(int*)arguments[10];
    for (unsigned block = 0; block < block_count; block++) {
        int tensor = tensors->block_to_tensor[block];
        float *weight = tensors->weights[tensor], *mean = tensors->means[tensor], *variance = tensors->variances[tensor];
        long first = tensors->block_to_chunk[block] * chunk;
        for (long at = first; at < first + chunk && at < tensors->sizes[tensor]; at++) {
            float gradient = tensors->gradients[tensor][at] + (decoupled ? 0 : decay * weight[at]);
            mean[at] = beta1 * mean[at] + (1 - beta1) * gradient;
            variance[at] = beta2 * variance[at] + (1 - beta2) * gradient * gradient;
            float update = mean[at] / correction1 / (sqrtf(variance[at] / correction2) + epsilon);
            weight[at] -= rate * (update + (decoupled ? decay * weight[at] : 0));
        }
    }
}

void** __cudaRegisterFatBinary(void* binary) { return binary; }

void __cudaRegisterFunction(void** binary, const void* kernel, char* code, const char* name) {
    if (strstr(name, "11AdamFunctorIf") && adam_count < 64) adam_kernels[adam_count++] = kernel; /* <float> */
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    TRY(context());
    for (int index = 0; index < adam_count; index++)
        if (adam_kernels[index] == kernel) return replay_adam(grid.x, arguments), 0;
    return 0;
}

int __cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

int __cudaGetKernel(const void** kernel, const void* function) { *kernel = function; return 0; }
int __cudaPushCallConfiguration(dim3 grid, dim3 block) { pending[0] = grid, pending[1] = block; return 0; }

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
    *grid = pending[0], *block = pending[1], *shared = 0, *stream = NULL;
    return 0;
}
