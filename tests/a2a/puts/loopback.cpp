// A network for NCCL 2.28 that needs no network card: its bytes go over TCP on 127.0.0.1.
//
// NCCL takes its device API's puts only from a plugin that also carries its collectives, so there
// are two tables of functions, in the order of NCCL's plugin interface, version 11. The first moves
// host memory. The second is for NCCL's proxy, and stages a GPU's memory through the host.
#include <arpa/inet.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

namespace {

enum Result { kSuccess = 0, kSystemError = 2 };
enum Memory { kHost = 1, kGpu = 2 };
constexpr int kGinProxy = 2, kIncrement = 1;
constexpr size_t kStageBytes = 4 << 20;

Result result(bool worked) { return worked ? kSuccess : kSystemError; }

struct Properties {
  const char *name, *pci_path;
  uint64_t guid;
  int memories, registers_globally, forces_flush, megabits, port;
  float latency;
  int most_connections, most_grouped_receives, device_type, device_version;
  int parts, part[4];
  size_t most_bytes, most_collective_bytes;
  int most_grouped_requests;
};

template <int Memories, int DeviceType>
Result properties(int, Properties* out) {
  *out = {};
  out->name = "loopback", out->memories = Memories, out->device_type = DeviceType;
  out->megabits = 10'000, out->most_connections = 1 << 16, out->parts = 1;
  out->most_grouped_receives = out->most_grouped_requests = 1;  // so the proxy queues 32 puts
  out->most_bytes = out->most_collective_bytes = 1 << 30;
  return kSuccess;
}

Result succeed() { return kSuccess; }
Result init(void** context) { return *context = context, kSuccess; }
Result devices(int* count) { return *count = 1, kSuccess; }

class Socket {
 public:
  explicit Socket(int descriptor = socket(AF_INET, SOCK_STREAM, 0)) : descriptor_(descriptor) {
    const int on = 1;
    setsockopt(descriptor_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }
  Socket(const Socket&) = delete;
  ~Socket() { close(descriptor_); }

  // The `handle` gets the address, which NCCL takes to the other ranks.
  bool listen_at(void* handle) {
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* any = reinterpret_cast<sockaddr*>(&address);
    if (bind(descriptor_, any, size) || listen(descriptor_, 128)) return false;
    if (getsockname(descriptor_, any, &size)) return false;
    std::memcpy(handle, &address, size);
    return fcntl(descriptor_, F_SETFL, O_NONBLOCK) == 0;
  }
  bool connect_to(const void* handle) {
    return connect(descriptor_, static_cast<const sockaddr*>(handle), sizeof(sockaddr_in)) == 0;
  }
  // Negative if nobody has called yet.
  int take_call() { return accept(descriptor_, nullptr, nullptr); }
  void hang_up() { shutdown(descriptor_, SHUT_RD); }

  bool write(const void* from, size_t size) {
    for (auto* at = static_cast<const char*>(from); size > 0;) {
      const ssize_t sent = send(descriptor_, at, size, MSG_NOSIGNAL);
      if (sent <= 0) return false;
      at += sent, size -= sent;
    }
    return true;
  }
  bool read(void* to, size_t size) {
    for (auto* at = static_cast<char*>(to); size > 0;) {
      const ssize_t got = recv(descriptor_, at, size, 0);
      if (got <= 0) return false;
      at += got, size -= got;
    }
    return true;
  }

 private:
  int descriptor_;
};

Result open_listener(void*, int, void* handle, Socket** out) {
  return result((*out = new Socket)->listen_at(handle));
}

template <class T>
Result destroy(T* object) {
  return delete object, kSuccess;
}

// Collectives. Each message has a thread, which starts its work when the last one's has ended.

using Message = std::shared_future<int64_t>;  // its bytes, or -1

struct Connection {
  Socket socket;
  Message last;

  ~Connection() { socket.hang_up(); }

