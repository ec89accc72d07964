// Device memory, by cudaMalloc or by the driver's pages (PyTorch's expandable segments), and pinned host memory.
#include "memory.h"

#include <driver_types.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "streams.h"

namespace {

constexpr Address DEVICE_START = 0x200000000000, DEVICE_SPAN = 0x100000000000;  // where Linux puts nothing
constexpr size_t PAGE = 2 * MIB;
constexpr size_t MOST_POISON = 64 * MIB;  // Beyond it pages stay untouched, and take no RAM.
constexpr int UNCOMMITTED = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

auto& device_blocks = *new std::map<Address, size_t>;
auto& pinned_blocks = *new std::map<Address, size_t>;

// No address is used twice, and a page lies between neighbours, so a stale or stray access crashes.
Address reserve_addresses(size_t size) {
  static Address next = DEVICE_START;
  if (next == DEVICE_START) mmap(bytes_at((void*)next), DEVICE_SPAN, PROT_NONE, UNCOMMITTED | MAP_FIXED_NOREPLACE, -1, 0);
  Address start = next;
  next += (size + PAGE - 1) / PAGE * PAGE + PAGE;
  return start;
}

bool take_from_card(size_t size) {
  has_context = true;
  if (size > free_bytes()) return false;
  standin_counts.allocated_bytes += size;
  standin_counts.peak_bytes = std::max<uint64_t>(standin_counts.peak_bytes, process_bytes());
  publish_usage();
  return true;
}

void return_to_card(size_t size) {
  standin_counts.allocated_bytes -= size;
  publish_usage();
}

int map_pages(Address start, size_t size) {
  auto lock = lock_card();
  mprotect(bytes_at((void*)start), size, PROT_READ | PROT_WRITE);
  if (!is_dry()) memset(bytes_at((void*)start), POISON, std::min(size, MOST_POISON));
  standin_counts.maps++;
  return cudaSuccess;
}

int unmap_pages(Address start, size_t size) {
  auto lock = lock_card();
  check_access(HOST, start, size, Access::write, "unmapping");
  mmap(bytes_at((void*)start), size, PROT_NONE, UNCOMMITTED | MAP_FIXED, -1, 0);
  standin_counts.unmaps++;
  return cudaSuccess;
}

// The driver's calls. Its error codes have the runtime's values, and a handle to physical memory is just its size.

int succeed() { return cudaSuccess; }
int not_supported() { return cudaErrorNotSupported; }

int reserve_range(Address* start, size_t size) {
  auto lock = lock_card();
  if (knob("STANDIN_NO_PAGE_MAPPING")) return cudaErrorNotSupported;
  *start = reserve_addresses(size);
  return cudaSuccess;
}

int create_handle(size_t* handle, size_t size) {
  auto lock = lock_card();
  if (knob("STANDIN_NO_PAGE_MAPPING")) return cudaErrorNotSupported;
  if (!take_from_card(size)) return cudaErrorMemoryAllocation;
  *handle = size;
  return cudaSuccess;
}

int release_handle(size_t handle) {
  auto lock = lock_card();
  return_to_card(handle);
  return cudaSuccess;
}

int get_zero(int* value) {
  *value = 0;
  return cudaSuccess;
}

int get_granularity(size_t* size) {
  *size = PAGE;
  return cudaSuccess;
}

int get_error_string(int, const char** text) {
  *text = "the stand-in's driver refused";
  return cudaSuccess;
}

}  // namespace

bool is_on_device(const void* pointer) { return Address(pointer) - DEVICE_START < DEVICE_SPAN; }

bool is_pinned(const void* pointer) {
  auto after = pinned_blocks.upper_bound(Address(pointer));
  if (after == pinned_blocks.begin()) return false;
  auto [start, size] = *std::prev(after);
  return Address(pointer) < start + size;
}

char* bytes_at(const void* pointer) { return (char*)pointer + (is_on_device(pointer) ? DEVICE_SPAN : 0); }

extern "C" {

char* standin_bytes_at(const void* pointer) { return bytes_at(pointer); }

int cudaMemGetInfo(size_t* free, size_t* total) {
  auto lock = lock_card();
  *free = free_bytes();
  *total = card_bytes();
  return cudaSuccess;
}

int cudaMalloc(Address* start, size_t size) {
  auto lock = lock_card();
  if (!take_from_card(size)) return cudaErrorMemoryAllocation;
  *start = reserve_addresses(size);
  device_blocks[*start] = size;
  return map_pages(*start, size);
}

int cudaFree(Address start) {
  auto lock = lock_card();
  if (!start) return cudaSuccess;
  cudaDeviceSynchronize();  // as the real one does
  size_t size = device_blocks.extract(start).mapped();
  return_to_card(size);
  return unmap_pages(start, size);
}

int cudaHostAlloc(void** pointer, size_t size, unsigned) {
  auto lock = lock_card();
  if (standin_counts.pinned_bytes + size > knob("STANDIN_PINNABLE_MIB", 1e9) * MIB) return cudaErrorMemoryAllocation;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, UNCOMMITTED, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  pinned_blocks[Address(*pointer)] = size;
  standin_counts.pinned_bytes += size;
  return cudaSuccess;
}

int cudaFreeHost(void* pointer) {
  auto lock = lock_card();
  wait_for_all_streams();
  size_t size = pinned_blocks.extract(Address(pointer)).mapped();
  munmap(pointer, size);
  standin_counts.pinned_bytes -= size;
  return cudaSuccess;
}

int cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  auto lock = lock_card();
  *attributes = {};
  if (is_on_device(pointer)) attributes->type = cudaMemoryTypeDevice;
  if (is_pinned(pointer)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// PyTorch does not link the driver: it asks the runtime for each function by name.
int cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long, int* status) {
  const std::map<std::string, void*> driver = {
      {"cuMemAddressReserve", (void*)reserve_range},
      {"cuMemAddressFree", (void*)succeed},
      {"cuMemCreate", (void*)create_handle},
      {"cuMemRelease", (void*)release_handle},
      {"cuMemMap", (void*)map_pages},
      {"cuMemUnmap", (void*)unmap_pages},
      {"cuMemSetAccess", (void*)succeed},
      {"cuMemGetAllocationGranularity", (void*)get_granularity},
      {"cuDeviceGet", (void*)get_zero},
      {"cuDeviceGetAttribute", (void*)get_zero},
      {"cuGetErrorString", (void*)get_error_string},
  };
  *function = driver.count(name) ? driver.at(name) : (void*)not_supported;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
