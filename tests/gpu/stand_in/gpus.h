/* The make-believe GPUs, which libcuda keeps for the whole process. __init__.py writes the variables. */
#include <stddef.h>

#define MOST_GPUS 16
#define TOTAL_BYTES (80ul << 30)
#define DRIVER_API 13020
#define DOES_NOTHING(function) int function() { return 0; }

/* The driver and the runtime give these errors the same numbers. */
enum { OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101 };

typedef struct {
    char name[64], uuid[48];
    int major, minor, bus, exclusive;
    size_t free;
    int active, lock; /* whether this process has a context on it, and the file that keeps others out */
} Gpu;

int stand_in_all(Gpu** gpus);        /* how many there are, in the order of the bus, as NVML shows them */
Gpu* stand_in_visible(int number);   /* as CUDA counts; NULL past the last */
int cuInit(unsigned flags);
int cuDeviceGetCount(int* count);
int cuDeviceGetAttribute(int* value, int attribute, int device);
int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxGetDevice(int* device);
int cuCtxSetCurrent(void* context);
