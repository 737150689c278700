#include "plan/guard.hpp"

#include "plan/refuse.hpp"

namespace blockscale::plan {

Backend Guard::vet(Backend native, const Probe& probe) {
  const std::scoped_lock lock(mutex_);
  if (state_ == State::passed) return native;
  if (state_ == State::failed) return Backend::sm80;
  if (probe.is_capturing()) {
    if (state_.exchange(State::warned_of_capture) == State::unchecked) {
      probe.warn(concat(name(native), " cannot be checked during a graph capture, so this graph uses sm80, which is ",
                        "slower. Call init(device) before capturing."));
    }
    return Backend::sm80;
  }
  try {
    doubt_ = probe.compare();
  } catch (const std::runtime_error& error) {
    doubt_ = error.what();
  }
  state_ = doubt_.empty() ? State::passed : State::failed;
  if (doubt_.empty()) return native;
  probe.warn(concat(name(native), " failed its check against sm80 (", doubt_, "), so sm80 runs in its place. ",
                    "Please report the output of `blockscale selftest`."));
  return Backend::sm80;
}

}  // namespace blockscale::plan