  template <class Move>
  Result queue(Move move, Message** request) {
    last = std::async(std::launch::async, [move, before = last]() mutable -> int64_t {
      const bool in_order = !before.valid() || before.get() >= 0;
      before = {};
      return in_order ? move() : -1;
    });
    return *request = new Message(last), kSuccess;
  }
};

Result call(void*, int, void* handle, Connection** out, void*) {
  return result((*out = new Connection)->socket.connect_to(handle));
}

Result answer(Socket* listener, Connection** out, void*) {
  const int descriptor = listener->take_call();
  return *out = descriptor < 0 ? nullptr : new Connection{Socket(descriptor)}, kSuccess;
}

Result register_host(void*, void* start, size_t, int memory, void** handle) {
  return *handle = start, result(memory == kHost);
}

Result send_message(Connection* to, void* data, size_t size, int, void*, void*, Message** out) {
  const auto move = [=]() -> int64_t {
    return to->socket.write(&size, sizeof size) && to->socket.write(data, size) ? size : -1;
  };
  return to->queue(move, out);
}

Result receive_message(Connection* from, int, void** data, size_t* room, int*, void*, void*,
                       Message** out) {
  const auto move = [from, to = *data, most = *room]() -> int64_t {
    size_t size;
    const bool fits = from->socket.read(&size, sizeof size) && size <= most;
    return fits && from->socket.read(to, size) ? size : -1;
  };
  return from->queue(move, out);
}

Result test_message(Message* message, int* done, int* size) {
  *done = message->wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  if (!*done) return kSuccess;
  const int64_t bytes = message->get();
  if (size != nullptr) *size = bytes;
  return delete message, result(bytes >= 0);
}

// Puts. All ranks register their regions in one order, so a number names a region everywhere.

template <class... Arguments>
bool cuda(const char* name, Arguments... arguments) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name));
  return driver != nullptr && function(arguments...) == 0;
}

struct Region {
  char* start;
  size_t size;
  int memory, number;
};

// One thread's buffer between a socket and a region. It is made before any kernel waits for it.
class Stage {
 public:
  explicit Stage(void* context) : context_(context) {
    if (context_ != nullptr && cuda("cuStreamCreate", &stream_, /* non-blocking */ 1u) &&
        cuda("cuMemHostAlloc", &bytes_, kStageBytes, 0u)) {
      return;
    }
    plain_.resize(kStageBytes), bytes_ = plain_.data();
  }
  ~Stage() {
    if (plain_.empty() && cuda("cuCtxSetCurrent", context_)) cuda("cuMemFreeHost", bytes_);
  }

  char* bytes() const { return bytes_; }

  bool copy(const Region& region, size_t at, size_t size, bool inward) const {
    if (at > region.size || size > region.size - at) return false;
    char *to = inward ? region.start + at : bytes_, *from = inward ? bytes_ : region.start + at;
    if (region.memory == kHost) return std::memcpy(to, from, size), true;
    return cuda("cuCtxSetCurrent", context_) && cuda("cuMemcpyAsync", to, from, size, stream_) &&
           cuda("cuStreamSynchronize", stream_);
  }

 private:
  void *context_, *stream_ = nullptr;
  char* bytes_ = nullptr;
  std::vector<char> plain_;
};

struct Envelope {
  uint64_t size, at, signal_at, added;
  int region, signal_region;  // the latter is -1 if there is no signal
};

struct Rail {
  std::deque<Socket> outgoing, incoming;
  std::deque<Stage> stages;  // the sender's, and then one for each receiver
  std::vector<std::thread> receivers;
  std::mutex lock;
  std::deque<Region> regions;
  // Nothing else adds to a signal, so the GPU's value need not be read.
  std::map<std::pair<int, uint64_t>, uint64_t> signals;

  ~Rail() {
    for (Socket& socket : incoming) socket.hang_up();
    for (std::thread& receiver : receivers) receiver.join();
  }

  Region region(int number) { return std::lock_guard(lock), regions.at(number); }

  bool land(Socket& socket, const Stage& stage) {
    Envelope put;
    if (!socket.read(&put, sizeof put)) return false;
    for (size_t done = 0, size; done < put.size; done += size) {
      size = std::min(kStageBytes, put.size - done);
      if (!socket.read(stage.bytes(), size)) return false;
      if (!stage.copy(region(put.region), put.at + done, size, true)) return false;
    }
    if (put.signal_region < 0) return true;
    const std::lock_guard guard(lock);
    const uint64_t value = signals[{put.signal_region, put.signal_at}] += put.added;
    std::memcpy(stage.bytes(), &value, sizeof value);
    return stage.copy(regions.at(put.signal_region), put.signal_at, sizeof value, true);
  }
};

