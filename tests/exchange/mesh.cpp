#include "mesh.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <poll.h>
#include <sys/socket.h>
#include <system_error>
#include <unistd.h>

namespace test {
namespace {

constexpr size_t kLengthBytes = sizeof(size_t);

Bytes with_length(const Bytes &message) {
  const size_t length = message.size();
  Bytes framed(kLengthBytes + length);
  std::memcpy(framed.data(), &length, kLengthBytes);
  std::ranges::copy(message, framed.begin() + kLengthBytes);
  return framed;
}

// The two messages between this rank and one peer.
struct Link {
  Bytes out, in;
  size_t written = 0, read = 0;

  short events() const {
    return static_cast<short>((written < out.size() ? POLLOUT : 0) |
                              (read < in.size() ? POLLIN : 0));
  }

  // Moves what the socket takes and gives at once.
  int advance(int socket) {
    if (read < in.size()) {
      const ssize_t count = recv(socket, &in[read], in.size() - read, MSG_DONTWAIT);
      if (count == 0 || (count < 0 && errno != EAGAIN)) {
        return ECONNRESET;
      }
      read += std::max<ssize_t>(count, 0);
    }
    if (written < out.size()) {
      const ssize_t count =
          send(socket, &out[written], out.size() - written, MSG_DONTWAIT | MSG_NOSIGNAL);
      if (count < 0 && errno != EAGAIN) {
        return ECONNRESET;
      }
      written += std::max<ssize_t>(count, 0);
    }
    const size_t expected = in.size() - kLengthBytes;
    return read >= kLengthBytes && std::memcmp(in.data(), &expected, kLengthBytes) != 0 ? EBADMSG
                                                                                        : 0;
  }
};

} // namespace

std::vector<Mesh> Mesh::make(size_t ranks) {
  std::vector<Mesh> meshes;
  for (size_t rank = 0; rank < ranks; ++rank) {
    meshes.emplace_back(std::vector(ranks, -1));
    for (size_t peer = 0; peer < rank; ++peer) {
      std::array<int, 2> ends{};
      if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
        throw std::system_error(errno, std::generic_category(), "socketpair");
      }
      meshes[rank].sockets_[peer] = ends[0];
      meshes[peer].sockets_[rank] = ends[1];
    }
  }
  return meshes;
}

Mesh::~Mesh() {
  for (const int socket : sockets_) {
    if (socket >= 0) {
      close(socket);
    }
  }
}

int Mesh::all_to_all(const std::vector<Bytes> &sent, std::vector<Bytes> &received,
                     size_t timeout_ms) const {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::milliseconds(timeout_ms);
  std::vector<Link> links;
  for (size_t peer = 0; peer < sockets_.size(); ++peer) {
    Link &link = links.emplace_back(Link{with_length(sent[peer]), with_length(received[peer])});
    if (sockets_[peer] < 0) {
      if (link.in.size() != link.out.size()) {
        return EBADMSG;
      }
      link = {{}, link.out, 0, link.out.size()};
    }
  }
  for (;;) {
    std::vector<pollfd> waits;
    for (size_t peer = 0; peer < links.size(); ++peer) {
      if (const int error = links[peer].advance(sockets_[peer]); error != 0) {
        return error;
      }
      if (const short events = links[peer].events(); events != 0) {
        waits.push_back({sockets_[peer], events, 0});
      }
    }
    if (waits.empty()) {
      break;
    }
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    if (left <= 0) {
      return ETIMEDOUT;
    }
    poll(waits.data(), waits.size(), static_cast<int>(left));
  }
  for (size_t peer = 0; peer < links.size(); ++peer) {
    received[peer].assign(links[peer].in.begin() + kLengthBytes, links[peer].in.end());
  }
  return 0;
}

void Mesh::outlive_peers() const {
  for (const int socket : sockets_) {
    for (pollfd wait{socket, POLLRDHUP, 0}; socket >= 0 && poll(&wait, 1, -1) < 1;) {
    }
  }
}

} // namespace test
