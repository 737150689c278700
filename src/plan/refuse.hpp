// Builds the text of errors.
#pragma once

#include <sstream>

#include "blockscale/types.hpp"

namespace blockscale {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] [[gnu::cold]] void refuse(const Parts&... parts) {
  throw InvalidArgument(concat(parts...));
}

/// An argument's name, such as b[3].scales. It costs nothing until an error prints it.
struct Argument {
  std::string_view name;
  std::int64_t index = -1;
  std::string_view member = {};

  [[nodiscard]] Argument dot(std::string_view inner) const { return {name, index, inner}; }
};

inline std::ostream& operator<<(std::ostream& text, const Argument& argument) {
  text << argument.name;
  if (argument.index >= 0) text << '[' << argument.index << ']';
  if (!argument.member.empty()) text << (argument.name.empty() ? "" : ".") << argument.member;
  return text;
}

inline std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '(';
  if (shape.batches != 1) text << shape.batches << ", ";
  return text << shape.rows << ", " << shape.cols << ')';
}

inline std::string device_name(int device) { return device == kCpu ? "cpu" : concat("cuda:", device); }

}  // namespace blockscale
