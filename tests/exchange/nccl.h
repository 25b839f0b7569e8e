// An NCCL communicator as a caller of the library would make it.
#pragma once

#include "team.h"

namespace test::nccl {

// Lets ranks share a GPU, by posing as machines that the loopback interface joins. It comes before
// the process first uses NCCL. Gives why NCCL cannot be loaded, or nothing.
std::string prepare(size_t rank);

// All ranks make it at their first call, and keep it for later scenarios.
void *communicator(const Rank &rank);
// All ranks must, so that they make the next one together.
void abort_communicator();

} // namespace test::nccl
