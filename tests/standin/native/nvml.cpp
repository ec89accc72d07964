// NVML, which nvidia-smi reads. STANDIN_NVML picks one of the ways in which it fails on real machines.
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "card.h"

namespace {

// From nvml.h, which PyTorch's wheels do not bring.
enum { SUCCESS, NOT_SUPPORTED = 3, NO_PERMISSION, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
struct Memory {
  uint64_t total, free, used;
};
struct Process {
  unsigned pid;
  uint64_t used_bytes;
  unsigned gpu_instance, compute_instance;
};
constexpr uint64_t NOT_AVAILABLE = -1;

bool has_fault(const char* name) { return knob_is("STANDIN_NVML", name); }

Process this_process() {
  unsigned pid = getpid();
  if (has_fault("host_pids")) return {1, process_bytes()};  // in a container
  if (has_fault("pid_clash")) return {pid, MIB};            // there too, if one of the host's has our id
  if (has_fault("no_figure")) return {pid, NOT_AVAILABLE};  // under WSL
  return {pid, process_bytes()};
}

// Each process that uses the card keeps its figure in a file that is named by its id.
std::vector<Process> other_processes() {
  std::vector<Process> found;
  DIR* folder = opendir(shared_folder().c_str());
  if (!folder) return found;
  while (dirent* entry = readdir(folder)) {
    int pid = atoi(entry->d_name);
    if (pid <= 0 || pid == getpid() || kill(pid, 0) != 0) continue;  // Signal 0 only asks whether it is alive.
    Process process{unsigned(pid)};
    int file = openat(dirfd(folder), entry->d_name, O_RDONLY);
    if (read(file, &process.used_bytes, sizeof process.used_bytes) > 0) found.push_back(process);
    close(file);
  }
  closedir(folder);
  return found;
}

int give_handle(Address* handle) {
  *handle = 1;
  return SUCCESS;
}

}  // namespace

void publish_usage() {
  if (shared_folder().empty()) return;
  uint64_t used = process_bytes();
  int file = open((shared_folder() + "/" + std::to_string(getpid())).c_str(), O_WRONLY | O_CREAT, 0600);
  if (file < 0) return;  // The tests have ended, and PyTorch is freeing its memory.
  if (write(file, &used, sizeof used) != sizeof used) report_fault("this process's use of the card was not published");
  close(file);
}

extern "C" {

int nvmlInitWithFlags() { return has_fault("no_driver") ? DRIVER_NOT_LOADED : SUCCESS; }
int nvmlInit_v2() { return nvmlInitWithFlags(); }
int nvmlInit() { return nvmlInitWithFlags(); }

int nvmlDeviceGetCount_v2(int* count) {
  *count = 1;
  return SUCCESS;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, Address* handle) { return give_handle(handle); }

int nvmlDeviceGetHandleByUUID(const char* uuid, Address* handle) {
  std::string own = std::string(has_fault("mig") ? "MIG" : "GPU") + "-11111111-1111-1111-1111-111111111111";
  return uuid == own && !has_fault("unknown_gpu") ? give_handle(handle) : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo(Address, Memory* memory) {
  auto lock = lock_card();
  if (knob("STANDIN_INTEGRATED")) return NOT_SUPPORTED;
  uint64_t total = card_bytes() * (has_fault("mig") ? 7 : 1);  // NVML answers for the GPU that holds the instance.
  uint64_t used = others_bytes() + (has_context ? process_bytes() : 0);
  *memory = {total, total - used, used};
  return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Address, unsigned* count, Process* processes) {
  auto lock = lock_card();
  if (has_fault("no_permission")) return NO_PERMISSION;
  std::vector<Process> all = other_processes();
  if (others_bytes()) all.push_back({0, others_bytes()});
  if (has_context) all.push_back(this_process());
  unsigned room = processes ? *count : 0;
  *count = all.size();
  if (room < all.size()) return INSUFFICIENT_SIZE;
  std::copy(all.begin(), all.end(), processes);
  return SUCCESS;
}

// PyTorch lists processes with this one in its out-of-memory message, which does as well without them.
int nvmlDeviceGetComputeRunningProcesses(Address, unsigned* count) {
  *count = 0;
  return SUCCESS;
}

// PyTorch insists that these exist.
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }

}  // extern "C"

SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
SUCCEEDS(nvmlShutdown)
