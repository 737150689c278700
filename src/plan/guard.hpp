// Keeps a back end that has not been run on its own hardware from giving wrong numbers there.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <string>

#include "blockscale/types.hpp"

namespace blockscale::plan {

/// For one device. It may be used from several threads.
class Guard {
 public:
  /// What it asks of the device, and how it tells the user.
  struct Probe {
    std::function<bool()> is_capturing;
    std::function<std::string()> compare;  ///< With sm80. It says what differed, or nothing.
    std::function<void(const std::string&)> warn;
  };

  [[nodiscard]] bool has_passed() const { return state_ == State::passed; }

  /// Returns `native`, or sm80 in its place. The first call outside a capture makes the comparison.
  Backend vet(Backend native, const Probe& probe);

  /// What differed. Empty before the comparison, or if nothing did.
  [[nodiscard]] std::string doubt() const { return state_ == State::failed ? doubt_ : ""; }

 private:
  enum class State { unchecked, warned_of_capture, passed, failed };

  std::mutex mutex_;
  std::atomic<State> state_ = State::unchecked;
  std::string doubt_;
};

}  // namespace blockscale::plan
