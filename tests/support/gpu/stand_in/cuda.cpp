// As much of CUDA's runtime and driver as CuPy needs to run our kernels, for an H100 that is not
// there. Device memory is the host's, and work is done as soon as it is queued. What needs the
// emulator goes to the hooks in __init__.py. The types and constants are from NVIDIA's own headers.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

struct Stream { void* graph; };  // the graph that it is capturing, if any
struct Function { int index, shared_bytes = 48 << 10; };

static Stream default_stream;
static int captures;  // that are under way
static thread_local bool has_context;  // the runtime makes one, and the driver only expects one

static Stream* stream_of(void* handle) { return size_t(handle) > 2 ? (Stream*)handle : &default_stream; }

extern "C" {

// Each hook returns a negative number after it has printed what is wrong.
int (*on_memory)(void* start, size_t bytes);  // 0 bytes when it is freed
int (*on_function)(const char* ptx, const char* name);
int (*on_launch)(int function, const unsigned* sizes, void** arguments, void* graph);
int (*on_replay)(void* graph);
int (*on_tensor_map)(void* map, void* address, int itemsize, int rank, const cuuint64_t* shape,
                     const cuuint64_t* strides, const cuuint32_t* box, int swizzle);
int multiprocessors, does_nothing;

// The runtime. A kernel's fault stays, and is reported by every later call that waits.

static cudaError_t fault;
static cudaError_t done() { return has_context = true, cudaSuccess; }
static cudaError_t waited() { return has_context = true, captures ? cudaErrorStreamCaptureUnsupported : fault; }

cudaError_t not_modelled() { return cudaErrorNotSupported; }
const char* cudaGetErrorName(cudaError_t) { return "the stand-in's error"; }
const char* cudaGetErrorString(cudaError_t error) {
  static char text[40];
  return snprintf(text, sizeof text, "cudaError_t %d", error), text;
}
cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : done(); }
cudaError_t cudaDeviceSynchronize() { return waited(); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* found, int) {
  *found = {};
  strcpy(found->name, "a stand-in for an H100");
  found->major = 9, found->multiProcessorCount = multiprocessors;
  found->sharedMemPerMultiprocessor = 228 << 10;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  return *value = attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0, cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* unused, size_t* total) { return *unused = *total = 1ul << 32, done(); }
cudaError_t cudaMalloc(void** start, size_t bytes) {
  if (posix_memalign(start, 512, bytes)) return cudaErrorMemoryAllocation;
  if (!does_nothing) memset(*start, 0xEE, bytes);
  return on_memory(*start, bytes), done();
}
cudaError_t cudaFree(void* start) { return on_memory(start, 0), free(start), done(); }
cudaError_t cudaHostAlloc(void** start, size_t bytes, unsigned) { return *start = malloc(bytes), done(); }
cudaError_t cudaFreeHost(void* start) { return free(start), done(); }
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void*) { return *found = {}, done(); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return memcpy(to, from, bytes), waited();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return memcpy(to, from, bytes), waited();  // so a graph cannot hold a copy
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return memset(to, value, bytes), waited();
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return *stream = cudaStream_t(new Stream{}), done(); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return delete stream_of(stream), done(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return waited(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return done(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return *event = cudaEvent_t(8), done(); }
cudaError_t cudaEventDestroy(cudaEvent_t) { return done(); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return done(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return done(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return waited(); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return stream_of(stream)->graph = new char, captures++, done();
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = stream_of(stream)->graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, done();
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = cudaGraph_t(stream_of(stream)->graph);
  return stream_of(stream)->graph = nullptr, captures--, done();
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* ready, cudaGraph_t graph, unsigned long long) {
  return *ready = cudaGraphExec_t(graph), done();
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
  if (on_replay(graph) < 0) fault = cudaErrorLaunchFailure;
  return done();
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return done(); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return done(); }

// The driver.

CUresult cuGetErrorName(CUresult, const char** text) { return *text = "the stand-in's error", CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult error, const char** text) {
  static char own[40];
  return snprintf(own, sizeof own, "CUresult %d", error), *text = own, CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = CUcontext(size_t(has_context)), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, has_context ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT; }

CUresult cuModuleLoadData(CUmodule* module, const void* ptx) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  return *module = CUmodule(strdup((const char*)ptx)), CUDA_SUCCESS;
}
CUresult cuModuleUnload(CUmodule module) { return free(module), CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const int index = on_function((const char*)module, name);
  if (index < 0) return CUDA_ERROR_NOT_FOUND;
  return *function = CUfunction(new Function{index}), CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value > 227 << 10) return CUDA_ERROR_INVALID_VALUE;
  return ((Function*)function)->shared_bytes = value, CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction handle, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void** arguments, void**) {
  const Function& function = *(Function*)handle;
  void* graph = stream_of(stream)->graph;
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (captures && !graph) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!x || x >> 31 || y >> 16 || z >> 16 || int(shared_bytes) > function.shared_bytes) return CUDA_ERROR_INVALID_VALUE;
  if (fault) return CUDA_ERROR_LAUNCH_FAILED;
  const unsigned sizes[] = {x, y, z, block_x, block_y, block_z, shared_bytes};
  if (!does_nothing && on_launch(function.index, sizes, arguments, graph) < 0) fault = cudaErrorLaunchFailure;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* shape, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
  const int itemsize = type == CU_TENSOR_MAP_DATA_TYPE_UINT8 ? 1 : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : 0;
  bool is_valid = size_t(map) % 64 == 0 && itemsize && swizzle == CU_TENSOR_MAP_SWIZZLE_128B;
  is_valid &= interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  for (unsigned axis = 0; axis < rank; axis++) is_valid &= steps[axis] == 1;
  if (is_valid && !does_nothing) is_valid = on_tensor_map(map, address, itemsize, rank, shape, strides, box, 128) >= 0;
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // extern "C"
