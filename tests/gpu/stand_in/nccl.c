/* NCCL for one or two ranks, which leave each other files. Like the real one it refuses two ranks on one GPU. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "gpus.h"

enum { INVALID_USAGE = 5 };
enum { SUM, PRODUCT, MAX, MIN, MEAN };
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, HALF, FLOAT, DOUBLE, BFLOAT16 };
static const size_t SIZES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

typedef struct { char name[128]; } Id;
typedef struct { Id id; int size, rank, calls, splits; } Comm;

/* Every rank's bytes, in the order of the ranks. The caller frees them. */
static char* exchange(Comm* comm, const void* mine, size_t size) {
    char *all = malloc(comm->size * size + 1), path[4096], partial[4100];
    memcpy(all + comm->rank * size, mine, size);
    if (comm->size == 1) return all;
    int call = comm->calls++, peer = 1 - comm->rank;
    snprintf(path, sizeof path, "%s/%s.%d.%d", getenv("STAND_IN_FOLDER"), comm->id.name, call, comm->rank);
    snprintf(partial, sizeof partial, "%s~", path);
    FILE* file = fopen(partial, "w");
    if (fwrite(mine, 1, size, file) != size || fclose(file) || rename(partial, path)) abort();
    path[strlen(path) - 1] = '0' + peer;
    while (!(file = fopen(path, "r"))) usleep(1000);
    if (fread(all + peer * size, 1, size, file) != size || fgetc(file) != EOF) abort(); /* the ranks disagree */
    fclose(file), unlink(path);
    return all;
}

static double load(const void* from, int type) {
    switch (type) {
        case INT8: return *(int8_t*)from;
        case UINT8: return *(uint8_t*)from;
        case INT32: return *(int32_t*)from;
        case INT64: return *(int64_t*)from;
        case HALF: return *(_Float16*)from;
        case FLOAT: return *(float*)from;
        case DOUBLE: return *(double*)from;
        case BFLOAT16: return (union { uint32_t bits; float value; }){(uint32_t)*(uint16_t*)from << 16}.value;
    }
    abort();
}

static void store(void* to, int type, double value) {
    uint32_t bits = (union { float value; uint32_t bits; }){value}.bits;
    switch (type) {
        case INT8: case UINT8: *(int8_t*)to = value; break;
        case INT32: *(int32_t*)to = value; break;
        case INT64: *(int64_t*)to = value; break;
        case HALF: *(_Float16*)to = value; break;
        case FLOAT: *(float*)to = value; break;
        case DOUBLE: *(double*)to = value; break;
        case BFLOAT16: *(uint16_t*)to = (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* to the nearest even */
    }
}

/* Of each rank's `total` elements, writes `count` from `first` on, reduced. */
static int reduce(const void* from, char* to, size_t total, size_t first, size_t count, int type, int op, Comm* comm) {
    size_t size = SIZES[type];
    char* all = exchange(comm, from, total * size);
    for (size_t at = 0; at < count; at++) {
        double value = load(all + (first + at) * size, type);
        if (comm->size == 2) {
            double other = load(all + (total + first + at) * size, type);
            value = op == MAX ? fmax(value, other) : op == MIN ? fmin(value, other) : op == PRODUCT ? value * other : value + other;
        }
        store(to + at * size, type, op == MEAN ? value / comm->size : value);
    }
    free(all);
    return 0;
}

int ncclAllReduce(const void* from, void* to, size_t count, int type, int op, Comm* comm) {
    return reduce(from, to, count, 0, count, type, op, comm);
}

int ncclReduce(const void* from, void* to, size_t count, int type, int op, int root, Comm* comm) {
    return reduce(from, to, count, 0, root == comm->rank ? count : 0, type, op, comm);
}

int ncclReduceScatter(const void* from, void* to, size_t count, int type, int op, Comm* comm) {
    return reduce(from, to, count * comm->size, count * comm->rank, count, type, op, comm);
}

int ncclAllGather(const void* from, void* to, size_t count, int type, Comm* comm) {
    char* all = exchange(comm, from, count * SIZES[type]);
    memcpy(to, all, comm->size * count * SIZES[type]);
    free(all);
    return 0;
}

int ncclBroadcast(const void* from, void* to, size_t count, int type, int root, Comm* comm) {
    char* all = exchange(comm, root == comm->rank ? from : to, count * SIZES[type]);
    memcpy(to, all + root * count * SIZES[type], count * SIZES[type]);
    free(all);
    return 0;
}

int ncclBcast(void* buffer, size_t count, int type, int root, Comm* comm) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm);
}

int ncclGetUniqueId(Id* id) {
    *id = (Id){0};
    snprintf(id->name, sizeof id->name, "nccl-%08x%08x", arc4random(), arc4random());
    return 0;
}

int ncclCommInitRank(Comm** comm, int size, Id id, int rank) {
    int device;
    if (size > 2) return INVALID_USAGE;
    *comm = malloc(sizeof **comm);
    **comm = (Comm){id, size, rank};
    cuCtxGetDevice(&device);
    int* buses = (int*)exchange(*comm, &stand_in_visible(device)->bus, sizeof(int));
    int shared = size == 2 && buses[0] == buses[1];
    free(buses);
    return shared ? INVALID_USAGE : 0;
}

int ncclCommInitRankScalable(Comm** comm, int size, int rank, int id_count, Id* ids) {
    return ncclCommInitRank(comm, size, ids[0], rank);
}

int ncclCommSplit(Comm* parent, int color, int key, Comm** comm) {
    Id id = parent->id;
    sprintf(id.name + strlen(id.name), "-%d", parent->splits++);
    return ncclCommInitRank(comm, parent->size, id, parent->rank);
}

int ncclCommGetAsyncError(Comm* comm, int* error) { return *error = 0; }
int ncclCommCount(Comm* comm, int* size) { *size = comm->size; return 0; }
int ncclCommUserRank(Comm* comm, int* rank) { *rank = comm->rank; return 0; }

/* Newer spellings, which take a configuration last. */
#define WITH_CONFIG(function) __typeof__(function) function##Config __attribute__((alias(#function)));
WITH_CONFIG(ncclCommInitRank) WITH_CONFIG(ncclAllReduce) WITH_CONFIG(ncclReduce)
WITH_CONFIG(ncclReduceScatter) WITH_CONFIG(ncclAllGather) WITH_CONFIG(ncclBroadcast)
