/* What has nothing to do where everything is synchronous. Kept from CUDA's headers, which give other signatures. */
#include "gpus.h"

DOES_NOTHING(__cudaRegisterFatBinaryEnd) DOES_NOTHING(__cudaRegisterVar) DOES_NOTHING(__cudaUnregisterFatBinary)
DOES_NOTHING(cudaGetLastError) DOES_NOTHING(cudaPeekAtLastError) DOES_NOTHING(cudaDeviceSynchronize)
DOES_NOTHING(cudaFuncSetAttribute) DOES_NOTHING(cudaLaunchKernelExC) DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
DOES_NOTHING(cudaStreamDestroy) DOES_NOTHING(cudaStreamQuery) DOES_NOTHING(cudaStreamSynchronize)
DOES_NOTHING(cudaStreamWaitEvent) DOES_NOTHING(cudaEventRecord) DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventDestroy) DOES_NOTHING(cudaEventQuery) DOES_NOTHING(cudaEventSynchronize)
DOES_NOTHING(cublasDestroy_v2) DOES_NOTHING(cublasGemmEx) DOES_NOTHING(cublasSgemm_v2) DOES_NOTHING(cublasSetStream_v2)
DOES_NOTHING(cublasGetMathMode) DOES_NOTHING(cublasSetMathMode) DOES_NOTHING(cublasSetWorkspace_v2)
DOES_NOTHING(ncclGroupStart) DOES_NOTHING(ncclGroupEnd) DOES_NOTHING(ncclCommRegister) DOES_NOTHING(ncclCommDeregister)
DOES_NOTHING(ncclCommAbort) DOES_NOTHING(ncclCommDestroy) DOES_NOTHING(ncclCommFinalize)

int cudaStreamGetCaptureInfo(void* stream, int* status) { return *status = 0; }
int cudaStreamGetCaptureInfo_v2(void* stream, int* status) { return *status = 0; }
