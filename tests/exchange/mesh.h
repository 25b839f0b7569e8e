// Sockets between every two ranks of a test, and an all-to-all over them.
#pragma once

#include "../support/table.h"

namespace test {

class Mesh {
public:
  // One for each rank.
  static std::vector<Mesh> make(size_t ranks);

  // Owns a socket for each peer, and has -1 at its own rank.
  explicit Mesh(std::vector<int> sockets) : sockets_(std::move(sockets)) {}
  Mesh(Mesh &&) = default;
  ~Mesh();

  const std::vector<int> &sockets() const { return sockets_; }

  // `received` has the expected sizes. Gives 0, or an errno value: EBADMSG if a peer sends another
  // size.
  int all_to_all(const std::vector<Bytes> &sent, std::vector<Bytes> &received,
                 size_t timeout_ms) const;
  // Waits until every peer has closed its end.
  void outlive_peers() const;

private:
  std::vector<int> sockets_;
};

} // namespace test
