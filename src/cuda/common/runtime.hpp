// The host's use of the CUDA runtime: errors, the current device, launches and tensor maps.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "plan/backend.hpp"
#include "plan/tma.hpp"

namespace blockscale::cuda {

/// Throws std::runtime_error unless the call succeeded.
void check(cudaError_t status, const char* doing);

/// Makes a device current, set up if need be, until the end of a scope. It then restores the thread's context rather
/// than its device: a thread that had none would otherwise be left with a new one on device 0.
class DeviceScope {
 public:
  explicit DeviceScope(int device);

  /// With its clusters.
  [[nodiscard]] const plan::Hardware& hardware() const { return hardware_; }

 private:
  class SavedContext {
   public:
    explicit SavedContext(CUcontext context);
    ~SavedContext() { restore_(context_); }
    SavedContext(const SavedContext&) = delete;
    SavedContext& operator=(const SavedContext&) = delete;

   private:
    CUresult (*restore_)(CUcontext);
    CUcontext context_;
  };

  const plan::Hardware& hardware_;
  std::optional<SavedContext> saved_;  ///< None if the device was current already.
};

/// Loads the quantizers on the current device. Loading may synchronize, so it is not left to their first launch.
cudaError_t load_quantizers();

/// Asked in a DeviceScope. The default stream counts while one that it would wait for is captured.
bool is_capturing(cudaStream_t stream);

struct LaunchSize {
  dim3 blocks;
  dim3 threads;
  int shared_bytes;
  int cluster = 1;
};

/// How many such clusters the current device runs at once.
int resident_clusters(const void* kernel, const LaunchSize& size);

/// An argument that holds tensor maps, after room for the padding that aligns it in the driver's buffer.
template <class Struct>
struct Padded {
  std::array<std::byte, alignof(Struct)> room;
  Struct argument;
};

/// A kernel's one argument. Each 6 KB of it costs the host up to a microsecond, so what is not used is left out.
struct KernelArgument {
  template <class Struct>
  explicit KernelArgument(const Struct& whole) : start(&whole) {}

  /// The kernel uses nothing from `end` on.
  template <class Struct>
  KernelArgument(const Struct& whole, const void* end)
      : start(&whole), used_bytes(static_cast<const std::byte*>(end) - static_cast<const std::byte*>(start)) {}

  template <class Struct>
  KernelArgument(const Padded<Struct>& padded, const void* end) : KernelArgument(padded.argument, end) {
    room = padded.room.size();
  }

  const void* start;
  std::optional<std::size_t> used_bytes;
  std::size_t room = 0;  ///< Bytes before `start` that may be read.
};

/// Launches a kernel in a DeviceScope. From Hopper on, it may start before the stream's previous kernel has ended.
void launch_dependent(const void* kernel, const LaunchSize& size, KernelArgument argument, cudaStream_t stream);

/// What one copy by TMA moves to or from shared memory.
struct Box {
  int row_bytes;
  int rows;
  bool swizzled;  ///< For rows of 64 or 128 bytes.
  int padded_bits =
      0;  ///< 4 or 6 to pad each 16 such codes to 16 bytes, as only Blackwell can. Columns then count codes.
};

/// Describes matrices that suit TMA. What lies outside a matrix is read as zeros, and is not written.
void encode_tensor_map(CUtensorMap& map, const plan::ByteMatrices& matrices, const Box& box);

}  // namespace blockscale::cuda
