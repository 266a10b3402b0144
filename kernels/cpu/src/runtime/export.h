// HMOPS_EXPORT(function) makes a kernel callable from Python as `native.function`, with the GIL released.
//
// It returns void. Its parameters are positional, each a Tensor, DenseRows or an Output (None allowed), an Index, a
// bool, a float, a double, a std::optional<float> or a std::string.
//
// HMOPS_EXPORT_SAMPLED(function, rank) lets it take vmap's samples too. `rank` is that of its first tensor in one
// sample.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <type_traits>

#include "runtime/buffer.h"
#include "runtime/samples.h"

namespace hmops {

// The Python arguments of one call. Each `read` takes the next.
class Call {
 public:
  virtual void read(Tensor& value) = 0;
  virtual void read(Output& value) = 0;
  virtual void read(Index& value) = 0;
  virtual void read(bool& value) = 0;
  virtual void read(float& value) = 0;
  virtual void read(double& value) = 0;
  virtual void read(std::optional<float>& value) = 0;
  virtual void read(std::string& value) = 0;
  virtual void release_gil() = 0;

 protected:
  ~Call() = default;
};

// DenseRows may have to copy, which can wait until the GIL is released.
template <class T>
using AsRead = std::conditional_t<std::is_same_v<T, DenseRows>, Tensor, T>;

// A link in the list of kernels, which fills as the module loads.
struct Export {
  static inline const Export* first = nullptr;

  template <class... Parameters>
  Export(const char* name, void (*kernel)(Parameters...), int rank = Tensor::kMaxDims)
      : name(name),
        arity(sizeof...(Parameters)),
        rank(rank),
        kernel(reinterpret_cast<void (*)()>(kernel)),
        next(first) {
    invoke = [](const Export& self, Call& call) {
      std::tuple<AsRead<std::decay_t<Parameters>>...> values;
      std::apply([&](auto&... value) { (call.read(value), ...); }, values);
      call.release_gil();
      const auto typed = reinterpret_cast<void (*)(Parameters...)>(self.kernel);
      std::apply([&](const auto&... value) { call_on_samples(typed, self.rank, value...); }, values);
    };
    first = this;
  }

  const char* name;
  Index arity;
  int rank;
  void (*kernel)();
  void (*invoke)(const Export& self, Call& call);
  const Export* next;
};

#define HMOPS_EXPORT(function) const ::hmops::Export export_##function(#function, function)
#define HMOPS_EXPORT_SAMPLED(function, rank) const ::hmops::Export export_##function(#function, function, rank)

}  // namespace hmops
