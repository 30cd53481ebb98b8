// A stand-in for the CUDA driver's virtual memory management, over memory files. It refuses what the real one does.
#define _GNU_SOURCE
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { DEVICE = 3, GRANULARITY = 1 << 17 };
static const CUmemGenericAllocationHandle HANDLE = 1ull << 40;  // added to a descriptor, so that 32 bits cannot hold it

static int is_refused(const char* name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("REFUSED"), name);
  return access(path, F_OK) == 0;
}

#define REQUIRE(condition)                                   \
  if (is_refused(__func__)) return CUDA_ERROR_NOT_SUPPORTED; \
  if (!(condition)) return CUDA_ERROR_INVALID_VALUE

static int is_ours(CUmemLocation at) { return at.type == CU_MEM_LOCATION_TYPE_DEVICE && at.id == DEVICE; }

static int is_shareable(const CUmemAllocationProp* wanted) {
  return wanted->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_ours(wanted->location) && !wanted->win32HandleMetaData &&
         wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !wanted->allocFlags.usage &&
         !wanted->allocFlags.compressionType;
}

static CUresult status(int works) { return works ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_NOT_SUPPORTED ? "CUDA_ERROR_NOT_SUPPORTED" : "CUDA_ERROR_INVALID_VALUE";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = DEVICE;
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* wanted,
                                       CUmemAllocationGranularity_flags option) {
  REQUIRE(is_shareable(wanted) && option == CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* wanted,
                     unsigned long long flags) {
  REQUIRE(is_shareable(wanted) && size && size % GRANULARITY == 0 && !flags);
  static char garbage[GRANULARITY];
  const int fd = memfd_create("stand-in-gpu", MFD_CLOEXEC);
  memset(garbage, 0xFF, sizeof garbage);
  for (size_t at = 0; at < size; at += GRANULARITY)
    if (write(fd, garbage, sizeof garbage) < 0) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = HANDLE + fd;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return status(handle >= HANDLE && close(handle - HANDLE) == 0);
}

CUresult cuMemExportToShareableHandle(void* fd, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type,
                                      unsigned long long flags) {
  REQUIRE(handle >= HANDLE && type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && !flags);
  return status((*(int*)fd = dup(handle - HANDLE)) >= 0);
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* fd,
                                        CUmemAllocationHandleType type) {
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (size_t)fd < 1 << 20);
  const int copy = dup((size_t)fd);
  *handle = HANDLE + copy;
  return status(copy >= 0);
}

CUresult cuMemAddressReserve(CUdeviceptr* address, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  REQUIRE(!alignment && !hint && !flags);
  *address = (CUdeviceptr)mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
  struct stat file;
  REQUIRE(handle >= HANDLE && fstat(handle - HANDLE, &file) == 0 && size == file.st_size && !offset && !flags);
  return status(mmap((void*)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, handle - HANDLE, 0) != MAP_FAILED);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc* access, size_t count) {
  REQUIRE(count == 1 && is_ours(access->location) && access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  return status(mprotect((void*)address, size, PROT_READ | PROT_WRITE) == 0);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  return status(mmap((void*)address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) { return status(munmap((void*)address, size) == 0); }
