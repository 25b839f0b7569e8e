#include "scenario.h"

#include "nccl.h"
#include "process_pool.h"

#include <map>
#include <thread>

namespace test {
namespace {

constexpr std::chrono::seconds kLimitOnCpu{600}, kLimitOnGpu{30};

using Body = void (*)(Rank &);

std::map<std::string, Body> &bodies() {
  static std::map<std::string, Body> known;
  return known;
}

// The ranks that one process hosts: from `first` on, one for each mesh.
struct Orders {
  std::string scenario;
  Team team;
  size_t first;

  std::string spelled() const {
    return text(scenario, " ", static_cast<int>(team.backend), " ", team.transport, " ", team.ranks,
                " ", team.threads, " ", first);
  }

  static Orders read(const std::string &line) {
    std::istringstream words(line);
    Orders orders{};
    int backend = 0;
    words >> orders.scenario >> backend >> orders.team.transport >> orders.team.ranks >>
        orders.team.threads >> orders.first;
    orders.team.backend = static_cast<Backend>(backend);
    return orders;
  }
};

std::string problem_of_rank(const Orders &orders, size_t index, Mesh mesh) {
  try {
    Rank rank(orders.team, index, std::move(mesh));
    bodies().at(orders.scenario)(rank);
    return "";
  } catch (const std::exception &failure) {
    return text("rank ", index, ": ", failure.what(), "\n");
  }
}

Report run_ranks(const Orders &orders, std::vector<Mesh> meshes) {
  std::vector<std::string> problems(meshes.size());
  std::vector<std::jthread> threads;
  threads.reserve(meshes.size());
  for (size_t index = 0; index < meshes.size(); ++index) {
    threads.emplace_back([&, index] {
      problems[index] = problem_of_rank(orders, orders.first + index, std::move(meshes[index]));
    });
  }
  threads.clear();
  Report report;
  for (const std::string &problem : problems) {
    report.reason += problem;
  }
  report.kind = report.reason.empty() ? Report::passed : Report::failed;
  return report;
}

// The shared device keeps CUDA's context from one job to the next.
Report work(Job job) {
  const Orders orders = Orders::read(job.orders);
  if (is_cuda(orders.team.backend)) {
    const Ending ending = ending_of([&] { shared_device(orders.team.backend); });
    if (ending.status != MOEKERN_STATUS_OK) {
      return {skips_gpu(ending.status) ? Report::skipped : Report::failed, ending.message};
    }
  }
  if (orders.team.transport == MOEKERN_TRANSPORT_NCCL) {
    if (const std::string lack = nccl::prepare(orders.first); !lack.empty()) {
      return {Report::skipped, lack};
    }
  }
  return run_ranks(orders, std::move(job.meshes));
}

// Threads on the GPU get a process too, which can be killed.
std::vector<Report> run(const Scenario &scenario, const Team &team) {
  std::vector<Mesh> meshes = Mesh::make(team.ranks);
  if (team.threads && !is_cuda(team.backend)) {
    return {run_ranks({scenario.name, team, 0}, std::move(meshes))};
  }
  std::vector<Job> jobs;
  for (Mesh &mesh : meshes) {
    if (jobs.empty() || !team.threads) {
      jobs.push_back({Orders{scenario.name, team, jobs.size()}.spelled(), {}});
    }
    jobs.back().meshes.push_back(std::move(mesh));
  }
  return run_in_processes(std::move(jobs),
                          slowdown() * (is_cuda(team.backend) ? kLimitOnGpu : kLimitOnCpu));
}

TEST_CASE(kPoolCase, "[.]") {
  // Streams that share a connection to the GPU could wait for each other.
  REQUIRE(setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1) == 0);
  serve_jobs(work);
}

} // namespace

Scenario::Scenario(const char *own_name, Body body) : name(own_name) { bodies()[name] = body; }

void check_on(const Scenario &scenario, const std::vector<Team> &teams) {
  for (const Team &team : teams) {
    DYNAMIC_SECTION(team.ranks << (team.threads ? " threads" : " processes")) {
      Verdict verdict;
      const std::vector<Report> reports = run(scenario, team);
      for (size_t process = 0; const Report &report : reports) {
        verdict.problem += report.kind == Report::failed
                               ? text("process ", process, ": ", report.reason, "\n")
                               : "";
        ++process;
      }
      if (verdict && reports.front().kind == Report::skipped) {
        SKIP(reports.front().reason);
      }
      CHECK(verdict);
    }
  }
}

void check_alone(const Scenario &scenario, Backend backend, int transport) {
  device_or_skip(backend);
  const Report report =
      work({Orders{scenario.name, {backend, transport, 1}, 0}.spelled(), Mesh::make(1)});
  if (report.kind == Report::skipped) {
    SKIP(report.reason);
  }
  CHECK(Verdict{report.reason});
}

} // namespace test
