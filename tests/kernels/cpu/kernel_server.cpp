// Runs kernel calls that arrive on standard input, so that the Python tests can reach a build for another processor.
// emulated.py is the other end, and describes the messages.
#include <cstdio>
#include <deque>

#include "kernel.h"

namespace hmops {
namespace {

void receive(void* data, size_t bytes) {
  if (bytes > 0 && std::fread(data, 1, bytes, stdin) != bytes) std::exit(0);
}

template <class T>
T next() {
  T value;
  receive(&value, sizeof value);
  return value;
}

std::string next_bytes() {
  std::string bytes(next<Index>(), 0);
  receive(bytes.data(), bytes.size());
  return bytes;
}

void send(const std::string& bytes) {
  const Index size = bytes.size();
  std::fwrite(&size, sizeof size, 1, stdout);
  std::fwrite(bytes.data(), 1, size, stdout);
}

struct Number {
  Index integer;
  double real;
};

struct Layout {
  Index dtype, ndim, size[Tensor::kMaxDims], stride[Tensor::kMaxDims];
};

template <class T>
std::optional<T> next_or_none() {
  const std::string bytes = next_bytes();
  if (bytes.empty()) return {};
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  return value;
}

class PipedCall final : public Call {
 public:
  std::deque<std::string> memories;

  void read(Tensor& value) override {
    const std::optional<Layout> layout = next_or_none<Layout>();
    if (!layout) return;
    value = {memories.emplace_back(next_bytes()).data(), DType(layout->dtype), int(layout->ndim)};
    std::copy_n(layout->size, value.ndim, value.size);
    std::copy_n(layout->stride, value.ndim, value.stride);
  }
  void read(Output& value) override { read(static_cast<Tensor&>(value)); }
  void read(Index& value) override { value = next_or_none<Number>()->integer; }
  void read(bool& value) override { value = next_or_none<Number>()->integer; }
  void read(double& value) override { value = next_or_none<Number>()->real; }
  void read(float& value) override { value = next_or_none<Number>()->real; }
  void read(std::optional<float>& value) override {
    if (const std::optional<Number> number = next_or_none<Number>()) value = number->real;
  }
  void read(std::string& value) override { value = next_bytes(); }
  void release_gil() override {}
};

void serve_one() {
  const std::string name = next_bytes();
  const Export* entry = Export::first;
  while (entry && name != entry->name) entry = entry->next;
  if (!entry) throw std::logic_error("there is no kernel " + name);
  PipedCall call;
  std::string refusal;
  try {
    entry->invoke(*entry, call);
  } catch (const ValueError& error) {
    refusal = error.what();
  }
  for (const std::string& memory : call.memories) send(memory);
  send(refusal);
  std::fflush(stdout);
}

}  // namespace
}  // namespace hmops

int main() {
  hmops::max_workers = 2;  // with no OpenMP they take turns, but the work is still split
  while (true) hmops::serve_one();
}