Result join(void*, void** handles, int ranks, int, Socket* listener, Rail** out) {
  Rail* rail = *out = new Rail;
  void* context = nullptr;
  cuda("cuCtxGetCurrent", &context);
  for (int n = 0; n <= ranks; ++n) rail->stages.emplace_back(context);
  for (int rank = 0; rank < ranks; ++rank) {
    if (!rail->outgoing.emplace_back().connect_to(handles[rank])) return kSystemError;
  }
  for (int tries = 0; int(rail->incoming.size()) < ranks; ++tries) {
    if (tries > 60'000) return kSystemError;
    const int descriptor = listener->take_call();
    if (descriptor < 0) {
      usleep(1000);
      continue;
    }
    Socket* socket = &rail->incoming.emplace_back(descriptor);
    const Stage* stage = &rail->stages[rail->incoming.size()];
    rail->receivers.emplace_back([=] {
      while (rail->land(*socket, *stage)) continue;
    });
  }
  return kSuccess;
}

Result register_region(Rail* rail, char* start, size_t size, int memory, uint64_t, Region** handle,
                       Region** for_kernels) {
  const std::lock_guard guard(rail->lock);
  const int number = rail->regions.size();
  *handle = *for_kernels = &rail->regions.emplace_back(Region{start, size, memory, number});
  return kSuccess;
}

// It has left when the call returns.
Result put_and_signal(Rail* rail, uint64_t from, Region* source, size_t size, uint64_t to,
                      Region* target, uint32_t rank, uint64_t signal_at, Region* signals,
                      uint64_t value, uint32_t operation, void** request) {
  const uint64_t added = operation == kIncrement ? 1 : value;
  const Envelope put{
      size, to, signal_at, added, size ? target->number : 0, signals ? signals->number : -1};
  Socket& socket = rail->outgoing[rank];
  const Stage& stage = rail->stages.front();
  bool worked = socket.write(&put, sizeof put);
  for (size_t done = 0, part; worked && done < size; done += part) {
    part = std::min(kStageBytes, size - done);
    worked = stage.copy(*source, from + done, part, false) && socket.write(stage.bytes(), part);
  }
  return *request = rail, result(worked);
}

Result put(Rail* rail, uint64_t from, Region* source, size_t size, uint64_t to, Region* target,
           uint32_t rank, void** request) {
  return put_and_signal(rail, from, source, size, to, target, rank, 0, nullptr, 0, 0, request);
}

Result test_put(Rail*, void*, int* done) { return *done = 1, kSuccess; }

template <class Function>
void* entry(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

extern "C" {

// clang-format off
const void* ncclNetPlugin_v11[22] = {
    "loopback", entry(init), entry(devices), entry(properties<kHost, 0>),
    entry(open_listener), entry(call), entry(answer),
    entry(register_host), /* by DMA-BUF */ nullptr, /* deregister */ entry(succeed),
    entry(send_message), entry(receive_message), /* flush */ nullptr, entry(test_message),
    entry(destroy<Connection>), entry(destroy<Connection>), entry(destroy<Socket>),
    /* offloading, and merged devices */ nullptr, nullptr, nullptr, /* finalize */ entry(succeed)};

const void* ncclGinPlugin_v11[19] = {
    "loopback", entry(init), entry(devices), entry(properties<kHost | kGpu, kGinProxy>),
    entry(open_listener), entry(join), /* a context of its own */ nullptr,
    entry(register_region), /* by DMA-BUF */ nullptr, /* deregister */ entry(succeed),
    /* that context's end */ nullptr, entry(destroy<Rail>), entry(destroy<Socket>),
    entry(put), entry(put_and_signal), entry(test_put),
    /* progress, and the last error */ nullptr, nullptr, /* finalize */ entry(succeed)};
// clang-format on
}
