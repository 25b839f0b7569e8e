// Processes of this program that host ranks. They serve one scenario after another, since starting
// CUDA costs more than most scenarios do.
#pragma once

#include "mesh.h"

#include <chrono>
#include <functional>

namespace test {

struct Report {
  enum Kind : char { passed, skipped, failed };

  Kind kind = passed;
  std::string reason{};
};

// What one process is to do, with the meshes of the ranks that it hosts.
struct Job {
  std::string orders;
  std::vector<Mesh> meshes;
};

// Gives each job to a process. Those that are not done within `limit` are killed.
std::vector<Report> run_in_processes(std::vector<Job> jobs, std::chrono::seconds limit);

// The name of the hidden test case that calls serve_jobs.
constexpr const char *kPoolCase = "one process of an exchange";
[[noreturn]] void serve_jobs(const std::function<Report(Job)> &work);
// Ends such a process as a crash would, and passes its job.
void die_on_purpose();

} // namespace test
