#pragma once

#include "moekern.h"

#include <stdexcept>
#include <string>

namespace moekern {

// Thrown anywhere behind the ABI, and turned into a status and a message at its edge.
class Failure : public std::runtime_error {
public:
  Failure(moekern_status status, const std::string &message)
      : std::runtime_error(message), status_(status) {}
  moekern_status status() const { return status_; }

private:
  moekern_status status_;
};

} // namespace moekern
